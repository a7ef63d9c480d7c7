"""What `astype`, `asstr` and `fields` return: an array that is converted as it is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import recfunctions
from numpy.typing import DTypeLike, NDArray

from ..errors import TextError


class Converted:
    def __init__(self, array: Any, convert: Callable[[Any], Any], dtype: np.dtype[Any]) -> None:
        self._array, self._convert, self.dtype = array, convert, dtype
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._convert(self._array[index])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._convert(self._array.__array__(None, copy)), dtype)


def as_hdf5_casts(dtype: np.dtype[Any], values: Any) -> Any:
    """Unlike NumPy, HDF5 gives an integer type's nearest value for a number outside its range."""
    array = np.asarray(values)
    if dtype.names and array.dtype.names:  # it also matches members by name, and not by order
        cast = np.zeros(array.shape, dtype)
        for name in dtype.names:
            cast[name] = as_hdf5_casts(dtype[name].base, array[name])
        return cast if isinstance(values, np.ndarray) else cast[()]
    if dtype.kind in "iu" and array.dtype.kind in "iuf" and not np.can_cast(array.dtype, dtype):
        limits, exact = np.iinfo(dtype), np.longdouble if array.dtype.kind == "f" else None
        low, high = limits.min, limits.max
        if exact is None:
            low, high = max(low, np.iinfo(array.dtype).min), min(high, np.iinfo(array.dtype).max)
        array = np.asarray(np.clip(array.astype(exact or array.dtype), low, high))
    cast = array.astype(dtype, copy=False)
    return cast if isinstance(values, np.ndarray) else cast[()]


def as_text(place: str, encoding: str, errors: str, values: Any) -> Any:
    def decode(text: Any) -> str:
        try:
            return text.decode(encoding, errors) if isinstance(text, bytes) else str(text)
        except UnicodeDecodeError as error:
            raise TextError(
                f"{place} has text that is not {encoding} ({error.object[:40]!r}). Give `asstr` "
                "its encoding."
            ) from None

    if not isinstance(values, np.ndarray):
        return decode(values)
    return np.array(list(map(decode, values.flat)), object).reshape(values.shape)


def members(names: str | list[str], values: Any) -> Any:
    picked = values[names]
    return picked if isinstance(names, str) else recfunctions.repack_fields(np.asarray(picked))[()]
