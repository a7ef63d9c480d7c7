"""`Normalize`, which the read does as part of its cast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..tensors import NUMPY_DTYPES
from .base import Transform, shown
from .steps import Length, SampleType, Step, Varies

_FLOATS = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}

# The most that rounding a mean to float32 may move the result. Past it, float64 is used.
_MOST_ROUNDING = 4e-6


def _reals(value: Any, argument: str) -> NDArray[np.float64]:
    if isinstance(value, Tensor) and not value.is_complex():
        value = value.detach().cpu().double()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"`{argument}` is a real number or an array of them, and not {value!r}.")
    return array.astype(np.float64)


def _keeps_values(sample: SampleType, scales: NDArray[Any]) -> bool:
    """Whether the core, which converts straight to the scales' type, may skip a field's cast."""
    cast = NUMPY_DTYPES.get(sample.dtype)
    if cast is None or sample.stored is None:
        return False
    return cast == scales.dtype or bool(
        np.can_cast(sample.stored, cast) and sample.stored.kind != "m"
    )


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

    def _joined(self, following: object) -> Normalize | None:
        if (
            type(self) is not Normalize
            or type(following) is not Normalize
            or self._dtype.itemsize < 4
        ):
            return None
        try:
            mean, std = self._mean + following._mean * self._std, self._std * following._std
            both = Normalize(mean, std, following._dtype)
        except ValueError:
            return None
        both._for_fractions = self._for_fractions
        return both

    def _broadcast(self, shape: Sequence[Length]) -> tuple[Length, ...]:
        result: list[Length] = [*(1,) * (self._mean.ndim - len(shape)), *shape]
        for back, extent in enumerate(self._mean.shape[::-1], 1):
            if extent == 1:
                continue
            if (
                not isinstance(length := result[-back], Varies)
                and not np.isin(length, (1, extent)).all()
            ):
                raise ValueError(
                    f"the mean and std of {self!r} do not broadcast against a sample of shape "
                    f"{shown(shape)}. As in NumPy, they line up with its last axes, so for an "
                    "image with its channels first they need a shape such as (3, 1, 1)"
                )
            result[-back] = extent
        return tuple(result)

    def _output(self, sample: SampleType) -> SampleType:
        shape, scales = self._broadcast(sample.shape), self._scales(sample.dtype)
        fits = sample.scales is None and _keeps_values(sample, scales) and not sample.inner
        fill = None if sample.fill is None or not fits else self._apply(sample.fill, None)
        return sample.changed((), fits, shape=shape, dtype=self._dtype, scales=scales, fill=fill)

    def _for_slice(
        self, shape: Sequence[Any], axis: int, span: slice
    ) -> tuple[Transform, int] | None:
        back, moved = len(shape) - axis, axis + max(self._mean.ndim - len(shape), 0)
        if back > self._mean.ndim or self._mean.shape[-back] == 1:
            return self, moved
        if self._mean.shape[-back] != shape[axis]:
            return None
        index = (..., span, *(slice(None),) * (back - 1))
        names = ("_mean", "_std", "_doubles", "_singles")
        return self._changed(**{name: vars(self)[name][index] for name in names}), moved

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return [Step("scale", shape=self._mean.shape)]

    def _takes_batch(self, stack: Tensor) -> bool:
        """Broadcasting starts from the last axis."""
        return type(self) is Normalize and self._mean.ndim < stack.ndim

    def _apply(self, x: Tensor, draws: Any) -> Tensor:
        offsets, factors = torch.from_numpy(self._scales(x.dtype)).to(x.device)
        try:
            values: Tensor = x.to(offsets.dtype) + offsets
        except RuntimeError:
            self._broadcast(x.shape)
            raise
        return values.mul_(factors).to(self._dtype)
