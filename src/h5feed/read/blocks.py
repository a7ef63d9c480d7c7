"""Does a read from a block of elements that is in memory, and not in a file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import CastError
from ..layout.selection import Selection, of_samples
from ..storage import limits
from ..storage.fork import PerProcess
from .read import Read
from .table import Table

# Helps the calling thread with reads that were not started ahead of time.
POOL = PerProcess(lambda _: _core.Pool())


def misfit(tables: Iterable[Table]) -> CastError:
    places = ", ".join(dict.fromkeys(table.place(0) for table in tables))
    return CastError(f"{places}: a value does not fit the type that it is read as.")


def _copy(block: NDArray[Any], read: Read) -> bool:
    copy, packing = _core.Reads(), read.table.encoding(of_samples(read.arrays, 0)).decoding.packing
    copy.add(_core.Table(block, packing), block.dtype, read.size, 0, *read[4:])
    return copy.run(POOL.get(), limits.helper_threads())


def deliver(block: NDArray[Any], read: Read, selection: Selection) -> bool:
    """`selection` picks from the block what the read's own would from its arrays, which share
    an encoding. Returns whether a value did not fit the type that it was cast to."""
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
    if not others:
        return False
    return _copy(
        np.ndarray(block.shape, f"V{block.itemsize}", block.tobytes()),
        moved._replace(outputs=others),
    )
