"""A read is a selection for each sample, on its way from the arrays of one table into buffers."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..layout.layout import Encoding
from ..layout.selection import Integers, PerSample, Selection, counting, of_samples
from .table import Table


class Cast(NamedTuple):
    """What the copy makes of each stored element. The buffer's dtype is the type to convert to."""

    # For a member of a compound: its dtype, its offset, and its strides if it is itself an array.
    dtype: np.dtype[Any] | None = None
    offset: int = 0
    strides: tuple[int, ...] = ()
    bfloat16: bool = False  # whether the buffer's 16-bit integers stand for bfloat16
    fill: NDArray[Any] | None = None  # what padding holds: one value, or one for each scale
    scales: NDArray[Any] | None = None  # two rows: the result is (value + first) * second
    names: tuple[str, ...] = ()  # the path to the member
    unpacked_in: np.dtype[Any] | None = None  # if set, each array's packing is undone first


def decoding_cast(encoding: Encoding) -> Cast:
    """The cast that gives an array's decoded values."""
    return Cast(encoding.decoding.view, unpacked_in=encoding.decoding.unpacked_in)


# A buffer and its cast. The buffer's first axis counts elements, and the member's axes follow.
Output = tuple[NDArray[Any], Cast]


class Read(NamedTuple):
    table: Table
    dtype: np.dtype[Any]  # of the stored elements
    size: int  # the number of samples
    arrays: PerSample  # each sample's array in the table
    selection: Selection
    outputs: tuple[Output, ...]
    places: PerSample = -1  # each sample's first element in the buffers; -1 fills them in order
    scale_start: PerSample = 0  # the scale of each sample's first element

    def take(self, samples: Integers) -> Read:
        """The same read for some of the samples, which keep their places."""
        places = of_samples(self.places, samples)
        if isinstance(places, int) and places < 0:
            places = samples * (len(self.outputs[0][0]) // self.size)
        return self._replace(
            size=len(samples),
            arrays=of_samples(self.arrays, samples),
            selection=tuple(axis.take(samples) for axis in self.selection),
            places=places,
            scale_start=of_samples(self.scale_start, samples),
        )

    def elements(self) -> tuple[Integers, Integers]:
        """The number of elements in each sample, and the place of each element in the buffers."""
        arrays = np.broadcast_to(self.arrays, self.size)
        extents = self.table.shapes[arrays]
        ranks = np.array([each.ndim for each in self.table.encodings])[
            self.table.encoding_numbers[arrays]
        ]
        whole = np.arange(extents.shape[1]) < ranks[:, None]
        whole[:, [number for axis in self.selection for number in axis.axes]] = False
        sizes = extents.prod(axis=1, where=whole)
        for axis in self.selection:
            sizes *= axis.length
        if isinstance(self.places, int) and self.places < 0:
            return sizes, np.arange(sizes.sum())
        return sizes, np.broadcast_to(self.places, self.size).repeat(sizes) + counting(sizes)

    def into(self, buffer: NDArray[Any], sizes: Integers) -> Read:
        """The same read, of unchanged elements that go end to end into another buffer."""
        return self._replace(
            dtype=buffer.dtype, outputs=((buffer, Cast()),), places=np.cumsum(sizes) - sizes
        )


class Reader(Protocol):
    """What a read in Python needs in order to read further arrays. See reads.py."""

    def run(self, reads: list[Read]) -> None: ...

    def find_runs(self, table: Table, arrays: PerSample, rows: Integers) -> Integers: ...

    def find_values(
        self, table: Table, arrays: PerSample, elements: NDArray[Any], unit: int
    ) -> Integers: ...
