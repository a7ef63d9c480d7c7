"""Cuts a field's flat arrays into ragged rows, at offsets, ranges or counts of the user's own."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arguments import integers_of
from ..formats.conventions.common import USE_STORED
from ..layout.layout import Recipe
from ..layout.selection import Integers
from ..read.table import Table
from .ragged import OTHER_FORMS, any_overlap


def _is_nested(values: Any) -> bool:
    return bool(len(values)) and np.ndim(next(iter(values))) > 0


def _for_each_entry(values: Any, argument: str, table: Table) -> list[Integers]:
    listed = [integers_of(each, argument) for each in (values if _is_nested(values) else [values])]
    if len(listed) != len(table) or any(each.ndim != 1 for each in listed):
        raise ValueError(
            f"{table.place(0)}: `{argument}` has {len(listed):,} arrays, of the shape "
            f"{listed[0].shape}, but needs one flat array for each of {len(table):,} files or "
            f"groups. {OTHER_FORMS}"
        )
    return listed


def _offsets(table: Table, offsets: Any, counts: Any) -> list[Integers]:
    if counts is None:
        listed = _for_each_entry(offsets, "offsets", table)
    else:
        listed = [np.append(0, each.cumsum()) for each in _for_each_entry(counts, "counts", table)]
    for entry, (own, length) in enumerate(zip(listed, table.shapes[:, 0].tolist(), strict=True)):
        name = "`offsets`" if counts is None else "the sums of `counts`"
        for row in np.flatnonzero(np.diff(own) < 0)[:1].tolist():
            raise ValueError(
                f"{table.place(entry)}: {name} fall at row {row:,}, from {own[row]:,} to "
                f"{own[row + 1]:,}. {OTHER_FORMS}"
            )
        if own[:1].tolist() + own[-1:].tolist() != [0, length] and not (
            table.absent is not None and table.absent[entry]
        ):
            span = f"run from {own[0]:,} to {own[-1]:,}" if len(own) else "are empty"
            raise ValueError(
                f"{table.place(entry)}: {name} {span}, but must run from 0 to its length, "
                f"{length:,}. {OTHER_FORMS}"
            )
    return listed


def _ranges(table: Table, starts: Any, stops: Any) -> list[tuple[Integers, Integers]]:
    """Without stops, each row stops where the next starts, and likewise without starts."""
    given = [
        [None] * len(table) if x is None else _for_each_entry(x, "offsets", table)
        for x in (starts, stops)
    ]
    found = []
    for entry, (firsts, ends, length) in enumerate(
        zip(*given, table.shapes[:, 0].tolist(), strict=True)
    ):
        firsts = np.append(0, ends)[:-1] if firsts is None else firsts
        ends = np.append(firsts, length)[1:] if ends is None else ends
        if len(firsts) != len(ends):
            raise ValueError(
                f"{table.place(entry)}: `offsets` has {len(firsts):,} starts and {len(ends):,} "
                f"stops. Give one of each for each row."
            )
        for row in np.flatnonzero((firsts < 0) | (ends < firsts) | (ends > length))[:1].tolist():
            raise ValueError(
                f"{table.place(entry)}: `offsets` says that row {row:,} runs from {firsts[row]:,} "
                f"to {ends[row]:,}, but a row must run forwards, within the array's {length:,} "
                "values."
            )
        found.append((firsts, ends))
    return found


def with_own_rows(table: Table, offsets: Any, counts: Any) -> Table:
    for entry in table.examples():
        encoding = table.encoding(entry)
        if not encoding.ndim:
            raise ValueError(
                f"{table.place(entry)} is a scalar, so it cannot be cut into rows. Name a flat "
                f"array."
            )
        if encoding.axes != tuple(range(encoding.ndim)) or encoding.recipe == Recipe.CATEGORICAL:
            raise ValueError(
                f"{table.place(entry)} cannot be cut into rows once it is decoded. {USE_STORED}."
            )
    # For two files, a list of two arrays is their offsets. A tuple is always the starts and stops.
    is_pair = (
        isinstance(offsets, tuple | list) and len(offsets) == 2 and any(map(np.iterable, offsets))
    )
    if is_pair and (isinstance(offsets, tuple) or len(table) != 2):
        ranges = _ranges(table, *offsets)
        return table.cut_into_rows(
            Recipe.RAGGED_BY_RANGES, ranges, any(any_overlap(*each) for each in ranges)
        )
    return table.cut_into_rows(
        Recipe.RAGGED, [(each,) for each in _offsets(table, offsets, counts)], False
    )
