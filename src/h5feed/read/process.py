"""What belongs to one process: its settings, threads and buffers."""

import atexit
import functools
import math
import os
import sys
from typing import Any, TypeVar

import deflate
import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..files import limits

T = TypeVar("T")

# The C library reuses smaller blocks well enough, and maps larger ones afresh every time.
_POOLED_BYTES = 64 << 10

POOL = _core.Pool()
BUFFERS = _core.Buffers(16, 128 << 20)

_core.borrow_inflate(deflate.zlib_decompress, deflate.deflate_decompress, deflate.crc32)
# A thread that inflates needs the interpreter, so none may run while that shuts down.
atexit.register(_core.stop_threads)


def cache_budget() -> int:
    """Reads H5FEED_CACHE_BYTES, and puts it into effect."""
    text = os.environ.get("H5FEED_CACHE_BYTES", "").strip() or str(256 << 20)
    if not text.isdecimal():
        raise ValueError(
            f"H5FEED_CACHE_BYTES is {text!r}. Set it to a whole number of bytes, such as 268435456."
        )
    budget = min(int(text), 1 << 60)
    _core.set_cache_budget(budget)
    return budget


@functools.cache
def _helpers(generation: int, workers: int) -> int:
    return max(limits.default_threads() // workers - 1, 0)


def helpers() -> int:
    """How many threads may help the calling one with a large read."""
    find_worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    worker = find_worker() if find_worker else None
    return _helpers(_core.generation(), worker.num_workers if worker else 1)


def empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], buffers: _core.Buffers = BUFFERS
) -> NDArray[Any]:
    """Like `np.empty`, but large arrays reuse memory that nothing refers to any more."""
    size = math.prod(shape) * dtype.itemsize
    if not _POOLED_BYTES <= size <= 1 << 30 or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, buffers.take(size))
