"""A field's plan: all that is known of it at construction, so that a batch has only to apply it."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import name_of, quoted, some
from ..read.preload import KeptTable
from ..read.ragged import flat_table
from ..read.table import RowReader, Table
from ..samples.index import Footprint, Samples
from ..storage.fork import Lazy, lazy
from ..tensors import NUMPY_DTYPES
from ..transforms.passes import BoundTransform
from .meaning import ArrayOfField
from .stacks import Stack
from .types import FieldType, Numbers, describe_type
from .variants import Variant

_MOST_EXPLAINED = 4
_WORDS: dict[Hashable, str] = {"name": "str", "row": "int64", "mask": "bool"}


class Values(abc.ABC):
    """Supplies a field from memory, where no file does."""

    value_type: Hashable  # equal for fields whose values are of one kind and dtype
    shape: tuple[int, ...] | None = ()  # None where it varies
    ragged = False  # whether a batch holds a list of the values

    @abc.abstractmethod
    def take(self, samples: Samples) -> Stack: ...

    @abc.abstractmethod
    def explain(self) -> str: ...


@dataclass(frozen=True, eq=False)
class Reading(Lazy):
    """How a field is read from files: locate, select and copy, and then any transforms in
    Python."""

    array: ArrayOfField
    footprint: Footprint
    variants: tuple[Variant, ...]
    variant_of: (
        NDArray[np.int32] | None
    )  # for each entry, or -1 if it has no array; None for the first
    transforms: tuple[BoundTransform, ...] = ()
    compiled: int = 0  # so many of them are among the variants' steps
    measures: bool = False  # whether the next is `len`, which the selection answers
    shape: tuple[int, ...] | None = None  # after the read; -1 is a length that each batch has anew
    kept: KeptTable | None = None  # if it is set, it is read in place of the files

    @property
    def stored(self) -> Table:
        return self.array.table

    @property
    def table(self) -> Table:
        return self.kept.table if self.kept else self.stored

    @lazy
    def selected(self) -> Table:
        """The table that the selections are on, which has an array for each entry too."""
        return selected_table(self.table, self.footprint)

    @property
    def in_python(self) -> tuple[BoundTransform, ...]:
        return self.transforms[self.compiled + self.measures :]

    @property
    def is_final(self) -> bool:
        """Whether nothing is left to do after the read."""
        return self.compiled == len(self.transforms)

    @property
    def falls_back(self) -> bool:
        """Whether h5py or NumPy reads any of it."""
        return not all(table.encoding(n).native for table, n in self.table.stored_encodings())

    @property
    def needs_python(self) -> bool:
        """Whether reading it runs Python, which then deserves a thread of its own."""
        return self.falls_back or self.selected.needs_python

    @lazy
    def row_reader(self) -> RowReader | None:
        """For small contiguous rows and items as they are stored, one `pread` beats any plan."""
        (variant, *others), use = self.variants, self.footprint.use
        is_plain = not (
            others or self.transforms or variant.selection or self.variant_of is not None
        )
        is_row = use is None or (self.footprint.is_one_row and variant.roles.along == (0,))
        if (
            not is_plain
            or not is_row
            or self.shape is None
            or not isinstance(variant.type, Numbers)
        ):
            return None
        (target,) = variant.targets
        # C's `long long` equals `long` here, but torch takes only the second.
        as_stored = variant.dtype == target.dtype and variant.dtype.char == target.dtype.char
        as_stored &= target.casts[0].unpacked_in is None and variant.type.dtype in NUMPY_DTYPES
        return self.table.row_reader(self.shape) if as_stored and not target.columns else None

    def explain(self) -> str:
        stored, use, lines = self.stored, self.footprint.use, []
        counts = np.bincount(stored.encoding_numbers)
        for number, encoding in enumerate(stored.encodings[:_MOST_EXPLAINED]):
            entry = stored.first_with(number)
            others = f" and {counts[number] - 1:,} more" if counts[number] > 1 else ""
            cached = (
                self.table.encoding(entry) != encoding or self.table.sources is not stored.sources
            )
            by_row = use and not self.footprint.box and use.axes.along[number] == (0,)
            text = stored.describe(entry, bool(by_row) and not cached)
            note = " Decoded once, into shared memory." if cached else ""
            lines.append(f"{stored.place(entry)}{others}: {text}{note}")
        if len(stored.encodings) > _MOST_EXPLAINED:
            lines.append(f"and {len(stored.encodings) - _MOST_EXPLAINED:,} more layouts.")
        return "\n    ".join(lines)

    def explain_transforms(self) -> Iterator[str]:
        def names(transforms: Sequence[BoundTransform]) -> str:
            return ", ".join(name_of(each.function) for each in transforms)

        if self.compiled:
            yield f"Compiled into the read: {names(self.transforms[: self.compiled])}."
        if self.measures:
            yield "`len` is answered without reading the values."
        if self.in_python:
            yield f"Applied to each sample after the read: {names(self.in_python)}."


def selected_table(table: Table, footprint: Footprint) -> Table:
    if -1 in footprint.window:
        return flat_table(table)
    return table if footprint.starts is None else _with_one_dtype(table)


def _widest(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """It keeps what their metadata says, such as which text is missing."""
    widest, metadata = np.result_type(*dtypes), dtypes[0].metadata
    return np.dtype(widest, metadata=dict(metadata)) if metadata else widest


def _with_one_dtype(table: Table) -> Table:
    """A window across files has one buffer. The core casts numbers into it, but nothing else."""
    dtypes = [encoding.decoded_dtype for encoding in table.encodings]
    if all(each == dtypes[0] for each in dtypes) or dtypes[0].kind not in "SUOV":
        return table
    common = np.dtype(h5py.string_dtype())
    if names := dtypes[0].names:
        if any(set(each.names or ()) != set(names) for each in dtypes):
            names = tuple(
                name for name in names if all(name in (each.names or ()) for each in dtypes)
            )
        members = [(name, _widest([each[name].base for each in dtypes])) for name in names]
        common = np.dtype([(name, dtype, dtypes[0][name].shape) for name, dtype in members])
    elif any(each.kind not in "SU" and not h5py.check_string_dtype(each) for each in dtypes):
        return table  # the field's own check names the files that disagree
    return table.converted([common] * len(dtypes))


class Joining(NamedTuple):
    """For fields that cannot be read straight into their places, and are joined afterwards."""

    parts: tuple[FieldPlan, ...]
    axis: int
    stacks: bool  # whether the axis is a new one
    transforms: tuple[BoundTransform, ...]


@dataclass(frozen=True, eq=False)
class FieldPlan:
    """The first three members are as in `Values`, for the field's final values."""

    value_type: Hashable
    shape: tuple[int, ...] | None
    ragged: bool
    reading: Reading | None = None
    values: Values | None = None  # for the samples that have no array to read
    shape_is_known: bool = True  # false where a function of the user's decides it
    sample_bytes: int = 0  # roughly what is read for one sample, on average
    beside: tuple[Reading, ...] = ()  # further arrays that are read into the same samples
    joining: Joining | None = None  # in place of a reading
    final_dtype: torch.dtype | None = None  # after built-in transforms that Python applies

    @property
    def readings(self) -> list[Reading]:
        inner = (
            [each for part in self.joining.parts for each in part.readings] if self.joining else []
        )
        return [self.reading, *self.beside] if self.reading else inner

    @classmethod
    def in_memory(cls, values: Values) -> FieldPlan:
        return cls(values.value_type, values.shape, values.ragged, values=values)

    def keeping(self, kept: Mapping[Table, KeptTable]) -> FieldPlan:
        if self.joining:
            parts = tuple(each.keeping(kept) for each in self.joining.parts)
            return replace(self, joining=self.joining._replace(parts=parts))
        if not any(each.stored in kept for each in self.readings):
            return self
        first, *beside = (replace(each, kept=kept.get(each.stored)) for each in self.readings)
        return replace(self, reading=first, beside=tuple(beside))

    def describe(self) -> str:
        """Its dtype and its shape in a sample, and its key."""
        kind, shape, reading = self.value_type, self.shape, self.reading
        keys = some([quoted(each.array.key) for each in self.readings], 4)
        origin = f", from {keys}" * bool(self.readings)
        if not self.shape_is_known:
            return f"whatever its transform gives{origin}"
        if reading and reading.is_final:
            kind, inner = describe_type(reading.variants[0].type)
            shape = None if shape is None or inner is None else shape + inner
        elif self.final_dtype:
            kind = self.final_dtype
        elif not isinstance(kind, str | torch.dtype | FieldType):
            kind = "compound"
        name = describe_type(kind)[0] if isinstance(kind, FieldType) else _WORDS.get(kind, kind)
        lengths = "of varying shape" if shape is None else str(shape).replace("-1", "varying")
        return f"{str(name).removeprefix('torch.')} {lengths}{origin}"

    def explain(self) -> str:
        if self.joining:
            names = ", ".join(name_of(each.function) for each in self.joining.transforms)
            lines = [each.explain() for each in self.joining.parts]
            return "\n    ".join(
                [
                    "These are joined after the read.",
                    *lines,
                    *[f"Applied after that: {names}."] * bool(names),
                ]
            )
        if self.reading is None:
            return self.values.explain() if self.values else ""
        lines = [each.explain() for each in self.readings]
        lines += ["Each is read straight into its place."] * bool(self.beside)
        lines += ["Shapes vary, so a batch holds a list."] * (self.shape is None)
        return "\n    ".join([*lines, *self.reading.explain_transforms()])
