"""The mean, standard deviation and range of a field, in one pass over its samples."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _core
from ..batch import memory
from ..batch.assembly import values_of
from ..batch.batch import Batch
from ..batch.program import DatasetPlan, Program
from ..samples.numbers import Chosen, listed
from ..scan.progress import LateProgress
from ..storage import limits
from ..storage.threads import on_threads
from ..transforms.draws import with_generator

# A smaller batch spends more of its time in Python, and keeps few reads in flight on slow storage.
_BATCH_BYTES = 32 << 20
_MOST_BATCH_BYTES = 64 << 20
_MOST_SAMPLES = 1 << 16
_BATCHES_A_TURN = 64
_CORE_TYPES = tuple(map(np.dtype, ("u1", "u2", "i2", "i4", "f4", "f8")))


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics(Mapping[str, Tensor]):
    """The figures are attributes, and also the items of a mapping. `std` is the population's."""

    count: Tensor
    mean: Tensor
    std: Tensor
    min: Tensor
    max: Tensor

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __getitem__(self, name: str) -> Tensor:
        figure: Tensor = vars(self)[name]
        return figure


class _Summary(NamedTuple):
    """Of some samples. The mean is `shift + offset`, which keeps its last digits."""

    shape: tuple[int, ...]  # of the result
    number: NDArray[np.float64]
    shift: NDArray[np.float64]
    offset: NDArray[np.float64]
    deviations: NDArray[np.float64]  # the sum of their squares
    least: NDArray[np.float64]
    most: NDArray[np.float64]


class _Survey:
    def __init__(
        self, forms: list[DatasetPlan], chosen: Chosen, keep_axes: tuple[int, ...], place: str
    ) -> None:
        self._chosen, share = chosen, min(len(chosen) / max(forms[0].index.length, 1), 1)
        self._programs = [Program([each], share) for each in forms]
        if len(forms) > 1 and self._programs[0].runs_transforms:
            self._programs.append(self._programs[0])
        self._keep_axes, self._place = keep_axes, place

    def _numbers(self, values: Any) -> NDArray[Any]:
        if isinstance(values, Tensor):
            wide = values.float() if values.is_floating_point() and values.itemsize < 4 else values
            values = wide.numpy(force=True)
        array = np.asarray(values if hasattr(values, "dtype") or np.isscalar(values) else None)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{self._place} does not give real numbers, so it has no statistics. Pass "
                f"`statistics` a `Field` that picks numbers "
                "with `select` or `columns`, or makes them with a `transform` such as `abs`."
            )
        array = array.view(np.uint8) if array.dtype == bool else array
        return (
            array
            if array.dtype in _CORE_TYPES
            else array.astype("i2" if array.itemsize == 1 else "f8")
        )

    def _of(self, values: NDArray[Any]) -> _Summary:
        """The samples lie along the first axis."""
        rank = values.ndim - 1
        kept = sorted({axis % rank + 1 for axis in self._keep_axes if -rank <= axis < rank})
        if len(kept) < len(self._keep_axes):
            raise ValueError(
                f"{self._place} has samples of shape {values.shape[1:]}, so `keep_axes` cannot be "
                f"{self._keep_axes}. Name axes of one sample, each only once."
            )
        shape = tuple(values.shape[n] if n in kept else 1 for n in range(1, rank + 1) if kept)
        first = kept[0] if kept else 0
        if kept and kept[-1] - first >= len(kept):  # other axes lie between the kept ones
            values = np.moveaxis(values, kept, range(first, first + len(kept)))
        lengths = values.shape[:first], shape, values.shape[first + len(kept) :]
        blocks = np.require(values, None, ["C", "A"]).reshape(*map(math.prod, lengths))
        number, shift, total, squares, least, most = _core.moments(blocks).T
        offset = total / np.maximum(number, 1)
        return _Summary(shape, number, shift, offset, squares - total * offset, least, most)

    def merged(self, a: _Summary | None, b: _Summary | None) -> _Summary | None:
        if a is None or b is None:
            return a or b
        if a.shape != b.shape:
            raise ValueError(
                f"{self._place} has samples that differ on the axes {self._keep_axes}, or in their "
                "number of axes. Keep only axes whose length is fixed, or pass `statistics` a "
                "`Field` with a crop."
            )
        number, shift = a.number + b.number, np.where(a.number > 0, a.shift, b.shift)
        step, share = (b.shift - shift) + b.offset - a.offset, b.number / np.maximum(number, 1)
        deviations = a.deviations + b.deviations + step * step * a.number * share
        bounds = np.minimum(a.least, b.least), np.maximum(a.most, b.most)
        return _Summary(a.shape, number, shift, a.offset + step * share, deviations, *bounds)

    def _without_padding(
        self, indices: NDArray[np.int64], generator: torch.Generator
    ) -> Iterator[NDArray[Any]]:
        """Padding is whatever changes with its fill value, and becomes NaN. What the user's own
        transforms change at random is told from it by a third read, with the first fill again."""
        state, forms = generator.get_state(), list[list[NDArray[Any]]]()
        for program in self._programs:
            forms.append(
                with_generator(generator.set_state(state), list, self._batch(program, indices))
            )
        for values, *others in zip(*forms, strict=True):
            if others and all(each.shape == values.shape for each in others):
                padding = values != others[0]
                for again in others[1:]:
                    padding &= values == again
                values = np.where(padding, np.nan, values) if padding.any() else values
            yield values

    def _batch(self, program: Program, indices: NDArray[np.int64]) -> Iterator[NDArray[Any]]:
        (stack,) = Batch(program, indices, memory.private).finish()
        if isinstance(stack, Tensor):
            yield self._numbers(stack)
            return
        samples = [self._numbers(each) for each in values_of(stack) if each is not None]
        if self._keep_axes or not samples:
            yield from (each[None] for each in samples)
        else:
            yield self._numbers(np.concatenate(samples, axis=None))

    @np.errstate(invalid="ignore", over="ignore")  # an infinite value makes NaN, as in NumPy
    def of_range(self, start: int, stop: int, size: int) -> _Summary | None:
        summary, generator = None, torch.Generator().manual_seed(start)
        for first in range(start, stop, size):
            for values in self._without_padding(
                listed(self._chosen[first : min(first + size, stop)]), generator
            ):
                summary = self.merged(summary, self._of(values))
        return summary


def _result(summary: _Summary) -> Statistics:
    shape, number, shift, offset, deviations, least, most = summary
    mean = np.where(np.isinf(least) | np.isinf(most), least + most, shift + offset)
    std = np.sqrt(np.maximum(deviations, 0) / number)
    figures = (np.where(number > 0, each, np.nan) for each in (mean, std, least, most))
    tensors = (torch.tensor(each).reshape(shape) for each in (number.astype(np.int64), *figures))
    return Statistics(*tensors)


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def find_statistics(
    forms: list[DatasetPlan], chosen: Chosen, keep_axes: tuple[int, ...]
) -> Statistics:
    """`forms` is what `with_only` gives. The result is the same for any number of threads."""
    plan, stored = forms[0], forms[0].readings[0].stored
    (field,), length, place = plan.fields, len(chosen), stored.place(0)
    survey, each = _Survey(forms, chosen, keep_axes, place), max(field.sample_bytes, 1)
    # A result with many positions takes long to merge, which a batch of more samples repays.
    least = min(128, _MOST_BATCH_BYTES // each) if len(keep_axes) > 1 else 1
    size = min(max(_BATCH_BYTES // each, least, 1), _MOST_SAMPLES)
    threads = 1 if any(each.in_python for each in plan.readings) else limits.default_threads()
    step = size * max(min(_BATCHES_A_TURN, length // size // 16), 1)
    starts = range(0, length, step)
    # Helper threads would only compete with these for the cores, unless there are chunks to decode.
    compressed = any(table.encoding(n).filters for table, n in stored.stored_encodings())
    alone = len(starts) >= threads > 1 and not compressed
    summary, caller = None, threading.get_ident()
    with LateProgress("Statistics") as progress:

        def turn(start: int) -> _Summary | None:
            if threading.get_ident() == caller:
                progress.show(start / length)
            stop = min(start + step, length)
            with limits.without_helpers() if alone else contextlib.nullcontext():
                return survey.of_range(start, stop, size)

        for i in range(0, len(starts), 8 * threads):
            for part in on_threads(turn, starts[i : i + 8 * threads], threads):
                summary = survey.merged(summary, part)
    if summary is None:
        raise ValueError(f"{place} has no samples, so it has no statistics.")
    return _result(summary)
