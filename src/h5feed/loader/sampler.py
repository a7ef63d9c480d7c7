"""A shuffle that keeps reads close together."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import RandomState
from torch import distributed
from torch.utils.data import DistributedSampler

from ..dataset.array_field import ArrayField
from ..dataset.batch import FlatDataset
from ..dataset.contents import Contents
from ..dataset.datasets import FileDataset
from ..dataset.flatten import flatten
from ..index.samples import RowIndex
from ..layout.layout import Encoding
from ..layout.selection import Integers, counting
from ..read import buffers
from ..read.table import ENCODING, LayoutTable

_BLOCK_BYTES = 1 << 20  # where there are no chunks: enough to make a seek worth while
_BLOCK_SAMPLES = 64  # where nothing is known of the layout
_FEW_BLOCKS = 16
_FEW_SAMPLES = 1024
_DECODING_COST = 16  # against copying


def _row_bytes(table: LayoutTable, entry: int) -> int:
    return math.prod(table.shape(entry)[1:]) * table.encoding(entry).dtype.itemsize


def _cost_of_a_byte(encoding: Encoding) -> int:
    return _DECODING_COST if encoding.filters and not encoding.zipped else 1


def _even_bounds(length: int, size: int | None) -> Integers:
    return np.append(np.arange(0, length, size or _BLOCK_SAMPLES), length)


def _blocks(contents: Contents, size: int | None) -> tuple[Integers, int]:
    """The samples at which blocks start and end, and the bytes that a block decodes to."""
    index, fields = contents.index, contents.fields
    if not isinstance(index, RowIndex):
        return _even_bounds(index.length, size), 0
    # A saved state continues this order, so what decides it can never change. That is why caching
    # variable-length values makes no difference here, and nor does the compression of an npz.
    tables = [
        field.stored if field.stored.has_objects else field.table
        for field in fields
        if isinstance(field, ArrayField) and field.by_row
    ]
    longest = int(index.lengths.argmax())
    row_bytes = max(sum(_row_bytes(table, longest) for table in set(tables)), 1)
    # The field that costs most to read decides.
    leader = max(
        tables,
        key=lambda t: _row_bytes(t, longest) * _cost_of_a_byte(t.encoding(longest)),
    )
    plain = min(max(_BLOCK_BYTES // row_bytes, 1), _FEW_SAMPLES)
    chunks = np.array(
        [encoding.chunks[0] if encoding.chunks else plain for encoding in leader.encodings]
    )
    rows = chunks[leader.arrays[:, ENCODING]]
    decoded = int(min(max(rows.max(), (size or 0) * index.stride), index.lengths.max()))
    bounds = index.bounds_by_samples(size) if size else index.bounds_by_rows(rows)
    return bounds, decoded * row_bytes


def _samples_before(flat: FlatDataset, length: int, positions: Integers) -> Integers:
    """How many samples lie before each position. It bisects, so that no `range` is expanded."""
    low, high = np.zeros_like(positions), np.full_like(positions, length)
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        before = (middle < high) & (flat.positions(np.minimum(middle, length - 1)) < positions)
        low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
    return low


def _arrange(dataset: Any, size: int | None) -> tuple[Integers | None, Integers, int]:
    """Returns the samples in the order in which they are stored, or None if they already are in
    that order. The other two results are those of `_blocks`, for the samples in that order."""
    flat, length = flatten(dataset, overridden_too=True), len(dataset)
    if flat and isinstance(dataset, FileDataset):
        if length == flat.contents[0].index.length:
            return None, *_blocks(flat.contents[0], size)
        flat = None
    if flat is None or not length:
        return None, _even_bounds(length, size), 0
    order, samples_before = None, functools.partial(_samples_before, flat, length)
    if not flat.in_order:
        positions = flat.positions(np.arange(length))
        order = np.argsort(positions, kind="stable")
        samples_before = positions[order].searchsorted  # type: ignore[assignment]
    used = np.flatnonzero(np.diff(samples_before(flat.firsts))).tolist()
    blocks = [_blocks(flat.contents[number], size) for number in used]
    bounds = [flat.firsts[number] + each for number, (each, _) in zip(used, blocks, strict=True)]
    return order, np.unique(samples_before(np.concatenate(bounds))), max(n for _, n in blocks)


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
        block_size: The samples in a block. By default, a block is the rows of one chunk.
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
        self._order, self._bounds, block_bytes = _arrange(ds, _positive(block_size, "block_size"))
        self.block_size = block_size or int(np.diff(self._bounds).max(initial=1))
        # Half, because batches that are read ahead straddle two buffers.
        fitting = buffers.cache_budget() // 2 // max(block_bytes, 1)
        default = max(min(fitting, max(_FEW_BLOCKS, _FEW_SAMPLES // self.block_size)), 1)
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
            yield buffer if self._order is None else self._order[buffer]
