"""The Python threads of a loader, which run transforms and read through h5py."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import queue
import statistics
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

_TRIALS_ALONE = 2
_TRIALS_TOGETHER = 4
_LEAST_GAIN = 1.1


def _current_device() -> int | None:
    """None until the program has used an accelerator, because asking would start its driver."""
    is_unused = torch.backends.cuda.is_built() and not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if is_unused or not torch.accelerator.is_available():
        return None
    is_single = torch.backends.mps.is_built()  # Apple's has no number to set
    return None if is_single else torch.accelerator.current_device_index()


class Future:
    """Work for a Python thread. It has a bare lock, because an interrupt at the wrong moment leaves
    the conditions in `concurrent.futures` locked."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self._pending = work, threading.Lock()
        self._outcome: list[Any] = []
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()  # the caller's
        self._device = _current_device()
        self._pending.acquire()

    @property
    def done(self) -> bool:
        return bool(self._outcome)

    def run(self) -> None:
        try:
            if self._device is not None:  # a new thread would use the first device on every rank
                torch.accelerator.set_device_index(self._device)
            with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
                self._outcome = [self._work(), None]
        except BaseException as error:
            self._outcome = [None, error]
        self._pending.release()

    def wait(self) -> None:
        with self._pending:
            pass

    def result(self) -> Any:
        self.wait()
        value, error = self._outcome
        if error is not None:
            raise error
        return value


def _use_one_core() -> None:
    """Keeps torch's operations on this thread to one core, as they are in a worker.

    `torch.set_num_threads` would change the training loop's threads too. OpenMP's own setting
    belongs to the calling thread, once torch has initialised that thread.
    """
    torch.get_num_threads()
    with contextlib.suppress(AttributeError, OSError):  # this torch was built without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


class _Helper(threading.Thread):
    """As a daemon it never keeps a program alive. `_stop_helpers` ends it before Python does."""

    def __init__(self, owner: Callable[[], Any], futures: queue.SimpleQueue[Any]) -> None:
        super().__init__(name="h5feed", daemon=True)
        self.owner, self.futures = owner, futures

    def run(self) -> None:
        _use_one_core()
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
    for helper in helpers:
        if helper.is_alive():
            helper.join()


class Helpers:
    """Up to `count` threads, which leave by themselves once this object is dropped."""

    def __init__(self, count: int) -> None:
        self.count = 0
        self._futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # The callback is all the finaliser that there is: it wakes the helpers, who then leave.
        owner = weakref.ref(self, self._futures.put)
        with contextlib.suppress(RuntimeError):  # with no thread, the caller does the work
            for _ in range(count):
                _Helper(owner, self._futures).start()
                self.count += 1

    def submit(self, work: Callable[[], Any]) -> Future:
        self._futures.put(future := Future(work))
        return future


class Turns:
    """Has the helpers take turns at transforming samples, unless they are faster together.

    Small torch operations pass the GIL back and forth so often that two threads do less than one.
    So the first batches of an epoch are timed one at a time, and the next few side by side.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._running: set[int] = set()
        self._alone: list[float] = []  # these two hold rates, in batches a second
        self._together: list[float] = []

    def _take_turns(self) -> bool:
        if len(self._alone) < _TRIALS_ALONE:
            return True
        tried = len(self._together) >= _TRIALS_TOGETHER
        return tried and statistics.median(self._together) < _LEAST_GAIN * max(self._alone)

    def run(self, work: Callable[[], Any]) -> None:
        if self._take_turns():
            with self._turn:
                start = perf_counter()
                work()
                if len(self._alone) < _TRIALS_ALONE:
                    self._alone.append(1 / (perf_counter() - start))
            return
        self._running.add(threading.get_ident())
        try:
            start = perf_counter()
            work()
            threads = len(self._running) + self._turn.locked()
            if threads > 1 and len(self._together) < _TRIALS_TOGETHER:
                self._together.append(threads / (perf_counter() - start))
        finally:
            self._running.discard(threading.get_ident())
