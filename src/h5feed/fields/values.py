"""The fields that need no file: a sample's origin, a window's mask, and a default."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..samples.index import RowBounds, Samples
from ..scan.query import IndexEntries
from .own_values import as_numbers
from .plan import Values
from .stacks import Ragged, Stack
from .types import Numbers, Text, type_for


class OriginValues(Values):
    def __init__(self, kind: str, entries: IndexEntries, shape: tuple[int, ...]) -> None:
        """`shape` is that of a position."""
        self._kind, self._entries, self._shape = kind, entries, shape
        self.value_type, self.shape = ("row", shape) if kind in ("row", "corner") else ("name", ())
        self.value_type = "row" if kind == "index" else self.value_type

    def take(self, samples: Samples) -> Stack:
        if self._kind == "index":
            return torch.from_numpy(samples.numbers.copy())
        if self.value_type == "row":
            return torch.from_numpy(samples.positions.T.reshape(samples.size, *self._shape).copy())
        if self._kind == "file":
            return self._entries.files.take(self._entries.file_numbers(samples.entries))
        keys = self._entries.keys
        return keys.take(samples.entries) if len(keys) else ["/"] * samples.size

    def explain(self) -> str:
        return f"the sample's {self._kind}."


class MaskValues(Values):
    value_type = "mask"

    def __init__(self, window: Sequence[int], bounds: RowBounds) -> None:
        self._steps, self._bounds = np.array(window, np.int64), bounds
        self.shape = (len(window),)

    def take(self, samples: Samples) -> Stack:
        rows, (lows, highs) = (
            np.add.outer(samples.positions[-1], self._steps),
            self._bounds(samples),
        )
        return torch.from_numpy((rows >= lows[:, None]) & (rows < highs[:, None]))

    def explain(self) -> str:
        return f"a mask of {len(self._steps)} steps, true where a step is not padding."


class Default(Values):
    """Alone, it is a field that no file has. Otherwise it stands in for an absent array."""

    def __init__(self, value: Any, kind: Any, shape: tuple[int, ...] | None) -> None:
        """It is stacked with values of this kind and shape if it is like them."""
        self._value, self._stacks = value, True
        self.value_type, self.shape, numbers = kind, shape, as_numbers(value)
        if isinstance(kind, Numbers) and numbers is not None and numbers.shape == shape:
            if not all(map(kind.holds, np.unique(numbers).tolist())):
                raise ValueError(f"{kind.dtype} cannot hold its `default`. Choose another `dtype`")
            self._value = kind.convert(numbers.copy())
        elif not (isinstance(kind, Text) and isinstance(value, str | bytes) and shape == ()):
            self.value_type, self.shape, self.ragged, self._stacks = "object", None, True, False

    @classmethod
    def alone(cls, value: Any, dtype: Any) -> Default:
        if (numbers := as_numbers(value)) is None:
            return cls(value, Text(isinstance(value, str)), ())
        return cls(value, type_for(numbers.dtype, dtype), numbers.shape)

    def take(self, samples: Samples) -> Stack:
        if not self._stacks:
            return Ragged(copy.deepcopy(self._value) for _ in range(samples.size))
        if isinstance(self._value, torch.Tensor):
            return self._value.expand(samples.size, *self._value.shape).clone(
                memory_format=torch.contiguous_format
            )
        return [self._value] * samples.size

    def explain(self) -> str:
        return "its default, because no file has it."
