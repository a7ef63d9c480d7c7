"""The memory that reads fill: reused buffers, shared files, and the budget for decoded chunks."""

from __future__ import annotations

import functools
import gc
import math
import os
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core

# The C library reuses smaller blocks well enough, and maps larger ones afresh every time.
_POOLED_BYTES = 64 << 10

# A read that is dropped in mid-task keeps its buffers. The next read frees them, or else this does.
gc.callbacks.append(_core.release_abandoned)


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


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`, but large arrays reuse memory that nothing refers to any more."""
    size = math.prod(shape) * dtype.itemsize
    if size < _POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _core.take_buffer(size))


def nameless_file(size: int) -> int:
    """A descriptor for memory that processes can share. On Linux it does not use up /dev/shm."""
    try:
        descriptor = os.memfd_create("h5feed")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):  # fail now, rather than by a signal on a full disk
            os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@functools.cache
def keep_temporaries() -> None:
    """Stops glibc from returning a transform's temporary tensors to the system after each sample.

    Faulting them in again can take several times as long as the transform. glibc keeps freed memory
    up to twice the largest block that the program has freed so far, so this frees one large block.
    """
    np.empty(16 << 20, np.uint8)
