"""Lets `default_collate` take the buffer that a batch was read into, instead of copying it.

`default_collate` dispatches on the type of the first value, so only that one is of a subclass.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_convert
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map


class Handover:
    """`taken` is true if the last batch was collated without a copy. The next probably will be."""

    taken = True


class FirstView(Tensor):
    """The first sample's view of a batch. It computes, prints and pickles as a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.as_subclass(Tensor).__deepcopy__(memo)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, specification: str) -> str:
        return format(self.as_subclass(Tensor), specification)


def offer(stack: Tensor, handover: Handover) -> Sequence[Tensor]:
    """Like `unbind`, but `default_collate` turns the result back into `stack`."""
    views = stack.unbind()
    if not views or stack.is_inference():  # which has no version counter
        return views
    first = views[0].as_subclass(FirstView)
    vars(first)["offer"] = (stack, stack._version, views[1:], handover)
    return (first, *views[1:])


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
    return handlers.get(Tensor) is collate_tensor_fn


def _take_over(values: Sequence[Tensor], *, collate_fn_map: dict[Any, Any]) -> Any:
    offered = vars(values[0]).pop("offer", None)
    if offered and stacks_as_usual(collate_fn_map) and _untouched(values, *offered[:3]):
        offered[3].taken = True
        return offered[0]
    return collate_fn_map.get(Tensor, collate_tensor_fn)(values, collate_fn_map=collate_fn_map)


default_collate_fn_map[FirstView] = _take_over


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
        FirstView: default_collate_fn_map[Tensor],
    }
    handlers = {kind: functools.partial(_stack_or_list, each) for kind, each in handlers.items()}
    return collate(samples, collate_fn_map=handlers)
