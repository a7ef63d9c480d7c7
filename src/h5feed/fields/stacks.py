"""A stack is one field's values for a whole batch. Both samples and batches are made from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# A tensor with the samples on its first axis, a dict of stacks, or each sample's value.
Stack = torch.Tensor | dict[str, Any] | list[Any]
Split = Callable[[torch.Tensor], Sequence[torch.Tensor]]


class Ragged(list[Any]):
    """Values whose shapes can differ. They stay a list, even in a batch where they agree."""


def unstack(stack: Stack, split: Split = torch.unbind) -> Sequence[Any]:
    if isinstance(stack, torch.Tensor):
        return split(stack)
    if isinstance(stack, dict):
        members = [unstack(member, split) for member in stack.values()]
        return [dict(zip(stack, values, strict=True)) for values in zip(*members, strict=True)]
    return stack


def interleave(pieces: Sequence[tuple[NDArray[np.int64], Sequence[Any]]]) -> list[Any]:
    """Puts each piece's values in its slots, which rise."""
    if len(pieces) == 1:
        return list(pieces[0][1])
    merged: list[Any] = [None] * sum(len(slots) for slots, _ in pieces)
    for slots, values in pieces:
        for slot, value in zip(slots.tolist(), values, strict=True):
            merged[slot] = value
    return merged
