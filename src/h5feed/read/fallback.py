"""Does reads through h5py or NumPy.

They only fetch stored elements: one block for each array, which covers what every field and sample
wants of it. The selections are then moved onto that block, and the core copies from it. So casts,
scales and padding work exactly as they do on the native path.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..errors import H5FeedError, unreadable
from ..layout import dtypes
from ..layout.layout import Encoding, Storage
from ..layout.selection import AxisSelection, Integers, counting, groups
from ..storage import handles
from ..storage.bit_fields import readable
from . import buffers
from .blocks import deliver
from .member import Member
from .read import Read
from .table import Table

# Indexing h5py, which takes only rising slices and one list

# What one axis is read with: a rising slice, or sorted positions without repeats.
_Wanted = slice | NDArray[np.int64]

_MOST_LISTED = 1024  # HDF5 takes quadratic time to build a longer list
_MOST_SPANNED_CHUNKS = 64  # HDF5 visits every chunk between a list's ends, wanted or not
_MOST_LISTED_ELEMENTS = 256  # for each listed position, as HDF5 copies them one by one
_MOST_SLICE_BYTES = 64 << 20
_HDF5_CACHE_BYTES = h5py.h5p.create(h5py.h5p.FILE_ACCESS).get_cache()[2]
_SMALL_BYTES = 1 << 20
_TINY_BYTES = 32 << 10
_LONG_RUN = 8  # runs of this many positions are quicker to read as slices than in a list


class _Points(NamedTuple):
    """Distinct points on several axes, sorted. In a block they lie along the first of those axes,
    and the others have length 1."""

    axes: tuple[int, ...]
    coordinates: NDArray[np.int64]


class _Indexer(NamedTuple):
    """An open array, with what is known about the cheapest way to index it."""

    read: Callable[[tuple[Any, ...]], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rank: int  # the leading axes that `read` takes an index for; the rest come whole
    spans: tuple[int, ...]  # for each such axis, how far one list may reach; 0 allows only slices
    chunks: tuple[int, ...] = ()  # the shape of a chunk, if chunks have to be decoded


def _count_of(wanted: _Wanted) -> int:
    if isinstance(wanted, slice):
        return len(range(wanted.start, wanted.stop, wanted.step))
    return len(wanted)


def _chunks_in(wanted: _Wanted, chunk: int) -> int:
    if isinstance(wanted, slice):
        return min(_count_of(wanted), int((wanted.stop - 1) // chunk - wanted.start // chunk + 1))
    return 1 + int(np.count_nonzero(np.diff(wanted // chunk)))


def _slice_length(source: _Indexer, index: list[_Wanted], axis: int, elements: int) -> int:
    """How many neighbouring positions to read as one slice, even if only some are wanted."""
    if not source.chunks:
        return 1
    # The chunks that hold one position. If they are of middling size they stay in HDF5's cache, so
    # each position can be read on its own.
    counts = [
        1 if i == axis else _chunks_in(*each)
        for i, each in enumerate(zip(index, source.chunks, strict=False))
    ]
    decoded = math.prod(counts) * math.prod(source.chunks) * source.dtype.itemsize
    if _TINY_BYTES < decoded <= _HDF5_CACHE_BYTES and math.prod(counts) <= _MOST_SPANNED_CHUNKS:
        return 1
    return max(
        min(source.chunks[axis], _MOST_SLICE_BYTES // max(elements * source.dtype.itemsize, 1)), 1
    )


def _read_outer(source: _Indexer, index: list[_Wanted]) -> NDArray[Any]:
    """The outer product of what each axis wants."""
    lists = [axis for axis in range(source.rank) if not isinstance(index[axis], slice)]
    if not lists:
        return source.read(tuple(index))
    axis = lists[0]
    positions = np.asarray(index[axis])
    elements = math.prod([*map(_count_of, index), *source.shape[source.rank :]]) // len(positions)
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
    out = buffers.empty((*map(_count_of, index), *source.shape[source.rank :]), source.dtype)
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


def _read_points(source: _Indexer, wanted: list[_Wanted], points: _Points) -> NDArray[Any]:
    index, picks = list(wanted), list(points.coordinates.T)
    for i, axis in enumerate(points.axes):
        if axis < source.rank:
            index[axis], picks[i] = np.unique(picks[i], return_inverse=True)
    # h5py reads every combination of the points' coordinates. While that is far more than the
    # points themselves, they are split into halves.
    count = len(points.coordinates)
    loose = count > 1 and math.prod(_count_of(index[axis]) for axis in points.axes) > 8 * count
    if (
        loose
        and source.rank
        and math.prod(map(_count_of, index)) * source.dtype.itemsize > _SMALL_BYTES
    ):
        halves = [_Points(points.axes, half) for half in np.array_split(points.coordinates, 2)]
        return np.concatenate(
            [_read_points(source, wanted, each) for each in halves], points.axes[0]
        )
    front = range(len(points.axes))
    block = np.moveaxis(_read_outer(source, index[: source.rank]), points.axes, front)[tuple(picks)]
    return np.moveaxis(np.expand_dims(block, tuple(front[1:])), front, points.axes)


def _read_block(source: _Indexer, wanted: list[_Wanted], points: _Points | None) -> NDArray[Any]:
    return (
        _read_points(source, wanted, points)
        if points
        else _read_outer(source, wanted[: source.rank])
    )


def _spans_of(encoding: Encoding, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not encoding.chunks or not all(shape):
        return shape
    if len(shape) > 1 and encoding.dtype.kind in "iuf":  # h5py has a quick way to slice these
        return (0,) * len(shape)
    grid = [-(-extent // chunk) for extent, chunk in zip(shape, encoding.chunks, strict=True)]
    return tuple(
        chunk * max(_MOST_SPANNED_CHUNKS * count // math.prod(grid), 1)
        for chunk, count in zip(encoding.chunks, grid, strict=True)
    )


def _halves_of(wanted: _Wanted) -> list[_Wanted]:
    if not isinstance(wanted, slice):
        return list(np.array_split(wanted, 2))
    middle = wanted.start + _count_of(wanted) // 2 * wanted.step
    return [slice(wanted.start, middle, wanted.step), slice(middle, wanted.stop, wanted.step)]


# Fetching, with a check that no file was missing or changed

_MOST_ATTEMPTS = 16  # each of which frees half of the descriptors


def _other_files(table: Table, number: int, wanted: list[_Wanted]) -> NDArray[np.int64]:
    """The rows of the table that describe the further files which these positions may need."""
    others = table.chunk_rows(number)
    if not len(others) or not wanted:
        return others
    rows, starts, stops = wanted[0], others[:, 1], others[:, 2]
    if isinstance(rows, slice):
        needed = (starts < rows.stop) & (stops > rows.start)
    else:
        needed = rows.searchsorted(starts) < rows.searchsorted(stops)
    return others.compress(needed, axis=0)


def _open(table: Table, number: int, handle: handles.Handle) -> _Indexer:
    encoding, shape = table.encoding(number), table.shape(number)
    # A chunk of several rows is needed again, and `BlockShuffleSampler` counts on half the budget.
    reused = encoding.filters and encoding.chunks and encoding.chunks[0] > 1
    cache_bytes = buffers.cache_budget() // 2 // len(table) if reused else 0
    dataset = handle.dataset(encoding.path or table.keys[number], encoding.folder, cache_bytes)
    rank = encoding.ndim - encoding.added_axes
    # Reading can sort the members of an open dataset's type, and so change its dtype.
    stored = np.dtype((encoding.dtype, shape[rank:])) if shape[rank:] else encoding.dtype
    spans, members = _spans_of(encoding, shape), encoding.dtype.kind in "Vc"
    if encoding.dtype.char in "BOV" and (own := readable(dataset)) is not dataset:
        dataset, spans = own, (0,) * rank
    elif members and not dataset.dtype.base.subdtype and dataset.dtype != stored:
        dataset = dataset.astype(stored)
    read = dataset.__getitem__ if rank else lambda _: dataset[...]
    chunks = encoding.chunks if encoding.filters and not encoding.dtype.hasobject else ()
    return _Indexer(read, shape, encoding.dtype, rank, spans, chunks)


def _once(
    table: Table,
    number: int,
    wanted: list[_Wanted],
    points: _Points | None,
    others: NDArray[np.int64],
) -> NDArray[Any]:
    encoding, key = table.encoding(number), table.keys[number]
    written = encoding.reason == handles.OPEN_FOR_WRITING
    file_number = int(table.file_numbers[number])
    # HDF5 would look for any other files beside the copy.
    copy = None if len(table.chunk_rows(number)) else table.files.copies.get(file_number)
    copy = None if copy is None or copy.difference() else copy
    handle = handles.handle_for(table.files, file_number, key, written, copy)
    files = {table.files[file]: is_source for file, _, _, is_source in others.tolist()}
    try:
        handle.lock(key)
        if sources := [file for file, is_source in files.items() if is_source]:
            handle.open_sources(sources, key)
        block = _read_block(_open(table, number, handle), wanted, points)
        if sources:
            handles.require_spare_descriptor()
        return dtypes.mend_sequences(block, encoding.dtype)
    finally:
        # h5py gives zeros for a truncated file, and fill values for a source that has gone.
        handle.check(key)
        for file in files:
            file.check(key=key)


def _through_h5py(
    table: Table, number: int, wanted: list[_Wanted], points: _Points | None
) -> NDArray[Any]:
    rows: list[_Wanted] = wanted[:1]
    if points and 0 in points.axes:
        rows = [np.unique(points.coordinates[:, points.axes.index(0)])]
    others = _other_files(table, number, rows)
    if len(others) and others[:, 0].min() < 0:
        raise unreadable(table.place(number), table.encoding(number).caveat)
    if len(others) > handles.most_sources() and rows and _count_of(rows[0]) > 1:
        # HDF5 cannot keep so many sources open, so they are read in parts, if those need fewer.
        parts: list[tuple[list[_Wanted], _Points | None]]
        if points and 0 in points.axes:
            axis = points.axes[0]
            parts = [
                (wanted, _Points(points.axes, half))
                for half in np.array_split(points.coordinates, 2)
            ]
        else:
            axis, parts = 0, [([half, *wanted[1:]], points) for half in _halves_of(rows[0])]
        if any(
            len(_other_files(table, number, [half])) < len(others) for half in _halves_of(rows[0])
        ):
            return np.concatenate([_through_h5py(table, number, *part) for part in parts], axis)
    attempts = iter(range(_MOST_ATTEMPTS, -1, -1))
    while True:
        try:
            return _once(table, number, wanted, points, others)
        except handles.H5PY_ERRORS as error:
            if isinstance(error, H5FeedError):
                raise
            if not (next(attempts) and handles.make_room(error)):
                if isinstance(error, OSError) and error.__cause__:  # it is explained already
                    raise
                raise handles.explain_failure(error, table.place(number)) from error


def _through_numpy(
    table: Table, number: int, wanted: list[_Wanted], points: _Points | None
) -> NDArray[Any]:
    encoding, shape = table.encoding(number), table.shape(number)
    member = Member(table, number)

    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        if not index:
            return member.whole()
        start, stop, step = index[0].indices(shape[0])
        if step == 1:
            return member.rows(start, stop)
        return np.concatenate([member.rows(row, row + 1) for row in range(start, stop, step)])

    return _read_block(
        _Indexer(read, shape, encoding.dtype, _leading_axes(table, number), (0,)),
        wanted,
        points,
    )


def _leading_axes(table: Table, number: int) -> int:
    """How many axes of an array can be fetched in part. The others are fetched whole."""
    encoding = table.encoding(number)
    if encoding.storage == Storage.H5PY:
        return encoding.ndim - encoding.added_axes
    return min(encoding.ndim, 1)


def _fetch(
    table: Table, number: int, wanted: list[_Wanted], points: _Points | None
) -> NDArray[Any]:
    """The outer product of what each axis wants. It then checks that the files are unchanged."""
    encoding = table.encoding(number)
    if encoding.problem:
        raise unreadable(table.place(number), encoding.problem)
    through = _through_h5py if encoding.storage == Storage.H5PY else _through_numpy
    return through(table, number, wanted, points)


# Covering a batch's selections

# One block may hold this many times what is wanted, and this many more bytes for each sample.
_MOST_WASTE, _SPARE_BYTES = 2, 32 << 10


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


def _cover(axes: list[AxisSelection], extent: int) -> _Wanted:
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


def _moved(axis: AxisSelection, wanted: _Wanted, extent: int) -> AxisSelection:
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


def _is_wasteful(reads: list[Read], array: int, wanted: list[_Wanted]) -> bool:
    """Whether one block takes much more to fetch than each sample's own would, as for crops."""
    encoding, shape = reads[0].table.encoding(array), reads[0].table.shape(array)
    chunks = encoding.chunks if encoding.filters and encoding.chunks else (1,) * len(shape)
    needed, covered = 0.0, list(map(_chunks_in, wanted, chunks))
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


def _run_together(reads: list[Read], array: int) -> int:
    table = reads[0].table
    shape = table.shape(array)
    if not all(shape):  # there is nothing to fetch, but there may be padding
        for read in reads:
            deliver(np.empty(shape, read.dtype), read, read.selection)
        return 0
    wanted: list[_Wanted] = [slice(0, extent, 1) for extent in shape]
    for number in range(_leading_axes(table, array)):
        axes = [axis for read in reads for axis in read.selection if axis.axes == (number,)]
        if len(axes) == len(reads):
            wanted[number] = _cover(axes, shape[number])
    listed, points = _points_of(reads[0]), None
    wasteful = (len(reads) > 1 or reads[0].size > 1) and _is_wasteful(reads, array, wanted)
    if len(reads) > 1 and (wasteful or any(map(_points_of, reads))):
        return sum(_run_together([read], array) for read in reads)
    if wasteful:
        singles = (_tidied(reads[0].take(np.array([n]))) for n in range(reads[0].size))
        return sum(_run_together([each], array) for each in singles)
    if listed is not None and listed.points is not None:
        coordinates = listed.points.reshape(-1, len(listed.axes))
        unique, inverse = np.unique(coordinates, axis=0, return_inverse=True)
        points, places = _Points(listed.axes, unique), np.zeros_like(coordinates)
        places[:, 0] = inverse.ravel()
        listed = listed._replace(points=places.reshape(listed.points.shape))

    def moved(axis: AxisSelection) -> Any:
        if len(axis.axes) != 1:
            return listed if axis.axes else axis
        return _moved(axis, wanted[axis.axes[0]], shape[axis.axes[0]])

    block = np.asarray(_fetch(table, array, wanted, points), reads[0].dtype, "C")
    for read in reads:
        deliver(block, read, tuple(map(moved, read.selection)))
    if block.dtype.kind == "O":
        return sum(getattr(x, "nbytes", operator.length_hint(x)) for x in block.flat)
    return block.nbytes


def _tidied(read: Read) -> Read:
    """Numbers that all the samples of one array share become ints, which are much quicker."""

    def shared(numbers: int | Integers) -> Any:
        return numbers if isinstance(numbers, int) or np.ptp(numbers) else int(numbers[0])

    selection = (
        axis._replace(length=shared(axis.length), start=shared(axis.start), step=shared(axis.step))
        for axis in read.selection
    )
    return read._replace(selection=tuple(selection))


def run(reads: list[Read]) -> int:
    """Does reads of one table, and returns the bytes that were fetched."""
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
    return sum(_run_together(each, array) for array, each in by_array.items())
