"""Folds the keys of repeated groups and arrays into globs, such as `data/demo_*/actions`."""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from .paths import wildcard

# How many siblings count as a repetition. A few arrays that look alike are usually different
# variables, such as `u10` and `u100`, and a few groups are usually `train`, `val` and `test`.
_NUMBERED_GROUPS = 2
_NUMBERED_ARRAYS = 5
_NAMED_GROUPS = 4
_NAMED_ARRAYS = 32
_FEW_TEMPLATES = 3

_DIGITS = re.compile("[0-9]+")

_Below = list[tuple[str, list[str]]]  # keys, each with its parts


class Folded(NamedTuple):
    parts: tuple[str, ...]
    depth: int = 0  # how many of the parts it takes to reach the last one that is a glob

    @property
    def pattern(self) -> str:
        return "/".join(self.parts)


def template(name: str) -> str:
    """The name as a glob, with a wildcard for each number."""
    return _DIGITS.sub("*", glob.escape(name))


def _globs(
    likeness: dict[str, Hashable], numbered: int, named: int, strict: bool
) -> dict[str, str]:
    """The glob of each name that is repeated. With `strict`, numbered names must be alike too."""
    alike, numbers, globs = defaultdict(list), defaultdict(list), {}
    for name, kind in likeness.items():
        alike[kind].append(name)
    for kind, names in alike.items():
        if len(names) >= named and len(set(map(template, names))) > _FEW_TEMPLATES:
            globs.update(dict.fromkeys(names, wildcard(names)))
            continue
        for name in names:
            numbers[template(name), kind if strict else None].append(name)
    for (pattern, _), names in numbers.items():
        if len(names) >= numbered:
            globs.update(dict.fromkeys(names, pattern))
    return globs


def fold(kinds: Mapping[str, Hashable]) -> dict[str, Folded]:
    """Where each key belongs. `kinds` has a value for each array that is equal for alike ones."""
    folded: dict[str, Folded] = {}

    def descend(below: _Below, above: Folded) -> None:
        level = len(above.parts)
        arrays = {parts[level]: kinds[key] for key, parts in below if len(parts) == level + 1}
        inside = defaultdict(set)
        for _, parts in below:
            if len(parts) > level + 1:
                inside[parts[level]].add(template(parts[level + 1]))
        groups: dict[str, Hashable] = {name: frozenset(each) for name, each in inside.items()}
        array_globs = _globs(arrays, _NUMBERED_ARRAYS, _NAMED_ARRAYS, strict=True)
        group_globs = _globs(groups, _NUMBERED_GROUPS, _NAMED_GROUPS, strict=False)
        deeper: dict[Folded, _Below] = defaultdict(list)
        for key, parts in below:
            is_array = len(parts) == level + 1
            pattern = (array_globs if is_array else group_globs).get(parts[level])
            place = Folded(
                (*above.parts, pattern or parts[level]), level + 1 if pattern else above.depth
            )
            if is_array:
                folded[key] = place
            else:
                deeper[place].append((key, parts))
        for place, keys in deeper.items():
            descend(keys, place)

    descend([(key, key.split("/")) for key in kinds], Folded(()))
    return folded
