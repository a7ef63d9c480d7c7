"""Fetches elements through h5py or NumPy. h5py takes only rising slices and one sorted list."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..errors import H5FeedError, unreadable
from ..files import handles
from ..layout import dtypes
from ..layout.layout import Encoding, Storage
from . import buffers
from .member import Member
from .table import FILE, LayoutTable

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
_MOST_ATTEMPTS = 16  # each of which frees half of the descriptors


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


def _extent(wanted: Wanted) -> int:
    if isinstance(wanted, slice):
        return len(range(wanted.start, wanted.stop, wanted.step))
    return len(wanted)


def chunks_in(wanted: Wanted, chunk: int) -> int:
    if isinstance(wanted, slice):
        return min(_extent(wanted), int((wanted.stop - 1) // chunk - wanted.start // chunk + 1))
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
    elements = math.prod([*map(_extent, index), *source.shape[source.rank :]]) // len(positions)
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
    out = buffers.empty((*map(_extent, index), *source.shape[source.rank :]), source.dtype)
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
    loose = count > 1 and math.prod(_extent(index[axis]) for axis in points.axes) > 8 * count
    if (
        loose
        and source.rank
        and math.prod(map(_extent, index)) * source.dtype.itemsize > _SMALL_BYTES
    ):
        halves = [Points(points.axes, half) for half in np.array_split(points.coordinates, 2)]
        return np.concatenate(
            [_read_points(source, wanted, each) for each in halves], points.axes[0]
        )
    front = range(len(points.axes))
    block = np.moveaxis(_read_outer(source, index[: source.rank]), points.axes, front)[tuple(picks)]
    return np.moveaxis(np.expand_dims(block, tuple(front[1:])), front, points.axes)


def _read(source: Source, wanted: list[Wanted], points: Points | None) -> NDArray[Any]:
    return (
        _read_points(source, wanted, points)
        if points
        else _read_outer(source, wanted[: source.rank])
    )


def _spans(encoding: Encoding, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not encoding.chunks or not all(shape):
        return shape
    if len(shape) > 1 and encoding.dtype.kind in "iuf":  # h5py has a quick way to slice these
        return (0,) * len(shape)
    grid = [-(-extent // chunk) for extent, chunk in zip(shape, encoding.chunks, strict=True)]
    return tuple(
        chunk * max(_MOST_SPANNED_CHUNKS * count // math.prod(grid), 1)
        for chunk, count in zip(encoding.chunks, grid, strict=True)
    )


def _other_files(table: LayoutTable, number: int, wanted: list[Wanted]) -> NDArray[np.int64]:
    """The rows of the table that describe the further files which these positions may need."""
    others = table.chunk_rows(number)
    if not len(others) or not wanted:
        return others
    rows, starts, stops = wanted[0], others[:, 1], others[:, 2]
    if isinstance(rows, slice):
        return others[(starts < rows.stop) & (stops > rows.start)]
    return others[rows.searchsorted(starts) < rows.searchsorted(stops)]  # type: ignore[no-any-return]


def _open(table: LayoutTable, number: int, handle: handles.Handle) -> Source:
    encoding, shape = table.encoding(number), table.shape(number)
    dataset = handle.dataset(table.keys[number], encoding.folder)
    rank = encoding.ndim - encoding.added_axes
    # Reading can sort the members of an open dataset's type, and so change its dtype.
    stored = np.dtype((encoding.dtype, shape[rank:])) if shape[rank:] else encoding.dtype
    if encoding.dtype.kind in "Vc" and not dataset.dtype.base.subdtype and dataset.dtype != stored:
        dataset = dataset.astype(stored)
    read = dataset.__getitem__ if rank else lambda _: dataset[...]
    chunks = encoding.chunks if encoding.filters and not encoding.dtype.hasobject else ()
    return Source(read, shape, encoding.dtype, rank, _spans(encoding, shape), chunks)


def _once(
    table: LayoutTable,
    number: int,
    wanted: list[Wanted],
    points: Points | None,
    others: NDArray[np.int64],
) -> NDArray[Any]:
    encoding, key = table.encoding(number), table.keys[number]
    written = encoding.reason == handles.OPEN_FOR_WRITING
    handle = handles.handle_for(table.files, int(table.arrays[number, FILE]), key, written)
    files = {table.files[file]: is_source for file, _, _, is_source in others.tolist()}
    try:
        handle.check(key)
        if sources := [file for file, is_source in files.items() if is_source]:
            handle.open_sources(sources, key)
        block = _read(_open(table, number, handle), wanted, points)
        if sources:
            handles.require_spare_descriptor()
        return dtypes.mend_sequences(block, encoding.dtype)
    finally:
        # h5py gives zeros for a truncated file, and fill values for a source that has gone.
        handle.check(key)
        for file in files:
            file.check(key=key)


def _through_h5py(
    table: LayoutTable, number: int, wanted: list[Wanted], points: Points | None
) -> NDArray[Any]:
    rows: list[Wanted] = wanted[:1]
    if points and 0 in points.axes:
        rows = [np.unique(points.coordinates[:, points.axes.index(0)])]
    others = _other_files(table, number, rows)
    if len(others) and others[:, 0].min() < 0:
        raise unreadable(table.place(number), table.encoding(number).caveat)
    if len(others) > handles.most_sources() and rows and _extent(rows[0]) > 1:
        # HDF5 cannot keep so many sources open, so they are read in parts, if those need fewer.
        if points and 0 in points.axes:
            axis = points.axes[0]
            parts = [
                (wanted, Points(points.axes, half))
                for half in np.array_split(points.coordinates, 2)
            ]
        else:
            axis, parts = 0, [([half, *wanted[1:]], points) for half in _halves(rows[0])]
        if any(len(_other_files(table, number, [half])) < len(others) for half in _halves(rows[0])):
            return np.concatenate([_through_h5py(table, number, *part) for part in parts], axis)
    attempts = iter(range(_MOST_ATTEMPTS, -1, -1))
    while True:
        try:
            return _once(table, number, wanted, points, others)
        except handles.H5PY_ERRORS as error:
            if isinstance(error, H5FeedError):
                raise
            if not (next(attempts) and handles.make_room(error)):
                explained = isinstance(error, OSError) and error.__cause__ is not None
                raise error if explained else handles.explain_failure(error, table.place(number))


def _halves(wanted: Wanted) -> list[Wanted]:
    if not isinstance(wanted, slice):
        return list(np.array_split(wanted, 2))
    middle = wanted.start + _extent(wanted) // 2 * wanted.step
    return [slice(wanted.start, middle, wanted.step), slice(middle, wanted.stop, wanted.step)]


def _through_numpy(
    table: LayoutTable, number: int, wanted: list[Wanted], points: Points | None
) -> NDArray[Any]:
    encoding, shape = table.encoding(number), table.shape(number)
    with table.files.descriptor(int(table.arrays[number, FILE]), table.keys[number]) as descriptor:
        member = Member(table, number, descriptor)

        def read(index: tuple[slice, ...]) -> NDArray[Any]:
            if not index:
                return member.whole()
            start, stop, step = index[0].indices(shape[0])
            if step == 1:
                return member.rows(start, stop)
            return np.concatenate([member.rows(row, row + 1) for row in range(start, stop, step)])

        return _read(
            Source(read, shape, encoding.dtype, leading_axes(table, number), (0,)), wanted, points
        )


def leading_axes(table: LayoutTable, number: int) -> int:
    """How many axes of an array can be fetched in part. The others are fetched whole."""
    encoding = table.encoding(number)
    if encoding.storage == Storage.H5PY:
        return encoding.ndim - encoding.added_axes
    return min(encoding.ndim, 1)


def fetch(
    table: LayoutTable, number: int, wanted: list[Wanted], points: Points | None
) -> NDArray[Any]:
    """The outer product of what each axis wants. It then checks that the files are unchanged."""
    encoding = table.encoding(number)
    if encoding.problem:
        raise unreadable(table.place(number), encoding.problem)
    through = _through_h5py if encoding.storage == Storage.H5PY else _through_numpy
    return through(table, number, wanted, points)
