"""Virtual datasets, whose sources HDF5 replaces with fill values when it cannot open them."""

import os
import pickle

import h5py
import hdf5plugin
import numpy as np
import pytest

import h5feed
from builders import write_virtual
from h5feed import Field, Loader, RowDataset
from oracle import (
    assert_equal,
    assert_matches_h5py,
    assert_samples,
    descriptors_of,
    numbers,
    patch,
    run_python,
    write_h5,
)

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

X = numbers((12, 6))
S = np.s_


def joined(folder, count=3, **options):
    """The rows of X, in one source after another."""
    mappings = []
    for i, part in enumerate(np.split(X, count)):
        write_h5(folder / f"part{i}.h5", {"x": part}, **options)
        source = h5py.VirtualSource(f"part{i}.h5", "x", part.shape)
        mappings.append((S[i * len(part) : (i + 1) * len(part)], source))
    return write_virtual(folder / "a.h5", X.shape, X.dtype, mappings)


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": (3, 4)}, {"compression": "gzip"}, {"userblock_size": 512, **hdf5plugin.LZ4()}],
    ids=["contiguous", "chunked", "gzip", "lz4"],
)
def test_joined_rows_are_native(tmp_path, options):
    array = assert_matches_h5py(joined(tmp_path, **options), native=True)
    assert "part0.h5" in array.explain()
    window = Field("x", window=range(6), select=S[::-2])
    expected = [(X[i], X[i : i + 6, ::-2].copy()) for i in range(7)]
    assert_samples(RowDataset(tmp_path / "a.h5", (Field("x", cache=True), window)), expected)


# The virtual shape, whether it is native, and for each mapping where it goes and what it takes.
MAPPINGS = {
    "columns": ((12, 9), True, [(S[:, :6], ...), (S[:, 6:], S[:, 1:4])]),
    "gaps": ((20, 9), True, [(S[2:5, 1:3], S[7:10, 4:]), (S[8:, 3:], ...)]),
    "stacked": ((3, 12, 6), True, [(0, ...), (2, ...)]),
    "an axis dropped": ((30,), True, [(S[:12], S[:, 2]), (S[20:26], 5)]),
    "overlapping": ((14, 6), False, [(S[:12], ...), (S[2:], ...)]),
    "interleaved": ((24, 6), False, [(S[::2], ...), (S[1::2], ...)]),
    "a strided source": ((6, 6), False, [(..., S[::2])]),
    "reshaped": ((6, 12), False, [(..., ...)]),
}


@pytest.mark.parametrize("name", MAPPINGS)
@pytest.mark.parametrize("holder", ["part.h5", "."])
def test_plain_boxes_are_native_and_other_mappings_fall_back(tmp_path, name, holder):
    shape, native, pairs = MAPPINGS[name]
    write_h5(tmp_path / ("a.h5" if holder == "." else holder), {"source": X})
    mappings = [(to, h5py.VirtualSource(holder, "source", X.shape)[of]) for to, of in pairs]
    write_virtual(tmp_path / "a.h5", shape, X.dtype, mappings, fill=-1)
    assert_matches_h5py(tmp_path / "a.h5", native=native)


def test_a_source_of_another_type_or_a_virtual_one_falls_back(tmp_path):
    joined(tmp_path)
    for name, dtype, source in [("cast", "i2", "part0.h5"), ("nested", "f4", "a.h5")]:
        shape = (4, 6) if name == "cast" else X.shape
        mappings = [(..., h5py.VirtualSource(source, "x", shape))]
        path = write_virtual(tmp_path / f"{name}.h5", shape, dtype, mappings)
        assert_matches_h5py(path, native=False)


def test_sources_are_found_by_way_of_the_environment(tmp_path):
    path = joined(tmp_path)
    (tmp_path / "moved").mkdir()
    (tmp_path / "part1.h5").rename(tmp_path / "moved/part1.h5")
    script = """
        import sys, h5feed
        print(*(h5feed.open(sys.argv[1], native=n)["x"][...].sum() for n in (True, False)))
    """
    environment = {**os.environ, "HDF5_VDS_PREFIX": "${ORIGIN}/moved"}
    assert run_python(script, path, env=environment).split() == [str(X.sum())] * 2


def test_only_the_rows_of_a_missing_source_are_an_error(tmp_path, native):
    path = joined(tmp_path)
    (tmp_path / "part1.h5").unlink()
    with pytest.warns(h5feed.FallbackWarning, match=r"part1\.h5 is missing"):
        ds = RowDataset(path, "x", native=native)
    assert_equal(ds[[0, 11]], X[[0, 11]])
    with pytest.raises(h5feed.FormatError, match=r"a\.h5.*part1\.h5 is missing"):
        ds[[0, 5]]


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 100), os.utime])
def test_only_the_sources_that_a_batch_uses_are_checked(tmp_path, native, change):
    ds = RowDataset(joined(tmp_path), "x", native=native)
    assert_equal(ds[:], X)
    change(tmp_path / "part1.h5")
    assert_equal(ds[[0, 11]], X[[0, 11]])
    with pytest.raises(h5feed.FileChangedError, match="part1"):
        ds[[0, 5]]


def test_a_source_that_went_after_indexing_is_an_error(tmp_path, native):
    ds = pickle.dumps(RowDataset(joined(tmp_path), "x", native=native))
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(h5feed.FileChangedError, match="part1"):
        pickle.loads(ds)[5]


def test_a_damaged_chunk_names_its_source(tmp_path):
    path = joined(tmp_path, compression="gzip")
    with h5py.File(tmp_path / "part2.h5") as file:
        offset = file["x"].id.get_chunk_info(0).byte_offset
    patch(tmp_path / "part2.h5", offset + 4, b"damage")
    with pytest.raises(h5feed.FormatError, match=r'part2\.h5: "x"'):
        RowDataset(path, "x")[:]


def test_an_index_cache_notices_a_source_that_changed_or_came_back(tmp_path):
    path, cache = joined(tmp_path, compression="gzip"), tmp_path / "index"
    for _ in range(2):
        assert_equal(RowDataset(path, "x", index_cache=cache)[:], X)
    (tmp_path / "part0.h5").unlink()
    assert_equal(RowDataset(path, "x", index_cache=cache)[4:], X[4:])
    write_h5(tmp_path / "part0.h5", {"pad": X, "x": -X[:4]})
    assert_equal(RowDataset(path, "x", index_cache=cache)[:4], -X[:4])


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_workers_read_the_sources(tmp_path, native, start):
    ds = RowDataset(joined(tmp_path, **hdf5plugin.Zstd()), "x", native=native)
    assert_equal(ds[0], X[0])
    loader = Loader(ds, 4, num_workers=2, multiprocessing_context=start)
    assert_equal(list(loader), np.split(X, 3))


def test_closing_releases_the_sources(tmp_path, native):
    with h5feed.open(joined(tmp_path), native=native) as group:
        np.testing.assert_array_equal(group["x"][...], X)
    assert not descriptors_of(tmp_path)


def test_more_sources_than_descriptors(tmp_path, native):
    mappings = []
    for i in range(300):
        write_h5(tmp_path / f"{i}.h5", {"x": [i + 1]})
        mappings.append((S[i : i + 1], h5py.VirtualSource(f"{i}.h5", "x", (1,))))
    script = """
        import resource, sys, h5feed
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        ds = h5feed.RowDataset(sys.argv[1], "x", native=sys.argv[2] == "True")
        batches = [ds[:], *h5feed.Loader(ds, 200, shuffle=True)]
        print(*sorted(value for batch in batches for value in batch.tolist()))
    """
    printed = run_python(script, write_virtual(tmp_path / "a.h5", (300,), "i8", mappings), native)
    assert list(map(int, printed.split())) == sorted(2 * list(range(1, 301)))
