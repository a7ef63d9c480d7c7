"""A view says which element of a sample stands at each place of the transformed sample.

Crops, flips, padding and permutations only change its numbers, each of which is shared by the batch
or given for each sample. The finished view is folded into the field's selection.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout.selection import AxisSelection, PerSample, Selection


def larger(a: Any, b: Any) -> Any:
    """Like `np.maximum`, but two ints give an int."""
    return max(a, b) if type(a) is type(b) is int else np.maximum(a, b)


def largest(numbers: PerSample) -> int:
    """It is 0 for no numbers. On a batch's worth, `argmax` takes a third of the time of `max`."""
    if isinstance(numbers, int):
        return numbers
    return int(numbers.item(numbers.argmax())) if len(numbers) else 0


def _smaller(a: Any, b: Any) -> Any:
    return min(a, b) if type(a) is type(b) is int else np.minimum(a, b)


def is_exactly(numbers: PerSample, value: int) -> bool:
    return isinstance(numbers, int) and numbers == value


def _moved(start: Any, steps: Any, step: Any) -> Any:
    """Computes `start + steps * step`, and skips the array operations that change nothing."""
    if is_exactly(step, 0) or is_exactly(steps, 0):
        return start
    distance = steps if is_exactly(step, 1) else steps * step
    return distance if is_exactly(start, 0) else start + distance


@dataclass(slots=True)
class ViewAxis:
    """Element `i` of the axis is element `start + i * step` on the sample's axis `source`."""

    source: int | None  # None for an axis that broadcasting added
    length: Any
    start: Any = 0
    step: Any = 1
    bounds: tuple[Any, Any] | None = None  # the elements outside these are padding
    scale_step: Any = 0
    # False where the length that a batch will have is not known yet, and `length` is a guess.
    known: bool = True


class View:
    def __init__(self, shape: Sequence[PerSample]) -> None:
        self.axes = [ViewAxis(number, length) for number, length in enumerate(shape)]
        self.scale_start: Any = 0  # the first element's position in `Normalize`'s mean and std

    @property
    def shape(self) -> list[Any]:
        return [axis.length for axis in self.axes]

    def _move(self, axis: ViewAxis, steps: Any) -> None:
        axis.start = _moved(axis.start, steps, axis.step)
        self.scale_start = _moved(self.scale_start, steps, axis.scale_step)

    def crop(self, axis: ViewAxis, offset: Any, size: int, pads: bool) -> None:
        """`pads` must be true if the crop may reach outside the axis."""
        if pads or axis.bounds:
            low, high = axis.bounds or (0, axis.length)
            low, high = _moved(low, offset, -1), _moved(high, offset, -1)
            axis.bounds = larger(low, 0), _smaller(high, size)
        self._move(axis, offset)
        axis.length, axis.known = size, True

    def flip(self, axis: ViewAxis, chosen: NDArray[np.bool_]) -> None:
        if axis.bounds:
            low, high = axis.bounds
            axis.bounds = (
                np.where(chosen, axis.length - high, low),
                np.where(chosen, axis.length - low, high),
            )
        self._move(axis, chosen * (axis.length - 1))
        signs = 1 - 2 * chosen
        axis.step, axis.scale_step = _moved(0, signs, axis.step), _moved(0, signs, axis.scale_step)

    def scale(self, shape: tuple[int, ...]) -> None:
        """Broadcasts the view against C-ordered scales. Their shape must fit."""
        self.axes[:0] = [ViewAxis(None, 1) for _ in range(len(shape) - len(self.axes))]
        self.scale_start = 0
        for back, axis in enumerate(reversed(self.axes), 1):
            extent = shape[-back] if back <= len(shape) else 1
            axis.scale_step = 0 if extent == 1 else math.prod(shape[len(shape) - back + 1 :])
            if extent == 1:
                continue
            if not is_exactly(axis.length, extent):  # a single element is repeated
                times = extent // larger(axis.length, 1)
                axis.step = axis.step * (times == 1)
                axis.bounds = axis.bounds and (axis.bounds[0] * times, axis.bounds[1] * times)
            axis.length, axis.known = extent, True

    def selection(self, sources: Sequence[AxisSelection | None]) -> Selection:
        """`sources` has the selection of each axis of the sample, or None for a new axis."""
        return tuple(
            _fold(axis, None if axis.source is None else sources[axis.source]) for axis in self.axes
        )


def _fold(axis: ViewAxis, source: AxisSelection | None) -> AxisSelection:
    low, high = axis.bounds or (0, 2**62)
    if source is None:
        return AxisSelection((), axis.length, 0, 0, None, low, high, False, axis.scale_step)
    start, step, points = source.start, source.step, source.points
    if points is None:
        start, step = _moved(start, axis.start, step), _moved(0, axis.step, step)
    elif not len(points):  # all of it is padding
        points = np.zeros((axis.length, len(source.axes)), np.int64)
    else:
        places = np.multiply.outer(axis.step, np.arange(axis.length))
        places = places + np.expand_dims(axis.start, -1)
        points = points.take(places, 0, mode="clip")
    return AxisSelection(
        source.axes, axis.length, start, step, points, low, high, source.edge, axis.scale_step
    )
