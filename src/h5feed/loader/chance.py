"""What decides the order of an epoch: random generators, and the samplers' epoch numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .sampler import BlockShuffleSampler

# "generators", "epochs" and "advancing" are lists, and "global" is a state or None.
Snapshot = dict[str, Any]

_MOST_DRAWS_BETWEEN = 32


def generator_at(state: torch.Tensor) -> torch.Generator:
    generator = torch.Generator()
    generator.set_state(state.cpu())
    return generator


@contextlib.contextmanager
def standing_in(generator: torch.Generator | None) -> Iterator[None]:
    """Has code that draws from the global generator draw from this one."""
    if generator is None:
        yield
        return
    real = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(real)


class Chance:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.samplers: list[Any] = []
        for sampler in (loader.batch_sampler, loader.sampler):
            while sampler is not None and not any(sampler is seen for seen in self.samplers):
                self.samplers.append(sampler)
                sampler = getattr(sampler, "sampler", None)
        found = [getattr(owner, "generator", None) for owner in (loader, *self.samplers)]
        self._generators = [*{id(g): g for g in found if isinstance(g, torch.Generator)}.values()]
        self._counting = [each for each in self.samplers if hasattr(each, "epoch")]
        self._counting = [each for each in self._counting if hasattr(each.epoch, "__index__")]

    def snapshot(self) -> Snapshot:
        return {
            "generators": [generator.get_state() for generator in self._generators],
            "epochs": [int(sampler.epoch) for sampler in self._counting],
            "advancing": [bool(getattr(sampler, "_advances", False)) for sampler in self._counting],
            "global": torch.get_rng_state(),
        }

    def fits(self, snapshot: Snapshot) -> bool:
        counts = (len(snapshot["generators"]), len(snapshot["epochs"]))
        return counts == (len(self._generators), len(self._counting))

    def restore(self, snapshot: Snapshot) -> None:
        """Leaves the global generator alone."""
        for generator, state in zip(self._generators, snapshot["generators"], strict=True):
            generator.set_state(state.cpu())
        counts = zip(self._counting, snapshot["epochs"], snapshot["advancing"], strict=True)
        for sampler, epoch, advancing in counts:
            if isinstance(sampler, BlockShuffleSampler):
                sampler.epoch, sampler._advances = epoch, advancing
            elif not hasattr(sampler, "set_epoch"):
                sampler.epoch = epoch
            else:
                sampler.set_epoch(epoch)


class Shadow:
    """The global generator of the run that saved a state, continued in private.

    Loading leaves the real one alone, so later epochs would otherwise be shuffled differently. It
    steps aside once the user restores or reseeds the real one.
    """

    def __init__(self, state: torch.Tensor | None = None) -> None:
        self.generator = None if state is None else generator_at(state)
        self._seed = torch.initial_seed()

    def review(self) -> None:
        """Called on loading, and as each epoch starts."""
        if self.generator is None:
            return
        if torch.initial_seed() != self._seed:
            self.generator = None
            return
        # Since it was restored, other loaders may have drawn their seeds from the real one.
        real, probe = torch.get_rng_state(), generator_at(self.generator.get_state())
        for _ in range(_MOST_DRAWS_BETWEEN):
            if torch.equal(probe.get_state(), real):
                self.generator = None
                return
            torch.empty((), dtype=torch.int64).random_(generator=probe)

    def state(self) -> torch.Tensor:
        return (self.generator or torch.default_generator).get_state()
