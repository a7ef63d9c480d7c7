"""Builds a dataset's index from its options and from the arrays of its fields."""

from __future__ import annotations

import warnings

import numpy as np

from ..index.axes import SampleAxes
from ..index.index import IndexEntries
from ..index.patches import PatchIndex, PatchOptions
from ..index.rows import RowField, RowIndex, RowOptions
from ..index.samples import Index, ItemIndex
from ..layout.selection import Integers
from ..read.table import LayoutTable
from .fields import Field, Mask

Sampling = RowOptions | PatchOptions | None  # None makes a sample of each entry
AxesOfFields = dict[tuple[Field, LayoutTable], SampleAxes]


def _steps(field: Field) -> list[int]:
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


def build_index(
    entries: IndexEntries, arrays: list[tuple[Field, LayoutTable]], sampling: Sampling
) -> tuple[Index, AxesOfFields]:
    """Also gives the sample axes of the fields that are not whole."""
    if sampling is None:
        return ItemIndex(entries), {}
    rows = isinstance(sampling, RowOptions)
    axes = {
        (field, table): SampleAxes(table, field.axis or sampling.axes, rows and field.axis is None)  # type: ignore[arg-type]
        for field, table in arrays
        if not field.whole
    }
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
        RowField(each, (min(_steps(field)), max(_steps(field))) if field.pad is None else None)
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
        if field.pad is not None and each.count == index.rank and _steps(field) == [*mask.window]
    ]
    return np.zeros_like(index.lengths), np.min(lengths or [index.lengths], axis=0)
