"""Tells whether boxes of one size overlap, without comparing each with every other."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..layout.selection import Integers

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


def any_overlap(corners: Integers, size: Integers) -> bool:
    if len(corners) ** 2 <= _FEW_PAIRS:
        return bool((abs(corners[:, None] - corners) < size).all(axis=2).sum() > len(corners))
    a, b = _halves(corners, size)
    return any_overlap(a, size) or any_overlap(b, size) or bool(touching(a, b, size).any())
