"""What happens to one batch between its indices and its delivery, on a thread or in a worker."""

from __future__ import annotations

import contextvars
import functools
import hashlib
import inspect
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, default_convert

from ..batch.batch import Batch, Collate, FlatDataset
from ..batch.collate import collate_ragged
from ..batch.collector import Collector
from ..batch.memory import Allocate, private
from ..batch.structure import batch_of, columns_of
from ..errors import add_note, call_user
from ..fields.stacks import Ragged
from ..read.buffers import keep_temporaries
from ..transforms.draws import with_generator
from .order.rng import draw_seed
from .stats import Cost, size_of

# The `batch_transform` that will be applied to what the running `collate_fn` returns.
_WILL_FOLLOW = contextvars.ContextVar[object]("batch_transform", default=None)


class Job(NamedTuple):
    """One batch of an epoch. Its random numbers depend on nothing but the first three fields."""

    seed: int  # the epoch's
    rank: int
    number: int
    indices: Any

    def generator(self, purpose: str) -> torch.Generator:
        digest = hashlib.sha256(f"{self.seed} {self.rank} {self.number} {purpose}".encode())
        return torch.Generator().manual_seed(int.from_bytes(digest.digest()[:8], "little"))


def _takes_generator(function: Any) -> bool:
    if isinstance(function, functools.partial) and "generator" in function.keywords:
        return False
    try:
        target = function.forward if isinstance(function, torch.nn.Module) else function
        return "generator" in inspect.signature(target).parameters
    except (TypeError, ValueError):  # many of torch's own functions have no signature
        return False


class CollateAndTransform:
    """A loader's `collate_fn`, if it has a `batch_transform`.

    `Loader` takes the two apart again. But Accelerate and others copy `collate_fn` into a loader of
    their own, and know nothing of `batch_transform`, which would otherwise be lost.
    """

    def __init__(self, collate: Collate, transform: Callable[..., Any]) -> None:
        self.collate, self.transform = collate, transform
        self.takes_generator = _takes_generator(transform)

    def collate_only(self, samples: Any) -> Any:
        """The user's `collate_fn` may be a wrapper around an earlier value of that attribute."""
        context = contextvars.copy_context()
        context.run(_WILL_FOLLOW.set, self.transform)
        return context.run(self.collate, samples)

    def __call__(self, samples: Any) -> Any:
        batch, options = self.collate_only(samples), {}
        if _WILL_FOLLOW.get() is self.transform:
            return batch
        if self.takes_generator:
            options["generator"] = torch.Generator().manual_seed(draw_seed(None))
        return call_user(self.transform, batch, **options)


class CollateRagged:
    """A loader's default `collate_fn`, if a field varies in shape. Only the loaders that copy it
    call it, such as Accelerate's, which `default_collate` would fail in."""

    def __init__(self, flat: FlatDataset) -> None:
        self._flat = flat

    def __call__(self, samples: Any) -> Any:
        flat, contents = self._flat, self._flat.contents[0]
        if not flat.untouched or not flat.varies:
            return collate_ragged(samples)
        columns = zip(columns_of(contents.structure, samples), flat.varies, strict=True)
        convert: Any = default_convert  # for the samples of `numpy=True`
        stacks: list[Any] = [
            Ragged(convert(values)) if varies else Collector(values, len(values), private)
            for values, varies in columns
        ]
        return batch_of(contents.structure, stacks)


class Planned(NamedTuple):
    job: Job
    batch: Batch
    generator: torch.Generator | None
    seconds: float


class Stages:
    def __init__(self, dataset: Any, flat: FlatDataset | None, collate: Any, batched: bool) -> None:
        """Without `flat`, the dataset is not h5feed's, and is fetched as a DataLoader would."""
        self.dataset, self.flat, self._batched = dataset, flat, batched
        self.last = collate if isinstance(collate, CollateAndTransform) else None
        self.collate: Collate = self.last.collate if self.last else collate
        if isinstance(self.collate, CollateRagged) and flat:
            self.collate = default_collate
        if self.last and self.collate is not default_collate:
            self.collate = self.last.collate_only

    @property
    def run_anywhere(self) -> bool:
        """False if a dataset's `transform` or a `collate_fn` ties the last stages to one thread."""
        return self.collate is default_collate and self.flat is not None and self.flat.untouched

    @property
    def is_random(self) -> bool:
        """Whether a field has a random transform, or the `batch_transform` takes a generator."""
        return bool((self.flat and self.flat.draws) or (self.last and self.last.takes_generator))

    def plan(self, job: Job, allocate: Allocate) -> Planned:
        assert self.flat is not None
        start = perf_counter()
        if not self.flat.may_draw:
            generator, batch = None, Batch(self.flat, job.indices, allocate)
        else:
            generator = job.generator("fields")
            batch = with_generator(generator, Batch, self.flat, job.indices, allocate)
        return Planned(job, batch, generator, perf_counter() - start)

    def read(self, planned: Planned) -> None:
        """Waits for the reads, and runs the fields' transforms."""
        finish = planned.batch.finish
        finish() if planned.generator is None else with_generator(planned.generator, finish)

    def finish(self, planned: Planned) -> tuple[Any, Cost]:
        self.read(planned)
        batch, start = planned.batch, perf_counter()
        result = batch.collated(self.collate)
        collating = perf_counter() - start - batch.sample_seconds
        last = 0.0
        if self.last:
            result, last = self._transform(planned.job, result, batch.call)
        bytes_read, reading = batch.reads.cost()
        transforming = batch.field_seconds + batch.sample_seconds
        seconds = (planned.seconds, reading, transforming, collating, last)
        return result, Cost(batch.size, bytes_read, size_of(result), *seconds)

    def _transform(self, job: Job, batch: Any, call: Callable[..., Any]) -> tuple[Any, float]:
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
        if self.flat:
            return self.finish(self.plan(job, allocate))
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

        result, last = self._transform(job, result, call)
        count = len(job.indices) if self._batched and hasattr(job.indices, "__len__") else 1
        return result, Cost(count, 0, size_of(result), 0.0, reading, 0.0, collating, last)
