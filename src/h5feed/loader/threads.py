"""Runs batches ahead on threads, in the process that trains.

The core's threads do the native reads. Work that needs Python, which is a transform or a read
through h5py, gets Python threads as well. Both kinds leave by themselves once the executor is
dropped.

The user's transforms first run on one batch in the thread that iterates. Any that use a global
random generator stay there, and the others move to the threads.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from .. import _core
from ..batch import memory
from ..errors import is_interrupt
from ..storage import limits
from ..storage.threads import Future, Helpers
from .global_rng import Watch, global_states
from .helpers import Turns, as_in_the_loop
from .order.order import Order
from .seeds import Job
from .stages import Stage, Stages, Threads, Work
from .stats import Cost

# For slow storage and for servers: the samples to keep in flight, in at most so many batches.
_IN_FLIGHT = {1: (256, 64), 2: (1024, 256)}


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


def _pass(stages: Sequence[Stage], reference: weakref.ref[Work]) -> None:
    """The reference is weak, so that dropping a batch frees it even if no helper gets to it."""
    if work := reference():
        for stage in stages:
            stage.run(work)


class ThreadExecutor:
    def __init__(
        self, stages: Stages, order: Order, threads: int | None, prefetch: int | None, pin: bool
    ) -> None:
        """Without a number of threads, each core gets one. `prefetch` is for each thread."""
        assert stages.part is not None
        self._part, self._program, self._order = stages.part, stages.part.program, order
        self._stages = stages.listed(pin)
        self._most_passed = len(self._stages)  # a stage that uses a global generator lowers it
        # A view that the user's code makes through NumPy would not keep a pinned block from reuse.
        pinned = pin and stages.collate is default_collate and stages.last is None
        self._allocate = memory.pinned if pinned else memory.private

        # The iterating thread reads while it would wait, but it runs no transform ahead of time.
        cores = limits.default_threads()
        self._threads = max(cores - 1, 1) if threads is None else threads
        counts = {
            Threads.NONE: 0,
            Threads.ONE: min(self._threads, 1),
            Threads.ALL: cores if threads is None else threads,
        }
        wanted = [stage.threads for stage in self._stages[: self._untied()]]
        helpers = max(counts[each] for each in wanted)
        self._pool, self._helpers = _core.Pool(), Helpers(helpers) if helpers else None
        self._on_trial = self._has_user_code = bool(helpers) and Threads.ALL in wanted
        if self._program.runs_transforms and threads is None and helpers > 1:
            self._stages[1] = self._stages[1]._replace(
                run=functools.partial(Turns().run, self._stages[1].run)
            )

        self._deepens = prefetch is None
        self._depth = max(self._threads, helpers) * (2 if prefetch is None else prefetch)
        self._budget = limits.prefetch_budget()
        self._made_bytes = 0  # what the helpers made of the latest batch, besides what was read
        self._ahead: dict[int, Work | None] = {}  # None is a batch that has to be started again
        self.holds_transforms_back = False

    def _untied(self) -> int:
        """So many of the first stages may run on a helper."""
        stages = self._stages[: self._most_passed]
        return next((n for n, stage in enumerate(stages) if stage.is_tied()), len(stages))

    def _start(self, job: Job) -> Work:
        work = Work(self._part, job, self._allocate)
        work.start(self._pool, self._threads)
        if self._helpers and not self._on_trial:
            self._hand_over(work)
        return work

    def _hand_over(self, work: Work) -> None:
        if self._helpers and self._helpers.count:
            work.passed = self._untied()
            run = functools.partial(_pass, self._stages[: work.passed], weakref.ref(work))
            work.future = self._helpers.submit(as_in_the_loop(run))

    def _try_out(self, work: Work) -> None:
        """Finishes a batch in this thread, and then decides what the helpers may do."""
        untied = self._untied()
        for number, stage in enumerate(self._stages):
            if stage.threads is not Threads.ALL or number >= untied:
                stage.run(work)
                continue
            (watch := Watch()).run(functools.partial(stage.run, work))
            if watch.used:
                self._most_passed, self.holds_transforms_back = min(self._most_passed, number), True
        self._on_trial = False
        for ahead in filter(None, self._ahead.values()):
            self._hand_over(ahead)

    def _drew_while_waiting(self, future: Future) -> bool:
        """A transform may draw for only some samples. The loop cannot while it waits here."""
        before = global_states(quickly=True)
        future.wait()
        return global_states(quickly=True) != before

    def _hold_back(self) -> None:
        """What the helpers have made is dropped, since their draws were in no fixed order."""
        self._most_passed, self.holds_transforms_back = 1, True
        for ahead in self._ahead.values():
            if ahead and ahead.future:
                ahead.future.wait()
        self._ahead = {}

    def _look_ahead(self, number: int, samples: int) -> None:
        depth, size = self._depth, samples * self._program.sample_bytes + self._made_bytes
        if self._deepens and (pace := self._program.core.pace()):
            # Small batches have to be many to keep enough requests in flight.
            wanted, most = _IN_FLIGHT[pace]
            depth = max(min(max(wanted // max(samples, 1), 4), most), depth)
        if depth * size > self._budget:
            depth = max(self._budget // size, 1)
        for later in range(number + 1, number + depth + 1):
            if later in self._ahead:
                continue
            if (job := self._order.job(later)) is None:
                return
            try:
                self._ahead[later] = self._start(job)
            except Exception as error:
                if is_interrupt(error):
                    raise
                self._ahead[later] = None  # starting it again will raise the error in its turn

    def take(self, number: int) -> tuple[Any, Cost]:
        self._ahead.pop(number - 1, None)
        work = self._ahead.get(number)
        if work is None or (work.passed > 1 and work.passed > self._untied()):
            job = self._order.job(number)
            assert job is not None
            work = self._ahead[number] = self._start(job)
        self._look_ahead(number, work.count)
        if future := work.future:
            is_running = work.passed > 1 and self._has_user_code and not future.done
            if is_running and self._drew_while_waiting(future):
                self._hold_back()
                return self.take(number)
            future.result()
        else:
            work.wait()
        if work.passed < len(self._stages):
            self._ahead[number] = None  # the user's functions may change it, so it serves only once
            if self._on_trial:
                self._try_out(work)
            else:
                for stage in self._stages[work.passed or 1 :]:
                    stage.run(work)
        cost = work.cost()
        if self._helpers:
            self._made_bytes = cost[2]
        return work.result, cost

    def failed(self, error: Exception) -> bool:
        return True
