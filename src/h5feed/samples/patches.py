"""The samples of a `PatchDataset`. A patch's position is its corner."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..layout.selection import Integers, Selection
from ..read.table import Table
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
        return None if field.whole else SampleAxes(table, field.axis or self.axes)

    def index(self, entries: IndexEntries, uses: Sequence[Use]) -> Index:
        prepare_axes(entries, axes := [use.axes for use in uses], "patches")
        return PatchIndex(entries, axes, self)

    def without_positions(self) -> Sampling:
        return replace(self, centers=None)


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

    def footprint(self, use: Use) -> Footprint:
        is_short = (use.axes.extents()[self.used_entries()] < self.size).any()
        pad = (0 if use.field.pad is None else use.field.pad) if is_short else None
        return Footprint(use, box=tuple(self.size.tolist()), pad=pad)

    def base_selection(
        self, footprint: Footprint, along: tuple[int, ...], rest: Selection
    ) -> tuple[list[AxisPlan], list[AxisPlan]]:
        follows, edge = {(axis,): n for n, axis in enumerate(along)}, footprint.pad == "edge"
        return [], [
            AxisPlan(axis._replace(edge=edge), follows[axis.axes])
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

    def kept_apart(self, parts: list[Integers]) -> list[Integers]:
        """Leaves out each patch that overlaps one of a later part."""
        for number, later in itertools.combinations(range(len(parts)), 2):
            own, other = parts[number], parts[later]
            if len(own) and len(other):
                entry = int(self.offsets.searchsorted(other[0], "right")) - 1
                first = int(own.searchsorted(self.offsets[entry]))
                boxes = own[first:], other[: other.searchsorted(self.offsets[entry + 1])]
                corners, others = (self.samples(each).positions.T for each in boxes)
                parts[number] = np.append(
                    own[:first], boxes[0][~touching(corners, others, self.size)]
                )
        return parts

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
