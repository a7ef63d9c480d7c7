"""The samples of a `RowDataset` whose arrays hold episodes end to end."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..arguments import array_of, label_codes
from ..errors import quoted
from ..layout.selection import AxisSelection, Integers
from ..read.reads import Reads
from ..read.sources import decoding_reads
from ..read.table import Table
from ..scan.query import IndexEntries
from .axes import SampleAxes, common_extents
from .index import Footprint, Grid, Position, Reach, RowBounds, Samples, Sampling, Use
from .rows import RowIndex, Rows

_ROWS_AT_A_TIME = 1 << 22


def _flagged(table: Table, lengths: Integers) -> Integers:
    """The rows whose flag is set, counted through the first `lengths` rows of all arrays."""
    for entry in range(len(table)) if table.shapes.shape[1] > 1 else ():
        if np.prod(table.shape(entry)[1:]) != 1:
            raise ValueError(
                f"{table.place(entry)} has the shape {table.shape(entry)}, but `episodes` needs "
                f"one flag for each row."
            )
    for entry in (
        n for n in table.examples() if table.encoding(n).decoded_dtype.kind not in "biuf"
    ):
        raise TypeError(
            f"{table.place(entry)} holds no numbers, so it has no flags for `episodes`. If these "
            f"are IDs, read them with `h5feed.open`, and pass the array."
        )
    starts, found = np.concatenate([[0], np.cumsum(lengths)]), [np.zeros(0, np.int64)]
    for first in range(0, starts[-1], _ROWS_AT_A_TIME):
        bounds = starts.clip(first, first + _ROWS_AT_A_TIME)
        entries, flags = np.flatnonzero(np.diff(bounds)), np.empty(bounds[-1] - first)
        selection = (AxisSelection((0,), np.diff(bounds)[entries], (bounds - starts)[entries]),)
        Reads().run(
            decoding_reads(table, len(entries), entries, selection, flags, bounds[entries] - first)
        )
        for row in np.flatnonzero((flags != 0) & (flags != 1))[:1].tolist():
            entry = int(starts.searchsorted(first + row, "right")) - 1
            raise ValueError(
                f"{table.place(entry)} holds {flags[row]:g} in row {first + row - starts[entry]}, "
                "but a key in `episodes` names flags that are 1 on an episode's last row, and "
                "otherwise 0. If these are IDs, pass them as an array: "
                f"`episodes=h5feed.open(path)[{quoted(table.keys[entry])}][:]`. For several files "
                "or groups, join their IDs with `np.concatenate`."
            )
        found.append(first + np.flatnonzero(flags))
    return np.concatenate(found)


@dataclass(frozen=True, eq=False)
class Episodes(Rows):
    keys: tuple[str, ...] = ()
    ids: Integers | None = None  # a code for each row
    flags: Sequence[Table] = ()

    @classmethod
    def of(cls, rows: Rows, episodes: Any) -> Episodes:
        if len(rows.axes) > 1:
            raise ValueError(
                "With several sample axes, each trajectory is an episode already. Drop `episodes`."
            )
        values = array_of([episodes] if isinstance(episodes, str) else episodes)
        is_listed = isinstance(episodes, str | tuple | list | set) and len(values) > 0
        if (
            is_listed
            and all(isinstance(x, str) for x in values)
            and len(set(values)) == len(values)
        ):
            return cls(**vars(rows), keys=tuple(values))
        if values.dtype == bool:
            raise TypeError(
                "`episodes` takes an ID for each row, and these look like flags. For flags on the "
                "last rows, pass their key, or `np.cumsum([0, *flags[:-1]])`."
            )
        return cls(**vars(rows), ids=label_codes(values, "episodes"))

    @property
    def further_keys(self) -> tuple[str, ...]:
        return self.keys

    def with_further(self, tables: Sequence[Table]) -> Sampling:
        return replace(self, flags=tables)

    def without_positions(self) -> Sampling:
        return Rows(self.axes, self.stride, self.across_files, self.shortest, self.chosen)

    def _index(self, entries: IndexEntries, uses: Sequence[Use]) -> RowIndex:
        own = [use.axes for use in uses]
        flags = [SampleAxes(table, (0,)) for table in self.flags]
        lengths = common_extents(own + flags, self.shortest)[:, 0]
        if self.ids is None:
            firsts = np.concatenate([_flagged(table, lengths) for table in self.flags]) + 1
        elif len(self.ids) == lengths.sum():
            firsts = np.flatnonzero(np.diff(self.ids)) + 1
        else:
            raise ValueError(
                f"{entries.place(0)}: `episodes` has {len(self.ids):,} IDs, but there are "
                f"{lengths.sum():,} rows in all. Give one for each, file by file and group by "
                f"group."
            )
        index = EpisodeIndex(uses, self, lengths, firsts)
        index.check_lengths(entries)
        return index


class EpisodeIndex(RowIndex):
    """Its grid has a piece for each episode or, where one runs on into further entries, for its
    rows in each. Positions are still rows of the entries' arrays."""

    def __init__(
        self, uses: Sequence[Use], options: Episodes, lengths: Integers, firsts: Integers
    ) -> None:
        """`firsts` are rows at which episodes start, counted through `lengths` rows of each
        entry."""
        super().__init__(uses, options)
        self._entry_starts = starts = np.concatenate([[0], np.cumsum(lengths)])
        ends = starts[[0, -1]] if options.across_files else starts
        self._borders = borders = np.unique(np.concatenate([firsts, ends]), return_counts=True)[0]
        cuts = np.unique(np.concatenate([borders, starts]), return_counts=True)[0]
        self._cuts, self._episodes = cuts[:-1], borders.searchsorted(cuts[:-1], "right") - 1
        entries = starts.searchsorted(self._cuts, "right") - 1
        lows, highs = borders[self._episodes], borders[self._episodes + 1]
        self._pieces = np.column_stack([entries, lows - starts[entries], highs - starts[entries]])

        begin, end = lows + self.lead, highs - (self.span - 1 - self.lead)
        before, after = (self._steps(np.minimum(x, end) - begin) for x in (cuts[:-1], cuts[1:]))
        self._piece_firsts = begin + before * self.stride - starts[entries]
        self._piece_offsets = np.concatenate([[0], np.cumsum(after - before)])
        self._offsets = self._piece_offsets[self._cuts.searchsorted(starts)]
        self.counts, self.length = np.diff(self._offsets)[:, None], int(self._offsets[-1])

        # Rows with one ID are one episode to a split, even if others lie between them.
        self._units = np.arange(len(borders) - 1)
        if options.ids is not None:
            owners = (starts.searchsorted(borders[:-1], "right") - 1) * (not options.across_files)
            self._units = label_codes(options.ids[borders[:-1]] * len(starts) + owners, "episodes")

    def check_lengths(self, entries: IndexEntries) -> None:
        rows = np.diff(self._borders)
        if len(short := np.flatnonzero(rows < self.span)):
            entry, first, _ = self._pieces[self._episodes.searchsorted(short[0])]
            message = (
                f"{len(short):,} of {len(rows):,} episodes are too short for a sample, which "
                f"spans {self.span:,} rows. The first starts at row {first:,} of "
                f"{entries.place(entry)}, and has {rows[short[0]]:,}. To use such rows too, give "
                "the fields a `pad`, or shorten `window` or `shift`."
            )
            if not self.length:
                raise ValueError(message)
            warnings.warn(message, stacklevel=8)

    def grid(self) -> Grid:
        if not len(self._pieces):
            return super().grid()
        counts = np.diff(self._piece_offsets)
        grid = Grid(self.length, len(self.lengths), (self.stride,), self._piece_offsets, counts)
        return grid._replace(firsts=self._piece_firsts, episodes=self._pieces)

    def _piece_of(self, numbers: Any) -> Any:
        return self._piece_offsets.searchsorted(numbers, "right") - 1

    def locate(self, number: int) -> tuple[int, Position]:
        piece = self._piece_of(number)
        row = (
            self._piece_firsts.item(piece)
            + (number - self._piece_offsets.item(piece)) * self.stride
        )
        return self._pieces.item(piece, 0), row

    def _samples_before(self, entries: Integers, rows: Integers) -> Integers:
        if not self.length:
            return np.zeros_like(entries)
        starts = self._entry_starts
        rows = np.minimum(starts[entries] + rows.clip(0), starts[entries + 1])
        pieces = self._cuts.searchsorted(rows, "right") - 1
        steps = self._steps(rows - starts[self._pieces[pieces, 0]] - self._piece_firsts[pieces])
        numbers: Integers = self._piece_offsets[pieces] + steps
        return numbers.clip(max=self._piece_offsets[pieces + 1])

    def _nearest(self, entries: Integers, positions: Integers) -> Integers:
        return self._samples_before(entries, positions[0])

    def footprint(self, use: Use) -> Footprint:
        return super().footprint(use)._replace(pads_episodes=use.field.pad is not None)

    def require_fit(self, use: Use) -> None:
        super().require_fit(use)
        counts, steps = np.diff(self._piece_offsets), use.field.steps
        (entries, lows, highs), firsts = self._pieces.T, self._piece_firsts
        leaves = (firsts + steps.min() < lows) | (
            firsts + (counts - 1) * self.stride + steps.max() >= highs
        )
        for piece in np.flatnonzero(leaves & (counts > 0) & (use.field.pad is None))[:1]:
            raise self._does_not_fit(use.axes, entries[piece])

    def _episode_rows(self, samples: Samples) -> tuple[Integers, Integers]:
        _, lows, highs = self._pieces[self._piece_of(samples.numbers)].T
        return lows, highs

    def unpadded_rows(self, window: Sequence[int], uses: Sequence[Use]) -> RowBounds:
        return self._episode_rows

    def _lines(self, lengths: Integers) -> Integers:
        rows = np.diff(self._borders)
        counts = self._steps(rows - self.span + 1)
        return np.column_stack([np.full(len(rows), self.lead), counts, rows])[counts > 0]

    def reaches(self, samples: Samples, uses: Sequence[Use]) -> list[Reach]:
        steps = np.concatenate([[0], *(use.field.steps for use in uses)])
        lows, highs = self._episode_rows(samples)
        rows = (
            (samples.positions[0] + step).clip(lows, highs - 1)
            for step in (steps.min(), steps.max())
        )
        return [self._reach(samples.entries, each, True) for each in rows]

    def episodes(self, samples: Samples) -> tuple[Integers, Integers]:
        sizes = np.bincount(self._units, np.diff(self._borders)).astype(np.int64)
        return sizes, self._units[self._episodes[self._piece_of(samples.numbers)]]

    def identity(self) -> list[bytes]:
        return [self._borders.astype("<i8").tobytes()]
