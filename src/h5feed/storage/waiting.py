"""Makes many small requests to the file system, and overlaps them if they turn out to wait."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from .threads import on_threads

T = TypeVar("T")
R = TypeVar("R")

_LONG = 300e-6  # seconds of waiting, which no cached request takes
_THREADS = 32
_FEW = 8


def map_requests(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`, on this thread for as long as that does not wait."""
    results: list[R] = []
    while (done := len(results)) < len(items):
        start = time.perf_counter() - time.thread_time()
        results += map(function, items[done : done + _FEW])
        if time.perf_counter() - time.thread_time() - start > _FEW * _LONG:
            return results + on_threads(function, items[done + _FEW :], _THREADS)
    return results
