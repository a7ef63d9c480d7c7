"""Runs batches ahead on threads, in the process that trains.

The core's threads do the native reads. Work that needs Python, such as a read through h5py, gets
Python threads as well. Both kinds leave by themselves once the executor is dropped.
"""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ..dataset import memory
from ..dataset.batch import Batch, Collate, FlatDataset
from ..errors import is_interrupt
from ..read.reads import Pool
from .order import NoBatch, Order


def can_pin() -> bool:
    """Warns where it cannot, as DataLoader does."""
    if not torch.accelerator.is_available():
        cause = "no accelerator is found"
    elif str(torch.accelerator.current_accelerator()) == "mps":
        cause = "not supported on MPS"
    else:
        return True
    message = f"'pin_memory' argument is set as true but {cause}, so memory will not be pinned."
    warnings.warn(message, stacklevel=4)
    return False


class _Future:
    """Work for a Python thread. It has a bare lock, because an interrupt at the wrong moment leaves
    the conditions in `concurrent.futures` locked."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self._pending = work, threading.Lock()
        self._outcome: list[Any] = []
        self._pending.acquire()

    def run(self) -> None:
        try:
            self._outcome = [self._work(), None]
        except BaseException as error:
            self._outcome = [None, error]
        self._pending.release()

    def result(self) -> Any:
        with self._pending:
            value, error = self._outcome
        if error is not None:
            raise error
        return value


class _Helper(threading.Thread):
    """As a daemon it never keeps a program alive. `_stop_helpers` ends it before Python does."""

    def __init__(
        self, owner: Callable[[], Any], futures: queue.SimpleQueue[Any], device: int | None
    ) -> None:
        super().__init__(name="h5feed", daemon=True)
        self.owner, self.futures, self._device = owner, futures, device

    def run(self) -> None:
        if self._device is not None:  # or pinning would open a context on the first device
            torch.accelerator.set_device_index(self._device)
        while isinstance(future := self.futures.get(), _Future) and self.owner() is not None:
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


class ThreadExecutor:
    def __init__(
        self, flat: FlatDataset, order: Order, collate: Collate, threads: int, depth: int, pin: bool
    ) -> None:
        self._flat, self._order, self._collate = flat, order, collate
        self._threads, self._depth, self._pin = threads, depth, pin
        self._pool = Pool()
        # Each batch, with the call that waits for it. None is a batch that has to be planned again.
        self._ahead: dict[int, tuple[Batch, Callable[[], Any]] | None] = {}
        self._futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._helpers = 0
        if threads and any(field.needs_python for field in flat.fields):
            # The callback is all the finaliser that there is: it wakes the helpers, who then leave.
            owner = weakref.ref(self, self._futures.put)
            device = torch.accelerator.current_device_index() if pin else None
            with contextlib.suppress(RuntimeError):  # with no thread, the caller does the work
                _Helper(owner, self._futures, device).start()  # h5py runs one call at a time
                self._helpers += 1

    def _start(self, indices: Any) -> tuple[Batch, Callable[[], Any]]:
        pinned = self._pin and self._flat.stacks_for(self._collate)
        batch = Batch(self._flat, indices, memory.pinned if pinned else memory.private)
        batch.reads.start(self._pool, self._threads)
        if not self._helpers:
            return batch, batch.finish
        self._futures.put(future := _Future(batch.finish))
        return batch, future.result

    def _look_ahead(self, number: int) -> None:
        for later in range(number + 1, number + self._depth + 1):
            if later in self._ahead:
                continue
            if isinstance(indices := self._order[later], NoBatch):
                return
            try:
                self._ahead[later] = self._start(indices)
            except Exception as error:
                if is_interrupt(error):
                    raise
                self._ahead[later] = None  # planning it again will raise the error in its turn

    def take(self, number: int) -> Any:
        self._ahead.pop(number - 1, None)
        batch, wait = self._ahead[number] = self._ahead.get(number) or self._start(
            self._order[number]
        )
        self._look_ahead(number)
        wait()
        self._ahead[number] = None  # the user's functions may change it, so it serves only once
        result = batch.collated(self._collate)
        return pin_memory(result) if self._pin else result  # type: ignore[no-untyped-call]

    def failed(self, error: Exception) -> bool:
        return True
