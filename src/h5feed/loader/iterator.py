"""What `iter(loader)` returns."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Protocol

from ..errors import is_interrupt
from ..storage.fork import generation
from .order.order import NoBatch, Order
from .stats import NO_COST, Cost, Meter, cost_outside_the_core, count_samples, size_of


class Executor(Protocol):
    """Runs the batches of an order ahead of time: on threads, or in a DataLoader's workers."""

    holds_transforms_back: (
        bool  # whether some cannot run ahead, because they use a global generator
    )

    def take(self, number: int) -> tuple[Any, Cost]:
        """After an interrupt, it is asked for the same batch again."""

    def failed(self, error: Exception) -> bool:
        """Whether an error from `take` was that batch's own, so that the next batch follows."""


class LoaderIterator:
    """The position moves in one step, as a batch is returned. So an interrupt at any other moment
    loses nothing: the next call gives the same batch, and `state_dict` still points at it."""

    def __init__(self, order: Order, executor: Executor, sampler: Any, meter: Meter) -> None:
        self._order, self._sampler, self._born = order, sampler, generation()
        self._executor: Executor | None = executor
        self._meter = meter

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if self._born != generation():
            raise RuntimeError("An iterator does not survive a fork. Call `iter` in the child.")
        order, number, start = self._order, self._order.position, perf_counter()
        if number >= order.next_count:
            order.count()
        if isinstance(end := order[number], NoBatch):
            if end.error:
                order.position += 1
                raise end.error
            if self._executor is not None:
                self._meter.add(start, order.seconds, NO_COST)
            order.delivered, self._executor = number, None  # dropping it ends its threads
            raise StopIteration
        assert self._executor is not None
        try:
            batch, cost = self._executor.take(number)
        except Exception as error:
            if not is_interrupt(error) and self._executor.failed(error):
                order.position += 1
            if isinstance(error, StopIteration):
                raise RuntimeError("The dataset raised StopIteration in mid-epoch.") from error
            raise
        self._meter.held_back = self._executor.holds_transforms_back
        self._meter.add(start, order.seconds, cost)
        # Python handles signals only at calls and loops, and there are none from here on.
        order.position = order.delivered = number + 1
        return batch


class MeteredIterator:
    """torch's own iterator over an iterable dataset, whose stages cannot be told apart."""

    def __init__(self, batches: Any, meter: Meter) -> None:
        self._batches, self._meter = batches, meter

    def __iter__(self) -> MeteredIterator:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        start = perf_counter()
        batch = next(self._batches)
        cost = cost_outside_the_core(count_samples(batch), size_of(batch), perf_counter() - start)
        self._meter.add(start, 0.0, cost)
        return batch
