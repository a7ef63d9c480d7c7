"""Does reads of derived arrays, such as categoricals, whose rows are made from other arrays.

The rows that a read needs become a block in memory, and its selection is moved onto that block. The
core copies from there, so windows, crops, casts and padding work as they do on any array.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..layout.selection import AxisSelection, PerSample, Selection, counting, of_samples
from . import blocks
from .read import Read, Reader
from .recipes import RECIPES
from .sources import DerivedRows


def _takes_one_row(axis: AxisSelection, extents: PerSample) -> bool:
    """Whether each sample is one stored row, which is the usual case."""
    if axis.points is not None or isinstance(axis.start, int) or not isinstance(axis.length, int):
        return False
    return axis.length == 1 and bool((axis.start | (extents - 1 - axis.start)).min() >= 0)


def _rows_needed(reader: Reader, read: Read) -> tuple[DerivedRows, Selection]:
    """The rows of the block, and the read's selection on that block."""
    extents, selection = of_samples(read.table.shapes[:, 0], read.arrays), list(read.selection)
    if not any(0 in axis.axes for axis in selection):
        selection.append(AxisSelection((0,), extents))
    number, axis = next((n, axis) for n, axis in enumerate(selection) if 0 in axis.axes)
    if _takes_one_row(axis, extents):
        selection[number] = axis._replace(start=np.arange(read.size))
        return DerivedRows(reader, read.table, read.arrays, axis.start), tuple(selection)
    counts = np.broadcast_to(axis.length, read.size)

    def spread(numbers: Any) -> Any:
        return numbers if isinstance(numbers, int) else numbers.repeat(counts)

    steps, column, limits = counting(counts), axis.axes.index(0), spread(extents)
    if axis.points is None:
        rows = spread(axis.start) + steps * spread(axis.step)
    else:
        points = np.broadcast_to(axis.points, (read.size, axis.length, len(axis.axes)))
        rows = spread(axis.start) + points[..., column].ravel()
    if axis.edge:
        rows = rows.clip(0, limits - 1)
    stored = (rows >= 0) & (rows < limits) & (steps >= spread(axis.low))
    stored &= steps < spread(axis.high)
    # Padding is left out of the block.
    if len(axis.axes) == 1 and stored.all():
        axis = axis._replace(start=np.cumsum(counts) - counts, step=1, points=None)
    elif axis.points is None:  # each sample's stored rows follow one another
        kept = np.bincount(spread(np.arange(read.size))[stored], minlength=read.size)
        starts = np.cumsum(kept) - kept
        low = np.append(steps[stored], 0)[starts]
        axis = axis._replace(start=starts - low, step=1, low=low, high=low + kept)
    else:
        points = points.copy()
        points[..., column] = np.where(stored, np.cumsum(stored) - 1, -1).reshape(read.size, -1)
        axis = axis._replace(start=0, points=points, edge=False)
    selection[number] = axis
    arrays = of_samples(spread(read.arrays), stored)
    return DerivedRows(reader, read.table, arrays, rows[stored]), tuple(selection)


def _from_alike(reader: Reader, read: Read, array: int) -> None:
    recipe, shape = read.table.encoding(array).recipe, read.table.shape(array)[1:]
    if read.table.encoding(array).ndim:
        rows, selection = _rows_needed(reader, read)
    else:  # the block has each sample's scalar as a row
        rows = DerivedRows(reader, read.table, read.arrays, np.zeros(read.size, np.int64))
        selection = (AxisSelection((0,), 1, np.arange(read.size)), *read.selection)
    block = np.empty((len(rows.rows), *shape), read.dtype)
    if len(block):
        RECIPES[recipe](rows, block)
    blocks.deliver(block, read, selection)


def read_rows(reader: Reader, read: Read) -> None:
    for array, these in read.table.alike(read.arrays, read.size):
        _from_alike(reader, read if len(these) == read.size else read.take(these), array)
