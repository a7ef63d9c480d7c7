"""Turns a dataset's arguments into its index and its bound fields. Every check happens here."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import quoted, unreadable, where
from ..files.fileset import FileSet
from ..files.staging import Stage, staging_folder
from ..formats.source import parts
from ..index import patterns
from ..index.axes import SampleAxes
from ..index.cache import load_or_scan, load_staged, without_cache
from ..index.index import EVERY_ARRAY, IndexEntries, IndexField, IndexQuery
from ..index.patches import PatchOptions
from ..index.rows import RowIndex
from ..index.samples import Index, Position, describe_position
from ..index.unite import unite
from ..read.preload import KeptTable, members_to_keep
from ..read.table import LayoutTable
from .array_field import ArrayField
from .bound_fields import BoundField, MaskField, OriginField
from .cautions import warn_of_conventions, warn_of_fallbacks
from .compiler import Step
from .cuts import make_cut
from .defaults import Default, give_default
from .draws import DrawColumns
from .field_types import common_dtype
from .fields import Attr, Field, Mask, Origin, Required, tidy_decode
from .own_values import column_field, is_column, numbering_for
from .sampling import Sampling, build_index, fit_to_index, position_shape, unpadded_rows
from .structure import Branch, Structure, parse
from .transformed_field import TransformedField


class Access(NamedTuple):
    """The arguments that every dataset has beside its files and its fields."""

    index_cache: patterns.Path | None
    native: bool
    decode: bool | None
    stage: patterns.Path | None
    numpy: bool


_Tables = dict[str, LayoutTable | None]


class _Scan(NamedTuple):
    """What is kept of a dataset's arguments and its scan, to bind a further field later."""

    files: FileSet
    tables: dict[IndexField, _Tables]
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
    categories: dict[str, list[Any]]  # by each categorical field's key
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
            needed = IndexField(leaf.of, leaf.name, optional=leaf.default is not Required.REQUIRED)
        elif isinstance(leaf, Field):
            files = 0 if leaf.file is None else self._others(leaf.file)
            decode = self._decode if leaf.decode is None else leaf.decode
            needed = IndexField(
                leaf.key, None, files, leaf.offsets, decode, leaf.default is not Required.REQUIRED
            )
        else:
            return None
        return self.fields.setdefault(needed, len(self.fields))


def _attribute_field(table: LayoutTable, default: Any) -> Field:
    """`Attr` has no dtype to settle a disagreement, such as 1 in one file and 0.5 in the next."""
    dtypes = [encoding.dtype for encoding in table.encodings]
    numeric = all(dtype.kind in "biufc" for dtype in dtypes)
    dtype = common_dtype(dtypes) if numeric else None
    if dtype is not None and table.absent is not None and isinstance(default, int | float):
        held = dtype.kind in "fc" or np.can_cast(np.min_scalar_type(default), dtype)
        dtype = dtype if held else np.promote_types(dtype, type(default))
    return Field(None, whole=True, dtype=dtype, default=default)


def _glob_names(leaf: Any, tables: dict[str, Any]) -> tuple[str, ...] | None:
    """If the field's key is a glob, the name of each match: its path from the first wildcard on."""
    key = leaf.key if isinstance(leaf, Field) else None
    if key is None or not patterns.is_glob(key) or (key in tables and key != EVERY_ARRAY):
        return None
    fixed = [*map(patterns.is_glob, parts(key))].index(True)
    return tuple("/".join(parts(name)[fixed:]) or "." for name in tables)


def _bind(
    fields: Any, found: list[tuple[Any, int | None]], tables: list[_Tables]
) -> tuple[Structure, Any]:
    """The structure, and each of its leaves with its table, if it has one."""
    leaves: list[tuple[Any, LayoutTable | None]] = []
    pending = iter(found)

    def add(leaf: Any, table: LayoutTable | None) -> int:
        is_attribute = table and isinstance(leaf, Attr)
        leaves.append(
            (_attribute_field(table, leaf.default) if table and is_attribute else leaf, table)
        )
        return len(leaves) - 1

    def bind(_: Any) -> Structure:
        leaf, number = next(pending)
        if number is None:
            return add(leaf, None)
        numbers = tuple(add(leaf, table) for table in tables[number].values())
        names = _glob_names(leaf, tables[number])
        return numbers[0] if names is None else Branch(dict, names, numbers)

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


def _require_readable(table: LayoutTable) -> None:
    for holder, number in table.stored_encodings():
        if problem := holder.encoding(number).problem:
            raise unreadable(holder.place(number), problem)


def _array_field(
    field: Field,
    table: LayoutTable,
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
    tables, categories = unite(query.fields, scanned)
    structure, leaves = _bind(fields, found, tables)
    arrays = [(field, table) for field, table in leaves if table]
    for _, table in arrays:
        _require_readable(table)

    place = _describe_files(scanned.entries)
    index, axes = build_index(scanned.entries, arrays, sampling)

    def bind(leaf: Any, table: LayoutTable | None) -> BoundField:
        if table:
            return _array_field(leaf, table, axes.get((leaf, table)), index, columns, numpy)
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
    bound = [bind(leaf, table) for leaf, table in leaves]
    kept = _keep(arrays, sampling is not None)  # last, because it can take long
    for each in bound:
        if isinstance(each, ArrayField) and each.stored in kept:
            each.keep(kept[each.stored])
    warn_of_fallbacks(bound, native)
    warn_of_conventions([table for _, table in arrays])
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
        categories,
        staged,
        bool(numpy),
        scan,
    )


def _table_for(contents: Contents, field: Field) -> _Tables:
    """The files are scanned again only for an array that the dataset does not read."""
    entries, scan = contents.entries, contents.scan
    wanted = _IndexFields(list(entries.files), scan.decode)
    wanted.add(field)
    (needed,) = wanted.fields
    if needed in scan.tables:
        return scan.tables[needed]
    for number in range(len(scan.files)):
        scan.files[number].check()
    keys = tuple(list(entries.keys[a:b]) for a, b in itertools.pairwise(entries.firsts.tolist()))
    query = IndexQuery(wanted.files, keys if len(entries.keys) else None, [needed], scan.native)
    return unite([needed], load_or_scan(query, None))[0][0]


def with_only(contents: Contents, field: Any) -> Contents:
    """The same samples, with another field as all that they hold."""
    if not isinstance(field, str | Field | None):
        raise TypeError(f"`field` is the key of an array or a `Field`, not {field!r}.")
    field, sampling = _tidy(field, contents.scan.sampling), contents.scan.sampling
    if any(each.optional and each.key == field.key for each in contents.scan.tables):
        field = replace(field, default=None) if field.default is Required.REQUIRED else field
    # Padding to the longest of a batch leaves a single sample as it is.
    field = replace(field, transform=[x for x in field._transforms if not Step(x).to_longest])
    tables = _table_for(contents, field)
    table = next(iter(tables.values()))
    if table is None or _glob_names(field, tables):
        raise KeyError(f"{contents.place}: {quoted(field.key)} is not one array. Name one.")
    _require_readable(table)
    arrays = [each for each in contents.fields if isinstance(each, ArrayField)]
    others = [each.cut.axes for each in arrays if each.cut.axes]
    axes, columns = fit_to_index(field, table, sampling, contents.index, others), DrawColumns()
    bound = _array_field(field, table, axes, contents.index, columns, contents.numpy)
    kept = [each.kept for each in arrays if each.stored is table and each.kept]
    for each in kept[:1] or _keep([(field, table)], sampling is not None).values():
        bound.keep(each)
    draws = columns.width if field._transforms else None
    return replace(contents, structure=0, fields=[bound], draws=draws)
