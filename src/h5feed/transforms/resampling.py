"""The transforms that compute new elements from their neighbours. cpp/resample/ does the work."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import array_of, whole_numbers
from ..tensors import NUMPY_DTYPES, holds
from .base import Transform, refuse_channels, shown
from .draws import Draws
from .passes import BoundTransform, apply_in_core
from .steps import SampleType, Step

_MOST_AMOUNT = 1e6


def _range(value: Any, argument: str, example: str, is_positive: bool) -> tuple[float, float]:
    """Unless it has to be positive, one number stands for the range from its negative."""
    array = array_of(value)
    if array.dtype.kind not in "iuf" or array.shape not in ([(2,)] if is_positive else [(), (2,)]):
        raise TypeError(f"`{argument}` is {example}, and not {value!r}.")
    low, high = map(float, array) if array.ndim else (-float(array), float(array))
    if not -_MOST_AMOUNT <= low <= high <= _MOST_AMOUNT or (is_positive and low < 1 / _MOST_AMOUNT):
        least = "above 0" if is_positive else "from minus a million"
        raise ValueError(
            f"`{argument}` is {value!r}, but must run from low to high, {least} and up to a "
            f"million. Give {example}."
        )
    return low, high


class Resampling(Transform):
    _linear = True

    def __init__(self, axes: Any, count: int) -> None:
        self._has_axes = axes is not None
        self._axes = whole_numbers(axes, "axes") if self._has_axes else tuple(range(-count, 0))

    def _in_field(self, interpolation: str | None, resolution: int, is_common: bool) -> Transform:
        if interpolation is None:
            raise ValueError(
                f"{self!r} needs to know what lies between two elements. Give the field "
                '`interpolation="linear"` for an image or a signal, or `interpolation="nearest"` '
                "for a mask, in which a blend of two labels would be a third"
            )
        return self._changed(_linear=interpolation == "linear")

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if not self._has_axes:
            refuse_channels(self, lengths)

    def _output(self, sample: SampleType) -> SampleType:
        self._on(sample.shape)
        if sample.dtype.is_complex or not (
            sample.dtype in NUMPY_DTYPES or sample.dtype == torch.bfloat16
        ):
            raise TypeError(
                f"{self!r} takes real numbers, and not {sample.dtype}. Put a transform such as "
                f"`abs` before it"
            )
        if sample.dtype == torch.bool and self._linear:
            raise TypeError(
                f'{self!r} cannot blend booleans. Use `interpolation="nearest"`, or cast with '
                '`dtype="f4"`'
            )
        return sample.in_next_pass()

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        if x.requires_grad:
            raise TypeError(f"{self!r} passes no gradient on. Detach the tensor first")
        bound, plain = BoundTransform(self, 0, checked=True), x.cpu().as_subclass(Tensor)
        result, count = apply_in_core(
            (bound,), plain, None if draws is None else Draws(draws[None], None), 0
        )
        if not count:
            self._output(SampleType(tuple(x.shape), x.dtype))
            raise TypeError(f"{self!r} takes a dense tensor")
        return result.to(x.device)  # type: ignore[no-any-return]

    def _axes_text(self) -> str:
        return f", axes={self._axes}" * self._has_axes


class Resize(Resampling):
    """Gives one to three axes new lengths, as torch's `interpolate` does, with antialiasing.

    Args:
        size: A tuple of lengths, or an int for one axis.
        axes: The axes to resize. By default, they are the last ones.
    """

    def __init__(self, size: int | Sequence[int], axes: int | Sequence[int] | None = None) -> None:
        self._size, self._size_is_int = whole_numbers(size, "size", lengths=True), not np.ndim(size)
        super().__init__(axes, len(self._size))
        if not 1 <= len(self._size) == len(self._axes) <= 3 or not all(self._size):
            raise ValueError(
                f"`size` is {size!r} and `axes` is {axes!r}, but there must be a length of at "
                "least 1 for each of one to three axes. A square image has a size such as (224, "
                "224)."
            )

    def _in_field(self, interpolation: str | None, resolution: int, is_common: bool) -> Transform:
        return (
            super()
            ._in_field(interpolation, resolution, is_common)
            ._changed(_unit=resolution if is_common else 1)
        )

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if not self._has_axes and self._size_is_int and len(lengths) > 2:
            raise ValueError(
                f"{self!r} would resize only the last axis of a sample of shape {shown(lengths)}. "
                f"A square has a size such as {self._size * 2}. For one axis, name it in `axes`"
            )
        super()._check_axes(lengths, alone)

    def _output(self, sample: SampleType) -> SampleType:
        sample, shape = super()._output(sample), list(sample.shape)
        for axis, size in zip(self._on(shape), self._size, strict=True):
            if (length := sample.known[axis]) is not None and np.min(length) < self._unit:
                raise ValueError(
                    f"{self!r} has nothing to resize in a sample of shape {shown(sample.shape)}. "
                    f"Leave it out, or `Pad` it first"
                )
            shape[axis] = size * self._unit
        return sample._replace(shape=tuple(shape))

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        shape = tuple(size * self._unit for size in self._size)
        return [
            Step("pass"),
            Step("resize", tuple(self._on(sample.shape)), shape=shape, linear=self._linear),
        ]

    def __repr__(self) -> str:
        return f"Resize({self._size}{self._axes_text()})"


class RandomResizedCrop(Resize):
    """Draws a box as torchvision does, and resizes it. Only the box is read.

    Args:
        size: The two lengths of the result, or an int for a square.
        axes: The height and the width. By default, they are the last two.
        scale: The range of the box's share of the area.
        ratio: The range of its width over its height.
    """

    _draws = 22  # its place, and then the area and the ratio for each of ten attempts

    def __init__(
        self,
        size: int | Sequence[int],
        axes: Sequence[int] | None = None,
        *,
        scale: tuple[float, float] = (0.08, 1),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
    ) -> None:
        super().__init__(size if np.ndim(size) else whole_numbers(size, "size") * 2, axes)
        if len(self._size) != 2:
            raise ValueError(f"`size` is a height and a width, and not {size!r}.")
        self._scale = _range(scale, "scale", "a range such as (0.08, 1)", True)
        self._ratio = _range(ratio, "ratio", "a range such as (0.75, 1.33)", True)

    def _in_field(self, interpolation: str | None, resolution: int, is_common: bool) -> Transform:
        return super()._in_field(interpolation, resolution, True)

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        box = Step(
            "box",
            tuple(self._on(sample.shape)),
            column,
            unit=self._unit,
            ranges=self._scale + self._ratio,
        )
        return [*[Step("pass")] * sample.is_rigid, box, *super()._steps(sample, column)]

    def __repr__(self) -> str:
        return f"RandomResizedCrop({self._size}{self._axes_text()})"


class RandomAffine(Resampling):
    """Rotates, zooms and shifts about the centre, and keeps the shape.

    Args:
        degrees: A bound or a range. A positive angle turns the way that `torch.rot90` does. On
        three
            axes, an angle is drawn for each of the three planes.
        axes: Two or three axes. By default, they are the last two.
        scale: The range of the zoom, where 2 doubles the size of what is seen.
        shift: A bound or a range, as a fraction of each axis. Each axis has its own draw.
        p: The probability of doing anything.
        fill: What lies outside the sample.
    """

    def __init__(
        self,
        degrees: float | tuple[float, float] = 0,
        axes: Sequence[int] | None = None,
        *,
        scale: tuple[float, float] | None = None,
        shift: float | tuple[float, float] | None = None,
        p: float = 1,
        fill: float = 0,
    ) -> None:
        super().__init__(axes, 2)
        if len(self._axes) not in (2, 3):
            raise ValueError(f"`axes` names two or three axes, such as (0, 1), and not {axes!r}.")
        self._ranges = (
            *_range(degrees, "degrees", "a bound such as 20, or a range such as (-10, 30)", False),
            *_range(
                (1, 1) if scale is None else scale, "scale", "a range such as (0.8, 1.2)", True
            ),
            *_range(
                0 if shift is None else shift,
                "shift",
                "a bound such as 0.1, or a range such as (0, 0.2)",
                False,
            ),
        )
        self._p, self._fill = float(p), array_of(fill).tolist()
        if not 0 <= self._p <= 1:
            raise ValueError(f"`p` is a probability from 0 to 1, and not {p!r}.")
        if not isinstance(self._fill, numbers.Real):
            raise TypeError(f"`fill` is a single real number, and not {fill!r}.")
        # Whether to do anything, the zoom, a shift for each axis, and an angle for each plane.
        self._draws = 2 + len(self._axes) + math.comb(len(self._axes), 2)

    def _filling(self, fill: int) -> Transform:
        return self._changed(_fill=fill)

    def _output(self, sample: SampleType) -> SampleType:
        sample = super()._output(sample)
        if not holds(sample.dtype, self._fill):
            raise ValueError(
                f"{self!r} fills with {self._fill}, which {sample.dtype} cannot hold. Choose "
                "another `fill`, or cast first with `Field(dtype=...)`"
            )
        return sample

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        axes = tuple(self._on(sample.shape))
        return [
            Step("pass"),
            Step(
                "warp",
                axes,
                column,
                probability=self._p,
                ranges=self._ranges,
                linear=self._linear,
                fill=float(self._fill),
            ),
        ]

    def __repr__(self) -> str:
        return f"RandomAffine({self._ranges[:2]}{self._axes_text()})"
