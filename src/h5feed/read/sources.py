"""Reads the arrays that some rows of derived arrays are made from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from ..layout.selection import AxisSelection, Integers, PerSample, groups, of_samples
from . import buffers
from .read import Cast, Read
from .table import ENCODING, OFFSET, SHAPE, LayoutTable

_INT64 = np.dtype(np.int64)


class DerivedRows(NamedTuple):
    """Some rows of the derived arrays of a table."""

    table: LayoutTable
    arrays: Integers
    rows: Integers
    finish: Callable[[list[Read]], None]  # does some reads, and returns when they have ended

    @property
    def sources(self) -> LayoutTable:
        assert self.table.sources is not None
        return self.table.sources

    def source(self, nth: int) -> Integers:
        """For each row, the number in `sources` of its array's nth source."""
        return np.asarray(self.table.arrays[self.arrays, OFFSET] + nth)

    def take(self, these: Integers) -> DerivedRows:
        return self._replace(arrays=self.arrays[these], rows=self.rows[these])

    def plan(
        self, nth: int, starts: Integers, lengths: PerSample, dtype: np.dtype[Any]
    ) -> tuple[NDArray[Any], list[Read]]:
        """A buffer for a run of each row's nth source, and the reads that will fill it.

        Those sources must agree in the shape of a row, and hold numbers or else have this dtype.
        """
        sources, numbers = self.sources, self.source(nth)
        shape = sources.shape(int(numbers[0]))[1:]
        each = np.broadcast_to(lengths, len(numbers))
        stops = np.cumsum(each)
        buffer = buffers.empty((int(stops[-1]), *shape), dtype)
        places, outputs = (stops - each) * math.prod(shape), ((buffer.reshape(-1), Cast()),)
        reads = []
        for encoding, these in groups(sources.arrays[numbers, ENCODING]):
            selection = (AxisSelection((0,), of_samples(lengths, these), starts[these]),)
            which = sources.encodings[encoding].dtype, len(these), numbers[these]
            reads.append(Read(sources, *which, selection, outputs, places[these]))
        return buffer, reads

    def fetch(
        self, nth: int, starts: Integers, lengths: PerSample, dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        buffer, reads = self.plan(nth, starts, lengths, dtype)
        self.finish(reads)
        return buffer

    def spans(self, by_ends: bool = False) -> tuple[Integers, Integers]:
        """Each row's start and length in its first source. The second source holds the offsets."""
        if by_ends:
            stops = self.fetch(1, self.rows, 1, _INT64)
            starts = self.fetch(1, np.maximum(self.rows - 1, 0), 1, _INT64) * (self.rows > 0)
        else:
            starts, stops = self.fetch(1, self.rows, 2, _INT64).reshape(-1, 2).T
        limits = self.sources.arrays[self.source(0), SHAPE]
        for i in np.flatnonzero((starts < 0) | (stops < starts) | (stops > limits))[:1]:
            raise FormatError(
                f"{self.sources.place(self.source(1)[i])} says that row {self.rows[i]} runs from "
                f"{starts[i]} to {stops[i]}, but offsets must never fall, and must lie from 0 to "
                f"{limits[i]}, the number of values. Check that this array holds the offsets, or "
                "write the file again."
            )
        return np.ascontiguousarray(starts), stops - starts
