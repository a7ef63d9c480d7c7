"""Finds the files, groups and arrays that a dataset reaches under more than one name."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ..batch.program import DatasetPlan
from ..fields.meaning import ArrayOfField
from ..formats.detect import Container
from ..formats.source import parts
from ..layout.layout import Storage
from ..layout.selection import Integers, distinct, groups
from ..read.table import Table
from ..storage.store import Store


def _file_numbers(files: Store) -> Integers:
    """Equal for two paths with the same inode, size and modification time."""
    return distinct(files.identities)[1].ravel()


def _addresses(table: Table, numbers: Integers, known: dict[Hashable, int]) -> Integers:
    """A row for each of these arrays, with its file and where its bytes start. Where the layout
    does not say, the file is asked, and the row has -1 and a number from `known`."""
    files, offsets = table.file_numbers[numbers], table.offsets[numbers]
    storage = np.array([each.storage for each in table.encodings])[table.encoding_numbers[numbers]]
    found = np.column_stack([_file_numbers(table.files)[files], offsets])
    chunked = np.isin(storage, (Storage.CHUNKED, Storage.NUMPY)) & (table.counts[numbers] > 0)
    found[chunked, 1] = table.chunks[offsets[chunked], 1]
    derived = storage == Storage.DERIVED
    if table.sources and derived.any():
        found[derived] = _addresses(table.sources, offsets[derived], known)
    others = np.flatnonzero(~(chunked | derived) & (storage != Storage.CONTIGUOUS))
    for file, these in groups(files[others]):
        with Container(table.files[file].path).open() as source:
            for i in others[these].tolist():
                key = table.keys[numbers[i]]
                identity: Hashable = found[i, 0], "/".join(parts(key))
                if source.kind(key) and not isinstance(own := source.identity(key), str):
                    identity = own
                found[i] = -1, known.setdefault(identity, len(known))
    return found


class Links:
    """Which stored array each entry reads for each field that is cut into samples.

    An array that all entries have in common beside their own, such as a time axis, is left out.
    Like a `whole` field, it describes the data, and is no part of any one sample.
    """

    def __init__(self, plan: DatasetPlan) -> None:
        self._plan, count = plan, plan.entries.total()
        self.arrays: list[ArrayOfField] = [
            x.array for x in plan.readings if not x.array.field.whole
        ]
        known: dict[Hashable, int] = {}
        tables = dict.fromkeys(each.table for each in self.arrays)
        found = {table: _addresses(table, np.arange(count), known) for table in tables}
        rows = np.concatenate([np.zeros((0, 2), np.int64), *(found[x.table] for x in self.arrays)])
        # A row for each of `arrays`, with a number for each entry's array, or -1 if it has none.
        self.numbers = distinct(rows)[1].reshape(len(self.arrays), count)
        common = (self.numbers == self.numbers[:, :1]).all(axis=1) & (count > 2)
        for number, array in enumerate(self.arrays):
            if array.table.absent is not None:
                self.numbers[number, array.table.absent], common[number] = -1, False
        self._own = self.numbers if common.all() else self.numbers[~common]

    def uses(self, among: Integers | None = None) -> tuple[Integers, Integers]:
        """For each use of an array among these entries: the entry, and the first that has it."""
        among = np.arange(self._own.shape[1]) if among is None else among
        numbers, entries = self._own[:, among].T.ravel(), among.repeat(len(self._own))
        entries, numbers = entries[numbers >= 0], numbers[numbers >= 0]
        _, firsts, kinds = np.unique(numbers, return_index=True, return_inverse=True)
        return entries, entries[firsts[kinds]]

    def units(self, by_file: bool) -> Integers:
        """For each entry, the number of its file or group. Any that share an array have one."""
        entries, files = self._plan.entries, self._plan.files
        numbers = dict(zip(files.paths, _file_numbers(files).tolist(), strict=True))
        labels = np.array([numbers[path] for path in entries.files]).repeat(np.diff(entries.firsts))
        if not by_file and len(entries.keys):
            known: dict[Hashable, int] = {}
            pairs = zip(
                labels.tolist(), ("/".join(parts(key)) for key in entries.keys), strict=True
            )
            labels = np.array([known.setdefault(pair, len(known)) for pair in pairs])
        _, firsts, kinds = np.unique(labels, return_index=True, return_inverse=True)
        roots = firsts[kinds]  # each unit is known by its first entry
        users, owners = self.uses()
        while (apart := roots[users] != roots[owners]).any():
            ends = roots[users[apart]], roots[owners[apart]]
            np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
            while (roots != roots[roots]).any():
                roots = roots[roots]
        return np.unique(roots, return_inverse=True)[1]
