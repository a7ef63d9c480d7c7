"""Which entry and position each sample number means. rows.py and patches.py build on this."""

from __future__ import annotations

import abc
import operator
from typing import Any, NamedTuple

import numpy as np

from ..layout.selection import Integers, PerSample, of_samples
from ..scan.query import IndexEntries
from ..storage.fork import Lazy, lazy

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)

# A row, a position on each of several axes, or None for an item.
Position = int | tuple[int, ...] | None


class Samples(NamedTuple):
    """Where the samples of a batch come from."""

    size: int
    entries: PerSample
    # None for items. Patches, and rows on several axes, have a line of these for each axis.
    rows: Any
    numbers: Integers  # in the dataset

    def each_entry(self) -> Integers:
        return np.full(self.size, self.entries) if isinstance(self.entries, int) else self.entries

    def take(self, slots: Integers) -> Samples:
        rows = None if self.rows is None else self.rows.take(slots, -1)
        return Samples(len(slots), of_samples(self.entries, slots), rows, self.numbers[slots])

    def positions(self) -> list[Position]:
        if self.rows is None:
            return [None] * self.size
        return [*(self.rows.tolist() if self.rows.ndim == 1 else map(tuple, self.rows.T.tolist()))]


def describe_position(entry: int, position: Position) -> str:
    if position is None:
        return f"item {entry}"
    return f"row {position}" if isinstance(position, int) else f"position {position}"


class Index(Lazy, abc.ABC):
    length: int
    _offsets: Integers  # each entry's first sample, and then the length

    @property
    def offsets(self) -> Integers:
        view = self._offsets.view()
        view.flags.writeable = False
        return view

    def _count(self, counts: Integers, place: str) -> None:
        """`counts` has the samples of each entry along each axis."""
        if counts.prod(axis=1, dtype=float).sum() >= 2**62:
            raise ValueError(f"{place}: the files claim more samples than can be counted.")
        self._offsets = np.concatenate([[0], np.cumsum(counts.prod(axis=1))])
        self.length = int(self._offsets[-1])

    def _within_entries(self, indices: Integers) -> tuple[PerSample, Integers]:
        """Each sample's entry, and its number within that."""
        if len(self._offsets) == 2:
            return 0, indices
        entries = self._offsets.searchsorted(indices, "right") - 1
        return entries, indices - self._offsets[entries]

    def used_entries(self) -> Integers:
        """The others are empty and are never read, so their dtypes and shapes do not matter."""
        return np.arange(len(self._offsets) - 1)

    @abc.abstractmethod
    def samples(self, indices: Integers) -> Samples: ...

    def locate(self, index: int) -> tuple[int, Position]:
        samples = self.samples(np.array([index]))
        return int(samples.each_entry()[0]), samples.positions()[0]


class ItemIndex(Index):
    """Each entry is a sample."""

    def __init__(self, entries: IndexEntries) -> None:
        self.length = entries.total()

    @lazy
    def _offsets(self) -> Integers:
        return np.arange(self.length + 1)

    def used_entries(self) -> Integers:
        return np.arange(self.length)

    def samples(self, indices: Integers) -> Samples:
        return Samples(len(indices), indices, None, indices)

    def locate(self, index: int) -> tuple[int, Position]:
        return index, None


def unravel(numbers: Integers, counts: Integers) -> Integers:
    """Like `np.unravel_index`, but `counts` may have a row for each number."""
    cells = np.empty((counts.shape[-1], len(numbers)), np.int64)
    for axis in range(len(cells) - 1, 0, -1):
        numbers, cells[axis] = np.divmod(numbers, counts[..., axis])
    cells[0] = numbers
    return cells


def ravel(cells: Integers, counts: Integers) -> Integers:
    """The inverse of `unravel`."""
    numbers: Integers = cells[0]
    for axis in range(1, len(cells)):
        numbers = numbers * counts[..., axis] + cells[axis]
    return numbers


def out_of_range(index: int, length: int, place: str) -> IndexError:
    return IndexError(f"{place}: index {index} is out of range for {length} samples.")


def as_indices(indices: Any, length: int, place: str) -> Integers:
    """Checks a slice, mask or sequence of indices, and counts negative ones from the end."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(length))
    array = None
    packed = type(indices) is np.ndarray and indices.dtype == _INT64 and indices.ndim == 1
    # The loader's usual case takes one pass, because a negative number is huge when unsigned.
    if packed and len(indices) and 0 <= indices.item(indices.view(_UINT64).argmax()) < length:
        return np.ascontiguousarray(indices)
    first = indices[0] if isinstance(indices, list) and indices else True
    if type(first) is int or "bool" not in str(getattr(first, "dtype", type(first))):
        try:
            array = np.fromiter(map(operator.index, indices), np.int64, len(indices))
        except OverflowError:
            raise out_of_range(max(indices, key=abs), length, place) from None
        except TypeError:  # perhaps a mask
            pass
    if array is None:
        array = np.asarray(indices)
    if array.dtype.kind == "b" and array.ndim == 1:
        if len(array) != length:
            raise IndexError(f"{place}: a mask of {len(array)} does not fit {length} samples.")
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{place}: samples are chosen by an integer, a slice, or a flat sequence of integers, "
            f"not by {array.dtype} of shape {array.shape}."
        )
    if not array.size:
        return np.empty(0, np.int64)
    low, high = int(array.min()), int(array.max())
    if low < -length or high >= length:
        raise out_of_range(high if high >= length else low, length, place)
    array = np.ascontiguousarray(array, np.int64)
    return array % length if low < 0 else array
