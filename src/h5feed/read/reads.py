"""The one read path: records of any tables go in, and natively or not, their bytes come out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..files.fileset import explain_fault
from ..layout.selection import Factor
from . import fallback, process
from .table import ENCODING, LayoutTable

Integers = NDArray[np.int64]

FIRST = np.zeros(1, np.int64)


def groups(labels: NDArray[Any]) -> Iterator[tuple[int, Integers]]:
    """Each distinct label, with the positions at which it occurs."""
    order = np.argsort(labels, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(positions):
            yield int(labels[positions[0]]), positions


def explain(fault: _core.Fault, table: LayoutTable) -> OSError:
    array, chunk = fault.args[4:6]
    place = table.place(array)
    encoding = table.encoding(array)
    if chunk >= 0 and encoding.chunks:
        corner = []
        for extent, size in zip(table.shape(array)[::-1], encoding.chunks[::-1], strict=True):
            chunk, position = divmod(chunk, -(-extent // size))
            corner.append(position * size)
        place += f" (chunk at {tuple(corner[::-1])})"
    return explain_fault(fault, place)


class Reading:
    """Reads that finish together. Add them, perhaps `start` them ahead of time, and `finish`."""

    def __init__(self) -> None:
        self._job = _core.Job()
        self._tables: list[LayoutTable] = []
        self._fallbacks: list[Callable[[], None]] = []
        self._started = False

    def add(
        self,
        table: LayoutTable,
        arrays: Integers,
        rows: Integers | None,
        factors: tuple[Factor, ...],
        out: NDArray[Any],
        slots: Integers | None = None,
    ) -> None:
        """Reads a record for each row or, without rows, for each array.

        With rows, `arrays` may hold one array for all of them. `out` is C-contiguous, and has the
        arrays' dtype. Record `i` goes to `out[slots[i]]`, or else to `out[i]`.
        """
        if not table.native:
            count = len(arrays if rows is None else rows)
            arrays = np.broadcast_to(arrays, count)
            slots = np.arange(count) if slots is None else slots
            native = table.native_encodings[table.arrays[arrays, ENCODING]]
            rest = ~native
            self._fallbacks.append(
                partial(_fall_back, table, arrays[rest], _at(rows, rest), factors, out, slots[rest])
            )
            if not native.any():
                return
            arrays, rows, slots = arrays[native], _at(rows, native), slots[native]
        places = None if slots is None else slots * (out.nbytes // max(len(out), 1))
        self.add_native(table, arrays, rows, factors, out, places)

    def add_native(
        self,
        table: LayoutTable,
        arrays: Integers,
        rows: Integers | None,
        factors: tuple[Factor, ...],
        out: NDArray[Any],
        places: Integers | None,
    ) -> None:
        """Like `add`, for native arrays only. Each record goes to a byte offset in `out`."""
        self._job.add(table.core, arrays, rows, factors, out, places)
        self._tables.append(table)

    def start(self, pool: _core.Pool, threads: int) -> None:
        self._job.start(pool, threads, True)
        self._started = True

    def finish(self, helpers: int | None = None) -> None:
        if not self._started:
            self._job.start(process.POOL, process.helpers() if helpers is None else helpers, False)
        for read in self._fallbacks:
            read()
        try:
            self._job.wait()
        except _core.Fault as fault:
            raise explain(fault, self._tables[fault.args[6]]) from None
        except MemoryError:
            places = ", ".join(dict.fromkeys(table.place(0) for table in self._tables))
            raise MemoryError(
                f"{places}: there is too little memory to decode a chunk. Lower "
                "H5FEED_CACHE_BYTES, or run `h5feed repack` on a larger machine."
            ) from None


def _at(values: Integers | None, mask: NDArray[np.bool_]) -> Integers | None:
    return None if values is None else values[mask]


def _fall_back(
    table: LayoutTable,
    arrays: Integers,
    rows: Integers | None,
    factors: tuple[Factor, ...],
    out: NDArray[Any],
    slots: Integers,
) -> None:
    for number, records in groups(arrays):
        if rows is None:
            out[slots[records]] = fallback.read(table, number, factors).reshape(1, *out.shape[1:])
        else:
            fallback.read_rows(table, number, rows[records], factors, out, slots[records])


def read_into(
    table: LayoutTable, number: int, factors: tuple[Factor, ...], out: NDArray[Any]
) -> None:
    """Reads one selection of one array into `out`, which is C-contiguous."""
    if table.encoding(number).native:
        reading = Reading()
        reading.add_native(table, FIRST + number, None, factors, out, None)
        reading.finish()
    else:
        out[...] = fallback.read(table, number, factors).reshape(out.shape)
