"""The nesting of tuples and dicts that `fields` describes, and that every sample repeats."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any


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


def paths(structure: Structure) -> Iterator[tuple[tuple[Branch, Any], ...]]:
    """For each field in turn, the branches that lead to it, each with the name that it has
    there."""
    if isinstance(structure, int):
        yield ()
        return
    for name, child in zip(structure.names, structure.children, strict=True):
        yield from (((structure, name), *path) for path in paths(child))


def labels(structure: Structure) -> list[str]:
    """How to reach each field of a sample."""
    return ["sample" + "".join(f"[{name!r}]" for _, name in path) for path in paths(structure)]


def leaves(structure: Structure, samples: Sequence[Any]) -> Iterator[list[Any]]:
    """Each field's values in these samples."""
    for path in paths(structure):
        keys = [name if branch.kind is dict else branch.names.index(name) for branch, name in path]
        yield [functools.reduce(operator.getitem, keys, sample) for sample in samples]


def build(
    structure: Structure, values: Sequence[Any], pack: Callable[[Branch, list[Any]], Any]
) -> Any:
    """Nests the fields' values. `pack` is one of the three functions below."""
    if isinstance(structure, int):
        return values[structure]
    children = []
    for child in structure.children:
        children.append(values[child] if type(child) is int else build(child, values, pack))
    return pack(structure, children)


def as_sample(branch: Branch, children: list[Any]) -> Any:
    return tuple(children) if branch.kind is tuple else as_batch(branch, children)


def as_batch(branch: Branch, children: list[Any]) -> Any:
    """`default_collate` makes a list of a plain tuple."""
    if branch.kind is dict:
        return dict(zip(branch.names, children, strict=True))
    return children if branch.kind is tuple else branch.kind(*children)


def as_samples(branch: Branch, children: list[Sequence[Any]]) -> list[Any]:
    """Each child has a value for each sample."""
    if branch.kind is dict:
        return list(map(dict, map(zip, repeat(branch.names), zip(*children, strict=True))))
    return list(
        zip(*children, strict=True) if branch.kind is tuple else map(branch.kind, *children)
    )
