"""Makes one stack of what the core has read for a field, and of whatever else supplies it.

A field that is one tensor as it was read needs none of this.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from ..errors import TextError, add_note, call_user, name_of
from ..fields.plan import Joining
from ..fields.stacks import Ragged, Split, Stack, interleave, unstack
from ..fields.types import FieldType, Numbers
from ..fields.variants import Variant
from ..layout.selection import Integers
from ..samples.index import Position, Samples, describe_position
from ..tensors import NUMPY_DTYPES, as_numpy, tensor_of
from ..transforms.crops import Pad
from ..transforms.draws import Draws
from ..transforms.passes import BoundTransform, apply_in_core, leading_built_ins
from .collate import collate_ragged, stacks_as_usual
from .collector import Collector
from .memory import Allocate, empty_tensor, private
from .program import Program

# What a field's transforms return is collected as it comes.
Assembled = Stack | Collector


class Piece(NamedTuple):
    """The samples of a batch that share the buffers of one field."""

    label: int  # of one of their variants
    slots: Integers  # their places in the batch, in rising order
    shapes: list[list[int]]  # one for all of them, or one for each
    buffers: list[NDArray[Any]]  # with their shape, or else flat


class Context(NamedTuple):
    """What assembling needs to know of a batch."""

    program: Program
    numbers: Integers
    draws: Draws | None
    allocate: Allocate
    pieces: Callable[[int], list[Piece]]  # of a field
    split: Callable[[], dict[int, tuple[Integers, Samples]]]  # what `Program.split` gives for it

    def place(self, field: int, slot: int) -> tuple[str, int, Position]:
        """The array that a sample takes a field from, and the sample's entry and position."""
        dataset, entry, position = self.program.locate(int(self.numbers[slot]))
        return (
            self.program.fields[field].plans[dataset].readings[0].stored.place(entry),
            entry,
            position,
        )

    def note(self, field: int, slot: int, function: object) -> str:
        place, *sample = self.place(field, slot)
        at = describe_position(*sample)  # type: ignore[arg-type]
        return f"It happened in the field's transform {name_of(function)}, on {place}, {at}."


def values_of(stack: Assembled, split: Split = torch.unbind) -> Sequence[Any]:
    return stack.values(split) if isinstance(stack, Collector) else unstack(stack, split)


def collated(stack: Assembled, in_tuple: bool = False) -> Any:
    """What `default_collate` makes of the values. In a tuple, it leaves text as a tuple."""
    if isinstance(stack, torch.Tensor):
        return stack
    if isinstance(stack, Collector):
        return stack.collated(collate_ragged, in_tuple)
    if isinstance(stack, dict):
        return {name: collated(member) for name, member in stack.items()}
    if isinstance(stack, Ragged) or not stack:
        return list(stack)
    if stack[0] is None:  # missing text, which `default_collate` takes only after other text
        return tuple(stack) if in_tuple else stack
    return default_collate(tuple(stack) if in_tuple else stack)  # type: ignore[arg-type]


def _merge(
    pieces: Sequence[tuple[NDArray[np.int64], Any]], ragged: bool, allocate: Allocate
) -> Stack:
    """One stack from several, each with the slots that its samples take, in rising order."""
    if ragged:
        return Ragged(interleave([(slots, unstack(stack)) for slots, stack in pieces]))
    first: torch.Tensor | dict[str, Any] | list[Any] = pieces[0][1]
    if len(pieces) == 1:
        return first
    if isinstance(first, dict):
        members = {name: [(slots, stack[name]) for slots, stack in pieces] for name in first}
        return {name: _merge(member, False, allocate) for name, member in members.items()}
    if isinstance(first, list):
        return type(first)(interleave(pieces))
    # As integers where NumPy lacks the dtype: torch cannot index every dtype that it has.
    dtype = np.dtype(NUMPY_DTYPES.get(first.dtype, f"i{first.element_size()}"))
    out = allocate((sum(len(slots) for slots, _ in pieces), *first.shape[1:]), dtype)
    tensor = tensor_of(out)
    for slots, stack in pieces:
        out[slots] = stack.view(tensor.dtype).numpy()
    return tensor if tensor.dtype == first.dtype else tensor.view(first.dtype)


def _each_sample(piece: Piece, kind: FieldType) -> Iterator[Any]:
    shapes = piece.shapes * (len(piece.slots) if len(piece.shapes) == 1 else 1)
    flat = piece.buffers
    if len(piece.shapes) == 1:
        flat = [
            each.reshape(
                math.prod(each.shape[: 1 + len(shapes[0])]), *each.shape[1 + len(shapes[0]) :]
            )
            for each in flat
        ]
    stops = itertools.accumulate(map(math.prod, shapes), initial=0)
    for shape, (start, stop) in zip(shapes, itertools.pairwise(stops), strict=True):
        yield unstack(
            kind.assemble(each[start:stop].reshape(1, *shape, *each.shape[1:]) for each in flat)
        )[0]


def _bad_text(context: Context, field: int, piece: Piece, kind: FieldType) -> TextError:
    samples = _each_sample(piece, kind)
    for slot in piece.slots.tolist():
        try:
            next(samples)
        except UnicodeDecodeError as error:
            place, entry, position = context.place(field, slot)
            row = "" if position is None else f" at {describe_position(entry, position)}"
            return TextError(
                f"{place} has text{row} that is not UTF-8 ({error.object[:40]!r}). Keep it raw "
                "with `Field(key, dtype=bytes)`. An attribute can be read with `h5feed.open`."
            )
    raise AssertionError("some sample failed to decode")


def _stack(context: Context, field: int, piece: Piece, variant: Variant) -> Stack:
    kind, shapes = variant.type, piece.shapes
    if not variant.targets:  # only `len` was asked for
        return [shape[0] for shape in shapes] * (len(piece.slots) if len(shapes) == 1 else 1)
    try:
        if len(shapes) == 1:
            return kind.assemble(iter(piece.buffers))
        if not isinstance(kind, Numbers):
            return Ragged(_each_sample(piece, kind))
    except UnicodeDecodeError:
        raise _bad_text(context, field, piece, kind) from None
    parts = kind.assemble(iter(piece.buffers)).split_with_sizes(list(map(math.prod, shapes)))
    added = variant.targets[0].shape
    if not added and set(map(len, shapes)) == {1}:
        return Ragged(parts)
    return Ragged(map(Tensor.view, parts, [(*shape, *added) for shape in shapes]))


class _Supply(NamedTuple):
    """Some samples' values, and the transforms that they have yet to pass."""

    slots: Integers
    values: Any
    transforms: Sequence[BoundTransform] = ()
    numpy: bool = False  # whether the user's own functions take arrays


class _Rows:
    """The buffer of a field whose last transforms the core applies, so that it writes there."""

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        self.buffer: Tensor | None = None
        self.filled = 0

    def begin(self, first: Tensor) -> None:
        self.buffer = empty_tensor((self._count, *first.shape), first.dtype, self._allocate)
        self.buffer[0], self.filled = first, 1


def _on_tensor(bound: BoundTransform, value: Any, draws: Draws | None, slot: int) -> Tensor:
    function, column, shared, checked = bound
    value, numbers = function._tensor(value), None
    if not checked:
        function._check_axes(value.shape, alone=True)
    if draws and column >= 0:
        numbers = draws.values[slot, column : column + function._draws]
    if draws and shared:
        draws.agree(function, slot, column, function._shared_lengths(value.shape))
    return function._apply(value, numbers)  # type: ignore[no-any-return]


def _apply(
    context: Context,
    field: int,
    supply: _Supply,
    transforms: Sequence[BoundTransform],
    rows: _Rows | None = None,
) -> Iterator[Any]:
    runs = [leading_built_ins(transforms[number:]) for number in range(len(transforms))]
    for row, (slot, value) in enumerate(zip(supply.slots.tolist(), supply.values, strict=True)):
        number = 0
        while number < len(transforms):
            bound, run, done = transforms[number], runs[number], 0
            try:
                if not run:
                    value = call_user(bound.function, as_numpy(value) if supply.numpy else value)
                elif not isinstance(
                    bound.function, Pad
                ):  # which may have a new length in each batch
                    last = rows if number + len(run) == len(transforms) else None
                    value, done = apply_in_core(
                        run, value, context.draws, slot, last.buffer if last else None, row
                    )
                    if last and last.buffer is not None and done and value is None:
                        value, last.filled = last.buffer[row], last.filled + 1
                    elif last and done == len(run) and row == 0:
                        last.begin(value)
                if run and not done:
                    value = _on_tensor(bound, value, context.draws, slot)
            except Exception as error:
                add_note(error, context.note(field, slot, bound.function))
                raise
            number += done or 1
        yield value


def _transformed(
    context: Context, field: int, supplies: list[_Supply], rows: _Rows | None
) -> list[Iterator[Any]]:
    """The supplies go in step from one `Pad` without a length to the next. The transforms after the
    last of those run as the results are iterated."""
    while True:
        pads: dict[int, Any] = {}
        for n, supply in enumerate(supplies):
            if stop := next((i + 1 for i, x in enumerate(supply.transforms) if x.to_longest), 0):
                # `Pad` itself comes last here, so that it checks each sample and makes it a tensor.
                values = list(_apply(context, field, supply, supply.transforms[:stop]))
                pads[n] = supply.transforms[stop - 1].function
                supplies[n] = supply._replace(values=values, transforms=supply.transforms[stop:])
        if not pads:
            return [_apply(context, field, each, each.transforms, rows) for each in supplies]
        longest = max(
            (x.shape[pad._axes[0]] for n, pad in pads.items() for x in supplies[n].values),
            default=0,
        )
        for n, pad in pads.items():
            supplies[n] = supplies[n]._replace(
                transforms=(BoundTransform(pad._to(longest)), *supplies[n].transforms)
            )


def _merged(
    stacks: list[tuple[Integers, Stack]], ragged: bool, allocate: Allocate
) -> tuple[Integers, Stack]:
    """Stacks of one type as one, whose samples need not be all of the batch."""
    if len(stacks) == 1 and not ragged:
        return stacks[0]
    slots = np.sort(np.concatenate([each for each, _ in stacks]))
    return slots, _merge(
        [(slots.searchsorted(own), stack) for own, stack in stacks], ragged, allocate
    )


def _join(
    context: Context, field: int, joining: Joining, parts: list[int], slots: Integers
) -> Iterator[Tensor]:
    private_parts = context._replace(allocate=private)
    columns = [values_of(assemble(private_parts, part)) for part in parts]
    for slot, values in zip(slots.tolist(), zip(*columns, strict=True), strict=True):
        try:
            yield (torch.stack if joining.stacks else torch.cat)(
                list(map(torch.as_tensor, values)), joining.axis
            )
        except (RuntimeError, TypeError, IndexError) as error:
            place, entry, position = context.place(field, slot)
            given = ", ".join(
                str(tuple(x.shape)) if hasattr(x, "shape") else type(x).__name__ for x in values
            )
            raise ValueError(
                f"{place}, {describe_position(entry, position)}: its fields give {given}, which "
                f"cannot be joined on axis {joining.axis}. Make them tensors that fit, with a "
                "transform or a `default` of that shape."
            ) from error


def assemble(context: Context, field: int) -> Assembled:
    pieces, parts = context.pieces(field), context.split
    program = context.program
    joined = program.fields[field]
    final: list[tuple[Integers, Stack]] = []
    unfinished: dict[int, list[tuple[Integers, Stack]]] = {}
    kinds, shapes = set[Hashable](), set[Hashable]()
    for piece in pieces:
        variant, _, dataset, _ = program.variants[piece.label]
        stack = piece.slots, _stack(context, field, piece, variant)
        if joined.readings[dataset].is_final:
            final.append(stack)
            kinds.add(variant.type.value_type)
            shapes.update(map(tuple, piece.shapes[:1]) if len(piece.shapes) == 1 else (0, 1))
        else:
            unfinished.setdefault(dataset, []).append(stack)
    for dataset, (slots, samples) in parts().items() if joined.has_values else ():
        if (plan := joined.plans.get(dataset)) is None or plan.values is None:
            continue
        if plan.reading and plan.reading.variant_of is not None:
            absent = np.flatnonzero(plan.reading.variant_of[samples.entries] < 0)
            slots, samples = slots[absent], samples.take(absent)
        if len(slots) or not plan.reading:
            final.append((slots, plan.values.take(samples)))
            kinds.add(plan.values.value_type)

    if not unfinished and not joined.parts and len(kinds) == 1:
        ragged = joined.varies or len(shapes) > 1
        return (
            final[0][1]
            if len(final) == 1 and type(final[0][1]) is Ragged
            else _merged(final, ragged, context.allocate)[1]
        )
    supplies = [_Supply(slots, unstack(stack)) for slots, stack in final]
    for dataset, stacks in unfinished.items():
        reading = joined.readings[dataset]
        slots, values = _merged(stacks, reading.shape is None and not reading.measures, private)
        transforms = reading.in_python
        while (
            transforms
            and isinstance(values, Tensor)
            and transforms[0].checked
            and transforms[0].function._takes_batch(values)
        ):
            values, transforms = transforms[0].function(values), transforms[1:]
        supplies.append(_Supply(slots, unstack(values), transforms, program.plans[dataset].numpy))
    for dataset, (slots, _) in parts().items() if joined.parts else ():
        if dataset in joined.parts and (joining := joined.plans[dataset].joining):
            joined_values = _join(context, field, joining, joined.parts[dataset], slots)
            supplies.append(
                _Supply(slots, joined_values, joining.transforms, program.plans[dataset].numpy)
            )
    count = sum(len(each.slots) for each in supplies)
    is_stacked = len(supplies) == 1 and not joined.varies and stacks_as_usual()
    rows = _Rows(count, context.allocate) if is_stacked else None
    results: Any = _transformed(context, field, supplies, rows)
    if len(supplies) == 1:
        first = list(itertools.islice(results[0], 1))
        if rows and rows.buffer is not None:
            first += results[0]
            if rows.filled == count:
                return rows.buffer
        results = itertools.chain(first, results[0])
    elif supplies:
        slots = np.sort(np.concatenate([each.slots for each in supplies]))
        results = interleave(
            [
                (slots.searchsorted(x.slots), list(each))
                for x, each in zip(supplies, results, strict=True)
            ]
        )
    return Ragged(results) if joined.varies else Collector(results, count, context.allocate)
