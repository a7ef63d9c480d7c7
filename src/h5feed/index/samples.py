"""Which entry and row each sample number means."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import quoted
from ..files.fork import lazy
from ..layout.selection import Integers, PerSample, counting, of_samples
from ..read.table import FILE, SHAPE, LayoutTable
from .index import IndexEntries

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


class Samples(NamedTuple):
    """Where the samples of a batch come from."""

    size: int
    entries: PerSample
    rows: Integers | None  # None for items

    def each_entry(self) -> Integers:
        return np.full(self.size, self.entries) if isinstance(self.entries, int) else self.entries

    def take(self, slots: Integers) -> Samples:
        rows = None if self.rows is None else self.rows[slots]
        return Samples(len(slots), of_samples(self.entries, slots), rows)


def _frozen(values: Integers) -> Integers:
    view = values.view()
    view.flags.writeable = False
    return view


class ItemIndex:
    """Each entry is a sample."""

    def __init__(self, entries: IndexEntries) -> None:
        self.length = entries.total()

    @lazy
    def offsets(self) -> Integers:
        return _frozen(np.arange(self.length + 1))

    def samples(self, indices: Integers) -> Samples:
        return Samples(len(indices), indices, None)

    def locate(self, index: int) -> tuple[int, int | None]:
        return index, None


def _lengths(table: LayoutTable) -> Integers:
    for number, encoding in enumerate(table.encodings):
        if not encoding.ndim:
            raise ValueError(
                f"{table.place(table.first_with(number))} is a scalar, so it "
                "has no rows. Give it to every sample with `Field(key, whole=True)`."
            )
    return table.arrays[:, SHAPE].copy()


class RowIndex:
    """In each entry, the samples are evenly spaced rows at which every unpadded field fits."""

    def __init__(
        self,
        entries: IndexEntries,
        tables: Sequence[LayoutTable],
        steps: Sequence[int],
        stride: int,
    ) -> None:
        """`steps` are the row offsets that must lie inside the array for a row to be a sample."""
        if not tables:
            raise ValueError(
                f"{entries.place(0)}: no field has rows. Name an array that is not `whole`, or use "
                "`ItemDataset`. (A list is a column of your own: put keys in a tuple.)"
            )
        leader = tables[0]
        self.lengths = _lengths(leader)  # source rows in each entry
        for table in tables[1:]:
            for entry in np.flatnonzero(_lengths(table) != self.lengths)[:1].tolist():
                same = table.files.paths[table.arrays[entry, FILE]] == entries.file(entry)
                raise ValueError(
                    f"{leader.place(entry)} has {self.lengths[entry]} rows, but "
                    f"{quoted(table.keys[entry]) if same else table.place(entry)} has "
                    f"{table.shape(entry)[0]}. Fields must be of equal length; for an array that "
                    "every sample shares, use `Field(key, whole=True)`."
                )
        self._first, self.stride = -min(steps), stride
        span = max(steps) - min(steps) + 1
        counts = np.maximum((self.lengths - span) // stride + 1, 0)
        if self.lengths.any() and not counts.any():
            longest = int(self.lengths.argmax())
            raise ValueError(
                f"{leader.place(longest)} has {self.lengths[longest]} rows, none has more, and a "
                f"sample spans {span}. Shorten `window` or `shift`, or give `pad`."
            )
        if self.lengths.sum(dtype=float) >= 2**62:
            raise ValueError(f"{leader.place(0)}: the files claim more rows than can be counted.")
        self._offsets = np.concatenate([[0], np.cumsum(counts)])
        self.length = int(self._offsets[-1])

    @property
    def offsets(self) -> Integers:
        return _frozen(self._offsets)

    def samples(self, indices: Integers) -> Samples:
        entries: PerSample = 0
        if len(self.lengths) > 1:
            entries = self._offsets.searchsorted(indices, "right") - 1
            indices = indices - self._offsets[entries]
        if self.stride != 1 or self._first:
            indices = indices * self.stride + self._first
        return Samples(len(indices), entries, indices)

    def locate(self, index: int) -> tuple[int, int | None]:
        entry = 0
        if len(self.lengths) > 1:
            entry = int(self._offsets.searchsorted(index, "right")) - 1
            index -= int(self._offsets[entry])
        return entry, index * self.stride + self._first

    def _bounds(self, rows: Any, first: int) -> Integers:
        counts = -(-self.lengths // rows)
        entries = np.arange(len(counts)).repeat(counts)
        starts = counting(counts) * np.broadcast_to(rows, counts.shape)[entries]
        samples = np.clip(-((first - starts) // self.stride), 0, np.diff(self._offsets)[entries])
        return np.union1d(self._offsets[entries] + samples, self._offsets)

    def bounds_by_rows(self, rows: Integers) -> Integers:
        """Cuts the samples at each entry, and wherever their row passes a multiple of `rows`."""
        return self._bounds(rows, self._first)

    def bounds_by_samples(self, samples: int) -> Integers:
        """Cuts the samples at each entry, and then after every so many."""
        return self._bounds(samples * self.stride, 0)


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
