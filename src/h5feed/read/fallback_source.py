"""Fetches elements through h5py or NumPy, and makes sure that no file was missing or changed."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import H5FeedError, unreadable
from ..layout import dtypes
from ..layout.layout import Storage
from ..storage import handles
from ..storage.bit_fields import readable
from . import buffers
from .fallback_index import Points, Source, Wanted, count_of, halves_of, read_block, spans_of
from .member import Member
from .table import Table

_MOST_ATTEMPTS = 16  # each of which frees half of the descriptors


def _other_files(table: Table, number: int, wanted: list[Wanted]) -> NDArray[np.int64]:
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


def _open(table: Table, number: int, handle: handles.Handle) -> Source:
    encoding, shape = table.encoding(number), table.shape(number)
    # A chunk of several rows is needed again, and `BlockShuffleSampler` counts on half the budget.
    reused = encoding.filters and encoding.chunks and encoding.chunks[0] > 1
    cache_bytes = buffers.cache_budget() // 2 // len(table) if reused else 0
    dataset = handle.dataset(encoding.path or table.keys[number], encoding.folder, cache_bytes)
    rank = encoding.ndim - encoding.added_axes
    # Reading can sort the members of an open dataset's type, and so change its dtype.
    stored = np.dtype((encoding.dtype, shape[rank:])) if shape[rank:] else encoding.dtype
    spans, members = spans_of(encoding, shape), encoding.dtype.kind in "Vc"
    if encoding.dtype.char in "BOV" and (own := readable(dataset)) is not dataset:
        dataset, spans = own, (0,) * rank
    elif members and not dataset.dtype.base.subdtype and dataset.dtype != stored:
        dataset = dataset.astype(stored)
    read = dataset.__getitem__ if rank else lambda _: dataset[...]
    chunks = encoding.chunks if encoding.filters and not encoding.dtype.hasobject else ()
    return Source(read, shape, encoding.dtype, rank, spans, chunks)


def _once(
    table: Table,
    number: int,
    wanted: list[Wanted],
    points: Points | None,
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
        block = read_block(_open(table, number, handle), wanted, points)
        if sources:
            handles.require_spare_descriptor()
        return dtypes.mend_sequences(block, encoding.dtype)
    finally:
        # h5py gives zeros for a truncated file, and fill values for a source that has gone.
        handle.check(key)
        for file in files:
            file.check(key=key)


def _through_h5py(
    table: Table, number: int, wanted: list[Wanted], points: Points | None
) -> NDArray[Any]:
    rows: list[Wanted] = wanted[:1]
    if points and 0 in points.axes:
        rows = [np.unique(points.coordinates[:, points.axes.index(0)])]
    others = _other_files(table, number, rows)
    if len(others) and others[:, 0].min() < 0:
        raise unreadable(table.place(number), table.encoding(number).caveat)
    if len(others) > handles.most_sources() and rows and count_of(rows[0]) > 1:
        # HDF5 cannot keep so many sources open, so they are read in parts, if those need fewer.
        parts: list[tuple[list[Wanted], Points | None]]
        if points and 0 in points.axes:
            axis = points.axes[0]
            parts = [
                (wanted, Points(points.axes, half))
                for half in np.array_split(points.coordinates, 2)
            ]
        else:
            axis, parts = 0, [([half, *wanted[1:]], points) for half in halves_of(rows[0])]
        if any(
            len(_other_files(table, number, [half])) < len(others) for half in halves_of(rows[0])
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
    table: Table, number: int, wanted: list[Wanted], points: Points | None
) -> NDArray[Any]:
    encoding, shape = table.encoding(number), table.shape(number)
    with table.files.descriptor(int(table.file_numbers[number]), table.keys[number]) as descriptor:
        member = Member(table, number, descriptor)

        def read(index: tuple[slice, ...]) -> NDArray[Any]:
            if not index:
                return member.whole()
            start, stop, step = index[0].indices(shape[0])
            if step == 1:
                return member.rows(start, stop)
            return np.concatenate([member.rows(row, row + 1) for row in range(start, stop, step)])

        return read_block(
            Source(read, shape, encoding.dtype, leading_axes(table, number), (0,)), wanted, points
        )


def leading_axes(table: Table, number: int) -> int:
    """How many axes of an array can be fetched in part. The others are fetched whole."""
    encoding = table.encoding(number)
    if encoding.storage == Storage.H5PY:
        return encoding.ndim - encoding.added_axes
    return min(encoding.ndim, 1)


def fetch(table: Table, number: int, wanted: list[Wanted], points: Points | None) -> NDArray[Any]:
    """The outer product of what each axis wants. It then checks that the files are unchanged."""
    encoding = table.encoding(number)
    if encoding.problem:
        raise unreadable(table.place(number), encoding.problem)
    through = _through_h5py if encoding.storage == Storage.H5PY else _through_numpy
    return through(table, number, wanted, points)
