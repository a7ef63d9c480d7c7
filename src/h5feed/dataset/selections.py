"""Reads what the samples of a batch select from one field's arrays into buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..batch.memory import TORCH_DTYPES, Allocate, private
from ..errors import TextError
from ..fields.stacks import Assemble, Ragged, Stack, interleave, merge, unstack
from ..fields.types import Numbers, Target
from ..fields.variants import FieldReader
from ..layout.selection import Integers, PerSample, Selection
from ..read.read import Output, Read
from ..read.reads import Reads
from ..read.table import Table
from ..samples.index import Samples, describe_position

# Splits a read of samples with so many elements into pieces, each with the reader of its arrays.
Split = Callable[[Read, int], Iterator[tuple[FieldReader, Read]]]


class FieldSelection(NamedTuple):
    """What some samples of a batch, which share a reader, take from their arrays."""

    table: Table
    arrays: PerSample
    selection: Selection
    reader: FieldReader
    samples: Samples
    slots: Any  # their places in the batch; None if they are all of it
    shape: tuple[int, ...] | Integers  # a row for each sample, if they differ
    split: Split | None = None  # it is set if a sample can reach into the next entry
    scale_start: PerSample = 0

    def shapes(self) -> list[Any]:
        shape = self.shape
        return [shape] * self.samples.size if isinstance(shape, tuple) else shape.tolist()


def _outputs(targets: list[Target], buffers: list[NDArray[Any]], size: int) -> tuple[Output, ...]:
    outputs: list[Output] = []
    for target, buffer in zip(targets, buffers, strict=True):
        flat = buffer.reshape(size, *target.shape)
        if target.columns:
            outputs += [(flat[..., i], cast) for i, cast in enumerate(target.casts)]
        else:
            outputs.append((flat, target.casts[0]))
    return tuple(outputs)


def read_selections(
    selections: Sequence[FieldSelection], count: int, ragged: bool, reads: Reads, allocate: Allocate
) -> Assemble:
    """Reads one field of `count` samples into buffers, where they lie end to end."""
    first = selections[0]
    kind, targets = first.reader.type, first.reader.targets
    if not isinstance(kind, Numbers):
        # Text of different widths cannot share a buffer.
        if len(selections) > 1:
            parts = [
                (
                    each.slots,
                    read_selections(
                        [each._replace(slots=None)], each.samples.size, ragged, reads, private
                    ),
                )
                for each in selections
            ]
            return lambda: merge([(slots, part()) for slots, part in parts], ragged, allocate)
        if ragged or any(target.dtype not in TORCH_DTYPES for target in targets):
            allocate = private

    if ragged:
        shapes = first.shapes()
        if len(selections) > 1:
            shapes = interleave([(each.slots, each.shapes()) for each in selections])
        sizes = list(map(math.prod, shapes))
        starts = np.cumsum([0, *sizes])
        shape: tuple[int, ...] = (int(starts[-1]),)
    else:
        shape = (count, *first.shape)
    buffers = [allocate(shape + target.shape, target.dtype) for target in targets]
    size = math.prod(shape)
    for table, arrays, selection, reader, samples, slots, own, split, scale_start in selections:
        places: PerSample = -1
        if ragged:
            places = starts[:-1] if slots is None else starts[slots]
        elif len(selections) > 1 or split:
            places = (np.arange(count) if slots is None else slots) * (size // max(count, 1))
        outputs = _outputs(reader.targets, buffers, size)
        read = Read(
            table, reader.dtype, samples.size, arrays, selection, outputs, places, scale_start
        )
        if split is None:
            reads.add(read)
            continue
        for other, piece in split(read, math.prod(own)):
            reads.add(
                piece._replace(dtype=other.dtype, outputs=_outputs(other.targets, buffers, size))
            )

    def one(slot: int) -> Any:
        if not ragged:
            return unstack(kind.assemble(buffer[slot : slot + 1] for buffer in buffers))[0]
        parts = (buffer[starts[slot] : starts[slot + 1]] for buffer in buffers)
        return unstack(
            kind.assemble(each.reshape(1, *shapes[slot], *each.shape[1:]) for each in parts)
        )[0]

    def assemble() -> Stack:
        try:
            if not ragged:
                return kind.assemble(iter(buffers))
            if isinstance(kind, Numbers):
                pieces = kind.assemble(iter(buffers)).split_with_sizes(sizes)
                added = targets[0].shape
                if not added and all(len(each) == 1 for each in shapes):
                    return Ragged(pieces)
                return Ragged(map(torch.Tensor.view, pieces, [(*each, *added) for each in shapes]))
            return Ragged(map(one, range(count)))
        except UnicodeDecodeError:
            raise _bad_text(first, one) from None

    return assemble


def _bad_text(selected: FieldSelection, sample: Callable[[int], Any]) -> TextError:
    positions = selected.samples.positions()
    for slot, entry in enumerate(selected.samples.each_entry().tolist()):
        try:
            sample(slot)
        except UnicodeDecodeError as error:
            row = (
                ""
                if positions[slot] is None
                else f" at {describe_position(entry, positions[slot])}"
            )
            return TextError(
                f"{selected.table.place(entry)} has text{row} that is not UTF-8 "
                f"({error.object[:40]!r}). Keep it raw with `Field(key, dtype=bytes)`."
            )
    raise AssertionError("some sample failed to decode")
