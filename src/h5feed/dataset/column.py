"""Collects what a transform returns for each sample of a batch.

A large tensor is copied into the batch's buffer as soon as it is made. Its own memory is then used
again for the next sample, which is much faster than keeping all of them to be stacked at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .collate import stacks_as_usual
from .memory import TORCH_DTYPES, Allocate, empty_tensor, is_plain

_LEAST_COPIED_BYTES = 4096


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


class Column:
    """It holds its values in one of three ways: in a column for each member of a tuple, list or
    dict, in one buffer, or in a list. A value that differs from the first moves them to a list."""

    def __init__(self, values: Iterable[Any], count: int, allocate: Allocate) -> None:
        self._count, self._allocate, self._size = count, allocate, 0
        self._kind: Any = None
        self._members: list[Column] = []
        self._buffer: Tensor | None = None
        self._rows: Any = None  # a view of the buffer for each sample
        self._list: list[Any] = []
        for value in values:
            self._add(value)

    def _begin(self, value: Any) -> None:
        kind = _kind(value) if self._count > 1 and stacks_as_usual() else None
        if kind and kind[0] in (dict, tuple, list):
            self._members = [Column((), self._count, self._allocate) for _ in value]
        elif kind and value.nbytes >= _LEAST_COPIED_BYTES:
            dtype = TORCH_DTYPES.get(value.dtype, value.dtype)
            self._buffer = empty_tensor((self._count, *value.shape), dtype, self._allocate)
            self._rows = self._buffer.unbind() if kind[0] is Tensor else self._buffer.numpy()
        self._kind = kind if self._members or self._buffer is not None else None

    def _add(self, value: Any) -> None:
        if not self._size:
            self._begin(value)
        elif self._kind and _kind(value) != self._kind:
            self._list = list(self.values(Tensor.unbind))
            self._kind, self._members, self._buffer = None, [], None
        if not self._kind:
            self._list.append(value)
        elif self._members:
            members = value.values() if self._kind[0] is dict else value
            for column, member in zip(self._members, members, strict=True):
                column._add(member)
        elif self._kind[0] is Tensor:
            self._rows[self._size].copy_(value)
        else:
            self._rows[self._size] = value
        self._size += 1

    def values(self, split: Callable[[Tensor], Sequence[Tensor]]) -> Sequence[Any]:
        """The values as they were returned, or copies of them."""
        if self._buffer is not None:
            rows = split(self._buffer) if self._kind[0] is Tensor else list(self._rows)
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
        if values and stacks_as_usual() and len(kinds := set(map(_kind, values))) == 1:
            # In a worker, `default_collate` would make fresh shared memory for them.
            (kind,) = kinds
            if kind and kind[0] in (Tensor, np.ndarray):
                values = values if kind[0] is Tensor else list(map(torch.as_tensor, values))
                out = empty_tensor((len(values), *kind[1]), values[0].dtype, self._allocate)
                return torch.stack(values, out=out)
        return collate(tuple(values) if in_tuple else values) if values else []
