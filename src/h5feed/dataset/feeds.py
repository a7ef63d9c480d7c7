"""A feed supplies one field. These need no file; array_feed.py has the one that reads."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..files.names import Names
from ..index.index import IndexEntries
from ..read.reads import FIRST, Integers, Reading
from .memory import NUMPY_DTYPES, Allocate, private, tensor_of
from .positions import At, Items, Rows
from .stacks import Ragged, Stack, unstack
from .values import conversion_for

Finish = Callable[[], Stack]


class Feed(abc.ABC):
    outcome: Hashable  # equal for feeds whose values are of one kind and dtype
    shape: tuple[int, ...] | None = ()  # of one sample's value; None where it varies

    @property
    def busy(self) -> bool:
        """Whether finishing a batch takes much more than waiting for the core."""
        return False

    @property
    def ragged(self) -> bool:
        return self.shape is None

    @abc.abstractmethod
    def request(self, at: At, reading: Reading, allocate: Allocate) -> Finish:
        """Adds its reads. Call the result once the reading has finished."""

    @abc.abstractmethod
    def explain(self) -> str: ...

    def one(self, entry: int, row: int | None) -> Any:
        reading = Reading()
        at = At(FIRST + entry, None if row is None else FIRST + row)
        finish = self.request(at, reading, private)
        reading.finish()
        return unstack(finish())[0]


class OriginFeed(Feed):
    def __init__(self, kind: str, entries: IndexEntries) -> None:
        self._kind, self._entries = kind, entries
        self.outcome = "row" if kind == "row" else "name"

    def request(self, at: At, reading: Reading, allocate: Allocate) -> Finish:
        if self._kind == "row":
            rows = np.array(at.rows)
            return lambda: torch.from_numpy(rows)
        if self._kind == "file":
            names, numbers = self._entries.files, self._entries.file_numbers(at.each_entry())
        else:
            names, numbers = self._entries.keys, at.each_entry()
        return lambda: names.take(numbers) if len(names) else ["/"] * len(numbers)

    def explain(self) -> str:
        return f"the sample's {self._kind}."


class MaskFeed(Feed):
    outcome = "mask"

    def __init__(self, window: Sequence[int], positions: Rows) -> None:
        self._steps, self._positions = np.array(window, np.int64), positions
        self.shape = (len(window),)

    def request(self, at: At, reading: Reading, allocate: Allocate) -> Finish:
        mask = ~self._positions.inside(at, self._steps)[1]
        return lambda: torch.from_numpy(mask)

    def explain(self) -> str:
        return f"a mask of {len(self._steps)} steps, true where a step is not padding."


class ColumnFeed(Feed):
    """A user's own values, with an entry for each item or source row."""

    def __init__(self, positions: Items | Rows) -> None:
        lengths = positions.lengths if isinstance(positions, Rows) else FIRST
        self._firsts = np.cumsum(lengths) - lengths

    def request(self, at: At, reading: Reading, allocate: Allocate) -> Finish:
        entries = at.entries if at.rows is None else self._firsts[at.entries] + at.rows
        stack = self._take(entries, allocate)
        return lambda: stack

    @abc.abstractmethod
    def _take(self, entries: Integers, allocate: Allocate) -> Stack: ...

    def explain(self) -> str:
        return "a column of your own, in memory."


class _ArrayColumn(ColumnFeed):
    def __init__(self, values: NDArray[Any], positions: Items | Rows, view: Any = None) -> None:
        super().__init__(positions)
        self._values, self._view = values, view
        self._convert = conversion_for(values.dtype)
        self.outcome, self.shape = view or self._convert.outcome, values.shape[1:]

    def _take(self, entries: Integers, allocate: Allocate) -> Stack:
        stack: Any = self._convert(self._values[entries], private)
        return stack.view(self._view) if self._view else stack  # type: ignore[no-any-return]


class _TextColumn(ColumnFeed):
    outcome = "name"

    def __init__(self, values: Sequence[str], positions: Items | Rows) -> None:
        super().__init__(positions)
        self._names = Names.of(values)

    def _take(self, entries: Integers, allocate: Allocate) -> Stack:
        return self._names.take(entries)


class _SequenceColumn(ColumnFeed):
    """Arrays of numbers that differ in shape, end to end in one flat array."""

    shape = None

    def __init__(self, values: list[NDArray[Any]], positions: Items | Rows) -> None:
        super().__init__(positions)
        self._flat = np.concatenate([each.ravel() for each in values if each.size] or [np.empty(0)])
        self._shapes = np.array([each.shape for each in values], np.int64)
        self._bounds = np.concatenate([FIRST, np.cumsum(self._shapes.prod(axis=1))])
        self._convert = conversion_for(self._flat.dtype)
        self.outcome = self._convert.outcome

    def _take(self, entries: Integers, allocate: Allocate) -> Stack:
        pieces = (self._flat[self._bounds[i] : self._bounds[i + 1]].copy() for i in entries)
        shaped = map(np.reshape, pieces, self._shapes[entries].tolist())
        return Ragged(self._convert(each, private) for each in shaped)


class _ObjectColumn(ColumnFeed):
    """Anything else. Each sample gets a copy, and a batch a list of them."""

    outcome = "object"
    shape = None

    def __init__(self, values: list[Any], positions: Items | Rows) -> None:
        super().__init__(positions)
        self._values = values

    def _take(self, entries: Integers, allocate: Allocate) -> Stack:
        return Ragged(copy.deepcopy(self._values[entry]) for entry in entries.tolist())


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


def column_feed(values: Any, positions: Items | Rows) -> Feed:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        if values.dtype not in NUMPY_DTYPES:
            bits = tensor_of(np.empty(0, f"i{values.element_size()}")).dtype
            return _ArrayColumn(values.view(bits).numpy(), positions, values.dtype)
        values = values.numpy(force=True)
    if not isinstance(values, list | range):
        values = np.asarray(values)
        if not values.dtype.hasobject:
            return _ArrayColumn(values, positions)
        values = values.tolist()
    if values and all(isinstance(value, str) for value in values):
        return _TextColumn(values, positions)
    if (array := _numbers(values)) is not None:
        return _ArrayColumn(array, positions)
    arrays = [each for each in map(_numbers, values) if each is not None]
    ranks = {each.ndim for each in arrays}
    if len(arrays) == len(values) and len(ranks) == 1 and ranks != {0}:
        return _SequenceColumn(arrays, positions)
    return _ObjectColumn(list(values), positions)
