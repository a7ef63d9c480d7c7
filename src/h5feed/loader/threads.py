"""Reads batches ahead on threads, in the process that trains."""

from __future__ import annotations

import functools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from .. import _core
from ..dataset import memory
from ..dataset.array_feed import ArrayFeed
from .fetch import Fetch, Fetcher

_NAME = "h5feed"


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


class ReadAhead:
    """The core's threads move the bytes. Casts and fallbacks get Python threads too."""

    def __init__(
        self, fetcher: Fetcher, batches: Iterator[Any], threads: int, depth: int, pin: bool
    ) -> None:
        self._fetcher = fetcher
        self._batches: Iterator[Any] | None = batches
        self._threads, self._depth, self._pin = threads, depth, pin
        # Each batch, with the call that waits for it; or the error that planning it raised.
        self._queue: deque[tuple[Fetch, Callable[[], None]] | Exception] = deque()
        self._pool = _core.Pool()
        self._born = _core.generation()
        self._finishers: ThreadPoolExecutor | None = None
        if threads and any(feed.busy for feed in fetcher.feeds):
            arrays = [feed for feed in fetcher.feeds if isinstance(feed, ArrayFeed)]
            # h5py runs one call at a time.
            count = threads if all(feed.table.native for feed in arrays) else 1
            prepare = None
            if pin:  # or pinning would open a context on the first device
                device = torch.accelerator.current_device_index()
                prepare = functools.partial(torch.accelerator.set_device_index, device)
            self._finishers = ThreadPoolExecutor(count, _NAME, prepare)

    def __iter__(self) -> ReadAhead:
        return self

    def _plan(self, most: int) -> None:
        while self._batches is not None and len(self._queue) < most:
            try:
                indices = next(self._batches)
                fetch = Fetch(
                    self._fetcher, indices, memory.pinned if self._pin else memory.private
                )
            except StopIteration:
                self._batches = None
            except Exception as error:
                self._queue.append(error)
            else:
                fetch.reading.start(self._pool, self._threads)
                wait = self._finishers.submit(fetch.read).result if self._finishers else fetch.read
                self._queue.append((fetch, wait))

    def __next__(self) -> Any:
        if self._born != _core.generation():
            raise RuntimeError("An iterator does not survive a fork. Call `iter` in the child.")
        self._plan(self._depth + 1)
        if not self._queue:
            self.close()
            raise StopIteration
        if isinstance(self._queue[0], Exception):
            raise self._queue.popleft()  # type: ignore[misc]
        fetch, wait = self._queue.popleft()  # type: ignore[misc]
        wait()
        batch = fetch.deliver()
        return pin_memory(batch) if self._pin else batch  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._batches = None
        self._pool.close()
        if self._finishers and self._born == _core.generation():
            # The garbage collector can call this on a finisher, which cannot wait for itself.
            finisher = threading.current_thread().name.startswith(_NAME)
            self._finishers.shutdown(wait=not finisher, cancel_futures=True)
        self._queue.clear()

    __del__ = close
