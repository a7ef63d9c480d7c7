"""What the core can do to a selection. A transform that is compiled is a few of these steps."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..layout.selection import PerSample

LONGEST = -1


class Step(NamedTuple):
    """Its axes are those of a sample, counted from the front. cpp/program/steps.cpp applies it.

    - "crop" takes `size` elements of one axis, at a `place`, after adding `padding` on both sides.
      The size may be the `LONGEST` in the batch.
    - "flip" reverses one axis with a `probability`.
    - "permute" puts the axes in this order.
    - "scale" broadcasts the sample against the cast's scales, which have this `shape`.
    - "agree" checks that other fields use the draws on axes of the same lengths.
    """

    kind: Literal["crop", "flip", "permute", "scale", "agree"]
    axes: tuple[int, ...] = ()
    column: int = -1  # of its first draw
    size: int = 0
    padding: int = 0
    place: Literal["start", "center", "random"] = "start"
    probability: float = 0.0
    shape: tuple[int, ...] = ()
    transform: int = 0  # the number in its field's list of the transform that it comes from


class Varies(enum.Enum):
    """A length that only the batch will show."""

    BY_SAMPLE = "any"
    BY_BATCH = "the longest"


# An array has the length in each entry.
Length = PerSample | Varies


class SampleType(NamedTuple):
    """What a field's samples are like at some point in its list of transforms.

    The core's copy has one table of scales and one fill. So a second `Normalize` that does not
    directly follow the first, or a second fill value, is more than the read can do. The transforms
    from there on are applied to the tensors, with the same result.
    """

    shape: tuple[Length, ...]
    dtype: torch.dtype
    in_read: bool = False  # whether the read can do all the transforms so far
    stored: np.dtype[Any] | None = None  # what the core converts from
    scales: NDArray[Any] | None = None
    fill: Tensor | None = None  # one value, or one for each scale
    inner: int = 0  # so many of the last axes are a member's own, which no selection covers
    keeps_first: bool = False  # whether the read needs the first axis to stay first

    @property
    def known(self) -> list[PerSample | None]:
        return [None if isinstance(each, Varies) else each for each in self.shape]

    @property
    def varies(self) -> bool:
        """Whether the samples of one batch can differ in shape."""
        return any(
            x is Varies.BY_SAMPLE if isinstance(x, Varies) else np.ptp(x) for x in self.shape
        )

    def changed(self, axes: Iterable[int], fits: bool = True, **changes: Any) -> SampleType:
        """After a transform of these axes, which the read can do if it `fits` the copy."""
        fits = fits and all(axis < len(self.shape) - self.inner for axis in axes)
        return self._replace(in_read=self.in_read and fits, **changes)


def fill_of(value: Any, dtype: torch.dtype) -> Tensor:
    return torch.full((), value if dtype.is_complex else value.real, dtype=dtype, device="cpu")
