"""The batch: a ticket for some samples, and their assembly.

Indexing a dataset, `__getitems__`, the loader's threads and its workers all use this one class.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .. import _core
from ..errors import CastError, add_note, call_user
from ..layout.selection import Integers
from ..read.blocks import started
from ..read.read import Output
from ..read.reads import Reads
from ..samples.index import Samples
from ..tensors import as_numpy, tensor_of
from ..transforms.draws import Draws, uniform
from ..transforms.steps import SampleType
from . import memory
from .assembly import Context, Piece, assemble, collated, values_of
from .collate import LastCollate, collate_ragged, offer, stacks_as_usual
from .collector import Collector
from .misfits import explain_misfit
from .program import DatasetPlan, Program
from .structure import as_batch, as_sample, as_samples, build

_MOST_NOTED = 4
_FIRST = operator.itemgetter((0, ...))

Collate = Callable[[list[Any]], Any]
# Each dataset's `transform` of whole samples, or None if no dataset has one.
Transforms = Sequence[Callable[[Any], Any] | None] | None


def _fails(plan: DatasetPlan, numbers: Integers) -> bool:
    batch = Batch(Program([plan]), numbers, memory.private)
    batch.explains_misfits = False
    try:
        batch.finish()
    except CastError:
        return True
    return False


class Batch(Reads):
    """Creating a batch draws its random numbers and submits it. `start` may then have the core's
    threads plan and read it ahead of time.

    `finish` waits for the reads and runs the fields' transforms, and may be called on any thread.
    The methods that give the result call it if nobody has, and they run the dataset's `transform`
    and the `collate_fn`.
    """

    explains_misfits = True
    field_seconds = sample_seconds = 0.0  # in the two kinds of transform
    _is_started = _is_read = False
    _draws: Draws | None = None
    _stacks: list[Any] | None = None
    _parts: dict[int, tuple[Integers, Samples]] | None = None

    def __init__(
        self,
        program: Program,
        numbers: Integers,
        allocate: memory.Allocate,
        transforms: Transforms = None,
        generator: torch.Generator | None = None,
    ) -> None:
        self._program, self._numbers, self.transforms = program, numbers, transforms
        self.count, self._for_result = len(numbers), allocate
        # A dataset's `transform` may return a view that torch does not know to be of pinned memory.
        self._allocate = memory.private if transforms else allocate
        if program.stagings:
            program.tend_stagings()
        values = lengths = buffers = None
        if program.draws:
            values = uniform(self.count, program.draws, generator)
            lengths = np.full(values.shape, -1) if program.shares_draws else None
            self._draws = Draws(values, lengths)
        if self._allocate is not memory.private:  # otherwise the core takes its own
            buffers = [
                [allocate((self.count, *shape), dtype) for shape, dtype in field.buffers]
                for field in program.fields
            ]
        self._ticket = program.core.submit(numbers, values, lengths, buffers)

    def start(self, pool: _core.Pool, threads: int) -> None:
        self._is_started = True
        self._ticket.start(pool, threads, True)

    def _context(self) -> Context:
        return Context(
            self._program, self._numbers, self._draws, self._allocate, self._pieces, self._split
        )

    def _pieces(self, field: int) -> list[Piece]:
        return [Piece(**each) for each in self._ticket.pieces(field)]

    def _outputs(
        self, label: int, output: int, own: Any
    ) -> tuple[np.dtype[Any], tuple[Output, ...]]:
        """For a read that the core leaves to Python."""
        variants = self._program.variants
        variant, field, _, _ = variants[label]
        if target := variant.first_target:
            return variant.dtype, tuple(target.outputs(own.view(target.dtype)))
        piece = next(each for each in self._pieces(field) if variants[each.label][3] == output)
        size = sum(map(math.prod, piece.shapes)) * (
            len(piece.slots) if len(piece.shapes) == 1 else 1
        )
        outputs = (
            x.outputs(buffer.reshape(size, *x.shape))
            for x, buffer in zip(variant.targets, piece.buffers, strict=True)
        )
        return variant.dtype, tuple(itertools.chain.from_iterable(outputs))

    def _explain_misfit(self, error: CastError) -> CastError:
        parts = self._program.split(self._numbers).items() if self.explains_misfits else ()
        found = (
            explain_misfit(self._program.plans[n], samples.numbers, _fails)
            for n, (_, samples) in parts
        )
        return next(filter(None, found), error)

    def _explain_shape(self, field: int, transform: int, slot: int, shape: list[int]) -> Exception:
        """Asks the transform what is wrong with the sample."""
        dataset = self._program.locate(int(self._numbers[slot]))[0]
        reading = self._program.fields[field].readings[dataset]
        function, column, shared, _ = reading.transforms[transform]
        shape = [*shape, *(n for target in reading.variants[0].targets for n in target.shape)]
        try:
            if self._draws and shared:
                self._draws.agree(function, slot, column, function._shared_lengths(shape))
            function._output(SampleType(tuple(shape), torch.float64))
        except ValueError as error:
            add_note(error, self._context().note(field, slot, function))
            return error
        raise AssertionError("the core refused a sample that suits its transform")

    def wait(self) -> None:
        """Waits for the reads, and runs none of the user's code."""
        if self._is_read:
            return
        if not self._is_started:
            started(self._ticket)
        try:
            self.complete(self._ticket, self._program.tables, self._outputs)
        except CastError as error:
            raise self._explain_misfit(error) from None
        except _core.ShapeError as error:
            raise self._explain_shape(*error.args) from None
        self._is_read = True

    def finish(self) -> list[Any]:
        """Each field's stack."""
        if self._stacks is not None:
            return self._stacks
        if not self._is_read:
            self.wait()
        program = self._program
        wrap: Any = torch.from_numpy if self._allocate is memory.private else tensor_of
        stacks: list[Any] = list(map(wrap, self._ticket.arrays(program.tensors)))
        if program.others:
            start = perf_counter()
            try:
                for field in program.others:
                    if values := program.fields[field].only_values:
                        stacks.insert(field, values.take(self._split()[0][1]))
                    else:
                        stacks.insert(
                            field,
                            assemble(self._context(), field),
                        )
            except CastError as error:
                raise self._explain_misfit(error) from None
            self.field_seconds = perf_counter() - start
        self._stacks = stacks
        del self._ticket  # which frees the buffers that transforms took their samples from
        return stacks

    def _split(self) -> dict[int, tuple[Integers, Samples]]:
        if self._parts is None:
            self._parts = self._program.split(self._numbers)
        return self._parts

    def stacked(self) -> Any:
        """What `default_collate` would make of the samples, if there were no `transform`."""
        program, stacks = self._program, self._stacks or self.finish()
        if program.others:
            stacks = stacks.copy()
            for field in program.others:
                stacks[field] = collated(stacks[field], program.fields[field].in_tuple)
        return build(program.structures[0][0], stacks, as_batch)

    def _datasets(self) -> list[int]:
        """Each sample's."""
        if len(self._program.plans) == 1:
            return [0] * self.count
        return (self._program.firsts.searchsorted(self._numbers, "right") - 1).tolist()  # type: ignore[no-any-return]

    def _samples(self, last: LastCollate | None) -> Iterable[Any]:
        """The dataset's `transform` runs as the result is iterated."""
        program, stacks = self._program, self.finish()
        split: Any = torch.unbind
        if last and not self.transforms and not program.numpy and len(program.structures) == 1:
            split = functools.partial(offer, last=last)
        values = list(map(values_of, stacks, itertools.repeat(split)))
        if len(program.structures) == 1:
            samples = list(build(program.structures[0][0], values, as_samples))
        else:
            waiting: dict[int, Iterator[Any]] = {}
            for structure, datasets, fields in program.structures:
                waiting |= dict.fromkeys(
                    datasets, iter(build(structure, values[fields], as_samples))
                )
            samples = [next(waiting[dataset]) for dataset in self._datasets()]
        if program.numpy:
            samples = [
                as_numpy(x) if program.plans[n].numpy else x
                for x, n in zip(samples, self._datasets(), strict=True)
            ]
        return self._transformed(samples, self.transforms) if self.transforms else samples

    def _transformed(self, samples: list[Any], transforms: Sequence[Any]) -> Iterator[Any]:
        """They run in the batch's order, so that random transforms draw as in a DataLoader."""
        start = perf_counter()
        for slot, (dataset, sample) in enumerate(zip(self._datasets(), samples, strict=True)):
            try:
                if transforms[dataset] is not None:
                    sample = call_user(transforms[dataset], sample)
            except Exception as error:
                add_note(error, transform_note(self._place(slot)))
                raise
            yield sample
        self.sample_seconds = perf_counter() - start

    def only_sample(self) -> Any:
        """For a batch of one."""
        program = self._program
        if program.others or program.numpy or self.transforms:
            return self.samples()[0]
        self.wait()
        rows = map(_FIRST, self._ticket.arrays(program.tensors))
        return build(program.structures[0][0], list(map(torch.from_numpy, rows)), as_sample)

    def samples(self, last: LastCollate | None = None) -> list[Any]:
        """With `last`, `default_collate` takes over the batch's buffers instead of copying."""
        return list(self._samples(last))

    def collated(self, collate: Collate) -> Any:
        if not self.count or collate is not default_collate:
            return self.call("`collate_fn`", collate, self.samples(LastCollate()))
        if not self.transforms and len(self._program.structures) == 1 and stacks_as_usual():
            return self.stacked()
        collector = Collector(self._samples(None), self.count, self._for_result)
        return self.call(
            "collating", collector.collated, collate_ragged if self._program.ragged else collate
        )

    def _place(self, slot: int) -> str:
        """Where a sample comes from, for a message."""
        dataset, entry, position = self._program.locate(int(self._numbers[slot]))
        return self._program.plans[dataset].describe(entry, position)

    def call(self, name: str, function: Callable[..., Any], value: Any, **options: Any) -> Any:
        """Calls a function of the whole batch. An error gains a note that names its samples."""
        try:
            return call_user(function, value, **options)
        except Exception as error:
            more = f"; and {self.count - _MOST_NOTED:,} more" * (self.count > _MOST_NOTED)
            listed = "; ".join(map(self._place, range(min(self.count, _MOST_NOTED))))
            add_note(error, f"It happened in {name}, on the batch of {listed}{more}.")
            raise


def transform_note(place: str) -> str:
    return f"It happened in the dataset's `transform`, on {place}."
