"""The field that reads from a table with an array for each entry. Its cut says which part."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..batch.memory import NUMPY_DTYPES, TORCH_DTYPES, Allocate, tensor_of
from ..fields.options import Field
from ..fields.stacks import Assemble
from ..fields.types import Numbers, Target
from ..fields.variants import FieldReader, make_readers
from ..layout.selection import Integers, groups
from ..read.preload import KeptTable
from ..read.ragged import Runs
from ..read.read import Read
from ..read.reads import Reads
from ..read.table import RowReader, Table
from ..samples.index import Index, Samples
from ..storage.fork import lazy
from .across import split_at_entries
from .bound_fields import BoundField
from .cuts import Cut
from .selections import FieldSelection, Split, read_selections

_MOST_EXPLAINED = 4


class ArrayField(BoundField):
    def __init__(self, field: Field, stored: Table, cut: Cut, index: Index) -> None:
        self.stored, self.cut, self.reads_first = stored, cut, -1 in cut.window
        self._kept: KeptTable | None = None  # if set, it is read instead
        self._moves, used = field.moves, self._used(index)
        self._readers, self._reader_of = make_readers(field, self._tables[1], used, cut)

        first = self._readers[0]
        self.outcome, self.shape = first.type.outcome, None
        alike = first.shape is not None and all(each.shape == first.shape for each in self._readers)
        if alike and first.shape is not None and -1 not in cut.window:
            self.shape = cut.window + first.shape
        self.ragged = self.shape is None or first.type.ragged
        self.sample_bytes = self._bytes(first, self.shape)
        if cut.across and (not alike or len({each.geometry() for each in self._readers}) > 1):
            raise ValueError(
                f"{stored.place(used[0])} and its like in other files or groups differ in the "
                "shape of a row, or in the order of its axes or genes, so no window or shift can "
                "continue from one to the next. Drop `across_files`."
            )

    def _used(self, index: Index) -> Integers:
        """The entries whose arrays may be read."""
        used, absent = index.used_entries(), self.stored.absent
        if absent is None:
            return used
        return np.flatnonzero(~absent) if absent[used].all() else used[~absent[used]]

    @property
    def value_shape(self) -> tuple[int, ...] | None:
        """`shape`, with the axes that `columns` or an array-valued member add."""
        return None if self.shape is None else self.shape + self._readers[0].targets[0].shape

    @property
    def kept(self) -> KeptTable | None:
        return self._kept

    def _bytes(self, reader: FieldReader, shape: tuple[int, ...] | None) -> int:
        element = sum(each.dtype.itemsize * math.prod(each.shape) for each in reader.targets)
        if shape is not None and -1 not in shape:
            return element * math.prod(shape)
        if self.cut.size:
            return element * math.prod(reader.shape or ())
        # The mean size of a row or item. For variable-length values, that of the file stands in.
        table, axes = self._tables[1], self.cut.axes
        elements = table.shapes.clip(1).prod(axis=1, dtype=float).sum()
        rows = axes.extents().clip(1).prod(axis=1, dtype=float).sum() if axes else len(table)
        units = table.encodings[0].itemsize if table.encodings[0].bytewise else 1
        return int(element * elements / rows / units) * abs(math.prod(self.cut.window))

    def keep(self, kept: KeptTable) -> None:
        self._kept = kept
        del self._tables

    @lazy
    def _tables(self) -> tuple[Table, Table]:
        """The field's own table, and the one that its cut makes of that."""
        table = self._kept.table if self._kept else self.stored
        return table, self.cut.table(table)

    @property
    def table(self) -> Table:
        return self._tables[0]

    @property
    def needs_python(self) -> bool:
        return self.falls_back or self._tables[1].has_objects

    @property
    def takes_rounds(self) -> bool:
        return self.reads_first or not self._tables[1].native

    @property
    def falls_back(self) -> bool:
        return not all(table.encoding(n).native for table, n in self.table.stored_encodings())

    def select(
        self, samples: Samples, slots: Integers | None, runs: Runs | None
    ) -> list[FieldSelection]:
        if self._reader_of is None or not samples.size:
            return [self._select(self._readers[0], samples, slots, runs)]
        return [
            self._select(
                self._readers[number],
                samples.take(these),
                these if slots is None else slots[these],
                runs and runs.take(these),
            )
            for number, these in groups(self._reader_of[samples.each_entry()])
        ]

    def _select(
        self, reader: FieldReader, samples: Samples, slots: Integers | None, runs: Runs | None
    ) -> FieldSelection:
        placed = self.cut.place(self._tables[1], reader.axes.along, reader.selection, samples, runs)
        window = (placed[2][0].length,) if -1 in self.cut.window else self.cut.window
        shape = self._shape(reader, samples.entries, samples.size, window)
        return FieldSelection(*placed, reader, samples, slots, shape, self._split(self._readers))

    def _shape(
        self, reader: FieldReader, entries: Any, count: int, window: tuple[Any, ...]
    ) -> tuple[int, ...] | Integers:
        """The shape of so many samples from these entries, as in `FieldSelection`."""
        rest: Any = reader.shape
        if rest is None:
            rest = (self._tables[1].shapes[entries, axis] for axis in reader.axes.rest)
        elif not window or isinstance(window[0], int):
            return (*window, *rest)
        shapes = np.empty(
            (count, len(window) + len(reader.axes.rest if reader.shape is None else reader.shape)),
            np.int64,
        )
        for axis, lengths in enumerate((*window, *rest)):
            shapes[:, axis] = lengths
        return shapes

    def _split(self, readers: Sequence[FieldReader]) -> Split | None:
        return functools.partial(self._pieces, readers) if self.cut.across else None

    def _pieces(
        self, readers: Sequence[FieldReader], read: Read, size: int
    ) -> Iterator[tuple[FieldReader, Read]]:
        assert self.cut.across and self.cut.across.starts is not None
        along, starts = readers[0].axes.along[-1], self.cut.across.starts
        for piece in split_at_entries(read, along, starts, size):
            if self._reader_of is None:
                yield readers[0], piece
                continue
            for number, these in groups(self._reader_of[np.broadcast_to(piece.arrays, piece.size)]):
                yield readers[number], piece.take(these)

    def read(self, samples: Samples, reads: Reads, allocate: Allocate) -> Assemble:
        if self._only_target is None:
            selections = self.select(samples, None, None)
            return read_selections(selections, samples.size, self.shape is None, reads, allocate)
        reader, (dtype, shape, (cast,), _) = self._readers[0], self._only_target
        table, arrays, selection = self.cut.place(
            self._tables[1], reader.axes.along, reader.selection, samples, None
        )
        buffer = allocate((samples.size, *shape), dtype)
        reads.add(
            Read(table, reader.dtype, samples.size, arrays, selection, ((buffer.ravel(), cast),))
        )
        return functools.partial(tensor_of, buffer)

    @lazy
    def _only_target(self) -> Target | None:
        """If each batch is one buffer that becomes a tensor as it is, its target, with the shape of
        a sample. Small rows are much faster when that is not worked out for every batch."""
        kind, target = self._readers[0].type, self._readers[0].targets[0]
        plain = isinstance(kind, Numbers) and not kind.columns and kind.dtype in NUMPY_DTYPES
        if plain and self.shape is not None and self._reader_of is None and not self.cut.across:
            return target._replace(shape=self.shape)
        return None

    @lazy
    def row_reader(self) -> RowReader | None:
        reader, target = self._readers[0], self._only_target
        if (
            not target
            or self.default
            or self._moves
            or reader.selection
            or reader.axes.along not in ((), (0,))
        ):
            return None
        # C's `long long` equals `long` here, but torch takes only the second.
        as_stored = reader.dtype == target.dtype and reader.dtype.char == target.dtype.char
        as_stored &= target.casts[0].unpacked_in is None
        return (
            self.table.row_reader(target.shape)
            if as_stored and reader.dtype in TORCH_DTYPES
            else None
        )

    def explain(self) -> str:
        stored, lines = self.stored, []
        counts = np.bincount(stored.encoding_numbers)
        for number, encoding in enumerate(stored.encodings[:_MOST_EXPLAINED]):
            entry = stored.first_with(number)
            others = f" and {counts[number] - 1:,} more" if counts[number] > 1 else ""
            cached = (
                self.table.encoding(entry) != encoding or self.table.sources is not stored.sources
            )
            by_row = self.cut.axes and not self.cut.size and self.cut.axes.along[number] == (0,)
            text = stored.describe(entry, bool(by_row) and not cached)
            note = " Decoded once, into shared memory." if cached else ""
            lines.append(f"{stored.place(entry)}{others}: {text}{note}")
        if len(stored.encodings) > _MOST_EXPLAINED:
            lines.append(f"and {len(stored.encodings) - _MOST_EXPLAINED:,} more layouts.")
        if self.shape is None:
            lines.append("Shapes vary, so a batch holds a list.")
        return "\n    ".join(lines)
