"""Turns a dataset's arguments into its index and its fields' plans. Every check happens here."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..batch.program import DatasetPlan
from ..batch.structure import Branch, Structure, parse
from ..errors import FallbackWarning, quoted, unreadable, where
from ..fields.compile import bind_transforms
from ..fields.joining import Compiler, Several, Single
from ..fields.meaning import ArrayOfField, require_sample_axis, with_one_meaning
from ..fields.options import Attr, Column, Field, Joined, Mask, Origin, tidy_decode
from ..fields.own_values import bare_column, column_field, is_column, laid_out
from ..fields.plan import FieldPlan, Reading, Values
from ..fields.types import common_dtype
from ..fields.values import Default, MaskValues, OriginValues
from ..formats.source import parts
from ..layout.url import Options
from ..read.preload import KeptTable, members_to_keep
from ..read.table import Table
from ..samples.axes import common_extents, lend_extents
from ..samples.index import Index, Sampling, Use
from ..samples.numbers import Chosen
from ..scan import patterns
from ..scan.cache import without_cache
from ..scan.query import EVERY_ARRAY, IndexEntries, IndexField, IndexQuery
from ..storage.staging import staging_folder
from ..transforms.draws import DrawColumns
from ..transforms.normalize import Normalize
from .scanning import IndexFields, Scan


class Access(NamedTuple):
    """The arguments that every dataset has beside its files and its fields."""

    index_cache: patterns.Path | None
    native: bool
    decode: bool | None
    stage: patterns.Path | None
    numpy: bool
    storage_options: Options


_MOST_NAMED = 3


def tidy_leaf(leaf: Any, sampling: Sampling, normalized: bool = False) -> Any:
    """`normalized` says that a `Stack` or `Concat` around it has a `Normalize`."""
    leaf = Field(leaf) if leaf is None or isinstance(leaf, str) else leaf
    if isinstance(leaf, Field | Joined):
        normalized = normalized or any(isinstance(each, Normalize) for each in leaf._transforms)
    if isinstance(leaf, Joined):
        return replace(leaf, fields=[tidy_leaf(each, sampling, normalized) for each in leaf.fields])
    if isinstance(leaf, Field) and normalized and leaf.interpolation is None:
        leaf = replace(leaf, interpolation="linear")
    if is_column(leaf):
        return leaf
    if not isinstance(leaf, Field | Attr | Origin | Mask | Column):
        raise TypeError(
            f"{leaf!r} is not a field. Use a key, `Field`, `Attr`, `Origin`, `Mask`, a `Column` "
            "of your own, or a tuple or dict of these."
        )
    field = leaf if isinstance(leaf, Field) else Field(None, window=getattr(leaf, "window", None))
    if problem := sampling.misplaced(field, getattr(leaf, "kind", None)):
        raise ValueError(f"{leaf} {problem}")
    return leaf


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
        warnings.warn(" ".join(notes[:_MOST_NAMED]) + more, FallbackWarning, stacklevel=6)


def _describe_files(entries: IndexEntries) -> str:
    others = len(entries.files) - 1
    return where(entries.files[0]) + (f" and {others:,} more" if others else "")


def _require_readable(table: Table) -> None:
    for holder, number in table.stored_encodings():
        if problem := holder.encoding(number).problem:
            raise unreadable(holder.place(number), problem)


def use_of(array: ArrayOfField, sampling: Sampling) -> Use | None:
    axes = sampling.axes_of(array.field, array.table)
    return Use(array.field, axes) if axes else None


class _Request(NamedTuple):
    """A leaf of `fields`, with what it needs from the files, or with the fields that it joins."""

    leaf: Any
    needed: IndexField | None
    parts: tuple[Any, ...] = ()


# This and the other recursive functions here are no closures. One that refers to itself would keep
# a dropped dataset's files open until the garbage collector ran.
def _request(leaf: Any, wanted: IndexFields) -> _Request:
    needed, inner = wanted.add(leaf), leaf.fields if isinstance(leaf, Joined) else ()
    return _Request(leaf, needed, tuple(_request(each, wanted) for each in inner))


def _requests(fields: Any, sampling: Sampling, wanted: IndexFields) -> list[_Request]:
    if is_column(fields):
        raise TypeError(
            f"`fields` is a {type(fields).__name__}, which would be a column of your own values. "
            'To name several arrays, use a tuple such as ("x", "y"), or a dict.'
        )
    found: list[_Request] = []

    def find(leaf: Any) -> int:
        found.append(_request(tidy_leaf(leaf, sampling), wanted))
        return 0

    parse(fields, find)
    return found


class _Leaf(NamedTuple):
    """One value of a sample, or one that is joined with others."""

    field: Any
    array: int | None = None  # its number among the dataset's arrays, if it reads one
    parts: tuple[Any, ...] = ()


def _expand(request: _Request, find: Callable[[Any, IndexField], list[_Leaf]]) -> list[_Leaf]:
    leaf, needed, parts = request
    if needed is None:
        return [_Leaf(leaf, None, tuple(each for part in parts for each in _expand(part, find)))]
    return find(leaf, needed)


def _part_of(leaf: _Leaf, single: Callable[[_Leaf], Any], transforms: Iterator[Any]) -> Any:
    if not leaf.parts:
        return single(leaf)
    parts = [_part_of(each, single, transforms) for each in leaf.parts]
    return Several(leaf.field, parts, next(transforms))


def _bind(
    fields: Any, requests: list[_Request], scan: Scan
) -> tuple[Structure, list[_Leaf], list[ArrayOfField]]:
    leaves: list[_Leaf] = []
    arrays: list[ArrayOfField] = []
    pending = iter(requests)

    def of_table(leaf: Any, needed: IndexField, name: str) -> _Leaf:
        if (table := scan.tables[needed][name]) is None:
            return _Leaf(leaf)
        field = _attribute_field(table, leaf.default) if isinstance(leaf, Attr) else leaf
        if isinstance(leaf, Attr) or (leaf.key is None and not len(scan.entries.keys)):
            name = leaf.name if isinstance(leaf, Attr) else table.keys[0]
        arrays.append(ArrayOfField(field, name, needed, table, {}))
        return _Leaf(field, len(arrays) - 1)

    def of_request(leaf: Any, needed: IndexField) -> list[_Leaf]:
        """A glob has a leaf for each match."""
        return [of_table(leaf, needed, name) for name in scan.tables[needed]]

    def bind(_: Any) -> Structure:
        request, first = next(pending), len(leaves)
        leaves.extend(_expand(request, of_request))
        names = request.needed and glob_names(request.leaf, scan.tables[request.needed])
        return first if names is None else Branch(dict, names, tuple(range(first, len(leaves))))

    return parse(fields, bind), leaves, arrays


def _with_transforms(leaves: Sequence[_Leaf]) -> Iterator[Any]:
    """The fields that can have transforms, with those that are joined before their whole."""
    for leaf in leaves:
        yield from _with_transforms(leaf.parts)
        if leaf.parts or leaf.array is not None:
            yield leaf.field


def keep_in_memory(
    arrays: list[ArrayOfField], by_row: bool, earlier: DatasetPlan | None
) -> dict[Table, KeptTable]:
    known = {x.stored: x.kept for x in (earlier.readings if earlier else ()) if x.kept}
    cached = dict.fromkeys(each.table for each in arrays if each.field.cache)
    others = [each for each in dict.fromkeys(x.table for x in arrays) if each not in cached | known]
    chosen = {table: np.arange(len(table)) for table in cached if table not in known}
    if by_row:
        chosen.update(zip(others, members_to_keep(others), strict=True))
    return known | {
        table: KeptTable(table, numbers) for table, numbers in chosen.items() if len(numbers)
    }


def _column(
    leaf: Any, entries: IndexEntries, index: Index, uses: list[Use], part: Chosen | None
) -> Values:
    try:
        if isinstance(leaf, Column):
            return column_field(*laid_out(leaf, entries, index, part))
        return column_field(leaf, bare_column(leaf, entries, index, uses))
    except (KeyError, ValueError) as error:
        raise type(error)(f"{_describe_files(entries)}: {error.args[0]}.") from None
    except TypeError as error:
        raise TypeError(
            f"{_describe_files(entries)}: convert your own column to numbers or text: {error}."
        ) from None


def _values(
    leaf: Any, entries: IndexEntries, index: Index, uses: list[Use], part: Chosen | None
) -> Values:
    """For a field that reads no array."""
    if isinstance(leaf, Field | Attr):
        try:
            return Default.alone(leaf.default, getattr(leaf, "dtype", None))
        except (TypeError, ValueError) as error:
            key = quoted(leaf.name if isinstance(leaf, Attr) else leaf.key)
            raise type(error)(f"{_describe_files(entries)} has no {key}, and {error}.") from None
    if isinstance(leaf, Origin):
        return OriginValues(leaf.kind, entries, index.position_shape)
    if isinstance(leaf, Mask):
        return MaskValues(leaf.window, index.unpadded_rows(leaf.window, uses))
    return _column(leaf, entries, index, uses, part)


def require_fit(uses: list[Use], earlier: DatasetPlan, sampling: Sampling) -> None:
    """For fields that were not there when the index was made."""
    others = [each.axes for each in earlier.uses]
    if uses:
        lend_extents([*map(copy.copy, others), *(use.axes for use in uses)])
        common_extents([*others, *(use.axes for use in uses)], sampling.shortest)
    for use in uses:
        earlier.index.require_fit(use)


def _compile(
    fields: Any,
    requests: list[_Request],
    scan: Scan,
    sampling: Sampling,
    numpy: bool,
    earlier: DatasetPlan | None = None,
    part: Chosen | None = None,
) -> DatasetPlan:
    """With `earlier`, the samples are that plan's, of which a `Column` may cover only a `part`."""
    structure, leaves, own_arrays = _bind(fields, requests, scan)
    settled = settle(own_arrays, sampling, scan.decode)
    # Rows count as written if any field has data there, which the earlier ones may.
    beside = [each.array for each in earlier.readings] if earlier else []
    written = sampling.without_unwritten([(each.field, each.table) for each in settled + beside])
    arrays = [array._replace(table=table) for array, table in zip(settled, written, strict=False)]
    own_uses = [use_of(array, sampling) for array in arrays]
    uses = [use for use in own_uses if use]
    if earlier:
        require_fit(uses, earlier, sampling)
    index = earlier.index if earlier else sampling.index(scan.entries, uses)
    transforms = iter(bind_transforms(list(_with_transforms(leaves)), columns := DrawColumns()))

    def single(leaf: _Leaf) -> Any:
        if leaf.array is not None:
            return Single(arrays[leaf.array], own_uses[leaf.array], next(transforms))
        all_uses = uses + (earlier.uses if earlier else [])
        return FieldPlan.in_memory(_values(leaf.field, scan.entries, index, all_uses, part))

    plans = [
        Compiler(index, columns).compile(_part_of(leaf, single, transforms)) for leaf in leaves
    ]
    kept = keep_in_memory(arrays, bool(sampling.axes), earlier)  # last, because it can take long
    plans = [each.keeping(kept) for each in plans]
    place = _describe_files(scan.entries)
    plan = DatasetPlan(
        scan.stores[0],
        scan.entries,
        index,
        structure,
        plans,
        place,
        columns.width,
        scan.stagings,
        numpy,
        columns.any_shared(),
    )
    _warn_of_fallbacks(plan.readings, scan.native)
    return plan


class Built(NamedTuple):
    """A dataset's plan, and what it takes to compile other fields for the same samples."""

    plan: DatasetPlan
    scan: Scan
    sampling: Sampling
    first: DatasetPlan  # the plan whose fields the index was made from

    def with_fields(self, fields: Any, part: Chosen | None) -> Built:
        requests = _requests(fields, self.sampling, wanted := self.scan.wanted())
        scan = self.scan.extended(wanted)
        plan = _compile(fields, requests, scan, self.sampling, self.plan.numpy, self.first, part)
        return self._replace(plan=plan, scan=scan)


def build_plan(
    files: patterns.Files,
    fields: Any,
    keys: str | list[str] | None,
    sampling: Sampling,
    access: Access,
) -> Built:
    index_cache, native, decode, stage, numpy, options = access
    decode = tidy_decode(decode)
    paths = without_cache(patterns.find_files(files, options=options), index_cache)
    wanted = IndexFields([paths], decode, options)
    requests = _requests(fields, sampling, wanted)
    further: list[Any] = [wanted.add(Field(key)) for key in sampling.further_keys]
    query = IndexQuery(
        wanted.files, keys, list(wanted.fields), bool(native), wanted.decodes_entries()
    )
    scan = Scan.of(
        query, index_cache, decode, None if stage is None else staging_folder(stage), options
    )
    sampling = sampling.with_further(
        [x for each in further for x in scan.tables[each].values() if x]
    )
    plan = _compile(fields, requests, scan, sampling, bool(numpy))
    return Built(plan, scan, sampling.without_positions(), plan)
