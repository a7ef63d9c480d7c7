"""Times loaders against one another."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

_MOST_PERMUTED = 1 << 24


class Shuffle:
    """A batch sampler that stops at a deadline, and later goes on through the same permutation."""

    def __init__(self, length: int, batch_size: int, as_lists: bool = True, seed: int = 0) -> None:
        self._length, self._size, self._as_lists = length, min(batch_size, length), as_lists
        self._generator = torch.Generator().manual_seed(seed)
        self.latest = self._left = np.empty(0, np.int64)
        self.deadline = math.inf
        self.most_samples = math.inf

    def __iter__(self) -> Iterator[Any]:
        samples = 0
        while not samples or (time.perf_counter() < self.deadline and samples < self.most_samples):
            if len(self._left) < self._size:
                self._left = self._draw().numpy()
            self.latest, self._left = self._left[: self._size], self._left[self._size :]
            samples += self._size
            yield self.latest.tolist() if self._as_lists else self.latest

    def _draw(self) -> torch.Tensor:
        if self._length > _MOST_PERMUTED:
            return torch.randint(self._length, (_MOST_PERMUTED,), generator=self._generator)
        return torch.randperm(self._length, generator=self._generator)


def stock(dataset: Any, batch_size: int, workers: int) -> DataLoader[Any]:
    """A stock DataLoader. Its workers persist, so that only the first run has to start them."""
    order = Shuffle(len(dataset), batch_size)
    return DataLoader(
        dataset, batch_sampler=order, num_workers=workers, persistent_workers=workers > 0
    )


class Run(NamedTuple):
    samples: int
    seconds: float
    first_batch: float  # in seconds

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


def limited(loader: Iterable[Any], seconds: float, most_samples: float) -> Iterator[Any]:
    """Batches for about so long. Without a `Shuffle`, a loader runs whole epochs."""
    deadline, samples = time.perf_counter() + seconds, 0
    for order in (getattr(loader, name, None) for name in ("sampler", "batch_sampler")):
        if isinstance(order, Shuffle):
            order.deadline, order.most_samples = deadline, most_samples
    while not samples or (time.perf_counter() < deadline and samples < most_samples):
        for batch in loader:
            samples += len(batch[0])
            yield batch


def run(loader: Iterable[Any], seconds: float, most_samples: float = math.inf) -> Run:
    """The clock starts before the iterator does, so nothing that was read ahead comes free."""
    samples, first, start = 0, 0.0, time.perf_counter()
    for batch in limited(loader, seconds, most_samples):
        first = first or time.perf_counter() - start
        samples += len(batch[0])
    return Run(samples, time.perf_counter() - start, first)


def summary(runs: Sequence[Run]) -> dict[str, float]:
    rates = [each.rate for each in runs]
    return {
        "samples_per_second": statistics.median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "first_batch_seconds": statistics.median(each.first_batch for each in runs),
    }
