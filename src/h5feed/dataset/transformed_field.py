"""The field that has transforms. Those that are compiled change its selection and its cast, and
the rest run on the samples once they are read."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ..batch.memory import as_numpy
from ..errors import add_note, call_user, name_of, quoted
from ..fields.options import Field
from ..fields.stacks import Stack, unstack
from ..fields.variants import FieldReader, error_context
from ..layout.selection import AxisSelection, Integers, PerSample, Selection, groups
from ..read.table import Table
from ..samples.index import Index, Samples, describe_position
from ..transforms.base import Normalize
from ..transforms.draws import DrawColumns, Draws, disagreement
from .array_field import ArrayField
from .compiler import Step, Trace, compiled_reader, is_built_in, make_steps, trace
from .cuts import Cut
from .selections import FieldSelection
from .view import View, largest

T = TypeVar("T")
# Work on one part of a batch. At each `Pad` without a length, it yields the longest length that it
# has, and is sent the longest in the whole batch.
Padding = Generator[int, int, T]


def _lengths(shape: tuple[int, ...] | Integers) -> list[PerSample]:
    """The length of each axis. It is an int wherever all samples agree."""
    if isinstance(shape, tuple):
        return list(shape)
    columns = shape.T.copy()
    return [each if largest(each) != -largest(-each) else largest(each) for each in columns]


def _match_axes(reader: FieldReader) -> list[int | None] | None:
    """For each axis that `select` gives, its place in the reader's selection, or None if its length
    is 1. There is no such list where an index array has made several axes out of one."""
    shape = reader.shape or ()
    long = [number for number, axis in enumerate(reader.selection) if axis.length != 1]
    if [reader.selection[number].length for number in long] != [n for n in shape if n != 1]:
        return None
    return [None if length == 1 else long.pop(0) for length in shape]


class _Compiled(NamedTuple):
    reader: FieldReader
    sources: list[int | None] | None  # see `_match_axes`; None without `select`
    tiles: int


class TransformedField(ArrayField):
    def __init__(
        self,
        field: Field,
        stored: Table,
        cut: Cut,
        index: Index,
        columns: DrawColumns,
        numpy: bool,
    ) -> None:
        super().__init__(field, stored, cut, index)
        self._columns, self._numpy = columns, numpy
        steps = make_steps(field._transforms, columns)
        entries = self._entries_of_readers(index)
        traces, count = [], len(steps)
        for reader, these in zip(self._readers, entries, strict=True):
            shape = _lengths(self._shape(reader, these, len(these), cut.window))
            with error_context(stored, int(these[0])):
                traces.append(trace(steps, reader, shape, cut))
            count = min(count, traces[-1].compilable if _can_compile(reader) else 0)
        self._check_default_axes(steps, traces, int(entries[0][0]))
        self._check_shared(steps, traces, entries)

        self._in_read, self._after = steps[:count], steps[count:]
        self._compiled = [
            _Compiled(
                compiled_reader(reader, each.stages[count]),
                _match_axes(reader) if reader.selection or not reader.axes.rest else None,
                each.stages[count].tiles,
            )
            for reader, each in zip(self._readers, traces, strict=True)
            if count
        ]
        self._compiled_readers = [each.reader for each in self._compiled]
        indexed = all(each.indexed for each in traces)
        self.measures = bool(self._after) and self._after[0].function is len and indexed
        self._after = self._after[self.measures :]
        inner = len(self._readers[0].targets[0].shape)
        if count:
            self.outcome = self._compiled[0].reader.type.outcome
            one = _one_shape(traces, count)
            self.shape = None if one is None else one[: len(one) - inner]
            self.sample_bytes = self._bytes(self._compiled[0].reader, self.shape)
        if self.measures:
            self.sample_bytes = 0
        self.reads_ragged = self.ragged = self.shape is None
        if self.has_more:
            self.shape_is_known = all(is_built_in(step.function) for step in steps)
            self.outcome, self.ragged = "transformed", True
            self.shape = _one_shape(traces, -1) if self.shape_is_known else ()

    @property
    def has_more(self) -> bool:
        """Whether anything is left to do after the read."""
        return self.measures or bool(self._after)

    @property
    def runs_transforms(self) -> bool:
        return bool(self._after)

    def _entries_of_readers(self, index: Index) -> list[Integers]:
        used = self._used(index)
        if self._reader_of is None:
            return [used]
        return [used[these] for _, these in groups(self._reader_of[used])]

    def _check_default_axes(self, steps: list[Step], traces: list[Trace], entry: int) -> None:
        """A short axis is an error only if it is short in every file, so all are looked at."""
        for number in range(min(len(each.stages) for each in traces) - 1):
            shapes = [each.stages[number].shape for each in traces]
            transform: Any = steps[number].function
            for rank in set(map(len, shapes)):
                axes = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
                lengths = [None if any(n is None for n in x) else np.hstack(x) for x in axes]
                with error_context(self.stored, entry):
                    transform._check_axes(lengths)
            steps[number] = steps[number]._replace(checked=True)

    def _check_shared(
        self, steps: list[Step], traces: list[Trace], entries: list[Integers]
    ) -> None:
        """Compares the lengths that each draw is used on with those in earlier fields."""
        for transform, column, _ in (step for step in steps if step.column >= 0):
            found: list[Any] = [each.lengths.get(column) for each in traces]
            if any(each is None for each in found):
                self._columns.unchecked.add(column)
                continue
            lengths = np.full((len(self.stored), len(found[0])), -1)
            for these, each in zip(entries, found, strict=True):
                lengths[these] = np.column_stack(np.broadcast_arrays(*each))
            name = quoted(self.stored.keys[int(entries[0][0])])
            if mismatch := self._columns.mismatch(column, lengths, name):
                with error_context(self.stored, mismatch[0]):
                    raise disagreement(transform, lengths[mismatch[0]], *mismatch[1:])

    def _draws(self, step: Step, draws: Draws, rows: Any, shape: Sequence[Any]) -> Any:
        transform: Any = step.function
        if step.column < 0:
            return None
        if step.column in self._columns.unchecked and self._columns.uses[step.column] > 1:
            lengths = [shape[axis] for axis in transform._on(shape)]
            draws.agree(transform, rows, step.column, lengths)
        return draws.values[rows, step.column : step.column + transform._draws]

    def compile(self, selected: FieldSelection, draws: Draws) -> Padding[FieldSelection]:
        """The selection that gives the samples with the compiled transforms applied."""
        if not self._in_read:
            return selected
        samples, rows = selected.samples, slice(None) if selected.slots is None else selected.slots
        number = 0
        if self._reader_of is not None and samples.size:
            number = self._reader_of[samples.each_entry()[0]]
        reader, places, tiles = self._compiled[number]
        shape, inner = _lengths(selected.shape), len(reader.targets[0].shape)
        view = View([*shape, *reader.targets[0].shape])
        for step in self._in_read:
            transform: Any = step.function
            try:
                if step.to_longest:
                    length = view.axes[transform._on(view.shape)[0]].length
                    transform = transform._to((yield largest(length)))
                transform._change(view, self._draws(step, draws, rows, view.shape))
            except ValueError as error:
                add_note(error, self._note(samples, 0, transform))
                raise
        del view.axes[len(view.axes) - inner :]
        if tiles:
            view.axes[-2].scale_step = view.axes[-1].length

        fixed, sources = self._sources(selected, shape, places)
        lengths = view.shape
        result: Any = tuple(lengths)
        if not all(type(length) is int for length in lengths):
            result = np.column_stack(np.broadcast_arrays(*lengths))
        selection = (*fixed, *view.selection(sources))
        split = self._split(self._compiled_readers)
        return FieldSelection(
            *selected[:2],
            selection,
            reader,
            samples,
            selected.slots,
            result,
            split,
            view.scale_start,
        )

    def _sources(
        self, selected: FieldSelection, shape: list[PerSample], places: list[int | None] | None
    ) -> tuple[Selection, list[AxisSelection | None]]:
        """Splits a selection into the axes that the sample does not show, and those it does."""
        selection, reader = selected.selection, selected.reader
        stop = len(selection) - len(reader.selection)
        start = stop - len(self.cut.window)
        fixed, window, rest = selection[:start], selection[start:stop], selection[stop:]
        if places is None:
            whole = zip(reader.axes.rest, shape[len(window) :], strict=True)
            return fixed, [*window, *(AxisSelection((axis,), length) for axis, length in whole)]
        fixed += tuple(axis for axis in rest if axis.length == 1)
        return fixed, [*window, *(None if place is None else rest[place] for place in places)]

    def _note(self, samples: Samples, position: int, function: object) -> str:
        entry = int(samples.each_entry()[position]) if samples.size else 0
        at = describe_position(entry, samples.positions()[position] if samples.size else None)
        place = f"{self.stored.place(entry)}, {at}"
        return f"It happened in the field's transform {name_of(function)}, on {place}."

    def finish(self, stack: Stack, samples: Samples, draws: Draws) -> Padding[Iterator[Any]]:
        """Applies the transforms that are left. The last of them run as the result is iterated."""
        steps = self._after
        while steps and isinstance(stack, torch.Tensor) and _works_on_stack(steps[0], stack):
            stack, steps = steps[0].function(stack), steps[1:]
        values: Any = unstack(stack)
        start = 0
        for stop in (number for number, step in enumerate(steps) if step.to_longest):
            pad: Any = steps[stop].function
            # `Pad` itself comes last here, so that it checks each sample and makes it a tensor.
            values = list(self._apply(steps[start : stop + 1], values, samples, draws))
            longest = yield max((x.shape[pad._axes[0]] for x in values), default=0)
            values = self._apply([Step(pad._to(longest))], values, samples, draws)
            start = stop + 1
        return self._apply(steps[start:], values, samples, draws)

    def _apply(
        self, steps: list[Step], values: Any, samples: Samples, draws: Draws
    ) -> Iterator[Any]:
        for position, value in enumerate(values):
            for step in steps:
                function: Any = step.function
                try:
                    if step.column < 0 and not step.checked:
                        value = call_user(function, as_numpy(value) if self._numpy else value)
                    else:
                        value = function._tensor(value)
                        if not step.checked:
                            function._check_axes(value.shape, alone=True)
                        numbers = self._draws(step, draws, position, value.shape)
                        value = function._apply(value, numbers)
                except Exception as error:
                    add_note(error, self._note(samples, position, function))
                    raise
            yield value

    def explain(self) -> str:
        lines = [super().explain()]
        if self._in_read:
            names = ", ".join(name_of(step.function) for step in self._in_read)
            lines.append(f"Compiled into the read: {names}.")
        if self.measures:
            lines.append("`len` is answered without reading the values.")
        if self._after:
            names = ", ".join(name_of(step.function) for step in self._after)
            lines.append(f"Applied to each sample after the read: {names}.")
        return "\n    ".join(lines)


def _can_compile(reader: FieldReader) -> bool:
    return not reader.selection or _match_axes(reader) is not None


def _works_on_stack(step: Step, stack: torch.Tensor) -> bool:
    """Broadcasting starts from the last axis, so `Normalize` can take a whole batch at once."""
    return type(step.function) is Normalize and step.function._mean.ndim < stack.ndim


def _one_shape(traces: list[Trace], stage: int) -> tuple[int, ...] | None:
    """The shape that all samples have at a stage, with -1 where each batch has its own length."""
    shapes = set()
    for each in traces:
        if each.stages[stage].varies:
            return None
        shapes.add(tuple(-1 if n is None else int(np.max(n)) for n in each.stages[stage].shape))
    return shapes.pop() if len(shapes) == 1 else None
