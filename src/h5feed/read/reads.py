"""Runs reads. The core does those with a native layout, and h5py or NumPy the others."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..files import limits
from ..files.fileset import explain_fault
from ..layout import dtypes
from ..layout.layout import MOST_BYTES, Storage
from ..layout.selection import AxisSelection, Integers, Selection, groups
from . import derived, fallback
from .blocks import POOL
from .heap import HeapRead
from .read import Cast, Read
from .table import ENCODING, FILE, LayoutTable

Pool = _core.Pool


def explain(fault: _core.Fault, table: LayoutTable) -> OSError:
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

    def __init__(self) -> None:
        self._core = _core.Reads()
        self._tables: list[LayoutTable] = []
        self._fallbacks: dict[LayoutTable, list[Read]] = {}
        self._from_heaps: list[HeapRead] = []
        self._later: list[Callable[[Reads], object]] = []
        self._started = self._finished = False
        self._invalid = False  # whether a cast met a value that its target type does not have
        self._other_bytes, self._other_seconds = 0, 0.0  # besides those of the first native reads

    def add(self, read: Read) -> None:
        table = read.table
        if not read.size:
            return
        if not table.native:
            encodings = np.atleast_1d(table.arrays[read.arrays, ENCODING])
            paths = table.native_encodings[encodings] + 2 * table.derived_encodings[encodings]
            if (paths != paths[0]).any():
                for _, these in groups(paths):
                    self.add(read.take(these))
                return
            if table.derived_encodings[encodings[0]]:
                return self.later(lambda more: more._derive(read))
            if not table.native_encodings[encodings[0]]:
                return self._fallbacks.setdefault(table, []).append(read)
        if read.dtype.hasobject:
            self._from_heaps.append(HeapRead(read))
            read = self._from_heaps[-1].read_elements()
        self._core.add(table.core, *read[1:])
        self._tables.append(table)
        if table.sources is not None and len(table.virtuals):
            self._tables.append(table.sources)

    def later(self, plan: Callable[[Reads], object]) -> None:
        """Has `finish` call `plan` with new `Reads`, and then finish those too. It is for reads
        that cannot be planned without reading something first. After an interrupt, it is called
        again."""
        self._later.append(plan)

    def run(self, reads: list[Read]) -> None:
        """Does some other reads at once, and counts their bytes among its own."""
        others = Reads()
        for read in reads:
            others.add(read)
        self.count_in(others)

    def count_in(self, others: Reads) -> None:
        """Finishes other reads, and counts their bytes among its own."""
        others.finish()
        self._other_bytes += others.cost()[0]

    def _derive(self, read: Read) -> None:
        self._invalid |= derived.run(read, self.run)

    def locate(self, heap: LayoutTable, objects: Integers) -> None:
        """Adds the finding of objects in a heap, which puts their addresses into `objects`."""
        self._core.locate(heap.core, objects)
        self._tables.append(heap)

    def start(self, pool: Pool, threads: int) -> None:
        """Hands the native reads to the pool's threads."""
        self._core.start(pool, threads)
        self._started = True

    def finish(self) -> None:
        """After an interrupt, reads that were started go on, and can be finished later. Reads that
        were not started have stopped writing by the time that any exception is raised."""
        if self._finished:
            return
        while self._later:
            start, more = time.perf_counter(), Reads()
            self._later[0](more)
            self.count_in(more)
            self._other_seconds += time.perf_counter() - start
            del self._later[0]
        invalid = self._invalid
        for table in list(self._fallbacks):
            start = time.perf_counter()
            for bad_value, size in fallback.run(self._fallbacks[table]):
                invalid |= bad_value
                self._other_bytes += size
            self._other_seconds += time.perf_counter() - start
            del self._fallbacks[table]
        try:
            if self._started:
                invalid |= self._core.wait()
            else:
                invalid |= self._core.run(POOL.get(), limits.helper_threads())
                self._started = True
        except _core.Fault as fault:
            raise explain(fault, self._tables[fault.args[5]]) from None
        except MemoryError:
            places = ", ".join(dict.fromkeys(table.place(0) for table in self._tables))
            raise MemoryError(
                f"{places}: there is too little memory to decode a chunk. Lower "
                "H5FEED_CACHE_BYTES, or run `h5feed repack` on a larger machine."
            ) from None
        if self._from_heaps:
            self._finish_heaps()
        self._finished = True
        if invalid:  # NumPy's own words, so that filters for its warning apply
            warnings.warn("invalid value encountered in cast", RuntimeWarning, stacklevel=2)

    def _finish_heaps(self) -> None:
        start, lookups, values = time.perf_counter(), Reads(), Reads()
        objects = [each.objects() for each in self._from_heaps]
        for each, listed in zip(self._from_heaps, objects, strict=True):
            lookups.locate(each.table, listed)
        self.count_in(lookups)
        for each, located in zip(self._from_heaps, objects, strict=True):
            values.add(each.read_values(located))
        self.count_in(values)
        for each in self._from_heaps:
            each.deliver()
        self._from_heaps = []
        self._other_seconds += time.perf_counter() - start

    def cost(self) -> tuple[int, float]:
        """The bytes read and the seconds taken. For h5py and NumPy, it counts what they gave."""
        size, seconds = self._core.cost()
        return size + self._other_bytes, seconds + self._other_seconds


def read_into(table: LayoutTable, array: int, selection: Selection, out: NDArray[Any]) -> None:
    """Reads one selection of one array into `out`, which is C-contiguous and has its dtype."""
    reads = Reads()
    reads.add(Read(table, out.dtype, 1, array, selection, ((out.reshape(out.size), Cast()),)))
    reads.finish()


def read_value(table: LayoutTable, selection: Selection) -> Any:
    """One variable-length value of a table's only array. These are the steps of a `HeapRead`,
    without the arrays that make it quick for a batch and slow for one value."""
    encoding, element = table.encodings[0], np.empty(1, dtypes.HEAP_ELEMENT)
    read_into(table, 0, selection, element)
    length, address, number = element.item()
    unit = np.dtype(dtypes.sequence_dtype(encoding.dtype))
    size = length * unit.itemsize if address else 0
    if size and encoding.storage != Storage.MEMORY:
        address = min(address + encoding.heap_base, MOST_BYTES)
        listed, lookup = np.array([[table.arrays[0, FILE], 0, address, number, size]]), Reads()
        lookup.locate(table.heap, listed)
        lookup.finish()
        address = listed.item(2)
    data = np.empty(size, np.uint8)
    if size:
        read_into(table.heap, 0, (AxisSelection((0,), size, address),), data)
    if h5py.check_string_dtype(encoding.dtype):
        return data.tobytes().partition(b"\0")[0]
    return data.view(unit)
