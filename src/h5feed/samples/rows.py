"""The index of a `RowDataset`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..layout.selection import Integers, PerSample, counting, of_samples
from .axes import SampleAxes, common_extents
from .index import Index, Position, Samples, unravel


class RowOptions(NamedTuple):
    axes: tuple[int, ...]
    stride: int
    across_files: bool
    shortest: bool
    chosen: bool = True  # false where `axes` is only the default


class RowField(NamedTuple):
    axes: SampleAxes
    # The least and the greatest row offset that it reads, or None if it is padded.
    reach: tuple[int, int] | None


class RowIndex(Index):
    """The samples are evenly spaced rows at which every unpadded field fits.

    With several sample axes, that holds along the last, at every position on the others.
    """

    def __init__(self, fields: Sequence[RowField], options: RowOptions) -> None:
        self.extents = common_extents([field.axes for field in fields], options.shortest)
        self.rank, self.stride = self.extents.shape[1], options.stride
        self.lengths = self.extents[:, -1]  # source rows in each entry
        moving = [field for field in fields if field.axes.count == self.rank]
        leader = moving[0].axes.table
        if self.lengths.sum(dtype=float) >= 2**62:
            raise ValueError(f"{leader.place(0)}: the files claim more rows than can be counted.")
        bounded = [(axes.extents()[:, -1], *reach) for axes, reach in moving if reach]
        first = -min([0, *(low for _, low, _ in bounded)])
        self.span = first + max([0, *(high for _, _, high in bounded)]) + 1
        self._firsts: PerSample = first
        # With `across_files`: where each entry's rows start among those of all, and then their end.
        self.starts: Integers | None = None
        if options.across_files:
            counts = self._join(first, moving[0].axes)
        else:
            longest = np.max([axes.extents()[:, -1] for axes, _ in moving], axis=0)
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
        return used if len(used) else super().used_entries()

    def samples(self, indices: Integers) -> Samples:
        entries, rows = self._within_entries(indices)
        if self.rank > 1:
            rows = unravel(rows, self.counts[entries])
            rows[-1] = rows[-1] * self.stride + of_samples(self._firsts, entries)
        elif self.stride != 1 or type(self._firsts) is not int or self._firsts:
            rows = rows * self.stride + of_samples(self._firsts, entries)
        return Samples(len(indices), entries, rows, indices)

    def locate(self, index: int) -> tuple[int, Position]:
        if self.rank > 1:
            return super().locate(index)
        entry = 0
        if len(self.lengths) > 1:
            entry = int(self._offsets.searchsorted(index, "right")) - 1
            index -= int(self._offsets[entry])
        return entry, index * self.stride + of_samples(self._firsts, entry)

    def _bounds(self, rows: Any, firsts: PerSample) -> Integers:
        counts = -(-self.lengths // rows)
        entries = np.arange(len(counts)).repeat(counts)
        starts = counting(counts) * np.broadcast_to(rows, counts.shape)[entries]
        steps = self._steps(starts - of_samples(firsts, entries))
        samples = np.minimum(steps, self.counts[entries, 0])
        return np.union1d(self._offsets[entries] + samples, self._offsets)

    def bounds_by_rows(self, rows: Integers) -> Integers:
        """Cuts the samples at each entry, and wherever their row passes a multiple of `rows`."""
        return self._bounds(rows, self._firsts)

    def bounds_by_samples(self, samples: int) -> Integers:
        """Cuts the samples at each entry, and then after every so many."""
        return self._bounds(samples * self.stride, 0)
