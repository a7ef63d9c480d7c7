"""The Dataset that a careful user would write for a workload, with h5py or NumPy."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from torch.utils.data import Dataset

from ...formats.source import join
from ...layout.dtypes import mend_sequences
from ...layout.layout import Layout, Recipe
from ...layout.url import Url
from ...storage import handles
from ...storage.names import encode
from ...storage.remote.objects import remote_of
from ...storage.remote.stream import RemoteStream
from ..field_options import is_text
from .workload import Workload

_MOST_OPEN_FILES = 256
_MOST_LOADED_BYTES = 1 << 30

_Reader = Callable[[Any], Any]  # takes a row, or () for the whole array


def _native(values: Any) -> Any:
    """torch refuses the other byte order, and the strides of a compound's members."""
    return np.array(values, values.dtype.newbyteorder("="))


def _as_bytes(values: Any) -> Any:
    return values.encode() if isinstance(values, str) else bytes(values)


def _sparse(values: Any, offsets: Any, columns: Any, width: int) -> _Reader:
    offsets, dtype = offsets[:].tolist(), values.dtype.newbyteorder("=")

    def read(row: Any) -> Any:
        if row == ():
            return np.stack([read(each) for each in range(len(offsets) - 1)])
        span = slice(offsets[row], offsets[row + 1])
        dense = np.zeros(width, dtype)
        np.add.at(dense, columns[span], values[span])  # a column may be listed twice
        return dense

    return read


def _dense(array: Any) -> _Reader:
    if array.dtype.subdtype and not array.shape:  # h5py cannot index into a scalar's array type
        array = array[()]
    dtype = array.dtype
    if dtype.names:
        return lambda row: {
            name: _native(values[name]) for values in [array[row]] for name in dtype.names
        }
    if is_text(dtype):
        return lambda row: _as_bytes(array[row])
    if dtype.kind == "O" and not h5py.check_vlen_dtype(dtype).isnative:
        return lambda row: _native(mend_sequences(array[row : row + 1], dtype)[0])
    usable = dtype.base.isnative and dtype != np.uint64  # torch cannot collate uint64 scalars
    return array.__getitem__ if usable else lambda row: _native(array[row])


class Baseline(Dataset[Any]):
    """Each worker opens a file and looks up an array once, as far as descriptors allow."""

    def __init__(self, plan: Workload) -> None:
        self._plan = plan
        bulk = plan.series[0].layouts
        counts = (1 if plan.items else layout.shape[0] for layout in bulk)
        self._offsets = [0, *itertools.accumulate(counts)]
        self._files: dict[int, tuple[Any, dict[str, list[_Reader]]]] = {}
        self._loaded: dict[int, int] = {}  # the bytes of npz members that are held for each file

    def __len__(self) -> int:
        return self._offsets[-1]

    def _open(self, number: int) -> None:
        container = self._plan.collection.files[number].container
        handles.load_plugins()
        path: Any = container.path
        if is_remote := isinstance(path, Url):
            path = RemoteStream(remote_of(path), keeps=False)
        mapped = None if is_remote else "r"
        file = h5py.File(path) if container.format == "hdf5" else np.load(path, mapped)  # type: ignore[arg-type]
        self._files[number], self._loaded[number] = (file, {}), 0

    def _array(self, number: int, key: str) -> Any:
        file = self._files[number][0]
        if isinstance(file, h5py.File):
            return file[encode(key)]
        if isinstance(file, np.ndarray):
            return file
        array = file[key]
        self._loaded[number] += array.nbytes
        return array

    def _reader(self, number: int, key: str, layout: Layout) -> _Reader:
        if layout.encoding.recipe != Recipe.SPARSE:
            return _dense(self._array(number, key))
        values, offsets, columns = (self._array(number, part) for part, _ in layout.sources)
        return _sparse(values, offsets, columns, layout.shape[1])

    def _readers(self, entry: int) -> list[_Reader]:
        number, name = self._plan.collection.entries[entry]
        if number not in self._files:
            while self._files and (
                len(self._files) >= _MOST_OPEN_FILES
                or sum(self._loaded.values()) > _MOST_LOADED_BYTES
            ):
                oldest = next(iter(self._files))
                del self._files[oldest], self._loaded[oldest]
            self._open(number)
        known = self._files[number][1]
        if name not in known:
            known[name] = [
                self._reader(number, join(name, each.key), each.layouts[entry])
                for each in self._plan.series
            ]
        return known[name]

    def __getitem__(self, index: int) -> Any:
        entry = bisect.bisect_right(self._offsets, index) - 1
        row = () if self._plan.items else index - self._offsets[entry]
        return [read(row) for read in self._readers(entry)]
