"""Makes a helper thread run torch as the training loop would."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import statistics
import threading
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


_THIS_THREAD = threading.local()


def _use_one_core() -> None:
    """Keeps torch's operations on this thread to one core, as they are in a worker.

    `torch.set_num_threads` would change the training loop's threads too. OpenMP's own setting
    belongs to the calling thread, once torch has initialised that thread.
    """
    torch.get_num_threads()
    with contextlib.suppress(AttributeError, OSError):  # this torch was built without OpenMP
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


def as_in_the_loop(work: Callable[[], Any]) -> Callable[[], Any]:
    """The work, for a helper to do with the calling thread's device and gradient modes."""
    inference, gradients, device = (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        _current_device(),
    )

    def run() -> Any:
        if not vars(_THIS_THREAD):
            _use_one_core()
            _THIS_THREAD.has_one_core = True
        if device is not None:  # a new thread would use the first device on every rank
            torch.accelerator.set_device_index(device)
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return work()

    return run


class Turns:
    """Has the helpers take turns at transforming samples, unless they are faster together.

    Small torch operations pass the GIL back and forth so often that two threads do less than one.
    On two cores, taking turns makes a crop, flip and normalise of 32 px images twice as fast.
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

    def run(self, function: Callable[[Any], Any], value: Any) -> None:
        work = functools.partial(function, value)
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
