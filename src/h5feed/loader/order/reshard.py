"""The batches that are left of an epoch, when a run goes on with another batch size or other ranks.

Each such change adds a stretch to the epoch's history. The sampler's own order and that history
decide the rest.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from ...layout.selection import Integers
from .order import Delivered, not_repeated
from .sampler import BlockShuffleSampler
from .saved import Stretch

_BLOCK = 1 << 16


def can_reshard(batch_sampler: Any) -> bool:
    """Whether it is known what every rank was given, whatever their number."""
    if type(batch_sampler) is not BatchSampler:
        return False
    known = (DistributedSampler.__iter__, BlockShuffleSampler.__iter__)
    return type(batch_sampler.sampler).__iter__ in known


def _on_one_rank(sampler: Any) -> Integers:
    clone = copy.copy(sampler)
    clone.num_replicas, clone.rank, clone.drop_last = 1, 0, False
    clone.num_samples = clone.total_size = len(sampler.dataset)
    return np.fromiter(clone, np.int64, clone.num_samples)


def _shares(samples: Integers, world: int, in_blocks: bool) -> Integers:
    """A row for each rank. They are padded with the first samples, as the samplers pad theirs."""
    padded = np.resize(samples, -(-len(samples) // world) * world)
    return padded.reshape(world, -1) if in_blocks else padded.reshape(-1, world).T


def _resharded(sampler: Any, history: Sequence[Stretch]) -> Integers:
    in_blocks, world = isinstance(sampler, BlockShuffleSampler), history[0].world
    rest = sampler._on_all_ranks(world) if in_blocks else _on_one_rank(sampler)
    seen = np.zeros(len(sampler.dataset), bool)
    # While the number of ranks stays the same, each rank goes on with the share that it has.
    shares, start = _shares(rest, world, in_blocks), 0
    for stretch in [*history, Stretch(sampler.num_replicas, 0, 0, None)]:
        if stretch.world != len(shares):
            seen[shares[:, :start]] = True
            rest = rest[~seen[rest]]
            rest = rest[np.sort(np.unique(rest, return_index=True)[1])]  # without the padding
            shares, start = _shares(rest, stretch.world, in_blocks), 0
        given, start = shares[:, start : start + stretch.samples], start + stretch.samples
        if (
            stretch.checksum is not None
            and stretch.checksum != Delivered().after(given[stretch.rank]).checksum
        ):
            raise not_repeated()
    stop = len(rest) // len(shares) if sampler.drop_last else None
    return shares[sampler.rank, start:stop]


def _skip(indices: Iterator[Any], history: Sequence[Stretch], rank: int) -> None:
    for stretch in history:
        skipped, these = Delivered(), itertools.islice(indices, stretch.samples)
        while block := list(itertools.islice(these, _BLOCK)):
            skipped = skipped.after(block)
        if stretch.rank == rank and stretch.checksum not in (None, skipped.checksum):
            raise not_repeated()


def _in_batches(batch_sampler: BatchSampler, indices: Iterable[Any]) -> Iterator[Any]:
    return iter(BatchSampler(indices, batch_sampler.batch_size, batch_sampler.drop_last))


def _in_own_batches(batches: Iterator[Any], history: Sequence[Stretch], rank: int) -> Iterator[Any]:
    """A batch sampler's batches are kept, apart from the one in which the delivered samples end."""
    current: Iterator[Any] = iter(())

    def remember(batch: Iterable[Any]) -> Iterator[Any]:
        nonlocal current
        current = iter(batch)
        return current

    _skip(itertools.chain.from_iterable(map(remember, batches)), history, rank)
    yield from filter(None, [list(current)])
    yield from map(list, batches)


def _in_new_batches(
    batch_sampler: Any, history: Sequence[Stretch], rank: int, world: int
) -> Iterator[Any]:
    if any(stretch.world != world for stretch in history):
        indices = map(int, _resharded(batch_sampler.sampler, history))
    else:
        _skip(indices := iter(batch_sampler.sampler), history, rank)
    yield from _in_batches(batch_sampler, indices)


def rest_of_epoch(
    batch_sampler: Any, history: Sequence[Stretch], rank: int, world: int
) -> Iterator[Any]:
    """It uses the sampler at the same moments as `iter(batch_sampler)` would."""
    if type(batch_sampler) is BatchSampler:
        return _in_new_batches(batch_sampler, history, rank, world)
    return _in_own_batches(iter(batch_sampler), history, rank)


def after_own_state(batch_sampler: Any, own: dict[str, Any], load: Any) -> Iterator[Any]:
    """For samplers that keep their own position. `own` has their states, the batches that they had
    given ahead of delivery, and whether those were their last. `load` takes the states."""
    load(own["states"])
    if type(batch_sampler) is BatchSampler:
        more = () if own["ended"] else batch_sampler.sampler
        ahead = itertools.chain.from_iterable(own["ahead"])
        yield from _in_batches(batch_sampler, itertools.chain(ahead, more))
    else:
        yield from own["ahead"]
        yield from () if own["ended"] else map(copy.copy, batch_sampler)
