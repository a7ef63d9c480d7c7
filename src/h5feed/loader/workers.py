"""Runs batches in a DataLoader: in its workers, or for a dataset that is not h5feed's."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..batch import memory
from ..dataset.wrappers import part_of
from ..errors import is_interrupt
from ..storage import limits
from .order.order import Order
from .seeds import Job, generator_at
from .stages import Stages
from .stats import Cost
from .transport import Receiver, Sender

# What the inner DataLoader takes over unchanged.
_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)


class _WorkerDataset(Dataset[Any]):
    """Stands in for the user's dataset. Its indices are whole batches."""

    def __init__(self, stages: Stages, init: Any, sender: Sender | None) -> None:
        self.stages, self.init, self.sender = stages, init, sender

    def __getitem__(self, job: Job) -> Any:
        if self.sender is None:
            batch, cost = self.stages.run(job, memory.private)
            return batch, *cost
        batch, cost = self.stages.run(job, self.sender.allocate)
        return self.sender.pack(batch), *cost


def _start_worker(number: int) -> None:
    """Shows the user's own dataset to their code, as a DataLoader would."""
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _WorkerDataset)
    stages, init = info.dataset.stages, info.dataset.init
    object.__setattr__(info, "dataset", stages.dataset)
    if init is not None:
        init(number)  # which may change the dataset
        stages.part = stages.part and (part_of(stages.dataset) or stages.part)


def _unchanged(batch: Any) -> Any:
    return batch


class Workers:
    """An inner DataLoader, which samples from the order of the current epoch. Its workers may be
    persistent, and then serve many epochs."""

    def __init__(self, loader: DataLoader[Any], stages: Stages) -> None:
        self.stages, self._init, self.epochs = stages, loader.worker_init_fn, 0
        self._options = {name: getattr(loader, name) for name in _PASSED_ON}
        self._options |= {"collate_fn": _unchanged, "worker_init_fn": _start_worker}
        self._sampler = _OrderSampler()
        self._loader: DataLoader[Any] | None = None
        self._receiver: Receiver | None = None
        self.in_order: bool = loader.in_order
        samples = getattr(loader.batch_sampler, "batch_size", None)
        if stages.part and loader.prefetch_factor and samples:
            size = max(samples * stages.part.program.sample_bytes * loader.num_workers, 1)
            fitting = max(limits.prefetch_budget() // size, 1)
            self._options["prefetch_factor"] = min(loader.prefetch_factor, fitting)

    def start(self, order: Order, seeds: torch.Generator | None) -> Iterator[Any]:
        # Persistent workers are not used again if their start is interrupted.
        loader, self._loader = self._loader, None
        if loader is None:
            self._receiver = Receiver() if self._options["num_workers"] else None
            sender = self._receiver.sender if self._receiver else None
            dataset = _WorkerDataset(self.stages, self._init, sender)
            loader = DataLoader(dataset, None, sampler=self._sampler, **self._options)
        loader.generator, self._sampler.order = seeds, order
        batches = iter(loader)
        # If the garbage collector freed these queues along with the iterator, the workers would
        # miss the word to stop, and torch would wait five seconds for each.
        weakref.finalize(batches, id, getattr(batches, "_index_queues", None))
        self._loader = loader
        return batches

    def discard(self) -> None:
        self._loader = None


class _OrderSampler:
    order: Order

    def __iter__(self) -> Iterator[Any]:
        self.order.open()
        return self.order.remaining()


class WorkerExecutor:
    """torch's iterator can lose a batch when it is interrupted, and Ctrl-C also ends its workers.
    So after an interrupt it is replaced by a new one, which starts at the order's position."""

    holds_transforms_back = False

    def __init__(self, workers: Workers, order: Order, seeds: torch.Generator | None) -> None:
        self._workers, self._order = workers, order
        self._seeds = (seeds or torch.default_generator).get_state()
        self._batches = workers.start(order, seeds)
        workers.epochs += 1
        self._next: int | None = order.position  # the batch that it will give, if that is known

    def take(self, number: int) -> tuple[Any, Cost]:
        if self._next != number and self._workers.in_order:
            self._batches = iter(())
            self._batches = self._workers.start(self._order, generator_at(self._seeds))
        self._next = None
        try:
            batch, *cost = next(self._batches)
        except BaseException as error:
            if is_interrupt(error) or not self.failed(error):
                self._workers.discard()
            else:
                self._next = number + 1
            raise
        self._next = number + 1
        return batch, tuple(cost)

    def failed(self, error: BaseException) -> bool:
        # These are torch's own complaints, about a timeout or a dead worker.
        return not (type(error) is RuntimeError and str(error).startswith("DataLoader "))
