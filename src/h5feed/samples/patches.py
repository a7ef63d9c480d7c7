"""The index of a `PatchDataset`. A patch's position is its corner."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layout.selection import Integers
from ..scan.query import IndexEntries
from .axes import SampleAxes, common_extents
from .index import Index, Samples, unravel


class PatchOptions(NamedTuple):
    axes: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]
    centers: Any
    shortest: bool
    chosen: bool = True  # false where `axes` is only the default


def _centers_of(given: Any, rank: int, place: str) -> Integers:
    try:
        centers = np.asarray(given)
    except ValueError:  # its rows differ in length
        centers = np.empty(len(given), object)
    if not centers.size:
        return np.zeros((0, rank), np.int64)
    centers = centers[:, None] if rank == centers.ndim == 1 else centers
    if centers.ndim != 2 or centers.shape[1] != rank:
        raise ValueError(
            f"{place}: its `centers` have the shape {centers.shape}, but need the shape (n, "
            f"{rank}), with a row for each patch, as `np.argwhere` gives."
        )
    kind = centers.dtype.kind
    if kind not in "iuf" or (
        kind == "f" and not (np.isfinite(centers) & (centers == centers.round())).all()
    ):
        raise TypeError(f"{place}: its `centers` are not all whole numbers. Round them first.")
    if kind == "f" or centers.dtype == np.uint64:
        centers = np.clip(centers, 0, 2**62)
    return np.maximum(centers.astype(np.int64), 0)


def _listed(centers: Any, rank: int, entries: IndexEntries) -> list[Integers]:
    if isinstance(centers, Mapping | str) or not isinstance(centers, Iterable):
        kind = type(centers).__name__
        raise TypeError(f"`centers` is a list with an array for each file or group, not a {kind}.")
    listed: Any = centers if hasattr(centers, "ndim") else list(centers)
    # With one file, its array may be given without a list around it.
    depth = np.ndim(listed[0]) if len(listed) else 0
    one_array = depth == 0 or (depth == 1 and np.size(listed[0]) == rank)
    listed = [listed] if entries.total() == 1 and one_array else listed
    if len(listed) != entries.total():
        raise ValueError(
            f"{entries.place(0)}: `centers` has {len(listed):,} arrays, but there are "
            f"{entries.total():,} files or groups. Give one for each, in the order of `ds.files` "
            "and `ds.keys`. An array may be empty."
        )
    return [_centers_of(each, rank, entries.place(n)) for n, each in enumerate(listed)]


class PatchIndex(Index):
    """On a grid it holds a few numbers for each entry. With centres, it holds each corner."""

    def __init__(
        self, entries: IndexEntries, fields: Sequence[SampleAxes], options: PatchOptions
    ) -> None:
        self.extents = common_extents(fields, options.shortest)
        self.size, self.stride = np.array(options.size), np.array(options.stride)
        self._last = np.maximum(self.extents - self.size, 0)  # the furthest corner
        self.corners: Integers | None = None
        if options.centers is None:
            self.counts = (-(-self._last // self.stride) + 1) * (self.extents > 0)
        else:
            centers = _listed(options.centers, len(self.size), entries)
            self.counts = np.array([[len(each)] for each in centers])
            lasts = self._last.repeat(self.counts[:, 0], axis=0)
            self.corners = np.clip(np.concatenate(centers) - self.size // 2, 0, lasts).T.copy()
        self._count(self.counts, entries.place(0))

    def used_entries(self) -> Integers:
        used = np.flatnonzero(self.counts.all(axis=1))
        return used if len(used) else super().used_entries()

    def samples(self, indices: Integers) -> Samples:
        entries, numbers = self._within_entries(indices)
        if self.corners is not None:
            return Samples(len(indices), entries, self.corners.take(indices, 1), indices)
        corners = unravel(numbers, self.counts[entries]) * self.stride[:, None]
        np.minimum(corners, np.atleast_2d(self._last[entries]).T, out=corners)
        return Samples(len(indices), entries, corners, indices)
