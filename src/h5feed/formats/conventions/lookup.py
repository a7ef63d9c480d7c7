"""Finds the convention that an array or group follows, and applies it if that is wanted.

Each convention has a `find`, which takes the source, a path, and the stored layout of an array or
None for a group.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable

import h5py

from ...errors import FormatError
from ...layout.decoding import Decoding
from ...layout.layout import Layout
from ..source import Hierarchy, Kind, Source, join
from . import anndata, matlab, netcdf, nwb, pandas, pytables, sparse, tenx
from .common import Convention, standing_in, text_attribute
from .dimensions import with_dimensions
from .genes import with_genes

_CONVENTIONS = (sparse, tenx, matlab, anndata, pandas, nwb, netcdf, pytables)
_GROUP_ATTRIBUTES = (b"encoding-type", b"h5sparse_format", b"MATLAB_class", b"pandas_type")


def _holds_references(layout: Layout) -> bool:
    return layout.encoding.dtype.kind == "O" and bool(h5py.check_ref_dtype(layout.encoding.dtype))


def _may_be_one_array(source: Source, group: str) -> bool:
    """SciPy's and 10x's matrices have no attribute that gives them away, but their arrays do."""
    if source.notes.get("plain group") == group:  # it is asked several times in a row
        return False
    if source.has_any_attribute(group, _GROUP_ATTRIBUTES) or source.has(join(group, "format")):
        return True
    if tenx.is_matrix(source, group):
        return True
    source.notes["plain group"] = group
    return False


def convention_of(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored is None:
        possible = source.kind(path) is Kind.GROUP and _may_be_one_array(source, path)
    else:
        possible = (
            bool(stored.convention_attributes)
            or path.endswith("codes")
            or _holds_references(stored)
        )
        possible = possible or (not stored.shape and netcdf.is_in_netcdf_file(source))
        possible = possible and not stored.null and not stored.encoding.problem
    if not possible:
        return None
    return next(filter(None, (each.find(source, path, stored) for each in _CONVENTIONS)), None)


def _with_meaning(source: Source, path: str, stored: Layout | None, layout: Layout) -> Layout:
    """Adds what the file says about the axes and the units, which other files have to agree on."""
    if stored and stored.convention_attributes and not stored.null and not stored.encoding.problem:
        for name in (each for each in ("unit", "units") if each in stored.convention_attributes):
            with contextlib.suppress(FormatError):  # h5py cannot read such an attribute
                units = text_attribute(source, path, name).strip()
                calendar = text_attribute(source, path, "calendar") if " since " in units else ""
                layout = layout.decoded(units=units, calendar=calendar) if units else layout
        layout = with_dimensions(source, path, stored, layout)
    return with_genes(source, path, layout)


def layout_for(source: Source, path: str, stored: Layout | None, decode: bool) -> Layout | None:
    """Groups and references have no stored values that a sample could hold, so they are decoded
    whatever `decode` is."""
    if source.is_plain or (stored and not decode and not _holds_references(stored)):
        return stored
    is_bare = (
        stored
        and stored.shape
        and not (stored.convention_attributes or stored.encoding.dtype.hasobject)
    )
    if stored and is_bare and not path.endswith("codes"):  # most arrays are spared the rest
        return with_genes(source, path, stored)
    if renamed := netcdf.stored_path(source, path, stored):
        layout = layout_for(source, renamed, source.layout(renamed), decode)
        return layout and standing_in((renamed, layout))
    layout = stored
    if convention := convention_of(source, path, stored):
        layout = convention.decode().decoded(convention=convention.name, effect=convention.effect)
    return _with_meaning(source, path, stored, layout) if layout and decode else layout


def describe_convention(source: Source, path: str, stored: Layout | None) -> str:
    """What a dataset makes of an array or group, for people. Empty if it follows no convention."""
    try:
        convention = convention_of(source, path, stored)
    except FormatError as error:
        return str(error)
    return Decoding(convention.name, convention.effect).describe() if convention else ""


def serves_others(source: Source, path: str, stored: Layout | None) -> bool:
    """Whether the file's own library would leave this array out of a list."""
    if (
        stored is None
        or not stored.convention_attributes
        or netcdf.stored_path(source, path, stored)
    ):
        return False
    return netcdf.is_bare_dimension(source, path, stored) or nwb.is_index(source, path, stored)


class DecodedTree(Hierarchy):
    """A file as its own library lists it. A sparse matrix, for example, is one array here."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.layouts: dict[str, Layout | None] = {}  # the stored ones that `arrays` has looked at

    def kind(self, path: str) -> Kind | None:
        source = self.source
        kind = source.kind(path) or source.kind(netcdf.with_prefix(path))
        possible = kind is Kind.GROUP and _may_be_one_array(source, path)
        return Kind.ARRAY if possible and convention_of(source, path, None) else kind

    def children(self, path: str) -> list[str]:
        hidden = (*matlab.HIDDEN, *anndata.HIDDEN)
        names = self.source.children(path)
        return [name.removeprefix(netcdf.PREFIX) for name in names if name not in hidden]

    def arrays(self, path: str, aliases: bool = False) -> list[str]:
        if self.source.is_plain:
            return self.source.arrays(path, aliases)
        names = dict.fromkeys(super().arrays(path, aliases))
        return [name for name in names if not self.serves_others(join(path, name))]

    def serves_others(self, path: str) -> bool:
        stored = self.layouts[path] = self.source.layout(path)
        return serves_others(self.source, path, stored)

    def distinct(self, paths: list[str]) -> list[str]:
        return self.source.distinct(paths)

    def place(self) -> str:
        return self.source.place()

    def identity(self, path: str) -> Hashable:
        return self.source.identity(path)

    def is_link(self, path: str) -> bool:
        return self.source.is_link(path)

    def lost(self, path: str) -> str:
        return self.source.lost(path)
