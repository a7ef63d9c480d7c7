"""Checks the indices that choose samples, and counts through grids."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..arguments import array_of, require_present
from ..layout.selection import Integers

# The numbers of some of a dataset's samples. A range takes no memory.
Chosen = range | Integers

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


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
        array = array_of(indices)
    if array.dtype.kind in "Of" and array.ndim == 1:
        require_present(array, "the indices")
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


def take(chosen: Chosen, places: Integers) -> Integers:
    if isinstance(chosen, range):
        return chosen.start + chosen.step * places
    return chosen[places]


def listed(chosen: Chosen) -> Integers:
    if isinstance(chosen, range):
        return np.arange(chosen.start, chosen.stop, chosen.step)
    return np.ascontiguousarray(chosen)


def narrowed(chosen: Chosen, which: Any, place: str) -> Chosen:
    """Those of the samples that a slice, range, mask or sequence of indices picks."""
    length = len(chosen)
    if isinstance(which, range) and len(which):
        ends = as_indices([which[0], which[-1]], length, place).tolist()
        if (which[0] < 0) == (which[-1] < 0):
            stop = ends[1] + (1 if which.step > 0 else -1)
            which = slice(ends[0], None if stop < 0 else stop, which.step)
    if isinstance(which, slice):
        return chosen[which]
    array = array_of(sorted(which) if isinstance(which, set | frozenset) else which)
    places = as_indices(array, length, place)
    if array.dtype != bool and len(places) == length > 2 and places.max() == 1:
        raise ValueError(
            f"{place}: there is a 0 or a 1 for each sample, which would choose only the first "
            "two. For a mask, pass `np.equal(values, 1)`."
        )
    return take(chosen, places)


def is_batch(index: Any) -> bool:
    return isinstance(index, list | slice | range) or getattr(index, "ndim", 0) > 0
