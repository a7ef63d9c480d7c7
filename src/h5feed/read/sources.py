"""Reads the arrays that some rows of derived arrays are made from."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout.layout import Encoding
from ..layout.selection import AxisSelection, Integers, PerSample, Selection, groups, of_samples
from . import buffers
from .read import Read, Reader, decoding_cast
from .table import Table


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

    reader: Reader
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
        return DerivedRows(
            self.reader, self.table, of_samples(self.arrays, these), self.rows[these]
        )

    def plan(
        self, nth: int, starts: Integers, lengths: PerSample, dtype: np.dtype[Any]
    ) -> tuple[NDArray[Any], list[Read]]:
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
        return buffer, decoding_reads(sources, count, numbers, selection, buffer.ravel(), places)

    def fetch(
        self, nth: int, starts: Integers, lengths: PerSample, dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        buffer, reads = self.plan(nth, starts, lengths, dtype)
        self.reader.run(reads)
        return buffer
