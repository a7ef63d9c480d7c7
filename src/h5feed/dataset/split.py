"""Divides a dataset's samples into parts that share no stored element."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from ..errors import amount
from ..layout.selection import Integers
from ..samples.index import Index, Samples, ravel
from ..samples.patches import PatchIndex
from ..samples.rows import RowIndex
from ..storage import limits
from .balance import Shares, cuts, deal
from .build import Contents
from .links import Links
from .overlap import touching, why_shared
from .sampling import steps_of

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


def _stored_sizes(index: Index) -> Integers:
    """The positions that each entry stores, whichever of them a window or a patch can start at."""
    if not isinstance(index, RowIndex | PatchIndex):
        return np.ones(index.length, np.int64)
    sizes: Integers = np.maximum(index.extents.prod(axis=1), np.diff(index.offsets) > 0)
    return sizes


class _Reach(NamedTuple):
    """For each of some samples, the entry and the row of the first or the last that it reads."""

    entries: Integers
    rows: Integers


def _reaches(index: Index, links: Links, samples: Samples) -> list[_Reach]:
    """The first and the last. A sample's own row counts, and padding does not."""
    entries = samples.each_entry()
    if not isinstance(index, RowIndex):
        return [_Reach(entries, np.zeros_like(entries))] * 2
    steps = [0, *(step for each in links.arrays for step in steps_of(each.field))]
    reaches = []
    for step in (min(steps), max(steps)):
        rows, owners = np.atleast_2d(samples.rows)[-1] + step, entries
        if index.starts is not None:
            rows = np.clip(rows + index.starts[entries], 0, index.starts[-1] - 1)
            owners = index.starts.searchsorted(rows, "right") - 1
            rows -= index.starts[owners]
        reaches.append(_Reach(owners, np.minimum(rows, index.lengths[owners] - 1).clip(0)))
    return reaches


def _collect(index: Index, parts: int, part_of: Callable[[Samples], Integers]) -> list[Integers]:
    """`part_of` gives -1 for a sample that is left out."""
    found = np.empty(index.length, np.min_scalar_type(-parts))
    for start in range(0, index.length, _BLOCK):
        numbers = np.arange(start, min(start + _BLOCK, index.length))
        found[numbers] = part_of(index.samples(numbers))
    return [np.flatnonzero(found == part) for part in range(parts)]


def _require_enough(contents: Contents, shares: Shares, count: int, unit: str) -> None:
    if count < np.count_nonzero(shares):
        raise ValueError(
            f"{contents.place}: {np.count_nonzero(shares)} parts need as many {unit}s with "
            f"samples, and there are {count}, where any that share an array count as one. Ask for "
            'fewer parts, or split by something smaller, such as `by="order"`.'
        )


def _by_sample(contents: Contents, shares: Shares, random: RandomState) -> list[Integers]:
    order = random.permutation(contents.index.length)
    _require_enough(contents, shares, len(order), "sample")
    return [np.sort(order[a:b]) for a, b in itertools.pairwise(cuts(len(order), shares))]


def _by_unit(contents: Contents, shares: Shares, random: RandomState, by: str) -> list[Integers]:
    index, links = contents.index, Links(contents)
    units, stored = links.units(by == "file"), _stored_sizes(index)
    sizes = np.bincount(units, stored).astype(np.int64)
    order = random.permutation(np.flatnonzero(sizes))
    _require_enough(contents, shares, len(order), by)
    parts = np.full(len(sizes), -1)
    parts[order] = deal(sizes[order], shares)
    parts, filled = parts[units], np.flatnonzero(stored)
    # With `across_files`, a sample has to stay within a run of entries that are in one part.
    runs = np.zeros_like(parts)
    runs[filled] = np.cumsum(np.diff(parts[filled], prepend=-1) != 0)

    def part_of(samples: Samples) -> Integers:
        first, last = _reaches(index, links, samples)
        return np.where(runs[first.entries] == runs[last.entries], parts[first.entries], -1)

    return _collect(index, len(shares), part_of)


def _without_shared_patches(index: PatchIndex, parts: list[Integers]) -> list[Integers]:
    """Leaves out each patch that overlaps one of a later part."""
    for number, later in itertools.combinations(range(len(parts)), 2):
        own, other = parts[number], parts[later]
        if len(own) and len(other):
            entry = int(index.offsets.searchsorted(other[0], "right")) - 1
            first = int(own.searchsorted(index.offsets[entry]))
            boxes = own[first:], other[: other.searchsorted(index.offsets[entry + 1])]
            corners, others = (index.samples(each).rows.T for each in boxes)
            parts[number] = np.append(own[:first], boxes[0][~touching(corners, others, index.size)])
    return parts


def _by_order(contents: Contents, shares: Shares) -> list[Integers]:
    """For rows, the borders lie among the stored rows, so that they are the same for any window."""
    index, links = contents.index, Links(contents)
    if any(each.decoding.overlaps for x in links.arrays for each in x.table.encodings):
        raise ValueError(
            f"{contents.place}: its ragged rows overlap, so no border keeps them apart. Split with "
            '`by="group"` or `"file"`, or with `by="sample"` if the parts may share values.'
        )
    stored = _stored_sizes(index) if isinstance(index, RowIndex) else np.diff(index.offsets)
    starts = np.concatenate([[0], np.cumsum(stored)])
    _require_enough(contents, shares, int(starts[-1]), "sample")
    borders = np.array(cuts(int(starts[-1]), shares)[1:])
    # An array that several entries have is left to the first, unless they all lie in one part.
    users, owners = links.uses(np.flatnonzero(stored))
    lows, highs = (borders.searchsorted(each, "right") for each in (starts[:-1], starts[1:] - 1))
    barred = np.zeros(len(stored), bool)
    barred[users[(users != owners) & (lows[owners] != highs[users])]] = True
    barred_before = np.concatenate([[0], np.cumsum(barred)])

    def part_of(samples: Samples) -> Integers:
        first, last = reaches = _reaches(index, links, samples)
        places = [samples.numbers] * 2
        if isinstance(index, RowIndex):
            outer = np.atleast_2d(samples.rows)[:-1]
            places = [
                starts[entries] + ravel(np.vstack([outer, rows]), index.extents[entries])
                for entries, rows in reaches
            ]
        low, high = (borders.searchsorted(each, "right") for each in places)
        is_clear = barred_before[last.entries + 1] == barred_before[first.entries]
        return np.where((low == high) & is_clear, low, -1)

    parts = _collect(index, len(shares), part_of)
    return _without_shared_patches(index, parts) if isinstance(index, PatchIndex) else parts


def split_indices(contents: Contents, fractions: Any, by: str | None, seed: int) -> list[Integers]:
    """Each part's samples, in rising order. The same arguments give the same in every release."""
    if by not in (None, "sample", "order", "group", "file"):
        raise ValueError(f'`by` is "order", "sample", "group" or "file", not {by!r}.')
    length = contents.index.length
    shares, random = _shares(fractions, length), RandomState(divmod(seed % 2**64, 2**32))
    if length > 1 << 24 and 24 * length > limits.available_memory():
        raise MemoryError(
            f"{contents.place}: listing {length:,} samples would take {amount(24 * length)}. Split "
            "them with `Subset(ds, range(start, stop))`, at numbers from `ds.offsets`."
        )
    if by is None and (cause := why_shared(contents, Links(contents))):
        raise ValueError(
            f"{contents.place}: {cause}, so a random split would put the same data into several "
            'parts. Pass `by="order"` for consecutive stretches, or `by="group"` or `by="file"` to '
            'divide none of those. `by="sample"` splits at random all the same.'
        )
    if by is None or by == "sample":
        return _by_sample(contents, shares, random)
    parts = _by_order(contents, shares) if by == "order" else _by_unit(contents, shares, random, by)
    for number in (n for n, part in enumerate(parts) if shares[n] and not len(part)):
        other = "" if by == "order" else ", or choose another `seed`"
        raise ValueError(
            f"{contents.place}: the part with the fraction {shares[number]:.3g} would be empty, "
            "because no sample lies wholly within the data that it gets. Give it a larger "
            f"fraction, or make the samples shorter{other}."
        )
    return parts
