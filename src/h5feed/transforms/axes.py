"""The transforms that reverse, turn or reorder axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import whole_number, whole_numbers
from .base import Transform, ends_in_channels, refuse_channels, shown
from .steps import SampleType, Step, Varies

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


_LAST_TWO = (-2, -1)


def _signed(x: Tensor) -> Tensor:
    """torch cannot flip unsigned integers of several bytes."""
    return x.view(_SIGNED[x.dtype])


class RandomFlip(Transform):
    """Reverses `axis`, by default the last one, with probability `p`."""

    _draws = 1

    def __init__(self, axis: int | None = None, p: float = 0.5) -> None:
        if isinstance(axis, float) and 0 <= axis <= 1:
            raise TypeError(f"The first argument is the axis. For a probability, write p={axis}.")
        self._axes, self._p = (-1 if axis is None else whole_number(axis, "axis"),), float(p)
        self._has_axes = axis is not None
        if not 0 <= self._p <= 1:
            raise ValueError(f"`p` is a probability from 0 to 1, and not {p!r}.")

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if not self._has_axes and ends_in_channels(lengths):
            raise ValueError(
                f"{self!r} would reverse the last axis of a sample of shape {shown(lengths)}, "
                "which looks like its channels. Name the axis: `axis=-2` for the width of an image "
                "with its channels last, or `axis=-1` if you do mean the last"
            )

    def _output(self, sample: SampleType) -> SampleType:
        return sample.changed(self._on(sample.shape))

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return [Step("flip", tuple(self._on(sample.shape)), column, probability=self._p)]

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        axes = self._on(x.shape)
        if draws[0] >= self._p:
            return x
        return _signed(x).flip(axes).view(x.dtype) if x.dtype in _SIGNED else x.flip(axes)

    def __repr__(self) -> str:
        return f"RandomFlip(axis={self._axes[0]}, p={self._p})"


class Permute(Transform):
    """Reorders the axes, into a contiguous result. `Permute(2, 0, 1)` puts channels first."""

    def __init__(self, *axes: int) -> None:
        self._axes = whole_numbers(axes[0] if len(axes) == 1 else axes, "axes")
        self._order = [axis + len(self._axes) if axis < 0 else axis for axis in self._axes]
        if sorted(self._order) != list(range(len(self._order))):
            raise ValueError(f"{self!r} must name each axis once, as Permute(2, 0, 1) does.")

    def _on(self, shape: Sequence[Any]) -> list[int]:
        if len(shape) != len(self._order):
            raise ValueError(
                f"{self!r} orders {len(self._order)} axes, but a sample has the shape "
                f"{shown(shape)}. Name each axis of one sample, without the batch's"
            )
        return self._order

    def _output(self, sample: SampleType) -> SampleType:
        order = self._on(sample.shape)
        return sample.changed(order, shape=tuple(sample.shape[axis] for axis in order))

    def _for_slice(self, shape: Sequence[Any], axis: int, span: slice) -> tuple[Transform, int]:
        return self, self._order.index(axis)

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return [Step("permute", tuple(self._order))]

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        return x.permute(self._on(x.shape)).contiguous()

    def __repr__(self) -> str:
        return f"Permute({', '.join(map(str, self._axes))})"


class RandomRot90(Transform):
    """Gives 0 to 3 quarter turns, as `torch.rot90` does. The two axes must be equally long,
    unless a later transform gives the samples one shape."""

    _draws = 2

    def __init__(self, axes: Sequence[int] = _LAST_TWO) -> None:
        self._axes, self._has_axes = whole_numbers(axes, "axes"), axes is not _LAST_TWO
        if len(self._axes) != 2:
            raise ValueError(
                f"`axes` names the two axes to turn, such as (0, 1), and not {axes!r}."
            )

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if not self._has_axes:
            refuse_channels(self, lengths)

    def _output(self, sample: SampleType) -> SampleType:
        axes, shape = self._on(sample.shape), list(sample.shape)
        first, second = (sample.known[axis] for axis in axes)
        if first is None or second is None or np.any(first != second):
            is_unknown = Varies.BY_SAMPLE in (
                shape[axis] for axis in axes if sample.known[axis] is None
            )
            shape[axes[0]] = shape[axes[1]] = Varies.BY_SAMPLE if is_unknown else Varies.BY_TURN
        return (sample if sample.in_memory else sample.in_next_pass())._replace(shape=tuple(shape))

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return [Step("pass")] * (not sample.in_memory) + [
            Step("turn", tuple(self._on(sample.shape)), column)
        ]

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        turn = int(4 * draws[0]), self._on(x.shape)
        return _signed(x).rot90(*turn).view(x.dtype) if x.dtype in _SIGNED else x.rot90(*turn)

    def __repr__(self) -> str:
        return f"RandomRot90(axes={self._axes})"


class NewAxis(Transform):
    """Adds the axis along which `Stack` joins its fields."""

    def __init__(self, axis: int) -> None:
        self._axis = axis

    def _output(self, sample: SampleType) -> SampleType:
        shape = (*sample.shape[: self._axis], 1, *sample.shape[self._axis :])
        return sample.changed((), not sample.inner, shape=shape)

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return [Step("insert", (self._axis,))]

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        return x.unsqueeze(self._axis)

    def __repr__(self) -> str:
        return f"a new axis {self._axis}"
