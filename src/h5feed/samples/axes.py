"""Which axes of a field's arrays the samples lie along, and how long those axes are."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import quoted
from ..layout.layout import Recipe
from ..layout.selection import Integers
from ..read.table import Table
from ..scan.query import IndexEntries


class SampleAxes:
    """`along` has the stored axes that samples lie along, for each encoding of the table."""

    lent: Integers | None = None  # the extents of other fields, for where its own array is absent

    def __init__(
        self, table: Table, axes: Sequence[int], fewer: bool = False, unit: int = 1
    ) -> None:
        """With `fewer`, the arrays may have only the first few of the axes. So many elements as
        `unit` count as one position."""
        self.unit = unit
        self.table, self.along = table, list[tuple[int, ...]]()
        for number, encoding in enumerate(table.encodings):
            order = encoding.axes
            present = itertools.takewhile(range(-len(order), len(order)).__contains__, axes)
            self.along.append(along := tuple(order[axis] for axis in present))
            least = max(len(self.along[0]), 1) if fewer else len(axes)
            if len(set(along)) != least or len(along) != least:
                raise self._missing(table.first_with(number), axes)
            if encoding.recipe == Recipe.SPARSE and along == (1,):
                kind, line = ("CSC", "row") if order[0] else ("CSR", "column")
                raise ValueError(
                    f"{table.place(table.first_with(number))} is a {kind} matrix, so taking one "
                    f"{line} would read all of it. Use `axis={order[0]}`, or save the matrix "
                    "transposed."
                )
        self.count = len(self.along[0])

    def _missing(self, entry: int, axes: Sequence[int]) -> ValueError:
        place, shape = self.table.place(entry), self.table.decoded_shape(entry)
        whole = "to every sample with `Field(key, whole=True)`."
        if not shape:
            return ValueError(f"{place} is a scalar, so it has no rows. Give it {whole}")
        return ValueError(
            f"{place} has the shape {shape}, but samples lie along the axes {tuple(axes)}, which "
            f"must exist and differ. Name its own with `Field(key, axis=...)`, or give it {whole}"
        )

    def along_in(self, entry: int) -> tuple[int, ...]:
        return self.along[int(self.table.encoding_numbers[entry])]

    def extents(self) -> Integers:
        """It has a row for each entry."""
        along = np.array(self.along)[self.table.encoding_numbers]
        extents = np.take_along_axis(self.table.shapes, along, axis=1)
        if self.unit > 1:
            extents, rests = np.divmod(extents, self.unit)
            for entry in np.flatnonzero(rests.any(axis=1))[:1].tolist():
                raise ValueError(
                    f"{self.table.place(entry)} has the shape {self.table.decoded_shape(entry)}, "
                    "whose lengths under the patches are no multiples of its `resolution` of "
                    f"{self.unit}. Check that number."
                )
        if (absent := self.table.absent) is not None:
            extents[absent] = 0 if self.lent is None else self.lent[absent, : self.count]
        return extents


def lend_extents(fields: Sequence[SampleAxes]) -> None:
    """An absent array counts as being as long as the longest that is there."""
    if all(field.table.absent is None for field in fields):
        return
    longest = np.zeros((len(fields[0].table), max(field.count for field in fields)), np.int64)
    for field in fields:
        np.maximum(longest[:, : field.count], field.extents(), out=longest[:, : field.count])
    for field in fields:
        field.lent = longest


def common_extents(fields: Sequence[SampleAxes], shortest: bool) -> Integers:
    """For each entry, the least extent along each sample axis. By default they must be equal."""
    leader = max(fields, key=lambda field: field.count)
    extents = leader.extents()
    for field in fields:
        own, shared = field.extents(), extents[:, : field.count]
        if shortest:
            np.minimum(shared, own, out=shared)
            continue
        for entry, axis in np.argwhere(own != shared)[:1].tolist():
            first, table = leader.table, field.table
            same = (
                first.files.paths[first.file_numbers[entry]]
                == table.files.paths[table.file_numbers[entry]]
            )
            stored = [
                each.table.encoding(entry).axes.index(each.along_in(entry)[axis])
                for each in (leader, field)
            ]
            on = [f" on axis {each}" if any(stored) else "" for each in stored]
            on = [
                f"{text} at its `resolution`" if x.unit > 1 else text
                for text, x in zip(on, (leader, field), strict=True)
            ]
            raise ValueError(
                f"{first.place(entry)} has {shared[entry, axis]} rows{on[0]}, but "
                f"{quoted(table.keys[entry]) if same else table.place(entry)} has "
                f"{own[entry, axis]}{on[1]}. Fields must be of equal length. For an array whose "
                "samples lie along other axes, use `Field(key, axis=...)`, and for one that every "
                "sample shares, `Field(key, whole=True)`. For patches on a finer grid, use "
                "`Field(key, resolution=...)`. If the arrays are episodes or subjects, give their "
                "paths or those of their groups in `groups=`. If one only ends sooner, build the "
                'dataset with `lengths="shortest"` and without `across_files`.'
            )
    return extents


def _warn_of_entries_without_arrays(entries: IndexEntries, fields: list[SampleAxes]) -> None:
    absent: list[Any] = [each.table.absent for each in fields]
    if absent and all(each is not None for each in absent) and (empty := np.all(absent, 0)).any():
        warnings.warn(
            f"{empty.sum():,} of {entries.total():,} files or groups give no sample, because they "
            f"have none of the fields' arrays. The first is {entries.place(int(empty.argmax()))}. "
            "To give them samples, add a field that they have.",
            stacklevel=8,
        )


def prepare_axes(entries: IndexEntries, fields: list[SampleAxes], unit: str) -> None:
    """Call it before an index is made of these fields, whose samples are `unit`, such as rows."""
    lend_extents(fields)
    _warn_of_entries_without_arrays(entries, fields)
    if not fields:
        raise ValueError(
            f"{entries.place(0)}: no field has {unit}. Name an array that is not `whole`, or use "
            "`ItemDataset`. (A list is a column of your own: put keys in a tuple.)"
        )
