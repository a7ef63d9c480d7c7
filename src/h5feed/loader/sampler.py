"""A shuffle that keeps reads close together."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import RandomState
from torch import distributed
from torch.utils.data import DistributedSampler

from ..layout.selection import Integers, counting
from ..read import buffers
from .blocks import FEW_SAMPLES, find_blocks

_FEW_BLOCKS = 16


def _positive(value: int | None, argument: str) -> int | None:
    if value is not None and not 1 <= operator.index(value) <= 2**40:
        raise ValueError(f"`{argument}` must be from 1 to 2**40, not {value}.")
    return value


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
        num_replicas: By default, the size of the process group, or 1 without one.
        rank: By default, this process's rank in the group, or 0 without one.
    """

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
        if not (distributed.is_available() and distributed.is_initialized()):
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

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._advances = epoch, False

    def __iter__(self) -> Iterator[int]:
        # A generator, because a DataLoader with workers makes an iterator that it never uses.
        for buffer in self.buffers():
            yield from buffer.tolist()

    def buffers(self) -> Iterator[Integers]:
        """The indices of one epoch, a buffer at a time."""
        seed = [*divmod(self.seed % 2**64, 2**32), self.epoch % 2**32]
        self.epoch += self._advances
        if not self.num_samples:
            return
        # NumPy keeps this generator's stream fixed, so a saved position means the same later.
        blocks = RandomState(seed).permutation(len(self._bounds) - 1)
        starts, sizes = self._bounds[blocks], np.diff(self._bounds)[blocks]
        # Each rank takes one stretch of the shuffled blocks. Padding wraps round to their start.
        first = self.rank * self.num_samples % int(self._bounds[-1])
        starts, sizes = np.tile(starts, 2), np.tile(sizes, 2)
        begins = np.cumsum(sizes) - sizes
        low, high = (np.clip(edge - begins, 0, sizes) for edge in (first, first + self.num_samples))
        starts, sizes = (starts + low)[high > low], (high - low)[high > low]
        random = RandomState([*seed, self.rank])
        for i in range(0, len(starts), self.buffer_blocks):
            these = slice(i, i + self.buffer_blocks)
            buffer = random.permutation(starts[these].repeat(sizes[these]) + counting(sizes[these]))
            yield buffer if self._order is None else self._order(buffer)
