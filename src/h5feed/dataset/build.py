"""Turns a dataset's arguments into its index and its bound fields. Every check happens here."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..batch.structure import Branch, Structure, parse
from ..errors import FallbackWarning, quoted, unreadable, where
from ..fields.meaning import ArrayOfField, require_sample_axis, with_one_meaning
from ..fields.options import Attr, Field, Mask, Origin, Required, tidy_decode
from ..fields.own_values import column_field, is_column, numbering_for
from ..fields.types import common_dtype
from ..formats.source import parts
from ..read.preload import KeptTable, members_to_keep
from ..read.table import Table
from ..samples.axes import SampleAxes
from ..samples.index import Index, Position, describe_position
from ..samples.patches import PatchOptions
from ..samples.rows import RowIndex
from ..scan import patterns
from ..scan.cache import load_or_scan, load_staged, without_cache
from ..scan.cells import with_common_cells
from ..scan.pairing import pair_files
from ..scan.query import EVERY_ARRAY, FileIndex, IndexEntries, IndexField, IndexQuery
from ..storage.fileset import FileSet
from ..storage.staging import Stage, staging_folder
from ..transforms.draws import DrawColumns
from .array_field import ArrayField
from .bound_fields import BoundField, MaskField, OriginField
from .cuts import make_cut
from .defaults import Default, give_default
from .sampling import Sampling, build_index, position_shape, unpadded_rows, without_unwritten
from .transformed_field import TransformedField


class Access(NamedTuple):
    """The arguments that every dataset has beside its files and its fields."""

    index_cache: patterns.Path | None
    native: bool
    decode: bool | None
    stage: patterns.Path | None
    numpy: bool


Tables = dict[str, Table | None]  # by key, with None for an array that no file has
_MOST_NAMED = 3


class _Scan(NamedTuple):
    """What is kept of a dataset's arguments and its scan, to bind a further field later."""

    files: FileSet
    tables: dict[IndexField, Tables]
    sampling: Sampling
    native: bool
    decode: bool | None


@dataclass(frozen=True)
class Contents:
    """All that a dataset knows about its files and its samples."""

    entries: IndexEntries
    index: Index
    structure: Structure
    fields: list[BoundField]
    place: str  # the files, for a message
    draws: int | None  # the random numbers that a sample needs; None if no field has transforms
    arrays: dict[int, ArrayOfField]  # for those of `fields` that read any
    stage: Stage | None
    numpy: bool  # whether samples hold arrays, and not tensors
    scan: _Scan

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


def tidy_leaf(leaf: Any, sampling: Sampling) -> Any:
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


class IndexFields:
    """Numbers what the fields need from the files, so that nothing is indexed twice."""

    def __init__(self, files: list[str], decode: bool | None) -> None:
        self.files, self._decode = [files], decode is not False
        self.fields: dict[IndexField, int] = {}

    def decodes_entries(self) -> bool:
        """A field that is the entry itself decides, if there is one."""
        own = [
            each.decode for each in self.fields if each.key in (None, ".") and not each.attribute
        ]
        return any(own or [self._decode])

    def _others(self, files: patterns.Files) -> int:
        others = pair_files(self.files[0], files)
        if others not in self.files:
            self.files.append(others)
        return self.files.index(others)

    def add(self, leaf: Any) -> int | None:
        if isinstance(leaf, Attr):
            optional = leaf.default is not Required.REQUIRED
            needed = IndexField(leaf.of, leaf.name, decode=self._decode, optional=optional)
        elif isinstance(leaf, Field):
            files = 0 if leaf.file is None else self._others(leaf.file)
            decode = self._decode if leaf.decode is None else leaf.decode
            optional = leaf.default is not Required.REQUIRED
            needed = IndexField(leaf.key, None, files, leaf.offsets, leaf.counts, decode, optional)
        else:
            return None
        return self.fields.setdefault(needed, len(self.fields))


def _attribute_field(table: Table, default: Any) -> Field:
    """`Attr` has no dtype to settle a disagreement, such as 1 in one file and 0.5 in the next."""
    dtypes = [encoding.dtype for encoding in table.encodings]
    numeric = all(dtype.kind in "biufc" for dtype in dtypes)
    dtype = common_dtype(dtypes) if numeric else None
    if dtype is not None and table.absent is not None and isinstance(default, int | float):
        held = dtype.kind in "fc" or np.can_cast(np.min_scalar_type(default), dtype)
        dtype = dtype if held else np.promote_types(dtype, type(default))
    return Field(None, whole=True, dtype=dtype, default=default)


def glob_names(leaf: Any, tables: dict[str, Any]) -> tuple[str, ...] | None:
    """If the field's key is a glob, the name of each match: its path from the first wildcard on."""
    key = leaf.key if isinstance(leaf, Field) else None
    if key is None or not patterns.is_glob(key) or (key in tables and key != EVERY_ARRAY):
        return None
    fixed = [*map(patterns.is_glob, parts(key))].index(True)
    return tuple("/".join(parts(name)[fixed:]) or "." for name in tables)


def tables_of(scanned: FileIndex) -> list[Tables]:
    def present(table: Table) -> Table | None:
        filled = table.without_absent()
        return filled and with_common_cells(filled)

    return [{name: present(table) for name, table in each.items()} for each in scanned.tables]


def _bind(
    fields: Any, found: list[tuple[Any, int | None]], query: IndexQuery, tables: list[Tables]
) -> tuple[Structure, list[Any], dict[int, ArrayOfField]]:
    """The structure, its leaves, and the arrays of those that have any."""
    leaves: list[Any] = []
    arrays: dict[int, ArrayOfField] = {}
    pending = iter(found)

    def add(leaf: Any, number: int | None = None, name: str = "") -> int:
        if number is not None and (table := tables[number][name]):
            field = _attribute_field(table, leaf.default) if isinstance(leaf, Attr) else leaf
            if isinstance(leaf, Attr) or (leaf.key is None and query.keys is None):
                name = leaf.name if isinstance(leaf, Attr) else table.keys[0]
            arrays[len(leaves)] = ArrayOfField(field, name, query.fields[number], table, {})
        leaves.append(leaf)
        return len(leaves) - 1

    def bind(_: Any) -> Structure:
        leaf, number = next(pending)
        if number is None:
            return add(leaf)
        numbers = tuple(add(leaf, number, name) for name in tables[number])
        names = glob_names(leaf, tables[number])
        return numbers[0] if names is None else Branch(dict, names, numbers)

    return parse(fields, bind), leaves, arrays


def settle(
    arrays: list[ArrayOfField], sampling: Sampling, decode: bool | None
) -> list[ArrayOfField]:
    """Checks that the arrays can be read, and that they allow only one reading."""
    for array in arrays:
        _require_readable(array.table)
        if decode is None and array.field.decode is None:
            require_sample_axis(array, sampling)
    return with_one_meaning(arrays, sampling)


def _warn_of_fallbacks(bound: list[BoundField], native: bool) -> None:
    found = []
    for field in (each for each in bound if isinstance(each, ArrayField)):
        found += [(t, n) for t, n in field.stored.stored_encodings() if t.encoding(n).caveat]
        if native:
            found += [(t, n) for t, n in field.table.stored_encodings() if not t.encoding(n).native]
    if notes := list(dict.fromkeys(f"{table.place(n)}: {table.describe(n)}" for table, n in found)):
        more = " See `explain()` for the rest." if len(notes) > _MOST_NAMED else ""
        warnings.warn(" ".join(notes[:_MOST_NAMED]) + more, FallbackWarning, stacklevel=5)


def keep_in_memory(arrays: list[tuple[Field, Table]], by_row: bool) -> dict[Table, KeptTable]:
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


def _require_readable(table: Table) -> None:
    for holder, number in table.stored_encodings():
        if problem := holder.encoding(number).problem:
            raise unreadable(holder.place(number), problem)


def array_field(
    field: Field,
    table: Table,
    axes: SampleAxes | None,
    index: Index,
    columns: DrawColumns,
    numpy: bool,
) -> ArrayField:
    cut = make_cut(field, axes, index)
    if field._transforms:
        bound: ArrayField = TransformedField(field, table, cut, index, columns, numpy)
    else:
        bound = ArrayField(field, table, cut, index)
    if table.absent is not None:
        give_default(bound, field.default)
    return bound


def build_contents(
    files: patterns.Files,
    fields: Any,
    keys: str | list[str] | None,
    sampling: Sampling,
    access: Access,
) -> Contents:
    index_cache, native, decode, stage, numpy = access
    if is_column(fields):
        raise TypeError(
            f"`fields` is a {type(fields).__name__}, which would be a column of your own values. "
            'To name several arrays, use a tuple such as ("x", "y"), or a dict.'
        )
    decode, native = tidy_decode(decode), bool(native)
    wanted = IndexFields(without_cache(patterns.find_files(files), index_cache), decode)
    found: list[tuple[Any, int | None]] = []

    def find(leaf: Any) -> int:
        leaf = tidy_leaf(leaf, sampling)
        found.append((leaf, wanted.add(leaf)))
        return 0

    parse(fields, find)
    query = IndexQuery(wanted.files, keys, list(wanted.fields), native, wanted.decodes_entries())
    if stage is None:
        scanned, staged = load_or_scan(query, index_cache), None
    else:
        scanned, staged = load_staged(query, index_cache, staging_folder(stage))
    scanned.files.hold()
    tables = tables_of(scanned)
    structure, leaves, own_arrays = _bind(fields, found, query, tables)
    settled = settle(list(own_arrays.values()), sampling, decode)
    written = without_unwritten([(each.field, each.table) for each in settled], sampling)
    for number, array, table in zip(own_arrays, settled, written, strict=True):
        own_arrays[number] = array._replace(table=table)
    arrays = [(each.field, each.table) for each in own_arrays.values()]
    place = _describe_files(scanned.entries)
    index, axes = build_index(scanned.entries, arrays, sampling)

    def bind(leaf: Any, array: ArrayOfField | None) -> BoundField:
        if array:
            field, table = array.field, array.table
            return array_field(field, table, axes.get((field, table)), index, columns, numpy)
        if isinstance(leaf, Field | Attr):
            try:
                return Default.alone(leaf.default, getattr(leaf, "dtype", None))
            except (TypeError, ValueError) as error:
                key = quoted(leaf.name if isinstance(leaf, Attr) else leaf.key)
                raise type(error)(f"{place} has no {key}, and {error}.") from None
        if isinstance(leaf, Origin):
            return OriginField(leaf.kind, scanned.entries, position_shape(index))
        if isinstance(leaf, Mask) and isinstance(index, RowIndex):
            return MaskField(leaf.window, *unpadded_rows(leaf, axes, index))
        return _column(leaf, place, index, list(axes.values()))

    columns = DrawColumns()
    bound = [bind(leaf, own_arrays.get(number)) for number, leaf in enumerate(leaves)]
    kept = keep_in_memory(arrays, sampling is not None)  # last, because it can take long
    for each in bound:
        if isinstance(each, ArrayField) and each.stored in kept:
            each.keep(kept[each.stored])
    _warn_of_fallbacks(bound, native)
    columns.forget_lengths()
    draws = columns.width if any(isinstance(each, TransformedField) for each in bound) else None
    if isinstance(sampling, PatchOptions):
        sampling = sampling._replace(centers=None)  # which the index has by now
    own = {field: each for field, each in zip(query.fields, tables, strict=True) if not field.files}
    scan = _Scan(scanned.files, own, sampling, native, decode)
    return Contents(
        scanned.entries,
        index,
        structure,
        bound,
        place,
        draws,
        own_arrays,
        staged,
        bool(numpy),
        scan,
    )
