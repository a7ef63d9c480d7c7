"""Finds each ragged row as a run in a flat array, so that the core can crop and pad it.

The rows are variable-length values in HDF5's heap, or are cut from an array by offsets.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..layout import dtypes
from ..layout.layout import RAGGED_RECIPES, Encoding, Recipe, Storage
from ..layout.selection import AxisSelection, Integers, PerSample, of_samples
from . import heap
from .read import Cast, Read
from .rounds import Round, Rounds
from .sources import DerivedRows
from .table import Table


class Runs(NamedTuple):
    """Where each of some rows lies in its flat array."""

    starts: Integers
    lengths: Integers
    memory: NDArray[np.uint8] | None = None  # if h5py has read them, it stands for every flat array

    def take(self, these: Integers) -> Runs:
        return Runs(self.starts[these], self.lengths[these], self.memory)

    def place(self, flat: Table, arrays: PerSample) -> tuple[Table, PerSample, AxisSelection]:
        """The table and arrays to read from, and the runs as a selection. The arrays share a
        dtype."""
        first = of_samples(arrays, 0) if len(self.starts) else 0
        encoding = flat.encoding(first)
        if self.memory is not None:
            row = [
                flat.file_numbers[first],
                0,
                0,
                0,
                max(len(self.memory) - encoding.itemsize + 1, 0),
            ]
            encodings = (dataclasses.replace(encoding, storage=Storage.MEMORY),)
            keys, arrays = (flat.keys[first],), 0
            flat = Table(flat.files, keys, encodings, np.array([row]), flat.chunks, self.memory)
        step = encoding.itemsize if encoding.bytewise else 1
        return flat, arrays, AxisSelection((0,), self.lengths, self.starts, step)


def has_runs(table: Table) -> bool:
    """Whether each row of every array in the table is one run of numbers or of other rows."""
    recipes = {encoding.recipe for encoding in table.encodings}
    if recipes != {Recipe.NONE}:
        return len(recipes) == 1 and recipes.pop() in RAGGED_RECIPES
    units = [dtypes.sequence_dtype(each.dtype) for each in table.encodings]
    return all(
        each.ndim == 1
        and not h5py.check_string_dtype(each.dtype)
        and unit is not None
        and unit.kind in "biufc"
        for each, unit in zip(table.encodings, units, strict=True)
    )


def flat_table(table: Table) -> Table:
    """For each array of ragged rows, the array that they are runs of."""
    if table.sources and table.encodings[0].recipe in RAGGED_RECIPES:
        return table.sources.take(table.offsets, table.keys)
    encodings = tuple(
        Encoding(
            Storage.MEMORY if each.storage == Storage.MEMORY else Storage.CONTIGUOUS,
            np.dtype(dtypes.sequence_dtype(each.viewed_dtype)),
            1,
            bytewise=True,
        )
        for each in table.encodings
    )
    itemsizes = np.array([each.itemsize for each in encodings])[table.encoding_numbers]
    lengths = np.maximum(table.heap.shapes - itemsizes[:, None] + 1, 0)
    return table.heap.edited(slice(None), encodings, table.encoding_numbers, shapes=lengths)


def _from_h5py(table: Table, arrays: PerSample, rows: Integers) -> Rounds[Runs]:
    """h5py can only give the values themselves."""
    values = np.empty(len(rows), object)
    read = Read(
        table, values.dtype, len(rows), arrays, (AxisSelection((0,), 1, rows),), ((values, Cast()),)
    )
    yield [
        read.take(these)._replace(dtype=table.encoding(n).dtype)
        for n, these in table.alike(arrays, len(rows))
    ]
    sizes, lengths = np.array([(each.nbytes, len(each)) for each in values]).T.copy()
    memory = np.frombuffer(b"".join(each.tobytes() for each in values), np.uint8)
    return Runs(np.cumsum(sizes) - sizes, lengths, memory)


def find_runs(table: Table, arrays: PerSample, rows: Integers) -> Rounds[Runs]:
    if not len(rows):
        return Runs(rows, rows)
    if table.encodings[0].recipe in RAGGED_RECIPES:
        return Runs(*(yield from DerivedRows(table, arrays, rows).spans()))
    if not table.native:
        return (yield from _from_h5py(table, arrays, rows))
    runs, parts = np.empty((2, len(rows)), np.int64), []
    lookups: Round = []
    kinds: Any = table.alike(arrays, len(rows)) if len(table.encodings) > 1 else [(0, slice(None))]
    for first, these in kinds:
        some, own = rows[these], of_samples(arrays, these)
        elements = np.empty(len(some), dtypes.HEAP_ELEMENT)
        read = Read(
            table,
            elements.dtype,
            len(some),
            own,
            (AxisSelection((0,), 1, some),),
            ((elements, Cast()),),
        )
        lookup, found = heap.locate(
            read, own, np.dtype(dtypes.sequence_dtype(table.encoding(first).dtype))
        )
        lookups += lookup
        parts.append((these, found))
    yield lookups
    for these, found in parts:
        runs[:, these] = found
    return Runs(runs[0], runs[1])
