"""Reads one further field at a dataset's samples, as `statistics` needs to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..batch.program import DatasetPlan
from ..errors import quoted
from ..fields.compile import bind_transforms
from ..fields.joining import Compiler, Single
from ..fields.meaning import ArrayOfField
from ..fields.options import Field, Joined, Required
from ..fields.variants import lacks_genes
from ..formats.source import parts
from ..scan.query import IndexField
from ..transforms.base import Transform
from ..transforms.draws import DrawColumns
from ..transforms.passes import BoundTransform
from .build import Built, glob_names, keep_in_memory, require_fit, settle, tidy_leaf, use_of
from .scanning import Scan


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
        dtype=own.dtype if needs_cast or lacks_genes(array.table) else None,
        whole=own.whole,
        columns=own.columns,
        axis=own.axis,
        resolution=own.resolution,
        default=own.default
        if lacks_genes(array.table)
        else None
        if array.source.optional
        else Required.REQUIRED,
    )
    return array._replace(field=field)


def _of_field(built: Built, field: Field) -> ArrayOfField:
    plan, scan, sampling, _ = built
    if any(each.optional and each.key == field.key for each in scan.tables):
        field = replace(field, default=None) if field.default is Required.REQUIRED else field
    # Padding to the longest of a batch leaves a single sample as it is.
    field = replace(
        field, transform=[x for x in field._transforms if not BoundTransform(x).to_longest]
    )
    needed = (wanted := scan.wanted()).add(field)
    assert needed is not None
    tables = scan._replace(folder=None).extended(wanted).tables[needed]
    table = next(iter(tables.values()))
    if table is None or glob_names(field, tables):
        raise KeyError(f"{plan.place}: {quoted(field.key)} is not one array. Name one.")
    array = ArrayOfField(field, field.key or ".", needed, table, {})
    (array,) = settle([array], sampling, scan.decode)
    if sampling.shortest:
        (table,) = sampling.without_unwritten([(array.field, array.table)])
        return array._replace(table=table)
    return array


def _filled_with(field: Field, value: int, pads: bool) -> Field:
    others = {
        id(x): x._filling(value) if isinstance(x, Transform) else x for x in field._transforms
    }
    return replace(
        field, pad=value if pads else None, transform=[others[id(x)] for x in field._transforms]
    )


def _refilled(field: Any, value: int, padded: set[Any], known: dict[int, Any]) -> Any:
    """The same joined field with this value in all its padding. `known` keeps shared transforms
    one."""
    field = Field(field) if isinstance(field, str) else field
    if not isinstance(field, Field | Joined):
        return field
    steps = (x for x in field._transforms if not BoundTransform(x).to_longest)
    transform = [
        known.setdefault(id(x), x._filling(value)) if isinstance(x, Transform) else x for x in steps
    ]
    if isinstance(field, Joined):
        return replace(
            field,
            fields=[_refilled(x, value, padded, known) for x in field.fields],
            transform=transform,
        )
    return replace(field, pad=value if field.key in padded else None, transform=transform)


def _of_joined(built: Built, field: Joined) -> list[DatasetPlan]:
    plain = built.with_fields(field, None)
    padded = {x.array.field.key for x in plain.plan.readings if x.footprint.pad is not None}
    known: dict[int, Any] = {}
    first = _refilled(field, 0, padded, known)
    if not padded and all(id(each) == name for name, each in known.items()):
        return [plain.with_fields(first, None).plan]
    return [plain.with_fields(x, None).plan for x in (first, _refilled(field, 1, padded, {}))]


def with_only(built: Built, field: Any) -> list[DatasetPlan]:
    """The same samples, with another field as all that they hold. If it may be padded, there are
    two such datasets, which differ only in what their padding holds."""
    if isinstance(field, Joined):
        return _of_joined(built, field)
    if not isinstance(field, str | Field | None):
        raise TypeError(
            f"`field` is the key of an array, a `Field`, a `Stack` or a `Concat`, not {field!r}."
        )
    plan, scan, sampling, first = built
    own = None if isinstance(field, Field) else _of_key(plan, scan, field)
    array = own or _of_field(built, tidy_leaf(field, sampling))
    use = use_of(array, sampling)
    require_fit([use] if use else [], first, sampling)
    kept = keep_in_memory([array], bool(sampling.axes), plan)

    def only(field: Field) -> DatasetPlan:
        (bound,) = bind_transforms([field], columns := DrawColumns())
        single = Single(array._replace(field=field), use and use._replace(field=field), bound)
        compiled = Compiler(plan.index, columns).compile(single)
        return replace(plan, structure=0, fields=[compiled.keeping(kept)], draws=columns.width)

    result = only(array.field)
    pads, steps = result.readings[0].footprint.pad is not None, array.field._transforms
    if not pads and all(x._filling(0) is x for x in steps if isinstance(x, Transform)):
        return [result]
    return [only(_filled_with(array.field, value, pads)) for value in (0, 1)]
