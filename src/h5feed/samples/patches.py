"""The samples of a `PatchDataset`. A patch's position is its corner."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arguments import array_of, integers_of
from ..errors import some
from ..layout.selection import Integers, Selection, distinct
from ..read.table import Table
from ..scan.naming import EntryNames
from ..scan.query import IndexEntries
from .axes import SampleAxes, common_extents, prepare_axes
from .blocks import Blocks, Chunking, StoredArrays, of_size
from .boxes import any_overlap, touching
from .index import (
    AxisPlan,
    Footprint,
    Grid,
    Index,
    Numbering,
    Placement,
    Samples,
    Sampling,
    Use,
    by_entry,
    by_number,
)
from .tiles import Tiles


@dataclass(frozen=True, eq=False)
class Patches(Sampling):
    axes: tuple[int, ...]
    size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    centers: Any = None
    shortest: bool = False
    chosen: bool = True
    axis_advice = "`axes`, counted as in MATLAB"

    def misplaced(self, field: Placement, origin: str | None) -> str:
        if field.window is not None or field.shift or origin == "row":
            return 'concerns rows, but a `PatchDataset` has none. A patch has `Origin("corner")`.'
        if field.axis is not None and len(field.axis) != len(self.size):
            return f"must name an `axis` for each length in the patches' size, {self.size}."
        return ""

    def axes_of(self, field: Placement, table: Table) -> SampleAxes | None:
        return (
            None
            if field.whole
            else SampleAxes(table, field.axis or self.axes, unit=field.resolution)
        )

    def index(self, entries: IndexEntries, uses: Sequence[Use]) -> Index:
        prepare_axes(entries, axes := [use.axes for use in uses], "patches")
        return PatchIndex(entries, axes, self)

    def without_positions(self) -> Sampling:
        return replace(self, centers=None)


def _centers_of(given: Any, rank: int, place: str) -> Integers:
    centers = array_of(given)
    if not centers.size:
        return np.zeros((0, rank), np.int64)
    centers = centers[:, None] if rank == centers.ndim == 1 else centers
    if centers.ndim != 2 or centers.shape[1] != rank:
        raise ValueError(
            f"{place}: its `centers` have the shape {centers.shape}, but need the shape (n, "
            f"{rank}), with a row for each patch, as `np.argwhere` gives."
        )
    if (
        centers.dtype.kind not in "iuf"
        or not (np.isfinite(centers) & (centers == centers.round())).all()
    ):
        raise TypeError(f"{place}: its `centers` are not all whole numbers. Round them first.")
    return np.maximum(integers_of(centers, "centers"), 0)


def _by_name(centers: Any, entries: IndexEntries) -> list[Any] | None:
    """A file or group that has no entry has no patches, as after `groupby`."""
    if not isinstance(centers, Mapping) and not hasattr(centers, "iloc"):
        return None
    names = EntryNames(entries)
    if (mapping := names.mapping_of(centers, False)) is None:
        return None
    if unknown := names.unknown(mapping, False):
        raise KeyError(
            f"`centers` names {some(unknown)}, but the dataset has no such file or group."
        )
    found = names.in_order(mapping, False)
    return [found.get(entry, ()) for entry in range(entries.total())]


def _listed(centers: Any, rank: int, entries: IndexEntries) -> list[Integers]:
    if isinstance(centers, str) or not isinstance(centers, Iterable):
        kind = type(centers).__name__
        raise TypeError(f"`centers` is a list with an array for each file or group, not a {kind}.")
    listed: Any = _by_name(centers, entries)
    if listed is None:
        listed = array_of(centers) if hasattr(centers, "ndim") else list(centers)
        # With one file, its array may be given without a list around it.
        first = array_of(listed[0]) if len(listed) else np.zeros(())
        one_array = first.ndim == 0 or first.shape == (rank,)
        listed = [listed] if entries.total() == 1 and one_array else listed
    if len(listed) != entries.total():
        raise ValueError(
            f"{entries.place(0)}: `centers` has {len(listed):,} arrays, but there are "
            f"{entries.total():,} files or groups. Give one for each, in the order of `ds.files` "
            "and `ds.keys`, or a dict by their names. An array may be empty."
        )
    return [_centers_of(each, rank, entries.place(n)) for n, each in enumerate(listed)]


class PatchIndex(Index):
    """On a grid it holds a few numbers for each entry. With centres, it holds each corner."""

    borders_part_samples = False

    def __init__(
        self, entries: IndexEntries, fields: Sequence[SampleAxes], options: Patches
    ) -> None:
        self.extents = common_extents(fields, options.shortest)
        self.size, self.stride = np.array(options.size), np.array(options.stride)
        self.position_shape = self.size.shape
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
        return used if len(used) else np.arange(len(self.counts))

    def grid(self) -> Grid:
        grid = Grid(self.length, len(self.counts), tuple(self.stride.tolist()), self._offsets)
        if self.corners is not None:
            return grid._replace(listed=self.corners)
        return grid._replace(
            counts=np.ascontiguousarray(self.counts), lasts=np.ascontiguousarray(self._last)
        )

    def _nearest(self, entries: Integers, positions: Integers) -> Integers:
        if self.corners is None:
            return super()._nearest(entries, positions)
        own = np.vstack([np.arange(len(self.counts)).repeat(self.counts[:, 0]), self.corners])
        firsts, kinds = distinct(np.hstack([own, np.vstack([entries, positions])]).T)
        return firsts[kinds.ravel()[self.length :]]

    def require_fit(self, use: Use) -> None:
        used = np.flatnonzero(np.diff(self._offsets))
        for entry in used[(use.axes.extents()[used] < self.extents[used]).any(axis=1)][:1]:
            raise ValueError(
                f"{use.axes.table.place(entry)} is smaller than the arrays that the patches were "
                "laid on. Make it one of the dataset's own `fields`."
            )

    def footprint(self, use: Use) -> Footprint:
        is_short = (use.axes.extents()[self.used_entries()] < self.size).any()
        pad = (0 if use.field.pad is None else use.field.pad) if is_short else None
        return Footprint(use, box=tuple((self.size * use.axes.unit).tolist()), pad=pad)

    def base_selection(
        self, footprint: Footprint, along: tuple[int, ...], rest: Selection
    ) -> tuple[list[AxisPlan], list[AxisPlan]]:
        follows, edge = {(axis,): n for n, axis in enumerate(along)}, footprint.pad == "edge"
        unit = footprint.box[0] // int(self.size[0])
        return [], [
            AxisPlan(axis._replace(edge=edge), follows[axis.axes], unit)
            if axis.axes in follows
            else AxisPlan(axis)
            for axis in rest
        ]

    def numbering(self, length: int, uses: Sequence[Use]) -> Numbering:
        if length not in (self.length, entries := len(self.counts)):
            raise ValueError(f"there are {self.length} patches in {entries} files or groups")
        return by_number if length == self.length else by_entry

    def stored_sizes(self) -> Integers:
        sizes: Integers = np.maximum(self.extents.prod(axis=1), np.diff(self._offsets) > 0)
        return sizes

    def why_shared(self, uses: Sequence[Use], arrays: Integers) -> str:
        if self.corners is None:  # the last box on an axis is moved back to its end
            last_gap = self.extents - self.size - (self.counts - 2) * self.stride
            close = (last_gap < self.size) | ((self.counts > 2) & (self.stride < self.size))
            overlap = (close & (self.counts > 1))[self.counts.all(axis=1)].any()
        else:
            pieces = np.split(self.corners.T, self._offsets[1:-1])
            overlap = any(any_overlap(corners, self.size) for corners in pieces)
        return "its patches overlap" if overlap else ""

    def overlapping(
        self, ours: Samples, theirs: Samples | None, uses: Sequence[Use]
    ) -> NDArray[np.bool_]:
        corners, size = np.vstack([ours.entries, ours.positions]).T, np.append(1, self.size)
        if theirs is None:
            return np.array([any_overlap(corners, size)])
        return touching(corners, np.vstack([theirs.entries, theirs.positions]).T, size)

    def blocks(self, arrays: Sequence[StoredArrays], size: int | None) -> Blocks:
        """A block is the patches that start within one tile, which is a chunk or a patch wide."""
        chunking = Chunking.of(arrays, self.extents)
        spans = np.maximum(chunking.chunks, self.size)
        decoded = chunking.decoded_bytes(spans, self.size, self.extents)
        if self.corners is None:
            tiles = Tiles(self.offsets, self.counts, -(-spans // self.stride))
            return of_size(Blocks(tiles, tiles.bounds(), decoded), self.offsets, size)
        entries = np.arange(len(spans)).repeat(self.counts[:, 0])
        labels = np.vstack([entries, self.corners // spans[entries].T])
        order = np.lexsort(labels[::-1])
        starts = np.flatnonzero(np.diff(labels[:, order], prepend=-1).any(axis=0))
        return of_size(
            Blocks(order.take, np.append(starts, self.length), decoded), self.offsets, size
        )

    def identity(self) -> list[bytes]:
        return [] if self.corners is None else [self.corners.astype("<i8").tobytes()]
