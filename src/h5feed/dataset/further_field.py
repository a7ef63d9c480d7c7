"""Reads one further field at a dataset's samples, as `statistics` needs to."""

from __future__ import annotations

import copy
import itertools
from dataclasses import replace
from typing import Any

from ..batch.program import DatasetPlan
from ..errors import quoted
from ..fields.compile import bind_transforms, compile_field
from ..fields.meaning import ArrayOfField
from ..fields.options import Field, Required
from ..fields.plan import BoundTransform
from ..formats.source import parts
from ..samples.axes import common_extents, lend_extents
from ..samples.index import Use
from ..scan.cache import load_or_scan
from ..scan.query import IndexField, IndexQuery
from ..transforms.base import Transform
from ..transforms.draws import DrawColumns
from .build import (
    IndexFields,
    Scan,
    Tables,
    glob_names,
    keep_in_memory,
    settle,
    tables_of,
    tidy_leaf,
    use_of,
)


def _of_key(plan: DatasetPlan, scan: Scan, key: str | None) -> ArrayOfField | None:
    """The array that the dataset's own field with this key reads, as a plain field."""
    found = [
        each
        for each in (reading.array for reading in plan.readings)
        if each.source.attribute is None
        and (each.field.key is None if key is None else parts(each.key) == parts(key))
    ]
    found.sort(key=lambda each: each.field.whole)
    usual = IndexField(key, decode=scan.decode is not False)
    bare = [each for each in found if each.source._replace(key=key, optional=False) == usual]
    if not bare and len({each.source._replace(key=key, optional=False) for each in found}) > 1:
        raise ValueError(
            f"{plan.place}: several fields have the key {quoted(key)}, and they differ in "
            "`file`, `decode` or `offsets`. Pass the `Field` that you mean."
        )
    if not found:
        return None
    array = (bare or found)[0]
    own, dtypes = array.field, {each.decoded_dtype for each in array.table.encodings}
    # A table has numbers only in its columns, and these dtypes are of no use without a cast.
    needs_cast = len(dtypes) > 1 or own._members is not None or dtypes.pop().char in "gmM"
    field = Field(
        own.key,
        select=own.select if own._members and not own.columns else None,
        dtype=own.dtype if needs_cast else None,
        whole=own.whole,
        columns=own.columns,
        axis=own.axis,
        default=None if array.source.optional else Required.REQUIRED,
    )
    return array._replace(field=field)


def _scanned(plan: DatasetPlan, scan: Scan, field: Field) -> tuple[IndexField, Tables]:
    """The files are scanned again only for an array that the dataset does not read."""
    entries = plan.entries
    wanted = IndexFields(list(entries.files), scan.decode)
    wanted.add(field)
    (needed,) = wanted.fields
    if needed in scan.tables:
        return needed, scan.tables[needed]
    for number in range(len(plan.files)):
        plan.files[number].check()
    keys = tuple(list(entries.keys[a:b]) for a, b in itertools.pairwise(entries.firsts.tolist()))
    query = IndexQuery(wanted.files, keys if len(entries.keys) else None, [needed], scan.native)
    return needed, tables_of(load_or_scan(query, None))[0]


def _of_field(plan: DatasetPlan, scan: Scan, field: Field) -> ArrayOfField:
    if any(each.optional and each.key == field.key for each in scan.tables):
        field = replace(field, default=None) if field.default is Required.REQUIRED else field
    # Padding to the longest of a batch leaves a single sample as it is.
    field = replace(
        field, transform=[x for x in field._transforms if not BoundTransform(x).to_longest]
    )
    needed, tables = _scanned(plan, scan, field)
    table = next(iter(tables.values()))
    if table is None or glob_names(field, tables):
        raise KeyError(f"{plan.place}: {quoted(field.key)} is not one array. Name one.")
    array = ArrayOfField(field, field.key or ".", needed, table, {})
    (array,) = settle([array], scan.sampling, scan.decode)
    if scan.sampling.shortest:
        (table,) = scan.sampling.without_unwritten([(array.field, array.table)])
        return array._replace(table=table)
    return array


def _filled_with(field: Field, value: int, pads: bool) -> Field:
    others = {
        id(x): x._filling(value) if isinstance(x, Transform) else x for x in field._transforms
    }
    return replace(
        field, pad=value if pads else None, transform=[others[id(x)] for x in field._transforms]
    )


def _fitted_use(plan: DatasetPlan, scan: Scan, array: ArrayOfField) -> Use | None:
    if use := use_of(array, scan.sampling):
        others = [each.axes for each in plan.uses]
        lend_extents([*map(copy.copy, others), use.axes])
        common_extents([*others, use.axes], scan.sampling.shortest)
        plan.index.require_fit(use)
    return use


def with_only(plan: DatasetPlan, scan: Scan, field: Any) -> list[DatasetPlan]:
    """The same samples, with another field as all that they hold. If it may be padded, there are
    two such datasets, which differ only in what their padding holds."""
    if not isinstance(field, str | Field | None):
        raise TypeError(f"`field` is the key of an array or a `Field`, not {field!r}.")
    own = None if isinstance(field, Field) else _of_key(plan, scan, field)
    array = own or _of_field(plan, scan, tidy_leaf(field, scan.sampling))
    use = _fitted_use(plan, scan, array)
    kept = next((x.kept for x in plan.readings if x.stored is array.table and x.kept), None)
    kept = kept or keep_in_memory([array], bool(scan.sampling.axes)).get(array.table)

    def only(field: Field) -> DatasetPlan:
        (bound,) = bind_transforms([field], columns := DrawColumns())
        compiled = compile_field(
            array._replace(field=field),
            use and use._replace(field=field),
            plan.index,
            bound,
            columns,
        )
        return replace(plan, structure=0, fields=[compiled.keeping(kept)], draws=columns.width)

    result = only(array.field)
    pads, steps = result.readings[0].footprint.pad is not None, array.field._transforms
    if not pads and all(x._filling(0) is x for x in steps if isinstance(x, Transform)):
        return [result]
    return [only(_filled_with(array.field, value, pads)) for value in (0, 1)]
