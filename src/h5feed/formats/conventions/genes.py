"""Names the genes of the arrays that AnnData and loom files have a position for each gene in."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...layout.decoding import Dimension
from ...layout.layout import Layout
from ..source import Kind, Source, join, parts
from .common import text_attribute, texts_of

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


def _listed(source: Source, path: str) -> list[str]:
    if source.kind(path) is Kind.GROUP:  # nullable text
        path = join(path, "values")
    return texts_of(source.values(path)) if source.kind(path) is Kind.ARRAY else []


def gene_dimension(source: Source, group: str, keys: Iterable[str]) -> Dimension:
    """The first of these arrays that exists names the genes, and the next gives them aliases."""
    paths = [join(group, key) for key in keys if key and source.has(join(group, key))]
    names, aliases, *_ = *("\0".join(_listed(source, path)) for path in paths[:2]), "", ""
    return Dimension(
        ticks=names, genes=True, aliases=aliases if aliases.count("\0") == names.count("\0") else ""
    )


def _genes(source: Source, table: str) -> Dimension:
    if not source.has(table):
        return Dimension()
    if stored := source.layout(table):  # anndata before 0.7 wrote a compound array
        has_index = "index" in (stored.encoding.dtype.names or ())
        return Dimension(
            ticks="\0".join(texts_of(source.values(table)["index"] if has_index else [])),
            genes=True,
        )
    keys = [text_attribute(source, table, "_index")] if table.endswith("var") else _LOOM_NAMES
    return gene_dimension(source, table, keys)


def with_genes(source: Source, path: str, layout: Layout) -> Layout:
    for table, axis in _places(path) if _MAY_HAVE_GENES.search(path) else ():
        if (note := ("genes", table)) not in source.notes:
            genes = _genes(source, table)
            source.notes[note] = len(genes.labels), genes
        count, genes = source.notes[note]
        if count and layout.shape[axis : axis + 1] == (count,):
            dimensions = [genes if n == axis else Dimension() for n in range(len(layout.shape))]
            return layout.decoded(dimensions=tuple(dimensions))
    return layout
