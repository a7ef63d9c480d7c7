"""Sees through `Subset` and `ConcatDataset` to the h5feed datasets underneath."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..batch.batch import FlatDataset
from ..layout.selection import Integers, groups
from ..samples.index import as_indices
from .datasets import FileDataset


def _in_subset(inner: FlatDataset, chosen: range | Integers, indices: Any) -> Integers:
    indices = as_indices(indices, len(chosen), "Subset")
    if isinstance(chosen, range):
        return inner.positions(chosen.start + indices * chosen.step)
    return inner.positions(chosen[indices])


def _in_concat(
    inners: list[FlatDataset], firsts: Integers, starts: Integers, indices: Any
) -> Integers:
    """Each inner dataset begins at a sample number in `firsts`, and at a position in `starts`."""
    indices = as_indices(indices, int(firsts[-1]), "ConcatDataset")
    positions: Integers = np.empty_like(indices)
    for n, these in groups(firsts.searchsorted(indices, "right") - 1):
        positions[these] = starts[n] + inners[n].positions(indices[these] - firsts[n])
    return positions


def flatten(dataset: Any, overridden_too: bool = False) -> FlatDataset | None:
    """None for other datasets and, by default, for subclasses that fetch in a way of their own."""

    def acts_as(kind: type) -> bool:
        return isinstance(dataset, kind) and (
            overridden_too
            or all(
                getattr(type(dataset), name, None) is getattr(kind, name, None)
                and name not in vars(dataset)
                for name in ("__getitem__", "__getitems__")
            )
        )

    if acts_as(FileDataset):
        return FlatDataset([dataset])
    if acts_as(Subset) and (inner := flatten(dataset.dataset, overridden_too)):
        chosen = dataset.indices
        if isinstance(chosen, range):
            in_order = inner.in_order and chosen.start >= 0 and chosen.step > 0
            return FlatDataset(inner.datasets, partial(_in_subset, inner, chosen), in_order)
        chosen = np.asarray(chosen)
        if chosen.ndim == 1 and (chosen.dtype.kind in "iu" or not chosen.size):
            return FlatDataset(inner.datasets, partial(_in_subset, inner, chosen), in_order=False)
    if acts_as(ConcatDataset):
        inners = [flat for each in dataset.datasets if (flat := flatten(each, overridden_too))]
        if len(inners) == len(dataset.datasets):
            firsts = np.array([0, *dataset.cumulative_sizes], np.int64)
            starts = np.cumsum([0, *(flat.firsts[-1] for flat in inners)])
            return FlatDataset(
                [each for flat in inners for each in flat.datasets],
                partial(_in_concat, inners, firsts, starts),
                all(flat.in_order for flat in inners),
            )
    return None
