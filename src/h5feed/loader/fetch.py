"""One batch, in three stages: it is planned, it is read, and it is delivered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..dataset import memory
from ..dataset.array_feed import ArrayFeed
from ..dataset.collate import Demand, collate_ragged, offer, stacks_as_usual
from ..dataset.feeds import Feed, Finish
from ..dataset.positions import At
from ..dataset.stacks import Stack, interleave, merge
from ..dataset.structure import batch_of, samples_of
from ..read.reads import Reading
from .routes import Route

Collate = Callable[[list[Any]], Any]


def _share_a_buffer(feeds: Sequence[Feed]) -> bool:
    kinds = {feed.buffer_kind if isinstance(feed, ArrayFeed) else None for feed in feeds}
    return len(kinds) == 1 and None not in kinds


class Fetcher:
    """What all batches of a route have in common."""

    def __init__(self, route: Route, collate: Collate) -> None:
        self.route, self.given_collate = route, collate
        self.datasets = list(dict.fromkeys(route.datasets()))
        parts = [dataset._parts for dataset in self.datasets]
        self.feeds = [feed for each in parts for feed in each.feeds]
        self.structure = parts[0].structure
        alike = all(each.structure == self.structure for each in parts)
        fields = list(zip(*(each.feeds for each in parts), strict=True)) if alike else []
        self.varies = [len({feed.shape for feed in feeds}) > 1 for feeds in fields]
        self.share_a_buffer = [_share_a_buffer(feeds) for feeds in fields]
        alike = alike and all(len({feed.outcome for feed in feeds}) == 1 for feeds in fields)
        self._stackable = alike and collate is default_collate and stacks_as_usual()
        ragged = any(self.varies) or any(feed.ragged for feed in self.feeds)
        self.collate = collate_ragged if ragged and collate is default_collate else collate

    def needs_samples(self) -> bool:
        return not self._stackable or any(each.transform is not None for each in self.datasets)


class Fetch:
    """Only `read` may run on another thread: `deliver` calls the user's functions."""

    def __init__(self, fetcher: Fetcher, indices: Any, allocate: memory.Allocate) -> None:
        self._fetcher = fetcher
        self.reading = Reading()
        self._pieces = list(fetcher.route.split(indices, np.arange(len(indices))))
        self._by_sample = fetcher.needs_samples() or not self._pieces
        self._stacks: list[Stack] = []
        ats = [piece.dataset._parts.positions.at(piece.indices) for piece in self._pieces]
        if self._by_sample or (len(ats) == 1 and not any(fetcher.varies)):
            allocate = memory.private if self._by_sample else allocate
            self._finishes = [
                feed.request(at, self.reading, allocate)
                for piece, at in zip(self._pieces, ats, strict=True)
                for feed in piece.dataset._parts.feeds
            ]
        else:
            self._finishes = [self._join(i, ats, allocate) for i in range(len(fetcher.varies))]

    def _join(self, field: int, ats: list[At], allocate: memory.Allocate) -> Finish:
        """One field of several datasets."""
        feeds: list[Any] = [piece.dataset._parts.feeds[field] for piece in self._pieces]
        parts = list(zip(feeds, ats, (piece.slots for piece in self._pieces), strict=True))
        if self._fetcher.share_a_buffer[field]:
            first: ArrayFeed = feeds[0]
            raw, finish = first.buffer(sum(at.size for at in ats), allocate)
            for feed, at, slots in parts:
                feed.fill(at, self.reading, raw, slots)
            return finish
        asked = [
            (slots, feed.request(at, self.reading, memory.private)) for feed, at, slots in parts
        ]
        ragged = self._fetcher.varies[field]
        return lambda: merge([(slots, each()) for slots, each in asked], ragged, allocate)

    def read(self) -> None:
        self.reading.finish()
        self._stacks = [finish() for finish in self._finishes]

    def _samples(self) -> list[Any]:
        untouched = len(self._pieces) == 1 and self._pieces[0].dataset.transform is None
        split = functools.partial(offer, demand=Demand()) if untouched else torch.unbind
        if not self._by_sample:  # a transform was set after this batch was planned
            return samples_of(self._fetcher.structure, self._stacks, split)
        pieces, first = [], 0
        for dataset, slots, _ in self._pieces:
            stacks = self._stacks[first : first + len(dataset._parts.feeds)]
            pieces.append((slots, samples_of(dataset._parts.structure, stacks, split)))
            first += len(stacks)
        return interleave(pieces)

    def deliver(self) -> Any:
        if not self._by_sample and not self._fetcher.needs_samples():
            return batch_of(self._fetcher.structure, self._stacks)
        transforms = [(p.slots, [p.dataset.transform] * len(p.slots)) for p in self._pieces]
        # In the batch's order, so that random transforms draw as they would in a DataLoader.
        pairs = zip(interleave(transforms), self._samples(), strict=True)
        return self._fetcher.collate([each if f is None else f(each) for f, each in pairs])
