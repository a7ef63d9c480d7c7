"""Chooses the few plans to offer for some files, so that together they cover the bulk of the
data."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence

from .catalog import Arrays, Catalog
from .plan import Plan, plans
from .series import Collection, collections, part_of_split

MOST_SUGGESTIONS = 3
_MOST_TRIED = 40
_LEAST_SHARE = 0.05  # of the bulk's bytes, for other data to get a suggestion of its own


def _with_partners(own: Collection, others: list[Collection]) -> Collection:
    """Adds the arrays of other files that match these one to one, as `y.h5` does `x.h5`."""
    bulk = own.series[0]
    for other in others if own.keys is None and bulk.shape else ():
        first, files = other.series[0], other.used_files
        is_apart = other.keys is None and {n for n, _ in own.entries}.isdisjoint(
            n for n, _ in other.entries
        )
        parts = [
            [part_of_split(os.path.basename(x.path)) for x in each]
            for each in (own.used_files, files)
        ]
        if (
            is_apart
            and first.shape
            and first.lengths(0) == bulk.lengths(0)
            and parts[0] == parts[1]
        ):
            own = own._replace(series=[*own.series, first._replace(files=tuple(files))])
    return own


def suggest(files: Sequence[Catalog], contents: Callable[[Catalog], Arrays]) -> list[Plan]:
    """`contents` gives the arrays of a file that are to be considered."""
    found = list(itertools.islice(collections(files, contents), _MOST_TRIED))
    ways: list[list[Plan]] = []
    covered: set[int] = set()
    for each in found:
        bulk = each.series[0]
        is_small = ways and bulk.nbytes < _LEAST_SHARE * ways[0][0].fields[0].series.nbytes
        if id(bulk.first) in covered or is_small:
            continue
        own = list(plans(_with_partners(each, found)))
        read = {id(x) for plan in own[:1] for field in plan.fields for x in field.series.layouts}
        if own and covered.isdisjoint(read):
            ways.append(own)
            covered |= read
    if not ways:
        return []
    (first, *alternatives), further = ways[0], [each[0] for each in ways[1:]]
    # A folder may hold both the training files and the test files.
    words = [part_of_split(each.path) for each in files]
    shared = min(each.count("train") for each in words)  # as a folder above all of them may be
    training = [x for x, own in zip(files, words, strict=True) if own.count("train") > shared]
    is_mixed = training and not {*map(id, first.collection.used_files)} <= {*map(id, training)}
    own = suggest(training, contents)[:1] if is_mixed else []
    return [first, *own, *alternatives[:1], *further[:1], *alternatives[1:], *further[1:]][
        :MOST_SUGGESTIONS
    ]
