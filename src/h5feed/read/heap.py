"""Reads variable-length values.

The array holds an element for each value, with its length and its object in HDF5's global heap. So
the elements are read first, and then the objects that they name.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from ..layout import dtypes
from ..layout.selection import AxisSelection, of_samples
from . import buffers
from .read import Cast, Read, Reader


def read_values(reader: Reader, read: Read) -> None:
    """Fills the read's buffers with what h5py would give: bytes for text, and otherwise arrays."""
    counts, places = read.elements()
    unit = np.dtype(dtypes.sequence_dtype(read.dtype))
    arrays = read.arrays if isinstance(read.arrays, int) else read.arrays.repeat(counts)
    elements = np.empty(len(places), dtypes.HEAP_ELEMENT)
    reader.run([read.into(elements, counts)])
    addresses, lengths = reader.find_values(read.table, arrays, elements, unit.itemsize)

    # Nothing is allocated until now, when the heap has confirmed every size.
    sizes, stops, some = lengths * unit.itemsize, np.cumsum(lengths), np.flatnonzero(lengths)
    data = buffers.empty((int(sizes.sum()),), np.dtype(np.uint8))
    selection = (AxisSelection((0,), sizes[some], addresses[some]),)
    starts = stops[some] * unit.itemsize - sizes[some]
    which = len(some), of_samples(arrays, some)
    reader.run([Read(read.table.heap, data.dtype, *which, selection, ((data, Cast()),), starts)])

    spans = map(slice, [0, *stops.tolist()], stops.tolist())
    values: Iterable[Any]
    if h5py.check_string_dtype(read.dtype):
        text = data.tobytes()
        values = [text[span] for span in spans]
        if b"\0" in text:  # text ends there, as it does in C
            values = (each.partition(b"\0")[0] for each in values)
    else:
        values = map(data.view(unit).__getitem__, spans)
    objects = np.fromiter(values, object, len(stops))
    for buffer, _ in read.outputs:
        buffer[places] = objects
