"""The feed that reads: rows, windows or whole arrays, from a table with an array for each entry."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from ..errors import TextError
from ..files.fork import lazy
from ..layout import advice
from ..read.preload import Decoded
from ..read.reads import Integers, Reading, explain, groups
from ..read.table import ENCODING, SHAPE, LayoutTable, RecordReader
from .feeds import Feed, Finish
from .fields import Field
from .memory import Allocate, private
from .positions import At, Items, Rows
from .stacks import Ragged, Stack, merge
from .values import Numbers, Padding
from .variants import Variant, sort_out

_MOST_EXPLAINED = 4
_SMALL_BYTES = 1024


class ArrayFeed(Feed):
    def __init__(self, field: Field, stored: LayoutTable, positions: Items | Rows) -> None:
        self.stored = stored
        self.decoded: Decoded | None = None  # if set, it is read instead
        self._positions = positions if isinstance(positions, Rows) and not field.whole else None
        self.by_row = self._positions is not None
        self._window = () if field.window is None else (len(field.window),)
        self._steps = np.array(field.window or [0], np.int64) + field.shift
        self._moves, self._pad = field.moves, field.pad
        # IndexEntries with no rows are never read, so their dtypes and shapes do not matter.
        used = np.arange(len(stored))
        if isinstance(positions, Rows) and positions.lengths.any():
            used = np.flatnonzero(positions.lengths)
        self._variants, self._variant_of = sort_out(field, stored, used, self.by_row)

        first = self._variants[0]
        self.outcome = first.convert.outcome
        self.shape = None
        if first.shape is not None and all(each.shape == first.shape for each in self._variants):
            self.shape = self._window + first.shape
        self._direct = all(each.convert.keeps(each.dtype) for each in self._variants)
        size = _SMALL_BYTES if self.shape is None else math.prod(self.shape) * first.dtype.itemsize
        self._casts = (
            not self._direct and isinstance(first.convert, Numbers) and size >= _SMALL_BYTES
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_records"}

    @property
    def table(self) -> LayoutTable:
        return self.decoded.table if self.decoded else self.stored

    @property
    def busy(self) -> bool:
        return self._casts or not self.table.native

    @property
    def ragged(self) -> bool:
        return self.shape is None or self._variants[0].convert.ragged

    @property
    def buffer_kind(self) -> Hashable:
        """Feeds that agree on this, and not on None, can `fill` one `buffer` between them."""
        variant = self._variants[0]
        simple = self._variant_of is None and self._pad in (None, "edge") and not self.ragged
        if simple and isinstance(variant.convert, Numbers):
            return variant.dtype, variant.convert, self.shape
        return None

    def buffer(self, count: int, allocate: Allocate) -> tuple[NDArray[Any], Finish]:
        variant = self._variants[0]
        raw = self._raw(variant, count, allocate)
        return raw, lambda: variant.convert(raw, allocate)

    def fill(self, at: At, reading: Reading, raw: NDArray[Any], slots: Integers) -> None:
        self._add(self._variants[0], at, reading, raw, slots)

    def _raw(self, variant: Variant, count: int, allocate: Allocate) -> NDArray[Any]:
        assert variant.shape is not None
        shape = (count, *self._window, *variant.shape)
        return (allocate if self._direct else private)(shape, variant.dtype)

    def _add(
        self, variant: Variant, at: At, reading: Reading, raw: NDArray[Any], slots: Integers | None
    ) -> Padding:
        if self._positions is None:
            reading.add(self.table, at.each_entry(), None, variant.factors, raw, slots)
            return None
        if not self._moves:
            reading.add(self.table, at.entries, at.rows, variant.factors, raw, slots)
            return None
        rows, outside = self._positions.inside(at, self._steps)
        steps = len(self._steps)
        entries = at.entries if len(at.entries) == 1 else at.entries.repeat(steps)
        if slots is not None:
            slots = (slots[:, None] * steps + np.arange(steps)).ravel()
        records = raw.reshape(len(raw) * steps, *raw.shape[1 + len(self._window) :])
        reading.add(self.table, entries, rows.ravel(), variant.factors, records, slots)
        if self._pad in (None, "edge") or not outside.any():
            return None
        return outside.reshape(at.size, *self._window), self._pad

    def _request(self, variant: Variant, at: At, reading: Reading, allocate: Allocate) -> Finish:
        raw = self._raw(variant, at.size, allocate)
        padding = self._add(variant, at, reading, raw, None)

        def finish() -> Stack:
            try:
                return variant.convert(raw, allocate, padding)
            except UnicodeDecodeError:
                raise self._bad_text(variant, at, raw) from None

        return finish

    def _bad_text(self, variant: Variant, at: At, raw: NDArray[Any]) -> TextError:
        for i, entry in enumerate(at.each_entry().tolist()):
            try:
                variant.convert(raw[i : i + 1], private)
            except UnicodeDecodeError as error:
                row = "" if at.rows is None else f" at row {at.rows[i]}"
                return TextError(
                    f"{self.table.place(entry)} has text{row} that is not UTF-8 "
                    f"({error.object[:40]!r}). Keep it raw with `Field(key, dtype=bytes)`."
                )
        raise AssertionError("some sample failed to decode")

    def request(self, at: At, reading: Reading, allocate: Allocate) -> Finish:
        first = self._variants[0]
        if self.shape is not None and (self._variant_of is None or not at.size):
            return self._request(first, at, reading, allocate)
        whole_records = self._variant_of is None and first.shape is None and not self._moves
        if whole_records and self.table.native and self._is_plain_numbers(first):
            return self._request_flat(first, at, reading, allocate)
        pieces = [
            (slots, self._request(variant, at.subset(slots), reading, private))
            for variant, slots in self._groups(at.each_entry())
        ]
        ragged = self.shape is None
        return lambda: merge([(slots, finish()) for slots, finish in pieces], ragged, allocate)

    @staticmethod
    def _is_plain_numbers(variant: Variant) -> bool:
        return isinstance(variant.convert, Numbers) and not variant.convert.columns

    def _shapes(self, entries: Integers) -> list[tuple[int, ...]]:
        """Each entry's record, as it is stored."""
        table = self.table
        start = SHAPE + self.by_row
        stops = [SHAPE + encoding.ndim for encoding in table.encodings]
        return [tuple(row[start : stops[row[ENCODING]]]) for row in table.arrays[entries].tolist()]

    def _groups(self, entries: Integers) -> Iterator[tuple[Variant, Integers]]:
        labels = (
            np.zeros(len(entries), int) if self._variant_of is None else self._variant_of[entries]
        )
        for number, slots in groups(labels):
            variant = self._variants[number]
            if variant.shape is not None:
                yield variant, slots
                continue
            by_shape: dict[tuple[int, ...], list[int]] = {}
            for slot, shape in zip(slots.tolist(), self._shapes(entries[slots]), strict=True):
                by_shape.setdefault(shape, []).append(slot)
            for shape, alike in by_shape.items():
                yield variant._replace(shape=shape), np.array(alike, np.int64)

    def _request_flat(
        self, variant: Variant, at: At, reading: Reading, allocate: Allocate
    ) -> Finish:
        """Records of many shapes, end to end in one buffer."""
        entries = at.each_entry()
        shapes = self._shapes(entries)
        sizes = list(map(math.prod, shapes))
        bounds = np.cumsum([0, *sizes]) * variant.dtype.itemsize
        raw = (allocate if self._direct else private)((sum(sizes),), variant.dtype)
        rows = at.rows if self.by_row else None
        reading.add_native(self.table, entries, rows, (), raw, bounds[:-1])

        def finish() -> Stack:
            flat = variant.convert(raw, allocate)
            assert isinstance(flat, torch.Tensor)
            return Ragged(map(torch.Tensor.view, flat.split_with_sizes(sizes), shapes))

        return finish

    @lazy
    def _records(self) -> RecordReader | None:
        simple = self._direct and not self._moves and self._variant_of is None
        if simple and self.shape is not None and not self._variants[0].factors:
            return self.table.record_reader(self.shape)
        return None

    def one(self, entry: int, row: int | None) -> Any:
        records = self._records
        if records is None:
            return super().one(entry, row)
        try:
            return torch.from_numpy(records(entry, row if row and self.by_row else 0))
        except _core.Fault as fault:
            raise explain(fault, self.table) from None

    def explain(self) -> str:
        stored, lines = self.stored, []
        counts = np.bincount(stored.arrays[:, ENCODING])
        for number, encoding in enumerate(stored.encodings[:_MOST_EXPLAINED]):
            entry = stored.first_with(number)
            others = f" and {counts[number] - 1:,} more" if counts[number] > 1 else ""
            cached = self.table.encodings[number] != encoding
            text = advice.describe(encoding, stored.shape(entry), self.by_row and not cached)
            note = " Decoded once, into shared memory." if cached else ""
            lines.append(f"{stored.place(entry)}{others}: {text}{note}")
        if len(stored.encodings) > _MOST_EXPLAINED:
            lines.append(f"and {len(stored.encodings) - _MOST_EXPLAINED:,} more layouts.")
        if self.shape is None:
            lines.append("Shapes vary, so a batch holds a list.")
        return "\n    ".join(lines)
