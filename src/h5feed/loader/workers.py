"""Runs batches in a DataLoader: in its workers, or for a dataset that is not h5feed's."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..dataset import memory
from ..dataset.batch import Batch, FlatDataset
from ..dataset.flatten import flatten
from ..errors import is_interrupt
from .order import Order
from .rng import generator_at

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

    def __init__(self, loader: DataLoader[Any], flat: FlatDataset) -> None:
        self.dataset, self.flat = loader.dataset, flat
        self.collate, self.init = loader.collate_fn, loader.worker_init_fn

    def __getitem__(self, indices: Any) -> Any:
        allocate = memory.shared if self.flat.stacks_for(self.collate) else memory.private
        return Batch(self.flat, indices, allocate).collated(self.collate)


def _start_worker(number: int) -> None:
    """Shows the user's own dataset to their code, as a DataLoader would."""
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _WorkerDataset)
    stand_in = info.dataset
    object.__setattr__(info, "dataset", stand_in.dataset)
    if stand_in.init is not None:
        stand_in.init(number)  # which may change the dataset
        stand_in.flat = flatten(stand_in.dataset) or stand_in.flat


def _unchanged(batch: Any) -> Any:
    return batch


class Workers:
    """An inner DataLoader, which samples from the order of the current epoch. Its workers may be
    persistent, and then serve many epochs."""

    def __init__(self, loader: DataLoader[Any], flat: FlatDataset | None) -> None:
        self._options = {name: getattr(loader, name) for name in _PASSED_ON}
        self._options["collate_fn"] = _unchanged if flat else loader.collate_fn
        self._options["worker_init_fn"] = _start_worker if flat else loader.worker_init_fn
        self._dataset = _WorkerDataset(loader, flat) if flat else loader.dataset
        self._sampler = _OrderSampler()
        if flat or loader.batch_sampler is None:
            self._options |= {"batch_size": None, "sampler": self._sampler}
        else:
            self._options["batch_sampler"] = self._sampler
        self._loader: DataLoader[Any] | None = None
        self.in_order: bool = loader.in_order

    def start(self, order: Order, seeds: torch.Generator | None) -> Iterator[Any]:
        # Persistent workers are not used again if their start is interrupted.
        loader, self._loader = self._loader, None
        loader = DataLoader(self._dataset, **self._options) if loader is None else loader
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

    def __init__(self, workers: Workers, order: Order, seeds: torch.Generator | None) -> None:
        self._workers, self._order = workers, order
        self._seeds = (seeds or torch.default_generator).get_state()
        self._batches = workers.start(order, seeds)
        self._next: int | None = order.position  # the batch that it will give, if that is known

    def take(self, number: int) -> Any:
        if self._next != number and self._workers.in_order:
            self._batches = iter(())
            self._batches = self._workers.start(self._order, generator_at(self._seeds))
        self._next = None
        try:
            batch = next(self._batches)
        except BaseException as error:
            if is_interrupt(error) or not self.failed(error):
                self._workers.discard()
            else:
                self._next = number + 1
            raise
        self._next = number + 1
        return batch

    def failed(self, error: BaseException) -> bool:
        # These are torch's own complaints, about a timeout or a dead worker.
        return not (type(error) is RuntimeError and str(error).startswith("DataLoader "))
