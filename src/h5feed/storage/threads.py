"""The Python threads: they run transforms, read through h5py, and wait for slow storage."""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import _core

T = TypeVar("T")
R = TypeVar("R")


class Future:
    """Work for a Python thread. It has a bare lock, because an interrupt at the wrong moment leaves
    the conditions in `concurrent.futures` locked."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self._pending = work, threading.Lock()
        self._result: list[Any] = []
        self._pending.acquire()

    @property
    def done(self) -> bool:
        return bool(self._result)

    def run(self) -> None:
        try:
            self._result = [self._work(), None]
        except BaseException as error:
            self._result = [None, error]
        self._pending.release()

    def wait(self) -> None:
        with self._pending:
            pass

    def result(self) -> Any:
        self.wait()
        value, error = self._result
        if error is not None:
            raise error
        return value


class _Helper(threading.Thread):
    """As a daemon it never keeps a program alive. `_stop_helpers` ends it before Python does."""

    def __init__(self, owner: Callable[[], Any], futures: queue.SimpleQueue[Any]) -> None:
        super().__init__(name="h5feed", daemon=True)
        self.owner, self.futures = owner, futures

    def run(self) -> None:
        while isinstance(future := self.futures.get(), Future) and self.owner() is not None:
            future.run()
            del future
        self.futures.put(None)  # for the next helper


@atexit.register
def _stop_helpers() -> None:
    """A thread that is inside torch or h5py when Python shuts down would abort the process."""
    helpers = [each for each in threading.enumerate() if isinstance(each, _Helper)]
    for helper in helpers:
        helper.owner = lambda: None
        helper.futures.put(None)
    _core.end_waits(True)  # or else a server that stalls would hold the exit up
    for helper in helpers:
        if helper.is_alive():
            helper.join()
    _core.end_waits(False)


class Helpers:
    """Up to `count` threads, which leave by themselves once this object is dropped."""

    def __init__(self, count: int) -> None:
        self._threads: list[_Helper] = []
        self._futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # The callback is all the finaliser that there is: it wakes the helpers, who then leave.
        owner = weakref.ref(self, self._futures.put)
        with contextlib.suppress(RuntimeError):  # with no thread, the caller does the work
            for _ in range(count):
                (thread := _Helper(owner, self._futures)).start()
                self._threads.append(thread)
        self.count = len(self._threads)

    def submit(self, work: Callable[[], Any]) -> Future:
        self._futures.put(future := Future(work))
        return future

    def join(self) -> None:
        """Waits until they have done what was submitted, and have left."""
        self._futures.put(None)
        for thread in self._threads:
            thread.join()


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

    helpers = Helpers(min(threads, len(items)) - 1)
    try:
        for _ in range(helpers.count):
            helpers.submit(work)
        work()
    finally:
        numbers.clear()
    helpers.join()
    if errors:
        raise errors[min(errors)]
    return results
