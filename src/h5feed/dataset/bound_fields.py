"""A bound field supplies one entry of each sample. Those here need no file."""

from __future__ import annotations

import abc
import copy
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..files.fork import Lazy
from ..files.names import Names
from ..index.index import IndexEntries
from ..index.samples import ItemIndex, RowIndex, Samples
from ..layout.selection import Integers
from ..read.reads import Reads
from .field_types import type_for
from .memory import NUMPY_DTYPES, Allocate, tensor_of
from .stacks import Assemble, Ragged, Stack


class BoundField(Lazy, abc.ABC):
    outcome: Hashable  # equal for fields whose values are of one kind and dtype
    shape: tuple[int, ...] | None = ()  # of one sample's value; None where it varies
    shape_is_known = True  # false where a function of the user's decides it
    ragged = False  # whether a batch holds a list of the values
    sample_bytes = 0  # roughly what is read for one sample, on average

    @property
    def needs_python(self) -> bool:
        """Whether reading it runs much Python, which then deserves a thread of its own."""
        return False

    @property
    def runs_transforms(self) -> bool:
        """Whether Python transforms each sample, which then deserves every core."""
        return False

    @abc.abstractmethod
    def read(self, samples: Samples, reads: Reads, allocate: Allocate) -> Assemble:
        """Adds to `reads` whatever these samples need."""

    @abc.abstractmethod
    def explain(self) -> str: ...


class _MemoryField(BoundField):
    def read(self, samples: Samples, reads: Reads, allocate: Allocate) -> Assemble:
        stack = self._values(samples)
        return lambda: stack

    @abc.abstractmethod
    def _values(self, samples: Samples) -> Stack: ...


class OriginField(_MemoryField):
    def __init__(self, kind: str, entries: IndexEntries) -> None:
        self._kind, self._entries = kind, entries
        self.outcome = "row" if kind == "row" else "name"

    def _values(self, samples: Samples) -> Stack:
        if self._kind == "row":
            return torch.from_numpy(np.array(samples.rows))
        if self._kind == "file":
            return self._entries.files.take(self._entries.file_numbers(samples.each_entry()))
        keys = self._entries.keys
        return keys.take(samples.each_entry()) if len(keys) else ["/"] * samples.size

    def explain(self) -> str:
        return f"the sample's {self._kind}."


class MaskField(_MemoryField):
    outcome = "mask"

    def __init__(self, window: Sequence[int], index: RowIndex) -> None:
        self._steps, self._lengths = np.array(window, np.int64), index.lengths
        self.shape = (len(window),)

    def _values(self, samples: Samples) -> Stack:
        rows = np.add.outer(np.asarray(samples.rows), self._steps)
        return torch.from_numpy((rows >= 0) & (rows < self._lengths[samples.each_entry(), None]))

    def explain(self) -> str:
        return f"a mask of {len(self._steps)} steps, true where a step is not padding."


class _Column(_MemoryField):
    """A user's own values, with one for each item or source row."""

    def __init__(self, index: ItemIndex | RowIndex) -> None:
        lengths = index.lengths if isinstance(index, RowIndex) else np.zeros(0, np.int64)
        self._firsts = np.cumsum(lengths) - lengths

    def _values(self, samples: Samples) -> Stack:
        if samples.rows is None:
            return self._take(samples.each_entry())
        return self._take(self._firsts[samples.entries] + samples.rows)

    @abc.abstractmethod
    def _take(self, numbers: Integers) -> Stack: ...

    def explain(self) -> str:
        return "a column of your own, in memory."


class _ArrayColumn(_Column):
    def __init__(self, values: NDArray[Any], index: ItemIndex | RowIndex, view: Any = None) -> None:
        super().__init__(index)
        self._column, self._view = values, view
        self._type = type_for(values.dtype)
        self.outcome, self.shape = view or self._type.outcome, values.shape[1:]

    def _take(self, numbers: Integers) -> Stack:
        stack: Any = self._type.convert(self._column[numbers])
        return stack.view(self._view) if self._view else stack  # type: ignore[no-any-return]


class _TextColumn(_Column):
    outcome = "name"

    def __init__(self, values: Sequence[str], index: ItemIndex | RowIndex) -> None:
        super().__init__(index)
        self._names = Names.of(values)

    def _take(self, numbers: Integers) -> Stack:
        return self._names.take(numbers)


class _SequenceColumn(_Column):
    """Arrays of numbers that differ in shape, end to end in one flat array."""

    shape, ragged = None, True

    def __init__(self, values: list[NDArray[Any]], index: ItemIndex | RowIndex) -> None:
        super().__init__(index)
        self._flat = np.concatenate([each.ravel() for each in values if each.size] or [np.empty(0)])
        self._shapes = np.array([each.shape for each in values], np.int64)
        self._bounds = np.concatenate([[0], np.cumsum(self._shapes.prod(axis=1))])
        self._type = type_for(self._flat.dtype)
        self.outcome = self._type.outcome

    def _take(self, numbers: Integers) -> Stack:
        pieces = (self._flat[self._bounds[i] : self._bounds[i + 1]].copy() for i in numbers)
        shaped = map(np.reshape, pieces, self._shapes[numbers].tolist())
        return Ragged(self._type.convert(each) for each in shaped)


class _ObjectColumn(_Column):
    """Anything else. Each sample gets a copy, and a batch a list of them."""

    outcome = "object"
    shape, ragged = None, True

    def __init__(self, values: list[Any], index: ItemIndex | RowIndex) -> None:
        super().__init__(index)
        self._column = values

    def _take(self, numbers: Integers) -> Stack:
        return Ragged(copy.deepcopy(self._column[number]) for number in numbers.tolist())


def is_column(value: Any) -> bool:
    arraylike = hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0
    return arraylike or isinstance(value, list | range)


def _numbers(value: Any) -> NDArray[Any] | None:
    try:
        array = np.asarray(value)
        if array.dtype == float and isinstance(value, list) and array.size and array.max() >= 2**63:
            exact = np.array(value, object)
            if all(isinstance(each, int) for each in exact.flat):  # NumPy rounded them
                return exact.astype(np.uint64) if array.min() >= 0 else None
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biufc" else None


def column_field(values: Any, index: ItemIndex | RowIndex) -> BoundField:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        if values.dtype not in NUMPY_DTYPES:
            bits = tensor_of(np.empty(0, f"i{values.element_size()}")).dtype
            return _ArrayColumn(values.view(bits).numpy(), index, values.dtype)
        values = values.numpy(force=True)
    if isinstance(values, range) and max(abs(values.start), abs(values.stop)) < 2**53:
        values = np.arange(values.start, values.stop, values.step)
    if not isinstance(values, list | range):
        values = np.asarray(values)
        if not values.dtype.hasobject:
            return _ArrayColumn(values, index)
        values = values.tolist()
    if values and all(isinstance(value, str) for value in values):
        return _TextColumn(values, index)
    if (array := _numbers(values)) is not None:
        return _ArrayColumn(array, index)
    arrays = [each for each in map(_numbers, values) if each is not None]
    ranks = {each.ndim for each in arrays}
    if len(arrays) == len(values) and len(ranks) == 1 and ranks != {0}:
        return _SequenceColumn(arrays, index)
    return _ObjectColumn(list(values), index)
