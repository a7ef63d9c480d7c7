"""The order of one epoch: the sampler's batches of indices, and the position among them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import deflate
import numpy as np
import torch

from ...errors import is_interrupt
from ..seeds import Job, generator_at
from .rng import DrawingFrom, GlobalState, SamplerState, Snapshot
from .saved import Progress

# Delivered batches are counted in runs, of at most so many batches and about so many samples.
_MOST_UNCOUNTED, _RUN_SAMPLES = 64, 1 << 16

_AS_INDICES = functools.partial(np.ascontiguousarray, dtype="<i8")


class Delivered(NamedTuple):
    """The indices of an epoch's first batches, in brief."""

    batches: int = 0
    samples: int = 0
    checksum: int | None = 0  # None if they are not integers: a sampler may yield keys of any kind

    def after(self, *batches: Any) -> Delivered:
        count = self.batches + len(batches)
        try:
            indices: list[Any] = list(map(_AS_INDICES, batches))
        except (TypeError, ValueError, OverflowError):
            return Delivered(
                count, self.samples + sum(operator.length_hint(x, 1) for x in batches), None
            )
        checksum = (
            None if self.checksum is None else deflate.crc32(b"".join(indices), self.checksum)
        )
        return Delivered(count, self.samples + sum(map(len, indices)), checksum)


def not_repeated() -> ValueError:
    return ValueError(
        "The sampler does not repeat the order in which this epoch began, so the epoch cannot be "
        "continued. Build it with the same arguments and seed. Have it draw only from torch's "
        "generators or from its `epoch`, or give it a `state_dict` and a `load_state_dict`."
    )


class NoBatch(NamedTuple):
    """Stands where the sampler gave no batch, because it failed or, with no error, had ended."""

    error: BaseException | None = None


_END = NoBatch()


def _same(a: Snapshot, b: Snapshot) -> bool:
    states = zip([a["global"], *a["generators"]], [b["global"], *b["generators"]], strict=True)
    return a["epochs"] == b["epochs"] and all(itertools.starmap(torch.equal, states))


def _drawing_from(generator: torch.Generator, source: Iterator[Any]) -> Iterator[Any]:
    """For a sampler that may go on drawing from the global generator in mid-epoch."""
    while True:
        with DrawingFrom(generator):
            batches = list(itertools.islice(source, 1))
        if not batches:
            return
        yield batches[0]


class Order:
    """Batches are numbered from the start of the epoch, and are kept until they are delivered.

    It records the random state in which the sampler started. So it can replay the sampler up to any
    batch, which is how it resumes from a checkpoint, and how it recovers from an interrupt that
    ended the sampler's iterator.
    """

    def __init__(
        self,
        start: Callable[[], Iterator[Any]],
        samplers: SamplerState,
        global_state: GlobalState,
        saved: Progress | None,
        seed: int,
        rank: int,
    ) -> None:
        """`seed` is the epoch's seed for transforms, unless `saved` has one."""
        self._start, self._samplers, self._global = start, samplers, global_state
        self._resumed, saved = saved is not None, saved or Progress()
        self._seed, self._rank = seed if saved.seed is None else saved.seed, rank
        self._saved = replace(saved, seed=self._seed)
        self.seconds = 0.0  # spent in the sampler
        self.delivered: int = saved.delivered
        # The next batch. One that failed counts as delivered once the loop has gone on past it.
        self.position = self.delivered
        self._counted = Delivered(self.delivered, saved.samples or 0, saved.checksum)
        self.next_count = self.delivered + 1  # the position at which to call `count` again
        self._replaying: torch.Generator | None = None  # it stands in for the global generator
        self._own_after_first: bytes | None = None
        self._source: Iterator[Any] | None = None
        self._begun = False
        self._drawn: dict[int, Any] = {}
        self._drawing: int | None = None  # the batch that the sampler was last asked for
        # The global generator as this epoch left it, to tell whether anything else draws from it.
        self.left_global: torch.Tensor | None = None

    def saved(self) -> Progress:
        counted, saved = self.count(), replace(self._saved, delivered=self.delivered)
        is_known = self._begun or saved.samples is not None
        return (
            replace(saved, samples=counted.samples, checksum=counted.checksum)
            if is_known
            else saved
        )

    def saved_by_sampler(self) -> Progress | None:
        """The same position, with the sampler's own state, if that has changed since the first
        batch and so may hold the position. It serves where the sampler cannot be replayed."""
        origin = self._saved.own
        if not self.delivered or not self._begun or self._own_after_first is None:
            return None
        if origin is None and self._samplers.own_bytes() == self._own_after_first:
            return None
        # The sampler does not know of the batches that came with its state, so those are drawn too.
        waiting, number = sum(map(len, origin["ahead"])) if origin else 0, self.delivered
        waiting -= self.count().samples
        while waiting > 0 and not isinstance(batch := self[number], NoBatch):
            waiting, number = waiting - len(batch), number + 1
        # A short batch has used the sampler up, and so its state may be that of the next epoch.
        last, size = (
            max(self._drawn, default=number),
            getattr(self._samplers.samplers[0], "batch_size", 0),
        )
        if not isinstance(batch := self[last], NoBatch) and operator.length_hint(batch) < (
            size or 0
        ):
            self[last + 1]
        ahead = [self._drawn[n] for n in sorted(self._drawn) if n >= self.delivered]
        batches = [each for each in ahead if not isinstance(each, NoBatch)]
        own = {
            "states": self._samplers.own_states(),
            "ahead": [each.tolist() if hasattr(each, "tolist") else each for each in batches],
            "ended": len(batches) < len(ahead),
        }
        return replace(self.saved(), own=own, replayable=origin is None)

    def count(self) -> Delivered:
        """Brings the summary of the delivered batches up to date, and forgets all but the last."""
        numbers = range(self._counted.batches, self.delivered)
        batches = [() if type(self._drawn[n]) is NoBatch else self._drawn[n] for n in numbers]
        counted = self._counted = self._counted.after(*batches)
        for number in numbers:
            self._drawn.pop(number - 1, None)
        fitting = _RUN_SAMPLES * counted.batches // max(counted.samples, 1)
        self.next_count = self.delivered + max(min(fitting, _MOST_UNCOUNTED), 1)
        return counted

    def _note(self, **changes: Any) -> None:
        self._saved = replace(self._saved, **changes)

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Runs a step of the sampler as it ran before, or else records its starting state."""
        if (saved := getattr(self._saved, name)) is not None:
            now = self._samplers.snapshot(self._global)
            self._samplers.restore(saved)
            state = self._global.state() if saved["global"] is None else saved["global"]
            generator = generator_at(state)
            self._replaying = None if saved["global"] is None else generator
            with DrawingFrom(generator):
                yield
            if self._saved.drawing is None:  # the state was saved between the two steps
                self._samplers.restore(now)
            return
        before = self._samplers.snapshot(self._global)
        self._note(**{name: before})
        private = self._global.generator
        with DrawingFrom(private) if private else contextlib.nullcontext():
            yield
        after = self._samplers.snapshot(self._global)
        if name == "opening" and _same(before, after) and inspect.isgenerator(self._source):
            self._note(opening=None)
        elif torch.equal(before["global"], after["global"]):
            before["global"] = None

    def open(self) -> None:
        """Calls `iter` on the sampler. With workers, torch does so twice and uses the second."""
        if self._begun or (self._resumed and self._source is not None):
            return
        if not self._resumed:
            self._note(opening=None)
        with self._step("opening"):
            self._source = self._start()

    def _begin(self, number: int) -> Iterator[Any]:
        """The sampler's batches from `number` on."""
        self.count()
        if self._begun or self._source is None:
            with self._step("opening"):
                self._source = self._start()
        self._begun, source = True, self._source
        with self._step("drawing"):
            first = list(itertools.islice(source, 1))
            if not first and self._samplers.own_bytes() and not self._saved.own:
                # A sampler whose state was that of an epoch's end has now finished that epoch.
                first = list(itertools.islice(source := self._start(), 1))
            checksum = Delivered().after(first[0]).checksum if first else None
            self._own_after_first = self._samplers.own_bytes()
            source, skipped = itertools.chain(first, source), Delivered()
            for batch in itertools.islice(source, self._counted.batches):
                skipped = skipped.after(batch)
            repeated = self._saved.first in (None, checksum)
            if not repeated or self._counted.checksum not in (None, skipped.checksum):
                self._source = iter(())
                raise not_repeated()
            deque(itertools.islice(source, number - self._counted.batches), maxlen=0)
        if self._counted.checksum is None:  # the state was from another rank, or from 0.1.0
            self._counted = skipped._replace(batches=self._counted.batches)
        self._note(first=checksum)
        self.left_global = self._global.state()
        if self._replaying and not self._samplers.draw_at_start:
            return _drawing_from(self._replaying, source)
        return source

    def __getitem__(self, number: int) -> Any:
        """A batch of indices, or a `NoBatch`. New batches must be asked for in order."""
        if number in self._drawn:
            return self._drawn[number]
        # If the last draw left nothing, it was interrupted, and a generator does not survive that.
        restart = not self._begun or self._drawing == number
        self._drawing, start = number, time.perf_counter()
        try:
            if restart:
                self._source = self._begin(number)
            assert self._source is not None
            # This is a single call into C, so no interrupt can come between drawing and keeping.
            self._drawn.update(zip([number], self._source, strict=False))
        except Exception as error:
            if is_interrupt(error):
                raise
            self._drawn[number] = NoBatch(error)
        self.seconds += time.perf_counter() - start
        return self._drawn.setdefault(number, _END)

    def job(self, number: int) -> Job | None:
        batch = self[number]
        return (
            None
            if type(batch) is NoBatch
            else Job(self._seed, self._rank, self._saved.earlier + number, batch)
        )

    def remaining(self) -> Iterator[Job]:
        for number in itertools.count(self.position):
            if job := self.job(number):
                yield job
            elif self[number].error is None:
                return

    def finished(self) -> bool:
        """Whether the last batch was delivered, even if nobody has asked for another yet."""
        if not self._begun or self.delivered < self.position:
            return False
        return isinstance(batch := self[self.position], NoBatch) and batch.error is None
