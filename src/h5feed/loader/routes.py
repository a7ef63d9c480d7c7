"""Sees through `Subset` and `ConcatDataset` to the h5feed datasets underneath."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..dataset.datasets import FileDataset
from ..dataset.positions import as_indices
from ..read.reads import Integers, groups


class Piece(NamedTuple):
    """The part of a batch that comes from one dataset."""

    dataset: FileDataset
    slots: Integers  # where its samples stand in the batch
    indices: Integers


class _Direct(NamedTuple):
    dataset: FileDataset

    def datasets(self) -> list[FileDataset]:
        return [self.dataset]

    def split(self, indices: Any, slots: Integers) -> Iterator[Piece]:
        yield Piece(self.dataset, slots, self.dataset._indices(indices))


class _Chosen(NamedTuple):
    inner: Route
    chosen: Integers

    def datasets(self) -> list[FileDataset]:
        return self.inner.datasets()

    def split(self, indices: Any, slots: Integers) -> Iterator[Piece]:
        return self.inner.split(self.chosen[as_indices(indices, len(self.chosen), "Subset")], slots)


class _Joined(NamedTuple):
    inners: list[Route]
    firsts: Integers  # each one's first sample, and then the length

    def datasets(self) -> list[FileDataset]:
        return [dataset for inner in self.inners for dataset in inner.datasets()]

    def split(self, indices: Any, slots: Integers) -> Iterator[Piece]:
        indices = as_indices(indices, int(self.firsts[-1]), "ConcatDataset")
        for number, these in groups(self.firsts.searchsorted(indices, "right") - 1):
            yield from self.inners[number].split(indices[these] - self.firsts[number], slots[these])


Route = _Direct | _Chosen | _Joined


def route_to(dataset: Any, overridden_too: bool = False) -> Route | None:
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
        return _Direct(dataset)
    if acts_as(Subset) and (inner := route_to(dataset.dataset, overridden_too)):
        chosen = np.asarray(dataset.indices)
        if chosen.ndim == 1 and (chosen.dtype.kind in "iu" or not chosen.size):
            return _Chosen(inner, chosen)
    if acts_as(ConcatDataset):
        inners = [route for each in dataset.datasets if (route := route_to(each, overridden_too))]
        if len(inners) == len(dataset.datasets):
            return _Joined(inners, np.array([0, *dataset.cumulative_sizes], np.int64))
    return None
