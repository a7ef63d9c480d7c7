"""A selection is the part of an array that a sample needs. Any NumPy index can be made into one."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
# One number for all the samples of a read, or a packed array with a number for each.
PerSample = int | Integers


def of_samples(numbers: PerSample, samples: Any) -> Any:
    if isinstance(numbers, int):
        return numbers
    return int(numbers[samples]) if isinstance(samples, int) else numbers[samples]


def groups(labels: NDArray[Any]) -> Iterator[tuple[int, Integers]]:
    """Each distinct label, with the positions at which it occurs."""
    if len(labels) and (labels == labels[0]).all():
        yield int(labels[0]), np.arange(len(labels))
        return
    order = np.argsort(labels, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(positions):
            yield int(labels[positions[0]]), positions


def distinct(rows: Integers) -> tuple[Integers, Integers]:
    """The first of each kind of row, and each row's kind."""
    if (rows == rows[:1]).all():
        return np.zeros(min(len(rows), 1), np.int64), np.zeros(len(rows), np.int64)
    packed = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
    return np.unique(packed, return_index=True, return_inverse=True)[1:]


def counting(counts: Integers) -> Integers:
    """The ranges from 0 to each count, end to end."""
    starts: Integers = np.cumsum(counts) - counts
    return np.arange(int(counts.sum())) - starts.repeat(counts)


class AxisSelection(NamedTuple):
    """One axis of a sample. Its element `i` lies at `start + i * step` on an axis of the array.

    Positions outside the array are padding or, with `edge`, repeat the nearest element.
    """

    axes: tuple[int, ...]  # the array's axis; several for points, and none for a new axis
    length: Any  # this and the other numbers are `PerSample`
    start: Any = 0
    step: Any = 1
    # An index list, in place of `step`: a row for each element, with a column for each of `axes`.
    # A further axis in front gives each sample its own list.
    points: Integers | None = None
    low: Any = 0  # elements before `low`, and from `high` on, are padding too
    high: Any = 2**62
    edge: bool = False
    scale_step: Any = 0  # the stride in the cast's scales
    pitch: Any = 0  # the stride in the output, where that is not in C order

    @property
    def varies(self) -> bool:
        """Whether the samples take different positions."""
        shared = isinstance(self.start, int) and isinstance(self.step, int)
        return not shared or (self.points is not None and self.points.ndim > 2)

    def take(self, samples: int | Integers) -> AxisSelection:
        axes, length, start, step, points, low, high, edge, *strides = self
        length, start, step, low, high, *strides = (
            of_samples(each, samples) for each in (length, start, step, low, high, *strides)
        )
        if points is not None and points.ndim > 2:
            points = points[samples]
        return AxisSelection(axes, length, start, step, points, low, high, edge, *strides)

    def positions(self) -> Integers:
        """A row of positions for each sample, or one for all. It must be on a single axis."""
        start, step = np.reshape(self.start, (-1, 1)), np.reshape(self.step, (-1, 1))
        offsets = step * np.arange(self.length) if self.points is None else self.points[..., 0]
        return cast(Integers, start + offsets)


# A sample is the product of these axes, in C order. The array's other axes follow them, whole.
Selection = tuple[AxisSelection, ...]


class Selected(NamedTuple):
    """What a NumPy index picks."""

    selection: Selection
    shape: tuple[int, ...]
    scalar: bool = False  # whether NumPy would give an element, and not an array of no axes


def _normal(item: Any) -> Any:
    """None, an ellipsis, a slice, an int, or an array of integers or booleans."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    if not hasattr(item, "__array__") and not isinstance(item, bool) and hasattr(item, "__index__"):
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


def _within(positions: Integers, extent: int) -> bool:
    """Takes one pass, since a negative number is a huge one when it is read as unsigned."""
    return bool(positions.item(positions.view(np.uint64).argmax()) in range(extent))


def _wrap(positions: NDArray[Any], axis: int, extent: int) -> NDArray[np.int64]:
    """Checks positions, and counts the negative ones from the end."""
    if not positions.size or (positions.dtype == np.int64 and _within(positions, extent)):
        return positions.astype(np.int64, copy=False)
    low, high = int(positions.min()), int(positions.max())
    if low < -extent or high >= extent:
        raise _out_of_range(high if high >= extent else low, axis, extent)
    positions = positions.astype(np.int64, copy=False)
    return np.where(positions < 0, positions + extent, positions) if low < 0 else positions


def _points(
    arrays: list[tuple[int | None, NDArray[Any]]], shape: tuple[int, ...]
) -> tuple[AxisSelection, tuple[int, ...]]:
    """Broadcasts index arrays to one list of points. Also returns its shape in the result."""
    try:
        common = np.broadcast_shapes(*(array.shape for _, array in arrays))
    except ValueError:
        shapes = " and ".join(str(array.shape) for _, array in arrays)
        raise IndexError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    real = [(axis, array) for axis, array in arrays if axis is not None]
    points = np.empty((*common, len(real)), np.int64)
    if points.size:
        for column, (axis, array) in enumerate(real):
            points[..., column] = _wrap(array, axis, shape[axis])
    length = math.prod(common)
    axes = tuple(axis for axis, _ in real)
    return AxisSelection(axes, length, points=points.reshape(length, len(axes))), common


def _mesh(
    arrays: list[tuple[int | None, NDArray[Any]]], shape: tuple[int, ...]
) -> tuple[list[AxisSelection], tuple[int, ...]] | None:
    """A list for each axis, if each index array varies along an axis of its own, in order, as
    those of `np.ix_` do. Their combinations then need not be listed."""
    lists, common, last = [], [1] * max([array.ndim for _, array in arrays]), -1
    for axis, array in arrays:
        size = array.size
        if axis is None or not size or size not in array.shape:
            return None
        if size > 1:
            along = array.shape.index(size) + len(common) - array.ndim
            if along <= last:
                return None
            common[along], last = size, along
        lists.append((axis, array.reshape(size, 1)))
    return [
        AxisSelection((axis,), len(points), 0, 1, _wrap(points, axis, shape[axis]).copy())
        for axis, points in lists
    ], tuple(common)


def select(index: Any, shape: tuple[int, ...]) -> Selected:
    """What `index` picks from an array of `shape`, by NumPy's rules."""
    items = [_normal(item) for item in (index if isinstance(index, tuple) else (index,))]
    widths = list(map(_width, items))
    ellipses, spare = sum([item is Ellipsis for item in items]), len(shape) - sum(widths)
    if ellipses > 1:
        raise IndexError("an index can have only one `...`")
    if spare < 0:
        raise IndexError(f"{len(shape) - spare} indices are too many for shape {shape}")
    if spare and not ellipses:
        items.append(Ellipsis)
        widths.append(0)

    selection: list[AxisSelection] = []
    result: list[int] = []
    arrays: list[tuple[int | None, NDArray[Any]]] = []
    advanced: list[int] = []  # where in `items` the integers and arrays stand
    slot = (0, 0)  # where the first of them stands in `selection` and `result`
    axis = 0
    for i, item in enumerate(items):
        if item is None:
            result.append(1)
        elif item is Ellipsis:
            selection += [AxisSelection((a,), shape[a]) for a in range(axis, axis + spare)]
            result += shape[axis : axis + spare]
            axis += spare
        elif isinstance(item, slice):
            span = range(shape[axis])[item]
            step = span.step if len(span) > 1 else 1
            selection.append(AxisSelection((axis,), len(span), span.start if span else 0, step))
            result.append(len(span))
        else:
            slot = slot if advanced else (len(selection), len(result))
            advanced.append(i)
            if isinstance(item, int):
                if not -shape[axis] <= item < shape[axis]:
                    raise _out_of_range(item, axis, shape[axis])
                selection.append(AxisSelection((axis,), 1, item % shape[axis]))
            elif item.dtype.kind != "b":
                arrays.append((axis, item))
            elif item.ndim == 0:
                arrays.append((None, np.zeros(int(item), np.int64)))
            elif item.size and item.shape != shape[axis : axis + item.ndim]:
                raise IndexError(f"a mask of shape {item.shape} does not fit shape {shape[axis:]}")
            else:
                arrays += enumerate(item.nonzero(), axis)
        axis += widths[i]

    if arrays:
        if mesh := _mesh(arrays, shape):
            lists, common = mesh
        else:
            points, common = _points(arrays, shape)
            lists = [points] if points.axes or not points.length else []
        if advanced[-1] - advanced[0] >= len(advanced):  # kept apart by a slice: they go first
            slot = (0, 0)
        result[slot[1] : slot[1]] = common
        selection[slot[0] : slot[0]] = lists
    return Selected(tuple(selection), tuple(result), not result and not ellipses)
