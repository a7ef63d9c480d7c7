"""Reads variable-length values, in three steps that the core does one after another.

The array holds an element for each value, with its length and its object in HDF5's global heap. So
the first step reads the elements, the second finds their objects, and the third reads those.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from ..layout import dtypes
from ..layout.selection import AxisSelection, Integers
from . import buffers
from .read import Cast, Read
from .table import ENCODING, FILE


class HeapRead:
    def __init__(self, read: Read) -> None:
        self.table = read.table.heap
        self._read = read
        self._counts, self._places = read.elements()
        self._elements = np.empty(len(self._places), dtypes.HEAP_ELEMENT)
        self._unit = np.dtype(dtypes.sequence_dtype(read.dtype))

    def read_elements(self) -> Read:
        return self._read.into(self._elements, self._counts)

    def objects(self) -> Integers:
        """Once the elements are read, lists the objects that the core has to find, as rows with
        the fields of cpp/io/heap.h."""
        table, elements = self._read.table, self._elements
        self._arrays = np.broadcast_to(self._read.arrays, self._read.size).repeat(self._counts)
        bases = np.array([encoding.heap_base for encoding in table.encodings])
        addresses = elements["address"].astype(np.int64)
        self._sizes = elements["length"].astype(np.int64) * (addresses != 0) * self._unit.itemsize
        self._addresses = addresses + bases[table.arrays[self._arrays, ENCODING]]
        # Values that are kept in memory have their own addresses already.
        in_file = self.table.arrays[self._arrays, ENCODING] == 0
        self._listed = np.flatnonzero(in_file & (self._sizes > 0))
        files = table.arrays[self._arrays, FILE]
        columns = [files, self._arrays, self._addresses, elements["number"], self._sizes]
        return np.column_stack(columns)[self._listed]

    def spans(self, located: Integers) -> tuple[Integers, Integers]:
        """Each value's address in the table's `heap`, and its number of elements."""
        self._addresses[self._listed] = located[:, 2]
        return self._addresses, self._sizes // self._unit.itemsize

    def read_values(self, located: Integers) -> Read:
        """Nothing is allocated until now, when the heap has confirmed every size."""
        self.spans(located)
        self._stops = np.cumsum(self._sizes)
        self._bytes = buffers.empty((int(self._sizes.sum()),), np.dtype(np.uint8))
        some = np.flatnonzero(self._sizes)
        sizes, outputs = self._sizes[some], ((self._bytes, Cast()),)
        selection = (AxisSelection((0,), sizes, self._addresses[some]),)
        which = len(some), self._arrays[some]
        return Read(
            self.table, self._bytes.dtype, *which, selection, outputs, self._stops[some] - sizes
        )

    def deliver(self) -> None:
        """Makes the objects that h5py would: bytes for text, and otherwise arrays."""
        stops = (self._stops // self._unit.itemsize).tolist()
        spans = map(slice, [0, *stops], stops)
        values: Iterable[Any]
        if h5py.check_string_dtype(self._read.dtype):
            data = self._bytes.tobytes()
            values = [data[span] for span in spans]
            if b"\0" in data:  # text ends there, as it does in C
                values = (text.partition(b"\0")[0] for text in values)
        else:
            values = map(self._bytes.view(self._unit).__getitem__, spans)
        objects = np.fromiter(values, object, len(stops))
        for buffer, _ in self._read.outputs:
            buffer[self._places] = objects
