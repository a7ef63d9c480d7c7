"""A shuffle that keeps reads close together."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.random import RandomState
from torch import distributed
from torch.utils.data import DistributedSampler

from ...layout.selection import Integers, counting
from ...read import buffers
from ...samples.blocks import FEW_SAMPLES
from ..frameworks import in_accelerate
from .blocks import find_blocks

_FEW_BLOCKS = 16


def _positive(value: int | None, argument: str) -> int | None:
    if value is not None and not 1 <= operator.index(value) <= 2**40:
        raise ValueError(f"`{argument}` must be from 1 to 2**40, not {value}.")
    return value


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class _Indices(Iterator[int]):
    """One epoch. It begins at the first index, because a DataLoader with workers makes an iterator
    that it never uses. torchdata saves its state along with the sampler's."""

    def __init__(self, sampler: BlockShuffleSampler) -> None:
        self._sampler, self._indices = sampler, iter(list[int]())
        self.epoch: int | None = None
        self._given, self.ended = 0, False

    def _go_to(self, epoch: int, given: int) -> None:
        buffers = self._sampler._buffers_from(epoch, given)
        self._indices = itertools.chain.from_iterable(buffer.tolist() for buffer in buffers)
        self.epoch, self._given = epoch, given

    def __next__(self) -> int:
        if self.epoch is None:
            self._go_to(*self._sampler._begin_epoch())
        for index in self._indices:
            self._given += 1
            return index
        self.ended = True
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "given": self._given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["epoch"] is not None:
            self._sampler._loaded = None
            self._go_to(state["epoch"], state["given"])


class BlockShuffleSampler(DistributedSampler[int]):
    """Shuffles blocks of neighbouring rows, and then the rows of a few blocks together.

    It is for compressed chunks, spinning disks and network file systems. The order changes from
    epoch to epoch, until `set_epoch` fixes it.

    Args:
        ds: The dataset, or a `Subset` or `ConcatDataset` of such.
        block_size: The samples in a block. By default, a block is the rows of one chunk, or
            the patches that start in one.
        buffer_blocks: How many blocks are mixed. The default fills at most half the chunk cache.
        seed: Must be the same on every rank.
        num_replicas: By default, the size of the process group, even one that is made later, or 1.
        rank: By default, this process's rank in the group, or 0 without one.
    """

    _follows_group = False
    _loaded: dict[str, Any] | None = None  # the position that the next epoch starts from
    _latest: _Indices | None = None

    def __init__(
        self,
        ds: Any,
        *,
        block_size: int | None = None,
        buffer_blocks: int | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self._follows_group = num_replicas is None and rank is None
        if not _has_group():
            if num_replicas not in (None, 1) and rank is None:
                raise ValueError("There is no process group, so `num_replicas` needs a `rank`.")
            num_replicas, rank = 1 if num_replicas is None else num_replicas, rank or 0
        super().__init__(ds, num_replicas, rank, shuffle=True, seed=operator.index(seed))
        self._order, self._bounds, block_bytes = find_blocks(
            ds, _positive(block_size, "block_size")
        )
        self.block_size = block_size or int(np.diff(self._bounds).max(initial=1))
        # Half, because batches that are read ahead straddle two buffers.
        fitting = buffers.cache_budget() // 2 // max(block_bytes, 1)
        default = max(min(fitting, max(_FEW_BLOCKS, FEW_SAMPLES // self.block_size)), 1)
        self.buffer_blocks = _positive(buffer_blocks, "buffer_blocks") or default
        self._advances = True

    def _follow_group(self) -> None:
        """Takes the ranks from the process group, which may have been made after this sampler."""
        if not _has_group():
            return
        if not self._follows_group:
            if self.num_replicas > 1 and distributed.get_world_size() > 1 and in_accelerate():
                raise ValueError(
                    "Accelerate divides the batches among the ranks itself, so this sampler's "
                    f"`num_replicas={self.num_replicas}` would leave most of the data out. Leave "
                    "out `num_replicas` and `rank`."
                )
            return
        ranks = distributed.get_world_size(), distributed.get_rank()
        self.num_replicas, self.rank = (1, 0) if in_accelerate() else ranks
        self.num_samples = -(-int(self._bounds[-1]) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __len__(self) -> int:
        self._follow_group()
        return self.num_samples

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._advances = epoch, False

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its indices the latest iterator has given."""
        position = self._loaded
        if self._latest and self._latest.epoch is not None and not self._latest.ended:
            position = self._latest.state_dict()
        return {"epoch": self.epoch, "advances": self._advances, "position": position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iterator continue from there."""
        self.epoch, self._advances = int(state["epoch"]), bool(state["advances"])
        self._loaded, self._latest = state["position"], None

    def __iter__(self) -> Iterator[int]:
        self._latest = _Indices(self)
        return self._latest

    def _begin_epoch(self) -> tuple[int, int]:
        """The epoch to give, and how many of its indices to skip."""
        loaded, self._loaded = self._loaded, None
        if loaded and (self._advances or loaded["epoch"] == self.epoch):
            return loaded["epoch"], loaded["given"]
        self.epoch += self._advances
        return self.epoch - self._advances, 0

    def buffers(self) -> Iterator[Integers]:
        """The indices of one epoch, a buffer at a time."""
        yield from self._buffers_from(*self._begin_epoch())

    def _buffers_from(self, epoch: int, skipped: int) -> Iterator[Integers]:
        for buffer in self._buffers(epoch):
            if skipped < len(buffer):
                yield buffer[skipped:]
            skipped = max(skipped - len(buffer), 0)

    def _buffers(self, epoch: int) -> Iterator[Integers]:
        self._follow_group()
        return self._buffers_of_ranks(epoch, self.num_replicas, [self.rank])

    def _on_all_ranks(self, world: int) -> Integers:
        """The next epoch's indices for each of so many ranks in turn."""
        buffers = self._buffers_of_ranks(self._begin_epoch()[0], world, range(world))
        return np.concatenate([np.zeros(0, np.int64), *buffers])

    def _buffers_of_ranks(self, epoch: int, world: int, ranks: Iterable[int]) -> Iterator[Integers]:
        seed, length = [*divmod(self.seed % 2**64, 2**32), epoch % 2**32], int(self._bounds[-1])
        # NumPy keeps this generator's stream fixed, so a saved position means the same later.
        blocks = RandomState(seed).permutation(len(self._bounds) - 1)
        # Each rank takes one stretch of the shuffled blocks. Padding wraps round to their start.
        all_starts, all_sizes = (
            np.tile(x[blocks], 2) for x in (self._bounds, np.diff(self._bounds))
        )
        ends, share = np.cumsum(all_sizes), -(-length // world)
        for rank in ranks if length else ():
            first = rank * share % length
            own = slice(ends.searchsorted(first), ends.searchsorted(first + share) + 1)
            starts, sizes, begins = all_starts[own], all_sizes[own], ends[own] - all_sizes[own]
            low, high = (np.clip(edge - begins, 0, sizes) for edge in (first, first + share))
            starts, sizes = (starts + low)[high > low], (high - low)[high > low]
            random = RandomState([*seed, rank])
            for i in range(0, len(starts), self.buffer_blocks):
                these = slice(i, i + self.buffer_blocks)
                buffer = random.permutation(
                    starts[these].repeat(sizes[these]) + counting(sizes[these])
                )
                yield buffer if self._order is None else self._order(buffer)
