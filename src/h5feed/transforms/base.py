"""What every built-in transform offers.

Each has two forms that give the same result. `_steps` is how it is compiled into a read, and
`_apply` works on a tensor. `_output` says what either will yield.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .draws import uniform
from .steps import SampleType, Step, Varies

_Self = TypeVar("_Self")


def shown(shape: Sequence[Any]) -> str:
    """A shape for a message, with the range of each length that varies."""
    lengths = (None if isinstance(each, Varies) else each for each in shape)
    ranges = [("any",) * 2 if x is None else (int(np.min(x)), int(np.max(x))) for x in lengths]
    parts = [str(low) if low == high else f"{low} to {high}" for low, high in ranges]
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def ends_in_channels(lengths: Sequence[Any]) -> bool:
    last = lengths[-1] if len(lengths) > 2 else None
    return last is not None and bool(np.isin(last, (1, 3, 4)).all())


class Transform(abc.ABC):
    """The message of an error from `_output` or `_apply` ends without a full stop."""

    _draws = 0  # the random numbers that it takes for each sample, at least one for each axis
    _axes: tuple[int, ...] = ()
    _to_longest = False  # whether it depends on the longest sample of a batch
    _unit = 1  # the `resolution` of its field, if its sizes count in coarser elements

    def __call__(self, x: Any) -> Tensor:
        self._check_axes((x := self._tensor(x)).shape, alone=True)
        return self._apply(x, uniform(1, self._draws)[0] if self._draws else None)

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:  # noqa: B027
        """Raises if its axes were left out, and are surely not those that were meant.

        For each axis, `lengths` has its length in every sample, or None if that is not known.
        `alone` says that they are of one sample among others.
        """

    def _tensor(self, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if not hasattr(x, "__array__") and not hasattr(x, "__array_interface__"):
            raise TypeError(f"{self!r} takes a tensor or an array, and not a {type(x).__name__}")
        array = np.asarray(x)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))

    def _on(self, shape: Sequence[Any]) -> list[int]:
        """Its axes in a sample of this shape, counted from the front."""
        rank = len(shape)
        axes = [axis % rank for axis in self._axes if -rank <= axis < rank]
        if len(set(axes)) != len(self._axes):
            problem = "repeat an axis of" if len(axes) == len(self._axes) else "do not all exist in"
            raise ValueError(
                f"{self!r} works on the axes {self._axes}, which {problem} a sample of shape "
                f"{shown(shape)}. Axes are those of one sample, without the batch's"
            )
        return axes

    @abc.abstractmethod
    def _output(self, sample: SampleType) -> SampleType:
        """Raises if it does not suit such samples."""

    @abc.abstractmethod
    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        """`column` is that of its first draw."""

    def _in_field(self, interpolation: str | None, resolution: int, is_common: bool) -> Transform:
        """What it does in a field with these options. `is_common` says if other fields have it
        too."""
        return self

    def _changed(self: _Self, **members: Any) -> _Self:
        other = copy.copy(self)
        vars(other).update(members)
        return other

    def _shared_lengths(self, shape: Sequence[Any]) -> list[Any]:
        """Those that must be equal in all the fields that share its draws."""
        lengths = [shape[axis] for axis in self._on(shape)]
        if self._unit == 1 or any(each is None for each in lengths):
            return lengths
        if any(np.any(each % self._unit) for each in lengths):
            raise ValueError(
                f"{self!r} gets a sample of shape {shown(shape)}, whose lengths are no multiples "
                f"of its `resolution` of {self._unit}. Cut it to such lengths with `select`"
            )
        return [each // self._unit for each in lengths]

    def _for_slice(
        self, shape: Sequence[Any], axis: int, span: slice
    ) -> tuple[Transform, int] | None:
        """What it does to this part of one axis of a sample, and where that axis is afterwards.
        None if that depends on the rest of the axis."""
        return None if axis in self._on(shape) else (self, axis)

    def _joined(self, following: object) -> Transform | None:
        """One transform that does what this and the following one do in turn, if there is one."""
        return None

    def _takes_batch(self, stack: Tensor) -> bool:
        """Whether calling it on a whole batch is the same as calling it on each sample."""
        return False

    def _filling(self, fill: int) -> Transform:
        """The same transform with another value as its padding. It is itself if it never pads."""
        return self

    def _to(self, longest: int) -> Transform:
        """What it does in a batch whose longest sample has this length on its axis."""
        return self

    @abc.abstractmethod
    def _apply(self, x: Tensor, draws: Any) -> Tensor: ...


def is_built_in(function: object) -> bool:
    """A subclass that has its own `__call__` is the user's code."""
    return isinstance(function, Transform) and type(function).__call__ is Transform.__call__


def refuse_channels(transform: Transform, lengths: Sequence[Any]) -> None:
    """For a transform whose axes were left out, and so are the last ones."""
    if ends_in_channels(lengths):
        raise ValueError(
            f"{transform!r} works on the last axes of a sample of shape {shown(lengths)}, and the "
            "last looks like its channels. Name the `axes`, such as `axes=(-3, -2)` for an image "
            "with its channels last"
        )
