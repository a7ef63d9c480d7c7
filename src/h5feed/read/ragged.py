"""Finds each ragged row as a run in a flat array, so that the core can crop and pad it.

The rows are variable-length values in HDF5's heap, or are cut from an array by offsets.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import h5py
import numpy as np

from ..layout import dtypes
from ..layout.layout import Encoding, Recipe, Storage
from ..layout.selection import AxisSelection, Integers, PerSample
from .heap import HeapRead
from .read import Cast, Read
from .reads import Reads
from .sources import DerivedRows
from .table import ENCODING, FILE, OFFSET, SHAPE, LayoutTable

_BY_OFFSETS = (Recipe.RAGGED, Recipe.RAGGED_BY_ENDS)


class Runs(NamedTuple):
    table: LayoutTable
    arrays: PerSample
    axis: AxisSelection  # each sample's run, on the first axis of its array


def has_runs(table: LayoutTable) -> bool:
    """Whether each row of every array in the table is one run of numbers or of other rows."""
    recipes = {encoding.recipe for encoding in table.encodings}
    if recipes != {Recipe.NONE}:
        return len(recipes) == 1 and recipes.pop() in _BY_OFFSETS
    units = [dtypes.sequence_dtype(each.dtype) for each in table.encodings]
    return all(
        each.ndim == 1
        and not h5py.check_string_dtype(each.dtype)
        and unit is not None
        and unit.kind in "biufc"
        for each, unit in zip(table.encodings, units, strict=True)
    )


def flat_table(table: LayoutTable) -> LayoutTable:
    """For each array of ragged rows, the array that they are runs of."""
    if table.sources and table.encodings[0].recipe in _BY_OFFSETS:
        return table.sources.take(table.arrays[:, OFFSET], table.keys)
    encodings = tuple(
        Encoding(
            Storage.MEMORY if each.storage == Storage.MEMORY else Storage.CONTIGUOUS,
            np.dtype(dtypes.sequence_dtype(each.dtype)),
            1,
            bytewise=True,
        )
        for each in table.encodings
    )
    arrays = table.heap.arrays.copy()
    arrays[:, ENCODING] = table.arrays[:, ENCODING]
    itemsizes = np.array([each.itemsize for each in encodings])[arrays[:, ENCODING]]
    arrays[:, SHAPE] = np.maximum(arrays[:, SHAPE] - itemsizes + 1, 0)
    return dataclasses.replace(table.heap, encodings=encodings, arrays=arrays)


def _in_memory(table: LayoutTable, array: int, values: Any, unit: np.dtype[Any]) -> Runs:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    memory = np.concatenate(values, dtype=unit).view(np.uint8)
    row = np.array([[table.arrays[array, FILE], 0, 0, 0, lengths.sum()]])
    encodings, keys = (Encoding(Storage.MEMORY, unit, 1),), (table.keys[array],)
    flat = LayoutTable(table.files, keys, encodings, row, table.chunks[:0], memory)
    return Runs(flat, 0, AxisSelection((0,), lengths, np.cumsum(lengths) - lengths))


def find_runs(
    table: LayoutTable, flat: LayoutTable, arrays: Integers, rows: Integers, reads: Reads
) -> Runs:
    """Reads what says where these rows lie. Their arrays must share a dtype."""
    if not len(rows):
        return Runs(flat, arrays, AxisSelection((0,), rows))
    encoding = table.encoding(arrays[0])
    if encoding.recipe in _BY_OFFSETS:
        by_ends = encoding.recipe == Recipe.RAGGED_BY_ENDS
        starts, lengths = DerivedRows(table, arrays, rows, reads.run).spans(by_ends)
        return Runs(flat, arrays, AxisSelection((0,), lengths, starts))
    values, unit = np.empty(len(rows), object), flat.encoding(arrays[0]).dtype
    selection = (AxisSelection((0,), 1, rows),)
    read = Read(table, encoding.dtype, len(rows), arrays, selection, ((values, Cast()),))
    if not table.native:  # h5py can only give the values themselves
        reads.run([read])
        return _in_memory(table, int(arrays[0]), values, unit)
    heap, lookup = HeapRead(read), Reads()
    reads.run([heap.read_elements()])
    lookup.locate(heap.table, objects := heap.objects())
    reads.count_in(lookup)
    addresses, lengths = heap.spans(objects)
    return Runs(flat, arrays, AxisSelection((0,), lengths, addresses, unit.itemsize))
