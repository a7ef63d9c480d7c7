"""Sees through `Subset` and `ConcatDataset` to the h5feed datasets underneath."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..layout.selection import Integers
from .datasets import FileDataset
from .parts import IndexMap, Part
from .subsets import PartDataset


def _acts_as(dataset: Any, kind: type, overridden_too: bool) -> bool:
    own = (
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        and name not in vars(dataset)
        for name in ("__getitem__", "__getitems__")
    )
    return isinstance(dataset, kind) and (overridden_too or all(own))


def _chosen(indices: Any) -> range | Integers | None:
    if isinstance(indices, range):
        return (
            indices
            if max(abs(indices.start), abs(indices.stop), abs(indices.step)) < 2**62
            else None
        )
    array = np.asarray(indices)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        return None
    return np.ascontiguousarray(
        array.clip(0, 2**62) if array.dtype == np.uint64 else array, np.int64
    )


def part_of(dataset: Any, overridden_too: bool = False) -> Part | None:
    """None for other datasets and, by default, for subclasses that fetch in a way of their own."""
    if _acts_as(dataset, FileDataset, overridden_too):
        return Part.whole(dataset)
    if any(_acts_as(dataset, kind, overridden_too) for kind in (Subset, PartDataset)):
        inner = part_of(dataset.dataset, overridden_too)
        if inner and (chosen := _chosen(dataset.indices)) is not None:
            return Part(inner.datasets, IndexMap("Subset", chosen, (inner.map,), (0,)))
    if _acts_as(dataset, ConcatDataset, overridden_too):
        inners = [part for each in dataset.datasets if (part := part_of(each, overridden_too))]
        if len(inners) == len(dataset.datasets):
            sizes = (sum(each._plan.index.length for each in x.datasets) for x in inners[:-1])
            maps, firsts = (
                tuple(x.map for x in inners),
                tuple(itertools.accumulate(sizes, initial=0)),
            )
            length = sum(len(each.chosen) for each in maps)
            datasets = [each for inner in inners for each in inner.datasets]
            return Part(datasets, IndexMap("ConcatDataset", range(length), maps, firsts))
    return None
