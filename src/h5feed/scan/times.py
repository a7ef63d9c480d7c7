"""Gives the times of a field one unit and one origin, in all its files."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from ..errors import quoted
from ..layout import dtypes
from ..layout.decoding import Decoding
from ..layout.layout import Encoding
from ..layout.times import clock_of, is_time
from ..read.table import Table

# The names of the members that a field reads, or None if it reads them all.
MemberNames = Collection[str] | None


def read_leaves(encoding: Encoding, members: MemberNames) -> dict[tuple[str, ...], np.dtype[Any]]:
    """The dtypes of what a field reads of an array, as `dtypes.leaves` gives them."""
    members = members or (encoding.decoding.member and [encoding.decoding.member])
    found = dtypes.leaves(encoding.decoded_dtype)
    return {
        path: each for path, each in found.items() if not (path and members) or path[0] in members
    }


def _described(dtype: np.dtype[Any], decoding: Decoding) -> str:
    if dtype.kind in "mM":
        return dtype.name
    calendar = f" ({quoted(decoding.calendar)})" * bool(decoding.calendar)
    return quoted(decoding.units) + calendar


def clocks_of(encoding: Encoding, members: MemberNames) -> dict[str, tuple[Hashable, str]]:
    """For each time that a field reads: what is equal if two count alike, and that in words."""
    decoding, found = encoding.decoding, dict[str, tuple[Hashable, str]]()
    for path, dtype in read_leaves(encoding, members).items():
        if is_time(dtype, decoding):
            words = _described(dtype, decoding)
            name = "" if decoding.member else "/".join(path)  # a series is its values
            found[name] = clock_of(dtype, decoding) or words, words
    return found


def require_one_clock(table: Table, members: MemberNames) -> None:
    first: dict[str, tuple[Hashable, str, int]] = {}
    for entry in table.examples() if len(table.encodings) > 1 else ():
        for name, (clock, words) in clocks_of(table.encoding(entry), members).items():
            other, other_words, where = first.setdefault(name, (clock, words, entry))
            if clock != other:
                kind = "timedelta64" if words.startswith("timedelta") else "datetime64"
                column = f" in {quoted(name)}" * bool(name)
                raise ValueError(
                    f"{table.place(entry)} counts its times{column} as {words}, but "
                    f"{table.place(where)} as {other_words}. Count them alike, with "
                    f'`Field(key, dtype="{kind}[s]")`. For ragged rows, times that are missing '
                    "and calendars of models, read the stored numbers with `decode=False`, and "
                    "convert them yourself."
                )


def _in_unit(encoding: Encoding, members: MemberNames, target: np.dtype[Any]) -> np.dtype[Any]:
    """Raises a clause if the array has no such times."""
    decoding, leaves, times = encoding.decoding, read_leaves(encoding, members), {}
    for path, dtype in leaves.items():
        clock = clock_of(dtype, decoding)
        kind = dtype.kind if clock is None else "m" if clock.origin is None else "M"
        if kind == target.kind:
            times[path] = target
        elif clock is None and dtype.kind in "iuf" and is_time(dtype, decoding):
            raise TypeError(
                f"it counts {_described(dtype, decoding)}, which h5feed cannot turn into real "
                "dates. For the stored numbers, drop `dtype` and pass `decode=False`"
            )
    if not times:
        what = "times" if target.kind == "M" else "durations"
        raise TypeError(
            f"nothing says that it holds {what}, so `dtype={target.name}` does not apply"
        )
    return dtypes.with_leaves(encoding.decoded_dtype, times)


def with_time_unit(table: Table, members: MemberNames, target: np.dtype[Any]) -> Table:
    wanted = []
    for number, encoding in enumerate(table.encodings):
        try:
            wanted.append(_in_unit(encoding, members, target))
        except TypeError as error:
            raise TypeError(f"{table.place(table.first_with(number))}: {error}.") from None
    stored = (
        each for encoding in table.encodings for each in read_leaves(encoding, members).values()
    )
    if all(each == target for each in stored):
        return table
    return table.converted(wanted, units="", calendar="")
