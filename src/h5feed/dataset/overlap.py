"""Tells whether samples share stored elements, as overlapping windows and patches do."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..layout.selection import Integers, distinct
from ..samples.patches import PatchIndex
from ..samples.rows import RowIndex
from .build import Contents
from .links import Links
from .sampling import steps_of

_FEW_PAIRS = 1 << 14


def touching(corners: Integers, others: Integers, size: Integers) -> NDArray[np.bool_]:
    """For each box, whether it overlaps any of the others. Each row is the corner of one."""
    hit = np.zeros(len(corners), bool)
    if not len(others):
        return hit
    low, high = others.min(axis=0), others.max(axis=0)
    hit |= (abs(corners - others[0]) < size).all(axis=1)
    near = np.flatnonzero(~hit & ((corners > low - size) & (corners < high + size)).all(axis=1))
    if len(near) * len(others) <= _FEW_PAIRS or len(others) == 1:
        hit[near] = np.any(np.all(abs(corners[near, None] - others) < size, axis=2), axis=1)
        return hit
    for half in _halves(others, size):
        hit[near] = touching(corners[near], half, size)
        near = near[~hit[near]]
    return hit


def _halves(corners: Integers, size: Integers) -> list[Integers]:
    widest = (np.ptp(corners, axis=0) / size).argmax()
    return np.array_split(corners[corners[:, widest].argsort()], 2)


def _any_overlap(corners: Integers, size: Integers) -> bool:
    if len(corners) ** 2 <= _FEW_PAIRS:
        return bool((abs(corners[:, None] - corners) < size).all(axis=2).sum() > len(corners))
    a, b = _halves(corners, size)
    return _any_overlap(a, size) or _any_overlap(b, size) or bool(touching(a, b, size).any())


def _patches_overlap(index: PatchIndex) -> bool:
    if index.corners is None:  # the last box on an axis is moved back to its end
        last_gap = index.extents - index.size - (index.counts - 2) * index.stride
        close = (last_gap < index.size) | ((index.counts > 2) & (index.stride < index.size))
        return bool((close & (index.counts > 1))[index.counts.all(axis=1)].any())
    pieces = np.split(index.corners.T, index.offsets[1:-1])
    return any(_any_overlap(corners, index.size) for corners in pieces)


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


def _windows_overlap(index: RowIndex, fields: list[Any], lengths: Integers) -> bool:
    """The fields read one array, which has these lengths."""
    stride, used = index.stride, np.flatnonzero(index.counts.all(axis=1))
    firsts = np.atleast_2d(index.samples(index.offsets[used]).rows)[-1]
    lines = np.column_stack([firsts, index.counts[used, -1], lengths[used]])
    if index.starts is not None and len(used):
        lines = np.array([[firsts[0] + index.starts[used[0]], lines[:, 1].sum(), index.starts[-1]]])
    firsts, counts, lengths = lines[distinct(lines)[0]].T
    steps = np.unique(np.concatenate([steps_of(field) for field in fields]))
    by_remainder = steps[np.argsort(steps % stride, kind="stable")].tolist()
    for early, late in itertools.pairwise(by_remainder):
        # One sample reads at the late step what another, so many further on, reads at the early.
        apart, rest = divmod(late - early, stride)
        lowest = np.maximum(-((firsts + late) // stride), 0)
        highest = np.minimum((lengths - 1 - firsts - late) // stride, counts - 1 - apart)
        if not rest and (lowest <= highest).any():
            return True
    if not (edges := [step for field in fields if field.pad == "edge" for step in steps_of(field)]):
        return False
    from_end = lengths - 1 - firsts - (counts - 1) * stride
    at_start = _reads_first_row_twice(steps, min(edges), firsts, counts, stride)
    at_end = _reads_first_row_twice(-steps, -max(edges), from_end, counts, stride)
    return bool((at_start | at_end).any())


def why_shared(contents: Contents, links: Links) -> str:
    """What makes some samples share elements, as a clause. It is empty if none do."""
    index = contents.index
    users, owners = links.uses(np.flatnonzero(np.diff(index.offsets)))
    for i in np.flatnonzero(users != owners)[:1].tolist():
        user, owner = map(contents.entries.place, (users[i], owners[i]))
        return f"{user} has an array of {owner}"
    if any(each.decoding.overlaps for x in links.arrays for each in x.table.encodings):
        return "its ragged rows overlap"
    if isinstance(index, PatchIndex):
        return "its patches overlap" if _patches_overlap(index) else ""
    if not isinstance(index, RowIndex):
        return ""
    numbers = [n for n, array in contents.arrays.items() if not array.field.whole]
    axes: list[Any] = [contents.fields[n].cut.axes for n in numbers]  # type: ignore[attr-defined]
    # A field that has only the first sample axes describes a whole trajectory, and is left out.
    moving = [n for n in range(len(axes)) if axes[n].count == index.rank]
    for n in (n for n in moving if links.arrays[n].field.moves or links.arrays[n].field.axis):
        own = links.numbers[n]
        same = [m for m in moving if ((links.numbers[m] == own) & (own >= 0)).any()]
        if index.length > 1 and len({axes[m].along_in(0) for m in same}) > 1:
            return "its fields take one array along different axes"
        fields = [links.arrays[m].field for m in same]
        if _windows_overlap(index, fields, axes[n].extents()[:, -1]):
            return "its windows or shifts overlap"
    return ""
