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
from ..tensors import NUMPY_DTYPES

LONGEST = -1


class Step(NamedTuple):
    """Its axes are those of a sample, counted from the front. cpp/program/steps.cpp applies it.

    - "crop" takes `size` elements of one axis, at a `place`, after adding `padding` on both sides.
      The size may be the `LONGEST` in the batch.
    - "flip" reverses one axis with a `probability`.
    - "permute" puts the axes in this order.
    - "scale" broadcasts the sample against the cast's scales, which have this `shape`.
    - "agree" checks that other fields use the draws on axes of the same lengths.
    - "box" crops two axes as torchvision's `RandomResizedCrop` does, with `ranges` for its share of
      the area and for its ratio.
    - "insert" adds an axis of length 1.
    - "pass" ends a copy. The steps after it work on each sample in memory, as passes.py describes.
    - "turn" gives two axes 0 to 3 quarter turns. It has to be in such a pass.
    - "resize" gives its axes this `shape`. It has to be the first step of a pass.
    - "warp" rotates, zooms and shifts with a `probability`, by amounts within three `ranges`. It
      has to be the first too.
    """

    kind: Literal[
        "crop",
        "flip",
        "permute",
        "scale",
        "agree",
        "box",
        "insert",
        "pass",
        "turn",
        "resize",
        "warp",
    ]
    axes: tuple[int, ...] = ()
    column: int = -1  # of its first draw
    size: int = 0
    padding: int = 0
    place: Literal["start", "center", "random"] = "start"
    probability: float = 0.0
    shape: tuple[int, ...] = ()
    transform: int = 0  # the number in its field's list of the transform that it comes from
    unit: int = 1  # so many elements count as one to a crop
    ranges: tuple[float, ...] = ()  # the two ends of each
    linear: bool = False
    fill: float = 0.0


class Varies(enum.Enum):
    """A length that only the batch will show."""

    BY_SAMPLE = "any"
    BY_BATCH = "the longest"
    BY_TURN = "that of either axis"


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
    is_rigid: bool = False  # whether all samples of a read must have the same lengths
    in_memory: bool = False  # whether the read is over, and each sample is in a pass

    @property
    def known(self) -> list[PerSample | None]:
        return [None if isinstance(each, Varies) else each for each in self.shape]

    @property
    def varies(self) -> bool:
        """Whether the samples of one batch can differ in shape."""
        return any(
            x is not Varies.BY_BATCH if isinstance(x, Varies) else np.ptp(x) for x in self.shape
        )

    def changed(self, axes: Iterable[int], fits: bool = True, **changes: Any) -> SampleType:
        """After a transform of these axes, which the read can do if it `fits` the copy."""
        fits = fits and all(axis < len(self.shape) - self.inner for axis in axes)
        return self._replace(in_read=self.in_read and fits, **changes)

    def in_next_pass(self) -> SampleType:
        fits = not self.inner and (self.dtype in NUMPY_DTYPES or self.dtype == torch.bfloat16)
        return SampleType(
            self.shape,
            self.dtype,
            self.in_read and fits,
            NUMPY_DTYPES.get(self.dtype),
            in_memory=True,
        )


def fill_of(value: Any, dtype: torch.dtype) -> Tensor:
    return torch.full((), value if dtype.is_complex else value.real, dtype=dtype, device="cpu")
