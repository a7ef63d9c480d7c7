"""Makes a block of the rows of derived arrays. `Recipe` in layout/layout.py lists the sources.

The arrays of one call share a recipe, a dtype and the shape of a row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout.layout import Recipe
from ..layout.selection import Integers, distinct, groups
from .sources import DerivedRows
from .table import ENCODING, SHAPE


def _alike(rows: DerivedRows, nth: int) -> Iterator[tuple[Integers, DerivedRows, np.dtype[Any]]]:
    """The rows whose nth sources agree in their dtype and in the shape of a row."""
    layouts = rows.sources.arrays[rows.source(nth)]
    for _, these in groups(
        distinct(np.column_stack([layouts[:, ENCODING], layouts[:, SHAPE + 1 :]]))[1]
    ):
        yield these, rows.take(these), rows.sources.encodings[layouts[these[0], ENCODING]].dtype


def _ragged(rows: DerivedRows, block: NDArray[Any], by_ends: bool = False) -> None:
    for these, some, dtype in _alike(rows, 0):
        starts, lengths = some.spans(by_ends)
        values = np.split(some.fetch(0, starts, lengths, dtype), np.cumsum(lengths)[:-1])
        block[these] = np.fromiter(values, object, len(values))


def _converted(rows: DerivedRows, block: NDArray[Any]) -> None:
    for these, some, dtype in _alike(rows, 0):
        values = some.fetch(0, some.rows, 1, dtype)
        for name in block.dtype.names or [...]:  # NumPy would match members by their order
            block[name][these] = values[name]


# Each function fills a block that has a row for each of the rows.
RECIPES: dict[Recipe, Callable[[DerivedRows, NDArray[Any]], None]] = {
    Recipe.RAGGED: _ragged,
    Recipe.RAGGED_BY_ENDS: functools.partial(_ragged, by_ends=True),
    Recipe.CONVERTED: _converted,
}
