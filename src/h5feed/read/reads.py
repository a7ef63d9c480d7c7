"""Runs reads. The core does those with a native layout, and h5py or NumPy the others."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..layout import dtypes
from ..layout.selection import AxisSelection, Selection, groups
from ..storage import limits
from ..storage.fileset import explain_fault
from . import derived, fallback, heap
from .blocks import POOL, misfit
from .read import Cast, Read
from .rounds import BlockRead, Lookup, Round, Rounds, Stepper
from .table import Table

Pool = _core.Pool


def explain(fault: _core.Fault, table: Table) -> OSError:
    """The public error for a failed read, which names the file, the array and any chunk."""
    array, chunk = fault.args[3:5]
    place = table.place(array)
    encoding = table.encoding(array)
    if chunk >= 0 and encoding.chunks:
        corner = []
        for extent, size in zip(table.shape(array)[::-1], encoding.chunks[::-1], strict=True):
            chunk, position = divmod(chunk, -(-extent // size))
            corner.append(position * size)
        place += f" (chunk at {tuple(corner[::-1])})"
    return explain_fault(fault, place)


class Reads:
    """Reads that finish together. `add` them, perhaps `start` them ahead of time, and `finish`."""

    # Most reads need none of these, so they have defaults that cost nothing to set up.
    _steppers: tuple[Stepper, ...] = ()
    _rounds: tuple[Reads, ...] = ()  # those that the steppers have begun
    _pool: tuple[Pool, int] | None = None  # it is set once the reads have been started
    _finished = False
    ended = False  # whether `advance` has seen every round end
    _fallback_bytes, _fallback_seconds = 0, 0.0

    def __init__(self) -> None:
        self._core = _core.Reads()
        self._origins: list[Any] = []  # for each read in the core: its table, or a `BlockRead`
        self._fallbacks: dict[Table, list[Read]] = {}

    def add(self, read: Read) -> None:
        table = read.table
        if not read.size:
            return
        if not table.native:
            encodings = np.atleast_1d(table.encoding_numbers[read.arrays])
            if len(table.encodings) > 1:
                paths = table.native_encodings[encodings] + 2 * table.derived_encodings[encodings]
                if (paths != paths[0]).any():
                    for _, these in groups(paths):
                        self.add(read.take(these))
                    return
            if table.derived_encodings[encodings[0]]:
                return self.add_rounds(functools.partial(derived.rounds, read))
            if not table.native_encodings[encodings[0]]:
                return self._fallbacks.setdefault(table, []).append(read)
        if read.dtype.hasobject:
            return self.add_rounds(functools.partial(heap.rounds, read))
        self._core.add(table.core, *read[1:])
        self._origins.append(table)
        if table.sources is not None and len(table.virtuals):
            self._origins.append(table.sources)

    def add_rounds(self, make: Callable[[], Rounds[Any]]) -> None:
        self._steppers += (Stepper(make),)

    def _begin(self, parts: Round | Reads) -> Reads:
        reads = parts if isinstance(parts, Reads) else Reads()
        for part in () if isinstance(parts, Reads) else parts:
            if isinstance(part, Read):
                reads.add(part)
                continue
            if reads._fallbacks or reads._steppers:  # the core can only wait for its own reads
                reads.finish()
                self._rounds, reads = (*self._rounds, reads), Reads()
            if isinstance(part, Lookup):
                reads._core.locate(part.table.core, *part[1:])
            else:
                reads._core.add(part.block, part.read.dtype, part.read.size, 0, *part.read[4:])
            reads._origins.append(part.table if isinstance(part, Lookup) else part)
        if self._pool:
            reads.start(*self._pool)
        self._rounds += (reads,)
        return reads

    def start(self, pool: Pool, threads: int) -> None:
        """Hands the native reads to the pool's threads."""
        self._core.start(pool, threads)
        self._pool = pool, threads

    def slow(self) -> bool:
        return self._core.slow() or any(each.slow() for each in self._rounds)

    def advance(self) -> bool:
        """Begins any round that can begin without waiting. Returns whether all have ended."""
        if not self._fallbacks:
            ended = [each.run(self._begin, False) for each in self._steppers]
            self.ended = all(ended) and self._core.done()
        return self.ended

    def finish(self) -> None:
        """After an interrupt, reads that were started go on, and can be finished later. Reads that
        were not started have stopped writing by the time that any exception is raised."""
        if self._finished:
            return
        for table in list(self._fallbacks):
            start = time.perf_counter()
            for does_not_fit, size in fallback.run(self._fallbacks[table]):
                if does_not_fit:
                    raise misfit([table])
                self._fallback_bytes += size
            self._fallback_seconds += time.perf_counter() - start
            del self._fallbacks[table]
        for stepper in self._steppers:
            stepper.run(self._begin, True)
        try:
            if self._pool:
                does_not_fit = self._core.wait()
            else:
                does_not_fit = self._core.run(POOL.get(), limits.helper_threads())
        except _core.Fault as fault:
            origin = self._origins[fault.args[5]]
            error = origin.explain(fault) if type(origin) is BlockRead else explain(fault, origin)
            raise error from None
        except MemoryError:
            places = dict.fromkeys(table.place(0) for table in self._tables())
            raise MemoryError(
                f"{', '.join(places)}: there is too little memory to decode a chunk. Lower "
                "H5FEED_CACHE_BYTES, or run `h5feed repack` on a larger machine."
            ) from None
        if does_not_fit:
            raise misfit(self._tables())
        self._finished = True

    def _tables(self) -> list[Table]:
        return [each.read.table if isinstance(each, BlockRead) else each for each in self._origins]

    def cost(self) -> tuple[int, float]:
        """The bytes read and the seconds taken. For h5py and NumPy, it counts what they gave."""
        size, seconds = self._core.cost()
        for each in self._rounds:
            more = each.cost()
            size, seconds = size + more[0], seconds + more[1]
        return size + self._fallback_bytes, seconds + self._fallback_seconds


def read_into(table: Table, array: int, selection: Selection, out: NDArray[Any]) -> None:
    """Reads one selection of one array into `out`, which is C-contiguous and has its dtype."""
    reads = Reads()
    reads.add(Read(table, out.dtype, 1, array, selection, ((out.reshape(out.size), Cast()),)))
    reads.finish()


def read_value(table: Table, selection: Selection) -> Any:
    """One variable-length value of a table's only array. These are the steps of heap.py,
    without the arrays that make it quick for a batch and slow for one value."""
    encoding, element = table.encodings[0], np.empty(1, dtypes.HEAP_ELEMENT)
    unit, runs = np.dtype(dtypes.sequence_dtype(encoding.dtype)), np.empty((2, 1), np.int64)
    read = Read(table, element.dtype, 1, 0, selection, ((element, Cast()),))
    Reads()._begin([read, Lookup(table, 0, element, unit.itemsize, runs)]).finish()
    address, size = runs.item(0), runs.item(1) * unit.itemsize
    data = np.empty(size, np.uint8)
    if size:
        read_into(table.heap, 0, (AxisSelection((0,), size, address),), data)
    if h5py.check_string_dtype(encoding.dtype):
        return data.tobytes().partition(b"\0")[0]
    return data.view(unit)
