"""A column of the user's own values, as a field."""

from __future__ import annotations

import abc
import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import some
from ..layout.selection import Integers
from ..layout.url import without_secrets
from ..samples.index import Index, Numbering, Samples, Use, by_entry, by_number
from ..samples.numbers import Chosen
from ..scan.naming import EntryNames
from ..scan.query import IndexEntries
from ..storage.names import Names
from ..tensors import NUMPY_DTYPES, tensor_of
from .options import Column
from .plan import Values
from .stacks import Ragged, Stack
from .types import type_for


class _Column(Values):
    def __init__(self, numbering: Numbering) -> None:
        self._numbering = numbering

    def take(self, samples: Samples) -> Stack:
        return self._take(self._numbering(samples))

    @abc.abstractmethod
    def _take(self, numbers: Integers) -> Stack: ...

    def explain(self) -> str:
        return "a column of your own, in memory."


class _ArrayColumn(_Column):
    def __init__(self, values: NDArray[Any], numbering: Numbering, view: Any = None) -> None:
        super().__init__(numbering)
        self._column, self._view = values, view
        self._type = type_for(values.dtype)
        self.value_type, self.shape = view or self._type.value_type, values.shape[1:]

    def _take(self, numbers: Integers) -> Stack:
        stack: Any = self._type.convert(self._column[numbers])
        return stack.view(self._view) if self._view else stack  # type: ignore[no-any-return]


class _TextColumn(_Column):
    value_type = "name"

    def __init__(self, values: Sequence[str], numbering: Numbering) -> None:
        super().__init__(numbering)
        self._names = Names.of(values)

    def _take(self, numbers: Integers) -> Stack:
        return self._names.take(numbers)


class _SequenceColumn(_Column):
    """Arrays of numbers that differ in shape, end to end in one flat array."""

    shape, ragged = None, True

    def __init__(self, values: list[NDArray[Any]], numbering: Numbering) -> None:
        super().__init__(numbering)
        self._flat = np.concatenate([each.ravel() for each in values if each.size] or [np.empty(0)])
        self._shapes = np.array([each.shape for each in values], np.int64)
        self._bounds = np.concatenate([[0], np.cumsum(self._shapes.prod(axis=1))])
        self._type = type_for(self._flat.dtype)
        self.value_type = self._type.value_type

    def _take(self, numbers: Integers) -> Stack:
        pieces = (self._flat[self._bounds[i] : self._bounds[i + 1]].copy() for i in numbers)
        shaped = map(np.reshape, pieces, self._shapes[numbers].tolist())
        return Ragged(self._type.convert(each) for each in shaped)


class _ObjectColumn(_Column):
    """Anything else. Each sample gets a copy, and a batch a list of them."""

    value_type = "object"
    shape, ragged = None, True

    def __init__(self, values: list[Any], numbering: Numbering) -> None:
        super().__init__(numbering)
        self._column = values

    def _take(self, numbers: Integers) -> Stack:
        return Ragged(copy.deepcopy(self._column[number]) for number in numbers.tolist())


def is_column(value: Any) -> bool:
    arraylike = hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0
    return arraylike or isinstance(value, list | range)


def as_numbers(value: Any) -> NDArray[Any] | None:
    try:
        array = np.asarray(value)
        if array.dtype == float and isinstance(value, list) and array.size and array.max() >= 2**63:
            exact = np.array(value, object)
            if all(isinstance(each, int) for each in exact.flat):  # NumPy rounded them
                return exact.astype(np.uint64) if array.min() >= 0 else None
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biufc" else None


def column_field(values: Any, numbering: Numbering) -> Values:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        if values.dtype not in NUMPY_DTYPES:
            bits = tensor_of(np.empty(0, f"i{values.element_size()}")).dtype
            return _ArrayColumn(values.view(bits).numpy(), numbering, values.dtype)
        values = values.numpy(force=True)
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < 2**53:
        values = np.arange(values.start, values.stop, values.step)
    if not isinstance(values, list | range):
        values = np.asarray(values)
        if values.dtype.kind in "mM":
            if len(missing := np.argwhere(np.isnat(values))):
                raise TypeError(f"its time at {missing[0, 0]} is missing, which no integer can be")
            values = values.astype(np.int64)  # in their own unit
        if values.dtype.char in "gG":
            raise TypeError(f"torch has no {values.dtype}. Cast the values with `astype` first")
        if not values.dtype.hasobject:
            return _ArrayColumn(values, numbering)
        values = values.tolist()
    if values and all(isinstance(value, str) for value in values):
        return _TextColumn(values, numbering)
    if (array := as_numbers(values)) is not None:
        return _ArrayColumn(array, numbering)
    arrays = [each for each in map(as_numbers, values) if each is not None]
    ranks = {each.ndim for each in arrays}
    if len(arrays) == len(values) and len(ranks) == 1 and ranks != {0}:
        return _SequenceColumn(arrays, numbering)
    return _ObjectColumn(list(values), numbering)


def _by_file(entries: IndexEntries, samples: Samples) -> Integers:
    return entries.file_numbers(samples.entries)  # type: ignore[no-any-return]


def _among(rising: Integers, places: Integers, samples: Samples) -> Integers:
    found = rising.searchsorted(samples.numbers).clip(max=len(rising) - 1)
    if (rising[found] != samples.numbers).any():
        raise IndexError(
            "This `Column` has values only for the samples of the part that it was given to."
        )
    return places.take(found)


def _meanings(entries: IndexEntries, index: Index) -> dict[str, tuple[int, Numbering]]:
    """How many values a column has for each `per`, and which of them belongs to a sample."""
    return {
        "file": (len(entries.files), functools.partial(_by_file, entries)),
        "group": (entries.total(), by_entry),
        "sample": (index.length, by_number),
    }


def bare_column(values: Any, entries: IndexEntries, index: Index, uses: Sequence[Use]) -> Numbering:
    """For values that come without a `Column`. It raises a clause."""
    advice = 'Say what it has a value for, as in `Column(values, per="file")`, "group" or "sample"'
    try:
        numbering = index.numbering(len(values), uses)
    except ValueError as error:
        raise ValueError(
            f"a column of your own has {len(values)} entries, but {error}. Give one for each. (To "
            f"name several arrays, use a tuple, not a list.) {advice}"
        ) from None
    for per, (count, other) in _meanings(entries, index).items():
        if count == len(values) and other is not numbering:
            used = np.flatnonzero(np.diff(index.offsets))
            ends = index.samples(np.append(index.offsets[used], index.offsets[used + 1] - 1))
            if (numbering(ends) != other(ends)).any():
                raise ValueError(
                    f"a column of your own has {count} entries, which could be one for each "
                    f"{per}, but also fits another meaning. {advice}"
                )
    return numbering


def laid_out(
    column: Column, entries: IndexEntries, index: Index, part: Chosen | None
) -> tuple[Any, Numbering]:
    """Its values in their order, and which belongs to a sample. It raises a clause."""
    values, per = column.values, column.per
    count, numbering = _meanings(entries, index)[per]
    if per == "sample" and part is not None and len(values) == len(part) == count:
        if not np.array_equal(part, np.arange(count)):
            raise ValueError(
                "the part has the dataset's samples in another order, so a `Column` could follow "
                "either. Give it to the dataset, and then take the part"
            )
    elif per == "sample" and part is not None and len(values) != count:
        numbers, count = np.asarray(part, np.int64), len(part)
        places = numbers.argsort(kind="stable")
        numbering = functools.partial(_among, numbers[places], places)
        if (np.diff(numbers[places]) == 0).any():
            raise ValueError(
                "the part has a sample twice, so give the `Column` to the whole dataset"
            )
    elif per != "sample" and (isinstance(values, Mapping) or hasattr(values, "iloc")):
        names = EntryNames(entries)
        if (mapping := names.mapping_of(values, per == "file")) is not None:
            found = names.in_order(mapping, per == "file")
            is_key = per == "group" and len(entries.keys)
            lacking = [
                entries.keys[n] if is_key else os.path.basename(entries.files[n])
                for n in range(count)
                if n not in found
            ]
            if lacking:
                raise KeyError(
                    f"a `Column` has no value for {some(lacking)} (it has "
                    f"{some([*map(without_secrets, mapping)], 4)})"
                )
            values = [found[number] for number in range(count)]
    if len(values) != count:
        raise ValueError(
            f"a `Column` has {len(values):,} values, but there are {count:,} {per}s. Give one "
            f"for each"
        )
    return values, numbering
