"""The six built-in transforms. Users import them from `h5feed.transforms`.

Each has two forms that give the same result. `_change` alters a view, which is how it is compiled
into a read, and `_apply` works on a tensor.
"""

from __future__ import annotations

import abc
import copy
import numbers
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..dataset.view import View, ViewAxis, is_exactly, larger, largest
from ..fields.types import Numbers
from .draws import uniform

_MOST_LENGTH = 1 << 40
_FLOATS = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
# The most that rounding a mean to float32 may move the result. Past it, float64 is used.
_MOST_ROUNDING = 4e-6
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def whole_numbers(value: Any, argument: str, lengths: bool = False) -> tuple[int, ...]:
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    values = list(value) if several and not isinstance(value, set | frozenset) else [value]
    try:
        if any(isinstance(each, bool) for each in values):
            raise TypeError
        result = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"`{argument}` takes whole numbers, and not {value!r}.") from None
    if lengths and not all(0 <= each <= _MOST_LENGTH for each in result):
        raise ValueError(f"`{argument}` must be from 0 to 2**40, and is {value!r}.")
    return result


def _single(value: Any, argument: str, length: bool = False) -> int:
    values = whole_numbers(value, argument, length)
    if len(values) != 1:
        raise TypeError(f"`{argument}` takes one whole number, and not {value!r}.")
    return values[0]


def _shown(shape: Sequence[Any]) -> str:
    """A shape for a message, with the range of each length that varies."""
    ranges = [("any",) * 2 if x is None else (int(np.min(x)), int(np.max(x))) for x in shape]
    parts = [str(low) if low == high else f"{low} to {high}" for low, high in ranges]
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _ends_in_channels(lengths: Sequence[Any]) -> bool:
    last = lengths[-1] if len(lengths) > 2 else None
    return last is not None and bool(np.isin(last, (1, 3, 4)).all())


class Transform(abc.ABC):
    """The message of an error from `_change` or `_apply` ends without a full stop."""

    _draws = 0  # the random numbers that it takes for each sample, which is one for each axis
    _axes: tuple[int, ...] = ()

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
                f"{_shown(shape)}. Axes are those of one sample, without the batch's"
            )
        return axes

    @abc.abstractmethod
    def _change(self, view: View, draws: Any) -> bool:
        """`draws` has a row for each sample. Returns whether it may have added padding."""

    @abc.abstractmethod
    def _apply(self, x: Tensor, draws: Any) -> Tensor: ...


class BoxTransform(Transform):
    """Takes a box of `_size` on `_axes`. Where that reaches outside the sample, it is filled."""

    _padding: tuple[int, ...]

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
        other = copy.copy(self)
        other._fill = fill
        return other

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if self._has_axes or len(lengths) < len(self._size):
            return
        remedy = "Name the `axes`, such as `axes=(0, 1)` for an image with its channels last"
        if self._size_is_int and len(lengths) > 2:
            raise ValueError(
                f"{self!r} would crop only the last axis of a sample of shape {_shown(lengths)}. "
                f"A square has a size such as {self._size * 2}. {remedy}"
            )
        # One short sample is filled like any other, unless what is short looks like its channels.
        if alone and not _ends_in_channels(lengths):
            return
        for axis, size, padding in zip(self._axes, self._size, self._padding, strict=True):
            is_known = lengths[axis] is not None and (axis == -1 or not alone)
            if is_known and np.max(lengths[axis]) + 2 * padding < size:
                raise ValueError(
                    f"{self!r} works on the last axes, and is longer than the axis {axis} of every "
                    f"sample, whose shape is {_shown(lengths)}. {remedy}, or `axes={self._axes}` "
                    "to fill that axis up"
                )

    def _offset(self, length: Any, size: int, draw: Any) -> Any:
        """Where a box of this size starts on an axis of this length."""
        return 0

    def _check_fill(self, dtype: torch.dtype) -> None:
        if not Numbers(dtype).holds(self._fill):
            raise ValueError(
                f"{self!r} fills with {self._fill}, which {dtype} cannot hold. Choose another "
                "`fill`, or cast first with `Field(dtype=...)`"
            )

    def _boxes(self, shape: Sequence[Any], draws: Any) -> Iterator[tuple[int, Any, int, int]]:
        """For each of its axes: the axis, and the box's start, size and padding on it."""
        for i, axis in enumerate(self._on(shape)):
            size, padding = self._size[i], self._padding[i]
            offset = self._offset(
                shape[axis], size - 2 * padding, draws[..., i] if self._draws else None
            )
            yield axis, offset - padding if padding else offset, size, padding

    def _change(self, view: View, draws: Any) -> bool:
        padded = False
        for number, offset, size, padding in self._boxes(view.shape, draws):
            axis = view.axes[number]
            pads = bool(padding or not axis.known or largest(size - axis.length) > 0)
            view.crop(axis, offset, size, pads)
            padded |= pads
        return padded

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        shape, inside = list(x.shape), [slice(None)] * x.ndim
        for axis, offset, size, _ in self._boxes(tuple(shape), draws):
            start = min(max(int(offset), 0), shape[axis])
            count = max(min(int(offset) + size, shape[axis]) - start, 0)
            x = x.narrow(axis, start, count)
            shape[axis], before = size, max(-int(offset), 0)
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

    def _offset(self, length: Any, size: int, draw: Any) -> Any:
        return (draw * larger(length + (1 - size), 1)).astype(np.int64)


class CenterCrop(BoxTransform):
    """The box of `size` that starts at `(length - size) // 2`. A shorter axis is filled on both
    sides, with the odd element at its end. The arguments are as in `RandomCrop`."""

    def __init__(
        self,
        size: int | Sequence[int],
        axes: int | Sequence[int] | None = None,
        *,
        fill: complex = 0,
    ) -> None:
        super().__init__(size, axes, fill)

    def _offset(self, length: Any, size: int, draw: Any) -> Any:
        return larger(length - size, 0) // 2 - larger(size - length, 0) // 2


class Pad(BoxTransform):
    """Fills or cuts `axis` at its end to `length`. By default, that is the batch's longest."""

    def __init__(self, length: int | None = None, axis: int = 0, *, fill: complex = 0) -> None:
        size = 0 if length is None else _single(length, "length", length=True)
        super().__init__(size, _single(axis, "axis"), fill)
        self._to_longest = length is None

    def _to(self, length: int) -> Pad:
        fixed = object.__new__(type(self))  # each batch needs one, and `copy.copy` is slow
        vars(fixed).update(vars(self), _size=(length,), _to_longest=False)
        return fixed

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        self._on(x.shape)
        return x if self._to_longest else super()._apply(x, draws)

    def __repr__(self) -> str:
        options = [] if self._to_longest else [str(self._size[0])]
        options += [f"axis={self._axes[0]}"] * bool(self._axes[0])
        return f"Pad({', '.join(options + [f'fill={self._fill}'] * bool(self._fill))})"


class RandomFlip(Transform):
    """Reverses `axis`, by default the last one, with probability `p`."""

    _draws = 1

    def __init__(self, axis: int | None = None, p: float = 0.5) -> None:
        if isinstance(axis, float) and 0 <= axis <= 1:
            raise TypeError(f"The first argument is the axis. For a probability, write p={axis}.")
        self._axes, self._p = (-1 if axis is None else _single(axis, "axis"),), float(p)
        self._has_axes = axis is not None
        if not 0 <= self._p <= 1:
            raise ValueError(f"`p` is a probability from 0 to 1, and not {p!r}.")

    def _check_axes(self, lengths: Sequence[Any], alone: bool = False) -> None:
        if not self._has_axes and _ends_in_channels(lengths):
            raise ValueError(
                f"{self!r} would reverse the last axis of a sample of shape {_shown(lengths)}, "
                "which looks like its channels. Name the axis: `axis=1` for the width of an image "
                "with its channels last, or `axis=-1` if you do mean the last"
            )

    def _change(self, view: View, draws: Any) -> bool:
        view.flip(view.axes[self._on(view.shape)[0]], draws[:, 0] < self._p)
        return False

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
                f"{_shown(shape)}. Name each axis of one sample, without the batch's"
            )
        return self._order

    def _change(self, view: View, draws: Any) -> bool:
        view.axes = [view.axes[axis] for axis in self._on(view.shape)]
        return False

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        return x.permute(self._on(x.shape)).contiguous()

    def __repr__(self) -> str:
        return f"Permute({', '.join(map(str, self._axes))})"


def _reals(value: Any, argument: str) -> NDArray[np.float64]:
    if isinstance(value, Tensor) and not value.is_complex():
        value = value.detach().cpu().double()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"`{argument}` is a real number or an array of them, and not {value!r}.")
    return array.astype(np.float64)


class Normalize(Transform):
    """Computes `(x - mean) / std`, with NumPy's broadcasting, as float32 or another `dtype`.

    For an image with its channels first, `mean` and `std` have a shape such as (3, 1, 1).
    """

    def __init__(self, mean: Any, std: Any, dtype: Any = torch.float32) -> None:
        name = str(dtype).removeprefix("torch.")
        if not isinstance(dtype, torch.dtype) and name not in _FLOATS:
            name = np.dtype(dtype).name
        if name not in _FLOATS:
            raise TypeError(f"`dtype` is one of {', '.join(_FLOATS)}, and not {dtype}.")
        self._dtype = _FLOATS[name]
        mean, std = _reals(mean, "mean"), _reals(std, "std")
        try:
            self._mean, self._std = (each.copy() for each in np.broadcast_arrays(mean, std))
        except ValueError:
            raise ValueError(
                f"`mean` has the shape {mean.shape} and `std` has {std.shape}, which do not "
                "broadcast together. Give them the same shape."
            ) from None
        if not self._std.all():
            raise ValueError("`std` holds a zero. For a value that never varies, use a std of 1.")
        # Such figures are meant for values from 0 to 1, unless they change nothing.
        small = all(((each >= 0) & (each <= 1)).all() for each in (mean, std))
        self._for_fractions = mean.size > 1 and small and bool(mean.any() or (std != 1).any())
        self._doubles = np.stack([-self._mean, 1 / self._std])
        with np.errstate(all="ignore"):
            self._singles = self._doubles.astype(np.float32)
            offset_errors, factor_errors = np.abs(self._singles - self._doubles)
            errors = offset_errors / np.abs(self._std) + factor_errors * np.abs(self._std)
        self._needs_doubles = bool((errors > _MOST_ROUNDING).any())

    def __repr__(self) -> str:
        def shown(values: NDArray[Any]) -> str:
            return f"{values.item():g}" if values.ndim == 0 else f"<shape {values.shape}>"

        dtype = "" if self._dtype == torch.float32 else f", {self._dtype}"
        return f"Normalize({shown(self._mean)}, {shown(self._std)}{dtype})"

    def _scales(self, source: torch.dtype) -> NDArray[Any]:
        """The offsets and the factors, in the type in which values of `source` are normalised."""
        if source.is_complex:
            raise TypeError(f"{self!r} takes real numbers, and not {source}. Transform them first")
        if source == torch.uint8 and self._for_fractions:
            raise ValueError(
                f"{self!r} has a mean and std between 0 and 1, as for values from 0 to 1, but gets "
                "uint8, which runs to 255. Multiply both by 255. If they are right as they are, "
                'cast first, with `Field(key, dtype="f4")`'
            )
        fits = source.itemsize <= 2 or source == torch.float32
        exact = fits and self._dtype != torch.float64 and not self._needs_doubles
        return self._singles if exact else self._doubles

    def _then(self, other: Normalize) -> Normalize | None:
        """One transform that does what these two do in turn, if there is one."""
        if self._dtype.itemsize < 4:
            return None
        try:
            mean, std = self._mean + other._mean * self._std, self._std * other._std
            both = Normalize(mean, std, other._dtype)
        except ValueError:
            return None
        both._for_fractions = self._for_fractions
        return both

    def _check(self, axes: Sequence[ViewAxis]) -> None:
        for axis, extent in zip(axes[::-1], self._mean.shape[::-1], strict=False):
            if extent == 1 or not axis.known or is_exactly(axis.length, extent):
                continue
            if np.any((axis.length != extent) & (axis.length != 1)):
                shape = [each.length for each in axes]
                raise ValueError(
                    f"the mean and std of {self!r} do not broadcast against a sample of shape "
                    f"{_shown(shape)}. As in NumPy, they line up with its last axes, so for an "
                    "image with its channels first they need a shape such as (3, 1, 1)"
                )

    def _change(self, view: View, draws: Any) -> bool:
        self._check(view.axes)
        view.scale(self._mean.shape)
        return False

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        offsets, factors = torch.from_numpy(self._scales(x.dtype)).to(x.device)
        try:
            values: Tensor = x.to(offsets.dtype) + offsets
        except RuntimeError:
            self._check(View(x.shape).axes)
            raise
        return values.mul_(factors).to(self._dtype)
