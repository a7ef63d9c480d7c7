"""One pass over a sampler. It notes enough to be replayed, and can be the replay of another."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .chance import Chance, Shadow, Snapshot, generator_at, standing_in

# "delivered" counts batches. "opening" and "drawing" are snapshots from just before the sampler's
# `iter` and its first `next`, or None. "first" is a checksum of the first batch, or None.
Progress = dict[str, Any]

NOT_BEGUN: Progress = {"delivered": 0, "opening": None, "drawing": None, "first": None}


def _checksum(batch: Any) -> int | None:
    try:
        return zlib.crc32(np.asarray(batch, "<i8").tobytes())
    except (TypeError, ValueError, OverflowError):  # a sampler may yield keys of any kind
        return None


def _same(a: Snapshot, b: Snapshot) -> bool:
    states = zip([a["global"], *a["generators"]], [b["global"], *b["generators"]], strict=True)
    return a["epochs"] == b["epochs"] and all(itertools.starmap(torch.equal, states))


class Epoch:
    def __init__(
        self,
        start: Callable[[], Iterator[Any]],
        chance: Chance,
        shadow: Shadow,
        replay: Progress | None,
    ) -> None:
        self._start, self._chance, self._shadow = start, chance, shadow
        self._replay = replay or NOT_BEGUN
        self._openings = 1 if replay else 2
        self.progress = dict(self._replay)
        self._source: Iterator[Any] = iter(())
        self._peeked: deque[Any] = deque()
        self._drawn: int | None = None
        # The global generator as this epoch left it, to tell whether anything else draws from it.
        self.left_global: torch.Tensor | None = None

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """Runs a step of the sampler as it ran before, or else notes how it starts."""
        if (saved := self._replay[name]) is not None:
            self._chance.restore(saved)
            state = self._shadow.state() if saved["global"] is None else saved["global"]
            with standing_in(generator_at(state)):
                yield
            return
        with standing_in(self._shadow.generator):
            before = self._chance.snapshot()
            yield
            after = self._chance.snapshot()
        lazy = name == "opening" and _same(before, after) and inspect.isgenerator(self._source)
        if torch.equal(before["global"], after["global"]):
            before["global"] = None
        self.progress[name] = None if lazy else before

    def open(self) -> Epoch:
        """A DataLoader with workers does this twice, and uses the second. A replay needs one."""
        if self._openings:
            self._openings -= 1
            with self._step("opening"):
                self._source = self._start()
        return self

    def _begin(self) -> None:
        self._drawn = skipped = self._replay["delivered"]
        with self._step("drawing"):
            self._peeked.extend(itertools.islice(self._source, 1))
            first = self.progress["first"] = _checksum(self._peeked[0]) if self._peeked else None
            if skipped:
                self._peeked.clear()
                deque(itertools.islice(self._source, skipped - 1), maxlen=0)
        self.left_global = self._shadow.state()
        if self._replay["first"] not in (None, first):
            self._source = iter(())
            self._peeked.clear()
            raise ValueError(
                "The sampler does not repeat the order of the epoch that was saved, so that epoch "
                "cannot be continued. Build it with the same arguments and seed, and have it draw "
                "only from torch's generators, or from its `epoch`."
            )

    def __iter__(self) -> Epoch:
        return self

    def __next__(self) -> Any:
        if self._drawn is None:
            self._begin()
        assert self._drawn is not None
        batch = self._peeked.popleft() if self._peeked else next(self._source)
        self._drawn += 1
        return batch

    def finished(self) -> bool:
        """Whether the last batch was delivered, even if nobody has asked for another yet."""
        if self._drawn is None or self.progress["delivered"] < self._drawn:
            return False
        if not self._peeked:
            self._peeked.extend(itertools.islice(self._source, 1))
        return not self._peeked


class Relay:
    """The sampler of an inner DataLoader, whose workers may outlast an epoch."""

    def __init__(self) -> None:
        self.epoch: Epoch | None = None

    def __iter__(self) -> Iterator[Any]:
        assert self.epoch is not None
        return self.epoch.open()


class Delivery:
    """What `iter(loader)` returns. It counts the batches that reach the training loop."""

    def __init__(self, batches: Iterator[Any], epoch: Epoch, length: Callable[[], int]) -> None:
        self._batches, self._progress, self._length = batches, epoch.progress, length
        self._failed = 0  # these count only once the loop has gone on past them

    def __iter__(self) -> Delivery:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._progress["delivered"] += self._failed
            self._failed = 0
            raise
        except Exception:
            self._failed += 1
            raise
        self._progress["delivered"] += 1 + self._failed
        self._failed = 0
        return batch
