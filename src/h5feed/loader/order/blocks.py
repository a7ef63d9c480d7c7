"""Finds the blocks of samples/blocks.py in a dataset, or in a `Subset` or `ConcatDataset`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...batch.program import DatasetPlan
from ...dataset.datasets import FileDataset
from ...dataset.parts import IndexMap, Part
from ...dataset.wrappers import part_of
from ...layout.selection import Integers, groups
from ...samples.blocks import Blocks, StoredArrays, even_blocks
from ...samples.tiles import Tiles

_AT_A_TIME = 1 << 18


def _blocks(plan: DatasetPlan, size: int | None) -> Blocks:
    # Caching variable-length values makes no difference, and nor does an npz's compression.
    arrays = [
        StoredArrays.of(each.stored if each.stored.has_objects else each.table, use.axes)
        for each in plan.readings
        if (use := each.footprint.use)
    ]
    return plan.index.blocks(arrays, size)


def _samples_before(indices: IndexMap, length: int, numbers: Integers) -> Integers:
    """How many samples lie before each number. It bisects, so that no `range` is expanded."""
    low, high = np.zeros_like(numbers), np.full_like(numbers, length)
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        before = (middle < high) & (indices.numbers(np.minimum(middle, length - 1)) < numbers)
        low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
    return low


def _inverse(order: Callable[[Integers], Integers], length: int) -> Callable[[Integers], Integers]:
    """Of a `Blocks.order`."""
    return order.places if isinstance(order, Tiles) else np.argsort(order(np.arange(length))).take


def _places(part: Part, length: int, blocks: list[Blocks]) -> Integers:
    """Where each of a part's samples comes in the order of its datasets' blocks."""
    firsts, places = part.program.firsts, np.empty(length, np.int64)
    inverses = [
        each.order and _inverse(each.order, size)
        for each, size in zip(blocks, np.diff(firsts), strict=True)
    ]
    for start in range(0, length, _AT_A_TIME):
        numbers = part.map.numbers(slice(start, start + _AT_A_TIME))
        for n, these in groups(firsts.searchsorted(numbers, "right") - 1):
            if inverse := inverses[n]:
                numbers[these] = firsts[n] + inverse(numbers[these] - firsts[n])
        places[start : start + _AT_A_TIME] = numbers
    return places


def find_blocks(dataset: Any, size: int | None) -> Blocks:
    """`size` is the samples in a block, if the user has chosen it."""
    part, length = part_of(dataset, overridden_too=True), len(dataset)
    if part and isinstance(dataset, FileDataset):
        if length == dataset._plan.index.length:
            return _blocks(dataset._plan, size)
        part = None
    if part is None or not length:
        return even_blocks(length, size)
    blocks, firsts = [_blocks(each, size) for each in part.program.plans], part.program.firsts
    order, samples_before = None, functools.partial(_samples_before, part.map, length)
    if not part.map.in_order or any(each.order for each in blocks):
        places = _places(part, length, blocks)
        order = np.argsort(places, kind="stable").take
        places.sort()
        samples_before = places.searchsorted  # type: ignore[assignment]
    used = np.flatnonzero(np.diff(samples_before(firsts))).tolist()
    bounds = np.concatenate([firsts[number] + blocks[number].bounds for number in used])
    return Blocks(
        order, np.unique(samples_before(bounds)), max(blocks[n].decoded_bytes for n in used)
    )
