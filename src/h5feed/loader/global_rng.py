"""Notices the user's code drawing from the global generators of torch, NumPy or `random`.

Those belong to all threads at once. Code that draws from them, or reseeds them, has to run in the
thread that iterates, as it would in a `DataLoader`.
"""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

# Code that puts a generator back as it was leaves no trace in its state, but has to call these.
_SETTERS = {
    each.__code__ for each in (torch.manual_seed, torch.set_rng_state, torch.cuda.set_rng_state)
}
_RANDOM_SETTERS = (random.Random.seed.__code__, random.Random.setstate.__code__)
_MT19937_BYTES = 625 * 4  # its 624 words, and its position among them


def _numpy_state(quickly: bool) -> Any:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if quickly and type(bits) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    state = np.random.get_state(legacy=False)
    return {**state, "state": [np.asarray(each).tobytes() for each in state["state"].values()]}


def global_states(quickly: bool = False) -> list[Any]:
    """The result is equal for as long as nothing moves any of the generators.

    `quickly` is for a check on every batch. NumPy makes normal values in pairs, and the quick
    check does not see the second of a pair being taken.
    """
    numpy = _numpy_state(quickly)
    # A device's generator starts at the offset 0, and has none before CUDA is first used.
    offsets = [each.get_offset() for each in torch.cuda.default_generators]
    cuda = offsets if any(offsets) else None
    return [torch.get_rng_state().numpy().tobytes(), numpy, random.getstate(), cuda]


class Watch:
    """`used` becomes true once a function that it runs has used a global generator."""

    used = False

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in _SETTERS:
            self.used = True
        elif event == "call" and frame.f_code in _RANDOM_SETTERS:
            self.used |= frame.f_locals["self"] is random.seed.__self__  # type: ignore[attr-defined]

    def run(self, function: Callable[[], Any]) -> Any:
        before, has_profiler = global_states(), sys.getprofile() is not None
        try:
            if not has_profiler:
                sys.setprofile(self._on_call)
            return function()
        finally:
            if not has_profiler:
                sys.setprofile(None)
            self.used |= global_states() != before
