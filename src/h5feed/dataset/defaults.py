"""The value that a field has in the files or groups which lack its array."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..fields.own_values import as_numbers
from ..fields.stacks import Ragged, Stack
from ..fields.types import Numbers, Text, type_for
from ..fields.variants import error_context
from ..samples.index import Samples
from .array_field import ArrayField
from .bound_fields import MemoryField


class Default(MemoryField):
    """Alone, it is a field that no file has. Otherwise it stands in for another where `absent`."""

    absent: NDArray[np.bool_]

    def __init__(self, value: Any, kind: Any, shape: tuple[int, ...] | None) -> None:
        """It is stacked with values of this kind and shape if it is like them."""
        self._value, self._stacks = value, True
        self.outcome, self.shape, numbers = kind, shape, as_numbers(value)
        if isinstance(kind, Numbers) and numbers is not None and numbers.shape == shape:
            if not all(map(kind.holds, np.unique(numbers).tolist())):
                raise ValueError(f"{kind.dtype} cannot hold its `default`. Choose another `dtype`")
            self._value = kind.convert(numbers.copy())
        elif not (isinstance(kind, Text) and isinstance(value, str | bytes) and shape == ()):
            self.outcome, self.shape, self.ragged, self._stacks = "object", None, True, False

    @classmethod
    def alone(cls, value: Any, dtype: Any) -> Default:
        if (numbers := as_numbers(value)) is None:
            return cls(value, Text(isinstance(value, str)), ())
        return cls(value, type_for(numbers.dtype, dtype), numbers.shape)

    def _values(self, samples: Samples) -> Stack:
        if not self._stacks:
            return Ragged(copy.deepcopy(self._value) for _ in range(samples.size))
        if isinstance(self._value, torch.Tensor):
            return self._value.expand(samples.size, *self._value.shape).clone(
                memory_format=torch.contiguous_format
            )
        return [self._value] * samples.size

    def explain(self) -> str:
        return "its default, because no file has it."


def give_default(field: ArrayField, value: Any) -> None:
    assert field.stored.absent is not None
    with error_context(field.stored, int(field.stored.absent.argmax())):
        if field.cut.across:
            raise ValueError("it is missing, so no window can cross it. Drop `across_files`")
        field.default = Default(value, field.outcome, field.value_shape)
    field.default.absent = field.stored.absent
    if field.default.ragged:
        field.shape, field.shape_is_known, field.ragged = None, True, True
