"""Groups a field's arrays by how they are read, and checks that they can share a batch."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout.selection import Integers, Selected, Selection, select
from ..read.table import ENCODING, SHAPE, LayoutTable
from .field_types import FieldType, Target, chosen_members, stacked_columns, type_for
from .fields import Field


class FieldReader(NamedTuple):
    """How a field reads a row or an item, from those of its arrays that are alike."""

    dtype: np.dtype[Any]  # as stored
    ndim: int
    type: FieldType
    targets: list[Target]
    selection: Selection  # what `Field.select` picks, on the array's axes
    shape: tuple[int, ...] | None  # None where each array's own shape applies

    def identity(self) -> Hashable:
        axes = [(*a[:4], None if a.points is None else a.points.tobytes()) for a in self.selection]
        return self.dtype, self.ndim, self.type, tuple(axes), self.shape


@contextlib.contextmanager
def error_context(table: LayoutTable, entry: int) -> Iterator[None]:
    """Puts the file and the key before the message of an error."""
    try:
        yield
    except (TypeError, ValueError, LookupError) as error:
        kinds = (KeyError, IndexError, TypeError, ValueError)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"{table.place(entry)}: {error.args[0]}.") from None


def _names_members(index: Any) -> bool:
    names = index if isinstance(index, list) else [index]
    return bool(names) and all(isinstance(name, str) for name in names)


def _type(field: Field, stored: np.dtype[Any]) -> FieldType:
    if field.columns:
        kind = stacked_columns(stored, field.columns, field.dtype)
    elif _names_members(field.select):
        kind = chosen_members(stored, field.select, field.dtype)
    else:
        kind = type_for(stored, field.dtype)
    if field.pad not in (None, "edge") and not kind.holds(field.pad):
        raise ValueError(
            f"{stored if field.dtype is None else field.dtype} cannot hold `pad={field.pad}`. "
            'Choose another number or `dtype`, or "edge"'
        )
    return kind


def _types(field: Field, table: LayoutTable, entries: Integers) -> dict[int, FieldType]:
    """The type for each encoding that the entries have."""
    firsts = np.unique(table.arrays[entries, ENCODING], return_index=True)[1]
    types: dict[int, FieldType] = {}
    for entry in np.sort(entries[firsts]).tolist():
        with error_context(table, entry):
            kind = _type(field, table.encoding(entry).dtype)
        if kind.outcome != next(iter(types.values()), kind).outcome:
            raise ValueError(
                f"{table.place(entry)} has dtype {table.encoding(entry).dtype}, but "
                f"{table.place(entries[0])} has {table.encoding(entries[0]).dtype}. Cast them to "
                "one, as in `Field(key, dtype='f4')`."
            )
        types[int(table.arrays[entry, ENCODING])] = kind
    return types


def _distinct(rows: Integers) -> tuple[Integers, Integers]:
    """The first of each kind of row, and each row's kind."""
    if (rows == rows[0]).all():
        return np.zeros(1, np.int64), np.zeros(len(rows), np.int64)
    packed = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
    return np.unique(packed, return_index=True, return_inverse=True)[1:]


def make_readers(
    field: Field, table: LayoutTable, entries: Integers, by_row: bool
) -> tuple[list[FieldReader], NDArray[np.int32] | None]:
    """The readers that `entries` need and, if there are several, the number of each one's."""
    types = _types(field, table, entries)
    encodings = table.arrays[entries, ENCODING]
    shapes = table.arrays[entries, SHAPE + by_row :]
    selects = field.select is not None and not _names_members(field.select)
    ranks = {table.encodings[encoding].ndim for encoding in types}
    differ = not selects and (len(ranks) > 1 or bool((shapes != shapes[0]).any()))
    firsts, kinds = _distinct(
        encodings[:, None] if differ else np.column_stack([encodings, shapes])
    )

    readers: dict[Hashable, tuple[int, FieldReader]] = {}
    numbers, fill = [], None if field.pad == "edge" else field.pad
    targets = {n: kind.targets(table.encodings[n].dtype, fill) for n, kind in types.items()}
    for entry in entries[firsts].tolist():
        number = int(table.arrays[entry, ENCODING])
        selected = Selected((), table.shape(entry)[by_row:])
        if selects:
            with error_context(table, entry):
                selected = select(field.select, selected.shape)
        selection = [a._replace(axes=tuple(n + by_row for n in a.axes)) for a in selected.selection]
        encoding, shape = table.encodings[number], None if differ else selected.shape
        reader = FieldReader(
            encoding.dtype, encoding.ndim, types[number], targets[number], (*selection,), shape
        )
        numbers.append(readers.setdefault(reader.identity(), (len(readers), reader))[0])
    distinct = [reader for _, reader in readers.values()]
    if len(distinct) == 1:
        return distinct, None
    of_entry = np.zeros(len(table), np.int32)
    of_entry[entries] = np.array(numbers)[kinds]
    return distinct, of_entry
