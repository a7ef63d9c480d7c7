import h5py
import hdf5storage
import numpy as np
import pytest
import scipy.sparse
import torch

import h5feed
from h5feed import Field, FormatError, ItemDataset, PatchDataset, RowDataset
from h5feed.transforms import CenterCrop, Normalize, Pad
from oracle import assert_equal, assert_samples, assert_travels, assert_values, corpus, numbers


@pytest.fixture(params=[False, True], ids=["as MATLAB writes", "with Python's shapes"])
def save(request, tmp_path):
    def write(name="a.mat", **variables):
        path = str(tmp_path / name)
        hdf5storage.savemat(path, variables, store_python_metadata=request.param)
        return path

    return write


def cell(*values):
    cells = np.empty((1, len(values)), object)
    for i, value in enumerate(values):
        cells[0, i] = value
    return cells


def test_arrays_read_as_hdf5storage_does(save, native):
    variables = {
        "matrix": numbers((40, 6), "f8"),
        "compressed": numbers((50, 30, 7), "i2"),
        "complex": numbers((3, 2), "c8") * (1 + 2j),
        "logical": numbers((4, 3)) > 50,
        "vector": numbers(5, "u1"),
        "scalar": np.float64(3),
        "empty": np.zeros((0, 3), "f4"),
    }
    path = save(**variables, s={"inner": numbers((2, 3))})
    got, loaded = ItemDataset(path, "*", decode=True, native=native)[0], hdf5storage.loadmat(path)
    assert got.keys() == {*variables, "s/inner"}
    assert_values(got.pop("s/inner"), numbers((2, 3)))
    for key, values in got.items():
        assert_values(values, loaded[key])
        if values.ndim:
            assert_values(RowDataset(path, key, decode=True, native=native)[:], loaded[key])


def test_every_option_counts_axes_as_matlab_does(save, native):
    x = numbers((6, 4, 5), "f8")
    files, both = [save(x=x), save("b.mat", x=x + 1)], np.concatenate([x, x + 1])
    options = {"decode": True, "native": native}
    steps = [CenterCrop(2, axes=0), Normalize(np.arange(5), 2, torch.float64)]
    fields = (
        Field("x", select=np.s_[1:, 2], cache=True),
        Field("x", window=[0, 1]),
        Field("x", transform=steps),
    )
    samples = [
        (both[i, 1:, 2], both[i : i + 2], (both[i, 1:3] - np.arange(5)) / 2) for i in range(11)
    ]
    assert_samples(RowDataset(files, fields, across_files=True, **options), samples)
    assert_samples(RowDataset(files[0], "x", axis=-1, **options), list(np.moveaxis(x, -1, 0)))
    assert_samples(PatchDataset(files[0], "x", (2, 5), **options), [x[:, :2], x[:, 2:]])


def test_characters_are_text(save, native):
    path = save(word="héllo 😀", nothing="", names=cell("cat", "", "zébra"))
    fields = [Field(key, whole=True) for key in ("word", "nothing")]
    *texts, name = RowDataset(path, (*fields, "names"), decode=True, native=native)[2]
    assert (np.ravel(texts).tolist(), name) == (["héllo 😀", ""], "zébra")


@pytest.mark.parametrize("shape", [(1, -1), (-1, 1)])
def test_a_cell_of_vectors_gives_ragged_rows_without_an_option(save, native, shape):
    rows = [numbers(n, "f8", n) for n in (3, 0, 1, 5000)]
    path = save(c=cell(*(row.reshape(shape) if len(row) else np.zeros((0, 0)) for row in rows)))
    assert_samples(RowDataset(path, "c", native=native), rows, list)
    padded = RowDataset(path, Field("c", dtype="f4", transform=Pad(4)), native=native)[:]
    assert_values(padded, np.array([np.pad(row, (0, 4))[:4] for row in rows], "f4"))


def test_a_cell_of_matrices_keeps_their_shapes(save, native, tmp_path):
    boxes = [numbers((2, 4), "i2"), numbers((1, 4), "f4"), np.zeros((0, 0)), numbers((3, 4)) > 9]
    path = save(boxes=cell(*boxes))
    expected = [box.reshape(-1, 4).astype("f4") for box in boxes]
    assert_equal(RowDataset(path, Field("boxes", cache=True), native=native)[:], expected)
    field = Field("boxes", transform=Pad(3))
    assert_travels(lambda **more: RowDataset(path, field, native=native, **more), tmp_path)


def test_the_cells_of_all_files_get_one_rank_and_dtype(save):
    lists = [np.ones((1, 4), "f4"), np.zeros((0, 4))], [np.ones((2, 4), "i2")], [np.zeros((0, 0))]
    files = [save(f"{i}.mat", c=cell(*each)) for i, each in enumerate(lists)]
    assert_equal(RowDataset(files, "c")[:], [np.ones((n, 4), "f4") for n in (1, 0, 2, 0)])
    padded = RowDataset(files, Field("c", transform=[Pad(2), Pad(5, axis=1)]))[:]
    assert (padded.shape, padded.sum()) == ((4, 2, 5), 12)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (cell("a", np.ones((1, 2))), "mixes kinds of values"),
        (cell(cell(np.ones((1, 2)))), "cell that holds a cell"),
        (cell({"a": np.ones((1, 1))}), "cell that holds a struct"),
        (cell(*np.ones((4, 1, 1))).reshape(2, 2), r"cell of shape \(2, 2\)"),
    ],
)
def test_other_cells_are_refused_by_name(save, value, message):
    with pytest.raises(FormatError, match=f'a.mat: "c" cannot be read: .*{message}'):
        RowDataset(save(c=value), "c", decode=True)


def test_the_default_keeps_the_stored_order_and_warns(save):
    x = numbers((4, 6))
    path = save(x=x, one=np.ones((1, 1)))
    for make in (RowDataset, lambda *arguments: PatchDataset(*arguments, 2)):
        with pytest.raises(ValueError, match=r"shape \(4, 6\) in MATLAB.* the shape \(6, 4\)"):
            make(path, "x")
    assert_values(RowDataset(path, "x", axis=0)[:], x)
    assert_values(RowDataset(path, Field("x", axis=-1))[:], x.T)
    assert_values(RowDataset(path, Field("x", decode=True))[:], x)
    assert_values(PatchDataset(path, "x", 2, axes=0)[1], x[2:])
    assert_values(ItemDataset(path, "x")[0], x)
    assert_values(RowDataset(path, ("one", Field("x", whole=True)))[0][1], x)
    assert_values(RowDataset(path, "x", decode=False)[:], x.T)
    assert len(RowDataset(path, "one")) == 1


def test_a_glob_of_keys_passes_over_the_contents_of_cells(save):
    path = save(a=numbers((2, 2)), c=cell(np.ones((1, 2))))
    assert ItemDataset(path, h5feed.Origin("key"), keys="**", decode=True)[:] == ["a", "c"]


def test_references_are_keys(save, native):
    path = save(c=cell(*(np.full((1, 2), float(i)) for i in range(12)), {"a": np.ones((1, 1))}))
    group = h5feed.open(path, native=native)
    *arrays, struct = (group["#refs#"][each] for each in group["c"][:, 0])
    assert [each[0, 0] for each in arrays] == list(range(12))
    assert list(struct) == ["a"]
    assert group["c"][0, 0] in group
    with pytest.raises(ValueError, match=r"a\.mat.*a null reference"):
        group[h5py.Reference()]
    with h5py.File(path) as file:
        assert list(group[file.ref]) == list(group)
    with pytest.raises(KeyError, match="another file"):
        h5feed.open(save("b.mat", x=1.0))[group["c"][11, 0]]


MATLAB = [path for path in corpus("*.mat") if h5py.is_hdf5(path)]


def as_text(codes):
    rows = np.moveaxis(codes.T, 1, -1).reshape(-1, codes.shape[-2]).astype("<u2")
    return [row.tobytes().decode("utf-16-le") for row in rows]


@pytest.mark.parametrize("path", MATLAB, ids=lambda path: path.name)
def test_public_files_read_as_hdf5storage_does_or_are_refused_by_name(path, native):
    with h5py.File(path) as file:
        for key, stored in file.items():
            kind = stored.attrs.get("MATLAB_class", b"").decode()
            sparse = "MATLAB_sparse" in stored.attrs
            if isinstance(stored, h5py.Group) and not sparse:
                continue
            try:
                got = ItemDataset(path, key, decode=True, native=native)[0]
            except FormatError as error:
                assert kind not in ("double", "single", "logical", "char")
                assert kind in str(error)
                continue
            if sparse:
                parts = [stored[name][:] if name in stored else [] for name in ("data", "ir", "jc")]
                parts[0] = hdf5storage.utilities.decode_complex(np.asarray(parts[0]))
                shape = int(stored.attrs["MATLAB_sparse"]), len(parts[2]) - 1
                dense = scipy.sparse.csc_matrix(tuple(parts), shape).toarray()
                np.testing.assert_array_equal(got, dense)
                assert len(RowDataset(path, key, axis=1, decode=True)) == shape[1]
            elif "MATLAB_empty" in stored.attrs:
                assert got == [""] if kind == "char" else list(got.shape) == stored[:].tolist()
            elif kind == "char":
                assert np.ravel(got).tolist() == as_text(stored[:])
            elif kind == "cell":
                texts = [file[each] for each in stored[:].flat]
                assert got == ["" if "MATLAB_empty" in x.attrs else as_text(x[:])[0] for x in texts]
            else:
                assert_values(got, hdf5storage.loadmat(str(path), variable_names=[key])[key])


def test_a_window_continues_into_a_file_of_one_row(tmp_path):
    for number, values in enumerate([[0.0, 1, 2], [3.0], [4.0, 5]]):
        with h5py.File(tmp_path / f"{number}.mat", "w") as file:
            file["x"] = np.array([values])  # MATLAB stores an n by 1 matrix as 1 by n
            file["x"].attrs["MATLAB_class"] = np.bytes_("double")
    ds = RowDataset(tmp_path, Field("x", window=[0, 1, 2]), across_files=True)
    assert ds[:].flatten(1).tolist() == [[n, n + 1, n + 2] for n in range(4)]
