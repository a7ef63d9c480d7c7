"""Reads any positions of an array through h5py, which takes only rising slices and one list."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..layout.layout import Encoding
from . import buffers

# What one axis is read with: a rising slice, or sorted positions without repeats.
Wanted = slice | NDArray[np.int64]

_MOST_LISTED = 1024  # HDF5 takes quadratic time to build a longer list
_MOST_SPANNED_CHUNKS = 64  # HDF5 visits every chunk between a list's ends, wanted or not
_MOST_LISTED_ELEMENTS = 256  # for each listed position, as HDF5 copies them one by one
_MOST_SLICE_BYTES = 64 << 20
_HDF5_CACHE_BYTES = h5py.h5p.create(h5py.h5p.FILE_ACCESS).get_cache()[2]
_SMALL_BYTES = 1 << 20
_TINY_BYTES = 32 << 10
_LONG_RUN = 8  # runs of this many positions are quicker to read as slices than in a list


class Points(NamedTuple):
    """Distinct points on several axes, sorted. In a block they lie along the first of those axes,
    and the others have length 1."""

    axes: tuple[int, ...]
    coordinates: NDArray[np.int64]


class Source(NamedTuple):
    """An open array, with what is known about the cheapest way to index it."""

    read: Callable[[tuple[Any, ...]], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rank: int  # the leading axes that `read` takes an index for; the rest come whole
    spans: tuple[int, ...]  # for each such axis, how far one list may reach; 0 allows only slices
    chunks: tuple[int, ...] = ()  # the shape of a chunk, if chunks have to be decoded


def count_of(wanted: Wanted) -> int:
    if isinstance(wanted, slice):
        return len(range(wanted.start, wanted.stop, wanted.step))
    return len(wanted)


def chunks_in(wanted: Wanted, chunk: int) -> int:
    if isinstance(wanted, slice):
        return min(count_of(wanted), int((wanted.stop - 1) // chunk - wanted.start // chunk + 1))
    return 1 + int(np.count_nonzero(np.diff(wanted // chunk)))


def _slice_length(source: Source, index: list[Wanted], axis: int, elements: int) -> int:
    """How many neighbouring positions to read as one slice, even if only some are wanted."""
    if not source.chunks:
        return 1
    # The chunks that hold one position. If they are of middling size they stay in HDF5's cache, so
    # each position can be read on its own.
    counts = [
        1 if i == axis else chunks_in(*each)
        for i, each in enumerate(zip(index, source.chunks, strict=False))
    ]
    decoded = math.prod(counts) * math.prod(source.chunks) * source.dtype.itemsize
    if _TINY_BYTES < decoded <= _HDF5_CACHE_BYTES and math.prod(counts) <= _MOST_SPANNED_CHUNKS:
        return 1
    return max(
        min(source.chunks[axis], _MOST_SLICE_BYTES // max(elements * source.dtype.itemsize, 1)), 1
    )


def _read_outer(source: Source, index: list[Wanted]) -> NDArray[Any]:
    """The outer product of what each axis wants."""
    lists = [axis for axis in range(source.rank) if not isinstance(index[axis], slice)]
    if not lists:
        return source.read(tuple(index))
    axis = lists[0]
    positions = np.asarray(index[axis])
    elements = math.prod([*map(count_of, index), *source.shape[source.rank :]]) // len(positions)
    reach, breaks = _slice_length(source, index, axis, elements), np.diff(positions) != 1
    scattered = _LONG_RUN * np.count_nonzero(breaks) > len(positions)
    listing = (
        len(lists) == 1 and scattered and source.spans[axis] and elements <= _MOST_LISTED_ELEMENTS
    )
    if listing:
        breaks = np.diff(positions // source.spans[axis]) != 0
        breaks[_MOST_LISTED - 1 :: _MOST_LISTED] = True
    elif reach > 1:
        breaks = np.diff(positions // reach) != 0
    stops = [*(np.flatnonzero(breaks) + 1).tolist(), len(positions)]
    out = buffers.empty((*map(count_of, index), *source.shape[source.rank :]), source.dtype)
    index, values, start = list(index), positions.tolist(), 0
    for stop in stops:
        first, last = values[start], values[stop - 1]
        gaps = last - first >= stop - start
        index[axis] = positions[start:stop] if gaps and listing else slice(first, last + 1, 1)
        part = _read_outer(source, index) if len(lists) > 1 else source.read(tuple(index))
        if gaps and not listing:
            part = part.take(positions[start:stop] - first, axis)
        if len(stops) == 1:
            return part
        out[(slice(None),) * axis + (slice(start, stop),)] = part
        start = stop
    return out


def _read_points(source: Source, wanted: list[Wanted], points: Points) -> NDArray[Any]:
    index, picks = list(wanted), list(points.coordinates.T)
    for i, axis in enumerate(points.axes):
        if axis < source.rank:
            index[axis], picks[i] = np.unique(picks[i], return_inverse=True)
    # h5py reads every combination of the points' coordinates. While that is far more than the
    # points themselves, they are split into halves.
    count = len(points.coordinates)
    loose = count > 1 and math.prod(count_of(index[axis]) for axis in points.axes) > 8 * count
    if (
        loose
        and source.rank
        and math.prod(map(count_of, index)) * source.dtype.itemsize > _SMALL_BYTES
    ):
        halves = [Points(points.axes, half) for half in np.array_split(points.coordinates, 2)]
        return np.concatenate(
            [_read_points(source, wanted, each) for each in halves], points.axes[0]
        )
    front = range(len(points.axes))
    block = np.moveaxis(_read_outer(source, index[: source.rank]), points.axes, front)[tuple(picks)]
    return np.moveaxis(np.expand_dims(block, tuple(front[1:])), front, points.axes)


def read_block(source: Source, wanted: list[Wanted], points: Points | None) -> NDArray[Any]:
    return (
        _read_points(source, wanted, points)
        if points
        else _read_outer(source, wanted[: source.rank])
    )


def spans_of(encoding: Encoding, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not encoding.chunks or not all(shape):
        return shape
    if len(shape) > 1 and encoding.dtype.kind in "iuf":  # h5py has a quick way to slice these
        return (0,) * len(shape)
    grid = [-(-extent // chunk) for extent, chunk in zip(shape, encoding.chunks, strict=True)]
    return tuple(
        chunk * max(_MOST_SPANNED_CHUNKS * count // math.prod(grid), 1)
        for chunk, count in zip(encoding.chunks, grid, strict=True)
    )


def halves_of(wanted: Wanted) -> list[Wanted]:
    if not isinstance(wanted, slice):
        return list(np.array_split(wanted, 2))
    middle = wanted.start + count_of(wanted) // 2 * wanted.step
    return [slice(wanted.start, middle, wanted.step), slice(middle, wanted.stop, wanted.step)]
