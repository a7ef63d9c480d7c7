"""Divides a dataset's samples into blocks that lie close together in the files.

A saved state continues the order that comes from these blocks, so they can never change.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...batch.batch import FlatDataset
from ...dataset.array_field import ArrayField
from ...dataset.build import Contents
from ...dataset.datasets import FileDataset
from ...dataset.parts import flatten
from ...layout.layout import RAGGED_RECIPES, Recipe
from ...layout.selection import Integers, counting
from ...read.table import Table
from ...samples.patches import PatchIndex
from ...samples.rows import RowIndex
from ...samples.tiles import Tiles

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


class _Arrays(NamedTuple):
    """A field's table, with the axes that samples lie along in each of its encodings."""

    table: Table
    along: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, field: ArrayField) -> _Arrays:
        # Caching variable-length values makes no difference, and nor does an npz's compression.
        table, axes = field.stored if field.stored.has_objects else field.table, field.cut.axes
        assert axes is not None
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


def _even_bounds(length: int, size: int | None) -> Integers:
    return np.append(np.arange(0, length, size or _BLOCK_SAMPLES), length)


def _bounds_in_entries(offsets: Integers, size: int) -> Integers:
    counts = -(-np.diff(offsets) // size)
    return np.append(offsets[:-1].repeat(counts) + counting(counts) * size, offsets[-1])


def _tiled(index: RowIndex | PatchIndex, chunks: Integers, plain: int, each_bytes: int) -> Blocks:
    """A block is the samples that start within one tile, which is a chunk or a patch wide."""
    if isinstance(index, PatchIndex):
        reach, strides = index.size, index.stride
        spans = np.maximum(chunks, reach)
    else:
        others = [1] * (index.rank - 1)
        reach, strides = np.array([*others, index.span]), np.array([*others, index.stride])
        spans = np.where(chunks, chunks, [*others, plain])
    covered = np.minimum(spans + reach - 1 + np.maximum(chunks - 1, 0), index.extents)
    decoded = int(covered.prod(axis=1, dtype=float).max()) * each_bytes
    if isinstance(index, RowIndex) or index.corners is None:
        tiles = Tiles(index.offsets, index.counts, -(-spans // strides))
        return Blocks(tiles, tiles.bounds(), decoded)
    entries = np.arange(len(spans)).repeat(index.counts[:, 0])
    labels = np.vstack([entries, index.corners // spans[entries].T])
    order = np.lexsort(labels[::-1])
    starts = np.flatnonzero(np.diff(labels[:, order], prepend=-1).any(axis=0))
    return Blocks(order.take, np.append(starts, index.length), decoded)


def _blocks(contents: Contents, size: int | None) -> Blocks:
    index = contents.index
    if not isinstance(index, RowIndex | PatchIndex):
        return Blocks(None, _even_bounds(index.length, size), 0)
    fields = [each for each in contents.fields if isinstance(each, ArrayField) and each.cut.axes]
    arrays = [
        each for each in map(_Arrays.of, fields) if len(each.along[0]) == index.extents.shape[1]
    ]
    longest = int(index.extents.prod(axis=1).argmax())
    row_bytes = max(sum(each.position_bytes(longest) for each in set(arrays)), 1)
    chunks = max(arrays, key=lambda each: each.cost(longest)).chunks()
    plain = min(max(_BLOCK_BYTES // row_bytes, 1), FEW_SAMPLES)
    if isinstance(index, PatchIndex) or index.rank > 1:
        blocks = _tiled(index, chunks, plain, row_bytes)
        if size is None:
            return blocks
        tiles = -(-size // int(np.diff(blocks.bounds).max(initial=1)))
        return Blocks(
            blocks.order, _bounds_in_entries(index.offsets, size), tiles * blocks.decoded_bytes
        )
    rows = np.where(chunks[:, 0], chunks[:, 0], plain)
    decoded = int(min(max(rows.max(), (size or 0) * index.stride), index.lengths.max()))
    bounds = index.bounds_by_samples(size) if size else index.bounds_by_rows(rows)
    return Blocks(None, bounds, decoded * row_bytes)


def _samples_before(flat: FlatDataset, length: int, positions: Integers) -> Integers:
    """How many samples lie before each position. It bisects, so that no `range` is expanded."""
    low, high = np.zeros_like(positions), np.full_like(positions, length)
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        before = (middle < high) & (flat.positions(np.minimum(middle, length - 1)) < positions)
        low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
    return low


def _places(order: Callable[[Integers], Integers], length: int, samples: Integers) -> Integers:
    """The inverse of a `Blocks.order`."""
    if isinstance(order, Tiles):
        return order.places(samples)
    return np.argsort(order(np.arange(length)))[samples]


def find_blocks(dataset: Any, size: int | None) -> Blocks:
    """`size` is the samples in a block, if the user has chosen it."""
    flat, length = flatten(dataset, overridden_too=True), len(dataset)
    if flat and isinstance(dataset, FileDataset):
        if length == flat.contents[0].index.length:
            return _blocks(flat.contents[0], size)
        flat = None
    if flat is None or not length:
        return Blocks(None, _even_bounds(length, size), 0)
    blocks = [_blocks(each, size) for each in flat.contents]
    order, samples_before = None, functools.partial(_samples_before, flat, length)
    if not flat.in_order or any(each.order for each in blocks):
        positions = flat.positions(np.arange(length)).copy()
        for (first, stop), each in zip(itertools.pairwise(flat.firsts), blocks, strict=True):
            if each.order:
                these = (positions >= first) & (positions < stop)
                positions[these] = first + _places(
                    each.order, stop - first, positions[these] - first
                )
        stored = np.argsort(positions, kind="stable")
        order, samples_before = stored.take, positions[stored].searchsorted  # type: ignore[assignment]
    used = np.flatnonzero(np.diff(samples_before(flat.firsts))).tolist()
    bounds = np.concatenate([flat.firsts[number] + blocks[number].bounds for number in used])
    return Blocks(
        order, np.unique(samples_before(bounds)), max(blocks[n].decoded_bytes for n in used)
    )
