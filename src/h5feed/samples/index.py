"""What every kind of sample offers. items.py, rows.py and patches.py are the kinds.

A `Sampling` holds a dataset's arguments, and makes an `Index` of them once the files are scanned.
The index says which entry and position each sample's number means, and which part of a field's
array belongs to a position.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..layout.selection import AxisSelection, Integers, Selection
from ..read.table import Table
from ..scan.query import IndexEntries
from ..storage.fork import Lazy, lazy
from .axes import SampleAxes
from .blocks import Blocks, StoredArrays, even_blocks
from .numbers import ravel

# A row, a position on each of several axes, or None for an item.
Position = int | tuple[int, ...] | None


class Placement(Protocol):
    """The options of a field that say where its samples lie. `Field` describes them."""

    @property
    def window(self) -> Sequence[int] | None: ...
    @property
    def shift(self) -> int: ...
    @property
    def pad(self) -> Any: ...
    @property
    def whole(self) -> bool: ...
    @property
    def axis(self) -> Any: ...
    @property
    def resolution(self) -> int: ...
    @property
    def default(self) -> Any: ...
    @property
    def has_default(self) -> bool: ...
    @property
    def moves(self) -> bool: ...
    @property
    def steps(self) -> Integers: ...


class Use(NamedTuple):
    """A field that is cut into samples, with the axes of its arrays that those lie along."""

    field: Placement
    axes: SampleAxes


class Samples(NamedTuple):
    """Where some samples come from."""

    numbers: Integers  # in their dataset
    entries: Integers
    positions: Integers  # a row for each sample axis

    @property
    def size(self) -> int:
        return len(self.numbers)

    def take(self, some: Any) -> Samples:
        return Samples(self.numbers[some], self.entries[some], self.positions[:, some])


class Grid(NamedTuple):
    """An index as the core takes it. In each entry, the samples count through a grid in C order."""

    length: int
    entries: int
    strides: tuple[int, ...] = ()  # for each sample axis; without any, each entry is one sample
    offsets: Integers | None = None  # each entry's first sample, and then the length
    # These three have a row for each entry, with a number for each sample axis.
    counts: Integers | None = None
    firsts: Integers | None = None  # the first position, if it is not 0
    lasts: Integers | None = None  # the furthest position, to which any beyond it move back
    listed: Integers | None = None  # in place of a grid, a row of all positions for each axis
    # With episodes, the members above describe each piece of an episode that lies in one entry.
    # This has a row for each piece, with that entry, the episode's first row, and the row after its
    # last.
    episodes: Integers | None = None


class Footprint(NamedTuple):
    """How a field's samples lie in its arrays. By default each is a whole array."""

    use: Use | None = None
    window: tuple[int, ...] = ()  # the length of the axis that it puts first; -1 where that varies
    box: tuple[int, ...] = ()  # the lengths of a sample on the sample axes, if it keeps those
    pad: Any = None  # as in `Field`
    # If a sample can reach into the next entry: where each entry's rows start among those of all,
    # and then their end.
    starts: Integers | None = None
    is_one_row: bool = False  # whether a sample is just the row at its position, on a single axis
    pads_episodes: bool = False  # whether a sample can reach outside its episode
    fill: Any = None  # the number that stands where nothing is stored, if anything needs one


class AxisPlan(NamedTuple):
    """One axis of the selection of a sample at the origin."""

    selection: AxisSelection
    follows: int = -1  # the sample axis whose position is added to its start
    unit: int = 1  # the elements for each step of that position


class Reach(NamedTuple):
    """For each of some samples, the entry and the row of the first or the last that it reads."""

    entries: Integers
    rows: Integers


# Gives each sample's place in a column of the user's own values.
Numbering = Callable[[Samples], Integers]
by_number, by_entry = operator.attrgetter("numbers"), operator.attrgetter("entries")


# Gives each sample the first row that is not padding, and the first after it that is.
RowBounds = Callable[[Samples], tuple[Integers, Integers]]


def describe_position(entry: int, position: Position) -> str:
    if position is None:
        return f"item {entry}"
    return f"row {position}" if isinstance(position, int) else f"position {position}"


class Sampling(abc.ABC):
    axes: tuple[int, ...] = ()
    shortest = False
    chosen = True  # false where `axes` is only the default
    axis_advice = ""  # how to choose them in a MATLAB file

    @abc.abstractmethod
    def misplaced(self, field: Placement, origin: str | None) -> str:
        """What is wrong with a field, or with this kind of `Origin`, in such a dataset."""

    @abc.abstractmethod
    def index(self, entries: IndexEntries, uses: Sequence[Use]) -> Index: ...

    def axes_of(self, field: Placement, table: Table) -> SampleAxes | None:
        """None if each sample takes a whole array."""
        return None

    def single_axes(self, field: Placement) -> tuple[int, ...]:
        """Those of the field's sample axes on which a sample has only one position."""
        return ()

    def without_unwritten(self, arrays: Sequence[tuple[Placement, Table]]) -> list[Table]:
        """Each field's table, once any last rows that were never written are left out or
        accepted."""
        return [table for _, table in arrays]

    @property
    def further_keys(self) -> tuple[str, ...]:
        """The arrays that the index is made from, beside those of the fields."""
        return ()

    def with_further(self, tables: Sequence[Table]) -> Sampling:
        """Takes a table for each of `further_keys`."""
        return self

    def without_positions(self) -> Sampling:
        """What is worth keeping once the index has been made."""
        return self


class Index(Lazy, abc.ABC):
    length: int
    position_shape: tuple[int, ...] = ()
    joins_entries = False  # whether a window can continue into the next entry
    borders_part_samples = True  # whether samples on two sides of a place in order share nothing
    _offsets: Integers

    @property
    def offsets(self) -> Integers:
        """Each entry's first sample, and then the length."""
        view = self._offsets.view()
        view.flags.writeable = False
        return view

    def _count(self, counts: Integers, place: str) -> None:
        """`counts` has the samples of each entry along each axis."""
        if counts.prod(axis=1, dtype=float).sum() >= 2**62:
            raise ValueError(f"{place}: the files claim more samples than can be counted.")
        self._offsets = np.concatenate([[0], np.cumsum(counts.prod(axis=1))])
        self.length = int(self._offsets[-1])

    @abc.abstractmethod
    def grid(self) -> Grid: ...

    @lazy
    def _grid(self) -> Grid:
        return self.grid()

    def samples(self, numbers: Integers) -> Samples:
        return Samples(numbers, *_core.find_samples(self._grid, np.ascontiguousarray(numbers)))

    def positions(self, samples: Samples) -> list[Position]:
        """As a user sees them."""
        if self.position_shape:
            return list(map(tuple, samples.positions.T.tolist()))
        return samples.positions[0].tolist() if len(samples.positions) else [None] * samples.size

    def locate(self, number: int) -> tuple[int, Position]:
        samples = self.samples(np.array([number]))
        return int(samples.entries[0]), self.positions(samples)[0]

    def _nearest(self, entries: Integers, positions: Integers) -> Integers:
        """The number that a sample at each of these places would have, or any if there is none."""
        grid = self._grid
        if grid.counts is None:
            return entries
        firsts = 0 if grid.firsts is None else grid.firsts[entries]
        cells = -((firsts - positions.T) // grid.strides)
        return self._offsets[entries] + ravel(cells.T, grid.counts[entries])

    def find(self, entries: Integers, positions: Integers) -> Integers:
        """The inverse of `samples`, with -1 where there is no sample."""
        if not self.length:
            return np.full(len(entries), -1)
        found = self.samples(self._nearest(entries, positions).clip(0, self.length - 1))
        is_there = (found.entries == entries) & (found.positions == positions).all(axis=0)
        return np.where(is_there, found.numbers, -1)

    @abc.abstractmethod
    def used_entries(self) -> Integers:
        """The others are empty and are never read, so their dtypes and shapes do not matter."""

    # For compiling a field

    def footprint(self, use: Use) -> Footprint:
        return Footprint()

    def base_selection(
        self, footprint: Footprint, along: tuple[int, ...], rest: Selection
    ) -> tuple[list[AxisPlan], list[AxisPlan]]:
        """The axes that come before `rest`, of which any window is the last, and those of `rest`.

        `along` has the sample axes of an array, and `rest` is what `Field.select` picks from it.
        """
        return [], list(map(AxisPlan, rest))

    def require_fit(self, use: Use) -> None:
        """Raises unless a field that was not there when the index was made has every sample."""

    @abc.abstractmethod
    def numbering(self, length: int, uses: Sequence[Use]) -> Numbering:
        """Raises a clause unless a column of this length has a value for every sample."""

    def unpadded_rows(self, window: Sequence[int], uses: Sequence[Use]) -> RowBounds:
        raise NotImplementedError

    def stored_position(
        self, footprint: Footprint, entry: int, position: Position, step: int
    ) -> tuple[int, Position]:
        """Where a sample reads at one of its window's steps."""
        return entry, position

    # For splitting

    @abc.abstractmethod
    def stored_sizes(self) -> Integers:
        """The positions that each entry stores, whichever of them a sample can start at."""

    def why_shared(self, uses: Sequence[Use], arrays: Integers) -> str:
        """What makes samples of one array share elements, as a clause. It is empty if none do.

        `arrays` has a row for each use, with a number for each entry's array, or -1 for none.
        """
        return ""

    def reaches(self, samples: Samples, uses: Sequence[Use]) -> list[Reach]:
        """The first and the last. A sample's own position counts, and padding does not."""
        return [Reach(samples.entries, np.zeros_like(samples.entries))] * 2

    def sizes_in_order(self) -> Integers:
        """For a split into consecutive stretches: the places that each entry has."""
        return np.diff(self.offsets)

    def place_in_order(self, samples: Samples, reach: Reach, starts: Integers) -> Integers:
        """`starts` has the first of each entry's places."""
        return samples.numbers

    def overlapping(
        self, ours: Samples, theirs: Samples | None, uses: Sequence[Use]
    ) -> NDArray[np.bool_]:
        """For each of our samples, whether it may share an element with one of theirs. Without
        those, some are true if any two of ours may. It does not know of links."""
        if theirs is None:
            return np.bincount(ours.entries) > 1
        return np.isin(ours.entries, theirs.entries)

    def reads_beyond(
        self, samples: Samples, uses: Sequence[Use], earlier: Samples, earlier_uses: Sequence[Use]
    ) -> bool:
        """Whether these samples read anything that the earlier ones did not reach."""
        return False

    def episodes(self, samples: Samples) -> tuple[Integers, Integers] | None:
        """The rows that each episode stores, and each sample's episode. None if entries are all
        the episodes that there are."""
        return None

    # For the loader

    def blocks(self, arrays: Sequence[StoredArrays], size: int | None) -> Blocks:
        """`size` is the samples in a block, if the user has chosen it."""
        return even_blocks(self.length, size)

    def identity(self) -> list[bytes]:
        """What tells it from another index with the same offsets. Saved states depend on it."""
        return []
