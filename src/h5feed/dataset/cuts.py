"""A cut says which part of a field's array belongs to a sample at a position.

It may be the whole array, a row or window, a ragged row, or a patch. Each gives a selection, so all
that comes after is the same for every kind.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..fields.options import Field
from ..layout.layout import Encoding
from ..layout.selection import AxisSelection, PerSample, Selection
from ..read import ragged
from ..read.ragged import Runs
from ..read.table import Table
from ..samples.axes import SampleAxes
from ..samples.index import Samples
from ..samples.patches import PatchIndex
from ..samples.rows import RowIndex
from .across import with_one_dtype


class ArrayAxes(NamedTuple):
    """The roles of an array's stored axes."""

    along: tuple[int, ...]  # those that a sample's position is on
    rest: tuple[int, ...]  # those of a row, item or patch, in order; `Field.select` indexes them


# The table and arrays to read from, and the selection.
Placed = tuple[Table, PerSample, Selection]


class Cut:
    """The base class takes the whole array."""

    axes: SampleAxes | None = None
    window: tuple[int, ...] = ()  # the length of the axis that it puts first; -1 where that varies
    size: tuple[int, ...] = ()  # of a patch
    pad: Any = None  # as in `Field`
    across: RowIndex | None = None  # it is set if a sample can reach into the next entry

    def table(self, stored: Table) -> Table:
        """The table that its selections are on, which has an array for each entry too."""
        return stored

    def roles(self, encoding: Encoding, entry: int) -> ArrayAxes:
        """The encoding is that of the entry in `table`."""
        order = encoding.axes
        along = self.axes.along_in(entry) if self.axes else ()
        return ArrayAxes(along, order if self.size else tuple(n for n in order if n not in along))

    def place(
        self,
        table: Table,
        along: tuple[int, ...],
        rest: Selection,
        samples: Samples,
        runs: Runs | None,
    ) -> Placed:
        """`rest` is what `Field.select` picks from a sample at the origin. Ragged rows have
        `runs`."""
        return table, samples.entries, rest


def _row_axis(field: Field) -> AxisSelection:
    """The rows of a sample, counted from its own. Evenly spaced rows make a single box."""
    steps = np.array(field.window or [0], np.int64) + field.shift
    gaps, edge = np.diff(steps), field.pad == "edge"
    if len(gaps) and (gaps != gaps[0]).any():
        return AxisSelection((0,), len(steps), points=steps[:, None], edge=edge)
    return AxisSelection(
        (0,), len(steps), int(steps[0]), int(gaps[0]) if len(gaps) else 1, edge=edge
    )


class Rows(Cut):
    def __init__(self, field: Field, axes: SampleAxes, index: RowIndex) -> None:
        self.axes, self.pad, self.moves = axes, field.pad, field.moves
        self.window = () if field.window is None else (len(field.window),)
        self._rows, self._constant = _row_axis(field), axes.count < index.rank
        if index.starts is not None and field.moves and not self._constant:
            self.across = index

    def table(self, stored: Table) -> Table:
        return with_one_dtype(stored) if self.across else stored

    def place(
        self,
        table: Table,
        along: tuple[int, ...],
        rest: Selection,
        samples: Samples,
        runs: Runs | None,
    ) -> Placed:
        rows, start = self._rows, samples.rows
        outer: Selection = ()
        if start.ndim > 1:
            outer = tuple(
                AxisSelection((axis,), 1, each)
                for axis, each in zip(along, start[:-1], strict=False)
            )
            start = start[-1]
        if self._constant:
            repeated = [AxisSelection((), length, 0, 0) for length in self.window]
            return table, samples.entries, (*outer, *repeated, *rest)
        last = AxisSelection(
            along[-1:], rows.length, start + rows.start if rows.start else start, *rows[3:]
        )
        return table, samples.entries, (*outer, last, *rest)


class RaggedRows(Cut):
    """A ragged row is a window on a flat array, with a start and a length of its own."""

    window = (-1,)

    def __init__(self, axes: SampleAxes) -> None:
        self.axes = axes

    def table(self, stored: Table) -> Table:
        return ragged.flat_table(stored)

    def place(
        self,
        table: Table,
        along: tuple[int, ...],
        rest: Selection,
        samples: Samples,
        runs: Runs | None,
    ) -> Placed:
        assert runs is not None
        table, arrays, axis = runs.place(table, samples.entries)
        return table, arrays, (axis, *rest)


class Patches(Cut):
    def __init__(self, field: Field, axes: SampleAxes, index: PatchIndex) -> None:
        self.axes, self.size = axes, tuple(index.size.tolist())
        if (axes.extents()[index.used_entries()] < index.size).any():
            self.pad = 0 if field.pad is None else field.pad

    def place(
        self,
        table: Table,
        along: tuple[int, ...],
        rest: Selection,
        samples: Samples,
        runs: Runs | None,
    ) -> Placed:
        corners = {(axis,): corner for axis, corner in zip(along, samples.rows, strict=True)}
        selection = tuple(
            axis._replace(start=corners[axis.axes] + axis.start, edge=self.pad == "edge")
            if axis.axes in corners
            else axis
            for axis in rest
        )
        return table, samples.entries, selection


def make_cut(field: Field, axes: SampleAxes | None, index: Any) -> Cut:
    if axes is None:
        return Cut()
    if isinstance(index, PatchIndex):
        return Patches(field, axes, index)
    # On variable-length values, `select` indexes the array, and not the value.
    in_row = field.select is None or axes.table.derived_encodings.any()
    if index.rank == 1 and not field.moves and in_row and ragged.has_runs(axes.table):
        return RaggedRows(axes)
    return Rows(field, axes, index)
