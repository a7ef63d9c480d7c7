"""Compiles a list of built-in transforms to the core's steps.

The first steps are done by the read. Each resampling then starts a pass, which works on one sample
in memory, and ends with one copy that does any crops, flips, permuting and normalising after it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _core
from ..read.read import Cast
from ..tensors import NUMPY_DTYPES, TORCH_DTYPES, is_plain
from .base import Transform, is_built_in
from .draws import Draws
from .steps import SampleType, Step, Varies

_MOST_CHANNELS = 4


class BoundTransform(NamedTuple):
    """One of a field's transforms, with its place among the draws."""

    function: Any
    column: int = -1  # of its first draw, if it is random
    shared: bool = False  # whether another field uses those draws too, on axes of the same lengths
    checked: bool = False  # whether it is built in, and is known to suit all samples

    @property
    def to_longest(self) -> bool:
        return isinstance(self.function, Transform) and self.function._to_longest


class Pass(NamedTuple):
    """`Pass` in cpp/program/passes.h describes it."""

    dtype: np.dtype[Any]
    bfloat16: bool  # whether that dtype's integers stand for bfloat16
    steps: list[Step]
    cast: Cast
    result: np.dtype[Any]


def _buffer_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype("i2") if dtype == torch.bfloat16 else NUMPY_DTYPES[dtype]


def _as_array(x: Tensor) -> NDArray[Any]:
    return (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy(force=True)


def scales_of(sample: SampleType) -> NDArray[Any] | None:
    return None if sample.scales is None else np.ascontiguousarray(sample.scales.reshape(2, -1))


def _pass(given: SampleType, steps: list[Step], result: SampleType) -> Pass:
    fill = None if result.fill is None else _as_array(result.fill.reshape(-1))
    narrows = result.dtype == torch.bfloat16 and result.scales is not None
    cast = Cast(bfloat16=narrows, fill=fill, scales=scales_of(result))
    return Pass(
        _buffer_dtype(given.dtype),
        given.dtype == torch.bfloat16,
        steps,
        cast,
        _buffer_dtype(result.dtype),
    )


def compile_steps(
    transforms: Sequence[BoundTransform], trace: Sequence[SampleType]
) -> tuple[list[Step], SampleType, list[Pass]]:
    """The steps of the read, what it yields, and the passes after it. `trace` has what the samples
    are like before the transforms, and after each."""
    lists, ends = [list[Step]()], list[SampleType]()
    for number, ((function, column, shared, _), sample) in enumerate(
        zip(transforms, trace, strict=False)
    ):
        own = (
            [Step("agree", tuple(function._on(sample.shape)), column, unit=function._unit)]
            if shared
            else []
        )
        for step in (*own, *function._steps(sample, column)):
            if step.kind == "pass":
                lists, ends, sample = [*lists, []], [*ends, sample], sample.in_next_pass()
            else:
                lists[-1].append(step._replace(transform=number))
    ends.append(trace[len(transforms)])
    return lists[0], ends[0], list(map(_pass, ends, lists[1:], ends[1:]))


class _Compiled(NamedTuple):
    passes: _core.Passes
    transforms: int  # how many it does
    dtype: torch.dtype


@functools.lru_cache(maxsize=256)
def _compiled(
    transforms: tuple[BoundTransform, ...], dtype: torch.dtype, shape: tuple[Any, ...]
) -> _Compiled | None:
    """As many of the first transforms as the core can do."""
    trace = [SampleType(shape, dtype, True).in_next_pass()]
    with contextlib.suppress(
        TypeError, ValueError
    ):  # which applying it to the tensor will raise again
        for bound in transforms:
            if not bound.checked:
                bound.function._check_axes(trace[-1].known, alone=True)
            if not (sample := bound.function._output(trace[-1])).in_read:
                break
            trace.append(sample)
    if len(trace) == 1:
        return None
    steps, first, passes = compile_steps(transforms[: len(trace) - 1], trace)
    return _Compiled(
        _core.Passes([_pass(trace[0], steps, first), *passes]), len(trace) - 1, trace[-1].dtype
    )


def leading_built_ins(transforms: Sequence[BoundTransform]) -> tuple[BoundTransform, ...]:
    return tuple(itertools.takewhile(lambda each: is_built_in(each.function), transforms))


def apply_in_core(
    transforms: tuple[BoundTransform, ...],
    value: Any,
    draws: Draws | None,
    slot: int,
    rows: Tensor | None = None,
    row: int = 0,
) -> tuple[Any, int]:
    """Applies the first few of these built-in transforms to one sample, and says how many. The
    result goes into that row of `rows` if it fits there, and is then None."""
    if isinstance(value, Tensor):
        if not is_plain(value) or not (
            value.dtype in NUMPY_DTYPES or value.dtype == torch.bfloat16
        ):
            return value, 0
        array, dtype = _as_array(value), value.dtype
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        value = array = np.asarray(value)
        if array.dtype not in TORCH_DTYPES:
            return value, 0
        dtype = TORCH_DTYPES[array.dtype]
    else:
        return value, 0
    # Only lengths that may be channels matter to the checks, so images of any size share one plan.
    shape = tuple(
        length if length <= _MOST_CHANNELS else Varies.BY_SAMPLE for length in array.shape
    )
    if (compiled := _compiled(transforms, dtype, shape)) is None:
        return value, 0
    is_last = (
        rows is not None and compiled.transforms == len(transforms) and rows.dtype == compiled.dtype
    )
    array = array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    values, lengths = draws or (None, None)
    try:
        result = compiled.passes.apply(
            array,
            values,
            lengths,
            slot,
            _as_array(rows) if rows is not None and is_last else None,
            row,
        )
    except _core.ShapeError:
        return value, 0
    return None if result is None else torch.from_numpy(result).view(
        compiled.dtype
    ), compiled.transforms
