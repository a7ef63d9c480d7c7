"""The kinds of memory that a batch is read into, and their dtypes in NumPy and in torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..read import buffers

# Like `np.empty`. All but `private` take only dtypes that torch has.
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]

_CODES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
TORCH_DTYPES = {
    np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in _CODES.split()
}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

private: Allocate = buffers.empty


def shared(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Memory that a worker can pass to the main process as it is."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    # What `default_collate` does in a worker. The public `share_memory_` would copy.
    storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
    flat = torch.empty(0, dtype=TORCH_DTYPES[dtype], device="cpu").set_(storage)
    return flat.view(shape).numpy()


def pinned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """torch's allocator reuses these blocks, and only after any copy from them has finished."""
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="cpu", pin_memory=True).numpy()


def tensor_of(array: NDArray[Any]) -> torch.Tensor:
    """Shares the array's memory. Where torch allocated it, the tensor keeps that storage."""
    base: object = array.base
    return base if type(base) is torch.Tensor else torch.from_numpy(array)


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    """Where NumPy lacks the dtype, the memory is allocated as integers of the same size."""
    tensor = tensor_of(allocate(shape, NUMPY_DTYPES.get(dtype) or np.dtype(f"i{dtype.itemsize}")))
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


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
