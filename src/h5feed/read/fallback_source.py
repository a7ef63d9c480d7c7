"""Fetches elements through h5py or NumPy. h5py takes only rising slices and one sorted list."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import h5py
import numpy as np
from numpy.typing import NDArray

from ..errors import unreadable
from ..files import handles
from ..layout.layout import Encoding, Storage
from ..layout.selection import AxisSelection
from .member import Member
from .table import FILE, LayoutTable

T = TypeVar("T")
# What one axis is read with: a rising slice, or sorted positions without repeats.
_Wanted = slice | NDArray[np.int64]

_MOST_LISTED = 1024  # HDF5 takes quadratic time to build a longer list
_MOST_SPANNED_CHUNKS = 64  # HDF5 visits every chunk between a list's ends, wanted or not
_MOST_LISTED_ELEMENTS = 256  # for each listed position, as HDF5 copies them one by one
_MOST_SLICE_BYTES = 64 << 20
_HDF5_CACHE_BYTES = h5py.h5p.create(h5py.h5p.FILE_ACCESS).get_cache()[2]
_SMALL_BYTES = 1 << 20
_TINY_BYTES = 32 << 10


class Source(NamedTuple):
    """An open array, with what is known about the cheapest way to index it."""

    read: Callable[[tuple[Any, ...]], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rank: int  # the leading axes that `read` takes an index for; the rest come whole
    spans: tuple[int, ...]  # for each such axis, how far one list may reach; 0 allows only slices
    chunks: tuple[int, ...] = ()  # the shape of a chunk, if chunks have to be decoded


def _extent(wanted: _Wanted) -> int:
    if isinstance(wanted, slice):
        return len(range(wanted.start, wanted.stop, wanted.step))
    return len(wanted)


def _lists_well(source: Source, axis: int, elements: int) -> bool:
    return bool(source.spans[axis]) and elements <= _MOST_LISTED_ELEMENTS


def _slice_length(source: Source, axis: int, elements: int) -> int:
    """How many neighbouring positions to read as one slice, even if only some are wanted."""
    size, stretch = max(elements * source.dtype.itemsize, 1), source.chunks[axis : axis + 1]
    # A chunk of middling size stays in HDF5's cache, so each position can be read on its own.
    if not stretch or _TINY_BYTES < stretch[0] * size <= _HDF5_CACHE_BYTES:
        return 1
    return max(min(stretch[0], _MOST_SLICE_BYTES // size), 1)


def _read_outer(source: Source, index: list[_Wanted]) -> NDArray[Any]:
    """The outer product of what each axis wants."""
    lists = [axis for axis in range(source.rank) if not isinstance(index[axis], slice)]
    if not lists:
        return source.read(tuple(index))
    axis = lists[0]
    positions = np.asarray(index[axis])
    elements = math.prod(map(_extent, index)) // len(positions)
    reach = _slice_length(source, axis, elements)
    listing = len(lists) == 1 and _lists_well(source, axis, elements)
    if listing:
        breaks = np.diff(positions // source.spans[axis]) != 0
        breaks[_MOST_LISTED - 1 :: _MOST_LISTED] = True
    elif reach > 1:
        breaks = np.diff(positions // reach) != 0
    else:
        breaks = np.diff(positions) != 1
    stops = [*(np.flatnonzero(breaks) + 1).tolist(), len(positions)]
    out = np.empty((*map(_extent, index), *source.shape[source.rank :]), source.dtype)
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


def gather(source: Source, selection: list[AxisSelection]) -> NDArray[Any]:
    """One sample. Its selection covers every axis of the source, and stays inside it."""
    selection = [axis for axis in selection if axis.axes]
    index: list[_Wanted] = [slice(0, extent, 1) for extent in source.shape]
    picks: list[Any] = []  # for each axis, its index into what is read
    for axes, length, start, step, points, *_ in selection:
        if points is None and axes[0] >= source.rank:
            picks.append((start + step * np.arange(length),))
        elif points is None:
            last = start + (length - 1) * step
            index[axes[0]] = slice(min(start, last), max(start, last) + 1, abs(step))
            picks.append((slice(None, None, 1 if step > 0 else -1),))
        else:
            columns = list(points.T)
            for i, axis in enumerate(axes):
                if axis < source.rank:
                    index[axis], columns[i] = np.unique(columns[i], return_inverse=True)
            picks.append(tuple(columns))

    for i, each in enumerate(selection):
        # h5py reads every combination of the points' coordinates. While that is far more than the
        # points themselves, they are split into halves.
        loose = math.prod(_extent(index[axis]) for axis in each.axes) > 8 * each.length
        if loose and each.points is not None and each.length > 1 and len(each.axes) > 1:
            if math.prod(map(_extent, index)) * source.dtype.itemsize <= _SMALL_BYTES:
                break
            order = np.lexsort(each.points.T[::-1])
            halves = [
                each._replace(length=len(half), points=each.points[half])
                for half in np.array_split(order, 2)
            ]
            parts = [gather(source, [*selection[:i], half, *selection[i + 1 :]]) for half in halves]
            return np.concatenate(parts, axis=i).take(np.argsort(order), axis=i)

    block = _read_outer(source, index[: source.rank])
    block = block.transpose([axis for each in selection for axis in each.axes])
    for i, pick in enumerate(picks):
        block = block[(slice(None),) * i + pick]
    return block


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


def _through_h5py(table: LayoutTable, number: int, task: Callable[[Source], T]) -> T:
    encoding, shape, key = table.encoding(number), table.shape(number), table.keys[number]
    while True:
        handle = handles.handle_for(table.files, int(table.arrays[number, FILE]), key)
        try:
            dataset = handle.dataset(key, encoding.folder)
            rank = len(dataset.shape)
            # Reading can sort the members of an open dataset's type, and so change its dtype.
            wanted = np.dtype((encoding.dtype, shape[rank:])) if shape[rank:] else encoding.dtype
            if (
                encoding.dtype.kind in "Vc"
                and not dataset.dtype.base.subdtype
                and dataset.dtype != wanted
            ):
                dataset = dataset.astype(wanted)
            read = dataset.__getitem__ if rank else lambda _, dataset=dataset: dataset[...]
            chunks = encoding.chunks if encoding.filters and not encoding.dtype.hasobject else ()
            return task(Source(read, shape, encoding.dtype, rank, _spans(encoding, shape), chunks))
        except handles.H5PY_ERRORS as error:
            if not handles.make_room(error):
                raise handles.explain_failure(error, table.place(number)) from error
        finally:
            # h5py gives zeros for a truncated file, and fill values for a source that has gone.
            handle.check(key)
            for other in table.chunk_rows(number)[:, 0]:
                table.files[other].check(key=key)


def _through_numpy(table: LayoutTable, number: int, task: Callable[[Source], T]) -> T:
    encoding, shape = table.encoding(number), table.shape(number)
    with table.files.descriptor(int(table.arrays[number, FILE]), table.keys[number]) as descriptor:
        member = Member(table, number, descriptor)
        if encoding.all_or_nothing or not shape:
            return task(Source(lambda _: member.whole(), shape, encoding.dtype, 0, ()))

        def read(index: tuple[slice, ...]) -> NDArray[Any]:
            start, stop, step = index[0].indices(shape[0])
            if step == 1:
                return member.rows(start, stop)
            return np.concatenate([member.rows(row, row + 1) for row in range(start, stop, step)])

        return task(Source(read, shape, encoding.dtype, 1, (0,)))


def with_source(table: LayoutTable, number: int, task: Callable[[Source], T]) -> T:
    """Runs a task on an open array, and then checks that its files are unchanged."""
    encoding = table.encoding(number)
    if encoding.problem:
        raise unreadable(table.place(number), encoding.problem)
    return (_through_h5py if encoding.storage == Storage.H5PY else _through_numpy)(
        table, number, task
    )


def gather_rows(
    source: Source, rows: NDArray[np.int64], rest: list[AxisSelection], out: NDArray[Any]
) -> None:
    """Fills `out` with what `rest` selects from each of the rows."""
    elements, order = math.prod(source.shape[1:]), np.argsort(rows)
    whole = [AxisSelection((n,), extent)[:4] for n, extent in enumerate(source.shape)][1:]
    plain = whole == [axis[:4] for axis in rest if axis.points is None] and len(rest) == len(whole)
    if source.rank and plain and not _lists_well(source, 0, elements):
        reach = _slice_length(source, 0, elements)
        if np.count_nonzero(np.diff(rows[order]) <= reach // 2 + 1) <= len(rows) // 4:
            # Few rows are neighbours, so each is read on its own, straight into its place.
            for row, slot in zip(rows[order].tolist(), order.tolist(), strict=True):
                out[slot : slot + 1] = source.read((slice(row, row + 1),))
            return
    wanted = AxisSelection((0,), len(rows), points=rows[:, None])
    out[...] = gather(source, [wanted, *rest]).reshape(out.shape)
