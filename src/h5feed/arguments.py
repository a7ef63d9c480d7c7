"""Checks the whole numbers that users pass, in whatever form they hold them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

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
