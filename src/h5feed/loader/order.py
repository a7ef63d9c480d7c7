"""The order of one epoch: the sampler's batches of indices, and the position among them."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import is_interrupt
from .rng import DrawingFrom, GlobalState, SamplerState, Snapshot, generator_at
from .stages import Job

# What a loader's state holds of an epoch. "delivered" counts batches. "opening" and "drawing" are
# snapshots from just before the sampler's `iter` and its first `next`, or None. "first" is a
# checksum of the first batch, or None. "seed", which 0.1.0 did not save, is for the transforms.
SavedOrder = dict[str, Any]

NOT_BEGUN: SavedOrder = {"delivered": 0, "opening": None, "drawing": None, "first": None}


class NoBatch(NamedTuple):
    """Stands where the sampler gave no batch, because it failed or, with no error, had ended."""

    error: BaseException | None = None


def _checksum(batch: Any) -> int | None:
    try:
        return zlib.crc32(np.asarray(batch, "<i8").tobytes())
    except (TypeError, ValueError, OverflowError):  # a sampler may yield keys of any kind
        return None


def _same(a: Snapshot, b: Snapshot) -> bool:
    states = zip([a["global"], *a["generators"]], [b["global"], *b["generators"]], strict=True)
    return a["epochs"] == b["epochs"] and all(itertools.starmap(torch.equal, states))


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
        self._source: Iterator[Any] | None = None
        self._begun = False
        self._drawn: dict[int, Any] = {}
        self._drawing: int | None = None  # the batch that the sampler was last asked for
        # The global generator as this epoch left it, to tell whether anything else draws from it.
        self.left_global: torch.Tensor | None = None

    def saved(self) -> SavedOrder:
        return {**self._saved, "delivered": self.delivered}

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Runs a step of the sampler as it ran before, or else records its starting state."""
        if (saved := self._saved[name]) is not None:
            now = self._samplers.snapshot(self._global)
            self._samplers.restore(saved)
            state = self._global.state() if saved["global"] is None else saved["global"]
            with DrawingFrom(generator_at(state)):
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
            checksum = _checksum(first[0]) if first else None
            if self._saved["first"] not in (None, checksum):
                self._source = iter(())
                raise ValueError(
                    "The sampler does not repeat the order in which this epoch began, so the epoch "
                    "cannot be continued. Build it with the same arguments and seed, and have it "
                    "draw only from torch's generators, or from its `epoch`."
                )
            deque(itertools.islice(source, max(number - 1, 0)), maxlen=0)
        self._saved["first"], self.left_global = checksum, self._global.state()
        return source if number else itertools.chain(first, source)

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
        return Job(self._seed, self._rank, number, self[number])

    def forget_delivered(self) -> None:
        self._drawn.pop(self.position - 1, None)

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
