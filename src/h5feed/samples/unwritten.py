"""Finds the last rows of arrays that were allocated at full size, and whose writer stopped early.

HDF5 gives zeros for them. It knows which chunks were never written, but not how much of a
contiguous array or of one chunk was. So there, rows that hold only zeros count as unwritten too.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import quoted
from ..layout.layout import Storage, resized
from ..layout.selection import AxisSelection
from ..read.reads import read_into
from ..read.table import Table
from .axes import SampleAxes

_MOST_READ_BYTES = 64 << 20


class Tail(NamedTuple):
    """Rows at the end of one entry's arrays that no field has any data in."""

    entry: int
    axis: int  # among the sample axes
    start: int
    # For each field that was left unwritten with no fill value set, the row from which it was.
    written: dict[SampleAxes, int]

    def error(self) -> ValueError:
        first, *others = self.written
        length = first.table.shape(self.entry)[first.along_in(self.entry)[self.axis]]
        names = dict.fromkeys(quoted(each.table.keys[self.entry]) for each in others)
        also = f", in {' and '.join(names)} either" * bool(names)
        return ValueError(
            f"{first.table.place(self.entry)}: the last {length - self.start:,} of its {length:,} "
            f"rows were never written{also}, and would be read as zeros. Its writer may have "
            'stopped early. Leave them out with `lengths="shortest"`, which rules out '
            "`across_files`, or accept them with `Field(key, default=0)`."
        )


def _is_zero(values: Any) -> bool:
    if values.dtype.names:
        return all(_is_zero(values[name]) for name in values.dtype.names)
    if values.dtype.hasobject:
        return not any(each if isinstance(each, bytes) else np.size(each) for each in values.flat)
    return not np.frombuffer(values.tobytes(), np.uint8).any()


def _holds_data(field: SampleAxes, entry: int, axis: int, start: int, stop: int) -> bool:
    """Of a long stretch, only the first and the last rows are read."""
    table, shape = field.table, field.table.shape(entry)
    encoding = table.encoding(entry)
    if start >= stop or encoding.storage == Storage.DERIVED:
        return start < stop
    size = math.prod(shape) // shape[axis]
    most = max(_MOST_READ_BYTES // max(size * encoding.itemsize, 1), 1)
    for first, count in dict.fromkeys(
        [(stop - 1, 1), (start, most), (max(stop - most, start), most)]
    ):
        values = np.empty(min(count, stop - first) * size, encoding.dtype)
        read_into(table, entry, (AxisSelection((axis,), min(count, stop - first), first),), values)
        if not _is_zero(values):
            return True
    return False


def _tail(fields: Sequence[SampleAxes], entry: int, number: int) -> Tail | None:
    axes = {field: field.along_in(entry)[number] for field in fields}
    stops, written = {}, {}
    for field, axis in axes.items():
        encoding, shape = field.table.encoding(entry), field.table.shape(entry)
        stops[field] = (encoding.written or shape)[axis]
        if stops[field] < shape[axis] and not encoding.fill_is_set:
            written[field] = stops[field]
    for start in sorted(set(written.values())):
        if not any(_holds_data(each, entry, axes[each], start, stops[each]) for each in fields):
            return Tail(entry, number, start, written)
    return None


def find_tails(fields: Sequence[SampleAxes]) -> list[Tail]:
    suspects: set[int] = set()
    for table in (field.table for field in fields):
        unset = np.array([bool(each.written) and not each.fill_is_set for each in table.encodings])
        if unset.any():
            suspects.update(np.flatnonzero(unset[table.encoding_numbers]).tolist())
    tails = []
    for entry in sorted(suspects):
        present = [x for x in fields if x.table.absent is None or not x.table.absent[entry]]
        for number in range(max((field.count for field in present), default=0)):
            tails.append(_tail([each for each in present if each.count > number], entry, number))
    return [tail for tail in tails if tail]


def _resized(table: Table, fill: Any) -> Table:
    """Derived arrays with the same values, but with `fill` in those that were never written."""
    whole = (2**62,) * table.shapes.shape[1]
    encodings = [
        resized(each, each.written if each.written and not each.fill_is_set else whole, fill)
        for each in table.encodings
    ]
    return table.derive(encodings)


def without_tails(field: SampleAxes, tails: Sequence[Tail]) -> Table:
    """The field's table, with shorter arrays."""
    table, cuts = field.table, []
    for entry, number, start, written in tails:
        if number < field.count and (table.absent is None or not table.absent[entry]):
            cuts.append((entry, field.along_in(entry)[number], written.get(field, start)))
    for entry, axis, _ in cuts:
        own = table.encoding(entry)
        # Only the length of the outermost axis says nothing about where the elements lie.
        if axis or own.fortran or own.zipped or own.has_crc or own.storage == Storage.VIRTUAL:
            table = _resized(table, None)
            break
    shapes = table.shapes.copy()
    for entry, axis, length in cuts:
        shapes[entry, axis] = min(shapes[entry, axis], length)
    return table.edited(slice(None), shapes=shapes)


def with_fill(table: Table, default: Any) -> Table:
    """Puts a default that is a single number in place of the zeros."""
    if not isinstance(default, numbers.Real) or not default:
        return table
    for number, dtype in enumerate(each.decoded_dtype for each in table.encodings):
        with np.errstate(all="ignore"):
            fits = dtype.kind in "fc" or (
                dtype.kind in "biu" and np.array(default).astype(dtype) == default
            )
        if not fits:
            raise ValueError(
                f"{table.place(table.first_with(number))} has rows that were never written, and "
                f"{dtype} cannot hold `default={default}` in them. Choose a number that it can."
            )
    return _resized(table, default)
