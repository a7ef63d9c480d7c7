"""The batch: the reads of some samples, and their assembly.

Indexing a dataset, `__getitems__`, the loader's threads and its workers all use this one class.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import default_collate

from ..dataset.bound_fields import BoundField
from ..dataset.build import Contents
from ..dataset.joint_read import read_jointly
from ..dataset.misfits import explain_misfit
from ..dataset.transformed_field import TransformedField
from ..errors import CastError, add_note, call_user
from ..fields.stacks import Assemble, Stack, interleave
from ..layout.selection import Integers, groups
from ..read.reads import Reads
from ..samples.index import Samples, as_indices
from ..storage.fork import lazy
from ..transforms.draws import NO_DRAWS, Draws
from . import memory
from .collate import Handover, collate_ragged, offer, stacks_as_usual
from .collector import Collector
from .structure import batch_of, samples_of

_MOST_NOTED = 4

Collate = Callable[[list[Any]], Any]


class _Dataset(Protocol):
    transform: Callable[[Any], Any] | None
    _contents: Contents


class _Part(NamedTuple):
    """The samples of a batch that come from one dataset."""

    dataset: _Dataset
    samples: Samples
    slots: Any  # their places in the batch; None if they are all of it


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
        self.stages = [each.stage for each in self.contents if each.stage]
        self.in_order = in_order  # whether the positions are known to rise with the sample numbers
        self._positions = positions
        widths = [each.draws for each in self.contents if each.draws is not None]
        self.draws = max(widths, default=None)  # as in `Contents`

    def tend_stages(self) -> None:
        for stage in self.stages:
            stage.tend()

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
        # With transforms, fields of different types are joined too, so that `Pad` sees them all.
        kinds = [
            (each.structure, self.draws is None and [field.outcome for field in each.fields])
            for each in self.contents
        ]
        return all(kind == kinds[0] for kind in kinds)

    @lazy
    def varies(self) -> list[bool]:
        """For each field, whether its shape differs between samples."""
        if any(each.structure != self.contents[0].structure for each in self.contents):
            return []
        fields = zip(*(each.fields for each in self.contents), strict=True)
        shapes = [{field.shape for field in same if field.shape_is_known} for same in fields]
        return [len(each) > 1 or None in each for each in shapes]

    @property
    def fields(self) -> list[BoundField]:
        return [field for each in self.contents for field in each.fields]

    @property
    def untouched(self) -> bool:
        """Whether no dataset has a `transform` of whole samples."""
        return [dataset.transform for dataset in self.datasets].count(None) == len(self.datasets)

    @lazy
    def may_draw(self) -> bool:
        """Whether a field has a random transform, or one of the user's that might call one."""
        return bool(self.draws) or any(field.runs_transforms for field in self.fields)

    @lazy
    def sample_bytes(self) -> int:
        """Roughly the memory that reading a sample takes, at most."""
        return max(sum(field.sample_bytes for field in each.fields) for each in self.contents)

    def stacks_for(self, collate: Collate) -> bool:
        """Whether the buffers of a batch are already what `collate` would make of its samples."""
        return collate is default_collate and self.untouched and self.alike and stacks_as_usual()


class Batch:
    """Creating a batch draws its random numbers and plans its reads. `reads.start` may then run
    them ahead of time.

    `finish` waits for the reads and runs the fields' transforms, and may be called on any thread.
    The methods that give the result call it if nobody has, and they run the dataset's `transform`
    and the `collate_fn`.
    """

    def __init__(self, flat: FlatDataset, indices: Any, allocate: memory.Allocate) -> None:
        self.reads = Reads()
        self._flat, self._parts, self._for_result = flat, flat.split(indices), allocate
        # A dataset's `transform` may return a view that torch does not know to be of pinned memory.
        self._allocate = (
            allocate if allocate is memory.private or flat.untouched else memory.private
        )
        if flat.stages:
            flat.tend_stages()
        self.size = 0
        for part in self._parts:
            self.size += part.samples.size
        self.field_seconds = self.sample_seconds = 0.0  # in the two kinds of transform
        self._stacks: list[list[Stack]] | None = None
        draws = Draws.make(self.size, flat.draws) if flat.draws else NO_DRAWS
        # There is one list of fields for the whole batch or, if they differ, one for each part.
        if len(flat.datasets) == 1:
            self._assemble = [self._read(self._parts[0], draws)]
        elif flat.alike:
            self._assemble = [[self._join(n, draws) for n in range(len(flat.varies))]]
        else:
            self._assemble = [self._read(part, draws.take(part.slots)) for part in self._parts]

    def _read(self, part: _Part, draws: Draws) -> list[Assemble]:
        samples, reads, allocate = part.samples, self.reads, self._allocate
        return [
            read_jointly([(field, samples, None)], draws, field.shape is None, reads, allocate)
            if field.reads_first or field.default or type(field) is TransformedField
            else field.read(samples, reads, allocate)
            for field in part.dataset._contents.fields
        ]

    def _join(self, number: int, draws: Draws) -> Assemble:
        """Reads one field of several datasets into one stack."""
        parts = [(part.dataset._contents.fields[number], *part[1:]) for part in self._parts]
        return read_jointly(parts, draws, self._flat.varies[number], self.reads, self._allocate)

    def _explained(self, error: CastError) -> CastError:
        found = (explain_misfit(part.dataset._contents, part.samples) for part in self._parts)
        return next(filter(None, found), error)

    def wait(self) -> None:
        """Waits for the reads, and runs none of the user's code."""
        try:
            self.reads.finish()
        except CastError as error:
            raise self._explained(error) from None

    def finish(self) -> list[list[Stack]]:
        if self._stacks is None:
            self.wait()
            start = time.perf_counter()
            try:
                self._stacks = [[assemble() for assemble in fields] for fields in self._assemble]
            except CastError as error:
                raise self._explained(error) from None
            self.field_seconds = time.perf_counter() - start
            self._assemble = []  # which frees the buffers that transforms took their samples from
        return self._stacks

    def stacked(self) -> Any:
        """What `default_collate` would make of the samples, if there were no `transform`."""
        return batch_of(self._flat.contents[0].structure, (self._stacks or self.finish())[0])

    def _samples(self, handover: Handover | None) -> Iterable[Any]:
        """The dataset's `transform` runs as the result is iterated."""
        stacks, parts = self.finish(), self._parts
        untouched = all(part.dataset.transform is None for part in parts)
        numpy = [part.dataset._contents.numpy for part in parts]
        split: Any = torch.unbind
        if handover and untouched and not any(numpy) and len(stacks) == 1:
            split = functools.partial(offer, handover=handover)
        samples = interleave(
            [
                (part.slots, samples_of(part.dataset._contents.structure, each, split))
                for part, each in zip(parts, stacks, strict=False)
            ]
        )
        if any(numpy):
            wanted = interleave(
                [(p.slots, [each] * p.samples.size) for p, each in zip(parts, numpy, strict=True)]
            )
            samples = [
                memory.as_numpy(x) if each else x for x, each in zip(samples, wanted, strict=True)
            ]
        return samples if untouched else self._transformed(samples)

    def _transformed(self, samples: list[Any]) -> Iterator[Any]:
        """They run in the batch's order, so that random transforms draw as in a DataLoader."""
        parts, start = self._parts, time.perf_counter()
        transforms = interleave([(p.slots, [p.dataset.transform] * p.samples.size) for p in parts])
        for slot, (transform, sample) in enumerate(zip(transforms, samples, strict=True)):
            try:
                sample = sample if transform is None else call_user(transform, sample)
            except Exception as error:
                add_note(error, transform_note(self.places()[slot]))
                raise
            yield sample
        self.sample_seconds = time.perf_counter() - start

    def samples(self, handover: Handover | None = None) -> list[Any]:
        """With `handover`, `default_collate` takes over the batch's buffers instead of copying."""
        return list(self._samples(handover))

    def collated(self, collate: Collate) -> Any:
        flat = self._flat
        if self.size and flat.stacks_for(collate):
            return self.stacked()
        if self.size and collate is default_collate:
            ragged = any(flat.varies) or any(field.ragged for field in flat.fields)
            column = Collector(self._samples(None), self.size, self._for_result)
            return self.call("collating", column.collated, collate_ragged if ragged else collate)
        return self.call("`collate_fn`", collate, self.samples(Handover()))

    def places(self) -> list[str]:
        """Where each sample comes from, for a message."""
        pieces = []
        for dataset, samples, slots in self._parts:
            spots = zip(samples.each_entry().tolist(), samples.positions(), strict=True)
            pieces.append((slots, [dataset._contents.describe(*spot) for spot in spots]))
        return interleave(pieces)

    def call(self, name: str, function: Callable[..., Any], value: Any, **options: Any) -> Any:
        """Calls a function of the whole batch. An error gains a note that names its samples."""
        try:
            return call_user(function, value, **options)
        except Exception as error:
            places = self.places()
            more = f"; and {len(places) - _MOST_NOTED:,} more" * (len(places) > _MOST_NOTED)
            listed = "; ".join(places[:_MOST_NOTED])
            add_note(error, f"It happened in {name}, on the batch of {listed}{more}.")
            raise


def transform_note(place: str) -> str:
    return f"It happened in the dataset's `transform`, on {place}."
