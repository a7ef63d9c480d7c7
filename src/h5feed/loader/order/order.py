"""The order of one epoch: the sampler's batches of indices, and the position among them."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import deflate
import numpy as np
import torch

from ...errors import is_interrupt
from ..stages import Job
from .rng import DrawingFrom, GlobalState, SamplerState, Snapshot, generator_at

# What a loader's state holds of an epoch. "delivered" counts batches. "opening" and "drawing" are
# snapshots from just before the sampler's `iter` and its first `next`, or None. "first" is a
# checksum of the first batch, or None. Release 0.1.0 saved none of the following. "seed" is for the
# transforms. "samples" and "checksum" are as in `Delivered`. If there is a "history" or an "own",
# which rest.py describes, the batches are counted from there on, and "earlier" counts those before.
# But a "replayable" one counts them from the start, so that other ranks can ignore its "own".
SavedOrder = dict[str, Any]

NOT_BEGUN: SavedOrder = {"delivered": 0, "opening": None, "drawing": None, "first": None}


class Delivered(NamedTuple):
    """The indices of an epoch's first batches, in brief."""

    batches: int = 0
    samples: int = 0
    checksum: int | None = 0  # None if they are not integers: a sampler may yield keys of any kind

    def after(self, batch: Any) -> Delivered:
        try:
            indices = np.ascontiguousarray(batch, "<i8")
            checksum = None if self.checksum is None else deflate.crc32(indices, self.checksum)
        except (TypeError, ValueError, OverflowError):
            return Delivered(self.batches + 1, self.samples + operator.length_hint(batch, 1), None)
        return Delivered(self.batches + 1, self.samples + len(indices), checksum)


def not_repeated() -> ValueError:
    return ValueError(
        "The sampler does not repeat the order in which this epoch began, so the epoch cannot be "
        "continued. Build it with the same arguments and seed. Have it draw only from torch's "
        "generators or from its `epoch`, or give it a `state_dict` and a `load_state_dict`."
    )


class NoBatch(NamedTuple):
    """Stands where the sampler gave no batch, because it failed or, with no error, had ended."""

    error: BaseException | None = None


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
        saved: SavedOrder | None,
        seed: int,
        rank: int,
    ) -> None:
        """`seed` is the epoch's seed for transforms, unless `saved` has one."""
        self._start, self._samplers, self._global = start, samplers, global_state
        self._saved, self._resumed = dict(saved or NOT_BEGUN), bool(saved)
        self._seed, self._rank = self._saved.setdefault("seed", seed), rank
        self.seconds = 0.0  # spent in the sampler
        self.delivered: int = self._saved["delivered"]
        # The next batch. One that failed counts as delivered once the loop has gone on past it.
        self.position = self.delivered
        self._counted = Delivered(
            self.delivered,
            self._saved.get("samples") or 0,
            self._saved.get("checksum", None if self.delivered else 0),
        )
        self._earlier: int = self._saved.get("earlier", 0)
        self._replaying: torch.Generator | None = None  # it stands in for the global generator
        self._own_after_first: bytes | None = None
        self._source: Iterator[Any] | None = None
        self._begun = False
        self._drawn: dict[int, Any] = {}
        self._drawing: int | None = None  # the batch that the sampler was last asked for
        # The global generator as this epoch left it, to tell whether anything else draws from it.
        self.left_global: torch.Tensor | None = None

    def saved(self) -> SavedOrder:
        counted = self._count()
        known = self._begun or "samples" in self._saved
        summary = {"samples": counted.samples, "checksum": counted.checksum} if known else {}
        return {**self._saved, "delivered": self.delivered, **summary}

    def saved_by_sampler(self) -> SavedOrder | None:
        """The same position, with the sampler's own state, if that has changed since the first
        batch and so may hold the position. It serves where the sampler cannot be replayed."""
        origin = self._saved.get("own")
        if not self.delivered or not self._begun or self._own_after_first is None:
            return None
        if origin is None and self._samplers.own_bytes() == self._own_after_first:
            return None
        # The sampler does not know of the batches that came with its state, so those are drawn too.
        waiting, number = sum(map(len, origin["ahead"])) if origin else 0, self.delivered
        waiting -= self._count().samples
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
        return {**self.saved(), "own": own, "replayable": origin is None}

    def _count(self) -> Delivered:
        """Brings the summary of the delivered batches up to date."""
        while self._counted.batches < self.delivered:
            number = self._counted.batches
            batch = self._drawn[number]
            self._counted = self._counted.after(() if isinstance(batch, NoBatch) else batch)
            self._drawn.pop(number - 1, None)
        return self._counted

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Runs a step of the sampler as it ran before, or else records its starting state."""
        if (saved := self._saved[name]) is not None:
            now = self._samplers.snapshot(self._global)
            self._samplers.restore(saved)
            state = self._global.state() if saved["global"] is None else saved["global"]
            generator = generator_at(state)
            self._replaying = None if saved["global"] is None else generator
            with DrawingFrom(generator):
                yield
            if self._saved["drawing"] is None:  # the state was saved between the two steps
                self._samplers.restore(now)
            return
        before = self._saved[name] = self._samplers.snapshot(self._global)
        private = self._global.generator
        with DrawingFrom(private) if private else contextlib.nullcontext():
            yield
        after = self._samplers.snapshot(self._global)
        if name == "opening" and _same(before, after) and inspect.isgenerator(self._source):
            self._saved[name] = None
        elif torch.equal(before["global"], after["global"]):
            before["global"] = None

    def open(self) -> None:
        """Calls `iter` on the sampler. With workers, torch does so twice and uses the second."""
        if self._begun or (self._resumed and self._source is not None):
            return
        if not self._resumed:
            self._saved["opening"] = None
        with self._step("opening"):
            self._source = self._start()

    def _begin(self, number: int) -> Iterator[Any]:
        """The sampler's batches from `number` on."""
        if self._begun or self._source is None:
            with self._step("opening"):
                self._source = self._start()
        self._begun, source = True, self._source
        with self._step("drawing"):
            first = list(itertools.islice(source, 1))
            if not first and self._samplers.own_bytes() and not self._saved.get("own"):
                # A sampler whose state was that of an epoch's end has now finished that epoch.
                first = list(itertools.islice(source := self._start(), 1))
            checksum = Delivered().after(first[0]).checksum if first else None
            self._own_after_first = self._samplers.own_bytes()
            source, skipped = itertools.chain(first, source), Delivered()
            for batch in itertools.islice(source, self._counted.batches):
                skipped = skipped.after(batch)
            repeated = self._saved["first"] in (None, checksum)
            if not repeated or self._counted.checksum not in (None, skipped.checksum):
                self._source = iter(())
                raise not_repeated()
            deque(itertools.islice(source, number - self._counted.batches), maxlen=0)
        if self._counted.checksum is None:  # the state was from another rank, or from 0.1.0
            self._counted = skipped._replace(batches=self._counted.batches)
        self._saved["first"], self.left_global = checksum, self._global.state()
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
        return self._drawn.setdefault(number, NoBatch())

    def job(self, number: int) -> Job:
        return Job(self._seed, self._rank, self._earlier + number, self[number])

    def forget_delivered(self) -> None:
        self._count()
        self._drawn.pop(self.delivered - 1, None)

    def remaining(self) -> Iterator[Job]:
        for number in itertools.count(self.position):
            if not isinstance(batch := self[number], NoBatch):
                yield self.job(number)
            elif batch.error is None:
                return

    def finished(self) -> bool:
        """Whether the last batch was delivered, even if nobody has asked for another yet."""
        if not self._begun or self.delivered < self.position:
            return False
        return isinstance(batch := self[self.position], NoBatch) and batch.error is None
