"""Turns any NumPy index into a selection: a product of factors, which every read path takes."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Factor(NamedTuple):
    """Evenly spaced positions on one axis, or else `points`, with a column for each of `axes`."""

    axes: tuple[int, ...]
    length: int
    start: int = 0
    step: int = 1
    points: NDArray[np.int64] | None = None


class Selection(NamedTuple):
    """The result is the factors' product in C order, reshaped. Axes left out follow, whole."""

    factors: tuple[Factor, ...]
    shape: tuple[int, ...]
    scalar: bool = False  # whether NumPy would give an element, and not an array of no axes


def _normal(item: Any) -> Any:
    """None, an ellipsis, a slice, an int, or an array of integers or booleans."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    if not isinstance(item, bool) and not hasattr(item, "__array__") and hasattr(item, "__index__"):
        return operator.index(item)
    array = np.asarray(item)
    if array.size == 0 and not hasattr(item, "dtype"):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"an index of {array.dtype} is not valid: use integers, slices, `...`, None, "
            "or arrays of integers or booleans"
        )
    return int(array) if array.ndim == 0 and array.dtype.kind != "b" else array


def _width(item: Any) -> int:
    """How many axes an item indexes."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype.kind == "b" else 1


def _out_of_range(position: int, axis: int, extent: int) -> IndexError:
    return IndexError(f"index {position} is out of range for axis {axis}, of size {extent}")


def wrap(positions: NDArray[Any], axis: int, extent: int) -> NDArray[np.int64]:
    """Checks positions, and counts the negative ones from the end."""
    low, high = (int(positions.min()), int(positions.max())) if positions.size else (0, -1)
    if low < -extent or high >= extent:
        raise _out_of_range(high if high >= extent else low, axis, extent)
    positions = positions.astype(np.int64, copy=False)
    return np.where(positions < 0, positions + extent, positions) if low < 0 else positions


def _points(
    arrays: list[tuple[int | None, NDArray[Any]]], shape: tuple[int, ...]
) -> tuple[Factor, tuple[int, ...]]:
    """Broadcasts index arrays, each with its axis, to one factor and its shape in the result."""
    try:
        common = np.broadcast_shapes(*(array.shape for _, array in arrays))
    except ValueError:
        shapes = " and ".join(str(array.shape) for _, array in arrays)
        raise IndexError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    real = [(axis, array) for axis, array in arrays if axis is not None]
    points = np.empty((*common, len(real)), np.int64)
    if points.size:
        for column, (axis, array) in enumerate(real):
            points[..., column] = wrap(array, axis, shape[axis])
    length = math.prod(common)
    axes = tuple(axis for axis, _ in real)
    return Factor(axes, length, points=points.reshape(length, len(axes))), common


def select(index: Any, shape: tuple[int, ...]) -> Selection:
    """What `index` picks from an array of `shape`, by NumPy's rules."""
    items = [_normal(item) for item in (index if isinstance(index, tuple) else (index,))]
    ellipses = sum(item is Ellipsis for item in items)
    spare = len(shape) - sum(map(_width, items))
    if ellipses > 1:
        raise IndexError("an index can have only one `...`")
    if spare < 0:
        raise IndexError(f"{len(shape) - spare} indices are too many for shape {shape}")
    if not ellipses:
        items.append(Ellipsis)

    factors: list[Factor] = []
    result: list[int] = []
    arrays: list[tuple[int | None, NDArray[Any]]] = []
    advanced: list[int] = []  # where in `items` the integers and arrays stand
    slot = (0, 0)  # where the first of them stands in `factors` and `result`
    axis = 0
    for i, item in enumerate(items):
        if item is None:
            result.append(1)
        elif item is Ellipsis:
            factors += [Factor((a,), shape[a]) for a in range(axis, axis + spare)]
            result += shape[axis : axis + spare]
            axis += spare
        elif isinstance(item, slice):
            span = range(shape[axis])[item]
            step = span.step if len(span) > 1 else 1
            factors.append(Factor((axis,), len(span), span.start if span else 0, step))
            result.append(len(span))
        else:
            slot = slot if advanced else (len(factors), len(result))
            advanced.append(i)
            if isinstance(item, int):
                if not -shape[axis] <= item < shape[axis]:
                    raise _out_of_range(item, axis, shape[axis])
                factors.append(Factor((axis,), 1, item % shape[axis]))
            elif item.dtype.kind != "b":
                arrays.append((axis, item))
            elif item.ndim == 0:
                arrays.append((None, np.zeros(int(item), np.int64)))
            elif item.size and item.shape != shape[axis : axis + item.ndim]:
                raise IndexError(f"a mask of shape {item.shape} does not fit shape {shape[axis:]}")
            else:
                arrays += enumerate(item.nonzero(), axis)
        axis += _width(item)

    if arrays:
        factor, common = _points(arrays, shape)
        if advanced[-1] - advanced[0] >= len(advanced):  # kept apart by a slice: they go first
            slot = (0, 0)
        result[slot[1] : slot[1]] = common
        if factor.axes or not factor.length:
            factors.insert(slot[0], factor)
    return Selection(tuple(factors), tuple(result), not result and not ellipses)


def within_rows(selection: Selection) -> Selection:
    """A selection on one row, with its axes numbered as the array's."""
    moved = (f._replace(axes=tuple(axis + 1 for axis in f.axes)) for f in selection.factors)
    return selection._replace(factors=tuple(moved))
