"""Lets `default_collate` take the buffer that a batch was read into, instead of copying it.

Its handler for tensors is replaced by one that recognises the samples of such a buffer, and passes
any others on to torch's. Marking them with a subclass would trouble `torch.compile`.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import default_convert
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map


class LastCollate:
    """True if the last batch was collated without a copy. We assume that the next will be too."""

    without_copy = True


# By the `id` of the first sample's view, for as long as that lives.
_OFFERS: dict[int, tuple[Any, ...]] = {}


def offer(stack: Tensor, last: LastCollate) -> Sequence[Tensor]:
    """Like `unbind`, but `default_collate` turns the result back into `stack`."""
    views = stack.unbind()
    if not views or stack.is_inference():  # which has no version counter
        return views
    first = weakref.ref(views[0], functools.partial(_OFFERS.pop, id(views[0])))
    _OFFERS[id(views[0])] = stack, stack._version, views[1:], last, first
    return views


def _untouched(values: Sequence[Tensor], stack: Tensor, version: int, rest: Sequence[Any]) -> bool:
    # Views share a version counter, which sees a change of shape. It does not see `.data = `.
    if len(values) != len(stack) or stack._version != version or not stack.numel():
        return False
    start, step = stack.data_ptr(), stack.stride(0) * stack.element_size()
    return all(map(operator.is_, values[1:], rest)) and list(map(Tensor.data_ptr, values)) == list(
        range(start, start + step * len(values), step)
    )


def stacks_as_usual(handlers: dict[Any, Any] = default_collate_fn_map) -> bool:
    """False if the user has registered a way of their own to collate tensors."""
    return handlers.get(Tensor) in (_take_over, collate_tensor_fn)


def _take_over(values: Sequence[Tensor], *, collate_fn_map: dict[Any, Any] | None = None) -> Any:
    offered = _OFFERS.pop(id(values[0]), None)
    if offered and _untouched(values, *offered[:3]):
        offered[3].without_copy = True
        return offered[0]
    return collate_tensor_fn(values, collate_fn_map=collate_fn_map)


if stacks_as_usual():
    default_collate_fn_map[Tensor] = _take_over


def _form(value: Any) -> Any:
    """Equal for values that can be stacked."""
    return () if isinstance(value, int | float) else getattr(value, "shape", type(value))


def _stack_or_list(usual: Any, values: Sequence[Any], *, collate_fn_map: dict[Any, Any]) -> Any:
    if usual and len(set(map(_form, values))) == 1:
        return usual(values, collate_fn_map=collate_fn_map)
    convert: Any = default_convert
    return [convert(value) if hasattr(value, "shape") else value for value in values]


def collate_ragged(samples: list[Any]) -> Any:
    """Like `default_collate`, but values that differ in shape, or are None, stay a list."""
    handlers: dict[Any, Any] = {
        type(None): None,
        **default_collate_fn_map,
    }
    handlers = {kind: functools.partial(_stack_or_list, each) for kind, each in handlers.items()}
    return collate(samples, collate_fn_map=handlers)
