import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from h5feed import Field, FormatError, ItemDataset, RowDataset
from oracle import assert_samples, assert_travels, assert_values, corpus


def write(path, compression=None, **columns):
    obs = pd.DataFrame(columns)
    obs.index = obs.index.astype(str).astype(object)
    with anndata.settings.override(allow_write_nullable_strings=True):
        data = anndata.AnnData(scipy.sparse.csr_matrix((len(obs), 2)), obs)
        data.write_h5ad(path, compression=compression, convert_strings_to_categoricals=False)
    return path


@pytest.fixture
def donors(tmp_path):
    columns = [
        pd.Categorical(["T", "B", None, "T"], ["T", "unused", "B"], ordered=True),
        pd.Categorical(["NK", "é", "T"]),
        np.array(["mast", "B"], object),  # as anndata leaves a column in which nothing repeats
    ]
    files = [
        write(tmp_path / f"{i}.h5ad", "gzip" * (i % 2) or None, kind=c)
        for i, c in enumerate(columns)
    ]
    return files, ["T", "B", None, "T", "NK", "é", "T", "mast", "B"]


@pytest.mark.parametrize("decode", [None, False, True])
def test_codes_count_in_the_sorted_categories_of_all_files(donors, native, decode):
    files, labels = donors
    ds = RowDataset(files, Field("obs/kind", cache=bool(decode)), decode=decode, native=native)
    categories = ds.categories("obs/kind")
    assert categories == ["B", "NK", "T", "mast", "unused", "é"]
    assert_samples(ds, [np.int64(categories.index(each) if each else -1) for each in labels])


def test_categoricals_have_windows_casts_and_items(donors, tmp_path):
    field = Field("obs/kind", window=[0, 1], pad=-2, dtype="i2")
    ds = RowDataset(donors[0], field, across_files=True)
    assert_values(ds[[3, 6, 8]], np.array([[2, 1], [2, 3], [0, -2]], "i2"))
    assert ItemDataset(donors[0], "obs/kind")[1].tolist() == [1, 5, 2]
    assert_travels(lambda **more: RowDataset(donors[0], ("X", "obs/kind"), **more), tmp_path)


def test_numbers_can_be_categories(tmp_path):
    lists = ([10, 9], [100], ["a"])
    files = [write(tmp_path / f"{i}.h5ad", n=pd.Categorical(x)) for i, x in enumerate(lists)]
    ds = RowDataset(files[:2], "obs/n")
    assert (ds.categories("/obs/n"), ds[:].tolist()) == ([9, 10, 100], [1, 0, 2])
    with pytest.raises(KeyError, match=r'the key "X" is a categorical \(the dataset has obs/n\)'):
        ds.categories("X")
    with pytest.raises(ValueError, match=r"2\.h5ad.* has text as its categories"):
        RowDataset(files, "obs/n")


def test_fields_with_one_key_share_their_categories(tmp_path):
    first, second = (write(tmp_path / f"{x}.h5ad", kind=pd.Categorical([x])) for x in "ba")
    ds = RowDataset(first, ("obs/kind", Field("obs/kind", file=second)))
    assert [ds.categories("obs/kind")[code] for code in ds[0]] == ["b", "a"]


def test_the_array_of_codes_is_renumbered_too(donors):
    first, second, _ = donors[0]
    assert RowDataset([first, second], "obs/kind/codes", decode=False)[4:].tolist() == [0, 2, 1]
    ds = RowDataset([first, second], "obs/kind/codes")
    assert [ds.categories("obs/kind")[code] for code in ds[4:]] == ["NK", "é", "T"]


@pytest.mark.parametrize("code", [3, -2])
def test_a_code_without_a_category_is_a_format_error(donors, code):
    with h5py.File(donors[0][0], "a") as file:
        file["obs/kind/codes"][1] = code
    with pytest.raises(FormatError, match=f'codes" is damaged: row 1 has the code {code}'):
        RowDataset(donors[0], "obs/kind")[:]


def test_nullable_columns_have_nan(tmp_path, native):
    columns = {
        "count": pd.array([2**40 + 1, None, -3], "Int64"),
        "flag": pd.array([None, True, False], "boolean"),
        "name": pd.array(["a", "b", "c"], "string"),
        "gap": pd.array(["a", None, "c"], "string"),
    }
    path = write(tmp_path / "a.h5ad", **columns)
    for key in ("count", "flag"):
        values = anndata.read_h5ad(path).obs[key].to_numpy(float, na_value=np.nan)
        assert_values(RowDataset(path, f"obs/{key}", native=native)[:], values)
    assert RowDataset(path, "obs/name", native=native)[:] == ["a", "b", "c"]
    with pytest.raises(FormatError, match=r'"obs/gap" .* some of its text is missing'):
        RowDataset(path, "obs/gap")


def test_every_column_at_once(donors):
    path = donors[0][1]
    assert list(RowDataset(path, "*", groups="obs", decode=True)[0]) == ["_index", "kind"]


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("path", corpus("*.h5ad"), ids=lambda path: path.name)
def test_public_files_read_as_anndata_does(path, native):
    data = anndata.read_h5ad(path)
    matrices = {"X": data.X, **{f"layers/{key}": each for key, each in data.layers.items()}}
    for key, matrix in matrices.items():
        if matrix is None or getattr(matrix, "format", "csr") != "csr":
            continue
        dense = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
        assert_values(RowDataset(path, key, decode=True, native=native)[:], dense)
    for name, column in data.obs.items():
        ds = RowDataset(path, f"obs/{name}", decode=True, native=native)
        if column.dtype == "category":
            labels = pd.Categorical.from_codes(ds[:], ds.categories(f"obs/{name}"))
            assert labels.astype(str).tolist() == column.array.astype(str).tolist()
        elif pd.api.types.is_numeric_dtype(column):
            np.testing.assert_array_equal(ds[:], column.to_numpy(float, na_value=np.nan))
        else:
            assert ds[:] == column.tolist()


def test_a_categorical_of_anndata_0_7(tmp_path):
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        file["obs/kind"], file["obs/__categories/kind"] = np.array([0, -1, 1], "i1"), ["T", "B"]
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
    ds = RowDataset(path, decode=True)
    assert (ds[:].tolist(), ds.categories("obs/kind")) == ([1, -1, 0], ["B", "T"])
    assert RowDataset(path, "obs/kind", decode=False)[:].tolist() == [0, -1, 1]
