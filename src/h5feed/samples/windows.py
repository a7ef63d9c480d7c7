"""Tells whether the windows and shifts of different samples read the same row."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..layout.selection import Integers, distinct
from .index import Placement


def _reads_first_row_twice(
    steps: Integers, edge: int, firsts: Any, counts: Any, stride: int
) -> Any:
    """`edge` is the least of the steps at which the first row stands for those before it."""
    repeating = np.clip((-edge - firsts) // stride + 1, 0, counts)
    found = repeating > 1
    for step in steps.tolist() if (repeating == 1).any() else ():
        sample, rest = np.divmod(-step - firsts, stride)
        found |= (repeating == 1) & (rest == 0) & (sample > 0) & (sample < counts)
    return found


def windows_overlap(fields: Sequence[Placement], lines: Integers, stride: int) -> bool:
    """The fields read one array. `lines` has a row for each run of samples, with the position of
    the first, their number, and the rows that the array has there."""
    firsts, counts, lengths = lines[distinct(lines)[0]].T
    steps = np.unique(np.concatenate([field.steps for field in fields]))
    by_remainder = steps[np.argsort(steps % stride, kind="stable")].tolist()
    for early, late in itertools.pairwise(by_remainder):
        # One sample reads at the late step what another, so many further on, reads at the early.
        apart, rest = divmod(late - early, stride)
        lowest = np.maximum(-((firsts + late) // stride), 0)
        highest = np.minimum((lengths - 1 - firsts - late) // stride, counts - 1 - apart)
        if not rest and (lowest <= highest).any():
            return True
    if not (edges := [field.steps for field in fields if field.pad == "edge"]):
        return False
    from_end = lengths - 1 - firsts - (counts - 1) * stride
    at_start = _reads_first_row_twice(
        steps, int(np.concatenate(edges).min()), firsts, counts, stride
    )
    at_end = _reads_first_row_twice(
        -steps, -int(np.concatenate(edges).max()), from_end, counts, stride
    )
    return bool((at_start | at_end).any())
