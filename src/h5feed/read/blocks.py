"""Does a read from a block of elements that is in memory, and not in a file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import CastError, some
from ..layout.selection import Selection, of_samples
from ..storage import limits
from ..storage.fork import PerProcess
from .read import Read
from .table import Table

# Helps the calling thread with reads that were not started ahead of time.
POOL = PerProcess(lambda _: _core.Pool())


def misfit(tables: Iterable[Table]) -> CastError:
    places = some(list(dict.fromkeys(table.place(0) for table in tables)))
    return CastError(f"{places}: a value does not fit the type that it is read as.")


def started(ticket: _core.Ticket) -> _core.Ticket:
    """Readies a ticket for the calling thread to wait on."""
    ticket.start(POOL.get(), limits.helper_threads(), False)
    return ticket


def _copy(block: NDArray[Any], read: Read) -> None:
    packing = read.table.encoding(of_samples(read.arrays, 0)).decoding.packing
    from_block = read._replace(dtype=block.dtype, arrays=0)
    try:
        started(_core.plan_reads([from_block], [_core.Table(block, packing)])).wait()
    except _core.Misfit:
        raise misfit([read.table]) from None


def deliver(block: NDArray[Any], read: Read, selection: Selection) -> None:
    """`selection` picks from the block what the read's own would from its arrays, which share
    an encoding."""
    moved = read._replace(selection=selection)
    if not block.dtype.hasobject:
        return _copy(block, moved)
    # The core cannot copy Python objects, so it copies their positions in the block.
    sizes, places = read.elements()
    positions = np.empty(len(places), np.int64)
    _copy(np.arange(block.size).reshape(block.shape), moved.into(positions, sizes))
    for buffer, cast in read.outputs:
        if buffer.dtype.hasobject:
            values = block.reshape(-1)[positions]
            for name in cast.names:
                values = values[name]
            buffer[places] = values
    others = tuple(output for output in read.outputs if not output[0].dtype.hasobject)
    if others:
        plain = np.ndarray(block.shape, f"V{block.itemsize}", block.tobytes())
        _copy(plain, moved._replace(outputs=others))
