"""Shared memory for a stock `DataLoader`'s workers, which is used again once a batch is dropped.

torch makes fresh memory for each batch, and on large rows its page faults take several times as
long as the read. Here a worker keeps some blocks mapped. For each batch it opens a block anew,
locks that descriptor, and gives it to torch. The system releases the lock only when the last copy
of the descriptor and the last mapping of it are gone, in whichever process.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from ..read.buffers import nameless_file
from ..storage.fork import PerProcess
from ..tensors import TORCH_DTYPES, OfTensor

_LEAST_BYTES = 256 << 10
_MOST_BLOCKS = 16
_MOST_IDLE = 64  # so many batches may pass a block over before it is dropped


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.idle, self._descriptor = size, 0, nameless_file(size)
        weakref.finalize(self, os.close, self._descriptor)
        self.bytes = _core.map_shared(self._descriptor, size)

    def lend(self) -> torch.UntypedStorage | None:
        """None while an earlier batch is in it."""
        with open(f"/proc/self/fd/{self._descriptor}", "r+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            return torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), self.size)  # type: ignore[attr-defined,no-any-return]


_BLOCKS: PerProcess[list[_Block]] = PerProcess(lambda _: [])


def _reused(size: int) -> tuple[torch.UntypedStorage | None, NDArray[np.uint8]]:
    blocks = _BLOCKS.get()
    for block in blocks:
        block.idle += 1
    blocks[:] = [each for each in blocks[-_MOST_BLOCKS:] if each.idle <= _MOST_IDLE]
    for block in blocks:
        if block.size == size and (storage := block.lend()) is not None:
            block.idle = 0
            return storage, block.bytes
    blocks.append(block := _Block(size))
    return block.lend(), block.bytes


def shared(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Memory that a worker can pass to the main process as it is."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    storage = memory = None
    if size >= _LEAST_BYTES and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":  # type: ignore[no-untyped-call]
        with contextlib.suppress(OSError):  # there is no /proc, or there are no locks
            storage, memory = _reused(size)
    if storage is None:  # what `default_collate` does. The public `share_memory_` would copy.
        storage, memory = torch.UntypedStorage._new_shared(size), None  # type: ignore[no-untyped-call]
    tensor = torch.empty(0, dtype=TORCH_DTYPES[dtype], device="cpu").set_(storage).view(shape)
    if memory is None:
        return tensor.numpy()
    array = OfTensor(shape, dtype, memory)
    array.tensor = tensor
    return array
