"""A program is the plans of one dataset, or of several end to end, bound to the core once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..fields.plan import FieldPlan, Reading
from ..fields.types import Numbers
from ..fields.variants import Variant
from ..layout.selection import Integers, groups
from ..read.table import RowReader, Table
from ..samples.index import Index, Position, Samples, Use, describe_position
from ..scan.query import IndexEntries
from ..storage.fork import Lazy, lazy
from ..storage.staging import Staging
from ..storage.store import Store
from ..tensors import NUMPY_DTYPES, TORCH_DTYPES
from .direct import choose_direct
from .structure import Structure, paths


@dataclass(frozen=True, eq=False)
class DatasetPlan(Lazy):
    """All that a dataset knows about its files and its samples."""

    files: Store
    entries: IndexEntries
    index: Index
    structure: Structure
    fields: Sequence[FieldPlan]
    place: str  # the files, for a message
    draws: int = 0  # the random numbers that a sample needs
    stagings: tuple[Staging, ...] = ()
    numpy: bool = False  # whether samples hold arrays, and not tensors
    shares_draws: bool = False  # whether several fields use the same

    @lazy
    def readings(self) -> list[Reading]:
        return [each for field in self.fields for each in field.readings]

    @lazy
    def uses(self) -> list[Use]:
        return [each.footprint.use for each in self.readings if each.footprint.use]

    def describe(self, entry: int, position: Position) -> str:
        """A sample's file and position, for a message."""
        return f"{self.entries.place(entry)}, {describe_position(entry, position)}"


class _BoundPlan(NamedTuple):
    """A `Reading` as the core takes it. `FieldPlan` in cpp/program/program.h describes it."""

    dataset: int
    table: _core.Table
    ragged: _core.Table | None
    variants: Sequence[Variant]
    outputs: list[int]
    variant_of: NDArray[np.int32] | None
    starts: Integers | None
    direct: bool
    pads_episodes: bool


class ProgramField:
    """One field of all the datasets whose samples have the same structure."""

    def __init__(self, plans: dict[int, FieldPlan], in_tuple: bool, covers_all: bool) -> None:
        """`plans` are by the datasets' numbers, and `covers_all` says whether those are all."""
        self.plans, self.in_tuple = plans, in_tuple
        shapes = {plan.shape for plan in plans.values() if plan.shape_is_known}
        self.varies = len(shapes) > 1 or None in shapes  # whether samples differ in shape
        self.has_values = any(plan.values for plan in plans.values())
        self.readings = {n: plan.reading for n, plan in plans.items() if plan.reading}
        # What supplies all its samples, if that is in the memory of a single dataset.
        is_in_memory = covers_all and len(plans) == 1 and not self.readings
        self.only_values = plans[0].values if is_in_memory else None
        known: dict[Hashable, int] = {}
        # Each dataset's readings, with the number of the buffers that each variant goes to.
        self.outputs = [
            (
                n,
                reading,
                [known.setdefault(_output(n, reading, x), len(known)) for x in reading.variants],
            )
            for n in self.readings
            for reading in plans[n].readings
        ]
        # For each dataset that joins the field after the read: the program's fields for its parts.
        self.parts: dict[int, list[int]] = {n: [] for n, plan in plans.items() if plan.joining}
        # The buffers for one sample, if every batch has such buffers and needs nothing else.
        self.buffers: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self.is_tensor = False  # whether its only buffer becomes a tensor as it is
        is_final = all(each.is_final for each in self.readings.values()) and not self.parts
        if covers_all and len(known) == 1 and is_final and not self.has_values and not self.varies:
            variant, shape = self.readings[0].variants[0], shapes.pop() or ()
            if -1 not in shape and all(each.dtype in TORCH_DTYPES for each in variant.targets):
                self.buffers = [(shape + each.shape, each.dtype) for each in variant.targets]
            kind = variant.type.value_type
            # Lengths that `Pad` takes from the batch can end up on different axes in two datasets.
            is_even = -1 not in shape or len(plans) == 1
            self.is_tensor = is_even and isinstance(kind, Numbers) and kind.dtype in NUMPY_DTYPES


def _output(dataset: int, reading: Reading, variant: Variant) -> Hashable:
    """Equal for variants whose samples can share their buffers."""
    kind = variant.type.value_type if isinstance(variant.type.value_type, Numbers) else variant.type
    buffers = tuple((each.dtype, each.shape) for each in variant.targets)
    return None if reading.is_final else dataset, kind, buffers


class Program(Lazy):
    """The datasets' samples are numbered end to end."""

    def __init__(
        self, plans: Sequence[DatasetPlan], share: float = 1, scattered: bool = False
    ) -> None:
        """The other arguments say which of the samples are read, as in `choose_direct`."""
        self.plans, self._touched = plans, (share, scattered)
        self.firsts = np.cumsum([0, *(plan.index.length for plan in plans)])
        self.stagings = list(dict.fromkeys(each for plan in plans for each in plan.stagings))
        self.readings = [reading for plan in plans for reading in plan.readings]
        self.numpy = any(plan.numpy for plan in plans)
        self.draws = max(plan.draws for plan in plans)
        self.shares_draws = any(plan.shares_draws for plan in plans)
        self.runs_transforms = any(reading.in_python for reading in self.readings)
        # Roughly the memory that reading a sample takes, at most.
        self.sample_bytes = max(sum(x.sample_bytes for x in plan.fields) for plan in plans)

        members: dict[Structure, list[int]] = {}
        for number, plan in enumerate(plans):
            members.setdefault(plan.structure, []).append(number)
        self.fields: list[ProgramField] = []
        # For each structure: its datasets, and the place of its fields among all.
        self.structures: list[tuple[Structure, list[int], slice]] = []
        for structure, numbers in members.items():
            start = len(self.fields)
            for leaf, path in enumerate(paths(structure)):
                own = {number: plans[number].fields[leaf] for number in numbers}
                in_tuple = bool(path) and path[-1][0].kind is not dict
                self.fields.append(ProgramField(own, in_tuple, len(members) == 1))
            self.structures.append((structure, numbers, slice(start, len(self.fields))))
        self.tensors = [n for n, field in enumerate(self.fields) if field.is_tensor]
        self.others = [n for n, field in enumerate(self.fields) if not field.is_tensor]
        for field in self.fields:  # which grows, because parts may be joined too
            for number, numbers in field.parts.items():
                joining = field.plans[number].joining
                for part in joining.parts if joining else ():
                    numbers.append(len(self.fields))
                    self.fields.append(ProgramField({number: part}, False, False))
                self.runs_transforms = True
        # Whether a batch may hold a list, which `default_collate` would fail on.
        self.ragged = any(
            field.varies or any(x.ragged for x in field.plans.values()) for field in self.fields
        )
        # By the core's labels: each variant, with the numbers of its field, dataset and output.
        self.variants = [
            (variant, number, dataset, output)
            for number, field in enumerate(self.fields)
            for dataset, reading, outputs in field.outputs
            for variant, output in zip(reading.variants, outputs, strict=True)
        ]

    @lazy
    def direct(self) -> set[Reading]:
        return choose_direct(self.readings, *self._touched)

    @lazy
    def row_readers(self) -> list[tuple[RowReader, bool]] | None:
        """If every field has one: that, and whether it takes a row and not a whole array."""
        (plan,) = self.plans
        found = [(reader, bool(x.footprint.use)) for x in self.readings if (reader := x.row_reader)]
        return (
            found
            if len(found) == len(self.fields) and not plan.index.position_shape and not self.direct
            else None
        )

    @lazy
    def needs_python(self) -> bool:
        return any(reading.needs_python for reading in self.readings)

    @lazy
    def tables(self) -> list[Table]:
        return [reading.table for reading in self.readings]

    @lazy
    def core(self) -> _core.Program:
        def bound(dataset: int, reading: Reading, outputs: list[int]) -> _BoundPlan:
            ragged = reading.table.core if -1 in reading.footprint.window else None
            return _BoundPlan(
                dataset,
                reading.selected.core,
                ragged,
                reading.variants,
                outputs,
                reading.variant_of,
                reading.footprint.starts,
                reading in self.direct,
                reading.footprint.pads_episodes,
            )

        fields = [[bound(*each) for each in field.outputs] for field in self.fields]
        return _core.Program([plan.index.grid() for plan in self.plans], fields)

    def tend_stagings(self) -> None:
        for staging in self.stagings:
            staging.tend()

    def split(self, numbers: Integers) -> dict[int, tuple[Integers, Samples]]:
        """For each dataset with any of these samples: their places among those, and their
        origin."""
        if len(self.plans) == 1 or not len(numbers):
            return {0: (np.arange(len(numbers)), self.plans[0].index.samples(numbers))}
        return {
            n: (slots, self.plans[n].index.samples(numbers[slots] - self.firsts[n]))
            for n, slots in groups(self.firsts.searchsorted(numbers, "right") - 1)
        }

    def locate(self, number: int) -> tuple[int, int, Position]:
        """A sample's dataset, entry and position."""
        dataset = int(self.firsts.searchsorted(number, "right")) - 1
        return dataset, *self.plans[dataset].index.locate(number - int(self.firsts[dataset]))
