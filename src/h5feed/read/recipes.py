"""Makes a block of the rows of derived arrays. `Recipe` in layout/layout.py lists the sources.

The arrays of one call share a recipe, a dtype and the shape of a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ..errors import damaged
from ..layout import dtypes
from ..layout.layout import RAGGED_RECIPES, Recipe
from ..layout.selection import Integers, of_samples
from .conversions import convert
from .sources import DerivedRows, decoding_reads


def _alike(rows: DerivedRows, nth: int) -> Iterator[tuple[Integers, DerivedRows, np.dtype[Any]]]:
    """The rows whose nth sources agree in their dtype and in the shape of a row."""
    numbers = rows.source(nth)
    for first, these in rows.sources.alike(numbers, len(rows.rows)):
        yield these, rows.take(these), rows.sources.encoding(first).decoded_dtype


def _ragged(rows: DerivedRows, block: NDArray[Any]) -> None:
    for these, some, dtype in _alike(rows, 0):
        starts, lengths = rows.reader.find_runs(some.table, some.arrays, some.rows)
        values = some.fetch(0, starts, lengths, dtype)
        block[these] = np.fromiter(np.split(values, np.cumsum(lengths)[:-1]), object, len(these))


def _converted(rows: DerivedRows, block: NDArray[Any]) -> None:
    target = rows.table.encoding(of_samples(rows.arrays, 0)).dtype  # with its metadata
    for these, some, dtype in _alike(rows, 0):
        values = some.fetch(0, some.rows, 1, dtype)
        source = of_samples(some.source(0), 0)
        encoding, place = rows.sources.encoding(source), rows.sources.place(source)
        own = encoding.dtype if dtypes.enum_codes(encoding.dtype) else dtype
        block[these] = convert(values, own, encoding.decoding, target, place)


def _resized(rows: DerivedRows, block: NDArray[Any]) -> None:
    encoding = rows.table.encoding(of_samples(rows.arrays, 0))
    if not block.dtype.hasobject:
        block[...] = np.frombuffer(encoding.fill or bytes(block.itemsize), block.dtype)[0]
    elif h5py.check_string_dtype(block.dtype):
        block.fill(b"")
    else:
        block.fill(np.empty(0, h5py.check_vlen_dtype(block.dtype)))
    part: Any = tuple(map(slice, map(min, encoding.written[1:], block.shape[1:])))
    written = np.flatnonzero(rows.rows < encoding.written[0])
    for these, some, dtype in _alike(rows.take(written), 0) if len(written) else ():
        values = some.fetch(0, some.rows, 1, dtype)
        place: Any = (written[these], *part)
        block[place] = values[(slice(None), *part)]


def _categorical(rows: DerivedRows, block: NDArray[Any]) -> None:
    codes = rows.fetch(0, rows.rows, 1, block.dtype)
    memory, maps = rows.sources.memory, rows.source(1)
    counts = rows.sources.shapes[maps, 0] - 1  # each map starts with the entry for a missing value
    for i in np.flatnonzero((codes < -1) | (codes >= counts))[:1].tolist():
        raise damaged(
            rows.sources.place(of_samples(rows.source(0), i)),
            f"row {rows.rows[i]} has the code {codes[i]}, which stands for no category",
        )
    at_every_byte = np.ndarray(len(memory) - 7, np.int64, memory, strides=(1,))
    block[:] = at_every_byte[rows.sources.offsets[maps] + 8 * (codes + 1)]


def _nullable(rows: DerivedRows, block: NDArray[Any]) -> None:
    values, first = rows.plan(0, rows.rows, 1, block.dtype)
    missing, second = rows.plan(1, rows.rows, 1, np.dtype(bool))
    rows.reader.run(first + second)
    block[:] = np.where(missing, np.nan, values)


def _side_by_side(rows: DerivedRows, block: NDArray[Any]) -> None:
    names = block.dtype.names or ()
    parts = [rows.plan(n, rows.rows, 1, block.dtype[name].base) for n, name in enumerate(names)]
    rows.reader.run([read for _, reads in parts for read in reads])
    for name, (values, _) in zip(names, parts, strict=True):
        block[name] = values


def _cells(rows: DerivedRows, block: NDArray[Any]) -> None:
    sources, numbers = rows.sources, rows.source(0) + rows.rows
    shapes = list(map(sources.shape, numbers.tolist()))
    sizes = np.fromiter(map(math.prod, shapes), np.int64, len(shapes))
    starts = np.cumsum(sizes) - sizes
    values = np.empty(sizes.sum(), h5py.check_vlen_dtype(block.dtype))
    rows.reader.run(decoding_reads(sources, len(numbers), numbers, (), values, starts))
    empty = np.maximum(rows.table.encoding(of_samples(rows.arrays, 0)).decoding.row_shape, 0)
    for i, (number, each) in enumerate(zip(numbers, np.split(values, starts[1:]), strict=True)):
        axes = sources.encoding(number).axes
        moved = np.moveaxis(each.reshape(shapes[i]), axes, range(len(axes)))
        shape = moved.shape[: len(axes)] + (1,) * (len(empty) - len(axes))
        block[i] = moved.reshape(shape if each.size else empty)


# Each function fills a block that has a row for each of the rows.
RECIPES: dict[Recipe, Callable[[DerivedRows, NDArray[Any]], None]] = {
    **dict.fromkeys(RAGGED_RECIPES, _ragged),
    Recipe.RESIZED: _resized,
    Recipe.CONVERTED: _converted,
    Recipe.CATEGORICAL: _categorical,
    Recipe.NULLABLE: _nullable,
    Recipe.SIDE_BY_SIDE: _side_by_side,
    Recipe.CELLS: _cells,
}
