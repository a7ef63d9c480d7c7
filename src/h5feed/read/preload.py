"""Arrays decoded once, into memory that every worker shares.

The memory is a file with no name, so nothing is left behind however the process ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import amount, unreadable
from ..layout import dtypes
from ..layout.layout import Encoding, Storage
from ..layout.selection import AxisSelection, Integers
from ..storage import handles, limits
from ..storage.fork import Lazy, lazy
from .buffers import cache_budget, nameless_file
from .member import Member
from .reads import read_into
from .table import Table

# The core inflates a zip member in one piece, which briefly takes three times its size. Larger
# ones are streamed.
_MOST_INFLATED = 128 << 20
_BLOCK_BYTES = 32 << 20
_HEADER_BYTES = 128 << 10  # more than any npy header, which the chunk cache holds too

_MOST_HANDED = 64  # a fork server passes at most 256 descriptors to a worker
_LIVE: weakref.WeakSet[Decoded] = weakref.WeakSet()


def fits_in_cache(size: Any) -> Any:
    """Whether the chunk cache can hold compressed npz members of this total size."""
    budget = cache_budget()
    return size <= budget - min(_HEADER_BYTES, budget // 8)


def _member_sizes(table: Table) -> Integers:
    """For each array, the bytes of the compressed npz members that reading a row of it decodes."""
    kinds = [(each.all_or_nothing * each.itemsize, each.ndim) for each in table.encodings]
    itemsizes, ranks = np.array(kinds)[table.encoding_numbers].T
    extents = table.shapes
    sizes: Integers = itemsizes * extents.prod(
        axis=1, where=np.arange(extents.shape[1]) < ranks[:, None]
    )
    derived = np.flatnonzero(table.derived_encodings[table.encoding_numbers])
    if table.sources and len(derived):
        owners = derived.repeat(table.counts[derived])
        np.add.at(sizes, owners, _member_sizes(table.sources)[table.sources_of(derived)])
    return sizes if table.absent is None else sizes * ~table.absent


def members_to_keep(tables: list[Table]) -> list[Integers]:
    """Which compressed npz members to keep whole, for a dataset that reads rows of these tables.

    All are kept while they fit in the cache's budget, because workers then share them. Otherwise
    they pass through each process's cache, except those of a file that are too large for it.
    """
    stored = (t.encoding(n) for table in tables for t, n in table.stored_encodings())
    if not any(encoding.all_or_nothing for encoding in stored):
        return [np.zeros(0, np.int64) for _ in tables]
    sizes = list(map(_member_sizes, tables))
    totals = np.sum(sizes, axis=0, dtype=float)
    kept = sum(max(each.size, _HEADER_BYTES) for each in list(_LIVE))
    chosen = fits_in_cache(kept + totals.sum()) | ~fits_in_cache(totals)
    return [np.flatnonzero(chosen & (each > 0)) for each in sizes]


def require_memory(size: int, place: str) -> None:
    available = limits.available_memory()
    if size > available:
        raise MemoryError(
            f"{place} needs {amount(size)} to be decoded into memory, and {amount(available)} is "
            "available. Run `h5feed repack` for an uncompressed copy that is read from disk."
        )


def _decode(table: Table, number: int, memory: NDArray[np.uint8]) -> None:
    encoding, shape = table.encoding(number), table.shape(number)
    if encoding.all_or_nothing and (
        encoding.fortran or not encoding.native or len(memory) > _MOST_INFLATED
    ):
        return Member(table, number).read_into(memory)
    out = np.ndarray(shape, encoding.dtype, memory)
    if encoding.zipped or encoding.has_crc or not shape:  # only a whole read checks a CRC
        return read_into(table, number, (), out)
    chunk = encoding.chunks[0] if encoding.chunks else 1
    step = max(_BLOCK_BYTES * len(out) // out.nbytes // chunk, 1) * chunk
    for start in range(0, len(out), step):
        block = out[start : start + step]
        read_into(table, number, (AxisSelection((0,), len(block), start),), block)


def _append_values(table: Table, number: int, start: int, descriptor: int) -> None:
    """Writes an array's variable-length values at the end of the file, and its elements at `start`.

    Their size is not known beforehand, so the blocks of rows grow, and memory is checked for each.
    """
    encoding, shape = table.encoding(number), table.shape(number)
    rows, row, count, at = shape[0] if shape else 1, 0, 16, start
    first_end = end = os.fstat(descriptor).st_size
    while row < rows:
        count = min(count, rows - row)
        block = np.empty((count, *shape[1:]), encoding.dtype)
        read_into(table, number, (AxisSelection((0,), count, row),) if shape else (), block)
        elements, values = dtypes.packed(block, end - start)
        row += count
        if end + len(values) - first_end > _BLOCK_BYTES:
            to_come = (end + len(values) - first_end) * (rows - row) // row
            file_size = table.files[int(table.file_numbers[number])].size
            require_memory(
                len(values) + min(to_come, file_size - (end - first_end)), table.place(number)
            )
        with open(descriptor, "r+b", closefd=False) as file:
            file.seek(at)
            at += file.write(elements)
            file.seek(end)
            end += file.write(values)
        count = max(min(4 * count, count * _BLOCK_BYTES // (len(values) + 8 * len(elements))), 1)


class _Reopened:
    """Stands for a descriptor of this process in another, which opens the same file anew."""

    def __init__(self, descriptor: int) -> None:
        self._path, self._status = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor)

    def detach(self) -> int | None:
        with contextlib.suppress(OSError), open(self._path, "r+b") as file:
            if os.path.samestat(os.fstat(file.fileno()), self._status):
                return os.dup(file.fileno())
        return None


class Decoded:
    """`source`, with the arrays of these numbers moved to shared memory, as `table`.

    A forked worker inherits the memory, and a spawned one is handed its descriptor. Any other
    pickle holds no data, and decodes again when loaded. So does a spawned worker if the process has
    too many of these to keep a descriptor for each.
    """

    def __init__(self, source: Table, numbers: Any, handed: Any = None) -> None:
        self._source, self._numbers = source, np.asarray(numbers, np.int64)
        sizes = [source.nbytes(number) for number in self._numbers.tolist()]
        # Compact arrays that are not chosen keep their offsets, at the start.
        offsets = len(source.memory) + np.cumsum([0, *sizes[:-1]])
        total = max(len(source.memory) + sum(sizes), 1)
        descriptor = handed and handed.detach()
        if descriptor is None:
            for number in np.unique(source.encoding_numbers[numbers]).tolist():
                if problem := source.encodings[number].problem:
                    raise unreadable(source.place(source.first_with(number)), problem)
            require_memory(total, source.place(self._numbers[0]))
        self._descriptor = nameless_file(total) if descriptor is None else descriptor
        self._close = weakref.finalize(self, os.close, self._descriptor)
        if descriptor is None:
            self._fill(total, offsets.tolist(), sizes)
        self.size = os.fstat(self._descriptor).st_size
        memory = _core.map_shared(self._descriptor, self.size)
        if len(_LIVE) >= limits.most_descriptors() // 8:
            self._close()
        self._is_handed = len(_LIVE) < _MOST_HANDED
        _LIVE.add(self)

        moved = [
            Encoding(
                Storage.MEMORY,
                each.dtype,
                each.ndim,
                each.fortran and each.all_or_nothing,
                decoding=each.decoding,
            )
            for each in source.encodings
        ]
        kinds = source.encoding_numbers[numbers] + len(moved)
        table = source.edited(numbers, (*source.encodings, *moved), kinds, offsets)
        self.table = dataclasses.replace(table.take(slice(None), source.keys), memory=memory)

    def _fill(self, total: int, starts: list[int], sizes: list[int]) -> None:
        source, memory = self._source, _core.map_shared(self._descriptor, total)
        memory[: len(source.memory)] = source.memory
        for number, start, size in zip(self._numbers.tolist(), starts, sizes, strict=True):
            if size and source.encoding(number).dtype.hasobject:
                _append_values(source, number, start, self._descriptor)
            elif size:
                _decode(source, number, memory[start : start + size])
            source.files.core.forget_chunks()
        handles.forget(source.files)  # and HDF5's chunk caches with them

    def __reduce__(self) -> tuple[Any, ...]:
        spawning = context.get_spawning_popen() is not None and self._close.alive
        hand = reduction.DupFd if self._is_handed else _Reopened
        handed = hand(self._descriptor) if spawning else None
        return Decoded, (self._source, self._numbers, handed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Decoded:
        return self


class KeptTable(Lazy):
    """A table with some arrays decoded into shared memory. For a derived array, its sources are."""

    def __init__(self, stored: Table, numbers: Integers) -> None:
        numbers = numbers if stored.absent is None else numbers[~stored.absent[numbers]]
        # References and nested sequences cannot be kept.
        kinds = [each.dtype for each in stored.encodings]
        plain = [not each.hasobject or dtypes.sequence_dtype(each) is not None for each in kinds]
        own = numbers[(plain & ~stored.derived_encodings)[stored.encoding_numbers[numbers]]]
        sources = stored.sources_of(numbers)
        self._stored, self._own = stored, Decoded(stored, own) if len(own) else None
        self._sources = (
            KeptTable(stored.sources, sources) if stored.sources and len(sources) else None
        )

    @lazy
    def table(self) -> Table:
        table = self._own.table if self._own else self._stored
        table = table if table.absent is None else table.standing_in_for(table.absent)
        return dataclasses.replace(table, sources=self._sources.table) if self._sources else table
