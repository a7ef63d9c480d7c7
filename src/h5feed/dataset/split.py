"""Divides a dataset's samples into parts that share no stored element."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.random import RandomState

from ..arguments import label_codes
from ..batch.program import DatasetPlan
from ..errors import amount
from ..fields.options import Column
from ..fields.own_values import laid_out
from ..layout.selection import Integers
from ..samples.index import Samples
from ..samples.numbers import Chosen, listed, take
from ..storage import limits
from .balance import Shares, cuts, deal, deal_samples, deal_units
from .links import Links

_WAYS = ("sample", "order", "episode", "group", "file")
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


class _Splitter:
    """It divides the chosen samples of a plan. A part is the samples' places among those."""

    def __init__(self, plan: DatasetPlan, chosen: Chosen, shares: Shares, seed: int) -> None:
        self._plan, self._index, self._chosen, self._shares = plan, plan.index, chosen, shares
        self._random = RandomState(divmod(seed % 2**64, 2**32))
        self._is_whole = isinstance(chosen, range) and len(chosen) == plan.index.length

    @functools.cached_property
    def _links(self) -> Links:
        return Links(self._plan)

    def _blocks(self) -> Iterator[Samples]:
        for start in range(0, max(len(self._chosen), 1), _BLOCK):
            yield self._index.samples(listed(self._chosen[start : start + _BLOCK]))

    def _each(self, function: Callable[[Samples], Integers], dtype: Any = np.int64) -> Integers:
        return np.concatenate([function(samples).astype(dtype) for samples in self._blocks()])

    def _collect(self, part_of: Callable[[Samples], Integers]) -> list[Integers]:
        return self._parts(self._each(part_of, np.min_scalar_type(-len(self._shares))))

    def _parts(self, numbers: Integers) -> list[Integers]:
        """`numbers` has each sample's part, or -1 if it is left out."""
        return [np.flatnonzero(numbers == part) for part in range(len(self._shares))]

    @functools.cached_property
    def _counts(self) -> Integers:
        """The chosen samples in each entry."""
        counts = np.diff(self._index.offsets)
        if self._is_whole:
            return counts
        return np.bincount(
            self._index.offsets.searchsorted(listed(self._chosen), "right") - 1,
            minlength=len(counts),
        )

    def _require_enough(self, count: int, unit: str) -> None:
        if count < (parts := np.count_nonzero(self._shares)):
            raise ValueError(
                f"{self._plan.place}: {parts} parts need as many {unit}s with samples, and there "
                f"are {count}, where any that share an array count as one. Ask for fewer parts, "
                'or split by something smaller, such as `by="order"`.'
            )

    def codes(self, labels: Any, argument: str) -> Integers:
        if isinstance(labels, Column):
            try:
                values, numbering = laid_out(
                    labels,
                    self._plan.entries,
                    self._index,
                    None if self._is_whole else self._chosen,
                )
            except (KeyError, ValueError) as error:
                raise type(error)(f"{self._plan.place}: {error.args[0]}.") from None
            return label_codes(label_codes(values, argument)[self._each(numbering)], argument)
        if len(codes := label_codes(labels, argument)) != len(self._chosen):
            raise ValueError(
                f"{self._plan.place}: `{argument}` has {len(codes):,} labels, but there are "
                f"{len(self._chosen):,} samples. Give one for each, or say what they are for, as "
                'in `Column(labels, per="file")`.'
            )
        return codes

    def _stored(self, places: Integers | slice) -> Samples:
        """Where some samples are stored, which for linked entries is the first of those."""
        samples = self._index.samples(
            listed(
                self._chosen[places] if isinstance(places, slice) else take(self._chosen, places)
            )
        )
        units = self._links.units(False)
        return samples._replace(
            entries=np.unique(units, return_index=True)[1][units][samples.entries]
        )

    def why_shared(self) -> str:
        """What makes some samples share elements, as a clause. It is empty if none do."""
        plan, links = self._plan, self._links
        users, owners = links.uses(np.flatnonzero(self._counts))
        for i in np.flatnonzero(users != owners)[:1].tolist():
            user, owner = map(plan.entries.place, (users[i], owners[i]))
            return f"{user} has an array of {owner}"
        if self._rows_overlap():
            return "its ragged rows overlap"
        if not isinstance(self._chosen, range) and not np.diff(np.sort(self._chosen)).all():
            return "the part has some samples more than once"
        cause = self._index.why_shared(plan.uses, links.numbers)
        if cause and not self._is_whole and "axes" not in cause:
            return cause * bool(
                self._index.overlapping(self._stored(slice(None)), None, plan.uses).any()
            )
        return cause

    def _rows_overlap(self) -> bool:
        return any(each.decoding.overlaps for x in self._links.arrays for each in x.table.encodings)

    def _require_borders(self) -> None:
        if self._rows_overlap():
            raise ValueError(
                f"{self._plan.place}: its ragged rows overlap, so no border keeps them apart. "
                'Split with `by="group"` or `"file"`, or with `by="sample"` if the parts may '
                "share values."
            )

    def _kept_apart(self, parts: list[Integers]) -> list[Integers]:
        """Leaves out each sample that shares an element with one of a later part."""
        if not self.why_shared():
            return parts
        for number, own in enumerate(parts[:-1]):
            if len(own) and len(later := np.concatenate(parts[number + 1 :])):
                parts[number] = own[
                    ~self._index.overlapping(
                        self._stored(own), self._stored(later), self._plan.uses
                    )
                ]
        return parts

    def by_sample(self, classes: Integers | None) -> list[Integers]:
        self._require_enough(count := len(self._chosen), "sample")
        if classes is not None:
            return self._parts(deal_samples(classes, self._shares, self._random))
        order = self._random.permutation(count)
        return [np.sort(order[a:b]) for a, b in itertools.pairwise(cuts(count, self._shares))]

    def _deal(
        self, sizes: Integers, units: Callable[[], Integers], classes: Integers | None, name: str
    ) -> Integers:
        """Each unit's part. `units` gives each sample's unit."""
        if classes is not None:
            self._require_enough(int(np.count_nonzero(np.bincount(own := units()))), name)
            parts = deal_units(own, classes, self._shares, self._random)
            return np.append(parts, np.full(len(sizes) - len(parts), -1))
        order = self._random.permutation(np.flatnonzero(sizes))
        self._require_enough(len(order), name)
        parts = np.full(len(sizes), -1)
        parts[order] = deal(sizes[order], self._shares)
        return parts

    def by_label(self, labels: Integers, classes: Integers | None) -> list[Integers]:
        self._require_borders()
        parts = self._deal(np.bincount(labels), lambda: labels, classes, "label")
        return self._kept_apart(self._parts(parts[labels]))

    def by_episode(self, classes: Integers | None) -> list[Integers]:
        if (found := self._index.episodes(self._index.samples(listed(self._chosen)))) is None:
            return self.by_entry("group", classes)
        self._require_borders()
        sizes, units = found
        parts = self._deal(
            sizes if self._is_whole else np.bincount(units), lambda: units, classes, "episode"
        )
        is_linked = (self._links.units(False) != np.arange(len(self._counts))).any()
        return (
            self._kept_apart(self._parts(parts[units])) if is_linked else self._parts(parts[units])
        )

    def by_entry(self, by: str, classes: Integers | None) -> list[Integers]:
        index, units = self._index, self._links.units(by == "file")
        stored = weights = index.stored_sizes()
        if not self._is_whole:
            weights = np.ceil(stored * (self._counts / np.maximum(np.diff(index.offsets), 1)))
        sizes = np.bincount(units, weights).astype(np.int64)
        parts = self._deal(sizes, lambda: self._each(lambda x: units[x.entries]), classes, by)[
            units
        ]

        # With `across_files`, a sample has to stay within a run of entries that are in one part.
        filled, runs = np.flatnonzero(stored), np.zeros_like(parts)
        runs[filled] = np.cumsum(np.diff(parts[filled], prepend=-1) != 0)

        def part_of(samples: Samples) -> Integers:
            first, last = index.reaches(samples, self._plan.uses)
            return np.where(runs[first.entries] == runs[last.entries], parts[first.entries], -1)

        return self._collect(part_of)

    def by_order(self) -> list[Integers]:
        self._require_borders()
        index, stored = self._index, self._index.sizes_in_order()
        starts = np.concatenate([[0], np.cumsum(stored)])
        if self._is_whole:
            self._require_enough(int(starts[-1]), "sample")
            borders = np.array(cuts(int(starts[-1]), self._shares)[1:])
        else:
            self._require_enough(len(self._chosen), "sample")
            own = self._each(lambda x: index.place_in_order(x, index.reaches(x, [])[0], starts))
            borders = np.append(np.sort(own), starts[-1])[cuts(len(own), self._shares)[1:]]

        # An array that several entries have is left to the first, unless they all lie in one part.
        users, owners = self._links.uses(np.flatnonzero(stored if self._is_whole else self._counts))
        lows, highs = (
            borders.searchsorted(each, "right") for each in (starts[:-1], starts[1:] - 1)
        )
        barred = np.zeros(len(stored), bool)
        barred[users[(users != owners) & (lows[owners] != highs[users])]] = True
        barred_before = np.concatenate([[0], np.cumsum(barred)])

        def part_of(samples: Samples) -> Integers:
            first, last = reaches = index.reaches(samples, self._plan.uses)
            places = [index.place_in_order(samples, reach, starts) for reach in reaches]
            low, high = (borders.searchsorted(each, "right") for each in places)
            is_clear = barred_before[last.entries + 1] == barred_before[first.entries]
            return np.where((low == high) & is_clear, low, -1)

        parts = self._collect(part_of)
        return parts if index.borders_part_samples else self._kept_apart(parts)


def split_indices(
    plan: DatasetPlan, chosen: Chosen, fractions: Any, by: Any, stratify: Any, seed: int
) -> list[Integers]:
    """Each part's samples, in the order of the chosen ones. The same arguments give the same in
    every release."""
    way = by if isinstance(by, str | None) else "labels"
    if (isinstance(by, str) and by not in _WAYS) or (
        way == "labels" and not isinstance(by, Column | Iterable)
    ):
        raise ValueError(
            '`by` is "order", "sample", "episode", "group" or "file", or a label for each '
            f"sample, not {by!r}."
        )
    if isinstance(stratify, str):
        raise TypeError(
            f"`stratify` takes a label for each sample, such as "
            f"`ds.with_fields({stratify!r})[:]`. If the dataset has a `transform`, read them from "
            "one without it."
        )
    if way == "order" and stratify is not None:
        raise ValueError("Consecutive stretches leave no choice of samples, so drop `stratify`.")
    length = len(chosen)
    splitter = _Splitter(plan, chosen, shares := _shares(fractions, length), seed)
    if length > 1 << 24 and 24 * length > limits.available_memory():
        raise MemoryError(
            f"{plan.place}: listing {length:,} samples would take {amount(24 * length)}. Split "
            "them with `ds.subset(range(start, stop))`, at numbers from `ds.offsets`."
        )
    if way is None and (cause := splitter.why_shared()):
        raise ValueError(
            f"{plan.place}: {cause}, so a random split would put the same data into several "
            'parts. Pass `by="order"` for consecutive stretches, or `by="episode"`, `by="group"` '
            'or `by="file"` to divide none of those, if there are several. `by="sample"` splits '
            "at random all the same."
        )
    classes = None if stratify is None else splitter.codes(stratify, "stratify")
    if way == "labels":
        parts = splitter.by_label(splitter.codes(by, "by"), classes)
    elif way == "order":
        parts = splitter.by_order()
    elif way == "episode":
        parts = splitter.by_episode(classes)
    else:
        parts = (
            splitter.by_entry(way, classes)
            if way in ("group", "file")
            else splitter.by_sample(classes)
        )
    for number in (n for n, part in enumerate(parts) if shares[n] and not len(part)):
        other = "" if way == "order" else ", or choose another `seed`"
        raise ValueError(
            f"{plan.place}: the part with the fraction {shares[number]:.3g} would be empty, "
            "because no sample lies wholly within the data that it gets. Give it a larger "
            f"fraction, or make the samples shorter{other}."
        )
    return [take(chosen, each) for each in parts]
