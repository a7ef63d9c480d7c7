"""Crops and padding: each takes a box, which is filled where it reaches outside the sample."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..arguments import whole_number, whole_numbers
from ..tensors import holds
from .base import Transform, ends_in_channels, shown
from .steps import LONGEST, SampleType, Step, Varies, fill_of


class BoxTransform(Transform):
    """Takes a box of `_size` on `_axes`. Where that reaches outside the sample, it is filled."""

    _padding: tuple[int, ...]
    _place: Literal["start", "center", "random"] = "start"

    def __init__(self, size: Any, axes: Any, fill: Any) -> None:
        self._size = whole_numbers(size, "size", lengths=True)
        self._axes = (
            tuple(range(-len(self._size), 0)) if axes is None else whole_numbers(axes, "axes")
        )
        self._padding = (0,) * len(self._size)
        self._has_axes, self._size_is_int = axes is not None, not np.ndim(size)
        self._fill = fill.item() if getattr(fill, "ndim", None) == 0 else fill
        if not isinstance(self._fill, numbers.Number):
            raise TypeError(f"`fill` is a single number, and not {fill!r}.")
        if not self._size or len(self._size) != len(self._axes):
            raise ValueError(
                f"`size` is {size!r} and `axes` is {axes!r}, but there must be one length for each "
                "axis. A square crop of an image has a size such as (224, 224)."
            )

    def _filling(self, fill: int) -> BoxTransform:
        return self._changed(_fill=fill)

    def _in_field(self, interpolation: str | None, resolution: int, is_common: bool) -> Transform:
        is_crop = self._place != "start"
        scales = resolution > 1 and (is_crop or (is_common and not self._to_longest))
        return self._changed(_unit=resolution) if scales else self

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if self._has_axes or len(lengths) < len(self._size):
            return
        remedy = "Name the `axes`, such as `axes=(-3, -2)` for an image with its channels last"
        if self._size_is_int and len(lengths) > 2:
            raise ValueError(
                f"{self!r} would crop only the last axis of a sample of shape {shown(lengths)}. "
                f"A square has a size such as {self._size * 2}. {remedy}"
            )
        # One short sample is filled like any other, unless what is short looks like its channels.
        if alone and not ends_in_channels(lengths):
            return
        for axis, size, padding in zip(self._axes, self._size, self._padding, strict=True):
            is_known = lengths[axis] is not None and (axis == -1 or not alone)
            if is_known and np.max(lengths[axis]) // self._unit + 2 * padding < size:
                raise ValueError(
                    f"{self!r} works on the last axes, and is longer than the axis {axis} of every "
                    f"sample, whose shape is {shown(lengths)}. {remedy}, or `axes={self._axes}` "
                    "to fill that axis up"
                )

    def _offset(self, length: int, size: int, draw: Any) -> int:
        """Where a box of this size starts on an axis of this length."""
        return 0

    def _check_fill(self, dtype: torch.dtype) -> None:
        if not holds(dtype, self._fill):
            raise ValueError(
                f"{self!r} fills with {self._fill}, which {dtype} cannot hold. Choose another "
                "`fill`, or cast first with `Field(dtype=...)`"
            )

    def _boxes(self, shape: Sequence[Any], draws: Any) -> Iterator[tuple[int, int, int]]:
        """For each of its axes: the axis, and the box's start and size on it."""
        for i, axis in enumerate(self._on(shape)):
            size, padding = self._size[i], self._padding[i]
            offset = self._offset(
                shape[axis] // self._unit, size - 2 * padding, draws[i] if self._draws else None
            )
            yield axis, (offset - padding) * self._unit, size * self._unit

    def _output(self, sample: SampleType) -> SampleType:
        axes, shape, pads = self._on(sample.shape), list(sample.shape), self._to_longest
        for axis, size, padding in zip(axes, self._size, self._padding, strict=True):
            length = sample.known[axis]
            pads = pads or bool(padding or length is None or np.min(length) < size * self._unit)
            shape[axis] = Varies.BY_BATCH if self._to_longest else size * self._unit
        if not pads:
            return sample.changed(axes, shape=tuple(shape))
        self._check_fill(sample.dtype)
        fill = fill_of(self._fill, sample.dtype)
        fits = sample.fill is None or torch.equal(
            *(each.reshape(-1).view(torch.uint8) for each in (sample.fill, fill))
        )
        fits = fits and not (self._to_longest and sample.in_memory)
        return sample.changed(axes, fits, shape=tuple(shape), fill=fill)

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        sizes = (LONGEST,) if self._to_longest else self._size
        return [
            Step(
                "crop",
                (axis,),
                column + i,
                sizes[i],
                self._padding[i],
                self._place,
                unit=self._unit,
            )
            for i, axis in enumerate(self._on(sample.shape))
        ]

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        shape, inside = list(x.shape), [slice(None)] * x.ndim
        for axis, offset, size in self._boxes(tuple(shape), draws):
            start = min(max(offset, 0), shape[axis])
            count = max(min(offset + size, shape[axis]) - start, 0)
            x = x.narrow(axis, start, count)
            shape[axis], before = size, max(-offset, 0)
            inside[axis] = slice(before, before + count)
        if list(x.shape) == shape:
            return x
        self._check_fill(x.dtype)
        out = x.new_full(shape, self._fill if x.is_complex() else self._fill.real)
        out[tuple(inside)] = x
        return out

    def __repr__(self) -> str:
        usual = self._axes == tuple(range(-len(self._size), 0))
        options = [str(self._size), *([] if usual else [f"axes={self._axes}"])]
        options += [f"padding={self._padding}"] * any(self._padding)
        options += [f"fill={self._fill}"] * bool(self._fill)
        return f"{type(self).__name__}({', '.join(options)})"


class RandomCrop(BoxTransform):
    """A box of `size`, placed uniformly at random.

    Args:
        size: A tuple of lengths, or an int for one axis.
        axes: The axes to crop. By default, they are the last ones.
        padding: Elements to add first on both sides: an int, or one for each axis.
        fill: What that padding holds. An axis that is too short is also filled, at its end.
    """

    _place = "random"

    def __init__(
        self,
        size: int | Sequence[int],
        axes: int | Sequence[int] | None = None,
        *,
        padding: int | Sequence[int] = 0,
        fill: complex = 0,
    ) -> None:
        super().__init__(size, axes, fill)
        self._draws, paddings = len(self._size), whole_numbers(padding, "padding", lengths=True)
        self._padding = paddings * self._draws if len(paddings) == 1 else paddings
        if len(self._padding) != self._draws:
            raise ValueError(f"`padding` is one number, or one for each axis, and not {padding!r}.")

    def _offset(self, length: int, size: int, draw: Any) -> int:
        return int(draw * max(length + 1 - size, 1))


class CenterCrop(BoxTransform):
    """The box of `size` that starts at `(length - size) // 2`. A shorter axis is filled on both
    sides, with the odd element at its end. The arguments are as in `RandomCrop`."""

    _place = "center"

    def __init__(
        self,
        size: int | Sequence[int],
        axes: int | Sequence[int] | None = None,
        *,
        fill: complex = 0,
    ) -> None:
        super().__init__(size, axes, fill)

    def _offset(self, length: int, size: int, draw: Any) -> int:
        return max(length - size, 0) // 2 - max(size - length, 0) // 2


class Pad(BoxTransform):
    """Fills or cuts `axis` at its end to `length`. By default, that is the batch's longest."""

    def __init__(self, length: int | None = None, axis: int = 0, *, fill: complex = 0) -> None:
        size = 0 if length is None else whole_number(length, "length", length=True)
        super().__init__(size, whole_number(axis, "axis"), fill)
        self._to_longest = length is None

    def _to(self, longest: int) -> Pad:
        fixed = object.__new__(type(self))  # each batch needs one, and `copy.copy` is slow
        vars(fixed).update(vars(self), _size=(longest,), _to_longest=False)
        return fixed

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        self._on(x.shape)
        return x if self._to_longest else super()._apply(x, draws)

    def __repr__(self) -> str:
        options = [] if self._to_longest else [str(self._size[0])]
        options += [f"axis={self._axes[0]}"] * bool(self._axes[0])
        return f"Pad({', '.join(options + [f'fill={self._fill}'] * bool(self._fill))})"
