"""Divides a dataset's samples into parts that share no stored element."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.random import RandomState

from ..batch.program import DatasetPlan
from ..errors import amount
from ..layout.selection import Integers
from ..samples.index import Index, Samples
from ..storage import limits
from .balance import Shares, cuts, deal
from .links import Links

_BLOCK = 1 << 18  # samples that are looked at together


def _shares(fractions: Any, length: int) -> Shares:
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


def _collect(index: Index, parts: int, part_of: Callable[[Samples], Integers]) -> list[Integers]:
    """`part_of` gives -1 for a sample that is left out."""
    found = np.empty(index.length, np.min_scalar_type(-parts))
    for start in range(0, index.length, _BLOCK):
        numbers = np.arange(start, min(start + _BLOCK, index.length))
        found[numbers] = part_of(index.samples(numbers))
    return [np.flatnonzero(found == part) for part in range(parts)]


def _require_enough(plan: DatasetPlan, shares: Shares, count: int, unit: str) -> None:
    if count < np.count_nonzero(shares):
        raise ValueError(
            f"{plan.place}: {np.count_nonzero(shares)} parts need as many {unit}s with "
            f"samples, and there are {count}, where any that share an array count as one. Ask for "
            'fewer parts, or split by something smaller, such as `by="order"`.'
        )


def _by_sample(plan: DatasetPlan, shares: Shares, random: RandomState) -> list[Integers]:
    order = random.permutation(plan.index.length)
    _require_enough(plan, shares, len(order), "sample")
    return [np.sort(order[a:b]) for a, b in itertools.pairwise(cuts(len(order), shares))]


def _by_unit(plan: DatasetPlan, shares: Shares, random: RandomState, by: str) -> list[Integers]:
    index, links = plan.index, Links(plan)
    units, stored = links.units(by == "file"), index.stored_sizes()
    sizes = np.bincount(units, stored).astype(np.int64)
    order = random.permutation(np.flatnonzero(sizes))
    _require_enough(plan, shares, len(order), by)
    parts = np.full(len(sizes), -1)
    parts[order] = deal(sizes[order], shares)
    parts, filled = parts[units], np.flatnonzero(stored)
    # With `across_files`, a sample has to stay within a run of entries that are in one part.
    runs = np.zeros_like(parts)
    runs[filled] = np.cumsum(np.diff(parts[filled], prepend=-1) != 0)

    def part_of(samples: Samples) -> Integers:
        first, last = index.reaches(samples, plan.uses)
        return np.where(runs[first.entries] == runs[last.entries], parts[first.entries], -1)

    return _collect(index, len(shares), part_of)


def _by_order(plan: DatasetPlan, shares: Shares) -> list[Integers]:
    index, links = plan.index, Links(plan)
    if any(each.decoding.overlaps for x in links.arrays for each in x.table.encodings):
        raise ValueError(
            f"{plan.place}: its ragged rows overlap, so no border keeps them apart. Split with "
            '`by="group"` or `"file"`, or with `by="sample"` if the parts may share values.'
        )
    stored = index.sizes_in_order()
    starts = np.concatenate([[0], np.cumsum(stored)])
    _require_enough(plan, shares, int(starts[-1]), "sample")
    borders = np.array(cuts(int(starts[-1]), shares)[1:])
    # An array that several entries have is left to the first, unless they all lie in one part.
    users, owners = links.uses(np.flatnonzero(stored))
    lows, highs = (borders.searchsorted(each, "right") for each in (starts[:-1], starts[1:] - 1))
    barred = np.zeros(len(stored), bool)
    barred[users[(users != owners) & (lows[owners] != highs[users])]] = True
    barred_before = np.concatenate([[0], np.cumsum(barred)])

    def part_of(samples: Samples) -> Integers:
        first, last = reaches = index.reaches(samples, plan.uses)
        places = [index.place_in_order(samples, reach, starts) for reach in reaches]
        low, high = (borders.searchsorted(each, "right") for each in places)
        is_clear = barred_before[last.entries + 1] == barred_before[first.entries]
        return np.where((low == high) & is_clear, low, -1)

    return index.kept_apart(_collect(index, len(shares), part_of))


def _why_shared(plan: DatasetPlan) -> str:
    """What makes some samples share elements, as a clause. It is empty if none do."""
    links = Links(plan)
    users, owners = links.uses(np.flatnonzero(np.diff(plan.index.offsets)))
    for i in np.flatnonzero(users != owners)[:1].tolist():
        user, owner = map(plan.entries.place, (users[i], owners[i]))
        return f"{user} has an array of {owner}"
    if any(each.decoding.overlaps for x in links.arrays for each in x.table.encodings):
        return "its ragged rows overlap"
    return plan.index.why_shared(plan.uses, links.numbers)


def split_indices(plan: DatasetPlan, fractions: Any, by: str | None, seed: int) -> list[Integers]:
    """Each part's samples, in rising order. The same arguments give the same in every release."""
    if by not in (None, "sample", "order", "group", "file"):
        raise ValueError(f'`by` is "order", "sample", "group" or "file", not {by!r}.')
    length = plan.index.length
    shares, random = _shares(fractions, length), RandomState(divmod(seed % 2**64, 2**32))
    if length > 1 << 24 and 24 * length > limits.available_memory():
        raise MemoryError(
            f"{plan.place}: listing {length:,} samples would take {amount(24 * length)}. Split "
            "them with `Subset(ds, range(start, stop))`, at numbers from `ds.offsets`."
        )
    if by is None and (cause := _why_shared(plan)):
        raise ValueError(
            f"{plan.place}: {cause}, so a random split would put the same data into several "
            'parts. Pass `by="order"` for consecutive stretches, or `by="group"` or `by="file"` to '
            'divide none of those. `by="sample"` splits at random all the same.'
        )
    if by is None or by == "sample":
        return _by_sample(plan, shares, random)
    parts = _by_order(plan, shares) if by == "order" else _by_unit(plan, shares, random, by)
    for number in (n for n, part in enumerate(parts) if shares[n] and not len(part)):
        other = "" if by == "order" else ", or choose another `seed`"
        raise ValueError(
            f"{plan.place}: the part with the fraction {shares[number]:.3g} would be empty, "
            "because no sample lies wholly within the data that it gets. Give it a larger "
            f"fraction, or make the samples shorter{other}."
        )
    return parts
