"""The samples of an `ItemDataset`, each of which is a whole entry."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..layout.selection import Integers
from ..scan.query import IndexEntries
from ..storage.fork import lazy
from .index import Grid, Index, Numbering, Placement, Position, Sampling, Use, by_number


class Items(Sampling):
    def misplaced(self, field: Placement, origin: str | None) -> str:
        if origin == "corner":
            return "concerns patches. Use `PatchDataset`."
        if field.moves or field.axis is not None or origin == "row":
            return "concerns rows, and an `ItemDataset` has none. Use `RowDataset`."
        return ""

    def index(self, entries: IndexEntries, uses: Sequence[Use]) -> Index:
        return ItemIndex(entries.total())


class ItemIndex(Index):
    def __init__(self, length: int) -> None:
        self.length = length

    @lazy
    def _offsets(self) -> Integers:
        return np.arange(self.length + 1)

    def grid(self) -> Grid:
        return Grid(self.length, self.length)

    def locate(self, number: int) -> tuple[int, Position]:
        return number, None

    def used_entries(self) -> Integers:
        return np.arange(self.length)

    def numbering(self, length: int, uses: Sequence[Use]) -> Numbering:
        if length != self.length:
            raise ValueError(f"there are {self.length} items")
        return by_number

    def stored_sizes(self) -> Integers:
        return np.ones(self.length, np.int64)
