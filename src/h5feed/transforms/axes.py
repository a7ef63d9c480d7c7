"""The transforms that reverse or reorder axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import whole_number, whole_numbers
from .base import Transform, ends_in_channels, shown
from .steps import SampleType, Step

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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
                "which looks like its channels. Name the axis: `axis=1` for the width of an image "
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
        if x.dtype in _SIGNED:  # torch cannot flip these
            return x.view(_SIGNED[x.dtype]).flip(axes).view(x.dtype)
        return x.flip(axes)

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
        fits = not (sample.keeps_first and order[0])
        return sample.changed(order, fits, shape=tuple(sample.shape[axis] for axis in order))

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return [Step("permute", tuple(self._order))]

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        return x.permute(self._on(x.shape)).contiguous()

    def __repr__(self) -> str:
        return f"Permute({', '.join(map(str, self._axes))})"
