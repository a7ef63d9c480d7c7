"""Compiles a field: checks its options and transforms against its arrays, and makes its plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import quoted
from ..layout.selection import AxisSelection, Integers, groups
from ..read.ragged import has_runs
from ..read.read import Cast
from ..read.table import Table
from ..samples.index import AxisPlan, Footprint, Index, Use
from ..tensors import NUMPY_DTYPES
from ..transforms.base import Transform, is_built_in
from ..transforms.draws import DrawColumns, disagreement
from ..transforms.passes import BoundTransform, compile_steps, leading_built_ins, scales_of
from ..transforms.steps import Length, SampleType, Varies, fill_of
from .meaning import ArrayOfField
from .options import Field, Joined
from .own_values import as_numbers
from .plan import FieldPlan, Reading, selected_table
from .types import Members, Numbers, Target, numbers_of
from .values import Default
from .variants import Variant, error_context, lacks_genes, make_variants


def bind_transforms(
    fields: Sequence[Field | Joined], columns: DrawColumns
) -> list[list[BoundTransform]]:
    """For all the fields of a dataset, because they may share draws."""
    lists = []
    for field in fields:
        bound: list[BoundTransform] = []
        for function in field._transforms:
            last = bound[-1].function if bound else None
            if isinstance(last, Transform) and (both := last._joined(function)):
                bound[-1] = BoundTransform(both)
            elif isinstance(function, Transform) and is_built_in(function) and function._draws:
                nth = sum(each.function is function for each in bound)
                bound.append(BoundTransform(function, columns.add(function, nth, function._draws)))
            else:
                bound.append(BoundTransform(function))
        lists.append(bound)
        columns.users.update({id(each.function) for each in bound})
    return [[x._replace(shared=columns.is_shared(x.column)) for x in bound] for bound in lists]


def in_field(
    transforms: Sequence[BoundTransform], array: ArrayOfField, columns: DrawColumns
) -> list[BoundTransform]:
    """The transforms with the field's `interpolation` and `resolution`."""
    field, results = array.field, list(transforms)
    for number, bound in enumerate(transforms):
        if is_built_in(bound.function):
            with error_context(array.table, 0):
                own = bound.function._in_field(
                    field.interpolation, field.resolution, columns.users[id(bound.function)] > 1
                )
            # A flip, a turn or a warp means the same on a grid of any fineness.
            results[number] = bound._replace(
                function=own, shared=bound.shared and own._unit == field.resolution
            )
    return results


def _fill(array: ArrayOfField, pad: Any) -> Any:
    """A gene that a file lacks is read as padding."""
    if not lacks_genes(array.table):
        return pad
    default = as_numbers(array.field.default)
    if (
        default is None
        or default.ndim
        or (pad is not None and not np.array_equal(pad, default, equal_nan=True))
    ):
        raise ValueError(
            f"{array.table.place(0)}: `default` stands in for the genes that a file lacks, so it "
            "must be one number, and the same as any number in `pad`."
        )
    return default.item()


def _footprint(array: ArrayOfField, use: Use | None, index: Index) -> Footprint:
    footprint, table = index.footprint(use) if use else Footprint(), array.table
    footprint = footprint._replace(
        fill=_fill(array, None if footprint.pad == "edge" else footprint.pad)
    )
    # On variable-length values, `select` indexes the array, and not the value.
    in_row = array.field.select is None or table.derived_encodings.any()
    # A ragged row is a window on a flat array, with a start and a length of its own.
    is_ragged = (
        footprint.is_one_row and in_row and has_runs(table) and array.field.dtype is not bytes
    )
    return footprint._replace(window=(-1,), is_one_row=False) if is_ragged else footprint


def _used_entries(table: Table, index: Index) -> Integers:
    """The entries whose arrays may be read."""
    used, absent = index.used_entries(), table.absent
    if absent is None:
        return used
    return np.flatnonzero(~absent) if absent[used].all() else used[~absent[used]]


def _matched_axes(variant: Variant) -> list[int | None] | None:
    """For each axis that `select` gives, its place in the selection, or None if its length is 1.
    There is no such list where an index array has made several axes out of one."""
    shape = variant.shape or ()
    long = [number for number, axis in enumerate(variant.selection) if axis.length != 1]
    if [variant.selection[number].length for number in long] != [n for n in shape if n != 1]:
        return None
    return [None if length == 1 else long.pop(0) for length in shape]


def _as_read(
    variant: Variant, footprint: Footprint, table: Table, entries: Integers
) -> SampleType | None:
    """The samples before any transform. None unless each is one tensor."""
    (numbers, is_sequence), target = numbers_of(variant.type), variant.targets[0]
    shape: list[Length] = [*footprint.window, *(variant.shape or ())]
    if variant.shape is None:
        extents = table.shapes[entries][:, list(variant.roles.rest)].T
        shape += [each if np.ptp(each) else int(each[0]) for each in extents]
    if numbers is None or (is_sequence and (shape or target.shape)):
        return None
    if is_sequence or -1 in footprint.window:
        shape[:1] = [Varies.BY_SAMPLE if length < 0 else length for length in variant.row_shape]
    cast = target.casts[0]
    return SampleType(
        (*shape, *target.shape),
        numbers.dtype,
        in_read=not is_sequence and (not variant.selection or _matched_axes(variant) is not None),
        stored=np.dtype(cast.dtype if cast.unpacked_in is None else cast.unpacked_in),
        fill=None if footprint.fill is None else fill_of(footprint.fill, numbers.dtype),
        inner=len(target.shape),
        is_rigid=any(x.points is not None for x in variant.selection) or footprint.window > (0,),
    )


def trace_transforms(
    sample: SampleType | None, transforms: Sequence[Transform]
) -> list[SampleType]:
    """What the samples are like before these built-in transforms, and after each."""
    if sample is None and transforms:
        raise TypeError(
            f"{transforms[0]!r} works on one tensor, and this field gives text, a dict or a list. "
            "Pick numbers with `select` or `columns`, or put a function before it that returns a "
            "tensor"
        )
    trace = [] if sample is None else [sample]
    for transform in transforms:
        trace.append(transform._output(trace[-1]))
    return trace


def _check_default_axes(transform: Transform, samples: list[SampleType]) -> None:
    """A short axis is an error only if it is short in every file, so all are looked at."""
    for rank in {len(each.shape) for each in samples}:
        axes = zip(*(each.known for each in samples if len(each.shape) == rank), strict=True)
        transform._check_axes([None if any(n is None for n in x) else np.hstack(x) for x in axes])


def _check_shared(
    bound: BoundTransform,
    samples: list[SampleType],
    entries: list[Integers],
    table: Table,
    columns: DrawColumns,
) -> None:
    """Compares the lengths that a draw is used on with those in earlier fields, if they are
    known."""
    found: list[Any] = []
    for sample, these in zip(samples, entries, strict=True):
        with error_context(table, int(these[0])):
            found.append(bound.function._shared_lengths(sample.known))
    if any(length is None for each in found for length in each):
        return
    lengths = np.full((len(table), len(found[0])), -1)
    for these, each in zip(entries, found, strict=True):
        lengths[these] = np.column_stack(np.broadcast_arrays(*each))
    if mismatch := columns.mismatch(bound.column, lengths, quoted(table.keys[int(entries[0][0])])):
        with error_context(table, mismatch[0]):
            raise disagreement(bound.function, lengths[mismatch[0]], *mismatch[1:])


def _with_cast(variant: Variant, sample: SampleType) -> Variant:
    """The variant, with casts that scale and fill as its compiled transforms do."""
    numbers = numbers_of(variant.type)[0]
    assert numbers is not None
    numbers, target, fill = replace(numbers, dtype=sample.dtype), variant.targets[0], None
    if sample.fill is not None:
        values = sample.fill.reshape(-1)
        if sample.dtype not in NUMPY_DTYPES:
            values = values.to(torch.complex64 if sample.dtype.is_complex else torch.float32)
        fill = numbers.for_buffer(values.numpy())
    casts = tuple(
        cast._replace(bfloat16=sample.dtype == torch.bfloat16, fill=fill, scales=scales_of(sample))
        for cast in target.casts
    )
    return variant._replace(
        type=numbers, targets=[target._replace(dtype=numbers.buffer_dtype, casts=casts)]
    )


def _with_steps(
    variant: Variant, transforms: Sequence[BoundTransform], trace: list[SampleType]
) -> Variant:
    steps, as_read, passes = compile_steps(transforms, trace)
    variant = _with_cast(variant, as_read)._replace(steps=steps, passes=passes)
    if not passes:
        return variant
    numbers = Numbers(trace[len(transforms)].dtype)
    targets = [Target(numbers.buffer_dtype, (), (Cast(),))]
    return variant._replace(type=numbers, targets=targets, first_target=variant.targets[0])


def _with_axes(
    variant: Variant, footprint: Footprint, index: Index, table: Table, entry: int, rank: int | None
) -> Variant:
    """`rank` is that of a sample after the compiled transforms, if there are any."""
    first: list[AxisPlan] = []
    rest = list(map(AxisPlan, variant.selection))
    if footprint.use:
        first, rest = index.base_selection(footprint, variant.roles.along, variant.selection)
    if table.encoding(entry).bytewise:
        first[-1] = first[-1]._replace(
            selection=first[-1].selection._replace(step=variant.dtype.itemsize)
        )
    hidden = len(first) - len(footprint.window)
    if not variant.selection and (rank is not None or variant.shape is None):
        extents = itertools.repeat(-1) if variant.shape is None else variant.shape
        rest = [
            AxisPlan(AxisSelection((axis,), n))
            for axis, n in zip(variant.roles.rest, extents, strict=False)
        ]
    if rank is None:
        window = [-1 - hidden if length < 0 else length for length in footprint.window]
        others = (
            range(-1 - len(first), -1 - len(first) - len(rest), -1)
            if variant.shape is None
            else variant.shape
        )
        return variant._replace(axes=[*first, *rest], lengths=[*window, *others])
    if variant.selection or not variant.roles.rest:
        single = [axis for axis in rest if axis.selection.length == 1]
        new = AxisPlan(AxisSelection((), 1, 0, 0))
        rest = [new if place is None else rest[place] for place in _matched_axes(variant) or ()]
        first, hidden = [*single, *first], hidden + len(single)
    lengths = range(-1 - hidden, -1 - hidden - rank, -1)
    return variant._replace(axes=[*first, *rest], hidden=hidden, lengths=list(lengths))


def _has_length(variant: Variant, footprint: Footprint) -> bool:
    """Whether `len` of a sample is the length of the first axis of its selection."""
    is_dict = isinstance(variant.type, Members) and not variant.type.single
    rank = len(variant.roles.rest if variant.shape is None else variant.shape)
    return not is_dict and bool(footprint.window or rank)


def one_shape(samples: list[SampleType]) -> tuple[int, ...] | None:
    """The shape that all samples have, with -1 where each batch has its own length."""
    if any(each.varies for each in samples):
        return None
    shapes = {tuple(-1 if n is None else int(np.max(n)) for n in each.known) for each in samples}
    return shapes.pop() if len(shapes) == 1 else None


def _sample_bytes(reading: Reading) -> int:
    variant, shape, footprint = reading.variants[0], reading.shape, reading.footprint
    element = sum(each.dtype.itemsize * math.prod(each.shape) for each in variant.targets)
    if shape is not None and -1 not in shape and not variant.first_target:
        return element * math.prod(shape)
    if variant.first_target:  # the sample is in memory as it was read, and as it ends up
        as_read = variant._replace(targets=[variant.first_target], first_target=None)
        size = _sample_bytes(replace(reading, variants=(as_read,), shape=None))
        return size + element * math.prod(shape or ())
    if footprint.box:
        return element * math.prod(variant.shape or ())
    # The mean size of a row or item. For variable-length values, that of the file stands in.
    table, use = reading.selected, footprint.use
    elements = table.shapes.clip(1).prod(axis=1, dtype=float).sum()
    rows = use.axes.extents().clip(1).prod(axis=1, dtype=float).sum() if use else len(table)
    units = table.encodings[0].itemsize if table.encodings[0].bytewise else 1
    return int(element * elements / rows / units) * abs(math.prod(footprint.window))


def _require_crossable(table: Table, entry: int, variants: list[Variant]) -> None:
    if variants[0].shape is None or len({each.geometry() for each in variants}) > 1:
        raise ValueError(
            f"{table.place(entry)} and its like in other files or groups differ in the shape of a "
            "row, or in the order of its genes, so no window or shift can continue from one to the "
            "next. Drop `across_files`."
        )


def _with_default(plan: FieldPlan, reading: Reading, absent: NDArray[np.bool_]) -> FieldPlan:
    with error_context(reading.stored, int(absent.argmax())):
        if reading.footprint.starts is not None:
            raise ValueError("it is missing, so no window can cross it. Drop `across_files`")
        inner = reading.variants[0].targets[0].shape if reading.is_final else ()
        default = Default(
            reading.array.field.default,
            plan.value_type,
            None if plan.shape is None else plan.shape + inner,
        )
    variant_of = np.where(absent, -1, 0 if reading.variant_of is None else reading.variant_of)
    plan = replace(
        plan, reading=replace(reading, variant_of=variant_of.astype(np.int32)), values=default
    )
    return replace(plan, shape=None, shape_is_known=True, ragged=True) if default.ragged else plan


def require_one_turn(sample: SampleType) -> None:
    if any(length is Varies.BY_TURN for length in sample.shape):
        raise ValueError(
            "`RandomRot90` turns two axes that differ in length, so the samples would differ in "
            "shape. Crop or resize them to a square before it, or to any one shape after it"
        )


class Traced(NamedTuple):
    """A field's variants, and what its built-in transforms make of the samples of each."""

    footprint: Footprint
    variants: list[Variant]
    variant_of: NDArray[np.int32] | None
    entries: list[Integers]  # for each variant, those that have it
    traces: list[list[SampleType]]  # empty without such transforms


def trace_field(
    array: ArrayOfField, use: Use | None, index: Index, built_in: Sequence[Any]
) -> Traced:
    stored, footprint = array.table, _footprint(array, use, index)
    table, used = selected_table(stored, footprint), _used_entries(stored, index)
    variants, variant_of = make_variants(array.field, table, used, footprint)
    entries = (
        [used] if variant_of is None else [used[these] for _, these in groups(variant_of[used])]
    )
    if footprint.starts is not None:
        _require_crossable(stored, int(used[0]), variants)
    traces = []
    for variant, these in zip(variants, entries, strict=True) if built_in else ():
        with error_context(stored, int(these[0])):
            traces.append(trace_transforms(_as_read(variant, footprint, table, these), built_in))
    return Traced(footprint, variants, variant_of, entries, traces)


def compile_field(
    array: ArrayOfField,
    use: Use | None,
    index: Index,
    transforms: list[BoundTransform],
    columns: DrawColumns,
) -> FieldPlan:
    """`use` is None for a field that gives each sample a whole array. The transforms have been
    through `in_field`."""
    transforms, built_in = (
        list(transforms),
        [each.function for each in leading_built_ins(transforms)],
    )
    footprint, variants, variant_of, entries, traces = trace_field(array, use, index, built_in)
    stored, table = array.table, selected_table(array.table, footprint)
    points = [list(samples) for samples in zip(*traces, strict=True)]
    for number, transform in enumerate(built_in):
        with error_context(stored, int(entries[0][0])):
            _check_default_axes(transform, points[number])
        transforms[number] = transforms[number]._replace(checked=True)
    for trace, these in (
        zip(traces, entries, strict=False) if len(built_in) == len(transforms) else ()
    ):
        with error_context(stored, int(these[0])):
            require_one_turn(trace[-1])
    for bound, samples in zip(transforms, points[:-1], strict=False):
        if bound.shared:
            _check_shared(bound, samples, entries, stored, columns)

    count = sum(all(sample.in_read for sample in samples) for samples in points[1:])
    first, inner = variants[0], len(variants[0].targets[0].shape)
    alike = first.shape is not None and all(each.shape == first.shape for each in variants)
    shape = footprint.window + (first.shape or ()) if alike and -1 not in footprint.window else None
    if count and (shape := one_shape(points[count])) is not None:
        shape = shape[: len(shape) - inner]
    measures = (
        count < len(transforms)
        and transforms[count].function is len
        and not (count and points[count][0].in_memory)
        and all(_has_length(each, footprint) for each in variants)
    )
    for number, (variant, these) in enumerate(zip(variants, entries, strict=True)):
        rank = len(traces[number][count].shape) - len(variant.targets[0].shape) if count else None
        variant = _with_axes(variant, footprint, index, table, int(these[0]), rank)
        if count:
            variant = _with_steps(variant, transforms[:count], traces[number])
        variants[number] = variant._replace(targets=[]) if measures else variant

    reading = Reading(
        array, footprint, tuple(variants), variant_of, tuple(transforms), count, measures, shape
    )
    plan = FieldPlan(
        variants[0].type.value_type,
        shape,
        shape is None or variants[0].type.ragged,
        reading,
        sample_bytes=_sample_bytes(reading),
    )
    if not reading.is_final:
        is_known = len(built_in) == len(transforms)
        final = one_shape(points[-1]) if is_known else ()
        plan = replace(
            plan,
            value_type="transformed",
            shape=final,
            ragged=True,
            shape_is_known=is_known,
            final_dtype=points[-1][0].dtype if is_known else torch.int64 if measures else None,
        )
    return plan if stored.absent is None else _with_default(plan, reading, stored.absent)
