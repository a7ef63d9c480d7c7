"""The random state that decides the order of an epoch, and how a resumed run continues it.

Nothing here writes to torch's global generator, which other threads may be drawing from.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from ..seeds import draw_seed, generator_at
from .sampler import BlockShuffleSampler

# "generators", "epochs" and "advancing" are lists, and "global" is a generator's state or None.
# "own", which 0.1.0 did not save, lists what the samplers' own `state_dict` gave, or is None.
Snapshot = dict[str, Any]

_MOST_DRAWS_BETWEEN = 32
# After their first index, these draw nothing from the global generator.
_DRAWING_AT_START = (
    BatchSampler,
    BlockShuffleSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)
# The torch functions and methods that draw random numbers, and take a `generator`.
_DRAWING = {"rand", "randn", "randint", "randperm", "multinomial", "bernoulli", "normal", "poisson"}
_DRAWING |= {"random_", "uniform_", "normal_", "bernoulli_", "exponential_", "cauchy_", "binomial"}
_DRAWING |= {"geometric_", "log_normal_", "_sample_dirichlet", "_standard_gamma"}
# Older versions of torch have no `generator` for these, so these in-place methods draw instead.
_LIKE = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


def _plain(states: Any) -> Any:
    """A long tensor or array would be printed only in part."""
    return tree_map_only((torch.Tensor, np.ndarray), lambda values: values.tolist(), states)


class DrawingFrom(TorchFunctionMode):
    """While it is entered, this thread draws from `generator` in place of the global generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._global = generator, torch.get_rng_state()

    def _reseeded(self) -> bool:
        """Whether the code inside has seeded the global generator itself, and so relies on it."""
        seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        return torch.equal(torch.get_rng_state(), seeded) and not torch.equal(self._global, seeded)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if (name not in _DRAWING and name not in _LIKE) or kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        device = kwargs.get("device") or getattr(args and args[0], "device", "cpu")
        if torch.device(device).type != "cpu":
            return function(*args, **kwargs)
        if self._reseeded():
            self._generator = torch.default_generator
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if name in _DRAWING:
            return function(*args, **kwargs, generator=self._generator)
        bounds = [*args[1:], *(kwargs.pop(key) for key in ("low", "high") if key in kwargs)]
        fill = getattr(torch.empty_like(args[0], **kwargs), _LIKE[name])
        return fill(*bounds, generator=self._generator)


class SamplerState:
    """The generators and epoch numbers of a loader and of the samplers that it wraps."""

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

        # A `BlockShuffleSampler`'s epoch says all that is needed.
        self._stateful = [
            each
            for each in self.samplers
            if hasattr(each, "state_dict")
            and hasattr(each, "load_state_dict")
            and not isinstance(each, BlockShuffleSampler)
        ]
        self.draw_at_start = all(type(each) in _DRAWING_AT_START for each in self.samplers)

    def epochs(self) -> list[int]:
        return [int(sampler.epoch) for sampler in self._counting]

    def own_states(self) -> list[Any]:
        """It is empty if they cannot be had now. The samplers are then replayed, as any others."""
        try:
            return copy.deepcopy([sampler.state_dict() for sampler in self._stateful])
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return []

    def own_bytes(self) -> bytes | None:
        """Those states, for comparing."""
        states = self.own_states()
        return repr(_plain(states)).encode() if states else None

    def load_own(self, states: list[Any]) -> None:
        for sampler, state in zip(self._stateful, copy.deepcopy(states), strict=True):
            sampler.load_state_dict(state)

    def snapshot(self, global_state: GlobalState) -> Snapshot:
        return {
            "generators": [generator.get_state() for generator in self._generators],
            "epochs": self.epochs(),
            "advancing": [bool(getattr(sampler, "_advances", False)) for sampler in self._counting],
            "global": global_state.state(),
            "own": self.own_states() or None,
        }

    def fits(self, snapshot: Snapshot) -> bool:
        counts = (len(snapshot["generators"]), len(snapshot["epochs"]))
        own = snapshot.get("own") or self._stateful
        return (*counts, len(own)) == (
            len(self._generators),
            len(self._counting),
            len(self._stateful),
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Leaves the global generator alone."""
        if snapshot.get("own"):
            self.load_own(snapshot["own"])
        for generator, state in zip(self._generators, snapshot["generators"], strict=True):
            generator.set_state(state.cpu())
        counts = zip(self._counting, snapshot["epochs"], snapshot["advancing"], strict=True)
        for sampler, epoch, advancing in counts:
            if isinstance(sampler, BlockShuffleSampler):
                sampler.load_state_dict({"epoch": epoch, "advances": advancing, "position": None})
            elif not hasattr(sampler, "set_epoch"):
                sampler.epoch = epoch
            else:
                sampler.set_epoch(epoch)


class GlobalState:
    """Where the order's draws from the global generator come from.

    That is the global generator itself, until a state is loaded. Loading leaves it alone, so later
    epochs would then be shuffled differently from the run that was saved. A private `generator`
    continues that run's sequence instead, until the user restores or reseeds the global one.
    """

    def __init__(self, state: torch.Tensor | None = None) -> None:
        self.generator = None if state is None else generator_at(state)
        self._seed = torch.initial_seed()

    def review(self) -> None:
        """Drops the private generator if the user has set the global one."""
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
            draw_seed(probe)

    def state(self) -> torch.Tensor:
        return (self.generator or torch.default_generator).get_state()
