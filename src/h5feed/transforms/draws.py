"""The random numbers of the built-in transforms.

A batch draws all that it needs at once, with a row for each sample and columns for each random
transform. Fields that share a transform read the same columns.
"""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..layout.selection import Integers

T = TypeVar("T")

_GENERATOR = contextvars.ContextVar[torch.Generator | None]("generator", default=None)


def with_generator(generator: torch.Generator | None, function: Callable[..., T], *args: Any) -> T:
    """Calls a function, in which the built-in transforms draw from `generator`."""
    if generator is None:
        return function(*args)
    # No interrupt can leave a copied context in force, as it could with `try` and `finally`.
    context = contextvars.copy_context()
    context.run(_GENERATOR.set, generator)
    return context.run(function, *args)


def uniform(
    count: int, width: int, generator: torch.Generator | None = None
) -> NDArray[np.float64]:
    """Numbers from 0 to 1. They are drawn row by row, so a batch gets what its samples would."""
    generator = generator or _GENERATOR.get()
    return torch.rand(count, width, dtype=torch.float64, device="cpu", generator=generator).numpy()


def disagreement(transform: object, ours: Any, theirs: Any, other: str) -> ValueError:
    return ValueError(
        f"{transform!r} makes one draw for this field and for {other}, but the lengths on its axes "
        f"are {tuple(map(int, ours))} here and {tuple(map(int, theirs))} there. Give it `axes` on "
        "which they agree, give a field on a finer grid its `resolution`, or give each field a "
        "transform of its own"
    )


class DrawColumns:
    """Gives the random transforms of a dataset their columns, in the order of its fields."""

    def __init__(self) -> None:
        self.width = 0
        self.users: Counter[int] = (
            Counter()
        )  # by the `id` of any transform, the fields that have it
        self._uses: Counter[int] = Counter()
        self._columns: dict[tuple[object, int], int] = {}
        self._lengths: dict[int, tuple[Integers, str]] = {}

    def add(self, transform: object, nth: int, width: int) -> int:
        """The first column for the nth use of a transform within one field."""
        column = self._columns.setdefault((transform, nth), self.width)
        self.width = max(self.width, column + width)
        self._uses[column] += 1
        return column

    def is_shared(self, column: int) -> bool:
        """It is known once every field has been added."""
        return self._uses[column] > 1

    def any_shared(self) -> bool:
        return max(self._uses.values(), default=0) > 1

    def mismatch(self, column: int, lengths: Integers, field: str) -> tuple[int, Any, str] | None:
        """Compares a field's lengths, which have a row for each entry, with those of the first
        field on this column. Returns an entry where they differ, with that field's row and name."""
        first, other = self._lengths.setdefault(column, (lengths, field))
        differing = np.flatnonzero(((first != lengths) & (first >= 0) & (lengths >= 0)).any(axis=1))
        return (int(differing[0]), first[differing[0]], other) if len(differing) else None


class Draws(NamedTuple):
    """The numbers of one batch."""

    values: NDArray[np.float64]
    # The length of the axis that each number was used on, or -1. It is None unless fields share
    # any.
    lengths: Integers | None

    def agree(self, transform: object, slot: int, column: int, ours: list[int]) -> None:
        """Raises if another field has used a sample's numbers on axes of other lengths."""
        assert self.lengths is not None
        theirs = self.lengths[slot, column : column + len(ours)]
        if ((theirs >= 0) & (theirs != ours)).any():
            raise disagreement(transform, ours, theirs, "another")
        theirs[:] = ours
