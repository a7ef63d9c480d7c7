"""Does reads of derived arrays, such as sparse matrices, whose rows are made from other arrays.

The rows that a read needs become a block in memory, and its selection is moved onto that block. The
core copies from there, so windows, crops, casts and padding work as they do on any array.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .. import _core
from ..errors import FormatError
from ..layout.layout import Recipe
from ..layout.selection import AxisSelection, PerSample, Selection, counting, of_samples
from . import blocks
from .read import Read
from .recipes import RECIPES
from .rounds import BlockRead, Rounds
from .sources import DerivedRows


def _takes_one_row(axis: AxisSelection, extents: PerSample) -> bool:
    """Whether each sample is one stored row, which is the usual case."""
    if axis.points is not None or isinstance(axis.start, int) or not isinstance(axis.length, int):
        return False
    return axis.length == 1 and bool((axis.start | (extents - 1 - axis.start)).min() >= 0)


def _rows_needed(read: Read) -> tuple[DerivedRows, Selection]:
    """The rows of the block, and the read's selection on that block."""
    extents, selection = of_samples(read.table.shapes[:, 0], read.arrays), list(read.selection)
    if not any(0 in axis.axes for axis in selection):
        selection.append(AxisSelection((0,), extents))
    number, axis = next((n, axis) for n, axis in enumerate(selection) if 0 in axis.axes)
    if _takes_one_row(axis, extents):
        selection[number] = axis._replace(start=np.arange(read.size))
        return DerivedRows(read.table, read.arrays, axis.start), tuple(selection)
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
    return DerivedRows(read.table, arrays, rows[stored]), tuple(selection)


def _bad_column(rows: DerivedRows, width: int, fault: _core.Fault) -> OSError:
    column, i = fault.args[1], fault.args[3]
    return FormatError(
        f"{rows.sources.place(of_samples(rows.source(2), i))} puts a value of row {rows.rows[i]} "
        f"in column {column}, but the matrix has {width} columns. The file is damaged: "
        "write it again, or restore it from a copy."
    )


def _from_sparse(rows: DerivedRows, read: Read, width: int) -> Rounds[None]:
    """The core makes each row dense just before it copies from it."""
    starts, lengths = yield from rows.spans()
    kinds = np.ravel(rows.sources.encoding_numbers[rows.source(2)]).tolist()
    narrow = all(np.can_cast(rows.sources.encodings[each].dtype, np.int32) for each in set(kinds))
    # The core cannot add half or extended precision.
    dtype = np.dtype({"e": "f", "g": "d", "G": "D"}.get(read.dtype.char, read.dtype.char))
    values, first = rows.plan(0, starts, lengths, dtype)
    columns, second = rows.plan(2, starts, lengths, np.dtype(np.int32 if narrow else np.int64))
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    if dtype != read.dtype:
        outputs = tuple((buffer, cast._replace(dtype=None)) for buffer, cast in read.outputs)
        read = read._replace(dtype=dtype, outputs=outputs)
    matrix = _core.Table(offsets, columns, values, width)
    densify = BlockRead(matrix, read, functools.partial(_bad_column, rows, width))
    order = np.frombuffer(rows.table.encoding(of_samples(rows.arrays, 0)).decoding.gene_order, int)
    if (
        not len(order) or len(order) != width
    ):  # a choice of some genes is part of the read's selection
        yield [*first, *second, densify]
        return
    yield first + second
    places = np.empty(width, columns.dtype)
    places[order] = np.arange(width)
    np.copyto(columns, places.take(columns, mode="clip"), where=(columns >= 0) & (columns < width))
    yield [densify]


def _from_alike(read: Read, array: int) -> Rounds[None]:
    recipe, shape = read.table.encoding(array).recipe, read.table.shape(array)[1:]
    if read.table.encoding(array).ndim:
        rows, selection = _rows_needed(read)
    else:  # the block has each sample's scalar as a row
        rows = DerivedRows(read.table, read.arrays, np.zeros(read.size, np.int64))
        selection = (AxisSelection((0,), 1, np.arange(read.size)), *read.selection)
    if recipe == Recipe.SPARSE and len(rows.rows):
        yield from _from_sparse(rows, read._replace(selection=selection), shape[0])
        return
    block = np.empty((len(rows.rows), *shape), read.dtype)
    if len(block):
        yield from RECIPES[recipe](rows, block)
    if blocks.deliver(block, read, selection):
        raise blocks.misfit([read.table])


def rounds(read: Read) -> Rounds[None]:
    for array, these in read.table.alike(read.arrays, read.size):
        yield from _from_alike(read if len(these) == read.size else read.take(these), array)
