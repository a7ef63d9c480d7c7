"""Checks the numbers and labels that users pass, in whatever form they hold them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_LENGTH = 1 << 40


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


def whole_number(value: Any, argument: str, length: bool = False) -> int:
    values = whole_numbers(value, argument, length)
    if len(values) != 1:
        raise TypeError(f"`{argument}` takes one whole number, and not {value!r}.")
    return values[0]


def tidy_axes(axes: Any, argument: str) -> tuple[int, ...]:
    tidy = whole_numbers(axes, argument)
    if not tidy or len(set(tidy)) < len(tidy):
        raise ValueError(f"`{argument}` must name one axis or more, each only once, not {axes!r}.")
    return tidy


def array_of(values: Any) -> NDArray[Any]:
    """A list, array, tensor or pandas column as an array, in the order of its positions."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    if (
        not hasattr(values, "__array__")
        and isinstance(values, Iterable)
        and not isinstance(values, str | bytes)
    ):
        values = list(values)
        if any(isinstance(each, str | bytes) for each in values):  # NumPy would make text of all
            return np.fromiter(values, object, len(values))
    try:
        array = np.asarray(values)
    except ValueError:  # its members differ in length
        return np.fromiter(values, object, len(values))
    if array.dtype == object and all(
        isinstance(x, int | float | np.number | np.bool_) for x in array.flat
    ):
        return np.array(array.tolist())  # as older versions of pandas give their nullable types
    return array


def _is_missing(value: Any) -> bool:
    return value is None or ((value == value) is not True and (value == value) is not np.True_)


def require_present(values: NDArray[Any], argument: str) -> None:
    missing: Any = (
        values != values if values.dtype != object else list(map(_is_missing, values.flat))
    )
    for position in np.flatnonzero(missing)[:1].tolist():
        raise ValueError(
            f"`{argument}` has no value at position {position // (values.size // len(values))}, "
            f"where it holds {values.flat[position]}. Fill it in, for instance with a label of "
            f"its own."
        )


def integers_of(values: Any, argument: str) -> NDArray[np.int64]:
    """It takes whole floats too, which pandas makes of a column that once had a gap."""
    array = np.atleast_1d(array_of(values))
    require_present(array, argument)
    kind = array.dtype.kind
    if array.size and (kind not in "iuf" or (kind == "f" and (array != array.round()).any())):
        raise TypeError(
            f"`{argument}` takes whole numbers, and these are {array.dtype}. Round them first."
        )
    if kind == "f" or array.dtype == np.uint64:
        array = array.astype(float if kind == "f" else np.uint64).clip(
            -(2**62) * (kind == "f"), 2**62
        )
    return array.astype(np.int64)


def label_codes(labels: Any, argument: str) -> NDArray[np.int64]:
    """Numbers the labels in the order in which they first appear, whatever their type is."""
    array = array_of(labels)
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.ndim != 1:
        raise TypeError(
            f"`{argument}` takes one flat column of labels, and this has the shape {array.shape}."
        )
    require_present(array, argument)
    if array.dtype == object:
        known: dict[Any, int] = {}
        return np.array([known.setdefault(each, len(known)) for each in array.tolist()], np.int64)
    _, firsts, codes = np.unique(array, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[codes]
