"""The kinds of memory that a batch is read into."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..read import buffers
from ..tensors import NUMPY_DTYPES, TORCH_DTYPES, tensor_of

# Like `np.empty`. All but `private` take only dtypes that torch has.
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


private: Allocate = buffers.empty


def pinned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """torch's allocator reuses these blocks, and only after any copy from them has finished."""
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="cpu", pin_memory=True).numpy()


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    """Where NumPy lacks the dtype, the memory is allocated as integers of the same size."""
    tensor = tensor_of(allocate(shape, NUMPY_DTYPES.get(dtype) or np.dtype(f"i{dtype.itemsize}")))
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
