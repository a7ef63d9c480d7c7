"""A stack is one field's values for a whole batch. Both samples and batches are made from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from ..batch.collate import collate_ragged
from ..batch.collector import Collector
from ..batch.memory import NUMPY_DTYPES, Allocate, tensor_of

# A tensor with the samples on its first axis, a dict of stacks, or each sample's value.
Stack = torch.Tensor | dict[str, Any] | list[Any] | Collector
# It makes a stack, and is called once the batch's reads have finished.
Assemble = Callable[[], Stack]
Split = Callable[[torch.Tensor], Sequence[torch.Tensor]]


class Ragged(list[Any]):
    """Values whose shapes can differ. They stay a list, even in a batch where they agree."""


def unstack(stack: Stack, split: Split = torch.unbind) -> Sequence[Any]:
    if isinstance(stack, torch.Tensor):
        return split(stack)
    if isinstance(stack, Collector):
        return stack.values(split)
    if isinstance(stack, dict):
        members = [unstack(member, split) for member in stack.values()]
        return [dict(zip(stack, values, strict=True)) for values in zip(*members, strict=True)]
    return stack


def collated(stack: Stack, in_tuple: bool = False) -> Any:
    """What `default_collate` makes of the values. In a tuple, it leaves text as a tuple."""
    if isinstance(stack, torch.Tensor):
        return stack
    if isinstance(stack, Collector):
        return stack.collated(collate_ragged, in_tuple)
    if isinstance(stack, dict):
        return {name: collated(member) for name, member in stack.items()}
    if isinstance(stack, Ragged) or not stack:
        return list(stack)
    if stack[0] is None:  # missing text, which `default_collate` takes only after other text
        return tuple(stack) if in_tuple else stack
    return default_collate(tuple(stack) if in_tuple else stack)  # type: ignore[arg-type]


def interleave(pieces: Sequence[tuple[NDArray[np.int64], Sequence[Any]]]) -> list[Any]:
    """Puts each piece's values in its slots, which rise."""
    if len(pieces) == 1:
        return list(pieces[0][1])
    merged: list[Any] = [None] * sum(len(slots) for slots, _ in pieces)
    for slots, values in pieces:
        for slot, value in zip(slots.tolist(), values, strict=True):
            merged[slot] = value
    return merged


def merge(
    pieces: Sequence[tuple[NDArray[np.int64], Any]], ragged: bool, allocate: Allocate
) -> Stack:
    """One stack from several, each with the slots that its samples take, in rising order."""
    if ragged:
        return Ragged(interleave([(slots, unstack(stack)) for slots, stack in pieces]))
    first: torch.Tensor | dict[str, Any] | list[Any] = pieces[0][1]
    if len(pieces) == 1:
        return first
    if isinstance(first, dict):
        members = {name: [(slots, stack[name]) for slots, stack in pieces] for name in first}
        return {name: merge(member, False, allocate) for name, member in members.items()}
    if isinstance(first, list):
        return type(first)(interleave(pieces))
    # As integers where NumPy lacks the dtype: torch cannot index every dtype that it has.
    dtype = np.dtype(NUMPY_DTYPES.get(first.dtype, f"i{first.element_size()}"))
    out = allocate((sum(len(slots) for slots, _ in pieces), *first.shape[1:]), dtype)
    tensor = tensor_of(out)
    for slots, stack in pieces:
        out[slots] = stack.view(tensor.dtype).numpy()
    return tensor if tensor.dtype == first.dtype else tensor.view(first.dtype)
