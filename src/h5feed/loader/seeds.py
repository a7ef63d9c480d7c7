"""The seeds of an epoch and of its batches. The first are drawn as torch's loaders draw theirs."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import torch


def generator_at(state: torch.Tensor) -> torch.Generator:
    generator = torch.Generator()
    generator.set_state(state.cpu())
    return generator


def draw_seed(generator: torch.Generator | None) -> int:
    """Draws a seed as `DataLoader` and `RandomSampler` do."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def next_seed(generator: torch.Generator | None) -> int:
    """What `draw_seed` would give. The generator is left as it is."""
    return draw_seed(generator_at((generator or torch.default_generator).get_state()))


class Job(NamedTuple):
    """One batch of an epoch. Its random numbers depend on nothing but the first three fields."""

    seed: int  # the epoch's
    rank: int
    number: int
    indices: Any

    def generator(self, purpose: str) -> torch.Generator:
        digest = hashlib.sha256(f"{self.seed} {self.rank} {self.number} {purpose}".encode())
        return torch.Generator().manual_seed(int.from_bytes(digest.digest()[:8], "little"))
