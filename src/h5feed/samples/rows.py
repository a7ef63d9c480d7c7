"""The samples of a `RowDataset`: rows, with the windows and shifts around them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout.selection import AxisSelection, Integers, PerSample, Selection, counting, of_samples
from ..read.table import Table
from ..scan.query import IndexEntries
from .axes import SampleAxes, common_extents, prepare_axes
from .blocks import Blocks, Chunking, StoredArrays, of_size
from .index import (
    AxisPlan,
    Footprint,
    Grid,
    Index,
    Numbering,
    Placement,
    Position,
    Reach,
    RowBounds,
    Samples,
    Sampling,
    Use,
)
from .numbers import ravel
from .tiles import Tiles
from .unwritten import find_tails, with_fill, without_tails
from .windows import windows_overlap


def _warn_of_short_entries(entries: IndexEntries, index: RowIndex) -> None:
    if len(short := index.too_short()):
        kind = "groups" if len(entries.keys) else "files"
        verb = "is" if len(short) == 1 else "are"
        warnings.warn(
            f"{len(short):,} of {entries.total():,} {kind} {verb} too short for a sample, which "
            f"spans {index.span:,} rows. The first is {entries.place(short[0])}, with "
            f"{index.lengths[short[0]]:,}. To use such rows too, give the fields a `pad`, or "
            "shorten `window` or `shift`.",
            stacklevel=8,
        )


@dataclass(frozen=True)
class Rows(Sampling):
    axes: tuple[int, ...]
    stride: int = 1
    across_files: bool = False
    shortest: bool = False
    chosen: bool = True
    axis_advice = "`axis=0` for samples along MATLAB's first axis, or `axis=-1` along its last"

    def misplaced(self, field: Placement, origin: str | None) -> str:
        return "concerns patches. Use `PatchDataset`." if origin == "corner" else ""

    def axes_of(self, field: Placement, table: Table) -> SampleAxes | None:
        return (
            None if field.whole else SampleAxes(table, field.axis or self.axes, field.axis is None)
        )

    def single_axes(self, field: Placement) -> tuple[int, ...]:
        axes: tuple[int, ...] = field.axis or self.axes
        return axes[:-1] if field.moves else axes

    def without_unwritten(self, arrays: Sequence[tuple[Placement, Table]]) -> list[Table]:
        tables = [table for _, table in arrays]
        if not any(each.written for table in tables for each in table.encodings):
            return tables
        axes = {n: own for n, each in enumerate(arrays) if (own := self.axes_of(*each))}
        tails = find_tails(list(axes.values()))
        accepting = {axes[n] for n in axes if arrays[n][0].has_default}
        refused = [tail for tail in tails if accepting.isdisjoint(tail.written)]
        if refused and not self.shortest:
            raise refused[0].error()
        for number, field in axes.items():
            if refused:
                tables[number] = without_tails(field, refused)
            if field in accepting and any(field in tail.written for tail in tails):
                tables[number] = with_fill(tables[number], arrays[number][0].default)
        return tables

    def index(self, entries: IndexEntries, uses: Sequence[Use]) -> Index:
        prepare_axes(entries, [use.axes for use in uses], "rows")
        if max(use.axes.count for use in uses) < len(self.axes):
            for field, axes in uses:
                if (
                    field.axis is None
                ):  # no field has all the axes, so none can be constant along some
                    SampleAxes(axes.table, self.axes)
        index = self._index(entries, uses)
        return index

    def _index(self, entries: IndexEntries, uses: Sequence[Use]) -> RowIndex:
        _warn_of_short_entries(entries, index := RowIndex(uses, self))
        return index


def _row_axis(field: Placement, axis: int) -> AxisSelection:
    """The rows of a sample, counted from its own. Evenly spaced rows make a single box."""
    steps, edge = field.steps, field.pad == "edge"
    gaps = np.diff(steps)
    if len(gaps) and (gaps != gaps[0]).any():
        return AxisSelection((axis,), len(steps), points=steps[:, None].copy(), edge=edge)
    return AxisSelection(
        (axis,), len(steps), int(steps[0]), int(gaps[0]) if len(gaps) else 1, edge=edge
    )


def _of_entries(lows: Integers, highs: Integers, samples: Samples) -> tuple[Integers, Integers]:
    return lows[samples.entries], highs[samples.entries]


def _by_row(extents: Integers, firsts: Integers, samples: Samples) -> Integers:
    rows = samples.positions[: extents.shape[1]]
    numbers: Integers = firsts[samples.entries] + ravel(rows, extents[samples.entries])
    return numbers


class RowIndex(Index):
    """The samples are evenly spaced rows at which every unpadded field fits.

    With several sample axes, that holds along the last, at every position on the others.
    """

    def __init__(self, uses: Sequence[Use], options: Rows) -> None:
        self.extents = common_extents([use.axes for use in uses], options.shortest)
        self.rank, self.stride = self.extents.shape[1], options.stride
        self.position_shape = (self.rank,) if self.rank > 1 else ()
        self.lengths = self.extents[:, -1]  # source rows in each entry
        moving = [use for use in uses if use.axes.count == self.rank]
        leader = moving[0].axes.table
        if self.lengths.sum(dtype=float) >= 2**62:
            raise ValueError(f"{leader.place(0)}: the files claim more rows than can be counted.")
        bounded = [
            (axes.extents()[:, -1], int(field.steps.min()), int(field.steps.max()))
            for field, axes in moving
            if field.pad is None
        ]
        first = -min([0, *(low for _, low, _ in bounded)])
        self.span = first + max([0, *(high for _, _, high in bounded)]) + 1
        self._firsts: PerSample = first
        self.lead = first  # the rows that a sample needs before its own
        # With `across_files`: where each entry's rows start among those of all, and then their end.
        self.starts: Integers | None = None
        self.joins_entries = options.across_files
        if options.across_files:
            counts = self._join(first, moving[0].axes)
        else:
            longest = np.max([axes.extents()[:, -1] for _, axes in moving], axis=0)
            limits = [lengths - high for lengths, _, high in bounded] or [self.lengths]
            counts = self._steps(np.min([longest, *limits], axis=0) - first)
        self.counts = np.column_stack([self.extents[:, :-1], counts])
        self._count(self.counts, leader.place(0))
        if self.extents.all(axis=1).any() and not self.length:
            entry = int(self.lengths.argmax())
            others = (
                f"all have {self.lengths.sum()} together"
                if options.across_files
                else "none has more"
            )
            raise ValueError(
                f"{leader.place(entry)} has {self.lengths[entry]} rows, {others}, and a "
                f"sample spans {self.span}. Shorten `window` or `shift`, or give `pad`."
            )

    def _steps(self, rows: Any) -> Integers:
        """How many positions so many rows hold."""
        steps: Integers = np.maximum(-(-rows // self.stride), 0)
        return steps

    def _join(self, first: int, axes: SampleAxes) -> Integers:
        """Spaces the positions over the rows of all entries, and counts those in each."""
        filled = np.flatnonzero(self.lengths)
        others = self.extents[filled, :-1]
        for i in np.flatnonzero((others != others[:1]).any(axis=1))[:1]:
            raise ValueError(
                f"{axes.table.place(filled[i])} has the lengths {tuple(others[i].tolist())} on the "
                f"first sample axes, but {axes.table.place(filled[0])} has "
                f"{tuple(others[0].tolist())}, so they cannot be joined. Drop `across_files`."
            )
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])
        stop = self.starts[-1] - (self.span - 1 - first)
        before = self._steps(np.minimum(self.starts, stop) - first)
        self._firsts = first + before[:-1] * self.stride - self.starts[:-1]
        return np.diff(before)

    def too_short(self) -> Integers:
        """The entries that give no sample because a window or shift does not fit in them."""
        return np.flatnonzero((self.counts[:, -1] == 0) & (self.span > 1 and self.starts is None))

    def used_entries(self) -> Integers:
        used = np.flatnonzero(self.extents.all(axis=1) | self.counts.all(axis=1))
        return used if len(used) else np.arange(len(self.counts))

    def grid(self) -> Grid:
        firsts = np.zeros_like(self.counts)
        firsts[:, -1] = self._firsts
        strides, counts = (*[1] * (self.rank - 1), self.stride), np.ascontiguousarray(self.counts)
        return Grid(
            self.length, len(counts), strides, self._offsets, counts, np.ascontiguousarray(firsts)
        )

    def locate(self, number: int) -> tuple[int, Position]:
        if self.rank > 1:
            return super().locate(number)
        entry = 0
        if len(self.lengths) > 1:
            entry = int(self._offsets.searchsorted(number, "right")) - 1
            number -= int(self._offsets[entry])
        return entry, number * self.stride + of_samples(self._firsts, entry)

    def footprint(self, use: Use) -> Footprint:
        field, is_constant = use.field, use.axes.count < self.rank
        return Footprint(
            use,
            window=() if field.window is None else (len(field.window),),
            pad=field.pad,
            starts=self.starts if field.moves and not is_constant else None,
            is_one_row=self.rank == 1 and not field.moves,
        )

    def base_selection(
        self, footprint: Footprint, along: tuple[int, ...], rest: Selection
    ) -> tuple[list[AxisPlan], list[AxisPlan]]:
        assert footprint.use is not None
        first = [AxisPlan(AxisSelection((axis,), 1), n) for n, axis in enumerate(along)]
        if len(along) < self.rank:  # it is constant along the last sample axis
            first += [AxisPlan(AxisSelection((), length, 0, 0)) for length in footprint.window]
        else:
            first[-1] = AxisPlan(_row_axis(footprint.use.field, along[-1]), self.rank - 1)
        return first, list(map(AxisPlan, rest))

    def _ends(self) -> tuple[Integers, Samples, Samples]:
        """The entries that have samples, and the first and the last of each."""
        used = np.flatnonzero(np.diff(self._offsets))
        return used, self.samples(self._offsets[used]), self.samples(self._offsets[used + 1] - 1)

    def _does_not_fit(self, axes: SampleAxes, entry: int) -> ValueError:
        return ValueError(
            f"{axes.table.place(entry)}: the field reaches outside its array or episode at some of "
            "the dataset's samples. Give it a `pad`, or make it one of the dataset's own `fields`."
        )

    def require_fit(self, use: Use) -> None:
        (field, axes), (used, *ends) = use, self._ends()
        outer = min(axes.count, self.rank - 1)
        for i in np.flatnonzero(
            (axes.extents()[used, :outer] < self.extents[used, :outer]).any(axis=1)
        )[:1]:
            raise self._does_not_fit(axes, used[i])
        if field.pad is not None or axes.count < self.rank or not len(used):
            return
        firsts, lasts = (each.positions[-1] for each in ends)
        lengths = axes.extents()[used, -1]
        if self.starts is not None:
            firsts, lengths = firsts + self.starts[used], self.starts[-1] - self.starts[used]
        for i in np.flatnonzero(
            (firsts + field.steps.min() < 0) | (lasts + field.steps.max() >= lengths)
        )[:1]:
            raise self._does_not_fit(axes, used[i])

    def numbering(self, length: int, uses: Sequence[Use]) -> Numbering:
        """A column may be as long as any field that has a row at every position."""
        used, _, lasts = self._ends()
        expected = ""
        for extents in (self.extents, *(use.axes.extents() for use in uses)):
            sizes = extents.prod(axis=1)
            if (lasts.positions.T[:, : extents.shape[1]] < extents[used]).all():
                if sizes.sum() == length:
                    return partial(_by_row, extents, np.cumsum(sizes) - sizes)
                expected = expected or f"there are {sizes.sum()} source rows"
        raise ValueError(expected)

    def unpadded_rows(self, window: Sequence[int], uses: Sequence[Use]) -> RowBounds:
        """Where fields differ in length, it goes by the padded ones that have this window."""
        if self.starts is not None:
            return partial(_of_entries, -self.starts[:-1], self.starts[-1] - self.starts[:-1])
        lengths = [
            axes.extents()[:, -1]
            for field, axes in uses
            if field.pad is not None
            and axes.count == self.rank
            and np.array_equal(field.steps, window)
        ]
        return partial(
            _of_entries, np.zeros_like(self.lengths), np.min(lengths or [self.lengths], axis=0)
        )

    def _reach(self, entries: Any, rows: Any, crosses: bool) -> Reach:
        if crosses and self.starts is not None:
            rows = np.clip(rows + self.starts[entries], 0, self.starts[-1] - 1)
            entries = self.starts.searchsorted(rows, "right") - 1
            rows -= self.starts[entries]
        return Reach(entries, np.minimum(rows, self.lengths[entries] - 1).clip(0))

    def stored_position(
        self, footprint: Footprint, entry: int, position: Position, step: int
    ) -> tuple[int, Position]:
        *outer, row = np.atleast_1d(position).tolist()  # type: ignore[arg-type]
        entry, row = map(int, self._reach(entry, row + step, footprint.starts is not None))
        return entry, (*outer, row) if outer else row

    def stored_sizes(self) -> Integers:
        sizes: Integers = np.maximum(self.extents.prod(axis=1), np.diff(self._offsets) > 0)
        return sizes

    def _lines(self, lengths: Integers) -> Integers:
        """As `windows_overlap` takes them, for an array with these lengths."""
        used, firsts, _ = self._ends()
        rows, counts = firsts.positions[-1], self.counts[used, -1]
        if self.starts is not None and len(used):
            return np.array([[rows[0] + self.starts[used[0]], counts.sum(), self.starts[-1]]])
        return np.column_stack([rows, counts, lengths[used]])

    def why_shared(self, uses: Sequence[Use], arrays: Integers) -> str:
        # A field that has only the first sample axes describes a whole trajectory, and is left out.
        moving = [n for n, use in enumerate(uses) if use.axes.count == self.rank]
        for n in (n for n in moving if uses[n].field.moves or uses[n].field.axis):
            same = [uses[m] for m in moving if ((arrays[m] == arrays[n]) & (arrays[n] >= 0)).any()]
            if self.length > 1 and len({use.axes.along_in(0) for use in same}) > 1:
                return "its fields take one array along different axes"
            lines = self._lines(uses[n].axes.extents()[:, -1])
            if windows_overlap([use.field for use in same], lines, self.stride):
                return "its windows or shifts overlap"
        return ""

    def reaches(self, samples: Samples, uses: Sequence[Use]) -> list[Reach]:
        steps = np.concatenate([[0], *(use.field.steps for use in uses)])
        rows = samples.positions[-1]
        return [
            self._reach(samples.entries, rows + step, True) for step in (steps.min(), steps.max())
        ]

    def sizes_in_order(self) -> Integers:
        """The borders lie among the stored rows, so that they are the same for any window."""
        return self.stored_sizes()

    def place_in_order(self, samples: Samples, reach: Reach, starts: Integers) -> Integers:
        cells = np.vstack([samples.positions[:-1], reach.rows])
        places: Integers = starts[reach.entries] + ravel(cells, self.extents[reach.entries])
        return places

    def _spans(self, samples: Samples, uses: Sequence[Use]) -> tuple[Integers, Integers]:
        """The first and the last row that each sample reaches, among the rows of all entries."""
        starts = np.cumsum(sizes := self.stored_sizes()) - sizes
        if self.starts is not None and self.rank > 1:  # each trajectory runs through all entries
            lines = (
                ravel(samples.positions[:-1], self.extents[samples.entries, :-1]) * self.starts[-1]
            )
            first, last = (
                lines + self.starts[x.entries] + x.rows for x in self.reaches(samples, uses)
            )
        else:
            first, last = (
                self.place_in_order(samples, x, starts) for x in self.reaches(samples, uses)
            )
        return first, last

    def overlapping(
        self, ours: Samples, theirs: Samples | None, uses: Sequence[Use]
    ) -> NDArray[np.bool_]:
        firsts, lasts = self._spans(ours, uses)
        if theirs is None:
            return np.sort(firsts)[1:] <= np.sort(lasts)[:-1]
        starts, stops = map(np.sort, self._spans(theirs, uses))
        return starts.searchsorted(lasts, "right") > stops.searchsorted(firsts)

    def reads_beyond(
        self, samples: Samples, uses: Sequence[Use], earlier: Samples, earlier_uses: Sequence[Use]
    ) -> bool:
        (firsts, lasts), (starts, stops) = (
            self._spans(samples, uses),
            map(np.sort, self._spans(earlier, earlier_uses)),
        )
        gaps = starts[1:] > stops[:-1] + 1
        starts, stops = starts[np.append(True, gaps)], stops[np.append(gaps, True)]
        runs = starts.searchsorted(firsts, "right") - 1
        return bool(((runs < 0) | (lasts > stops[runs])).any())

    def episodes(self, samples: Samples) -> tuple[Integers, Integers] | None:
        """With several sample axes, a trajectory is an episode."""
        if self.rank == 1:
            return None
        counts = self.extents[:, :-1].prod(axis=1)
        own = ravel(samples.positions[:-1], self.extents[samples.entries, :-1])
        if self.starts is not None:
            return np.full(counts[self.lengths.argmax()], self.starts[-1]), own
        return self.lengths.repeat(counts), (np.cumsum(counts) - counts)[samples.entries] + own

    def _samples_before(self, entries: Integers, rows: Integers) -> Integers:
        steps = self._steps(rows - of_samples(self._firsts, entries))
        numbers: Integers = self._offsets[entries] + np.minimum(steps, self.counts[entries, 0])
        return numbers

    def _bounds(self, rows: Any, from_first: bool) -> Integers:
        """Cuts the samples at each entry, and after every so many `rows`. Those count from the
        entry's first row, or from its first sample."""
        counts = -(-self.lengths // rows)
        entries = np.arange(len(counts)).repeat(counts)
        starts = counting(counts) * np.broadcast_to(rows, counts.shape)[entries]
        starts += of_samples(self._firsts, entries) * from_first
        return np.union1d(self._samples_before(entries, starts), self._offsets)

    def blocks(self, arrays: Sequence[StoredArrays], size: int | None) -> Blocks:
        """A block is the samples that start within one chunk."""
        chunking, others = Chunking.of(arrays, self.extents), [1] * (self.rank - 1)
        spans = np.where(chunking.chunks, chunking.chunks, [*others, chunking.plain_rows])
        if self.rank > 1:
            tiles = Tiles(self.offsets, self.counts, -(-spans // [*others, self.stride]))
            decoded = chunking.decoded_bytes(spans, np.array([*others, self.span]), self.extents)
            return of_size(Blocks(tiles, tiles.bounds(), decoded), self.offsets, size)
        rows = int(min(max(spans.max(), (size or 0) * self.stride), self.lengths.max()))
        bounds = self._bounds(size * self.stride if size else spans[:, 0], bool(size))
        return Blocks(None, bounds, rows * chunking.position_bytes)
