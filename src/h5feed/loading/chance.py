"""What decides the order of an epoch: random generators, and the samplers' epoch numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .sampler import BlockShuffleSampler

# "generators" and "epochs" are lists, and "global" is a state or None.
Snapshot = dict[str, Any]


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
            "global": torch.get_rng_state(),
        }

    def fits(self, snapshot: Snapshot) -> bool:
        counts = (len(snapshot["generators"]), len(snapshot["epochs"]))
        return counts == (len(self._generators), len(self._counting))

    def restore(self, snapshot: Snapshot) -> None:
        """Leaves the global generator alone."""
        for generator, state in zip(self._generators, snapshot["generators"], strict=True):
            generator.set_state(state.cpu())
        for sampler, epoch in zip(self._counting, snapshot["epochs"], strict=True):
            if isinstance(sampler, BlockShuffleSampler) or not hasattr(sampler, "set_epoch"):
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
        self._seed: int | None = None

    def review(self) -> None:
        """Called as an epoch starts."""
        seed, self._seed = self._seed, torch.initial_seed()
        if seed not in (None, self._seed):
            self.generator = None
        self.yield_if_restored()

    def yield_if_restored(self) -> None:
        if self.generator and torch.equal(self.generator.get_state(), torch.get_rng_state()):
            self.generator = None

    def state(self) -> torch.Tensor:
        return (self.generator or torch.default_generator).get_state()
