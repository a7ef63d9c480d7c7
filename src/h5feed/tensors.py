"""The dtypes that NumPy and torch share, and the ways between their arrays."""

from __future__ import annotations

import cmath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_CODES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"

TORCH_DTYPES = {
    np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in _CODES.split()
}

NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class OfTensor(np.ndarray[Any, Any]):
    """An array on the same memory as a tensor, at another address."""

    tensor: torch.Tensor | None = None


def tensor_of(array: NDArray[Any]) -> torch.Tensor:
    """Shares the array's memory. Where torch allocated it, the tensor keeps that storage."""
    base: object = array.tensor if type(array) is OfTensor else array.base
    return base if type(base) is torch.Tensor else torch.from_numpy(array)


def is_plain(value: Any) -> bool:
    """Whether a value is a tensor that is fully described by its dtype, shape and elements."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
    )


def as_numpy(value: Any) -> Any:
    """A sample with an array in place of each tensor, unless NumPy lacks its dtype."""
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True) if value.dtype in NUMPY_DTYPES else value
    if type(value) is dict:
        return {name: as_numpy(each) for name, each in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(as_numpy, value))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_numpy, value))
    return value


def holds(dtype: torch.dtype, number: Any) -> bool:
    """Whether a tensor of this dtype can hold the number, perhaps rounded if it is a float."""
    if number.imag and not dtype.is_complex:
        return False
    if dtype.is_complex or dtype.is_floating_point:
        if isinstance(number, int) or cmath.isfinite(number):
            return bool(abs(number) <= torch.finfo(dtype).max)
        return not torch.tensor(abs(number)).to(dtype).to(torch.complex64).isfinite()
    limits = None if dtype == torch.bool else np.iinfo(NUMPY_DTYPES[dtype])
    low, high = (limits.min, limits.max) if limits else (0, 1)
    return bool(low <= number.real <= high and number.real == int(number.real))
