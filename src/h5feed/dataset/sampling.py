"""Builds a dataset's index from its options and from the arrays of its fields."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import numpy as np

from ..fields.options import Field, Mask, Required
from ..layout.selection import Integers
from ..read.table import Table
from ..samples.axes import SampleAxes, common_extents, lend_extents
from ..samples.index import Index, ItemIndex
from ..samples.patches import PatchIndex, PatchOptions
from ..samples.rows import RowField, RowIndex, RowOptions
from ..samples.unwritten import find_tails, with_fill, without_tails
from ..scan.query import IndexEntries

Sampling = RowOptions | PatchOptions | None  # None makes a sample of each entry
AxesOfFields = dict[tuple[Field, Table], SampleAxes]


def steps_of(field: Field) -> list[int]:
    return [field.shift + step for step in field.window or [0]]


def _warn_of_short_entries(entries: IndexEntries, index: RowIndex) -> None:
    if len(short := index.too_short()):
        kind = "groups" if len(entries.keys) else "files"
        verb = "is" if len(short) == 1 else "are"
        warnings.warn(
            f"{len(short):,} of {entries.total():,} {kind} {verb} too short for a sample, which "
            f"spans {index.span:,} rows. The first is {entries.place(short[0])}, with "
            f"{index.lengths[short[0]]:,}. To use such rows too, give the fields a `pad`, or "
            "shorten `window` or `shift`.",
            stacklevel=6,
        )


def _warn_of_entries_without_arrays(entries: IndexEntries, fields: list[SampleAxes]) -> None:
    absent: list[Any] = [each.table.absent for each in fields]
    if absent and all(each is not None for each in absent) and (empty := np.all(absent, 0)).any():
        warnings.warn(
            f"{empty.sum():,} of {entries.total():,} files or groups give no sample, because they "
            f"have none of the fields' arrays. The first is {entries.place(int(empty.argmax()))}. "
            "To give them samples, add a field that they have.",
            stacklevel=6,
        )


def _axes_of(field: Field, table: Table, sampling: RowOptions | PatchOptions) -> SampleAxes:
    fewer = isinstance(sampling, RowOptions) and field.axis is None
    return SampleAxes(table, field.axis or sampling.axes, fewer)  # type: ignore[arg-type]


def without_unwritten(arrays: list[tuple[Field, Table]], sampling: Sampling) -> list[Table]:
    """Each field's table, once any last rows that were never written are left out or accepted."""
    tables = [table for _, table in arrays]
    unwritten = any(each.written for table in tables for each in table.encodings)
    if not unwritten or not isinstance(sampling, RowOptions):
        return tables
    axes = {n: _axes_of(*each, sampling) for n, each in enumerate(arrays) if not each[0].whole}
    if not (tails := find_tails(list(axes.values()))):
        return tables
    defaults = {
        n: arrays[n][0].default for n in axes if arrays[n][0].default is not Required.REQUIRED
    }
    accepting = {axes[n] for n in defaults}
    refused = [tail for tail in tails if accepting.isdisjoint(tail.written)]
    if refused and not sampling.shortest:
        raise refused[0].error()
    for number, field in axes.items():
        if refused:
            tables[number] = without_tails(field, refused)
        if number in defaults and any(field in tail.written for tail in tails):
            tables[number] = with_fill(tables[number], defaults[number])
    return tables


def fit_to_index(
    field: Field, table: Table, sampling: Sampling, index: Index, others: list[SampleAxes]
) -> SampleAxes | None:
    """The sample axes of a field that was not there when the index was built."""
    if sampling is None or field.whole:
        return None
    axes = _axes_of(field, table, sampling)
    lend_extents([copy.copy(each) for each in others] + [axes])
    common_extents([*others, axes], sampling.shortest)
    used = np.flatnonzero(np.diff(index.offsets))
    if isinstance(index, RowIndex) and field.pad is None and axes.count == index.rank and len(used):
        ends = (index.offsets[used], index.offsets[used + 1] - 1)
        firsts, lasts = (np.atleast_2d(index.samples(each).rows)[-1] for each in ends)
        lengths = axes.extents()[used, -1]
        if index.starts is not None:
            firsts, lengths = firsts + index.starts[used], index.starts[-1] - index.starts[used]
        if (firsts + min(steps_of(field)) < 0).any() or (
            lasts + max(steps_of(field)) >= lengths
        ).any():
            raise ValueError(
                f"{table.place(used[0])}: the field reaches outside its array at some of the "
                "dataset's samples. Give it a `pad`, or make it one of the dataset's `fields`."
            )
    return axes


def build_index(
    entries: IndexEntries, arrays: list[tuple[Field, Table]], sampling: Sampling
) -> tuple[Index, AxesOfFields]:
    """Also gives the sample axes of the fields that are not whole."""
    if sampling is None:
        return ItemIndex(entries), {}
    rows = isinstance(sampling, RowOptions)
    axes = {each: _axes_of(*each, sampling) for each in arrays if not each[0].whole}
    lend_extents(list(axes.values()))
    _warn_of_entries_without_arrays(entries, list(axes.values()))
    if not axes:
        raise ValueError(
            f"{entries.place(0)}: no field has {'rows' if rows else 'patches'}. Name an array that "
            "is not `whole`, or use `ItemDataset`. (A list is a column of your own: put keys in a "
            "tuple.)"
        )
    if isinstance(sampling, PatchOptions):
        return PatchIndex(entries, list(axes.values()), sampling), axes
    if max(each.count for each in axes.values()) < len(sampling.axes):
        for (field, table), _ in axes.items():
            if field.axis is None:  # no field has all the axes, so none can be constant along some
                SampleAxes(table, sampling.axes)
    fields = [
        RowField(each, (min(steps_of(field)), max(steps_of(field))) if field.pad is None else None)
        for (field, _), each in axes.items()
    ]
    index = RowIndex(fields, sampling)
    _warn_of_short_entries(entries, index)
    return index, axes


def position_shape(index: Index) -> tuple[int, ...]:
    if isinstance(index, PatchIndex):
        return index.size.shape
    return (index.rank,) if isinstance(index, RowIndex) and index.rank > 1 else ()


def unpadded_rows(mask: Mask, axes: AxesOfFields, index: RowIndex) -> tuple[Integers, Integers]:
    """For each entry, the first row that is not padding, and the first after it that is.

    Where fields differ in length, it goes by the padded ones that have the mask's window.
    """
    if index.starts is not None:
        return -index.starts[:-1], index.starts[-1] - index.starts[:-1]
    lengths = [
        each.extents()[:, -1]
        for (field, _), each in axes.items()
        if field.pad is not None and each.count == index.rank and steps_of(field) == [*mask.window]
    ]
    return np.zeros_like(index.lengths), np.min(lengths or [index.lengths], axis=0)
