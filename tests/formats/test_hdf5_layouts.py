"""Where an HDF5 array's bytes are, and what they mean."""

import sys

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import h5feed
from oracle import assert_matches_h5py, assert_same, assert_samples, numbers, patch, write_h5


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [None, 512, 4096])
def test_contiguous_arrays_are_native(tmp_path, libver, user_block):
    arrays = {"odd": np.zeros(3, "u1"), "x": numbers((9, 4, 3), "f8")}  # so that x is unaligned
    assert_matches_h5py(write_h5(tmp_path / "a.h5", arrays, libver, user_block), native=True)


@pytest.mark.parametrize("user_block", [None, 512])
def test_an_array_that_was_never_written_reads_as_its_fill(tmp_path, user_block):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=user_block) as file:
        file.create_dataset("x", (5, 2), "i4", fillvalue=7)
        file["other"] = np.arange(500)
    assert_matches_h5py(tmp_path / "a.h5", native=False)


@pytest.mark.parametrize(
    "values", [np.float32(3), h5py.Empty("f4"), np.zeros((0, 3)), np.zeros((3, 0))]
)
def test_scalar_null_and_empty_arrays(tmp_path, values):
    assert_matches_h5py(write_h5(tmp_path / "a.h5", {"x": values}), native=True)


@pytest.mark.parametrize("key", ["direct", "soft", "group/x"])
@pytest.mark.parametrize("options", [{}, {"chunks": (2,)}, {"scaleoffset": 0}])
def test_an_external_link_is_read_from_the_other_file(tmp_path, key, options):
    write_h5(tmp_path / "other.h5", {"g/x": np.arange(10, 20)}, **options)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/x"] = np.arange(1000)
        file["direct"] = h5py.ExternalLink("other.h5", "g/x")
        file["soft"] = h5py.SoftLink("/direct")
        file["group"] = h5py.ExternalLink("other.h5", "g")
    assert_matches_h5py(tmp_path / "a.h5", key, native="scaleoffset" not in options)


def test_soft_links_may_dangle_and_loop(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/x"] = [1, 2]
        for name, target in {"alias": "/g/x", "gone": "/no", "knot": "/knot", "g/up": "/"}.items():
            file[name] = h5py.SoftLink(target)
    group = h5feed.open(tmp_path / "a.h5")
    assert list(group) == ["alias", "g"]
    assert "gone" not in group and "knot" not in group
    assert group["g/up/g/up/alias"][:].tolist() == [1, 2]
    assert list(h5feed.RowDataset(tmp_path / "a.h5", "*")[0]) == ["alias", "g/x"]
    with pytest.raises(KeyError, match="broken link"):
        group["gone"]


def test_compact_bytes_are_kept_in_the_layout(tmp_path):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_layout(h5d.COMPACT)
    path = write_h5(tmp_path / "a.h5", {"x": numbers((6, 2))}, dcpl=creation)
    assert_matches_h5py(path, native=True)


def test_external_storage_falls_back(tmp_path):
    (tmp_path / "raw").touch()
    external = [(str(tmp_path / "raw"), 5, h5py.h5f.UNLIMITED)]
    path = write_h5(tmp_path / "a.h5", {"x": numbers((6, 2))}, external=external)
    assert "external storage" in assert_matches_h5py(path, native=False).explain()


@pytest.mark.parametrize("driver", ["family", "split"])
def test_a_piece_of_a_family_or_split_file_is_refused(tmp_path, driver):
    name, options = ("a%d.h5", {"memb_size": 4096}) if driver == "family" else ("a", {})
    with h5py.File(tmp_path / name, "w", driver=driver, **options) as file:
        file["x"] = np.arange(5000)
    with pytest.raises(h5feed.FormatError):
        h5feed.open(tmp_path / ("a0.h5" if driver == "family" else "a-m.h5"))["x"][:]


def write_typed(path, stored, raw=None):
    """Six elements of an HDF5 type, from arbitrary bytes."""
    raw = raw or np.random.default_rng(0).bytes(6 * stored.get_size())
    with h5py.File(path, "w") as file:
        dataset = h5d.create(file.id, b"x", stored, h5s.create_simple((6,)))
        dataset.write(h5s.ALL, h5s.ALL, np.frombuffer(raw, f"V{stored.get_size()}"), stored)
    return path


def altered(base, **settings):
    stored = base.copy()
    for name, value in settings.items():
        getattr(stored, f"set_{name}")(*np.atleast_1d(value).tolist())
    return stored


def compound(**members):
    stored, offset = h5t.create(h5t.COMPOUND, sum(m.get_size() for m in members.values())), 0
    for name, member in members.items():
        stored.insert(name.encode(), offset, member)
        offset += member.get_size()
    return stored


def out_of_order(first, second, kind):
    stored = h5t.create(h5t.COMPOUND, 8)
    stored.insert(first, 4, kind)
    stored.insert(second, 0, h5t.IEEE_F32LE)
    return stored


CONVERTED = {
    "12 bits": lambda: altered(h5t.STD_I16LE, precision=12),
    "bit offset": lambda: altered(h5t.STD_U16LE, precision=8, offset=4),
    "space-padded": lambda: altered(h5t.C_S1, size=4, strpad=h5t.STR_SPACEPAD),
    "imaginary first": lambda: out_of_order(b"r", b"i", h5t.IEEE_F32LE),
    "members out of order": lambda: out_of_order(b"a", b"b", CONVERTED["12 bits"]()),
    "bfloat16": lambda: altered(h5t.IEEE_F32LE, fields=(15, 7, 8, 0, 7), precision=16, size=2),
}


@pytest.mark.parametrize(
    ("name", "nested"),
    [(name, nested) for name in CONVERTED for nested in {False, name != "bfloat16"}],
)
def test_a_type_that_hdf5_converts_falls_back(tmp_path, name, nested):
    stored = compound(a=h5t.STD_I8LE, b=CONVERTED[name]()) if nested else CONVERTED[name]()
    raw = (b"a\0b  c  d " * 10)[: 6 * stored.get_size()]
    assert_matches_h5py(write_typed(tmp_path / "a.h5", stored, raw), native=False)


@pytest.mark.parametrize(
    "dtype",
    [
        *("?", "f2", ">i4", "c8", ">c16", "S3", "V5", np.longdouble),
        h5py.enum_dtype({"a": 0, "b": 1}, "i2"),
        np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", [("d", "S2")])], align=True),
        np.dtype(("f4", (2, 3))),
        np.dtype((("i2", (2,)), (3,))),
    ],
    ids=str,
)
def test_types_that_need_no_conversion_are_native(tmp_path, dtype):
    stored = h5t.py_create(np.dtype(dtype), logical=True)
    raw = np.random.default_rng(0).integers(0, 2, 6 * stored.get_size(), "u1").tobytes()
    raw = np.arange(6, dtype=dtype).tobytes() if dtype is np.longdouble else raw
    assert_matches_h5py(write_typed(tmp_path / "a.h5", stored, raw), native=True)


@pytest.mark.parametrize(
    "name", ["STD_B8LE", "STD_B16BE", "STD_I8BE", "STD_U8BE", "COMPLEX_IEEE_F32LE"]
)
def test_safe_types_that_h5py_would_not_write_are_native(tmp_path, name):
    if not hasattr(h5t, name):
        pytest.skip("needs HDF5 2.0")
    assert_matches_h5py(write_typed(tmp_path / "a.h5", getattr(h5t, name)), native=True)


def test_a_type_with_no_dtype_is_named(tmp_path):
    path = write_typed(tmp_path / "a.h5", altered(h5t.STD_I32LE, size=3))
    for read in (lambda: h5feed.open(path)["x"][0], lambda: h5feed.RowDataset(path)):
        with pytest.raises(h5feed.FormatError, match=r'a\.h5: "x".*no NumPy type'):
            read()


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [None, 1024])
def test_arrays_among_many_alike_keep_their_own_layouts(tmp_path, libver, user_block):
    def fill(group, seed):
        for i in range(40):
            group[f"a{i}"] = numbers((2, 3), "i4", seed + i)

    with h5py.File(tmp_path / "other.h5", "w", libver=libver, userblock_size=user_block) as file:
        fill(file, 100)
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=user_block) as file:
        fill(file, 0)
        file["b0"], file["b1"] = numbers((3, 2), "i4"), numbers((2, 3), ">i4")
        file.create_dataset("b2", (2, 3), "i4")
        for i in range(1, 4):
            file.create_dataset(f"c{i}", (i,), ("i4", (2,)))[:] = numbers((i, 2), "i4", i)
            file[f"d{i}"], file[f"e{i}"] = np.int32(i), numbers((i - 1, 3), "i4")
        file["b3"], file["b4"] = h5py.SoftLink("/a7"), h5py.ExternalLink("other.h5", "a7")
        file["linked"] = h5py.ExternalLink("other.h5", "/")
        keys = [*list(file)[:-1], *(f"linked/a{i}" for i in range(40))]
        expected = [file[key][...] for key in keys]
    with pytest.warns(h5feed.FallbackWarning, match="never written"):
        assert_samples(h5feed.ItemDataset(tmp_path / "a.h5", keys=keys), expected, collate=list)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_alike_arrays_are_indexed_without_opening_each(tmp_path, monkeypatch, libver):
    path = write_h5(
        tmp_path / "a.h5", {f"a{i}": np.full((i + 1, 2), i) for i in range(200)}, libver
    )
    with h5py.File(path, "a", libver=libver) as file:
        for key, array in file.items():
            array.attrs["label"] = key
    opened, real = [], h5d.open
    monkeypatch.setattr(h5d, "open", lambda *names: opened.append(names) or real(*names))
    items = h5feed.ItemDataset(path, keys="*")[:]
    assert [item.tolist() for item in items] == [[[i, i]] * (i + 1) for i in range(200)]
    assert len(opened) < 20


def test_a_damaged_header_among_many_alike_is_noticed(tmp_path):
    path = write_h5(tmp_path / "a.h5", {f"a{i}": [i, i] for i in range(40)}, "latest")
    with h5py.File(path) as file:
        address, other = (np.uint64(file[key].id.get_offset()).tobytes() for key in ("a30", "a31"))
    patch(path, path.read_bytes().index(b"\1" + address) + 1, other)
    with pytest.raises(h5feed.FormatError, match="a30"):
        h5feed.ItemDataset(path, keys="*")


def test_offsets_past_4_gib_and_a_read_past_2_gib(tmp_path):
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        x = file.create_dataset("x", (5 << 10, 1 << 20), "u1", fill_time="never")
        x[0, :3], x[2100, -3:], x[-1, -3:] = [1, 2, 3], [4, 5, 6], [7, 8, 9]
        file.create_dataset("chunked", data=numbers((9, 4)), chunks=(2, 4), compression="gzip")
    assert_matches_h5py(tmp_path / "sparse.h5", "chunked", native=True)
    array = h5feed.open(tmp_path / "sparse.h5")["x"]
    assert array.native
    assert array[-1][-3:].tolist() == array[[5119], -3:][0].tolist() == [7, 8, 9]
    if sys.maxsize > 2**32:
        large = array[:2101]
        assert_same(large[[0, 0, -1], [0, 2, -1]], np.array([1, 3, 6], "u1"))
        assert np.count_nonzero(large) == 6
