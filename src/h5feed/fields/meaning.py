"""Gives a field's values one meaning in all its files, or refuses to choose between two."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..formats.conventions.matlab import has_two_readings
from ..formats.source import parts
from ..layout.layout import RAGGED_RECIPES
from ..read.ragged import flat_table
from ..read.table import Table
from ..samples.index import Sampling
from ..scan.agreement import Needs, aligned
from ..scan.categories import Codes, is_categorical, with_common_codes, with_common_enums
from ..scan.own_rows import with_own_rows
from ..scan.query import IndexField
from ..scan.ragged import require_whole_cover
from ..scan.times import require_one_clock, with_time_unit
from .options import Field


class ArrayOfField(NamedTuple):
    """A field, with the array that it reads in each entry."""

    field: Field
    key: str  # the array's own, if the field's is a glob or None
    source: IndexField
    table: Table
    codes: dict[tuple[str, ...], Codes]  # for each member that holds classes


def category_key(key: str) -> str:
    return "/".join(parts(key)).removesuffix("/codes")


def require_sample_axis(array: ArrayOfField, sampling: Sampling) -> None:
    """For a field that was given no `decode`. MATLAB users put samples on either end."""
    field, table = array.field, array.table
    if sampling.chosen or field.whole or field.axis is not None:
        return
    if not any(each.decoding.convention == "MATLAB" for each in table.encodings):
        return
    for entry in range(len(table)):
        if has_two_readings(table.encoding(entry), table.shape(entry)):
            raise ValueError(
                f"{table.place(entry)} has the shape {table.decoded_shape(entry)} in MATLAB, and "
                f"is stored with the shape {table.shape(entry)}, so it has no natural axis to take "
                f"samples along. Pass {sampling.axis_advice}. `decode=False` gives the stored "
                f"order."
            )


def _needs(field: Field, sampling: Sampling, has_genes: bool) -> Needs:
    genes = field.columns if has_genes else None
    if not sampling.axes or field.whole:
        return Needs(genes=genes, fills=field.has_default)
    axes: Any = field.axis or sampling.axes
    return Needs(axes, sampling.single_axes(field), genes, field.has_default)


def _agreeing(array: ArrayOfField, sampling: Sampling) -> ArrayOfField:
    field, table, decode = array.field, array.table, array.source.decode
    if field._has_own_rows:
        table = with_own_rows(table, field.offsets, field.counts)
    has_genes = all(each.decoding.gene_axis is not None for each in table.encodings)
    table = aligned(table, _needs(field, sampling, has_genes))
    field = field._without_columns() if has_genes else field
    if all(each.recipe in RAGGED_RECIPES for each in table.encodings):
        if isinstance(field.offsets, str):
            require_whole_cover(table)
        flat = flat_table(table)
        if decode:
            require_one_clock(flat, field._members)
        renumbered = decode and with_common_enums(flat, field._members, None)[0] is not flat
        if renumbered or field.categories or field._time_dtype is not None:
            raise TypeError(
                f"{table.place(0)} is cut into ragged rows, whose classes and times h5feed cannot "
                "count anew. For the stored numbers, drop `categories` and any `dtype` of "
                "times, and pass `decode=False`."
            )
        return array._replace(field=field, table=table)
    if field._time_dtype is not None:
        table = with_time_unit(table, field._members, field._time_dtype)
    elif decode:
        require_one_clock(table, field._members)
    codes: dict[tuple[str, ...], Codes] = {}
    if not is_categorical(table) and (decode or field.categories):
        table, codes = with_common_enums(table, field._members, field.categories)
    return array._replace(field=field, table=table, codes=codes)


def with_one_meaning(arrays: list[ArrayOfField], sampling: Sampling) -> list[ArrayOfField]:
    """Fields that read one array in the same way still share its table afterwards."""
    results, known = [], dict[Any, Table]()
    categoricals: dict[Any, list[int]] = {}
    for number, array in enumerate(arrays):
        result = _agreeing(array, sampling)
        if result.table is not array.table:
            own = array.field._has_own_rows and array.field
            way = array.table, result.table.encodings, result.table.numbers().tobytes(), own
            result = result._replace(table=known.setdefault(way, result.table))
        if is_categorical(result.table):
            key = category_key(array.key), array.field.categories
            categoricals.setdefault(key, []).append(number)
        results.append(result)
    for (_, names), numbers in categoricals.items():
        stored = list(dict.fromkeys(results[number].table for number in numbers))
        tables, codes = with_common_codes(stored, names)
        for number in numbers:
            table = tables[stored.index(results[number].table)]
            results[number] = results[number]._replace(table=table, codes={(): codes})
    return results
