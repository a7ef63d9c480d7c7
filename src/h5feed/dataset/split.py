"""Divides a dataset's samples into disjoint parts at random."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from ..errors import amount
from ..files import limits
from ..formats.source import parts
from ..layout.selection import Integers, counting
from .contents import Contents


def _shares(fractions: Any, length: int) -> NDArray[np.float64]:
    listed = isinstance(fractions, Iterable) and not isinstance(fractions, Mapping | set | str)
    values = [x.item() if hasattr(x, "item") else x for x in fractions] if listed else [None]
    if not all(isinstance(each, numbers.Real) for each in values):
        raise TypeError(f"`fractions` is a list of numbers, such as [0.9, 0.1], not {fractions!r}.")
    shares = np.array(values, float)
    are_counts = shares.sum() == length > 0 and (shares == shares.round()).all()
    if not (shares >= 0).all() or not (are_counts or abs(shares.sum() - 1) < 1e-6):
        raise ValueError(
            f"`fractions` must not be negative, and must add up to 1 or to the {length:,} samples, "
            f"but {values} adds up to {shares.sum():g}."
        )
    return shares / shares.sum()  # type: ignore[no-any-return]


def _units(contents: Contents, by: str) -> Integers:
    """For each entry, the number of its file or group. One that is listed twice has one number."""
    entries, known = contents.entries, dict[Any, int]()
    files = np.array([known.setdefault(path, len(known)) for path in entries.files])
    units = files.repeat(np.diff(entries.firsts))
    if by == "file" or not len(entries.keys):
        return units
    known.clear()
    pairs = zip(units.tolist(), ("/".join(parts(key)) for key in entries.keys), strict=True)
    return np.array([known.setdefault(pair, len(known)) for pair in pairs])


def _cuts(sizes: Integers, shares: NDArray[np.float64]) -> list[int]:
    """How many of the units come before each part. A part with any share gets at least one."""
    ends, cuts = np.concatenate([[0], np.cumsum(sizes)]), [0]
    for number, target in enumerate(np.cumsum(shares) * ends[-1]):
        nearest = int(np.abs(ends - target).argmin()) if shares[number] else cuts[-1]
        most = len(sizes) - np.count_nonzero(shares[number + 1 :])
        cuts.append(min(max(nearest, cuts[-1] + bool(shares[number])), int(most)))
    return cuts


def split_indices(contents: Contents, fractions: Any, by: str, seed: int) -> list[Integers]:
    """Each part's samples, in rising order. The same arguments give the same in every release."""
    if by not in ("sample", "group", "file"):
        raise ValueError(f'`by` is "sample", "group" or "file", not {by!r}.')
    length, offsets = contents.index.length, contents.index.offsets
    shares = _shares(fractions, length)
    if length > 1 << 24 and 24 * length > limits.available_memory():
        raise MemoryError(
            f"{contents.place}: listing {length:,} samples would take {amount(24 * length)}. Split "
            "them with `Subset(ds, range(start, stop))`, at numbers from `ds.offsets`."
        )
    counts, random = np.diff(offsets), RandomState(divmod(seed % 2**64, 2**32))
    if by == "sample":
        sizes = np.ones(length, np.int64)
    else:
        units = _units(contents, by)
        sizes = np.bincount(units, counts).astype(np.int64)
    order = random.permutation(np.flatnonzero(sizes))
    if len(order) < np.count_nonzero(shares):
        raise ValueError(
            f"{contents.place}: {np.count_nonzero(shares)} parts need as many {by}s with samples, "
            f"and there are {len(order)}. Ask for fewer parts, or split by something smaller."
        )
    pieces = [order[a:b] for a, b in itertools.pairwise(_cuts(sizes[order], shares))]
    if by == "sample":
        return list(map(np.sort, pieces))
    chosen = (np.flatnonzero(np.isin(units, part)) for part in pieces)
    return [offsets[each].repeat(counts[each]) + counting(counts[each]) for each in chosen]
