"""Presents ragged rows as runs of a flat array, so that the core can crop and pad them.

The rows are variable-length values in HDF5's heap, or are cut from an array by offsets.
"""

from __future__ import annotations

import h5py
import numpy as np

from ..layout import dtypes
from ..layout.layout import RAGGED_RECIPES, Encoding, Recipe, Storage
from .table import Table


def has_runs(table: Table) -> bool:
    """Whether each row of every array in the table is one run of numbers or of other rows."""
    recipes = {encoding.recipe for encoding in table.encodings}
    if recipes != {Recipe.NONE}:
        return len(recipes) == 1 and recipes.pop() in RAGGED_RECIPES
    units = [dtypes.sequence_dtype(each.dtype) for each in table.encodings]
    return all(
        each.native
        and each.ndim == 1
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
