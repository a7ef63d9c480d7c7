"""A part is some datasets end to end, and a map from its indices to their samples.

Any nesting of `Subset` and `ConcatDataset` around h5feed's datasets comes down to one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .. import _core
from ..batch.batch import Transforms
from ..batch.program import DatasetPlan, Program
from ..layout.selection import Integers
from ..samples.numbers import as_indices
from ..storage.fork import Lazy, lazy

_TRANSFORM = operator.attrgetter("transform")


class Planned(Protocol):
    """What a part needs of a dataset."""

    transform: Callable[[Any], Any] | None
    _plan: DatasetPlan

    @property
    def _program(self) -> Program: ...


@dataclass(frozen=True, eq=False)
class IndexMap(Lazy):
    """Each index stands for one of `chosen`. That is an index into the `inners`, end to end, or
    without any, a sample's number."""

    place: str
    chosen: range | Integers
    inners: tuple[IndexMap, ...] = ()
    first_numbers: tuple[int, ...] = ()  # where the samples of each of the inners start

    @lazy
    def core(self) -> _core.IndexMap:
        chosen, inners = self.chosen, [each.core for each in self.inners]
        how: Any = (
            {"start": chosen.start, "step": chosen.step}
            if isinstance(chosen, range)
            else {"chosen": chosen}
        )
        return _core.IndexMap(
            self.place, len(chosen), inners=inners, first_numbers=self.first_numbers, **how
        )

    @property
    def in_order(self) -> bool:
        """Whether the numbers are known to rise with the indices."""
        rises = isinstance(self.chosen, range) and self.chosen.start >= 0 and self.chosen.step > 0
        return rises and all(each.in_order for each in self.inners)

    @property
    def is_scattered(self) -> bool:
        """Whether the samples may be anything but a few consecutive runs."""
        is_run = isinstance(self.chosen, range) and abs(self.chosen.step) == 1
        if not isinstance(self.chosen, range):
            is_run = int(np.count_nonzero(np.diff(self.chosen) != 1)) * 1000 <= len(self.chosen)
        return not is_run or any(each.is_scattered for each in self.inners)

    def numbers(self, indices: Any) -> Integers:
        """Takes a slice, a mask or a sequence of indices."""
        numbers = self.core.numbers(indices)
        if numbers is None:
            numbers = self.core.numbers(as_indices(indices, len(self.chosen), self.place))
        return numbers  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Part(Lazy):
    datasets: Sequence[Planned]
    map: IndexMap

    @classmethod
    def whole(cls, dataset: Planned) -> Part:
        return cls([dataset], IndexMap(dataset._plan.place, range(dataset._plan.index.length)))

    @lazy
    def program(self) -> Program:
        plans = [each._plan for each in self.datasets]
        share = len(self.map.chosen) / max(sum(plan.index.length for plan in plans), 1)
        if len(plans) == 1 and (share >= 1 or not self.datasets[0]._program.direct):
            return self.datasets[0]._program
        return Program(plans, min(share, 1), self.map.is_scattered)

    def transforms(self) -> Transforms:
        found = list(map(_TRANSFORM, self.datasets))
        return None if found.count(None) == len(found) else found
