"""10x Genomics' count matrices. Each is CSC of genes by cells, which is CSR of cells by genes."""

from __future__ import annotations

import numpy as np

from ...layout.decoding import Dimension
from ...layout.layout import Layout
from ..source import Source, join, parts
from .common import Convention, member
from .genes import gene_dimension
from .sparse import sparse_rows

_PARTS = ("data", "indptr", "indices")
# Before version 3 of Cell Ranger, the group had a genome's name, and the last two of these.
_NAMES = ("features/id", "features/name", "genes", "gene_names")


def is_matrix(source: Source, path: str) -> bool:
    """It has no attribute that gives it away."""
    if len(parts(path)) != 1 or not all(
        source.has(join(path, name)) for name in ("indptr", "shape", "data", "indices")
    ):
        return False
    return any(
        source.has(join(path, name)) for name in ("barcodes", "features", "genes", "gene_names")
    )


def _decode(source: Source, path: str) -> Layout:
    shape = np.atleast_1d(source.values(member(source, join(path, "shape"), path)[0]))[::-1]
    layout = sparse_rows(
        source, path, shape, *(member(source, join(path, x), path) for x in _PARTS)
    )
    genes = gene_dimension(source, path, _NAMES)
    return (
        layout.decoded(dimensions=(Dimension(), genes))
        if len(genes.labels) == layout.shape[1]
        else layout
    )


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored or not is_matrix(source, path):
        return None
    return Convention("10x Genomics", "a dense row for each cell", lambda: _decode(source, path))
