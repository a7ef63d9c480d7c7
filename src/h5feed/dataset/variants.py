"""Sorts a field's arrays by what it takes to read them, and checks that they go together."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout.selection import Factor, Selection, select, within_rows
from ..read.reads import Integers
from ..read.table import ENCODING, SHAPE, LayoutTable
from .fields import Field
from .values import Conversion, chosen_members, conversion_for, stacked_columns


class Variant(NamedTuple):
    """One way to read a record: a row, or a whole array."""

    dtype: np.dtype[Any]
    convert: Conversion
    factors: tuple[Factor, ...]
    shape: tuple[int, ...] | None  # None for records that are read whole, and differ

    def identity(self) -> Hashable:
        factors = [(*f[:4], None if f.points is None else f.points.tobytes()) for f in self.factors]
        return self.dtype, self.convert, tuple(factors), self.shape


@contextlib.contextmanager
def _blaming(table: LayoutTable, entry: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError) as error:
        kinds = (KeyError, IndexError, TypeError, ValueError)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"{table.place(entry)}: {error.args[0]}.") from None


def _names_members(index: Any) -> bool:
    names = index if isinstance(index, list) else [index]
    return bool(names) and all(isinstance(name, str) for name in names)


def _conversion(field: Field, stored: np.dtype[Any]) -> Conversion:
    if field.columns:
        convert = stacked_columns(stored, field.columns, field.dtype)
    elif _names_members(field.select):
        convert = chosen_members(stored, field.select, field.dtype)
    else:
        convert = conversion_for(stored, field.dtype)
    if field.pad not in (None, "edge") and not convert.holds(field.pad):
        raise ValueError(
            f"{stored if field.dtype is None else field.dtype} cannot hold `pad={field.pad}`. "
            'Choose another number or `dtype`, or "edge"'
        )
    return convert


def _conversions(field: Field, table: LayoutTable, entries: Integers) -> dict[int, Conversion]:
    """By encoding."""
    firsts = np.unique(table.arrays[entries, ENCODING], return_index=True)[1]
    conversions: dict[int, Conversion] = {}
    for entry in np.sort(entries[firsts]).tolist():
        with _blaming(table, entry):
            convert = _conversion(field, table.encoding(entry).dtype)
        if convert.outcome != next(iter(conversions.values()), convert).outcome:
            raise ValueError(
                f"{table.place(entry)} has dtype {table.encoding(entry).dtype}, but "
                f"{table.place(entries[0])} has {table.encoding(entries[0]).dtype}. Cast them to "
                "one, as "
                "in `Field(key, dtype='f4')`."
            )
        conversions[int(table.arrays[entry, ENCODING])] = convert
    return conversions


def _distinct(rows: Integers) -> tuple[Integers, Integers]:
    """The first of each kind of row, and each row's kind."""
    if (rows == rows[0]).all():
        return np.zeros(1, np.int64), np.zeros(len(rows), np.int64)
    packed = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
    return np.unique(packed, return_index=True, return_inverse=True)[1:]


def sort_out(
    field: Field, table: LayoutTable, entries: Integers, by_row: bool
) -> tuple[list[Variant], NDArray[np.int32] | None]:
    """The variants among `entries` and, if there are several, the variant of each entry."""
    conversions = _conversions(field, table, entries)
    encodings = table.arrays[entries, ENCODING]
    shapes = table.arrays[entries, SHAPE + by_row :]
    selects = field.select is not None and not _names_members(field.select)
    ranks = {table.encodings[encoding].ndim for encoding in conversions}
    differ = not selects and (len(ranks) > 1 or bool((shapes != shapes[0]).any()))
    firsts, kinds = _distinct(
        encodings[:, None] if differ else np.column_stack([encodings, shapes])
    )

    variants: dict[Hashable, tuple[int, Variant]] = {}
    numbers = []
    for entry in entries[firsts].tolist():
        selection = Selection((), table.shape(entry)[by_row:])
        if selects:
            with _blaming(table, entry):
                selection = select(field.select, selection.shape)
        variant = Variant(
            table.encoding(entry).dtype,
            conversions[int(table.arrays[entry, ENCODING])],
            (within_rows(selection) if by_row else selection).factors,
            None if differ else selection.shape,
        )
        numbers.append(variants.setdefault(variant.identity(), (len(variants), variant))[0])
    distinct = [variant for _, variant in variants.values()]
    if len(distinct) == 1:
        return distinct, None
    of_entry = np.zeros(len(table), np.int32)
    of_entry[entries] = np.array(numbers)[kinds]
    return distinct, of_entry
