"""Does reads of derived arrays, such as sparse matrices, whose rows are made from other arrays.

The rows that a read needs become a block in memory, and its selection is moved onto that block. The
core copies from there, so windows, crops, casts and padding work as they do on any array.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from ..errors import FormatError
from ..layout.layout import Recipe
from ..layout.selection import AxisSelection, Integers, Selection, counting, distinct, groups
from . import blocks
from .read import Read
from .recipes import RECIPES
from .sources import DerivedRows
from .table import ENCODING, SHAPE


def _rows_needed(read: Read) -> tuple[Integers, Integers, Selection]:
    """The array and row of each row of the block, and the read's selection on that block."""
    arrays = np.broadcast_to(read.arrays, read.size)
    extents, selection = read.table.arrays[arrays, SHAPE], list(read.selection)
    if not any(0 in axis.axes for axis in selection):
        selection.append(AxisSelection((0,), extents))
    number, axis = next((n, axis) for n, axis in enumerate(selection) if 0 in axis.axes)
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
    return spread(arrays)[stored], rows[stored], tuple(selection)


def _from_sparse(rows: DerivedRows, read: Read, width: int) -> bool:
    """The core makes each row dense just before it copies from it."""
    starts, lengths = rows.spans()
    kinds = np.unique(rows.sources.arrays[rows.source(2), ENCODING])
    narrow = all(np.can_cast(rows.sources.encodings[each].dtype, np.int32) for each in kinds)
    # The core cannot add half or extended precision.
    dtype = np.dtype({"e": "f", "g": "d", "G": "D"}.get(read.dtype.char, read.dtype.char))
    values, value_reads = rows.plan(0, starts, lengths, dtype)
    columns, column_reads = rows.plan(
        2, starts, lengths, np.dtype(np.int32 if narrow else np.int64)
    )
    rows.finish(value_reads + column_reads)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    outputs = tuple((buffer, cast._replace(dtype=None)) for buffer, cast in read.outputs)
    try:
        matrix = _core.Table(offsets, columns, values, width)
        return blocks.copy_from(matrix, read._replace(dtype=dtype, outputs=outputs))
    except IndexError:
        for bad in np.flatnonzero((columns < 0) | (columns >= width))[:1]:
            i = offsets.searchsorted(bad, "right") - 1
            raise FormatError(
                f"{rows.sources.place(rows.source(2)[i])} puts a value of row {rows.rows[i]} in "
                f"column {columns[bad]}, but the matrix has {width} columns. The file is damaged: "
                "write it again, or restore it from a copy."
            ) from None
        raise


def _run_alike(read: Read, array: int, finish: Callable[[list[Read]], None]) -> bool:
    arrays, positions, selection = _rows_needed(read)
    rows, shape = DerivedRows(read.table, arrays, positions, finish), read.table.shape(array)[1:]
    recipe = read.table.encoding(array).recipe
    if recipe == Recipe.SPARSE and len(rows.rows):
        return _from_sparse(rows, read._replace(selection=selection), shape[0])
    block = np.empty((len(rows.rows), *shape), read.dtype)
    if len(block):
        RECIPES[recipe](rows, block)
    return blocks.deliver(block, read, selection)


def run(read: Read, finish: Callable[[list[Read]], None]) -> bool:
    """`finish` does the reads of the sources. The result is as in blocks.py."""
    arrays = np.broadcast_to(read.arrays, read.size)
    layouts = read.table.arrays[arrays]
    firsts, kinds = distinct(np.column_stack([layouts[:, ENCODING], layouts[:, SHAPE + 1 :]]))
    if len(firsts) == 1:
        return _run_alike(read, int(arrays[0]), finish)
    outcomes = [_run_alike(read.take(n), int(arrays[n[0]]), finish) for _, n in groups(kinds)]
    return any(outcomes)
