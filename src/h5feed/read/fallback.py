"""Does reads through h5py or NumPy.

They only fetch stored elements: one block for each array, which covers what every field and sample
wants of it. The selections are then moved onto that block, and the core copies from it. So casts,
scales and padding work exactly as they do on the native path.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..layout.selection import AxisSelection, Integers, counting, groups
from .blocks import deliver
from .fallback_index import Points, Wanted, chunks_in
from .fallback_source import fetch, leading_axes
from .read import Read

# One block may hold this many times what is wanted, and this many more bytes for each sample.
_MOST_WASTE, _SPARE_BYTES = 2, 32 << 10

# Whether a value did not fit the type that it was cast to, and the bytes that were fetched.
_Outcome = tuple[bool, int]


def _is_slice(axis: AxisSelection, extent: int) -> bool:
    """Whether all samples take the same evenly spaced elements, from within the array."""
    if axis.varies or axis.points is not None or not isinstance(axis.length, int) or not axis.step:
        return False
    return bool(
        0 <= axis.start < extent and 0 <= axis.start + (axis.length - 1) * axis.step < extent
    )


def _is_span(axis: AxisSelection) -> bool:
    """Whether it is fetched as everything from a sample's first element to its last."""
    widest = abs(axis.step) if isinstance(axis.step, int) else np.abs(axis.step).max()
    return axis.points is None and (not isinstance(axis.length, int) or widest <= 1)


def _cover(axes: list[AxisSelection], extent: int) -> Wanted:
    """The positions that any of the selections takes. One outside the array counts as its edge."""
    first = axes[0]
    if all(_is_slice(axis, extent) and axis[1:4] == first[1:4] for axis in axes):
        ends = first.start, first.start + (first.length - 1) * first.step
        return slice(min(ends), max(ends) + 1, abs(first.step))
    spans = []
    for axis in axes:
        if _is_span(axis):
            last = axis.start + np.maximum(axis.length - 1, 0) * axis.step
            spans.append((np.minimum(axis.start, last), np.maximum(axis.start, last)))
        else:
            spans.append((axis.positions(),) * 2)
    lows, highs = (
        np.concatenate(each, axis=None).clip(0, extent - 1) for each in zip(*spans, strict=True)
    )
    # Sorted apart, the ends still show where one run of positions stops and the next starts.
    lows, highs = np.sort(lows), np.sort(highs) + 1
    gaps = lows[1:] > highs[:-1]
    if not gaps.any():
        return slice(int(lows[0]), int(highs[-1]), 1)
    starts = lows[np.append(True, gaps)]
    lengths = highs[np.append(gaps, True)] - starts
    return np.asarray(starts.repeat(lengths) + counting(lengths))


def _moved(axis: AxisSelection, wanted: Wanted, extent: int) -> AxisSelection:
    """The same elements in a block of the wanted positions. Any outside the array stay outside."""
    if isinstance(wanted, slice):
        start = (axis.start - wanted.start) // wanted.step
        return axis._replace(start=start, step=axis.step // wanted.step)

    def move(positions: Any) -> Any:
        inside = np.clip(positions, 0, extent - 1)
        moved = wanted.searchsorted(inside) + positions - inside
        return np.ascontiguousarray(moved) if np.ndim(moved) else int(moved)

    if _is_span(axis):
        return axis._replace(start=move(axis.start))
    points = move(axis.positions())[..., None]
    return axis._replace(start=0, step=1, points=points if axis.varies else points[0])


def _is_wasteful(reads: list[Read], array: int, wanted: list[Wanted]) -> bool:
    """Whether one block takes much more to fetch than each sample's own would, as for crops."""
    encoding, shape = reads[0].table.encoding(array), reads[0].table.shape(array)
    chunks = encoding.chunks if encoding.filters and encoding.chunks else (1,) * len(shape)
    needed, covered = 0.0, list(map(chunks_in, wanted, chunks))
    for read in reads:
        counts: list[float] = list(covered)
        for axis in (axis for axis in read.selection if len(axis.axes) == 1):
            number, length = axis.axes[0], axis.length
            length = length if isinstance(length, int) else float(length.mean())
            spanned = 1 + (length - 1) / chunks[number] if _is_span(axis) else length
            counts[number] = min(counts[number], spanned)
        needed += read.size * math.prod(counts)
    spare = (
        sum(read.size for read in reads)
        * _SPARE_BYTES
        / max(math.prod(chunks) * encoding.itemsize, 1)
    )
    return math.prod(covered) > _MOST_WASTE * needed + spare


def _points_of(read: Read) -> AxisSelection | None:
    """A selection has at most one axis whose points lie on several axes of the array."""
    return next((axis for axis in read.selection if len(axis.axes) > 1), None)


def _run_together(reads: list[Read], array: int) -> Iterator[_Outcome]:
    table = reads[0].table
    shape = table.shape(array)
    if not all(shape):  # there is nothing to fetch, but there may be padding
        yield from (
            (deliver(np.empty(shape, each.dtype), each, each.selection), 0) for each in reads
        )
        return
    wanted: list[Wanted] = [slice(0, extent, 1) for extent in shape]
    for number in range(leading_axes(table, array)):
        axes = [axis for read in reads for axis in read.selection if axis.axes == (number,)]
        if len(axes) == len(reads):
            wanted[number] = _cover(axes, shape[number])
    listed, points = _points_of(reads[0]), None
    wasteful = (len(reads) > 1 or reads[0].size > 1) and _is_wasteful(reads, array, wanted)
    if len(reads) > 1 and (wasteful or any(map(_points_of, reads))):
        for read in reads:
            yield from _run_together([read], array)
        return
    if wasteful:
        for sample in range(reads[0].size):
            yield from _run_together([_tidied(reads[0].take(np.array([sample])))], array)
        return
    if listed is not None and listed.points is not None:
        coordinates = listed.points.reshape(-1, len(listed.axes))
        unique, inverse = np.unique(coordinates, axis=0, return_inverse=True)
        points, places = Points(listed.axes, unique), np.zeros_like(coordinates)
        places[:, 0] = inverse.ravel()
        listed = listed._replace(points=places.reshape(listed.points.shape))

    def moved(axis: AxisSelection) -> Any:
        if len(axis.axes) != 1:
            return listed if axis.axes else axis
        return _moved(axis, wanted[axis.axes[0]], shape[axis.axes[0]])

    block = np.asarray(fetch(table, array, wanted, points), reads[0].dtype, "C")
    invalid = [deliver(block, read, tuple(map(moved, read.selection))) for read in reads]
    if block.dtype.kind == "O":
        yield any(invalid), sum(getattr(x, "nbytes", operator.length_hint(x)) for x in block.flat)
    else:
        yield any(invalid), block.nbytes


def _tidied(read: Read) -> Read:
    """Numbers that all the samples of one array share become ints, which are much quicker."""

    def shared(numbers: int | Integers) -> Any:
        return numbers if isinstance(numbers, int) or np.ptp(numbers) else int(numbers[0])

    selection = (
        axis._replace(length=shared(axis.length), start=shared(axis.start), step=shared(axis.step))
        for axis in read.selection
    )
    return read._replace(selection=tuple(selection))


def run(reads: list[Read]) -> Iterator[_Outcome]:
    """Does reads of one table."""
    by_array: dict[int, list[Read]] = {}
    for read in reads:
        parts = (
            [(read.arrays, read)]
            if isinstance(read.arrays, int)
            else [(array, read.take(samples)) for array, samples in groups(read.arrays)]
        )
        for array, part in parts:
            part = _tidied(part)
            if all(np.any(axis.length) for axis in part.selection):
                by_array.setdefault(array, []).append(part)
    for array, each in by_array.items():
        yield from _run_together(each, array)
