"""Reads the arrays that some rows of derived arrays are made from."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from ..layout.layout import Encoding, Recipe
from ..layout.selection import AxisSelection, Integers, PerSample, Selection, groups, of_samples
from . import buffers
from .read import Read, decoding_cast
from .rounds import Round, Rounds
from .table import Table

_INT64 = np.dtype(np.int64)


def decoding_reads(
    table: Table,
    count: int,
    arrays: PerSample,
    selection: Selection,
    out: NDArray[Any],
    places: PerSample,
) -> list[Read]:
    """Reads that give decoded values. There is one for each encoding among the arrays."""

    def make(encoding: Encoding) -> Read:
        outputs = ((out, decoding_cast(encoding)),)
        return Read(table, encoding.dtype, count, arrays, selection, outputs, places)

    if isinstance(arrays, int):
        return [make(table.encoding(arrays))]
    return [
        make(table.encodings[n]).take(these) for n, these in groups(table.encoding_numbers[arrays])
    ]


class DerivedRows(NamedTuple):
    """Some rows of the derived arrays of a table."""

    table: Table
    arrays: PerSample
    rows: Integers

    @property
    def sources(self) -> Table:
        assert self.table.sources is not None
        return self.table.sources

    def source(self, nth: int) -> PerSample:
        """For each row, the number in `sources` of its array's nth source."""
        if isinstance(self.arrays, int):
            return int(self.table.offsets.item(self.arrays)) + nth
        return np.asarray(self.table.offsets[self.arrays] + nth)

    def take(self, these: Integers) -> DerivedRows:
        return DerivedRows(self.table, of_samples(self.arrays, these), self.rows[these])

    def plan(
        self, nth: int, starts: Integers, lengths: PerSample, dtype: np.dtype[Any]
    ) -> tuple[NDArray[Any], Round]:
        """A buffer for a run of each row's nth source, and the reads that will fill it.

        Those sources must agree in the shape of a row, and hold numbers or else have this dtype.
        """
        sources, numbers, count = self.sources, self.source(nth), len(self.rows)
        own = sources.shape(of_samples(numbers, 0))
        shape, places = own[1:], -1
        total = count * lengths if isinstance(lengths, int) else int(lengths.sum())
        if not isinstance(lengths, int):
            places = (lengths.cumsum() - lengths) * math.prod(shape)
        buffer = buffers.empty((total, *shape), dtype)
        selection = (AxisSelection((0,), lengths, starts),)[: len(own)]  # a scalar has no axis
        return buffer, [*decoding_reads(sources, count, numbers, selection, buffer.ravel(), places)]

    def fetch(
        self, nth: int, starts: Integers, lengths: PerSample, dtype: np.dtype[Any]
    ) -> Rounds[NDArray[Any]]:
        buffer, reads = self.plan(nth, starts, lengths, dtype)
        yield reads
        return buffer

    def spans(self) -> Rounds[tuple[Integers, Integers]]:
        """Each row's start and length in its first source. The second source holds the offsets."""
        recipe = self.table.encoding(of_samples(self.arrays, 0)).recipe
        if recipe == Recipe.RAGGED_BY_RANGES:
            (starts, first), (stops, second) = (self.plan(n, self.rows, 1, _INT64) for n in (1, 2))
            yield first + second
        elif recipe == Recipe.RAGGED_BY_ENDS:
            starts, first = self.plan(1, np.maximum(self.rows - 1, 0), 1, _INT64)
            stops, second = self.plan(1, self.rows, 1, _INT64)
            yield first + second
            starts *= self.rows > 0
        else:
            pairs = yield from self.fetch(1, self.rows, 2, _INT64)
            starts, stops = pairs[::2].copy(), pairs[1::2]
        lengths, limits = stops - starts, self.sources.shapes[self.source(0), 0]
        # Any of the four is negative if the offsets are wrong, even where a difference overflows.
        signs = starts | stops | lengths | (limits - stops)
        if signs.item(i := int(signs.argmin())) < 0:
            raise FormatError(
                f"{self.sources.place(of_samples(self.source(1), i))} says that row {self.rows[i]} "
                f"runs from {starts[i]} to {stops[i]}, but offsets must never fall, and must lie "
                f"from 0 to {limits[i] if limits.ndim else limits}, the number of values. Check "
                "that this array holds the offsets, or write the file again."
            )
        return starts, lengths
