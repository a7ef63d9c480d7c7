"""The batches of indices that common samplers give, without a Python int for each sample."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from ...layout.selection import Integers
from ...read import buffers
from ..seeds import draw_seed
from .rng import DrawingFrom
from .sampler import BlockShuffleSampler

_RUN = 1 << 16
_COPIED = 1 << 12  # indices that are copied at a time


def _in_order(sampler: SequentialSampler) -> Iterator[Integers]:
    length = len(sampler)
    for start in range(0, length, _RUN):
        yield np.arange(start, min(start + _RUN, length))


def _shuffled(sampler: RandomSampler) -> Iterator[Integers]:
    """Draws exactly what `RandomSampler` does."""
    generator = sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    length = len(sampler)
    order = buffers.empty((length,), np.dtype(np.int32 if length < 2**31 else np.int64))
    yield torch.randperm(length, generator=generator, out=torch.from_numpy(order)).numpy()
    if sampler.generator is not None:  # torch draws a second permutation, and does not use it
        torch.randperm(length, generator=generator, out=torch.from_numpy(order))


@functools.cache
def _shuffles_as_known() -> bool:
    """Whether this version of torch shuffles as `_shuffled` does. If not, its sampler is used."""

    def trial(run: Any, has_generator: bool) -> Any:
        source = torch.Generator().manual_seed(0)
        with DrawingFrom(source):
            sampler = RandomSampler(range(9), generator=source if has_generator else None)
            order = [i for part in run(sampler) for i in np.ravel(part).tolist()]
        return order, source.get_state().tolist()

    return all(trial(iter, each) == trial(_shuffled, each) for each in (False, True))


def _runs(sampler: Any) -> Iterator[Integers] | None:
    kind = type(sampler)
    if kind is SequentialSampler:
        return _in_order(sampler)
    if kind is BlockShuffleSampler:
        return BlockShuffleSampler.buffers(sampler)
    if kind is RandomSampler and torch.empty(0).is_cpu:
        plain = not sampler.replacement and len(sampler) == len(sampler.data_source)
        return _shuffled(sampler) if plain and _shuffles_as_known() else None
    return None


def _cut(runs: Iterator[Integers], size: int, drop_last: bool) -> Iterator[Integers]:
    rest = np.empty(0, np.int64)
    for run in runs:
        run = np.concatenate([rest, run]) if len(rest) else run
        whole = len(run) - len(run) % size
        # Copies, because a run's memory may be written to again.
        step = max(_COPIED // size, 1) * size
        for start in range(0, whole, step):
            yield from run[start : min(start + step, whole)].astype(np.int64).reshape(-1, size)
        rest = run[whole:].astype(np.int64)
    if len(rest) and not drop_last:
        yield rest


def _copied(batch: Any) -> Any:
    return np.asarray(batch).copy() if hasattr(batch, "__array__") else list(batch)


def index_batches(batch_sampler: Iterable[Any]) -> Iterator[Any]:
    """Equal to `iter(batch_sampler)`, but the batches may be arrays."""
    if type(batch_sampler) is BatchSampler and (runs := _runs(batch_sampler.sampler)):
        return _cut(runs, batch_sampler.batch_size, batch_sampler.drop_last)
    # A sampler may refill one list, and these are kept while later ones are drawn.
    return map(_copied, batch_sampler)
