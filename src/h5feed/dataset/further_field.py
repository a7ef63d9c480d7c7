"""Reads one further field at a dataset's samples, as `statistics` needs to."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from ..errors import quoted
from ..fields.meaning import ArrayOfField
from ..fields.options import Field, Required
from ..formats.source import parts
from ..scan.cache import load_or_scan
from ..scan.query import IndexField, IndexQuery
from ..transforms.base import BoxTransform
from ..transforms.draws import DrawColumns
from .array_field import ArrayField
from .build import (
    Contents,
    IndexFields,
    Tables,
    array_field,
    glob_names,
    keep_in_memory,
    settle,
    tables_of,
    tidy_leaf,
)
from .compiler import Step
from .sampling import fit_to_index, without_unwritten


def _of_key(contents: Contents, key: str | None) -> ArrayOfField | None:
    """The array that the dataset's own field with this key reads, as a plain field."""
    found = [
        each
        for each in contents.arrays.values()
        if each.source.attribute is None
        and (each.field.key is None if key is None else parts(each.key) == parts(key))
    ]
    found.sort(key=lambda each: each.field.whole)
    usual = IndexField(key, decode=contents.scan.decode is not False)
    bare = [each for each in found if each.source._replace(key=key, optional=False) == usual]
    if not bare and len({each.source._replace(key=key, optional=False) for each in found}) > 1:
        raise ValueError(
            f"{contents.place}: several fields have the key {quoted(key)}, and they differ in "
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


def _scanned(contents: Contents, field: Field) -> tuple[IndexField, Tables]:
    """The files are scanned again only for an array that the dataset does not read."""
    entries, scan = contents.entries, contents.scan
    wanted = IndexFields(list(entries.files), scan.decode)
    wanted.add(field)
    (needed,) = wanted.fields
    if needed in scan.tables:
        return needed, scan.tables[needed]
    for number in range(len(scan.files)):
        scan.files[number].check()
    keys = tuple(list(entries.keys[a:b]) for a, b in itertools.pairwise(entries.firsts.tolist()))
    query = IndexQuery(wanted.files, keys if len(entries.keys) else None, [needed], scan.native)
    return needed, tables_of(load_or_scan(query, None))[0]


def _of_field(contents: Contents, field: Field) -> ArrayOfField:
    scan = contents.scan
    if any(each.optional and each.key == field.key for each in scan.tables):
        field = replace(field, default=None) if field.default is Required.REQUIRED else field
    # Padding to the longest of a batch leaves a single sample as it is.
    field = replace(field, transform=[x for x in field._transforms if not Step(x).to_longest])
    needed, tables = _scanned(contents, field)
    table = next(iter(tables.values()))
    if table is None or glob_names(field, tables):
        raise KeyError(f"{contents.place}: {quoted(field.key)} is not one array. Name one.")
    array = ArrayOfField(field, field.key or ".", needed, table, {})
    (array,) = settle([array], scan.sampling, scan.decode)
    if getattr(scan.sampling, "shortest", False):
        (table,) = without_unwritten([(array.field, array.table)], scan.sampling)
        return array._replace(table=table)
    return array


def _filled_with(field: Field, value: int, pads: bool) -> Field:
    boxes = {x: x._filling(value) for x in field._transforms if isinstance(x, BoxTransform)}
    steps = [boxes[x] if isinstance(x, BoxTransform) else x for x in field._transforms]
    return replace(field, pad=value if pads else None, transform=steps)


def with_only(contents: Contents, field: Any) -> list[Contents]:
    """The same samples, with another field as all that they hold. If it may be padded, there are
    two such datasets, which differ only in what their padding holds."""
    if not isinstance(field, str | Field | None):
        raise TypeError(f"`field` is the key of an array or a `Field`, not {field!r}.")
    sampling, index = contents.scan.sampling, contents.index
    array = None if isinstance(field, Field) else _of_key(contents, field)
    array = array or _of_field(contents, tidy_leaf(field, sampling))
    field, table = array.field, array.table
    own = [each for each in contents.fields if isinstance(each, ArrayField)]
    others = [each.cut.axes for each in own if each.cut.axes]
    axes = fit_to_index(field, table, sampling, index, others)
    kept = [each.kept for each in own if each.stored is table and each.kept]
    kept = kept[:1] or list(keep_in_memory([(field, table)], sampling is not None).values())

    def only(field: Field) -> tuple[Contents, ArrayField]:
        bound = array_field(field, table, axes, index, columns := DrawColumns(), contents.numpy)
        for each in kept:
            bound.keep(each)
        draws, arrays = (
            columns.width if field._transforms else None,
            {0: array._replace(field=field)},
        )
        return replace(contents, structure=0, fields=[bound], draws=draws, arrays=arrays), bound

    result, bound = only(field)
    pads = bound.cut.pad is not None
    if not pads and not any(isinstance(each, BoxTransform) for each in field._transforms):
        return [result]
    return [only(_filled_with(field, value, pads))[0] for value in (0, 1)]
