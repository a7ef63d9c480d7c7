"""Makes many small requests to the file system, and overlaps them if they turn out to wait."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LONG = 300e-6  # seconds of waiting, which no cached request takes
_THREADS = 32
_FEW = 8


def on_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Like `map`. `concurrent.futures` would refuse to work once the main thread has ended."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    numbers = list(range(len(items)))[::-1]

    def work() -> None:
        with contextlib.suppress(IndexError):  # no item is left
            while not errors:
                number = numbers.pop()
                try:
                    results[number] = function(items[number])
                except Exception as error:
                    errors[number] = error

    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            for _ in range(min(threads, len(items)) - 1):
                (helper := threading.Thread(target=work, name="h5feed", daemon=True)).start()
                helpers.append(helper)
        work()
    finally:
        numbers.clear()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[min(errors)]
    return results


def map_requests(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map`, on this thread for as long as that does not wait."""
    results: list[R] = []
    while (done := len(results)) < len(items):
        start = time.perf_counter() - time.thread_time()
        results += map(function, items[done : done + _FEW])
        if time.perf_counter() - time.thread_time() - start > _FEW * _LONG:
            return results + on_threads(function, items[done + _FEW :], _THREADS)
    return results
