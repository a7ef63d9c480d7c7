"""Turns a dataset's arguments into its index and its bound fields. Every check happens here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import unreadable, where
from ..files.staging import Stage, staging_folder
from ..formats.source import parts
from ..index import patterns
from ..index.axes import SampleAxes
from ..index.cache import load_or_scan, load_staged, without_cache
from ..index.categories import is_categorical, with_common_codes
from ..index.cells import with_common_cells
from ..index.index import EVERY_ARRAY, FileIndex, IndexEntries, IndexField, IndexQuery
from ..index.patches import PatchOptions
from ..index.rows import RowIndex
from ..index.samples import Index, Position, describe_position
from ..read.preload import KeptTable, members_to_keep
from ..read.table import LayoutTable
from .array_field import ArrayField
from .bound_fields import BoundField, MaskField, OriginField
from .cautions import warn_of_conventions, warn_of_fallbacks
from .cuts import make_cut
from .draws import DrawColumns
from .field_types import common_dtype
from .fields import Attr, Field, Mask, Origin, tidy_decode
from .own_values import column_field, is_column, numbering_for
from .sampling import Sampling, build_index, position_shape, unpadded_rows
from .structure import Branch, Structure, parse
from .transformed_field import TransformedField


class Access(NamedTuple):
    """The arguments that every dataset has for how its files are read."""

    index_cache: patterns.Path | None
    native: bool
    decode: bool | None
    stage: patterns.Path | None


@dataclass(frozen=True)
class Contents:
    """All that a dataset knows about its files and its samples."""

    entries: IndexEntries
    index: Index
    structure: Structure
    fields: list[BoundField]
    place: str  # the files, for a message
    draws: int | None  # the random numbers that a sample needs; None if no field has transforms
    categories: dict[str, list[Any]]  # by each categorical field's key
    stage: Stage | None

    def describe(self, entry: int, position: Position) -> str:
        """A sample's file and position, for a message."""
        return f"{self.entries.place(entry)}, {describe_position(entry, position)}"


def _misplaced(leaf: Any, sampling: Sampling) -> str:
    """What is wrong with a field in this kind of dataset, if anything."""
    field, kind = leaf if isinstance(leaf, Field) else Field(None), getattr(leaf, "kind", None)
    windows = isinstance(leaf, Mask) or field.window is not None or field.shift
    if isinstance(sampling, PatchOptions):
        if windows or kind == "row":
            return 'concerns rows, but a `PatchDataset` has none. A patch has `Origin("corner")`.'
        if field.axis is not None and len(field.axis) != len(sampling.size):  # type: ignore[arg-type]
            return f"must name an `axis` for each length in the patches' size, {sampling.size}."
    elif kind == "corner":
        return "concerns patches. Use `PatchDataset`."
    elif sampling is None and (windows or field.moves or field.axis is not None or kind == "row"):
        return "concerns rows, and an `ItemDataset` has none. Use `RowDataset`."
    return ""


def _tidy(leaf: Any, sampling: Sampling) -> Any:
    if leaf is None or isinstance(leaf, str):
        return Field(leaf)
    if is_column(leaf):
        return leaf
    if not isinstance(leaf, Field | Attr | Origin | Mask):
        raise TypeError(
            f"{leaf!r} is not a field. Use a key, `Field`, `Attr`, `Origin` or `Mask`, a column "
            "of your own, or a tuple or dict of these."
        )
    if problem := _misplaced(leaf, sampling):
        raise ValueError(f"{leaf} {problem}")
    return leaf


class _IndexFields:
    """Numbers what the fields need from the files, so that nothing is indexed twice."""

    def __init__(self, files: list[str], decode: bool | None) -> None:
        self.files, self._decode = [files], decode
        self.fields: dict[IndexField, int] = {}

    def decodes_entries(self) -> bool:
        """A field that is the entry itself decides, if there is one."""
        own = [
            each.decode for each in self.fields if each.key in (None, ".") and not each.attribute
        ]
        return any(own or [self._decode])

    def _others(self, files: patterns.Files) -> int:
        own, others = self.files[0], patterns.find_files(files, "file")
        if len(others) != len(own):
            raise ValueError(
                f"`file` names {len(others):,} files, from {where(others[0])} on, and the dataset "
                f"has {len(own):,}, from {where(own[0])} on. They must match one to one."
            )
        if others not in self.files:
            self.files.append(others)
        return self.files.index(others)

    def add(self, leaf: Any) -> int | None:
        if isinstance(leaf, Attr):
            needed = IndexField(leaf.of, leaf.name)
        elif isinstance(leaf, Field):
            files = 0 if leaf.file is None else self._others(leaf.file)
            decode = self._decode if leaf.decode is None else leaf.decode
            needed = IndexField(leaf.key, None, files, leaf.offsets, decode)
        else:
            return None
        return self.fields.setdefault(needed, len(self.fields))


def _attribute_field(table: LayoutTable) -> Field:
    """`Attr` has no dtype to settle a disagreement, such as 1 in one file and 0.5 in the next."""
    dtypes = [encoding.dtype for encoding in table.encodings]
    numeric = all(dtype.kind in "biufc" for dtype in dtypes)
    return Field(None, whole=True, dtype=common_dtype(dtypes) if numeric else None)


def _bind(
    fields: Any, found: list[tuple[Any, int | None]], scanned: FileIndex
) -> tuple[Structure, Any]:
    """The structure, and each of its leaves with its table, if it has one."""
    leaves: list[tuple[Any, LayoutTable | None]] = []
    pending = iter(found)

    def add(leaf: Any, table: LayoutTable | None) -> int:
        leaves.append(
            (_attribute_field(table) if table and isinstance(leaf, Attr) else leaf, table)
        )
        return len(leaves) - 1

    def bind(_: Any) -> Structure:
        leaf, number = next(pending)
        if number is None:
            return add(leaf, None)
        tables = scanned.tables[number]
        numbers = tuple(add(leaf, table) for table in tables.values())
        every = isinstance(leaf, Field) and leaf.key == EVERY_ARRAY
        return Branch(dict, tuple(tables), numbers) if every else numbers[0]

    return parse(fields, bind), leaves


def _keep(arrays: list[tuple[Field, LayoutTable]], by_row: bool) -> dict[LayoutTable, KeptTable]:
    cached = {table for field, table in arrays if field.cache}
    others = [each for each in dict.fromkeys(table for _, table in arrays) if each not in cached]
    chosen = {table: np.arange(len(table)) for _, table in arrays if table in cached}
    if by_row:
        chosen.update(zip(others, members_to_keep(others), strict=True))
    return {table: KeptTable(table, numbers) for table, numbers in chosen.items() if len(numbers)}


def _column(values: Any, place: str, index: Index, axes: list[SampleAxes]) -> BoundField:
    try:
        numbering = numbering_for(len(values), index, axes)
    except ValueError as error:
        raise ValueError(
            f"{place}: a column of your own has {len(values)} entries, but {error}. Give one for "
            "each. (To name several arrays, use a tuple, not a list.)"
        ) from None
    try:
        return column_field(values, numbering)
    except TypeError as error:
        raise TypeError(f"{place}: convert your own column to numbers or text: {error}.") from None


def _describe_files(entries: IndexEntries) -> str:
    others = len(entries.files) - 1
    return where(entries.files[0]) + (f" and {others:,} more" if others else "")


def _unite(fields: list[IndexField], scanned: FileIndex) -> dict[str, list[Any]]:
    """Replaces the tables whose files have to agree on something. Returns each key's categories."""
    categoricals: dict[str, list[tuple[dict[str, LayoutTable], str]]] = {}
    for field, tables in zip(fields, scanned.tables, strict=True):
        for name, table in tables.items():
            tables[name] = with_common_cells(table)
            if is_categorical(table):
                is_root = field.key is None and not len(scanned.entries.keys)
                key = "/".join(parts(table.keys[0] if is_root else name)).removesuffix("/codes")
                categoricals.setdefault(key, []).append((tables, name))
    found = {}
    for key, places in categoricals.items():
        united, found[key] = with_common_codes([tables[name] for tables, name in places])
        for (tables, name), table in zip(places, united, strict=True):
            tables[name] = table
    return found


def build_contents(
    files: patterns.Files,
    fields: Any,
    keys: str | list[str] | None,
    sampling: Sampling,
    access: Access,
) -> Contents:
    index_cache, native, decode, stage = access._replace(
        native=bool(access.native), decode=tidy_decode(access.decode)
    )
    if is_column(fields):
        raise TypeError(
            f"`fields` is a {type(fields).__name__}, which would be a column of your own values. "
            'To name several arrays, use a tuple such as ("x", "y"), or a dict.'
        )
    wanted = _IndexFields(without_cache(patterns.find_files(files), index_cache), decode)
    found: list[tuple[Any, int | None]] = []

    def find(leaf: Any) -> int:
        leaf = _tidy(leaf, sampling)
        found.append((leaf, wanted.add(leaf)))
        return 0

    parse(fields, find)
    query = IndexQuery(wanted.files, keys, list(wanted.fields), native, wanted.decodes_entries())
    if stage is None:
        scanned, staged = load_or_scan(query, index_cache), None
    else:
        scanned, staged = load_staged(query, index_cache, staging_folder(stage))
    scanned.files.hold()
    categories = _unite(list(wanted.fields), scanned)
    structure, leaves = _bind(fields, found, scanned)
    arrays = [(field, table) for field, table in leaves if table]
    for _, table in arrays:
        for holder, number in table.stored_encodings():
            if problem := holder.encoding(number).problem:
                raise unreadable(holder.place(number), problem)

    place = _describe_files(scanned.entries)
    index, axes = build_index(scanned.entries, arrays, sampling)

    def bind(leaf: Any, table: LayoutTable | None) -> BoundField:
        if table:
            cut = make_cut(leaf, axes.get((leaf, table)), index)
            if leaf._transforms:
                return TransformedField(leaf, table, cut, index, columns)
            return ArrayField(leaf, table, cut, index)
        if isinstance(leaf, Origin):
            return OriginField(leaf.kind, scanned.entries, position_shape(index))
        if isinstance(leaf, Mask) and isinstance(index, RowIndex):
            return MaskField(leaf.window, *unpadded_rows(leaf, axes, index))
        return _column(leaf, place, index, list(axes.values()))

    columns = DrawColumns()
    bound = [bind(leaf, table) for leaf, table in leaves]
    kept = _keep(arrays, sampling is not None)  # last, because it can take long
    for each in bound:
        if isinstance(each, ArrayField) and each.stored in kept:
            each.keep(kept[each.stored])
    warn_of_fallbacks(bound, native)
    warn_of_conventions([table for _, table in arrays])
    columns.forget_lengths()
    draws = columns.width if any(isinstance(each, TransformedField) for each in bound) else None
    return Contents(scanned.entries, index, structure, bound, place, draws, categories, staged)
