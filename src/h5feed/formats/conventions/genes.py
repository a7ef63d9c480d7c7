"""Names the genes of the arrays that AnnData and loom files have a position for each gene in."""

from __future__ import annotations

import re

from ...layout.decoding import Dimension
from ...layout.layout import Layout
from ...storage.names import decode
from ..source import Kind, Source, join, parts
from .common import plain_array, text_attribute

# The groups whose arrays have the genes on their first axis, in AnnData and in loom.
_BY_GENE = {"var": "var", "varm": "var", "row_attrs": "row_attrs"}
_MAY_HAVE_GENES = re.compile("X|matrix|layers|var|row_attrs")  # this spares most arrays the rest
_LOOM_NAMES = ("Accession", "Gene", "var_names")


def _places(path: str) -> list[tuple[str, int]]:
    """Where the table of an array's genes would be, each with the axis that they would be on."""
    *above, name = parts(path) or [""]
    group, outer = "/".join(above), "/".join(above[:-1])
    if above and above[-1] in _BY_GENE:
        return [(join(outer, _BY_GENE[above[-1]]), 0)]
    if above and above[-1] == "layers":
        return [(join(outer, "var"), 1), (join(outer, "row_attrs"), 0)]
    if name == "X":
        return [(join(group, "var"), 1)]
    return [(join(group, "row_attrs"), 0)] if name == "matrix" else []


def _names(source: Source, table: str) -> list[str]:
    if not source.has(table):
        return []
    if stored := source.layout(table):  # anndata before 0.7 wrote a compound array
        has_index = "index" in (stored.encoding.dtype.names or ())
        values = source.values(table)["index"] if has_index else []
    else:
        keys = [text_attribute(source, table, "_index")] if table.endswith("var") else _LOOM_NAMES
        path = next((join(table, key) for key in keys if key and source.has(join(table, key))), "")
        if path and source.kind(path) is Kind.GROUP:  # nullable text
            path = join(path, "values")
        values = source.values(path) if path and source.kind(path) is Kind.ARRAY else []
    listed = plain_array(values).ravel().tolist()
    return [decode(each) if isinstance(each, bytes) else str(each) for each in listed]


def with_genes(source: Source, path: str, layout: Layout) -> Layout:
    for table, axis in _places(path) if _MAY_HAVE_GENES.search(path) else ():
        if (note := ("genes", table)) not in source.notes:
            names = _names(source, table)
            source.notes[note] = len(names), Dimension(ticks="\0".join(names), genes=True)
        count, genes = source.notes[note]
        if count and layout.shape[axis : axis + 1] == (count,):
            dimensions = [genes if n == axis else Dimension() for n in range(len(layout.shape))]
            return layout.decoded(dimensions=tuple(dimensions))
    return layout
