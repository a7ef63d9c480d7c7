"""What happens to one batch between its indices and its delivery, as a list of stages."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from ..batch.batch import Batch, Collate
from ..batch.memory import Allocate, private
from ..dataset.parts import Part
from ..errors import add_note, call_user
from ..read.buffers import keep_temporaries
from ..storage.threads import Future
from ..transforms.draws import with_generator
from .frameworks import CollateAndTransform, CollateRagged
from .seeds import Job
from .stats import Cost, cost_outside_the_core, size_of


class Work(Batch):
    """A batch on its way through the stages."""

    result: Any = None
    generator: torch.Generator | None = None  # of the fields' transforms
    collate_seconds = last_seconds = 0.0
    passed = 0  # the stages that a helper thread takes it through
    future: Future | None = None  # for that

    def __init__(self, part: Part, job: Job, allocate: Allocate) -> None:
        start, program = perf_counter(), part.program
        self.job = job
        if program.draws or program.runs_transforms:  # the user's may call a random one
            self.generator = job.generator("fields")
        transforms = None if allocate is private else part.transforms()
        Batch.__init__(
            self, program, part.map.numbers(job.indices), allocate, transforms, self.generator
        )
        self.planning_seconds = perf_counter() - start

    def cost(self) -> Cost:
        transforming = self.field_seconds + self.sample_seconds
        seconds = (
            self.planning_seconds,
            self.seconds,
            transforming,
            self.collate_seconds,
            self.last_seconds,
        )
        return (
            self.count,
            self.bytes_read,
            size_of(self.result),
            *seconds,
            self.direct_bytes,
            self.requests,
            self.retries,
        )


class Threads(enum.Enum):
    """How many helper threads a stage deserves, if it can run ahead of the training loop."""

    NONE = "it runs hardly any Python"
    ONE = "it runs Python of h5feed's own"
    ALL = "it runs the user's code"


class Stage(NamedTuple):
    run: Callable[[Work], None]
    threads: Threads = Threads.NONE
    # Whether it has to run in the thread that iterates, as it would in a `DataLoader`.
    is_tied: Callable[[], object] = bool


def _transform_fields(work: Work) -> None:
    with_generator(work.generator, work.finish)


def _pin(work: Work) -> None:
    work.result = pin_memory(work.result)  # type: ignore[no-untyped-call]


class Stages:
    def __init__(self, dataset: Any, part: Part | None, collate: Any, batched: bool) -> None:
        """Without `part`, the dataset is not h5feed's, and is fetched as a DataLoader would."""
        self.dataset, self.part, self._batched = dataset, part, batched
        self.last = collate if isinstance(collate, CollateAndTransform) else None
        self.collate: Collate = self.last.collate if self.last else collate
        if isinstance(self.collate, CollateRagged) and part:
            self.collate = default_collate
        if self.last and self.collate is not default_collate:
            self.collate = self.last.collate_only

    @property
    def is_random(self) -> bool:
        """Whether a field has a random transform, or the `batch_transform` takes a generator."""
        return bool(
            (self.part and self.part.program.draws) or (self.last and self.last.takes_generator)
        )

    def listed(self, pin: bool) -> list[Stage]:
        """The first stage only waits, while the core's threads plan and read."""
        assert self.part is not None
        program = self.part.program
        stages = [Stage(Work.wait, Threads.ONE if program.needs_python else Threads.NONE)]
        if program.runs_transforms:
            stages.append(Stage(_transform_fields, Threads.ALL))
        stages.append(Stage(self._collate, is_tied=self._collates_users_way))
        if self.last:
            stages.append(Stage(self._transform_batch, Threads.ALL))
        if pin:
            copies = not all(field.buffers or not field.readings for field in program.fields)
            stages.append(Stage(_pin, Threads.ONE if copies else Threads.NONE))
        return stages

    def _collates_users_way(self) -> object:
        return self.collate is not default_collate or (self.part and self.part.transforms())

    def _collate(self, work: Work) -> None:
        assert self.part is not None
        start, before = perf_counter(), work.field_seconds
        work.transforms = self.part.transforms()  # which the user may change at any time
        work.result = work.collated(self.collate)
        transforming = work.field_seconds - before + work.sample_seconds
        work.collate_seconds = perf_counter() - start - transforming

    def _transform_batch(self, work: Work) -> None:
        work.result, work.last_seconds = self._transformed(work.job, work.result, work.call)

    def _transformed(self, job: Job, batch: Any, call: Callable[..., Any]) -> tuple[Any, float]:
        if self.last is None:
            return batch, 0.0
        keep_temporaries()
        start, generator = perf_counter(), job.generator("batch")
        options = {"generator": generator} if self.last.takes_generator else {}
        run = functools.partial(call, "`batch_transform`", self.last.transform, batch, **options)
        return with_generator(generator, run), perf_counter() - start

    def _fetch(self, indices: Any) -> Any:
        if not self._batched:
            return self.dataset[indices]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]

    def run(self, job: Job, allocate: Allocate) -> tuple[Any, Cost]:
        """Runs every stage on the calling thread."""
        if self.part:
            work = Work(self.part, job, allocate)
            for stage in self.listed(pin=False):
                stage.run(work)
            return work.result, work.cost()
        start = perf_counter()
        samples = with_generator(job.generator("fields"), self._fetch, job.indices)
        reading = perf_counter() - start
        result = call_user(self.collate, samples)
        collating = perf_counter() - start - reading

        def call(name: str, function: Any, batch: Any, **options: Any) -> Any:
            try:
                return call_user(function, batch, **options)
            except Exception as error:
                add_note(error, f"It happened in {name}, on batch {job.number} of the epoch.")
                raise

        result, last = self._transformed(job, result, call)
        count = len(job.indices) if self._batched and hasattr(job.indices, "__len__") else 1
        return result, cost_outside_the_core(count, size_of(result), reading, collating, last)
