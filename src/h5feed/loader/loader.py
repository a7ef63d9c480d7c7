"""A DataLoader that reads whole batches, and can be resumed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..dataset.concatenation import require_one_meaning
from ..dataset.wrappers import part_of
from .frameworks import CollateAndTransform, CollateRagged, EpochNote, LateIterator, unwatched
from .iterator import Executor, LoaderIterator, MeteredIterator
from .order.order import Order
from .order.rng import GlobalState, SamplerState
from .order.saved import LoaderState, Progress
from .order.state import batch_source, fit_state, is_iterable, make_state, rank_and_world
from .seeds import draw_seed, generator_at, next_seed
from .stages import Stages
from .stats import LoaderStats, Meter
from .threads import ThreadExecutor, can_pin
from .workers import WorkerExecutor, Workers


class Loader(DataLoader[Any]):
    """Yields the same batches as a `DataLoader` with the same arguments, faster.

    With `num_workers=0`, `num_threads` threads each read `prefetch_factor` batches ahead. By
    default, there is one for each further core that this rank may use: from 1 to 7. The thread
    that iterates reads while it would wait, and runs the sampler, the dataset's `transform`
    and `collate_fn`.

    `batch_transform` is called on each collated batch, and its result is the batch. If it has a
    `generator` parameter, it gets a `torch.Generator` that is seeded for that batch. It runs ahead
    of the training loop, as the fields' transforms do, on several threads or in the workers. One
    that uses a global random generator runs as it would in a `DataLoader` instead.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        num_threads: int | None = None,
        batch_transform: Callable[..., Any] | None = None,
    ) -> None:
        for name, value in (("num_threads", num_threads), ("prefetch_factor", prefetch_factor)):
            if value is not None and operator.index(value) < 0:
                raise ValueError(f"`{name}` must not be negative, and is {value}.")
        if inner := part_of(dataset, overridden_too=True):
            require_one_meaning([(x._plan, x.transform is not None) for x in inner.datasets])
        part = (
            part_of(dataset)
            if collate_fn is None and (batch_size or batch_sampler is not None)
            else None
        )
        if part and part.program.ragged:
            collate_fn = CollateRagged(part)
        unwatched(super().__init__)(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            # Libraries copy this attribute into a plain DataLoader, which refuses it otherwise.
            prefetch_factor=prefetch_factor if num_workers else None,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.num_threads = num_threads
        if batch_transform is None and isinstance(collate_fn, CollateAndTransform):
            batch_transform = collate_fn.transform  # it comes from a loader that is being rebuilt
        self.batch_transform = batch_transform
        self._ahead = prefetch_factor
        self._workers: Workers | None = None  # they are kept only if they are persistent
        self._order: Order | None = None
        self._loaded: Progress | None = None  # for the next epoch, whose seed is already drawn
        self._loaded_epochs: list[int] = []  # what `_epochs` gave just after loading
        self._note = EpochNote()
        if sampler is None and batch_sampler is None:
            vars(self.sampler)["set_epoch"] = self._note
        self._global = GlobalState()
        self._meter: Meter | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps `batch_transform` inside `collate_fn` too. `CollateAndTransform` says why."""
        if name == "batch_transform" and value is not None and not callable(value):
            raise TypeError(f"`batch_transform` must be a function of one batch, not {value!r}.")
        unwatched(super().__setattr__)(name, value)
        if name in ("collate_fn", "batch_transform") and "batch_transform" in vars(self):
            collate, transform = self.collate_fn, self.batch_transform
            collate = collate.collate if isinstance(collate, CollateAndTransform) else collate
            both = collate if transform is None else CollateAndTransform(collate, transform)
            vars(self)["collate_fn"] = both
            self._workers = None  # persistent ones would keep the old functions

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_order": None, "_meter": None}

    def _epochs(self) -> list[int]:
        """The epochs that the samplers have been set to."""
        heard = self._note.epoch
        return SamplerState(self).epochs() + ([] if heard is None else [heard])

    def __iter__(self) -> Any:
        if is_iterable(self):
            batches = super().__iter__()
            self._meter = Meter(self.num_workers, fallback=False)
            return MeteredIterator(batches, self._meter)
        if self._loaded_epochs:
            return LateIterator(self._begin, self._index_sampler)
        return self._begin()

    def _begin(self) -> LoaderIterator:
        if self._loaded and any(map(operator.gt, self._epochs(), self._loaded_epochs)):
            self._loaded = None  # the trainer has left that epoch unfinished
        part = None if self.batch_sampler is None else part_of(self.dataset)
        stages = Stages(self.dataset, part, self.collate_fn, self.batch_sampler is not None)
        if inner := part or part_of(self.dataset, overridden_too=True):
            inner.program.tend_stagings()  # here, because workers come and go

        self._global.review()
        # A DataLoader draws a seed for its workers, even if it has none. It is the epoch's seed.
        seeds = self.generator or self._global.generator
        if self._loaded is not None:
            seeds = generator_at((seeds or torch.default_generator).get_state())
        samplers, seed = SamplerState(self), next_seed(seeds)
        if self._workers and stages.is_random:
            draw_seed(seeds)  # a DataLoader would not, but the draws must not depend on the workers
        elif self._workers:  # the user's own functions may still call a built-in transform
            seed += self._workers.epochs
        start = batch_source(self, samplers, self._loaded, as_arrays=part is not None)
        rank = rank_and_world(samplers)[0]
        order = Order(start, samplers, self._global, self._loaded, seed, rank)
        executor: Executor
        if part and not self.num_workers:
            order.open()
            draw_seed(seeds)
            pin = self.pin_memory and can_pin()
            executor = ThreadExecutor(stages, order, self.num_threads, self._ahead, pin)
        else:
            workers = self._workers or Workers(self, stages)
            self._workers = workers if self.persistent_workers else None
            executor = WorkerExecutor(workers, order, seeds)
        meter = Meter(
            self.num_workers, bool(part and any(x.falls_back for x in part.program.readings))
        )
        iterator = LoaderIterator(order, executor, self._index_sampler, meter)
        # This comes last, so that an interrupt in this method leaves a loaded position in place.
        self._order, self._loaded, self._loaded_epochs, self._meter = order, None, [], meter
        return iterator

    def stats(self) -> LoaderStats:
        """What the latest iterator has done. Printed, it names the bottleneck and the remedy."""
        part = part_of(self.dataset, overridden_too=True)
        each = [stage.progress() for stage in (part.program.stagings if part else ())]
        staging = sum(done for done, _ in each), sum(total for _, total in each)
        return (self._meter or Meter(0, fallback=False)).stats(staging)

    def _draws(self) -> bool:
        """Whether the epoch's seed may be of use to any transform."""
        part = part_of(self.dataset, overridden_too=True)
        return self.batch_transform is not None or bool(
            part
            and (part.program.runs_transforms or any(x.transforms for x in part.program.readings))
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the latest iterator delivered, on this rank."""
        samplers, order = SamplerState(self), self._order
        progress = self._loaded
        if order and not order.finished():
            progress = order.saved_by_sampler() or order.saved()
        elif self._workers and not self._workers.stages.is_random:  # they draw no second seed
            progress = Progress()
        now = samplers.snapshot(self._global)
        if progress and progress.drawing:
            now["epochs"] = progress.drawing["epochs"]
            # A private copy of the global generator is no use if the training loop draws from it.
            left = order.left_global if order else None
            shared = left is not None and not torch.equal(left, now["global"])
            steps = (progress.opening, progress.drawing)
            unused = all(step is None or step["global"] is None for step in steps)
            if shared or (unused and not self._draws()):
                now["global"] = None
        return replace(
            make_state(self, samplers, now, progress), heard_epoch=self._note.epoch
        ).to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iterator continue from a state, without reading what came before."""
        samplers = SamplerState(self)
        loaded = LoaderState.from_dict(state)
        now, progress = fit_state(loaded, self, samplers)
        if now:
            samplers.restore(now)
        self._order, self._workers, self._loaded = None, None, progress
        self._note.epoch = loaded.heard_epoch if now else None
        self._loaded_epochs = self._epochs()
        self._global = GlobalState(now["global"] if now else None)
        self._global.review()
