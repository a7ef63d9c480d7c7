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
from ..layout.selection import Integers
from .rounds import Rounds
from .sources import DerivedRows


def _alike(rows: DerivedRows, nth: int) -> Iterator[tuple[Integers, DerivedRows, np.dtype[Any]]]:
    """The rows whose nth sources agree in their dtype and in the shape of a row."""
    numbers = rows.source(nth)
    for first, these in rows.sources.alike(numbers, len(rows.rows)):
        yield these, rows.take(these), rows.sources.encoding(first).dtype


def _ragged(rows: DerivedRows, block: NDArray[Any], by_ends: bool = False) -> Rounds[None]:
    for these, some, dtype in _alike(rows, 0):
        starts, lengths = yield from some.spans(by_ends)
        values = yield from some.fetch(0, starts, lengths, dtype)
        block[these] = np.fromiter(np.split(values, np.cumsum(lengths)[:-1]), object, len(these))


def _converted(rows: DerivedRows, block: NDArray[Any]) -> Rounds[None]:
    for these, some, dtype in _alike(rows, 0):
        values = yield from some.fetch(0, some.rows, 1, dtype)
        for name in block.dtype.names or [...]:  # NumPy would match members by their order
            block[name][these] = values[name]


# Each function fills a block that has a row for each of the rows.
RECIPES: dict[Recipe, Callable[[DerivedRows, NDArray[Any]], Rounds[None]]] = {
    Recipe.RAGGED: _ragged,
    Recipe.RAGGED_BY_ENDS: functools.partial(_ragged, by_ends=True),
    Recipe.CONVERTED: _converted,
}
