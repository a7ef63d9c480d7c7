"""Does a read through h5py or NumPy.

They only fetch the stored elements, into a block with one row for each sample. The core then copies
that block to the outputs, so casts, scales and padding work exactly as they do on the native path.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..layout.selection import AxisSelection, PerSample, Selection, groups
from . import buffers
from .fallback_source import Source, gather, gather_rows, with_source
from .read import Read

_MOST_MERGED_STEPS = 64  # longer windows are one slice each, rather than a list of their rows
_NO_THREADS = _core.Pool()


def _all(truths: Any) -> bool:
    return truths if isinstance(truths, bool) else bool(truths.all())


def _first(numbers: PerSample) -> int:
    return numbers if isinstance(numbers, int) else int(numbers[0])


def _inside(axis: AxisSelection, sample: int, shape: tuple[int, ...]) -> AxisSelection:
    """One sample's axis, with positions outside the array moved to its edge."""
    axis = axis.take(sample)
    if len(axis.axes) != 1:
        return axis
    extent, last = shape[axis.axes[0]], axis.start + (axis.length - 1) * axis.step
    if axis.points is None and axis.step and 0 <= axis.start < extent and 0 <= last < extent:
        return axis
    return AxisSelection(axis.axes, axis.length, points=axis.positions().clip(0, extent - 1).T)


def _fetch(read: Read, selection: Selection, lengths: list[int], source: Source) -> NDArray[Any]:
    shape, count = source.shape, read.size
    if not all(lengths) or not all(shape):
        return np.zeros((count, *lengths), read.dtype)
    if count == 1:
        values = gather(source, [_inside(axis, 0, shape) for axis in selection])
        return np.ascontiguousarray(values, read.dtype).reshape(1, *lengths)
    block = buffers.empty((count, *lengths), read.dtype)
    varying = [i for i, axis in enumerate(selection) if axis.varies]
    if not varying:
        values = gather(source, [_inside(axis, 0, shape) for axis in selection])
        block[...] = values.reshape(lengths)
    elif varying == [0] and selection[0].axes == (0,) and lengths[0] <= _MOST_MERGED_STEPS:
        rows = np.broadcast_to(selection[0].positions().clip(0, shape[0] - 1), (count, lengths[0]))
        rest = [_inside(axis, 0, shape) for axis in selection[1:]]
        gather_rows(source, rows.ravel(), rest, block.reshape(rows.size, *lengths[1:]))
    else:
        for sample in range(count):
            values = gather(source, [_inside(axis, sample, shape) for axis in selection])
            block[sample] = values.reshape(lengths)
    return block


def _from_block(axis: AxisSelection, number: int, length: int, extent: int) -> AxisSelection:
    """The axis as a selection on the block. Positions outside the array become padding."""
    copied = axis._replace(axes=(number,), length=length, start=0, step=1, points=None, edge=False)
    if not axis.axes:
        return copied._replace(step=0)
    if len(axis.axes) > 1 or (axis.edge and extent) or not length:
        return copied
    ends = (axis.start, axis.start + (length - 1) * axis.step)
    if axis.points is None and all(_all((end >= 0) & (end < extent)) for end in ends):
        return copied
    positions = axis.positions()
    inside = (positions >= 0) & (positions < extent)
    return copied._replace(points=np.where(inside, np.arange(length), -1)[..., None])


def _run_alike(read: Read, array: int) -> tuple[bool, int]:
    """Does a read of one array, whose samples all have one shape."""
    shape = read.table.shape(array)
    used = {number for axis in read.selection for number in axis.axes}
    whole = (AxisSelection((n,), extent) for n, extent in enumerate(shape) if n not in used)
    selection = tuple(axis._replace(length=_first(axis.length)) for axis in read.selection)
    selection += tuple(whole)
    lengths = [int(axis.length) for axis in selection]
    # A new axis repeats one element, so the block has only that one.
    stored = [n if axis.axes else min(n, 1) for n, axis in zip(lengths, selection, strict=True)]
    block = with_source(read.table, array, functools.partial(_fetch, read, selection, stored))

    fetched = block.nbytes
    if read.dtype.kind == "O":
        fetched = sum(getattr(each, "nbytes", operator.length_hint(each)) for each in block.flat)
    outputs = tuple(output for output in read.outputs if not output[0].dtype.hasobject)
    if read.dtype.hasobject:  # the core cannot copy Python objects
        size = math.prod(lengths)
        places = np.reshape(read.places, (-1, 1)) + np.arange(size)
        for buffer, cast in read.outputs:
            if buffer.dtype.hasobject:
                values = block
                for name in cast.names:
                    values = values[name]
                buffer[places] = values.reshape(read.size, size, *buffer.shape[1:])
        block = np.ndarray(block.shape, f"V{block.itemsize}", block.tobytes())
    if not outputs:
        return False, fetched
    copied = [AxisSelection((0,), 1, np.arange(read.size))]
    for number, axis in enumerate(selection, 1):
        extent = shape[axis.axes[0]] if axis.axes else 1
        copied.append(_from_block(axis, number, lengths[number - 1], extent))
    copy = _core.Reads()
    copy.add(_core.Table(block), block.dtype, read.size, 0, (*copied,), outputs, *read[-2:])
    return copy.run(_NO_THREADS, 0), fetched


def run(read: Read) -> list[tuple[bool, int]]:
    """For each block, returns whether a cast met a value that its target type does not have, and
    the block's size in bytes."""
    keys = [key for key in (read.arrays, *(axis.length for axis in read.selection)) if np.ndim(key)]
    labels = np.zeros(read.size, int)
    if keys:
        labels = np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()
    parts = [read.take(samples) for _, samples in groups(labels)]
    return [_run_alike(part, _first(part.arrays)) for part in parts]
