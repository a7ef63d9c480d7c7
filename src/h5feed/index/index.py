"""What a scan is asked for, and what it finds. A unit is a file, or a group or array in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import where
from ..formats.source import join
from ..storage.files import FileSet
from ..storage.names import Names
from ..storage.table import Table

EVERY_ARRAY = "*"


class Want(NamedTuple):
    """One thing to find in every unit."""

    key: str | None  # relative to the unit; None is its only array
    attribute: str | None = None
    files: int = 0  # which of the query's lists to look in


class Query(NamedTuple):
    files: list[list[str]]  # the dataset's own, then any that are matched one to one with them
    keys: str | list[str] | None
    wants: list[Want]
    native: bool


class Units(NamedTuple):
    files: Names
    keys: Names  # one for each unit, or none where the units are whole files
    firsts: NDArray[np.int64]  # each file's first unit, and then the number of units

    def total(self) -> int:
        return int(self.firsts[-1])

    def file_numbers(self, units: Any) -> Any:
        return self.firsts.searchsorted(units, "right") - 1

    def file(self, unit: int) -> str:
        return self.files[int(self.file_numbers(unit))]

    def key(self, unit: int) -> str | None:
        return self.keys[unit] if len(self.keys) else None

    def place(self, unit: int) -> str:
        return where(self.file(unit), self.key(unit))


class Paths(Sequence[str]):
    """The keys of a table, joined only when one is asked for."""

    def __init__(self, units: Units, names: Names) -> None:
        self.units = units
        self.names = names  # one for all units, or one for each

    def __len__(self) -> int:
        return self.units.total()

    def __getitem__(self, unit: Any) -> Any:
        unit = range(len(self))[unit]
        return join(self.units.key(unit) or "", self.names[unit if len(self.names) > 1 else 0])


class Index(NamedTuple):
    units: Units
    files: FileSet  # every file that was consulted
    # For each want, its tables by name: one, unless it asks for every array. A table has an array
    # for each unit.
    tables: list[dict[str, Table]]
