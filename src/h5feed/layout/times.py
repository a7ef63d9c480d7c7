"""What the numbers of a time or a duration count, and how they are counted in another unit."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .decoding import Decoding

_NAT = np.iinfo(np.int64).min
_DAY = 86400
# The seconds in each of NumPy's units. Months and years have no fixed length.
_SECONDS = {
    "W": Fraction(7 * _DAY),
    "D": Fraction(_DAY),
    "h": Fraction(3600),
    "m": Fraction(60),
    **{
        unit: Fraction(1, 1000**n)
        for n, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))
    },
}
_SPELLINGS = {
    "W": "week",
    "D": "d day",
    "h": "h hr hour",
    "m": "min minute",
    "s": "s sec second",
    "ms": "ms msec millisec millisecond",
    "us": "us usec microsec microsecond",
    "ns": "ns nsec nanosec nanosecond",
}
_UNITS = {word: _SECONDS[unit] for unit, words in _SPELLINGS.items() for word in words.split()}
_DATE = re.compile(
    r"(\d{1,4})(?:-(\d\d?)(?:-(\d\d?))?)?"
    r"(?:[ T]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)?"
    r" *(?:Z|UTC|GMT|([+-])(\d\d?)(?::?(\d\d))?)?"
)


class Clock(NamedTuple):
    """A number stands for so many steps after the origin. Both are in seconds."""

    step: Fraction
    origin: Fraction | None  # counted from 1970, and None for a duration


def _days_since_1970(year: int, month: int, day: int, julian: bool) -> int:
    year, month = year - (month < 3), (month + 9) % 12  # so that a leap day ends its year
    days = 365 * year + year // 4 + (153 * month + 2) // 5 + day - 719_469
    return days - 2 if julian else days - year // 100 + year // 400


def _origin(text: str, calendar: str) -> Fraction | None:
    """None unless it is a date of the real calendar."""
    found = _DATE.fullmatch(text.strip())
    if not found or calendar not in ("", "standard", "gregorian", "proleptic_gregorian"):
        return None
    year, month, day = (int(each or 1) for each in found.groups()[:3])
    julian = calendar != "proleptic_gregorian" and (year, month, day) < (1582, 10, 15)
    hours, minutes, seconds = (Fraction(each or 0) for each in found.groups()[3:6])
    zone = (int(found[8] or 0) * 60 + int(found[9] or 0)) * (-1 if found[7] == "-" else 1)
    days = _days_since_1970(year, month, day, julian)
    return days * _DAY + hours * 3600 + (minutes - zone) * 60 + seconds


def is_time(dtype: np.dtype[Any], decoding: Decoding) -> bool:
    return dtype.kind in "mM" or " since " in decoding.units


def clock_of(dtype: np.dtype[Any], decoding: Decoding) -> Clock | None:
    """By NumPy's dtype, or else by CF's units. None where the steps have no fixed real length."""
    if dtype.kind in "mM":
        unit, count = np.datetime_data(dtype)
        origin = Fraction(0) if dtype.kind == "M" else None
        return Clock(_SECONDS[unit] * count, origin) if unit in _SECONDS else None
    word, since, date = decoding.units.partition(" since ")
    word = word.strip().lower()
    step = _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))
    origin = _origin(date, decoding.calendar.strip().lower())
    is_valid = dtype.kind in "iuf" and (origin is not None or not since)
    return Clock(step, origin) if step and is_valid else None


def _recounted(counts: NDArray[Any], step: Fraction, start: Fraction) -> NDArray[Any]:
    """Computes `counts * step + start` exactly, and rounds it down."""
    divisor = math.lcm(step.denominator, start.denominator)
    factor, offset = int(step * divisor), int(start * divisor)
    most = max(-int(counts.min(initial=0)), int(counts.max(initial=1)))
    is_small = max(most * factor + abs(offset), divisor) < 2**63
    result: NDArray[Any] = (
        counts.astype(np.int64 if is_small else object) * factor + offset
    ) // divisor
    return result


def _whole_counts(values: NDArray[Any], step: Fraction) -> tuple[NDArray[Any], Fraction]:
    """Floats as integers of a finer step. A float such as 1/24 of a day falls just short of the
    time that it means, so it is rounded to a microsecond unless its digits reach further."""
    to_integers = np.frompyfunc(int, 1, 1)
    if step < _SECONDS["us"]:
        whole = to_integers(np.round(values))
        return np.where(abs(values) < 2**53, whole, (whole + 500) // 1000 * 1000), step
    whole, factor = np.floor(values), int(step / _SECONDS["us"])
    counts = to_integers(whole) * factor + to_integers(np.round((values - whole) * factor))
    return counts, _SECONDS["us"]


def as_times(values: NDArray[Any], decoding: Decoding, target: np.dtype[Any]) -> NDArray[Any]:
    """Raises OverflowError if one of them is out of the target's range."""
    if values.dtype.kind in "mM" and not clock_of(values.dtype, decoding):
        if np.datetime_data(values.dtype)[0] == "generic":  # as in NumPy, it takes on any unit
            return values.astype(target)
        # A date moves to its day, and a duration of months or years has their mean length.
        values = values.astype("M8[D]" if values.dtype.kind == "M" else "m8[s]")
    source, wanted = clock_of(values.dtype, decoding), clock_of(target, decoding)
    if wanted is None:
        return as_times(
            values, decoding, np.dtype("M8[D]" if target.kind == "M" else "m8[s]")
        ).astype(target)
    assert source is not None
    flat, step = values.ravel(), source.step
    if flat.dtype.kind == "f":
        missing = np.isnan(flat)
        counts, step = _whole_counts(np.where(missing, 0, flat).astype(float), step)
    else:
        flat = flat.astype(np.int64) if flat.dtype.kind != "u" else flat
        missing = flat.astype(np.int64) == _NAT
        counts = np.where(missing, 0, flat)
    result = _recounted(counts, step / wanted.step, (source.origin or Fraction(0)) / wanted.step)
    result = np.where(missing, _NAT, result).astype(np.int64)
    return result.view(target).reshape(values.shape)
