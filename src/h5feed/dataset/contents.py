"""Turns a dataset's arguments into its index and its bound fields. Every check happens here."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from ..errors import FallbackWarning, unreadable, where
from ..index import patterns
from ..index.cache import load_or_scan, without_cache
from ..index.index import EVERY_ARRAY, FileIndex, IndexEntries, IndexField, IndexQuery
from ..index.samples import ItemIndex, RowIndex
from ..read import preload
from ..read.preload import Decoded
from ..read.table import LayoutTable
from .array_field import ArrayField
from .bound_fields import BoundField, MaskField, OriginField, column_field, is_column
from .draws import DrawColumns
from .field_types import common_dtype
from .fields import Attr, Field, Mask, Origin
from .structure import Branch, Structure, parse
from .transformed_field import TransformedField

_MOST_WARNED = 3


@dataclass(frozen=True)
class Contents:
    """All that a dataset knows about its files and its samples."""

    entries: IndexEntries
    index: ItemIndex | RowIndex
    structure: Structure
    fields: list[BoundField]
    place: str  # the files, for a message
    draws: int | None  # the random numbers that a sample needs; None if no field has transforms

    def describe(self, entry: int, row: int | None) -> str:
        """A sample's file and position, for a message."""
        return f"{self.entries.place(entry)}, " + (f"item {entry}" if row is None else f"row {row}")


def _tidy(leaf: Any, by_row: bool) -> Any:
    if leaf is None or isinstance(leaf, str):
        return Field(leaf)
    if not isinstance(leaf, Field | Attr | Origin | Mask) and not is_column(leaf):
        raise TypeError(
            f"{leaf!r} is not a field. Use a key, `Field`, `Attr`, `Origin` or `Mask`, a column "
            "of your own, or a tuple or dict of these."
        )
    of_rows = (
        isinstance(leaf, Mask)
        or (isinstance(leaf, Field) and leaf.moves)
        or (isinstance(leaf, Origin) and leaf.kind == "row")
    )
    if of_rows and not by_row:
        raise ValueError(f"{leaf} concerns rows, and an `ItemDataset` has none. Use `RowDataset`.")
    return leaf


class _IndexFields:
    """Numbers what the fields need from the files, so that nothing is indexed twice."""

    def __init__(self, files: list[str]) -> None:
        self.files = [files]
        self.fields: dict[IndexField, int] = {}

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
            needed = IndexField(leaf.key, None, 0 if leaf.file is None else self._others(leaf.file))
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


def _decode(arrays: list[tuple[Field, LayoutTable]], by_row: bool) -> dict[LayoutTable, Decoded]:
    cached = {table for field, table in arrays if field.cache}
    others = [each for each in dict.fromkeys(table for _, table in arrays) if each not in cached]
    chosen = {table: preload.can_be_kept(table) for _, table in arrays if table in cached}
    if by_row:
        chosen.update(zip(others, preload.members_to_keep(others), strict=True))
    return {table: Decoded(table, numbers) for table, numbers in chosen.items() if len(numbers)}


def _column(values: Any, entries: IndexEntries, index: ItemIndex | RowIndex) -> BoundField:
    by_row = isinstance(index, RowIndex)
    needed = int(index.lengths.sum()) if isinstance(index, RowIndex) else index.length
    place = _describe_files(entries)
    if len(values) != needed:
        raise ValueError(
            f"{place}: a column of your own has {len(values)} entries, but there are {needed} "
            f"{'source rows' if by_row else 'items'}. Give one for each. (To name several arrays, "
            "use a tuple, not a list.)"
        )
    try:
        return column_field(values, index)
    except TypeError as error:
        raise TypeError(f"{place}: convert your own column to numbers or text: {error}.") from None


def _describe_files(entries: IndexEntries) -> str:
    others = len(entries.files) - 1
    return where(entries.files[0]) + (f" and {others:,} more" if others else "")


def _warn(bound: list[BoundField], native: bool) -> None:
    notes: dict[str, None] = {}
    for field in bound:
        if not isinstance(field, ArrayField):
            continue
        for number, encoding in enumerate(field.stored.encodings):
            if not encoding.native:
                entry = field.stored.first_with(number)
                if encoding.caveat or (native and not field.table.encoding(entry).native):
                    notes[f"{field.stored.place(entry)}: {field.stored.describe(entry)}"] = None
    if notes:
        more = " See `explain()` for the rest." if len(notes) > _MOST_WARNED else ""
        warnings.warn(" ".join([*notes][:_MOST_WARNED]) + more, FallbackWarning, stacklevel=5)


def build_contents(
    files: patterns.Files,
    fields: Any,
    keys: str | list[str] | None,
    stride: int | None,
    index_cache: patterns.Path | None,
    native: bool,
) -> Contents:
    """Without a stride, the samples are items."""
    if is_column(fields):
        raise TypeError(
            f"`fields` is a {type(fields).__name__}, which would be a column of your own values. "
            'To name several arrays, use a tuple such as ("x", "y"), or a dict.'
        )
    by_row = stride is not None
    wanted = _IndexFields(without_cache(patterns.find_files(files), index_cache))
    found: list[tuple[Any, int | None]] = []

    def find(leaf: Any) -> int:
        leaf = _tidy(leaf, by_row)
        found.append((leaf, wanted.add(leaf)))
        return 0

    parse(fields, find)
    scanned = load_or_scan(
        IndexQuery(wanted.files, keys, list(wanted.fields), bool(native)), index_cache
    )
    scanned.files.hold()
    structure, leaves = _bind(fields, found, scanned)
    arrays = [(field, table) for field, table in leaves if table]
    for _, table in arrays:
        for number, encoding in enumerate(table.encodings):
            if encoding.problem:
                raise unreadable(table.place(table.first_with(number)), encoding.problem)

    index: ItemIndex | RowIndex = ItemIndex(scanned.entries)
    if stride is not None:
        steps = [0]
        for field in (field for field, _ in arrays if field.pad is None):
            steps += [field.shift + pick(field.window or [0]) for pick in (min, max)]
        tables = [table for field, table in arrays if not field.whole]
        index = RowIndex(scanned.entries, tables, steps, stride)

    def bind(leaf: Any, table: LayoutTable | None) -> BoundField:
        if table and leaf._transforms:
            return TransformedField(leaf, table, index, columns)
        if table:
            return ArrayField(leaf, table, index)
        if isinstance(leaf, Origin):
            return OriginField(leaf.kind, scanned.entries)
        if isinstance(leaf, Mask) and isinstance(index, RowIndex):
            return MaskField(leaf.window, index)
        return _column(leaf, scanned.entries, index)

    columns = DrawColumns()
    bound = [bind(leaf, table) for leaf, table in leaves]
    decoded = _decode(arrays, by_row)  # last, because it can take long
    for each in bound:
        if isinstance(each, ArrayField):
            each.decoded = decoded.get(each.stored)
    _warn(bound, native)
    columns.forget_lengths()
    draws = columns.width if any(isinstance(each, TransformedField) for each in bound) else None
    place = _describe_files(scanned.entries)
    return Contents(scanned.entries, index, structure, bound, place, draws)
