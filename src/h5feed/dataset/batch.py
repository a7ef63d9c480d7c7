"""The batch: the reads of some samples, and their assembly.

Indexing a dataset, `__getitems__`, the loader's threads and its workers all use this one class.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from ..files.fork import lazy
from ..index.samples import Samples, as_indices
from ..layout.selection import Integers, groups
from ..read.reads import Reads
from . import memory
from .array_field import ArrayField, read_selections
from .bound_fields import BoundField
from .collate import Handover, collate_ragged, offer, stacks_as_usual
from .contents import Contents
from .stacks import Assemble, Stack, interleave, merge
from .structure import batch_of, samples_of

Collate = Callable[[list[Any]], Any]


class _Dataset(Protocol):
    transform: Callable[[Any], Any] | None
    _contents: Contents


class _Part(NamedTuple):
    """The samples of a batch that come from one dataset."""

    dataset: _Dataset
    samples: Samples
    slots: Any  # their places in the batch; None if they are all of it


def call_transform(function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return function(value)
    except StopIteration as error:  # a loop over batches would take it for the end of the epoch
        raise RuntimeError(
            f"{function!r} raised StopIteration. An iterator that it uses has probably run out."
        ) from error


class FlatDataset:
    """Some h5feed datasets end to end, and the position among them that each sample number means.

    This is all that remains of any nesting of `Subset` and `ConcatDataset`: see flatten.py.
    """

    def __init__(
        self,
        datasets: Sequence[_Dataset],
        positions: Callable[[Any], Integers] | None = None,
        in_order: bool = True,
    ) -> None:
        self.datasets = datasets
        self.contents = [dataset._contents for dataset in datasets]
        self.in_order = in_order  # whether the positions are known to rise with the sample numbers
        self._positions = positions

    def positions(self, indices: Any) -> Integers:
        if self._positions:
            return self._positions(indices)
        return as_indices(indices, self.contents[0].index.length, self.contents[0].place)

    @lazy
    def firsts(self) -> Integers:
        """The position at which each dataset starts, and then their total length."""
        return np.cumsum([0, *(each.index.length for each in self.contents)])

    def split(self, indices: Any) -> list[_Part]:
        positions = self.positions(indices)
        if len(self.datasets) == 1 or not len(positions):
            return [_Part(self.datasets[0], self.contents[0].index.samples(positions), None)]
        return [
            _Part(
                self.datasets[n],
                self.contents[n].index.samples(positions[slots] - self.firsts[n]),
                slots,
            )
            for n, slots in groups(self.firsts.searchsorted(positions, "right") - 1)
        ]

    @property
    def alike(self) -> bool:
        """Whether all samples have the same structure and types, so that they can be stacked."""
        return len(self.contents) == 1 or self._alike

    @lazy
    def _alike(self) -> bool:
        kinds = [
            (each.structure, [field.outcome for field in each.fields]) for each in self.contents
        ]
        return all(kind == kinds[0] for kind in kinds)

    @lazy
    def varies(self) -> list[bool]:
        """For each field, whether its shape differs between samples."""
        if any(each.structure != self.contents[0].structure for each in self.contents):
            return []
        fields = zip(*(each.fields for each in self.contents), strict=True)
        shapes = [{field.shape for field in same} for same in fields]
        return [len(each) > 1 or None in each for each in shapes]

    @property
    def fields(self) -> list[BoundField]:
        return [field for each in self.contents for field in each.fields]

    def stacks_for(self, collate: Collate) -> bool:
        """Whether the buffers of a batch are already what `collate` would make of its samples."""
        untouched = all(dataset.transform is None for dataset in self.datasets)
        return untouched and collate is default_collate and self.alike and stacks_as_usual()


class Batch:
    """Creating a batch plans its reads. `reads.start` may then run them ahead of time.

    `finish` may be called on any thread. The methods that give the result call it if nobody has,
    and they run the user's `transform` and `collate_fn`.
    """

    def __init__(self, flat: FlatDataset, indices: Any, allocate: memory.Allocate) -> None:
        self.reads = Reads()
        self._flat, self._parts = flat, flat.split(indices)
        self._stacks: list[list[Stack]] | None = None
        # There is one list of fields for the whole batch or, if they differ, one for each part.
        if len(flat.datasets) > 1 and flat.alike:
            self._assemble = [[self._join(n, allocate) for n in range(len(flat.varies))]]
        else:
            self._assemble = [
                [field.read(samples, self.reads, allocate) for field in dataset._contents.fields]
                for dataset, samples, _ in self._parts
            ]

    def _join(self, number: int, allocate: memory.Allocate) -> Assemble:
        """Reads one field of several datasets into one stack."""
        parts: list[Any] = [
            (part.dataset._contents.fields[number], *part[1:]) for part in self._parts
        ]
        ragged, count = self._flat.varies[number], sum(part.samples.size for part in self._parts)
        if all(isinstance(field, ArrayField) for field, _, _ in parts):
            selections = [each for field, *rest in parts for each in field.select(*rest)]
            return read_selections(selections, count, ragged, self.reads, allocate)
        pieces = [
            (slots, field.read(samples, self.reads, memory.private))
            for field, samples, slots in parts
        ]
        return lambda: merge([(slots, assemble()) for slots, assemble in pieces], ragged, allocate)

    def finish(self) -> list[list[Stack]]:
        if self._stacks is None:
            self.reads.finish()
            self._stacks = [[assemble() for assemble in fields] for fields in self._assemble]
        return self._stacks

    def stacked(self) -> Any:
        """What `default_collate` would make of the samples, if there were no `transform`."""
        return batch_of(self._flat.contents[0].structure, self.finish()[0])

    def samples(self, handover: Handover | None = None) -> list[Any]:
        """With `handover`, `default_collate` takes over the batch's buffers instead of copying."""
        stacks, parts = self.finish(), self._parts
        untouched = all(part.dataset.transform is None for part in parts)
        split: Any = torch.unbind
        if handover and untouched and len(stacks) == 1:
            split = functools.partial(offer, handover=handover)
        samples = interleave(
            [
                (part.slots, samples_of(part.dataset._contents.structure, each, split))
                for part, each in zip(parts, stacks, strict=False)
            ]
        )
        if untouched:
            return samples
        # They run in the batch's order, so that random transforms draw as in a DataLoader.
        transforms = interleave([(p.slots, [p.dataset.transform] * p.samples.size) for p in parts])
        pairs = zip(transforms, samples, strict=True)
        return [each if f is None else call_transform(f, each) for f, each in pairs]

    def collated(self, collate: Collate) -> Any:
        flat = self._flat
        if flat.stacks_for(collate) and self._parts[0].samples.size:
            return self.stacked()
        if collate is default_collate and (any(flat.varies) or any(f.ragged for f in flat.fields)):
            collate = collate_ragged
        return call_transform(collate, self.samples(Handover()))
