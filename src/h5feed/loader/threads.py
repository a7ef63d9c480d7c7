"""Runs batches ahead on threads, in the process that trains.

The core's threads do the native reads. Work that needs Python, which is a transform or a read
through h5py, gets Python threads as well. Both kinds leave by themselves once the executor is
dropped.

The user's transforms first run on one batch in the thread that iterates. Any that use a global
random generator stay there, and the others move to the threads.
"""

from __future__ import annotations

import enum
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from ..batch import memory
from ..errors import is_interrupt
from ..read.reads import Pool
from ..storage import limits
from .global_rng import Watch, global_states
from .helpers import Future, Helpers, Turns
from .order.order import NoBatch, Order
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


class _Work(enum.IntEnum):
    """How far the helper threads take a batch."""

    READ = 0
    FIELDS = 1  # they also run the fields' transforms
    ALL = 2


class _Ahead(NamedTuple):
    planned: Planned
    future: Future | None = None
    work: _Work = _Work.READ


def _finish(stages: Stages, planned: Planned, pin: bool) -> tuple[Any, Cost]:
    batch, cost = stages.finish(planned)
    return pin_memory(batch) if pin else batch, cost  # type: ignore[no-untyped-call]


def _run_ahead(
    stages: Stages, planned: Planned, turns: Turns | None, work: _Work, pin: bool
) -> tuple[Any, Cost] | None:
    planned.batch.wait()
    if work >= _Work.FIELDS:
        turns.run(functools.partial(stages.read, planned)) if turns else stages.read(planned)
    return _finish(stages, planned, pin) if work == _Work.ALL else None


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
        self._helpers = Helpers(helpers) if helpers else None
        self._turns = Turns() if transforms and threads is None and helpers > 1 else None
        self._has_user_code = bool(helpers) and (transforms or stages.last is not None)
        self._on_trial, self._most_work = self._has_user_code, _Work.ALL

    @property
    def holds_transforms_back(self) -> bool:
        """Whether some of the user's code cannot run ahead, because it uses a global generator."""
        return self._most_work < _Work.ALL

    def _work(self) -> _Work:
        return min(self._most_work, _Work.ALL if self._stages.run_anywhere else _Work.FIELDS)

    def _start(self, number: int) -> _Ahead:
        stages = self._stages
        # A view that the user's code makes through NumPy would not keep a pinned block from reuse.
        pinned = self._pin and stages.collate is default_collate and stages.last is None
        planned = stages.plan(self._order.job(number), memory.pinned if pinned else memory.private)
        planned.batch.reads.start(self._pool, self._threads)
        return _Ahead(planned) if self._on_trial else self._submit(planned)

    def _submit(self, planned: Planned) -> _Ahead:
        if not self._helpers or not self._helpers.count:
            return _Ahead(planned)
        work = self._work()
        run = functools.partial(_run_ahead, self._stages, planned, self._turns, work, self._pin)
        return _Ahead(planned, self._helpers.submit(run), work)

    def _try_out(self, planned: Planned) -> tuple[Any, Cost]:
        """Finishes a batch in this thread, and then decides what the helpers may do."""
        fields, last, stages = Watch(), Watch(), self._stages
        fields.run(functools.partial(stages.read, planned))
        finish = functools.partial(_finish, stages, planned, self._pin)
        result: tuple[Any, Cost] = last.run(finish) if stages.run_anywhere else finish()
        self._most_work = _Work.READ if fields.used else _Work.FIELDS if last.used else _Work.ALL
        self._on_trial = False
        for number, ahead in self._ahead.items():
            self._ahead[number] = ahead and self._submit(ahead.planned)
        return result

    def _drew_while_waiting(self, future: Future) -> bool:
        """A transform may draw for only some samples. The loop cannot while it waits here."""
        before = global_states()
        future.wait()
        return global_states() != before

    def _hold_back(self) -> None:
        """What the helpers have made is dropped, since their draws were in no fixed order."""
        self._most_work = _Work.READ
        for ahead in self._ahead.values():
            if ahead and ahead.future:
                ahead.future.wait()
        self._ahead = {}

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
        if ahead is None or (ahead.work and ahead.work > self._work()):
            ahead = self._ahead[number] = self._start(number)
        planned, future, work = ahead
        self._look_ahead(number, planned.batch.size, self._deepens and planned.batch.reads.slow())
        if self._advances:
            self._advance()
        is_running = future is not None and work and self._has_user_code and not future.done
        if future and is_running and self._drew_while_waiting(future):
            self._hold_back()
            return self.take(number)
        wait: Callable[[], Any] = future.result if future else planned.batch.wait
        result: tuple[Any, Cost] = wait()
        if work != _Work.ALL:
            self._ahead[number] = None  # the user's functions may change it, so it serves only once
            on_trial = self._on_trial
            result = (
                self._try_out(planned) if on_trial else _finish(self._stages, planned, self._pin)
            )
        if self._helpers:
            self._made_bytes = result[1].bytes_delivered
        return result

    def failed(self, error: Exception) -> bool:
        return True
