"""Sparse matrices, as AnnData and `scipy.sparse.save_npz` write them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import printable
from ...layout.layout import MOST_BYTES, Layout, Recipe, derived
from ..source import Kind, Source, join, parts
from .common import (
    Convention,
    Named,
    as_text,
    attribute,
    member,
    refusal,
    require_integers,
    text_attribute,
)

_FORMATS = ("csr", "csc", "coo", "bsr", "dia")
_MOST_DESCRIBING_BYTES = 1024


def _small_array(source: Source, path: str) -> Any:
    layout = source.layout(path)
    plain = layout and not layout.encoding.problem and not layout.encoding.dtype.hasobject
    return (
        source.values(path)
        if layout and plain and layout.nbytes <= _MOST_DESCRIBING_BYTES
        else None
    )


def _in_anndata(path: str) -> str:
    """The code that converts the matrix at a path."""
    group, *inside = parts(path) or ["X"]
    if group == "raw":
        return "raw = adata.raw.to_adata(); raw.X = raw.X.tocsr(); adata.raw = raw"
    matrix = printable(f"adata.{group}" + "".join(f"[{name!r}]" for name in inside))
    return f"{matrix} = {matrix}.tocsr()"


def _describe(source: Source, path: str) -> tuple[str, Any, str]:
    """A group's sparse format, its shape, and the code that converts it to CSR."""
    kind = text_attribute(source, path, "encoding-type").removesuffix("_matrix")
    shape = attribute(source, path, "shape")
    if not kind:  # anndata before 0.7
        kind = text_attribute(source, path, "h5sparse_format")
        shape = attribute(source, path, "h5sparse_shape")
    if kind:
        return kind, shape, f"`{_in_anndata(path)}`, and then `adata.write_h5ad(path)`"
    kind, shape = (_small_array(source, join(path, name)) for name in ("format", "shape"))
    return (
        as_text(kind),
        shape,
        "`scipy.sparse.save_npz(path, scipy.sparse.load_npz(path).tocsr())`",
    )


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored or source.kind(join(path, "data")) is not Kind.ARRAY:
        return None
    kind, shape, conversion = _describe(source, path)
    if kind not in _FORMATS:
        return None
    name = "AnnData" if "adata" in conversion else "SciPy"
    return Convention(
        name, "its sparse rows", lambda: _decode(source, path, kind, shape, conversion)
    )


def _decode(source: Source, path: str, kind: str, shape: Any, conversion: str) -> Layout:
    if kind != "csr" and np.size(shape) <= 2:
        problem = (
            f"it is a {kind.upper()} matrix, and only a CSR matrix stores each row in one piece"
        )
        raise refusal(source, path, f"{problem}. Convert it with {conversion}")
    if np.size(shape) > 2:
        raise refusal(source, path, "it is no matrix. Reshape it to two axes, and save it as CSR")
    arrays = (member(source, join(path, name), path) for name in ("data", "indptr", "indices"))
    return sparse_rows(source, path, shape, *arrays)


def sparse_rows(
    source: Source, path: str, shape: Any, values: Named, offsets: Named, columns: Named
) -> Layout:
    shape = np.asarray(shape)
    if (
        shape.shape != (2,)
        or shape.dtype.kind not in "iu"
        or not 0 <= shape.min() <= shape.max() < MOST_BYTES >> 5
    ):
        raise refusal(
            source, path, f"its shape {shape} is not that of a matrix. Save it with two axes"
        )
    rows = require_integers(source, offsets, "the offsets of the rows") - 1
    count, dtype = require_integers(source, columns, "columns"), values[1].encoding.decoded_dtype
    if rows != shape[0] or values[1].shape != (count,) or dtype.kind not in "biufc":
        raise refusal(
            source,
            path,
            f"its parts do not agree: it has {shape[0]} rows, {rows + 1} offsets, {count} columns, "
            f"and {dtype} values of shape {values[1].shape}. Write the file again",
        )
    dtype = dtype.newbyteorder("=")
    return derived(Recipe.SPARSE, dtype, tuple(shape.tolist()), [values, offsets, columns])
