"""The nesting of tuples and dicts that `fields` describes, and that every sample repeats."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch import Tensor

from ..fields.stacks import Split, Stack, collated, unstack


@dataclass(frozen=True)
class Branch:
    kind: Any  # tuple, dict, or a namedtuple class
    names: tuple[Any, ...]
    children: tuple[Structure, ...]


Structure = Branch | int  # a leaf is the number of a field


def parse(fields: Any, leaf: Callable[[Any], Structure]) -> Structure:
    """`leaf` is called in order, on everything that is not a tuple or a mapping."""
    if not isinstance(fields, Mapping | tuple):
        return leaf(fields)
    if not fields:
        raise ValueError(f"`fields` has an empty {type(fields).__name__}. Name at least one array.")
    if isinstance(fields, Mapping):
        return Branch(dict, tuple(fields), tuple(parse(each, leaf) for each in fields.values()))
    kind = type(fields) if hasattr(fields, "_fields") else tuple
    names = getattr(fields, "_fields", tuple(range(len(fields))))
    return Branch(kind, names, tuple(parse(each, leaf) for each in fields))


def labels(structure: Structure, prefix: str = "sample") -> Iterator[str]:
    """How to reach each field of a sample, in the fields' order."""
    if isinstance(structure, int):
        yield prefix
    else:
        for name, child in zip(structure.names, structure.children, strict=True):
            yield from labels(child, f"{prefix}[{name!r}]")


def sample_of(structure: Structure, values: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return values[structure]
    children = [sample_of(child, values) for child in structure.children]
    if structure.kind is dict:
        return dict(zip(structure.names, children, strict=True))
    return tuple(children) if structure.kind is tuple else structure.kind(*children)


def samples_of(structure: Structure, stacks: Sequence[Stack], split: Split) -> list[Any]:
    if isinstance(structure, int):
        return list(unstack(stacks[structure], split))
    children = [samples_of(child, stacks, split) for child in structure.children]
    if structure.kind is dict:
        return list(map(dict, map(zip, repeat(structure.names), zip(*children, strict=True))))
    if structure.kind is tuple:
        return list(zip(*children, strict=True))
    return list(map(structure.kind, *children))


def columns_of(structure: Structure, samples: Sequence[Any]) -> Iterator[list[Any]]:
    """The inverse of `samples_of`: each field's values, in the fields' order."""
    if isinstance(structure, int):
        yield list(samples)
        return
    names = structure.names if structure.kind is dict else range(len(structure.names))
    for name, child in zip(names, structure.children, strict=True):
        yield from columns_of(child, [sample[name] for sample in samples])


def batch_of(structure: Structure, stacks: Sequence[Stack], in_tuple: bool = False) -> Any:
    """What `default_collate` would make of the samples."""
    if isinstance(structure, int):
        return collated(stacks[structure], in_tuple)
    children = [
        stacks[child]
        if type(child) is int and type(stacks[child]) is Tensor
        else batch_of(child, stacks, structure.kind is not dict)
        for child in structure.children
    ]
    if structure.kind is dict:
        return dict(zip(structure.names, children, strict=True))
    return children if structure.kind is tuple else structure.kind(*children)
