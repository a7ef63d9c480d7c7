"""Gives the rows of a field's MATLAB cells one dtype and one number of axes, in all its files."""

from __future__ import annotations

from dataclasses import replace

import h5py
import numpy as np

from ..layout.layout import Recipe
from ..read.table import Table


def with_common_cells(table: Table) -> Table:
    """Vectors that all lie the same way become flat rows, as other ragged rows are."""
    if all(encoding.recipe != Recipe.CELLS for encoding in table.encodings):
        return table
    assert table.sources is not None
    sources = table.sources
    ranks = np.array([each.ndim for each in sources.encodings])[sources.encoding_numbers]
    width = int(ranks.max())
    # The shapes in MATLAB's order, in which any missing axes have length 1.
    axes = ranks[:, None] - 1 - np.arange(width)
    shapes = np.where(axes < 0, 1, np.take_along_axis(sources.shapes, axes.clip(0), 1))
    filled = shapes.all(axis=1)
    shapes, encodings = shapes[filled], sources.encodings
    row = (-1, *(int(each[0]) if np.ptp(each) == 0 else -1 for each in shapes.T[1:]))
    if width == 2 and len(shorts := np.flatnonzero((shapes == 1).all(axis=0))):
        long = {2: (int(shorts[0]),)}
        encodings = tuple(each.decoded(axes=long.get(each.ndim)) for each in encodings)
        row = (-1,)
    kinds = [encodings[n].decoded_dtype for n in np.unique(sources.encoding_numbers[filled])] or [
        float
    ]
    dtype = h5py.vlen_dtype(np.result_type(*kinds).newbyteorder("="))
    own = tuple(
        replace(each.decoded(row_shape=row), dtype=dtype) if each.recipe == Recipe.CELLS else each
        for each in table.encodings
    )
    return replace(table, encodings=own, sources=replace(sources, encodings=encodings))
