"""The field that reads rows, windows or whole arrays, from a table with an array for each entry."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import TextError
from ..files.fork import lazy
from ..index.samples import ItemIndex, RowIndex, Samples
from ..layout.selection import AxisSelection, Integers, PerSample, Selection, groups
from ..read.preload import Decoded
from ..read.read import Cast, Output, Read
from ..read.reads import Reads
from ..read.table import ENCODING, SHAPE, LayoutTable, RowReader
from .bound_fields import BoundField
from .field_types import Numbers, Target
from .fields import Field
from .memory import NUMPY_DTYPES, TORCH_DTYPES, Allocate, private, tensor_of
from .readers import FieldReader, make_readers
from .stacks import Assemble, Ragged, Stack, interleave, merge, unstack

_MOST_EXPLAINED = 4


def _row_axis(field: Field) -> AxisSelection:
    """The rows of a sample, counted from its own. Evenly spaced rows make a single box."""
    steps = np.array(field.window or [0], np.int64) + field.shift
    gaps, edge = np.diff(steps), field.pad == "edge"
    if len(gaps) and (gaps != gaps[0]).any():
        return AxisSelection((0,), len(steps), points=steps[:, None], edge=edge)
    return AxisSelection(
        (0,), len(steps), int(steps[0]), int(gaps[0]) if len(gaps) else 1, edge=edge
    )


class FieldSelection(NamedTuple):
    """What some samples of a batch, which share a reader, take from their arrays."""

    table: LayoutTable
    reader: FieldReader
    samples: Samples
    slots: Any  # their places in the batch; None if they are all of it
    selection: Selection
    shape: tuple[int, ...] | Integers  # a row for each sample, if they differ
    scale_start: PerSample = 0

    def shapes(self) -> list[Any]:
        shape = self.shape
        return [shape] * self.samples.size if isinstance(shape, tuple) else shape.tolist()


class ArrayField(BoundField):
    def __init__(self, field: Field, stored: LayoutTable, index: ItemIndex | RowIndex) -> None:
        self.stored = stored
        self.decoded: Decoded | None = None  # if set, it is read instead
        self.by_row = isinstance(index, RowIndex) and not field.whole
        self._rows, self._moves = _row_axis(field), field.moves
        self._window = () if field.window is None else (len(field.window),)
        used = self.used_entries(index)
        self._readers, self._reader_of = make_readers(field, stored, used, self.by_row)

        first = self._readers[0]
        self.outcome, self.shape = first.type.outcome, None
        if first.shape is not None and all(each.shape == first.shape for each in self._readers):
            self.shape = self._window + first.shape
        self.ragged = self.shape is None or first.type.ragged
        self.sample_bytes = self._bytes(first, self.shape)

    def _bytes(self, reader: FieldReader, shape: tuple[int, ...] | None) -> int:
        element = sum(each.dtype.itemsize * math.prod(each.shape) for each in reader.targets)
        if shape is not None and -1 not in shape:
            return element * math.prod(shape)
        sizes = self.stored.arrays[:, SHAPE + self.by_row :].clip(1).prod(axis=1, dtype=float)
        return int(element * sizes.mean()) * math.prod(self._window)

    def used_entries(self, index: ItemIndex | RowIndex) -> Integers:
        """Entries with no rows are never read, so their dtypes and shapes do not matter."""
        if isinstance(index, RowIndex) and index.lengths.any():
            return np.flatnonzero(index.lengths)
        return np.arange(len(self.stored))

    @property
    def table(self) -> LayoutTable:
        return self.decoded.table if self.decoded else self.stored

    @property
    def needs_python(self) -> bool:
        return not self.table.native or self.table.has_objects

    def select(self, samples: Samples, slots: Integers | None) -> list[FieldSelection]:
        if self._reader_of is None or not samples.size:
            return [self._select(self._readers[0], samples, slots)]
        return [
            self._select(
                self._readers[number], samples.take(these), these if slots is None else slots[these]
            )
            for number, these in groups(self._reader_of[samples.each_entry()])
        ]

    def _select(
        self, reader: FieldReader, samples: Samples, slots: Integers | None
    ) -> FieldSelection:
        table, selection = self.table, reader.selection
        if self.by_row:
            rows = self._rows
            start = samples.rows + rows.start if rows.start else samples.rows
            selection = (AxisSelection(rows.axes, rows.length, start, *rows[3:]), *selection)
        if reader.shape is not None:
            return FieldSelection(
                table, reader, samples, slots, selection, self._window + reader.shape
            )
        shapes = table.arrays[samples.each_entry(), SHAPE + self.by_row : SHAPE + reader.ndim]
        if self._window:
            shapes = np.column_stack([np.full(samples.size, self._window[0]), shapes])
        return FieldSelection(table, reader, samples, slots, selection, shapes)

    def read(self, samples: Samples, reads: Reads, allocate: Allocate) -> Assemble:
        if self._uniform is None:
            selections = self.select(samples, None)
            return read_selections(selections, samples.size, self.shape is None, reads, allocate)
        reader, shape, dtype, cast = self._uniform
        selection = reader.selection
        if self.by_row:
            rows = self._rows
            start = samples.rows + rows.start if rows.start else samples.rows
            selection = (AxisSelection(rows.axes, rows.length, start, *rows[3:]), *selection)
        buffer = allocate((samples.size, *shape), dtype)
        outputs = ((buffer.ravel(), cast),)
        reads.add(Read(self.table, reader.dtype, samples.size, samples.entries, selection, outputs))
        return functools.partial(tensor_of, buffer)

    @lazy
    def _uniform(self) -> tuple[FieldReader, tuple[int, ...], np.dtype[Any], Cast] | None:
        """Where every batch is one plain tensor, this is what `read_selections` would work out."""
        reader, (target, *_) = self._readers[0], self._readers[0].targets
        plain = reader.type == Numbers(TORCH_DTYPES.get(target.dtype, torch.qint8))
        if plain and self.shape is not None and self._reader_of is None:
            return reader, self.shape, target.dtype, target.casts[0]
        return None

    @lazy
    def row_reader(self) -> RowReader | None:
        reader = self._readers[0]
        plain = not self._moves and self._reader_of is None and not reader.selection
        as_stored = reader.dtype in TORCH_DTYPES and reader.type == Numbers(
            TORCH_DTYPES[reader.dtype]
        )
        if plain and as_stored and self.shape is not None:
            # C's `long long` equals `long` here, but torch takes only the second.
            same = NUMPY_DTYPES[TORCH_DTYPES[reader.dtype]].char == reader.dtype.char
            return self.table.row_reader(self.shape) if same else None
        return None

    def explain(self) -> str:
        stored, lines = self.stored, []
        counts = np.bincount(stored.arrays[:, ENCODING])
        for number, encoding in enumerate(stored.encodings[:_MOST_EXPLAINED]):
            entry = stored.first_with(number)
            others = f" and {counts[number] - 1:,} more" if counts[number] > 1 else ""
            cached = self.table.encoding(entry) != encoding
            text = stored.describe(entry, self.by_row and not cached)
            note = " Decoded once, into shared memory." if cached else ""
            lines.append(f"{stored.place(entry)}{others}: {text}{note}")
        if len(stored.encodings) > _MOST_EXPLAINED:
            lines.append(f"and {len(stored.encodings) - _MOST_EXPLAINED:,} more layouts.")
        if self.shape is None:
            lines.append("Shapes vary, so a batch holds a list.")
        return "\n    ".join(lines)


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
        if len(selections) > 1:  # text of different widths cannot share a buffer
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
    for table, reader, samples, slots, selection, _, scale_start in selections:
        places: PerSample = -1
        if ragged:
            places = starts[:-1] if slots is None else starts[slots]
        elif len(selections) > 1:
            places = slots * (size // count)
        outputs = _outputs(reader.targets, buffers, size)
        which = (samples.size, samples.entries)
        reads.add(Read(table, reader.dtype, *which, selection, outputs, places, scale_start))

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
                return Ragged(map(torch.Tensor.view, pieces, [(*each, *added) for each in shapes]))
            return Ragged(map(one, range(count)))
        except UnicodeDecodeError:
            raise _bad_text(first, one) from None

    return assemble


def _bad_text(selected: FieldSelection, sample: Callable[[int], Any]) -> TextError:
    rows = selected.samples.rows
    for slot, entry in enumerate(selected.samples.each_entry().tolist()):
        try:
            sample(slot)
        except UnicodeDecodeError as error:
            row = "" if rows is None else f" at row {rows[slot]}"
            return TextError(
                f"{selected.table.place(entry)} has text{row} that is not UTF-8 "
                f"({error.object[:40]!r}). Keep it raw with `Field(key, dtype=bytes)`."
            )
    raise AssertionError("some sample failed to decode")
