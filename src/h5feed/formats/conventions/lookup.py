"""Finds the convention that an array or group follows, and applies it if that is wanted.

Each convention has a `find`, which takes the source, a path, and the stored layout of an array or
None for a group.
"""

from __future__ import annotations

from collections.abc import Hashable

import h5py

from ...errors import FormatError
from ...layout.decoding import Decoding
from ...layout.layout import Layout
from ..source import Hierarchy, Kind, Source, join
from . import anndata, matlab, netcdf, nwb, pandas, pytables, sparse
from .common import Convention, standing_in

_CONVENTIONS = (sparse, matlab, anndata, pandas, nwb, netcdf, pytables)


def _holds_references(layout: Layout) -> bool:
    return layout.encoding.dtype.kind == "O" and bool(h5py.check_ref_dtype(layout.encoding.dtype))


def convention_of(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored is None:
        possible = source.kind(path) is Kind.GROUP
    else:
        possible = bool(stored.marks) or path.endswith("codes") or _holds_references(stored)
        possible = possible and not stored.null and not stored.encoding.problem
    if not possible:
        return None
    return next(filter(None, (each.find(source, path, stored) for each in _CONVENTIONS)), None)


def layout_for(
    source: Source, path: str, stored: Layout | None, decode: bool | None
) -> Layout | None:
    """Groups and references have no stored values that a sample could hold, so they are decoded
    whatever `decode` is."""
    if stored is None or _holds_references(stored):
        decode = True
    elif decode is False:
        return stored
    if decode and (renamed := netcdf.stored_path(source, path, stored)):
        layout = layout_for(source, renamed, source.layout(renamed), True)
        return layout and standing_in((renamed, layout))
    try:
        convention = convention_of(source, path, stored)
    except FormatError:  # an attribute that cannot be read must not keep the stored values back
        if decode:
            raise
        return stored
    if convention is None:
        return stored
    name, effect = convention.name, convention.effect
    if stored and not decode:
        return stored.decoded(
            convention=name, effect=effect, ignored=True, categories=convention.categories
        )
    return convention.decode().decoded(convention=name, effect=effect)


def describe_convention(source: Source, path: str, stored: Layout | None) -> str:
    """What a dataset makes of an array or group, for people. Empty if it follows no convention."""
    try:
        convention = convention_of(source, path, stored)
    except FormatError as error:
        return str(error)
    if convention is None:
        return ""
    optional = bool(stored and not _holds_references(stored))
    return Decoding(convention.name, convention.effect, ignored=optional).describe()


def serves_others(source: Source, path: str, stored: Layout | None) -> bool:
    """Whether the file's own library would leave this array out of a list."""
    if stored is None or not stored.marks or netcdf.stored_path(source, path, stored):
        return False
    return netcdf.is_bare_dimension(source, path, stored) or nwb.is_index(source, path, stored)


class DecodedTree(Hierarchy):
    """A file as its own library lists it. A sparse matrix, for example, is one array here."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def kind(self, path: str) -> Kind | None:
        source = self._source
        kind = source.kind(path) or source.kind(netcdf.with_prefix(path))
        return Kind.ARRAY if kind is Kind.GROUP and convention_of(source, path, None) else kind

    def children(self, path: str) -> list[str]:
        hidden = (*matlab.HIDDEN, *anndata.HIDDEN)
        names = (name for name in self._source.children(path) if name not in hidden)
        return [name.removeprefix(netcdf.PREFIX) for name in names]

    def arrays(self, path: str, aliases: bool = False) -> list[str]:
        source, names = self._source, dict.fromkeys(super().arrays(path, aliases))
        paths = {name: join(path, name) for name in names}
        return [
            name
            for name in names
            if not serves_others(source, paths[name], source.layout(paths[name]))
        ]

    def place(self) -> str:
        return self._source.place()

    def identity(self, path: str) -> Hashable:
        return self._source.identity(path)

    def is_link(self, path: str) -> bool:
        return self._source.is_link(path)

    def lost(self, path: str) -> str:
        return self._source.lost(path)
