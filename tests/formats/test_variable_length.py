"""Text, bytes and sequences of variable length, which lie in HDF5's global heap."""

import pickle

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p

import h5feed
from builders import ragged
from h5feed import Field, Loader, RowDataset
from oracle import (
    assert_equal,
    assert_matches_h5py,
    assert_same,
    assert_samples,
    bytes_read,
    numbers,
    patch,
    write_h5,
)

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

TEXT = ["a", "", "größe", "x" * 70_000, *(f"id-{i}" for i in range(300))]
STRINGS = np.array(TEXT, h5py.string_dtype())
ROWS = [numbers((i * 7 % 40,), "i4", i) for i in range(len(TEXT))]


def compact():
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_layout(h5d.COMPACT)
    return {"dcpl": creation}


LAYOUTS = {
    "contiguous": dict,
    "user block": lambda: {"userblock_size": 1024, "libver": "latest"},
    "chunked": lambda: {"chunks": (7,), "userblock_size": 512},
    "gzip": lambda: {"compression": "gzip"},
    "zstd": hdf5plugin.Zstd,
    "compact": compact,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "values",
    [STRINGS, np.array([b"\xff", b""] * 5, h5py.string_dtype("ascii")), ragged(ROWS, "i4")],
    ids=["text", "bytes", "numbers"],
)
def test_variable_length_values_are_native(tmp_path, values, layout):
    path = write_h5(tmp_path / "a.h5", {"x": values}, **LAYOUTS[layout]())
    assert_matches_h5py(path, native=True)


@pytest.mark.parametrize("values", ["one", STRINGS[:12].reshape(3, 4)], ids=["scalar", "table"])
def test_text_of_any_rank(tmp_path, values):
    assert_matches_h5py(write_h5(tmp_path / "a.h5", {"x": values}), native=True)


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("fill", [None, b"nothing"])
def test_values_that_were_never_written(tmp_path, chunks, fill):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (9,), h5py.string_dtype(), chunks=chunks, fillvalue=fill)[4] = "a"
    with h5py.File(tmp_path / "a.h5", "a") as file:  # HDF5 writes to the heap to give such a fill
        expected = file["x"][...]
    array = h5feed.open(tmp_path / "a.h5")["x"]
    assert_same(array[4:6], expected[4:6])
    if not (chunks and fill):
        assert_same(array[...], expected)


def test_big_endian_sequences_have_their_true_values(tmp_path, native):
    path = write_h5(tmp_path / "a.h5", {"x": ragged(ROWS, ">i4")})
    assert h5feed.open(path, native=native)["x"][3].tolist() == ROWS[3].tolist()
    assert_equal(RowDataset(path, "x", native=native)[3], ROWS[3])


def columns(samples):
    texts, rows = zip(*samples, strict=True)
    return [texts, list(rows)]


@pytest.mark.parametrize("cache", [False, True])
def test_fields_of_several_files(tmp_path, native, cache):
    for i, part in enumerate([slice(100), slice(100, None)]):
        arrays = {"s": STRINGS[part], "x": ragged(ROWS[part], "i4")}
        write_h5(tmp_path / f"{i}.h5", arrays, userblock_size=512 * i, chunks=(9,) if i else None)
    ds = RowDataset(tmp_path, (Field("s", cache=cache), Field("x", cache=cache)), native=native)
    expected = list(zip(TEXT, ROWS, strict=True))
    for each in (ds, pickle.loads(pickle.dumps(ds))):
        assert_samples(each, expected, columns)
    for start in ("fork", "forkserver"):
        batches = list(Loader(ds, 64, num_workers=1, multiprocessing_context=start))
        assert [text for texts, _ in batches for text in texts] == TEXT
        assert_equal([row for _, rows in batches for row in rows], ROWS)


def test_cached_values_are_not_read_again(tmp_path):
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"s": STRINGS}), Field("s", cache=True))
    assert ds[0] == "a"
    before = bytes_read()
    assert list(ds[:]) == TEXT
    assert bytes_read() - before < 1000


def test_a_text_column_holds_no_lock(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"s": STRINGS})
    ds = RowDataset(path, "s")
    assert ds[2] == TEXT[2]
    h5py.File(path, "a").close()


def test_a_length_past_its_object_is_refused_before_it_is_allocated(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": ragged(ROWS, "i4")})
    with h5py.File(path) as file:
        offset = file["x"].id.get_offset()
    patch(path, offset + 16, b"\xff" * 4)
    with pytest.raises(h5feed.FormatError, match=r'a\.h5: "x"'):
        h5feed.open(path)["x"][1]
