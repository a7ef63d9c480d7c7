"""The baseline of most benchmarks."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from torch.utils.data import Dataset


class Plain(Dataset[Any]):
    """What a careful user writes: each worker opens the file once, and a sample is one read."""

    def __init__(self, path: str, keys: Sequence[str], length: int) -> None:
        self.path, self.keys, self.length = path, keys, length
        self._arrays: list[Any] = []

    def __len__(self) -> int:
        return self.length

    def arrays(self) -> list[Any]:
        if not self._arrays:
            file = h5py.File(self.path) if h5py.is_hdf5(self.path) else np.load(self.path, "r")
            whole = isinstance(file, np.ndarray)
            self._arrays = [file if whole else file[key] for key in self.keys]
        return self._arrays

    def __getitem__(self, index: int) -> Any:
        return [array[index] for array in self._arrays or self.arrays()]
