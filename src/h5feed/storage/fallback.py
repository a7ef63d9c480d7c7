"""Reads a selection through h5py or NumPy. h5py takes only rising slices and one sorted list."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import handles
from .layout import Form, Storage
from .members import Member
from .selection import Factor
from .table import FILE, Table

# What one axis is read with: a rising slice, or sorted positions without repeats.
_Wanted = slice | NDArray[np.int64]

_MOST_LISTED = 1024  # HDF5 takes quadratic time to build a longer list
_MOST_SPANNED_CHUNKS = 64  # it visits every chunk between a list's ends, wanted or not
_SMALL_BYTES = 1 << 20


class _Source(NamedTuple):
    read: Callable[[tuple[Any, ...]], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rank: int  # the leading axes that `read` takes an index for; the rest come whole
    spans: tuple[int, ...]  # for each of them, how far one list may reach; 0 for runs only


def _extent(wanted: _Wanted) -> int:
    if isinstance(wanted, slice):
        return len(range(wanted.start, wanted.stop, wanted.step))
    return len(wanted)


def _read_outer(source: _Source, index: list[_Wanted]) -> NDArray[Any]:
    """The outer product of what each axis wants."""
    lists = [axis for axis in range(source.rank) if not isinstance(index[axis], slice)]
    if not lists:
        return source.read(tuple(index))
    axis = lists[0]
    positions = np.asarray(index[axis])
    if len(lists) > 1 or not source.spans[axis]:
        breaks = np.diff(positions) != 1
    else:
        breaks = np.diff(positions // source.spans[axis]) != 0
        breaks[_MOST_LISTED - 1 :: _MOST_LISTED] = True
    stops = [*(np.flatnonzero(breaks) + 1).tolist(), len(positions)]
    out = np.empty((*map(_extent, index), *source.shape[source.rank :]), source.dtype)
    index, values, start = list(index), positions.tolist(), 0
    for stop in stops:
        first, last = values[start], values[stop - 1]
        run = last - first == stop - start - 1
        index[axis] = slice(first, last + 1, 1) if run else positions[start:stop]
        part = _read_outer(source, index) if len(lists) > 1 else source.read(tuple(index))
        if len(stops) == 1:
            return part
        out[(slice(None),) * axis + (slice(start, stop),)] = part
        start = stop
    return out


def _gather(source: _Source, factors: list[Factor]) -> NDArray[Any]:
    """An array with one axis for each factor. The factors cover every axis of the source."""
    index: list[_Wanted] = [slice(0, extent, 1) for extent in source.shape]
    picks: list[Any] = []  # for each factor, its index into what is read
    for axes, length, start, step, points in factors:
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

    for i, factor in enumerate(factors):
        # Points scattered over several axes are read in halves, until their product is tight.
        loose = math.prod(_extent(index[axis]) for axis in factor.axes) > 8 * factor.length
        if loose and factor.points is not None and factor.length > 1 and len(factor.axes) > 1:
            if math.prod(map(_extent, index)) * source.dtype.itemsize <= _SMALL_BYTES:
                break
            order = np.lexsort(factor.points.T[::-1])
            halves = [
                factor._replace(length=len(half), points=factor.points[half])
                for half in np.array_split(order, 2)
            ]
            parts = [_gather(source, [*factors[:i], half, *factors[i + 1 :]]) for half in halves]
            return np.concatenate(parts, axis=i).take(np.argsort(order), axis=i)

    block = _read_outer(source, index[: source.rank])
    block = block.transpose([axis for factor in factors for axis in factor.axes])
    for i, pick in enumerate(picks):
        block = block[(slice(None),) * i + pick]
    return block


def _spans(form: Form, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not form.chunks:
        return shape
    grid = [-(-extent // chunk) for extent, chunk in zip(shape, form.chunks, strict=True)]
    return tuple(
        chunk * max(_MOST_SPANNED_CHUNKS * count // math.prod(grid), 1)
        for chunk, count in zip(form.chunks, grid, strict=True)
    )


def _through_h5py(table: Table, number: int, factors: list[Factor]) -> NDArray[Any]:
    form, shape, key = table.form(number), table.shape(number), table.keys[number]
    while True:
        handle = handles.handle_for(table.files, int(table.arrays[number, FILE]), key)
        try:
            dataset = handle.dataset(key, form.folder)
            rank = len(dataset.shape)
            read = dataset.__getitem__ if rank else lambda _, dataset=dataset: dataset[...]
            return _gather(_Source(read, shape, form.dtype, rank, _spans(form, shape)), factors)
        except handles.H5PY_ERRORS as error:
            if not handles.make_room(error):
                raise handles.explain_failure(error, table.place(number)) from error
        finally:
            # h5py gives zeros for a truncated file, and fill values for a source that has gone.
            handle.check(key)
            for other in table.chunk_rows(number)[:, 0]:
                table.files[other].check(key=key)


def _through_numpy(table: Table, number: int, factors: list[Factor]) -> NDArray[Any]:
    form, shape = table.form(number), table.shape(number)
    with table.files.descriptor(int(table.arrays[number, FILE]), table.keys[number]) as descriptor:
        member = Member(table, number, descriptor)
        if form.all_or_nothing or not shape:
            return _gather(_Source(lambda _: member.whole(), shape, form.dtype, 0, ()), factors)

        def read(index: tuple[slice, ...]) -> NDArray[Any]:
            start, stop, step = index[0].indices(shape[0])
            if step == 1:
                return member.rows(start, stop)
            return np.concatenate([member.rows(row, row + 1) for row in range(start, stop, step)])

        return _gather(_Source(read, shape, form.dtype, 1, (0,)), factors)


def read(table: Table, number: int, factors: tuple[Factor, ...]) -> NDArray[Any]:
    """The elements that the factors select from one array, in C order, in some shape."""
    form, shape = table.form(number), table.shape(number)
    if form.problem:
        raise handles.unreadable(table.place(number), form.problem)
    used = {axis for factor in factors for axis in factor.axes}
    every = [*factors, *(Factor((a,), shape[a]) for a in range(len(shape)) if a not in used)]
    if not all(factor.length for factor in every):
        return np.empty(0, form.dtype)
    through = _through_h5py if form.storage == Storage.H5PY else _through_numpy
    return through(table, number, every)
