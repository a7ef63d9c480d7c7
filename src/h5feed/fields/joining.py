"""Compiles `Stack` and `Concat`.

Where it can, it hands the transforms of the whole down to each array, so that each is read straight
into its place. Otherwise the fields are read by themselves, and are joined afterwards.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import some
from ..samples.index import Index, Use
from ..tensors import NUMPY_DTYPES, TORCH_DTYPES
from ..transforms.axes import NewAxis
from ..transforms.base import Transform, shown
from ..transforms.draws import DrawColumns
from ..transforms.normalize import Normalize
from ..transforms.passes import BoundTransform, leading_built_ins
from ..transforms.resampling import Resampling
from ..transforms.steps import Length, SampleType, Step, Varies
from .compile import (
    compile_field,
    in_field,
    one_shape,
    require_one_turn,
    trace_field,
    trace_transforms,
)
from .meaning import ArrayOfField
from .options import Joined, Stack
from .plan import FieldPlan, Joining
from .types import Numbers, common_dtype
from .variants import error_context


class Single(NamedTuple):
    """A field that reads one array, with its transforms before `in_field`."""

    array: ArrayOfField
    use: Use | None
    transforms: list[BoundTransform]


class Several(NamedTuple):
    options: Joined
    parts: list[Any]  # each is one of these two, or the `FieldPlan` of a field that reads no array
    transforms: list[BoundTransform]


def arrays_in(part: Any) -> list[ArrayOfField]:
    if isinstance(part, Several):
        return [array for each in part.parts for array in arrays_in(each)]
    return [part.array] if isinstance(part, Single) else []


class _Unchanged(Transform):
    """It makes a field without transforms state its shape, and give the core all its axes."""

    def _output(self, sample: SampleType) -> SampleType:
        return sample

    def _steps(self, sample: SampleType, column: int) -> list[Step]:
        return []

    def _apply(self, x: Any, draws: Any) -> Any:
        return x

    def __repr__(self) -> str:
        return "joining"


class _Placed(NamedTuple):
    """Arrays that lie one after the other on an axis of a sample."""

    singles: list[Single]
    lengths: list[int]  # on that axis
    axis: int


class _Shaped(NamedTuple):
    """What is known of a part before it is compiled."""

    sample: SampleType | None  # with a length for each entry where those differ; None if unknown
    placed: _Placed | None = None  # if all of it can be done by the read; a single has the axis -1


class Compiler:
    """Compiles the fields of one dataset."""

    def __init__(self, index: Index, columns: DrawColumns) -> None:
        self._index, self._columns = index, columns

    def _traced(self, single: Single) -> _Shaped:
        if len(leading_built_ins(single.transforms)) < len(single.transforms):
            return _Shaped(None)
        functions = [
            _Unchanged(),
            *(x.function for x in in_field(single.transforms, single.array, self._columns)),
        ]
        traced = trace_field(single.array, single.use, self._index, functions)
        samples = [trace[-1] for trace in traced.traces]
        if single.array.table.absent is not None or len({len(each.shape) for each in samples}) > 1:
            return _Shaped(None)
        shape: list[Length] = []
        used = self._index.used_entries()
        for own in zip(*(each.shape for each in samples), strict=True):
            lengths = np.zeros(len(single.array.table), np.int64)
            varying = [each for each in own if isinstance(each, Varies)]
            for these, length in zip(traced.entries, own, strict=True) if not varying else ():
                lengths[these] = length
            shape.append(
                varying[0]
                if varying
                else lengths[used]
                if np.ptp(lengths[used])
                else int(lengths[used[0]])
            )
        in_read = all(each.in_read and not each.inner for each in samples)
        return _Shaped(
            SampleType(tuple(shape), samples[0].dtype),
            _Placed([single], [], -1) if in_read else None,
        )

    def _context(self, part: Several) -> Any:
        arrays = arrays_in(part)
        if not arrays:
            raise ValueError(
                f"`{type(part.options).__name__}` has to include an array that the files have."
            )
        return error_context(arrays[0].table, int(self._index.used_entries()[0]))

    def _joined_type(self, part: Several, samples: list[SampleType]) -> tuple[SampleType, int]:
        """Also the axis, counted from the front."""
        stacks, name = isinstance(part.options, Stack), type(part.options).__name__
        rank, first = len(samples[0].shape) + stacks, samples[0]
        with self._context(part):
            if not -rank <= part.options.axis < rank:
                raise ValueError(
                    f"`{name}` cannot have `axis={part.options.axis}` for samples of shape "
                    f"{shown(first.shape)}. Axes are those of one sample, and `Stack` adds one"
                )
        axis = part.options.axis % rank
        for other, sample in zip(part.parts, samples, strict=True):
            pairs = [
                pair
                for n, pair in enumerate(zip(first.known, sample.known, strict=False))
                if stacks or n != axis
            ]
            apart = [np.atleast_1d(a != b) for a, b in pairs if a is not None and b is not None]
            if len(sample.shape) != len(first.shape) or any(each.any() for each in apart):
                nth = max((int(each.argmax()) for each in apart), default=0)
                entry, arrays = (
                    int(self._index.used_entries()[nth]),
                    arrays_in(other) or arrays_in(part),
                )
                ours, theirs = (
                    [n[nth] if isinstance(n, np.ndarray) else n for n in x.shape]
                    for x in (sample, first)
                )
                raise ValueError(
                    f"{arrays[0].table.place(entry)} gives samples of shape {shown(ours)}, but "
                    f"the first field of its `{name}` "
                    f"({some([each.key for each in arrays_in(part)])}) gives {shown(theirs)}. "
                    "Make them fit with `select` or a transform of their own. `Stack` needs one "
                    "shape, and `Concat` lets only its axis differ."
                )
        lengths: list[Any] = [1 if stacks else each.known[axis] for each in samples]
        total = Varies.BY_SAMPLE if any(each is None for each in lengths) else sum(lengths)
        dtypes = [NUMPY_DTYPES.get(each.dtype) for each in samples]
        dtype = first.dtype
        if len({each.dtype for each in samples}) > 1:
            if any(each is None for each in dtypes) or (common := common_dtype(dtypes)) is None:
                with self._context(part):
                    raise TypeError(
                        f"no dtype holds all the fields of its `{name}`. Give them the same `dtype`"
                    )
            dtype = TORCH_DTYPES[common]
        return SampleType(
            (*first.shape[:axis], total, *first.shape[axis + (not stacks) :]), dtype
        ), axis

    def _place(
        self, part: Several, shaped: list[_Shaped], joined: SampleType, axis: int
    ) -> _Placed | None:
        stacks, singles, lengths = isinstance(part.options, Stack), [], []
        for sample, placed in shaped:
            if sample is None or placed is None or any(each is None for each in sample.known):
                return None
            length = 1 if stacks else sample.shape[axis]
            if (
                not isinstance(length, int)
                or not length
                or (placed.axis >= 0 and (stacks or placed.axis != axis))
            ):
                return None
            for array, use, transforms in placed.singles:
                if sample.dtype != joined.dtype:
                    if array.field.dtype is not None or any(
                        isinstance(x.function, Normalize) for x in transforms
                    ):
                        return None
                    array = array._replace(field=replace(array.field, dtype=joined.dtype))
                singles.append(
                    Single(
                        array,
                        use,
                        [*transforms, BoundTransform(NewAxis(axis) if stacks else _Unchanged())],
                    )
                )
            lengths += placed.lengths or [length]
        return _Placed(singles, lengths, axis)

    def _hand_down(
        self, placed: _Placed, transforms: Sequence[BoundTransform], trace: list[SampleType]
    ) -> tuple[_Placed, int]:
        """Gives the arrays as many of the transforms as their reads can do, and says how many."""
        spans = list(
            itertools.starmap(
                slice, itertools.pairwise(itertools.accumulate(placed.lengths, initial=0))
            )
        )
        steps = [placed]
        for bound, sample in zip(transforms, trace[:-1], strict=False):
            own = [bound.function._for_slice(sample.shape, placed.axis, span) for span in spans]
            if None in own or bound.to_longest:
                break
            singles = [
                x._replace(transforms=[*x.transforms, bound._replace(function=function)])
                for x, (function, _) in zip(placed.singles, own, strict=True)
            ]
            steps.append(placed := _Placed(singles, placed.lengths, own[0][1]))
        while len(steps) > 1 and not all(self._traced(x).placed for x in steps[-1].singles):
            steps.pop()
        return steps[-1], len(steps) - 1

    def _of_whole(self, part: Several, count: int = 0) -> list[BoundTransform]:
        """The transforms from that number on, which are applied after the join."""
        arrays, after = arrays_in(part), part.transforms[count:]
        lists = [in_field(part.transforms, array, self._columns)[count:] for array in arrays]
        if len({array.field.interpolation for array in arrays} - {None}) > 1 and any(
            isinstance(x.function, Resampling) for x in after
        ):
            with self._context(part):
                raise ValueError(
                    "the joined fields differ in `interpolation`, and cannot be resampled as "
                    "one. Give each field the transform"
                )
        return lists[0]

    def _analyse(self, part: Several) -> tuple[list[SampleType], _Placed | None, int]:
        """What the samples are like before each built-in transform and after the last, if that is
        known. Also the arrays' places if they can have any, and the transforms that they do."""
        shaped = list(map(self._shaped, part.parts))
        samples = [each.sample for each in shaped if each.sample]
        if len(samples) < len(shaped):
            return [], None, 0
        joined, axis = self._joined_type(part, samples)
        built_in = [
            x.function
            for x in leading_built_ins(in_field(part.transforms, arrays_in(part)[0], self._columns))
        ]
        with self._context(part):
            trace = trace_transforms(joined, built_in)
            for function, sample in zip(built_in, trace, strict=False):
                function._check_axes(sample.known)
        placed = self._place(part, shaped, joined, axis)
        if placed is None:
            return trace, None, 0
        return trace, *self._hand_down(placed, part.transforms, trace)

    def _shaped(self, part: Any) -> _Shaped:
        if isinstance(part, Single):
            return self._traced(part)
        if isinstance(part, FieldPlan):
            is_known = isinstance(part.value_type, Numbers) and part.shape is not None
            return _Shaped(SampleType(part.shape, part.value_type.dtype) if is_known else None)  # type: ignore[arg-type,attr-defined]
        trace, placed, count = self._analyse(part)
        is_whole = len(trace) == len(part.transforms) + 1
        return _Shaped(
            trace[-1] if is_whole else None, placed if count == len(part.transforms) else None
        )

    def _in_place(self, placed: _Placed, rest: list[BoundTransform]) -> FieldPlan:
        plans, readings = [self.compile(each) for each in placed.singles], []
        axis, total, starts = (
            placed.axis,
            sum(placed.lengths),
            itertools.accumulate(placed.lengths, initial=0),
        )

        def joined(lengths: Any) -> Any:
            return None if lengths is None else (*lengths[:axis], total, *lengths[axis + 1 :])

        for (reading,), start in zip((each.readings for each in plans), starts, strict=False):
            variants = tuple(
                x._replace(lengths=joined(x.lengths), join_axis=axis, join_start=start)
                for x in reading.variants
            )
            readings.append(
                replace(
                    reading,
                    variants=variants,
                    transforms=(*reading.transforms, *rest),
                    shape=joined(reading.shape),
                )
            )
        size = sum(each.sample_bytes for each in plans)
        return replace(
            plans[0],
            shape=readings[0].shape,
            reading=readings[0],
            beside=tuple(readings[1:]),
            sample_bytes=size,
        )

    def compile(self, part: Any) -> FieldPlan:
        if isinstance(part, Single):
            transforms = in_field(part.transforms, part.array, self._columns)
            return compile_field(part.array, part.use, self._index, transforms, self._columns)
        if isinstance(part, FieldPlan):
            return part
        self._context(part)
        trace, placed, count = self._analyse(part)
        rest = [
            each._replace(checked=n + 1 < len(trace))
            for n, each in enumerate(self._of_whole(part, count), count)
        ]
        is_known = len(trace) == len(part.transforms) + 1
        if is_known:
            with self._context(part):
                require_one_turn(trace[-1])
        if placed:
            plan = self._in_place(placed, rest)
            if not rest:
                return plan
        else:
            parts = tuple(map(self.compile, part.parts))
            joining = Joining(
                parts, part.options.axis, isinstance(part.options, Stack), tuple(rest)
            )
            plan = FieldPlan(
                None,
                (),
                True,
                sample_bytes=2 * sum(each.sample_bytes for each in parts),
                joining=joining,
            )
        shape = one_shape(trace[-1:]) if is_known else ()
        return replace(
            plan, value_type="transformed", shape=shape, ragged=True, shape_is_known=is_known
        )
