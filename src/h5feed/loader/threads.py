"""Runs batches ahead on threads, in the process that trains.

The core's threads do the native reads. Work that needs Python, which is a transform or a read
through h5py, gets Python threads as well. Both kinds leave by themselves once the executor is
dropped.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from ..dataset import memory
from ..errors import is_interrupt
from ..files import limits
from ..read.reads import Pool
from .helpers import Future, Helpers, Turns
from .order import NoBatch, Order
from .stages import Planned, Stages
from .stats import Cost

_SLOW_SAMPLES = 256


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


class _Ahead(NamedTuple):
    planned: Planned
    future: Future | None
    whole: bool  # whether the future gives the finished batch, or only reads it


def _finish(stages: Stages, planned: Planned, pin: bool) -> tuple[Any, Cost]:
    batch, cost = stages.finish(planned)
    return pin_memory(batch) if pin else batch, cost  # type: ignore[no-untyped-call]


def _run_ahead(
    stages: Stages, planned: Planned, turns: Turns | None, whole: bool, pin: bool
) -> tuple[Any, Cost] | None:
    planned.batch.reads.finish()
    turns.run(functools.partial(stages.read, planned)) if turns else stages.read(planned)
    return _finish(stages, planned, pin) if whole else None


class ThreadExecutor:
    def __init__(
        self, stages: Stages, order: Order, threads: int | None, prefetch: int | None, pin: bool
    ) -> None:
        """Without a number of threads, each core gets one. `prefetch` is for each thread."""
        assert stages.flat is not None
        self._stages, self._flat, self._order, self._pin = stages, stages.flat, order, pin
        cores, self._deepens = limits.default_threads(), prefetch is None
        prefetch = 2 if prefetch is None else prefetch
        # The iterating thread reads while it would wait, but it runs no transform ahead of time.
        self._threads = max(cores - 1, 1) if threads is None else threads
        helpers = min(self._threads, any(field.needs_python for field in self._flat.fields))
        transforms = any(field.runs_transforms for field in self._flat.fields)
        if transforms or (stages.last and stages.run_anywhere):
            helpers = cores if threads is None else threads
        # Without helpers, this thread begins each round of reads, so a batch needs one more turn.
        self._advances = not helpers and any(field.takes_rounds for field in self._flat.fields)
        self._depth = max(self._threads, helpers) * prefetch + (self._advances and prefetch > 0)
        self._budget = limits.prefetch_budget()
        self._made_bytes = 0  # what the helpers made of the latest batch, besides what was read
        self._pool = Pool()
        self._ahead: dict[int, _Ahead | None] = {}  # None is a batch that has to be planned again
        self._helpers = Helpers(helpers, pin) if helpers else None
        self._turns = Turns() if transforms and threads is None and helpers > 1 else None

    def _start(self, number: int) -> _Ahead:
        stages = self._stages
        pinned = self._pin and stages.collate is default_collate
        planned = stages.plan(self._order.job(number), memory.pinned if pinned else memory.private)
        planned.batch.reads.start(self._pool, self._threads)
        if not self._helpers or not self._helpers.count:
            return _Ahead(planned, None, False)
        whole = stages.run_anywhere
        work = functools.partial(_run_ahead, stages, planned, self._turns, whole, self._pin)
        return _Ahead(planned, self._helpers.submit(work), whole)

    def _look_ahead(self, number: int, samples: int, slow: bool) -> None:
        size = max(samples * self._flat.sample_bytes + self._made_bytes, 1)
        # On slow storage, small batches have to be many to keep enough requests in flight.
        depth = min(max(_SLOW_SAMPLES // max(samples, 1), 4), 64) if slow else 0
        depth = min(max(depth, self._depth), max(self._budget // size, 1))
        for later in range(number + 1, number + depth + 1):
            if later in self._ahead:
                continue
            if isinstance(self._order[later], NoBatch):
                return
            try:
                self._ahead[later] = self._start(later)
            except Exception as error:
                if is_interrupt(error):
                    raise
                self._ahead[later] = None  # planning it again will raise the error in its turn

    def _advance(self) -> None:
        for ahead in self._ahead.values():
            try:
                if ahead and not ahead.planned.batch.reads.ended:
                    ahead.planned.batch.reads.advance()
            except Exception as error:  # finishing that batch will raise it again, in its turn
                if is_interrupt(error):
                    raise

    def take(self, number: int) -> tuple[Any, Cost]:
        self._ahead.pop(number - 1, None)
        ahead = self._ahead.get(number)
        if ahead is None or (ahead.whole and not self._stages.run_anywhere):
            ahead = self._ahead[number] = self._start(number)
        planned, future, whole = ahead
        self._look_ahead(number, planned.batch.size, self._deepens and planned.batch.reads.slow())
        if self._advances:
            self._advance()
        wait: Callable[[], Any] = future.result if future else planned.batch.reads.finish
        result: tuple[Any, Cost] = wait()
        if not whole:
            self._ahead[number] = None  # the user's functions may change it, so it serves only once
            result = _finish(self._stages, planned, self._pin)
        if self._helpers:
            self._made_bytes = result[1].bytes_delivered
        return result

    def failed(self, error: Exception) -> bool:
        return True
