"""Reads one field of a batch, whose parts may come from datasets with different transforms."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from ..batch.collector import Collector
from ..batch.memory import Allocate, private
from ..fields.stacks import Assemble, Ragged, Stack, interleave, merge, unstack
from ..layout.selection import groups
from ..read.ragged import Runs, find_runs
from ..read.reads import Reads
from ..read.rounds import Rounds
from ..samples.index import Samples
from ..transforms.draws import Draws
from .array_field import ArrayField
from .bound_fields import BoundField
from .selections import FieldSelection, read_selections
from .transformed_field import Padding, TransformedField

T = TypeVar("T")
# A field, some samples, and their places in the batch, which are None if they are all of it.
Part = tuple[BoundField, Samples, Any]


def _together(parts: Sequence[Padding[T]]) -> list[T]:
    results: dict[int, T] = {}
    longest: Any = None
    while len(results) < len(parts):
        lengths = [0]
        for number, part in enumerate(parts):
            try:
                if number not in results:
                    lengths.append(part.send(longest))
            except StopIteration as end:
                results[number] = end.value
        longest = max(lengths)
    return [results[number] for number in range(len(parts))]


def _at_once(result: T) -> Padding[T]:
    yield from ()
    return result


def _select(
    field: BoundField, samples: Samples, slots: Any, draws: Draws, runs: Runs | None
) -> list[Padding[FieldSelection]]:
    selections = field.select(samples, slots, runs) if isinstance(field, ArrayField) else []
    if isinstance(field, TransformedField):
        return [field.compile(each, draws) for each in selections]
    return list(map(_at_once, selections))


def _read_alone(
    field: BoundField, samples: Samples, selected: list[FieldSelection], reads: Reads
) -> Assemble:
    if not isinstance(field, ArrayField):
        return field.read(samples, reads, private)
    if not isinstance(field, TransformedField):
        return read_selections(selected, samples.size, field.shape is None, reads, private)
    if field.measures:
        lengths = [(each.slots, [shape[0] for shape in each.shapes()]) for each in selected]
        return functools.partial(interleave, lengths)
    return read_selections(selected, samples.size, field.reads_ragged, reads, private)


def _finish(
    field: BoundField, samples: Samples, stack: Stack, draws: Draws
) -> Padding[Iterable[Any]]:
    if isinstance(field, TransformedField):
        return field.finish(stack, samples, draws)
    return _at_once(unstack(stack))


def _with_default(field: BoundField, samples: Samples, slots: Any) -> list[Part]:
    """Makes a part of its own of the samples whose entries lack the field's array."""
    if field.default is None or not samples.size:
        return [(field, samples, slots)]
    slots = np.arange(samples.size) if slots is None else slots
    return [
        (field.default if absent else field, samples.take(these), slots[these])
        for absent, these in groups(field.default.absent[samples.each_entry()].view(np.uint8))
    ]


def read_jointly(
    parts: Sequence[Part], draws: Draws, ragged: bool, reads: Reads, allocate: Allocate
) -> Assemble:
    """Ragged rows are planned in a second round, once the first has found where they lie."""
    if any(field.default for field, _, _ in parts):
        parts = [each for part in parts for each in _with_default(*part)]
    if not any(field.reads_first for field, _, _ in parts):
        return _read(parts, [None] * len(parts), draws, ragged, reads, allocate)
    planned: list[Assemble] = []

    def rounds() -> Rounds[None]:
        found: list[Runs | None] = []
        for field, samples, _ in parts:
            runs = None
            if isinstance(field, ArrayField) and field.reads_first:
                runs = yield from find_runs(field.table, samples.entries, samples.rows)
            found.append(runs)
        values = Reads()
        planned.append(_read(parts, found, draws, ragged, values, allocate))
        yield values

    reads.add_rounds(rounds)
    return lambda: planned[-1]()


def _read(
    parts: Sequence[Part],
    found: Sequence[Runs | None],
    draws: Draws,
    ragged: bool,
    reads: Reads,
    allocate: Allocate,
) -> Assemble:
    """If the parts are arrays of one type that need no more than a read, they share a buffer."""
    count, fields = sum(samples.size for _, samples, _ in parts), [part[0] for part in parts]
    unfinished = any(isinstance(field, TransformedField) and field.has_more for field in fields)
    one_type = not unfinished and all(field.outcome == fields[0].outcome for field in fields)
    if one_type and all(isinstance(field, ArrayField) for field in fields):
        selected = _together(
            [
                each
                for part, runs in zip(parts, found, strict=True)
                for each in _select(*part, draws, runs)
            ]
        )
        # Lengths that `Pad` takes from the batch can end up on different axes in two datasets.
        ragged = ragged or any(each.shape != selected[0].shape for each in selected[1:])
        return read_selections(selected, count, ragged, reads, allocate)

    own = [draws.take(slots) for _, _, slots in parts]
    work = [_select(*part[:2], None, own[n], found[n]) for n, part in enumerate(parts)]
    compiled = iter(_together([each for several in work for each in several]))
    sources = [
        _read_alone(field, samples, [next(compiled) for _ in several], reads)
        for (field, samples, _), several in zip(parts, work, strict=True)
    ]

    def assemble() -> Stack:
        stacks, slots = [source() for source in sources], [part[2] for part in parts]
        if one_type:
            return merge(list(zip(slots, stacks, strict=True)), ragged, allocate)
        finishing = zip(parts, stacks, own, strict=True)
        results = _together([_finish(*part[:2], stack, each) for part, stack, each in finishing])
        values = results[0]
        if len(parts) > 1:
            values = interleave(list(zip(slots, map(list, results), strict=True)))
        return Ragged(values) if ragged else Collector(values, count, allocate)

    return assemble
