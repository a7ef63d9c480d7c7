"""What a scan is asked for, and what it finds. An entry is a file, or a group or array in one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import where
from ..formats.source import join
from ..read.table import Table
from ..storage.names import Names
from ..storage.store import Store

EVERY_ARRAY = "*"


class IndexField(NamedTuple):
    """An array or attribute that the scan must find in every entry."""

    key: str | None  # relative to the entry; None is its only array
    attribute: str | None = None
    files: int = 0  # which of the query's lists to look in
    # What cuts it into ragged rows: an array of offsets, a pair for starts and stops, or counts.
    offsets: str | tuple[str | None, str | None] | None = None
    counts: str | None = None
    decode: bool = False
    optional: bool = False  # whether an entry may lack it


class IndexQuery(NamedTuple):
    files: list[list[str]]  # the dataset's own, then any that are matched one to one with them
    keys: str | list[str] | tuple[list[str], ...] | None  # a tuple has a list for each file
    fields: list[IndexField]
    native: bool
    decode: bool = False  # whether `keys` are matched against the arrays that conventions define


class IndexEntries(NamedTuple):
    files: Names
    keys: Names  # one for each entry, or none where the entries are whole files
    firsts: NDArray[np.int64]  # each file's first entry, and then the number of entries

    def total(self) -> int:
        return int(self.firsts[-1])

    def file_numbers(self, entries: Any) -> Any:
        return self.firsts.searchsorted(entries, "right") - 1

    def file(self, entry: int) -> str:
        return self.files[int(self.file_numbers(entry))]

    def key(self, entry: int) -> str | None:
        return self.keys[entry] if len(self.keys) else None

    def place(self, entry: int) -> str:
        return where(self.file(entry), self.key(entry))


class Paths(Sequence[str]):
    """The keys of a table, joined only when one is asked for."""

    def __init__(self, entries: IndexEntries, names: Names) -> None:
        self.entries = entries
        self.names = names  # one for all entries, or one for each

    def __len__(self) -> int:
        return self.entries.total()

    def __getitem__(self, entry: Any) -> Any:
        entry = range(len(self))[entry]
        return join(self.entries.key(entry) or "", self.names[entry if len(self.names) > 1 else 0])


class FileIndex(NamedTuple):
    entries: IndexEntries
    files: Store  # every file that was consulted
    # For each field, its tables by name: one, unless it asks for every array. A table has an array
    # for each entry.
    tables: list[dict[str, Table]]
