import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.nn.utils.rnn import pad_sequence

from h5feed import Field, FormatError, ItemDataset, Loader, RowDataset
from h5feed.transforms import Normalize, Pad
from oracle import assert_equal, assert_samples, assert_travels, numbers, write_h5

OFFSETS = np.array([0, 2, 2, 7, 8], "u4")


@pytest.fixture
def flat(tmp_path):
    values = numbers((8, 2), "i4")
    path = write_h5(tmp_path / "flat.h5", {"x": values, "offsets": OFFSETS, "y": np.arange(4)})
    return path, np.split(values, OFFSETS[1:-1])


def test_offsets_cut_an_array_into_rows(flat, native):
    path, rows = flat
    assert_samples(RowDataset(path, Field("x", offsets="offsets"), native=native), rows, list)
    fields = [Field("x", offsets="offsets", transform=each) for each in (Pad(fill=-1), len)]
    padded, lengths, _ = RowDataset(path, (*fields, "y"), native=native)[:]
    assert_equal(padded, pad_sequence(list(map(torch.from_numpy, rows)), True, -1))
    assert lengths.tolist() == [2, 0, 5, 1]


def test_ragged_rows_have_windows_and_shifts(flat, native):
    path, rows = flat
    fields = Field("x", offsets="offsets", window=[0, 1]), Field("x", offsets="offsets", shift=1)
    ds = RowDataset(path, fields, native=native)
    assert_equal(
        [ds[i] for i in range(len(ds))], [(rows[i : i + 2], rows[i + 1]) for i in range(3)]
    )


def test_ragged_rows_survive_pickling_workers_subsets_and_an_index_cache(flat, tmp_path):
    field = Field("x", offsets="offsets", transform=Pad(4))
    assert_travels(lambda **more: RowDataset(flat[0], (field, "y"), **more), tmp_path)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
@pytest.mark.parametrize("last", [1, 9, -1, -(2**63), 2**63 - 1])
def test_bad_offsets_fail_only_their_own_batch(tmp_path, native, dtype, last):
    offsets = np.array([0, 2, last, 8]).astype(dtype)
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(8), "offsets": offsets})
    ds = RowDataset(path, Field("x", offsets="offsets", transform=Pad()), native=native)
    batches = iter(Loader(ds, batch_sampler=[[0], [1], [0]]))
    assert next(batches).tolist() == [[0, 1]]
    with pytest.raises(FormatError, match=r'a\.h5: "offsets" says that row 1 runs from 2'):
        next(batches)
    assert next(batches).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [(np.zeros(3), "as integers on one axis"), (np.zeros(0, int), "Start it with 0")],
)
def test_offsets_of_the_wrong_kind_are_refused(tmp_path, offsets, message):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(8), "offsets": offsets})
    with pytest.raises(FormatError, match=message):
        RowDataset(path, Field("x", offsets="offsets"))


def test_offsets_and_counts_must_cover_the_values(tmp_path):
    arrays = {"x": np.arange(10), "starts": [0, 3, 6], "ends": [3, 6, 10], "later": [5, 9, 10]}
    path = write_h5(tmp_path / "a.h5", arrays)
    for key in ("starts", "ends"):
        with pytest.raises(ValueError, match=r"from 0 to 10.*\(key, None\).*\(None, key\).*counts"):
            RowDataset(path, Field("x", offsets=key))
    with pytest.raises(ValueError, match="adds up to 9, but"):
        RowDataset(path, Field("x", counts="starts"))
    overlapping = RowDataset(path, Field("x", offsets=("starts", "later")))
    assert overlapping[1].tolist() == list(range(3, 9))
    for by in (None, "order"):
        with pytest.raises(ValueError, match="its ragged rows overlap"):
            overlapping.split([0.5, 0.5], by=by)


def matrix(rows, seed=0):
    values = numbers((rows, 30), seed=seed)
    return scipy.sparse.csr_matrix(values * (values > 80))


@pytest.fixture
def cells(tmp_path):
    matrices = [matrix(5), matrix(3, 1), matrix(4, 2)]
    anndata.AnnData(matrices[0]).write_h5ad(tmp_path / "0.h5ad")
    anndata.AnnData(matrices[1]).write_h5ad(tmp_path / "1.h5ad", compression="gzip")
    anndata.AnnData(matrices[2].toarray()).write_h5ad(tmp_path / "2.h5ad")
    return tmp_path / "*.h5ad", scipy.sparse.vstack(matrices).toarray()


def test_sparse_and_dense_anndata_files_give_dense_rows(cells, native):
    files, dense = cells
    genes = [29, 3, 3, 7]
    scaled = Field("X", select=genes, transform=Normalize(np.arange(4), 2, torch.float64))
    ds = RowDataset(files, ("X", Field("X", dtype="i2"), scaled), native=native)
    assert_samples(ds, [(row, row.astype("i2"), (row[genes] - np.arange(4)) / 2) for row in dense])
    assert_equal(ItemDataset(files, "X", native=native)[1], dense[5:8])


def test_sparse_rows_survive_pickling_workers_subsets_and_an_index_cache(cells, tmp_path):
    assert_travels(lambda **more: RowDataset(cells[0], "X", **more), tmp_path)


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("key", [".", None])
def test_a_matrix_that_scipy_saved(tmp_path, native, compressed, key):
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix(6), compressed)
    assert_samples(RowDataset(path, key, native=native), list(matrix(6).toarray()))


def test_other_sparse_formats_name_the_conversion(tmp_path):
    anndata.AnnData(matrix(4).tocsc()).write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(FormatError, match=r'"X" .* a CSC matrix.*adata\.X\.tocsr'):
        RowDataset(tmp_path / "a.h5ad", "X")
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix(4).tocoo())
    with pytest.raises(FormatError, match=r"a COO matrix.*load_npz\(path\)\.tocsr"):
        RowDataset(tmp_path / "a.npz", ".")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("indices", 30, "row 3 in column 30, but the matrix has 30 columns"),
        ("indices", -1, "row 3 in column -1"),
        ("indptr", 0, "offsets must never fall"),
        ("indptr", 10**6, "must lie from 0 to"),
    ],
)
@pytest.mark.parametrize("select", [None, [0]])
def test_a_damaged_matrix_is_a_format_error(tmp_path, native, key, value, message, select):
    anndata.AnnData(matrix(4)).write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        file["X"][key][-1] = value
    ds = RowDataset(path, Field("X", select=select), native=native)
    assert len(ds[:3]) == 3
    for read in (lambda: ds[3], lambda: list(Loader(ds, batch_size=2))):
        with pytest.raises(FormatError, match=f'"X/{key}".*{message}'):
            read()


def test_the_columns_of_a_csr_matrix_are_no_samples(cells):
    with pytest.raises(ValueError, match="save the matrix transposed"):
        RowDataset(cells[0], "X", axis=1)
