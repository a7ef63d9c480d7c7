"""Checks a field's transforms against its arrays, and finds how many of them the read can do.

The core's copy has one table of scales and one fill. So a second `Normalize` that does not directly
follow the first, or a second fill value, ends the compiled part. The steps from there on are
applied to the tensors, with the same result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..batch.memory import NUMPY_DTYPES
from ..fields.types import FieldType, Members, Numbers, Sequences, Target
from ..fields.variants import FieldReader
from ..layout.selection import PerSample
from ..transforms.base import BoxTransform, Normalize, Pad, Transform
from ..transforms.draws import DrawColumns
from .cuts import Cut
from .view import View, ViewAxis, is_exactly

_MOST_CHANNELS = 8
_MOST_TILED = 1 << 16


class Step(NamedTuple):
    function: Callable[[Any], Any]
    column: int = -1  # the first column of its draws, if it is random
    checked: bool = False  # whether it is built in, and is known to suit all samples

    @property
    def to_longest(self) -> bool:
        return isinstance(self.function, Pad) and self.function._to_longest


def make_steps(functions: Sequence[Callable[[Any], Any]], columns: DrawColumns) -> list[Step]:
    steps: list[Step] = []
    for function in functions:
        last = steps[-1].function if steps else None
        pair = type(last) is Normalize and type(function) is Normalize
        if pair and (both := last._then(function)):  # type: ignore[union-attr]
            steps[-1] = Step(both)
        elif isinstance(function, Transform) and is_built_in(function) and function._draws:
            nth = sum(step.function is function for step in steps)
            steps.append(Step(function, columns.add(function, nth, function._draws)))
        else:
            steps.append(Step(function))
    return steps


def is_built_in(function: object) -> bool:
    """A subclass that has its own `__call__` is the user's code."""
    return isinstance(function, Transform) and type(function).__call__ is Transform.__call__


class Stage(NamedTuple):
    """What a sample is like after some of the steps."""

    shape: list[PerSample | None]  # None is a length that only the batch will show
    dtype: torch.dtype
    scales: NDArray[Any] | None = None
    fill: torch.Tensor | None = None  # one value, or one for each scale
    tiles: int = 0  # see `_tiles`
    varies: bool = False  # whether the samples of a batch can differ in shape


class Trace(NamedTuple):
    """A dry run of the built-in transforms at the start of a list, on the arrays of one reader."""

    stages: list[Stage]  # before the first, and after each
    compilable: int  # how many of them the read can do
    lengths: dict[int, list[PerSample] | None]  # on the axes of each column's draw, if known
    indexed: bool  # whether the index knows a sample's `len`


def numbers_of(kind: FieldType) -> tuple[Numbers | None, bool]:
    """The type of a field's tensors, if it gives any, and whether they have variable length."""
    if isinstance(kind, Members) and kind.single:
        kind = kind.members[0][1]
    sequences = isinstance(kind, Sequences)
    kind = kind.element if isinstance(kind, Sequences) else kind
    return kind if isinstance(kind, Numbers) else None, sequences


def _tiles(view: View, scales: NDArray[Any] | None) -> int:
    """If scales vary only along a short last axis, as for channels-last images, the number of times
    to repeat them so that they cover a whole line. The copy can then vectorise along that line."""
    if scales is None or len(view.axes) < 2 or not is_exactly(view.scale_start, 0):
        return 0
    *_, line, last = view.axes
    short = 1 < scales[0].size < _MOST_CHANNELS and is_exactly(last.length, scales[0].size)
    fixed = type(line.length) is int and line.known and line.length <= _MOST_TILED
    plain = all(is_exactly(axis.scale_step, int(axis is last)) for axis in view.axes)
    return line.length if short and fixed and plain else 0


def _fill(value: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((), value if dtype.is_complex else value.real, dtype=dtype, device="cpu")


def _same_fill(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (a, b)))


def _keeps_values(stored: np.dtype[Any], dtype: torch.dtype, scales: NDArray[Any]) -> bool:
    """Whether the core, which converts straight to the scales' type, may skip a field's cast."""
    cast = NUMPY_DTYPES.get(dtype)
    if cast is None or cast == scales.dtype:
        return cast is not None
    return bool(np.can_cast(stored, cast)) and stored.kind != "m"


def trace(steps: Sequence[Step], reader: FieldReader, shape: list[PerSample], cut: Cut) -> Trace:
    """`shape` has the lengths for each of the reader's entries, and -1 for a ragged row's."""
    transforms: list[Any] = [*itertools.takewhile(is_built_in, (step.function for step in steps))]
    numbers, sequences = numbers_of(reader.type)
    inner = reader.targets[0].shape  # the axes of a member, which the selection does not cover
    if numbers is None or (sequences and (shape or inner)):
        if transforms:
            raise TypeError(
                f"{transforms[0]!r} works on one tensor, and this field gives text, a dict or a "
                "list. Pick numbers with `select` or `columns`, or put a function before it that "
                "returns a tensor"
            )
        is_dict = isinstance(reader.type, Members) and not reader.type.single
        return Trace([Stage([*shape], torch.uint8)], 0, {}, bool(shape) and not is_dict)
    view = View([*shape, *inner])
    if sequences or -1 in cut.window:  # any two lengths that differ stand for theirs
        view.axes[:1] = [
            ViewAxis(n, np.arange(1, 3) if length < 0 else length, known=length >= 0)
            for n, length in enumerate(reader.row_shape)
        ]
    fixed = view.axes[len(shape) :]
    first = reader.targets[0].casts[0]
    stored = np.dtype(first.dtype if first.unpacked_in is None else first.unpacked_in)

    def with_shape(stage: Stage) -> Stage:
        lengths = [axis.length if axis.known else None for axis in view.axes]
        varies = any(np.ptp(axis.length) for axis in view.axes)
        return stage._replace(shape=lengths, tiles=_tiles(view, stage.scales), varies=varies)

    stage = with_shape(Stage([], numbers.dtype))
    if cut.pad not in (None, "edge"):
        stage = stage._replace(fill=_fill(cut.pad, stage.dtype))
    stages, compilable, drawn = [stage], 0 if sequences else len(transforms), {}
    for number, (step, transform) in enumerate(zip(steps, transforms, strict=False)):
        axes = [view.axes[axis] for axis in transform._on(view.shape)]
        if step.column >= 0:
            known = all(axis.known for axis in axes)
            drawn[step.column] = [axis.length for axis in axes] if known else None
        if step.to_longest:
            transform = transform._to(int(np.max(axes[0].length)))
            axes[0].known = False  # another reader's samples may be longer, so it may always pad
        pads = transform._change(view, np.zeros((1, transform._draws)))
        if step.to_longest:
            axes[0].known = False
        fits = not any(axis is each for axis in axes for each in fixed)
        if isinstance(transform, Normalize):
            scales = transform._scales(stage.dtype)
            fits = stage.scales is None and _keeps_values(stored, stage.dtype, scales) and not inner
            fill = None if stage.fill is None or not fits else transform._apply(stage.fill, None)
            stage = Stage([], transform._dtype, scales, fill)
        elif pads and isinstance(transform, BoxTransform):
            transform._check_fill(stage.dtype)
            fill = _fill(transform._fill, stage.dtype)
            fits = fits and (stage.fill is None or _same_fill(stage.fill, fill))
            stage = stage._replace(fill=fill)
        if cut.across and cut.window:  # see across.py
            fits = fits and view.axes[0].source == 0
        stages.append(stage := with_shape(stage))
        compilable = compilable if fits else min(compilable, number)
    return Trace(stages, compilable, drawn, bool(shape))


def compiled_reader(reader: FieldReader, stage: Stage) -> FieldReader:
    """The reader, with casts that scale and fill as the stage says."""
    numbers = numbers_of(reader.type)[0]
    assert numbers is not None
    numbers, target = Numbers(stage.dtype, numbers.columns, numbers.axes), reader.targets[0]
    scales, fill, tiles = stage.scales, None, stage.tiles or 1
    if scales is not None:
        scales = np.tile(scales.reshape(2, -1), tiles)
    if stage.fill is not None:
        values = stage.fill.reshape(-1)
        if stage.dtype not in NUMPY_DTYPES:
            values = values.to(torch.complex64 if stage.dtype.is_complex else torch.float32)
        fill = numbers.for_buffer(np.tile(values.numpy(), tiles if len(values) > 1 else 1))
    options = {"bfloat16": stage.dtype == torch.bfloat16, "fill": fill, "scales": scales}
    casts = tuple(cast._replace(**options) for cast in target.casts)  # type: ignore[arg-type]
    targets = [Target(numbers.buffer_dtype, target.shape, casts, target.columns)]
    return reader._replace(type=numbers, targets=targets)
