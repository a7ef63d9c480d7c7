"""Runs reads that take several rounds, because one round's values say what the next must read."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, TypeVar

from .. import _core
from ..layout.selection import Integers, PerSample
from .read import Read
from .table import Table

T = TypeVar("T")


class Lookup(NamedTuple):
    """Finds variable-length values. The fields are the arguments of `_core.Reads.locate`."""

    table: Table
    arrays: PerSample
    elements: Any
    unit: int
    runs: Integers


class BlockRead(NamedTuple):
    """A read from a block in memory, with a selection on that block."""

    block: _core.Table
    read: Read
    explain: Callable[[_core.Fault], OSError]


# The last two kinds run after the plain reads of their round, and may use what those have read.
Round = list[Read | Lookup | BlockRead]
# It yields each round, as a `Round` or as `Reads`, and goes on once that has finished.
Rounds = Generator[Any, None, T]


class _Running(Protocol):
    def advance(self) -> bool: ...
    def finish(self) -> None: ...


class Stepper:
    """Takes some rounds to their end. An exception ends a generator, so after an interrupt `make`
    is called again. The rounds that are then repeated write the same values."""

    def __init__(self, make: Callable[[], Rounds[Any]]) -> None:
        self._make = make
        self._state: tuple[Rounds[Any], _Running] | None = None
        self._ended = False

    def run(self, begin: Callable[[Round], _Running], wait: bool) -> bool:
        """Returns whether the last round has finished. `begin` sets a round going."""
        while not self._ended:
            if self._state:
                if not wait and not self._state[1].advance():
                    return False
                self._state[1].finish()
            rounds, self._state = self._state[0] if self._state else self._make(), None
            if (following := next(rounds, None)) is None:
                self._ended = True
            else:
                self._state = rounds, begin(following)
        return True
