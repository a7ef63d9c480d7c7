"""Genes by name, against `anndata.concat`, in AnnData, 10x Genomics and loom files."""

import tempfile
import tracemalloc
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import assume, given
from hypothesis import strategies as st

from h5feed import Field, RowDataset
from h5feed.transforms import Normalize
from oracle import assert_values, numbers, write_h5


def write_10x(path, x, genes, group="matrix"):
    matrix = scipy.sparse.csc_matrix(x.T)
    ids, names = np.array([f"ID{each}" for each in genes], "S"), np.array(genes, "S")
    arrays = (
        {"features/id": ids, "features/name": names}
        if group == "matrix"
        else {"genes": ids, "gene_names": names}
    )
    arrays |= {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    arrays["barcodes"] = np.arange(len(x)).astype("S")
    write_h5(path, {f"{group}/{key}": values for key, values in arrays.items()})


def annotated(x, genes):
    return anndata.AnnData(x, var=pd.DataFrame(index=list(genes)))


# Each has the key, the sample axis and a function that writes it.
KINDS = {
    "dense": ("X", 0, lambda path, x, genes: annotated(x, genes).write_h5ad(path)),
    "sparse": (
        "X",
        0,
        lambda path, x, genes: annotated(scipy.sparse.csr_matrix(x), genes).write_h5ad(path),
    ),
    "10x": ("matrix", 0, write_10x),
    "old 10x": ("GRCh38", 0, lambda *given: write_10x(*given, "GRCh38")),
    "loom": (
        "matrix",
        1,
        lambda path, x, genes: write_h5(
            path, {"matrix": x.T, "row_attrs/Gene": np.array(genes, "S")}
        ),
    ),
}
GENES = st.lists(st.sampled_from("abcdefg"), min_size=1, unique=True)


@pytest.mark.filterwarnings("ignore")
@given(
    st.data(),
    st.sampled_from(list(KINDS)),
    st.lists(GENES, min_size=1, max_size=3),
    st.sampled_from([None, 0, np.nan]),
    st.booleans(),
)
def test_genes_are_joined_as_anndata_joins_them(data, kind, lists, fill, native):
    key, axis, write = KINDS[kind]
    matrices = [numbers((3, len(genes)), seed=n) % 3 for n, genes in enumerate(lists)]
    joined = anndata.concat(
        list(map(annotated, matrices, lists)),
        join="inner" if fill is None else "outer",
        fill_value=fill,
    )
    assume(joined.n_vars)
    columns = data.draw(st.permutations(list(joined.var_names)))
    options = {"columns": pd.Index(columns)} | ({} if fill is None else {"default": fill})
    with tempfile.TemporaryDirectory() as folder:
        for n, each in enumerate(zip(matrices, lists, strict=True)):
            write(Path(folder, f"{n}.h5"), *each)
        fields = (
            Field(key, **options),
            Field(key, **options, select=np.s_[::-2], transform=Normalize(1, 2)),
        )
        plain, scaled = RowDataset(folder, fields, axis=axis, native=native)[:]
    assert_values(plain, expected := np.asarray(joined[:, columns].X, "f4"))
    assert_values(scaled, (expected[:, ::-2] - 1) / 2)


@pytest.mark.parametrize(
    "select", [[5, 0, 3], [2, 2, 4], np.s_[::-2], np.arange(6) % 2 == 0, [[0, 1], [4, 2]], 3]
)
def test_any_columns_of_a_10x_matrix(tmp_path, select):
    write_10x(path := tmp_path / "a.h5", x := numbers((9, 6), "i4") % 3, list("abcdef"))
    assert_values(RowDataset(path, Field("matrix", select=select))[:], x[:, select])
    assert_values(RowDataset(path, Field("matrix", columns=["IDc", "a"]))[:], x[:, [2, 0]])


def test_a_gene_that_is_absent_or_ambiguous_is_named(tmp_path):
    write_10x(path := tmp_path / "a.h5", numbers((2, 3), "i4"), list("abc"))
    with pytest.raises(KeyError, match=r"a\.h5.*no gene z.*default=0"):
        RowDataset(path, Field("matrix", columns=["a", "z"]))
    with pytest.raises(ValueError, match="cannot hold `default=nan`"):
        RowDataset(path, Field("matrix", columns=["a", "z"], default=np.nan))
    with h5py.File(path, "a") as file:
        file["matrix/features/name"][2] = b"a"
    with pytest.raises(ValueError, match="several genes named a"):
        RowDataset(path, Field("matrix", columns=["a"]))


def test_one_long_name_does_not_widen_the_others(tmp_path):
    names = [f"gene{n}" for n in range(5000)] + ["x" * 50_000]
    anndata.AnnData(obs=pd.DataFrame({"kind": pd.Categorical(names)}, index=names)).write_h5ad(
        path := tmp_path / "a.h5ad"
    )
    tracemalloc.start()
    assert RowDataset(path, "obs/kind").categories("obs/kind") == sorted(names)
    assert tracemalloc.get_traced_memory()[1] < 20 << 20
    tracemalloc.stop()
