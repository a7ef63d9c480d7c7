"""What each file holds, as it is stored and as it is decoded, and which files are alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import h5py

from ..errors import FormatError
from ..formats.conventions.lookup import DecodedTree, layout_for
from ..formats.detect import Container
from ..formats.source import Kind
from ..layout.file import absolute
from ..layout.layout import Layout
from .folding import Folded, fold, template
from .survey import conventions, survey

Arrays = dict[str, Layout | FormatError]


class Catalog(NamedTuple):
    path: str  # as the user spelled it
    container: Container
    stored: Arrays
    decoded: Arrays  # as the format's own library lists them, so a sparse matrix is one array
    conventions: dict[str, str]

    @property
    def data(self) -> Arrays:
        """The stored arrays, without the indexes that PyTables keeps beside a table."""
        return {key: each for key, each in self.stored.items() if not self._is_index(key)}

    def _is_index(self, key: str) -> bool:
        above, found, rest = f"/{key}".partition("/_i_")
        return bool(found) and f"{above}/{rest.partition('/')[0]}"[1:] in self.stored


def _decoded(container: Container, stored: Arrays) -> Arrays:
    found: Arrays = {}
    with container.open() as source:
        tree = DecodedTree(source)
        for key in ["."] if tree.kind("") is Kind.ARRAY else tree.arrays(""):
            own = stored.get(key)
            try:
                if isinstance(own, FormatError):
                    raise own
                if layout := layout_for(source, "" if key == "." else key, own, True):
                    found[key] = layout
            except FormatError as error:
                found[key] = error
    return found


def catalog(path: str) -> Catalog:
    container = Container(absolute(path))
    stored = survey(container)
    notes = conventions(container, stored)
    decoded = stored
    has_genes = any(key.startswith(("row_attrs/", "var/")) for key in stored)
    if (
        notes
        or has_genes
        or any(getattr(layout, "convention_attributes", ()) for layout in stored.values())
    ):
        try:
            decoded = _decoded(container, stored)
        except FormatError as error:  # the stored arrays can still be listed
            decoded = {".": error}
    return Catalog(path, container, stored, decoded, notes)


def likeness(layout: Layout | FormatError) -> Hashable:
    """Equal for arrays that one field can take, with a cast if need be."""
    if isinstance(layout, FormatError):
        return None
    dtype, rank = layout.encoding.decoded_dtype, len(layout.encoding.axes)
    if dtype.kind in "SU" or h5py.check_string_dtype(dtype):
        return "text", rank
    if dtype.kind in "biufc":
        return "integers" if dtype.kind in "iu" else dtype.kind, rank
    return str(dtype), str(h5py.check_vlen_dtype(dtype)), rank


def _outline(key: str, place: Folded) -> tuple[str, ...]:
    """The key without its numbers, even where this file has too few of them to fold."""
    return tuple(
        template(name) if part in (name, template(name)) else "*"
        for name, part in zip(key.split("/"), place.parts, strict=True)
    )


def sort_alike(catalogs: Iterable[Catalog]) -> list[list[Catalog]]:
    """Files are alike if they differ only in lengths, and in the numbers within their names."""
    alike: dict[Hashable, list[Catalog]] = defaultdict(list)
    for each in catalogs:
        kinds = {key: likeness(layout) for key, layout in each.stored.items()}
        held = frozenset((_outline(key, place), kinds[key]) for key, place in fold(kinds).items())
        alike[each.container.format, held].append(each)
    return list(alike.values())
