"""Collects what a transform returns for each sample of a batch.

A large tensor is copied into the batch's buffer soon after it is made. Its own memory is then used
again for the next samples, which is much faster than keeping all of them to be stacked at the end.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _core
from ..read.buffers import keep_temporaries
from ..tensors import NUMPY_DTYPES, TORCH_DTYPES, is_plain
from .collate import stacks_as_usual
from .memory import Allocate, empty_tensor

_LEAST_COPIED_BYTES = 4096
_GROUP_BYTES = 256 << 10  # of values that are copied in one call, and fit in the CPU's cache
_MOST_GROUPED = 32


def _kind(value: Any) -> Any:
    """Equal for values that can go into one buffer, or be split into the same members."""
    kind = type(value)
    if kind is dict:
        return kind, tuple(value)
    if kind is tuple or kind is list:
        return kind, len(value)
    if is_plain(value) or (kind is np.ndarray and value.dtype in TORCH_DTYPES):
        return kind, value.shape, value.dtype
    return None


# For each type, what its values must share to be of one kind. It is quicker to ask than `_kind`.
_TRAITS: dict[type, Callable[[Any], Any]] = {
    Tensor: operator.attrgetter("shape", "dtype", "is_cpu", "layout", "requires_grad"),
    np.ndarray: operator.attrgetter("shape", "dtype"),
    dict: tuple,
    tuple: len,
    list: len,
}


def _are_like(values: Sequence[Any], kind: type, traits: Any) -> bool:
    describe = _TRAITS[kind]
    for value in values:  # noqa: SIM110, because most calls have one value, and a generator is slow
        if type(value) is not kind or describe(value) != traits:
            return False
    return True


def _shared_kind(values: Sequence[Any]) -> Any:
    kind = _kind(values[0])
    return kind if kind and _are_like(values, kind[0], _TRAITS[kind[0]](values[0])) else None


def _as_array(buffer: Tensor) -> NDArray[Any]:
    if buffer.dtype not in NUMPY_DTYPES:
        buffer = buffer.view(TORCH_DTYPES[np.dtype(f"i{buffer.element_size()}")])
    return buffer.numpy()


def _consecutive_bytes(value: Any) -> NDArray[Any] | None:
    """The value as an array, if its memory holds exactly its elements, in order."""
    if type(value) is not np.ndarray:
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):  # NumPy lacks its dtype, or torch has put off some work
            return None
    return value if value.flags.c_contiguous else None


class Collector:
    """It holds its values in one of three ways: in a column for each member of a tuple, list or
    dict, in one buffer, or in a list. A value that differs from the first moves them to a list."""

    def __init__(self, values: Iterable[Any], count: int, allocate: Allocate) -> None:
        self._count, self._allocate, self._size = count, allocate, 0
        self._kind: Any = None
        self._members: list[Collector] = []
        self._buffer: Any = None
        self._array: Any = None  # the buffer, as NumPy sees it
        self._list: list[Any] = []
        keep_temporaries()
        remaining, size = iter(values), 1
        while group := list(itertools.islice(remaining, size)):
            self._extend(group)
            if self._size == 1:
                size = min(max(_GROUP_BYTES // max(self._copied_bytes(), 1), 1), _MOST_GROUPED)
            del group  # so that the next results can have its memory

    def _copied_bytes(self) -> int:
        own = 0 if self._buffer is None else self._array.nbytes // self._count
        return own + sum(column._copied_bytes() for column in self._members)

    def _begin(self, value: Any) -> None:
        kind = _kind(value) if self._count > 1 and stacks_as_usual() else None
        if kind and kind[0] in (dict, tuple, list):
            self._members = [Collector((), self._count, self._allocate) for _ in value]
        elif kind and value.nbytes >= _LEAST_COPIED_BYTES:
            dtype = TORCH_DTYPES.get(value.dtype, value.dtype)
            self._buffer = empty_tensor((self._count, *value.shape), dtype, self._allocate)
            self._array = _as_array(self._buffer)
        self._kind = kind if self._members or self._buffer is not None else None
        self._traits = self._kind and _TRAITS[type(value)](value)

    def _extend(self, values: Sequence[Any]) -> None:
        if not self._size:
            self._begin(values[0])
        if self._kind and not _are_like(values, self._kind[0], self._traits):
            self._list = list(self.values(Tensor.unbind))
            self._kind, self._members, self._buffer = None, [], None
        stop = self._size + len(values)
        if not self._kind:
            self._list += values
        elif self._members:
            members = map(dict.values, values) if self._kind[0] is dict else values
            for column, each in zip(self._members, zip(*members, strict=True), strict=True):
                column._extend(each)
        elif len(values) == 1 and (source := _consecutive_bytes(values[0])) is not None:
            _core.copy_to_row(self._array, self._size, source)
        elif self._kind[0] is Tensor:
            torch.stack(list(values), out=self._buffer[self._size : stop])
        else:
            np.stack(values, out=self._array[self._size : stop])
        self._size = stop

    def values(self, split: Callable[[Tensor], Sequence[Tensor]]) -> Sequence[Any]:
        """The values as they were returned, or copies of them."""
        if self._buffer is not None:
            rows = split(self._buffer) if self._kind[0] is Tensor else list(self._array.copy())
            return rows[: self._size]
        if not self._members:
            return self._list
        kind, keys = self._kind
        samples = zip(*(column.values(split) for column in self._members), strict=True)
        return [dict(zip(keys, s, strict=True)) if kind is dict else kind(s) for s in samples]

    def collated(self, collate: Callable[[Any], Any], in_tuple: bool = False) -> Any:
        """What `collate`, which works as `default_collate` does, would make of the values."""
        if self._buffer is not None:
            return self._buffer
        if self._members:
            kind, keys = self._kind
            members = [column.collated(collate, kind is not dict) for column in self._members]
            return dict(zip(keys, members, strict=True)) if kind is dict else members
        values = self._list
        kind = _shared_kind(values) if values and stacks_as_usual() else None
        if kind and kind[0] in (Tensor, np.ndarray):
            # In a worker, `default_collate` would make fresh shared memory for them.
            dtype = TORCH_DTYPES.get(kind[2], kind[2])
            out = empty_tensor((len(values), *kind[1]), dtype, self._allocate)
            torch.stack(values, out=out) if kind[0] is Tensor else np.stack(values, out=out.numpy())
            return out
        return collate(tuple(values) if in_tuple else values) if values else []
