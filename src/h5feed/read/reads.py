"""Runs reads. The core does all that it can, and leaves the rest to the modules beside this one."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import some
from ..layout import dtypes
from ..layout.selection import AxisSelection, Integers, PerSample, Selection, groups, of_samples
from . import derived, fallback, heap
from .blocks import misfit, started
from .read import Cast, Output, Read, decoding_cast
from .table import Table, bound_table


def explain(fault: _core.Fault) -> OSError:
    """The public error for a failed read, which names the file, the array and any chunk."""
    array, chunk, number = fault.args[3:]
    table = bound_table(number)
    place, encoding = table.place(array), table.encoding(array)
    if chunk >= 0 and encoding.chunks:
        corner = []
        for extent, size in zip(table.shape(array)[::-1], encoding.chunks[::-1], strict=True):
            chunk, position = divmod(chunk, -(-extent // size))
            corner.append(position * size)
        place += f" (chunk at {tuple(corner[::-1])})"
    return table.files.explain(fault, int(table.file_numbers[array]), place)


# Gives the dtype and the outputs of the read with this label, this number of an output, and any
# bytes of the core's own that it goes to.
OutputsOf = Callable[[int, int, Any], tuple[np.dtype[Any], tuple[Output, ...]]]


def _deferred(
    outputs_of: OutputsOf | None,
    table: int,
    label: int,
    output: int,
    own: Any,
    selection: Any,
    **rest: Any,
) -> Read:
    """The keywords are what a ticket's `wait` says of a read."""
    found = bound_table(table)
    if outputs_of and label >= 0:
        dtype, outputs = outputs_of(label, output, own)
    else:
        encoding = found.encoding(of_samples(rest["arrays"], 0))
        if own.dtype == np.int64 and encoding.decoded_dtype.str[1:] == "u8":
            own = own.view(np.uint64)  # an offset that is too large then shows as a negative one
        dtype, outputs = encoding.dtype, ((own, decoding_cast(encoding)),)
    axes = tuple(AxisSelection(**each) for each in selection)
    return Read(table=found, dtype=dtype, selection=axes, outputs=outputs, **rest)


class Reads:
    """Takes tickets to their end, and adds up what they cost. For h5py and NumPy, it counts the
    bytes that they gave."""

    bytes_read = direct_bytes = requests = retries = 0
    seconds = planning_seconds = 0.0

    def complete(
        self, ticket: _core.Ticket, tables: Sequence[Table], outputs_of: OutputsOf | None = None
    ) -> None:
        """The ticket must have been started. `tables` are those that an error may concern."""
        try:
            while deferred := ticket.wait():
                self._do([_deferred(outputs_of, **each) for each in deferred])
                ticket.resume()
        except _core.Fault as fault:
            raise explain(fault) from None
        except _core.Misfit:
            raise misfit(tables) from None
        except MemoryError:
            places = dict.fromkeys(table.place(0) for table in tables)
            raise MemoryError(
                f"{some(list(places))}: there is too little memory for this read, or to decode a "
                "chunk. Read less at a time, lower H5FEED_CACHE_BYTES, or run `h5feed repack` on a "
                "larger machine."
            ) from None
        size, direct, requests, retries, seconds, planning = ticket.cost()
        self.requests += requests
        self.retries += retries
        self.direct_bytes += direct
        self.bytes_read += size
        self.seconds += seconds
        self.planning_seconds += planning

    def run(self, reads: list[Read]) -> None:
        """By the time that it raises anything, nothing is writing to the buffers any more."""
        tables = [read.table for read in reads]
        ticket = started(_core.plan_reads(reads, [table.core for table in tables]))
        self.complete(ticket, tables, lambda label, *_: (reads[label].dtype, reads[label].outputs))

    def find_runs(self, table: Table, arrays: PerSample, rows: Integers) -> Integers:
        """The start and the length of each ragged row in its array's first source, as two rows."""
        runs = np.empty((2, len(rows)), np.int64)
        self.complete(started(_core.plan_runs(table.core, arrays, rows, runs)), [table])
        return runs

    def find_values(
        self, table: Table, arrays: PerSample, elements: NDArray[Any], unit: int
    ) -> Integers:
        """The address in the table's `heap` and the length of each variable-length value."""
        runs = np.empty((2, len(elements)), np.int64)
        self.complete(started(_core.plan_values(table.core, arrays, elements, unit, runs)), [table])
        return runs

    def _do(self, reads: list[Read]) -> None:
        fallbacks: dict[Table, list[Read]] = {}
        for read in reads:
            table = read.table
            encodings = np.atleast_1d(table.encoding_numbers[read.arrays])
            ways = table.native_encodings[encodings] + 2 * table.derived_encodings[encodings]
            for way, these in groups(ways):
                part = read if len(these) == len(ways) else read.take(these)
                if way:
                    (heap.read_values if way == 1 else derived.read_rows)(self, part)
                else:
                    fallbacks.setdefault(table, []).append(part)
        for each in fallbacks.values():
            start, before = time.perf_counter(), _core.requests_made()
            self.bytes_read += fallback.run(each)
            self.seconds += time.perf_counter() - start
            requests, retries = _core.requests_made()
            self.requests += requests - before[0]
            self.retries += retries - before[1]


def read_into(table: Table, array: int, selection: Selection, out: NDArray[Any]) -> None:
    """Reads one selection of one array into `out`, which is C-contiguous and has its dtype."""
    Reads().run([Read(table, out.dtype, 1, array, selection, ((out.reshape(out.size), Cast()),))])


def read_value(table: Table, selection: Selection) -> Any:
    """One variable-length value of a table's only array. These are the steps of heap.py,
    without the arrays that make it quick for a batch and slow for one value."""
    encoding, element = table.encodings[0], np.empty(1, dtypes.HEAP_ELEMENT)
    unit = np.dtype(dtypes.sequence_dtype(encoding.dtype))
    read_into(table, 0, selection, element)
    runs = Reads().find_values(table, 0, element, unit.itemsize)
    address, size = runs.item(0), runs.item(1) * unit.itemsize
    data = np.empty(size, np.uint8)
    if size:
        read_into(table.heap, 0, (AxisSelection((0,), size, address),), data)
    if h5py.check_string_dtype(encoding.dtype):
        return data.tobytes().partition(b"\0")[0]
    return data.view(unit)
