"""A bound field supplies one entry of each sample. Those here need no file."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ..batch.memory import Allocate
from ..fields.stacks import Assemble, Stack
from ..layout.selection import Integers
from ..read.reads import Reads
from ..samples.index import Samples
from ..scan.query import IndexEntries
from ..storage.fork import Lazy


class BoundField(Lazy, abc.ABC):
    outcome: Hashable  # equal for fields whose values are of one kind and dtype
    shape: tuple[int, ...] | None = ()  # of one sample's value; None where it varies
    shape_is_known = True  # false where a function of the user's decides it
    ragged = False  # whether a batch holds a list of the values
    sample_bytes = 0  # roughly what is read for one sample, on average
    reads_first = False  # whether it has to read something to plan its reads
    default: Any = None  # a `Default`, if some of its entries lack the array

    @property
    def needs_python(self) -> bool:
        """Whether reading it runs much Python, which then deserves a thread of its own."""
        return False

    @property
    def takes_rounds(self) -> bool:
        """Whether some of its reads can begin only when others have ended."""
        return False

    @property
    def falls_back(self) -> bool:
        """Whether h5py or NumPy reads any of it."""
        return False

    @property
    def runs_transforms(self) -> bool:
        """Whether Python transforms each sample, which then deserves every core."""
        return False

    @abc.abstractmethod
    def read(self, samples: Samples, reads: Reads, allocate: Allocate) -> Assemble:
        """Adds to `reads` whatever these samples need."""

    @abc.abstractmethod
    def explain(self) -> str: ...


class MemoryField(BoundField):
    def read(self, samples: Samples, reads: Reads, allocate: Allocate) -> Assemble:
        stack = self._values(samples)
        return lambda: stack

    @abc.abstractmethod
    def _values(self, samples: Samples) -> Stack: ...


class OriginField(MemoryField):
    def __init__(self, kind: str, entries: IndexEntries, shape: tuple[int, ...]) -> None:
        """`shape` is that of a position."""
        self._kind, self._entries = kind, entries
        self.outcome, self.shape = ("row", shape) if kind in ("row", "corner") else ("name", ())
        self.outcome = "row" if kind == "index" else self.outcome

    def _values(self, samples: Samples) -> Stack:
        if self._kind == "index":
            return torch.from_numpy(samples.numbers.copy())
        if self.outcome == "row":
            return torch.from_numpy(samples.rows.T.copy())
        if self._kind == "file":
            return self._entries.files.take(self._entries.file_numbers(samples.each_entry()))
        keys = self._entries.keys
        return keys.take(samples.each_entry()) if len(keys) else ["/"] * samples.size

    def explain(self) -> str:
        return f"the sample's {self._kind}."


class MaskField(MemoryField):
    outcome = "mask"

    def __init__(self, window: Sequence[int], lows: Integers, highs: Integers) -> None:
        """For each entry, rows are padding before its number in `lows`, and from that in
        `highs`."""
        self._steps, self._lows, self._highs = np.array(window, np.int64), lows, highs
        self.shape = (len(window),)

    def _values(self, samples: Samples) -> Stack:
        rows, entries = (
            np.add.outer(np.atleast_2d(samples.rows)[-1], self._steps),
            samples.each_entry(),
        )
        return torch.from_numpy(
            (rows >= self._lows[entries, None]) & (rows < self._highs[entries, None])
        )

    def explain(self) -> str:
        return f"a mask of {len(self._steps)} steps, true where a step is not padding."
