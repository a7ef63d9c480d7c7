"""Does a read from a block of elements that is in memory, and not in a file."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..files import limits
from ..files.fork import PerProcess
from ..layout.selection import Selection, of_samples
from .read import Read

# Helps the calling thread with reads that were not started ahead of time.
POOL = PerProcess(lambda _: _core.Pool())


def warn_of_invalid_cast() -> None:
    """These are NumPy's own words, so that filters for its warning apply."""
    warnings.warn("invalid value encountered in cast", RuntimeWarning, stacklevel=3)


def _copy(block: NDArray[Any], read: Read) -> bool:
    copy, packing = _core.Reads(), read.table.encoding(of_samples(read.arrays, 0)).decoding.packing
    copy.add(_core.Table(block, packing), block.dtype, read.size, 0, *read[4:])
    return copy.run(POOL.get(), limits.helper_threads())


def deliver(block: NDArray[Any], read: Read, selection: Selection) -> bool:
    """`selection` picks from the block what the read's own would from its arrays, which share
    an encoding. Returns whether a cast met a value that its target type does not have."""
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
