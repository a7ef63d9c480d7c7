"""Text that ends at a NUL, bfloat16, column levels, durations and a damaged root group."""

import h5py
import numpy as np
import pytest
import torch

import h5feed
from h5feed import Field, FormatError, RowDataset
from h5feed.transforms import CenterCrop, Normalize, Resize
from oracle import assert_equal, assert_matches_h5py, assert_same, assert_travels, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning", "ignore:serializing")

TEXTS = np.array([b"full", b"a\0bc", b"", b"\0xyz", b"ab"] * 8, "S4")
RECORDS = np.zeros(40, [("n", "i2"), ("name", "S4"), ("pair", "S4", (2,))])
RECORDS["n"], RECORDS["name"], RECORDS["pair"] = 256, TEXTS, np.stack([TEXTS[::-1], TEXTS], 1)


def write_terminated(path, values, **options):
    """The bytes after each NUL are stored too, as C programs leave them."""
    text = h5py.h5t.C_S1.copy()
    text.set_size(4)
    stored = text
    if values.dtype.names:
        stored = h5py.h5t.create(h5py.h5t.COMPOUND, values.itemsize)
        stored.insert(b"n", 0, h5py.h5t.STD_I16LE)
        stored.insert(b"name", 2, text)
        stored.insert(b"pair", 6, h5py.h5t.array_create(text, (2,)))
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", values.shape, h5py.Datatype(stored), **options)
        array.id.write(h5py.h5s.ALL, h5py.h5s.ALL, values, stored)
    return path


@pytest.mark.parametrize(
    "values", [TEXTS, TEXTS.reshape(10, 4), RECORDS], ids=["1", "2", "compound"]
)
@pytest.mark.parametrize(
    "options", [{}, {"chunks": True}, {"compression": "gzip"}, {"shuffle": True}]
)
def test_text_ends_at_its_first_nul(tmp_path, values, options):
    path = write_terminated(tmp_path / "a.h5", values, **options)
    assert_matches_h5py(path, native=True)
    assert_equal(RowDataset(path, "x")[::-1], RowDataset(path, "x", native=False)[::-1])


def test_such_text_beside_other_text_and_through_a_cache(tmp_path):
    paths = [write_h5(tmp_path / "a.h5", {"x": TEXTS}), write_terminated(tmp_path / "b.h5", TEXTS)]
    assert RowDataset(paths, "x")[[1, 41, 1]] == ["a\0bc", "a", "a\0bc"]
    assert_travels(lambda **more: RowDataset(paths, Field("x", cache=True), **more), tmp_path)


def test_bfloat16_that_is_stored_as_opaque_bytes(tmp_path, native):
    values = torch.randn(5, 700, generator=torch.Generator().manual_seed(0)).bfloat16()
    bits = values.view(torch.int16).numpy().view("V2")
    np.savez(tmp_path / "a.npz", x=bits)
    for path in (write_h5(tmp_path / "a.h5", {"x": bits}), tmp_path / "a.npz"):
        for steps in ([], [CenterCrop(9)], [Normalize(1, 2)], [Resize(50), Normalize(0, 1)]):
            ds = RowDataset(path, Field("x", dtype=torch.bfloat16, transform=steps), native=native)
            expected = list(values)
            for step in steps:
                expected = list(map(step, expected))
            torch.testing.assert_close(ds[:], torch.stack(expected), rtol=0.01, atol=0.01)
        assert RowDataset(path, Field("x", dtype=torch.bfloat16))[3].equal(values[3])


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_column_names_of_several_levels(tmp_path, form):
    pd = pytest.importorskip("pandas")
    columns = pd.MultiIndex.from_product([["net"], ["tail", "nose"], ["y", "x"]])
    frame = pd.DataFrame(np.arange(12.0).reshape(3, 4), columns=columns)
    frame["net", "nose", "y"] = [7, 8, 9]
    frame.to_hdf(tmp_path / "a.h5", key="poses", format=form)
    batch = RowDataset(tmp_path / "a.h5", "poses")[:]
    assert_equal(batch, {"/".join(name): frame[name].to_numpy() for name in columns})
    stacked = RowDataset(tmp_path / "a.h5", Field("poses", columns=frame.columns))[:]
    assert_equal(stacked, frame.to_numpy())


@pytest.mark.parametrize("dtype", ["m8", "m8[M]", "m8[Y]"])
def test_durations_without_a_fixed_length_count_as_in_numpy(tmp_path, dtype):
    np.savez(tmp_path / "a.npz", x=(values := np.arange(3).astype(dtype)))
    got = RowDataset(tmp_path / "a.npz", Field("x", dtype="timedelta64[s]"))[:]
    assert_same(got.numpy(), values.astype("m8[s]").astype("i8"))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_damage_to_the_root_group_names_the_file(tmp_path, libver):
    content = write_h5(tmp_path / "good.h5", {"x": np.zeros(5)}, libver).read_bytes()
    failures = 0
    for at in range(48, 200, 4):
        path = tmp_path / f"bad{at}.h5"
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        for read in (lambda x: RowDataset(x, "x")[:], lambda x: h5feed.open(x)["x"][:]):
            try:
                read(path)
            except (FormatError, KeyError) as error:
                assert path.name in str(error)
                failures += 1
    assert failures
