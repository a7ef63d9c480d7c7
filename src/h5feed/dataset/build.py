"""Turns a dataset's arguments into its index and its fields' plans. Every check happens here."""

from __future__ import annotations

import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..batch.program import DatasetPlan
from ..batch.structure import Branch, Structure, parse
from ..errors import FallbackWarning, quoted, unreadable, where
from ..fields.compile import bind_transforms, compile_field
from ..fields.meaning import ArrayOfField, require_sample_axis, with_one_meaning
from ..fields.options import Attr, Field, Mask, Origin, Required, tidy_decode
from ..fields.own_values import column_field, is_column
from ..fields.plan import FieldPlan, Reading, Values
from ..fields.types import common_dtype
from ..fields.values import Default, MaskValues, OriginValues
from ..formats.source import parts
from ..read.preload import KeptTable, members_to_keep
from ..read.table import Table
from ..samples.index import Index, Sampling, Use
from ..scan import patterns
from ..scan.cache import load_or_scan, load_staged, without_cache
from ..scan.cells import with_common_cells
from ..scan.pairing import pair_files
from ..scan.query import EVERY_ARRAY, FileIndex, IndexEntries, IndexField, IndexQuery
from ..storage.staging import staging_folder
from ..transforms.draws import DrawColumns


class Access(NamedTuple):
    """The arguments that every dataset has beside its files and its fields."""

    index_cache: patterns.Path | None
    native: bool
    decode: bool | None
    stage: patterns.Path | None
    numpy: bool


Tables = dict[str, Table | None]  # by key, with None for an array that no file has
_MOST_NAMED = 3


class Scan(NamedTuple):
    """What is kept of a dataset's arguments and its scan, to compile a further field later."""

    tables: dict[IndexField, Tables]
    sampling: Sampling
    native: bool
    decode: bool | None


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
    field = leaf if isinstance(leaf, Field) else Field(None, window=getattr(leaf, "window", None))
    if problem := sampling.misplaced(field, getattr(leaf, "kind", None)):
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


def _warn_of_fallbacks(readings: list[Reading], native: bool) -> None:
    found = []
    for field in readings:
        found += [(t, n) for t, n in field.stored.stored_encodings() if t.encoding(n).caveat]
        if native:
            found += [(t, n) for t, n in field.table.stored_encodings() if not t.encoding(n).native]
    if notes := list(dict.fromkeys(f"{table.place(n)}: {table.describe(n)}" for table, n in found)):
        more = " See `explain()` for the rest." if len(notes) > _MOST_NAMED else ""
        warnings.warn(" ".join(notes[:_MOST_NAMED]) + more, FallbackWarning, stacklevel=5)


def keep_in_memory(arrays: list[ArrayOfField], by_row: bool) -> dict[Table, KeptTable]:
    cached = dict.fromkeys(each.table for each in arrays if each.field.cache)
    others = [each for each in dict.fromkeys(x.table for x in arrays) if each not in cached]
    chosen = {table: np.arange(len(table)) for table in cached}
    if by_row:
        chosen.update(zip(others, members_to_keep(others), strict=True))
    return {table: KeptTable(table, numbers) for table, numbers in chosen.items() if len(numbers)}


def _column(values: Any, place: str, index: Index, uses: list[Use]) -> Values:
    try:
        numbering = index.numbering(len(values), uses)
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


def _values(leaf: Any, place: str, entries: IndexEntries, index: Index, uses: list[Use]) -> Values:
    """For a field that reads no array."""
    if isinstance(leaf, Field | Attr):
        try:
            return Default.alone(leaf.default, getattr(leaf, "dtype", None))
        except (TypeError, ValueError) as error:
            key = quoted(leaf.name if isinstance(leaf, Attr) else leaf.key)
            raise type(error)(f"{place} has no {key}, and {error}.") from None
    if isinstance(leaf, Origin):
        return OriginValues(leaf.kind, entries, index.position_shape)
    if isinstance(leaf, Mask):
        return MaskValues(leaf.window, *index.unpadded_rows(leaf.window, uses))
    return _column(leaf, place, index, uses)


def use_of(array: ArrayOfField, sampling: Sampling) -> Use | None:
    axes = sampling.axes_of(array.field, array.table)
    return Use(array.field, axes) if axes else None


def build_plan(
    files: patterns.Files,
    fields: Any,
    keys: str | list[str] | None,
    sampling: Sampling,
    access: Access,
) -> tuple[DatasetPlan, Scan]:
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
    written = sampling.without_unwritten([(each.field, each.table) for each in settled])
    arrays = [array._replace(table=table) for array, table in zip(settled, written, strict=True)]
    own_uses = [use_of(array, sampling) for array in arrays]
    uses, place = [use for use in own_uses if use], _describe_files(scanned.entries)
    index = sampling.index(scanned.entries, uses)
    transforms = bind_transforms([array.field for array in arrays], columns := DrawColumns())
    pending = zip(arrays, own_uses, transforms, strict=True)

    def plan_of(number: int, leaf: Any) -> FieldPlan:
        if number in own_arrays:
            array, use, bound = next(pending)
            return compile_field(array, use, index, bound, columns)
        return FieldPlan.in_memory(_values(leaf, place, scanned.entries, index, uses))

    plans = list(itertools.starmap(plan_of, enumerate(leaves)))
    kept = keep_in_memory(arrays, bool(sampling.axes))  # last, because it can take long
    plans = [
        each.keeping(kept.get(each.reading.stored) if each.reading else None) for each in plans
    ]
    plan = DatasetPlan(
        scanned.files,
        scanned.entries,
        index,
        structure,
        plans,
        place,
        columns.width,
        staged,
        bool(numpy),
    )
    _warn_of_fallbacks(plan.readings, native)
    own = {field: each for field, each in zip(query.fields, tables, strict=True) if not field.files}
    return plan, Scan(own, sampling.without_positions(), native, decode)
