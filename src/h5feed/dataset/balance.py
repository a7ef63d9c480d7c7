"""Deals out units of different sizes, such as files, so that parts get the shares they ask for."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from ..layout.selection import Integers

Shares = NDArray[np.float64]
_TOLERANCE = 0.1  # of the total
_MOST_TRIED = 1 << 18
_MOST_EXCHANGES = 1000


def cuts(sizes: Integers | int, shares: Shares) -> list[int]:
    """How many of the units come before each part. A part with any share gets at least one.
    An int stands for so many units of one size."""
    count = sizes if isinstance(sizes, int) else len(sizes)
    ends = None if isinstance(sizes, int) else np.concatenate([[0], np.cumsum(sizes)])
    found = [0]
    for number, target in enumerate(np.cumsum(shares) * (count if ends is None else ends[-1])):
        nearest = int(np.ceil(target - 0.5) if ends is None else np.abs(ends - target).argmin())
        most = count - np.count_nonzero(shares[number + 1 :])
        least = found[-1] + bool(shares[number])
        found.append(min(max(nearest if shares[number] else 0, least), int(most)))
    return found


def _miss(sizes: Integers, parts: Integers, targets: Shares) -> float:
    return float(np.abs(np.bincount(parts, sizes, len(targets)) - targets).max())


def _best(sizes: Integers, targets: Shares) -> Integers:
    """It tries every way. Of those that are equally good, it takes the first."""
    ways = np.indices((len(targets),) * len(sizes), np.int8).reshape(len(sizes), -1)
    totals = np.array([sizes @ (ways == part) for part in range(len(targets))])
    misses = np.abs(totals.T - targets) + np.where(totals.all(axis=0), 0, np.inf)[:, None]
    return ways[:, misses.max(axis=1).argmin()].astype(int)


def _exchange(sizes: Integers, parts: Integers, surplus: Shares, a: int, b: int) -> bool:
    """Moves a unit from part `a` to part `b`, or swaps two, if that brings both nearer."""
    gap, ours, theirs = surplus[a] - surplus[b], *(np.flatnonzero(parts == n) for n in (a, b))
    theirs = theirs[np.argsort(sizes[theirs], kind="stable")]
    offered = sizes[theirs]
    if len(ours) > 1:  # so that it may give one away for nothing
        theirs, offered = np.append(-1, theirs), np.append(0, offered)
    near = offered.searchsorted(sizes[ours] - gap / 2)
    choices = np.clip([near - 1, near], 0, len(theirs) - 1)
    left = np.abs(gap - 2 * (sizes[ours] - offered[choices]))
    side, unit = np.unravel_index(left.argmin(), left.shape)
    if left[side, unit] >= gap - 1e-6:
        return False
    other = theirs[choices[side, unit]]
    parts[ours[unit]] = b
    if other >= 0:
        parts[other] = a
    return True


def _improved(sizes: Integers, targets: Shares) -> Integers:
    """The largest units go first to the part that lacks most, and exchanges then even it out."""
    parts, lacking = np.empty(len(sizes), np.int64), targets.copy()
    empty = np.ones(len(targets), bool)
    for left, unit in zip(itertools.count(len(sizes), -1), np.argsort(-sizes, kind="stable")):
        part = parts[unit] = np.where(empty | (left > empty.sum()), lacking, -np.inf).argmax()
        lacking[part], empty[part] = lacking[part] - sizes[unit], False
    for _ in range(_MOST_EXCHANGES):
        surplus = np.bincount(parts, sizes, len(targets)) - targets
        pairs = itertools.combinations(np.argsort(-surplus, kind="stable").tolist(), 2)
        if not any(_exchange(sizes, parts, surplus, a, b) for a, b in pairs):
            break
    return parts


def deal(sizes: Integers, shares: Shares) -> Integers:
    """Each unit's part. The units come in a random order, which is simply cut into stretches
    unless that misses a share by much."""
    wanted = np.flatnonzero(shares)
    targets = shares[wanted] * sizes.sum()
    parts = np.arange(len(wanted)).repeat(np.diff(cuts(sizes, shares))[wanted])
    if (miss := _miss(sizes, parts, targets)) > _TOLERANCE * sizes.sum() * (1 + 1e-9):
        is_small = len(sizes) * np.log2(len(wanted)) <= np.log2(_MOST_TRIED)
        better = _best(sizes, targets) if is_small else _improved(sizes, targets)
        parts = better if _miss(sizes, better, targets) < miss - 1e-6 else parts
    return wanted[parts]


def deal_samples(classes: Integers, shares: Shares, random: RandomState) -> Integers:
    """Each sample's part. Every class is divided in the shares, to within one sample."""
    order = random.permutation(len(classes))
    order = order[classes[order].argsort(kind="stable")]
    exact = np.outer(sizes := np.bincount(classes), shares)
    counts = np.floor(exact + 1e-9).astype(np.int64)
    owed = np.zeros(len(shares))
    # The samples that are left over go to the parts that rounding has cost most so far.
    for number in random.permutation(np.flatnonzero(sizes > counts.sum(axis=1))).tolist():
        owed += (rest := exact[number] - counts[number])
        lucky = np.argsort(np.where(rest > 1e-9, -owed, np.inf), kind="stable")[: round(rest.sum())]
        counts[number, lucky] += 1
        owed[lucky] -= 1
    parts = np.empty(len(classes), np.int64)
    parts[order] = np.tile(np.arange(len(shares)), len(sizes)).repeat(counts.ravel())
    return parts


def deal_units(units: Integers, classes: Integers, shares: Shares, random: RandomState) -> Integers:
    """Each unit's part, given each sample's unit and class. The large units go first, each to the
    part that lacks its classes most."""
    totals, sizes = np.bincount(classes), np.bincount(units)
    pairs, counts = np.unique(units * len(totals) + classes, return_counts=True)
    bounds = (pairs // len(totals)).searchsorted(np.arange(len(sizes) + 1)).tolist()
    kinds = pairs % len(totals)
    weights = counts / totals[kinds]  # as shares of their classes
    order = random.permutation(np.flatnonzero(sizes))
    order = order[np.argsort(-np.log2(sizes[order]).astype(int), kind="stable")]
    lacking, parts = np.tile(shares, (len(totals), 1)), np.full(len(sizes), -1)
    empty, overall = shares > 0, shares.copy()
    for left, unit in zip(itertools.count(len(order), -1), order.tolist()):
        own, share = slice(bounds[unit], bounds[unit + 1]), sizes[unit] / len(units)
        gains = weights[own] @ lacking[kinds[own]] + share * overall
        part = parts[unit] = np.where(
            shares > 0 if left > empty.sum() else empty, gains, -np.inf
        ).argmax()
        lacking[kinds[own], part] -= weights[own]
        overall[part], empty[part] = overall[part] - share, False
    return parts
