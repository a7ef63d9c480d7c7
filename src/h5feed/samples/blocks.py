"""Blocks of samples that lie close together in the files, as `BlockShuffleSampler` takes them.

A saved state continues the order that comes from these blocks, so they can never change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..layout.layout import RAGGED_RECIPES, Recipe
from ..layout.selection import Integers, counting
from ..read.table import Table
from .axes import SampleAxes

_BLOCK_BYTES = 1 << 20  # where there are no chunks: enough to make a seek worth while

_BLOCK_SAMPLES = 64  # where nothing is known of the layout

FEW_SAMPLES = 1024

_DECODING_COST = 16  # against copying

_BY_OFFSETS = (Recipe.SPARSE, *RAGGED_RECIPES)


class Blocks(NamedTuple):
    # Gives the samples at some places in the order of the blocks. None if that is their own order.
    order: Callable[[Integers], Integers] | None
    bounds: Integers  # the places at which blocks start and end
    decoded_bytes: int  # for one block


class StoredArrays(NamedTuple):
    """A field's table, with the axes that samples lie along in each of its encodings."""

    table: Table
    along: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, table: Table, axes: SampleAxes) -> StoredArrays:
        firsts = np.unique(table.encoding_numbers, return_index=True)[1]
        return cls(table, tuple(map(axes.along_in, firsts)))

    def position_bytes(self, entry: int) -> int:
        """The bytes at one position on the sample axes."""
        shape, along = self.table.shape(entry), self.along[self.table.encoding_numbers[entry]]
        extents = (extent for axis, extent in enumerate(shape) if axis not in along)
        return math.prod(extents) * self.table.encoding(entry).dtype.itemsize

    def cost(self, entry: int) -> int:
        encoding = self.table.encoding(entry)
        decodes = encoding.filters and not encoding.zipped
        return self.position_bytes(entry) * (_DECODING_COST if decodes else 1)

    def chunks(self) -> Integers:
        """For each entry, the extents of a chunk on the sample axes. Without chunks they are 0."""
        table = self.table
        extents = [
            [each.chunks[axis] if each.chunks else 0 for axis in along]
            for each, along in zip(table.encodings, self.along, strict=True)
        ]
        chunks: Integers = np.array(extents)[table.encoding_numbers]
        cut = np.array([each.recipe in _BY_OFFSETS for each in table.encodings])
        if table.sources and cut.any():  # so many rows have their values in one chunk, on average
            entries = np.flatnonzero(cut[table.encoding_numbers])
            values = table.offsets[entries]
            sizes = np.array([(*each.chunks, 0)[0] for each in table.sources.encodings])
            share = sizes[table.sources.encoding_numbers[values]] / table.sources.shapes[
                values, 0
            ].clip(1)
            chunks[entries, 0] = np.ceil(share.clip(0, 1) * table.shapes[entries, 0])
        return chunks


def _bounds_in_entries(offsets: Integers, size: int) -> Integers:
    counts = -(-np.diff(offsets) // size)
    return np.append(offsets[:-1].repeat(counts) + counting(counts) * size, offsets[-1])


def even_blocks(length: int, size: int | None) -> Blocks:
    return Blocks(None, np.append(np.arange(0, length, size or _BLOCK_SAMPLES), length), 0)


class Chunking(NamedTuple):
    """How a dataset's arrays are stored along its sample axes."""

    chunks: Integers  # as `StoredArrays.chunks` gives them, for the field that costs most to read
    plain_rows: int  # the rows in a block, where there are no chunks
    position_bytes: int

    @classmethod
    def of(cls, arrays: Sequence[StoredArrays], extents: Integers) -> Chunking:
        arrays = [each for each in arrays if len(each.along[0]) == extents.shape[1]]
        longest = int(extents.prod(axis=1).argmax())
        size = max(sum(each.position_bytes(longest) for each in set(arrays)), 1)
        chunks = max(arrays, key=lambda each: each.cost(longest)).chunks()
        return cls(chunks, min(max(_BLOCK_BYTES // size, 1), FEW_SAMPLES), size)

    def decoded_bytes(self, spans: Integers, reach: Integers, extents: Integers) -> int:
        """For the samples that start within a tile of these spans, and reach so far."""
        covered = np.minimum(spans + reach - 1 + np.maximum(self.chunks - 1, 0), extents)
        return int(covered.prod(axis=1, dtype=float).max()) * self.position_bytes


def of_size(tiles: Blocks, offsets: Integers, size: int | None) -> Blocks:
    """The samples in the order of their tiles, in blocks of this size if it is given."""
    if size is None:
        return tiles
    count = -(-size // int(np.diff(tiles.bounds).max(initial=1)))
    return Blocks(tiles.order, _bounds_in_entries(offsets, size), count * tiles.decoded_bytes)
