"""Pairs each of a dataset's files with the one that `Field(file=)` takes its array from."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Hashable, Sequence

from ..errors import some, where
from ..layout.url import Options
from .patterns import Files, find_files, naturally

_LIST_THEM = "Give `file` a list, with a path for each of the dataset's files, in their order."


def _base_names(paths: Sequence[str]) -> list[Hashable]:
    return [os.path.basename(path) for path in paths]


def _shared_length(lists: list[list[str]]) -> int:
    """How many words they all start with."""
    kinds = map(set, zip(*lists, strict=False))
    return sum(1 for _ in itertools.takewhile(lambda words: len(words) == 1, kinds))


def _varying_words(paths: Sequence[str]) -> list[Hashable]:
    """The words and numbers of each path, without those that all the paths have in common."""
    words = [re.findall(r"[0-9]+|[^\W\d_]+", path) for path in paths]
    start = _shared_length(words)
    end = _shared_length([each[start:][::-1] for each in words])
    varying = (each[start : len(each) - end] for each in words)
    return [tuple(word.lstrip("0") for word in each) for each in varying]


def _by_name(
    own: list[str], others: list[str], name: Callable[[Sequence[str]], list[Hashable]]
) -> list[str] | None:
    """None unless the two sets of names are the same, and no two files of one side share one."""
    wanted, partners = name(own), dict(zip(name(others), others, strict=True))
    if partners.keys() == set(wanted) and len(partners) == len(others) == len(set(own)):
        return [partners[each] for each in wanted]
    return None


def pair_files(own: list[str], files: Files, options: Options) -> list[str]:
    """A list is taken in its order. A directory or glob has none, so the names decide."""
    others = find_files(files, "file", options=options)
    if isinstance(files, str | bytes | os.PathLike | set | frozenset):
        # Several files may well share their labels through links.
        for candidates in (others, find_files(files, "file", True, options)):
            for name in (_base_names, _varying_words):
                if paired := _by_name(own, candidates, name):
                    return paired
        if len(others) == len(own) > 1:
            _require_same_order(own, others)
    if len(others) != len(own):
        raise ValueError(
            f"`file` names {len(others):,} files, from {where(others[0])} on, and the dataset "
            f"has {len(own):,}, from {where(own[0])} on. They must match one to one."
        )
    return others


def _require_same_order(own: list[str], others: list[str]) -> None:
    ours, theirs = set(_base_names(own)), set(_base_names(others))
    if len(ours) > 1 and ours & theirs and ours != theirs:
        lacking, spare = (
            some(naturally(map(str, each))) for each in (ours - theirs, theirs - ours)
        )
        raise ValueError(
            f"`file` has some of the names of the dataset's files, but it has {spare} in place of "
            f"{lacking}. {_LIST_THEM}"
        )
    if own != naturally(own):
        raise ValueError(
            f"The dataset's files, from {where(own[0])} on, are not in the order of their names, "
            f"and those of `file`, from {where(others[0])} on, are named otherwise. So nothing "
            f"says which belong together. {_LIST_THEM}"
        )
