"""What every format offers while its file is being indexed."""

from __future__ import annotations

import abc
import enum
import operator
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ..errors import FormatError, printable, quoted, some, where
from ..layout.file import File
from ..layout.layout import Layout
from ..storage.fork import lazy

MOST_DEPTH = 200


class Kind(enum.Enum):
    GROUP = "group"
    ARRAY = "array"


def join(base: str, key: str) -> str:
    """The path of `key` in the group `base`. The root is the empty string."""
    if key == ".":
        return base
    return f"{base}/{key}" if base and not key.startswith("/") else key


def parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def first_of_each(
    paths: list[str], identities: list[Hashable], is_link: Callable[[int], bool]
) -> list[str]:
    """The first path with each identity. One that goes through a link is taken only if all do.
    `is_link` takes the number of a path."""
    if len(set(identities)) == len(paths):
        return paths
    chosen: dict[Hashable, int] = {}
    for number in sorted(range(len(paths)), key=is_link):
        chosen.setdefault(identities[number], number)
    return [paths[number] for number in sorted(chosen.values())]


class Hierarchy(abc.ABC):
    """Groups and arrays, by path."""

    @abc.abstractmethod
    def kind(self, path: str) -> Kind | None:
        """None where there is neither a group nor an array."""

    @abc.abstractmethod
    def children(self, path: str) -> list[str]:
        """The names one level below a group, whatever they lead to."""

    @abc.abstractmethod
    def place(self) -> str:
        """How a message starts."""

    def identity(self, path: str) -> Hashable:
        """Equal for two paths that lead to one group or array."""
        return path

    def distinct(self, paths: list[str]) -> list[str]:
        """One path for each thing that these lead to, which is its own if that is among them."""
        return paths

    def lost(self, path: str) -> str:
        """If the path is an external link that cannot be followed, says why. Otherwise empty."""
        return ""

    def is_link(self, path: str) -> bool:
        """Whether the path is only another name for something that has a path of its own."""
        return False

    def walk(
        self, path: str, hidden: bool = True, aliases: bool = False
    ) -> Iterator[tuple[str, Kind | None]]:
        """Everything below a group, by relative path, with None as the kind of what is `lost`.

        Each group is entered once, by its own path if that is below too. With `aliases`, its
        contents are repeated under its other names, unless those lead back to an ancestor.
        """
        steps = parts(path)
        above = {self.identity("/".join(steps[:depth])) for depth in range(len(steps))}
        entered: dict[Hashable, str] = {self.identity(path): ""}
        links: deque[str] = deque()
        found: list[tuple[str, Kind | None]] = []
        repeats: list[tuple[str, str]] = []

        def enter(name: str) -> None:
            identity = self.identity(join(path, name))
            if identity in entered:
                repeats.append((name, entered[identity]))
            elif identity not in above:
                entered[identity] = name
                found.append((name, Kind.GROUP))
                list_group(name)

        def list_group(group: str) -> None:
            if group.count("/") >= MOST_DEPTH:
                raise FormatError(
                    f"{self.place()} nests groups more than {MOST_DEPTH} deep, which is past "
                    "what h5feed searches. Name the keys that you need instead."
                )
            for child in self.children(join(path, group or ".")):
                if hidden or not child.startswith("."):
                    name = join(group, child)
                    kind = self.kind(whole := join(path, name))
                    if kind is Kind.GROUP:
                        links.append(name) if self.is_link(whole) else enter(name)
                    elif kind or self.lost(whole):
                        found.append((name, kind))

        list_group("")
        while links:
            enter(links.popleft())
        yield from found
        ordered = sorted(found, key=operator.itemgetter(0)) if aliases and repeats else []
        for name, target in repeats if ordered else ():
            if target and not name.startswith(f"{target}/"):
                first, stop = (
                    bisect_left(ordered, target + end, key=operator.itemgetter(0)) for end in "/0"
                )
                yield from (
                    (name + each[len(target) :], kind) for each, kind in ordered[first:stop]
                )

    def arrays(self, path: str, aliases: bool = False) -> list[str]:
        """Every array below a group. Broken external links count, so that they get reported."""
        return [name for name, kind in self.walk(path, aliases=aliases) if kind is not Kind.GROUP]


class Source(Hierarchy):
    """An open file. Its layouts stay valid after it is closed."""

    file: File
    is_plain = False  # whether it is known to follow no convention
    kept = False  # whether it stays open between lookups

    @property
    def written(self) -> bool:
        """Whether this process has the file open for writing."""
        return False

    @lazy
    def notes(self) -> dict[Hashable, Any]:
        """Whatever conventions want to remember while the file is open."""
        return {}

    @abc.abstractmethod
    def layout(self, path: str) -> Layout | None:
        """None where there is no array."""

    def place(self) -> str:
        return where(self.file.path)

    def members(self, path: str) -> list[str]:
        """The keys that a user sees in a group."""
        return [name for name in self.children(path) if self.kind(join(path, name))]

    def attribute_names(self, path: str) -> list[str]:
        return []

    def attribute_dtype(self, path: str, name: str) -> np.dtype[Any] | None:
        """Unlike a scalar value, it has the names of an enum."""
        return None

    def attribute(self, path: str, name: str) -> Any:
        """Raises KeyError if there is none."""
        raise KeyError(name)

    def values(self, path: str, index: Any = ()) -> Any:
        """An array or a slice of it, as h5py or NumPy reads it. It is for the small ones that
        describe others."""
        raise KeyError(path)

    def extents(self, path: str) -> list[tuple[int, bool]]:
        """The length of each of an array's axes, and whether it is unlimited."""
        raise KeyError(path)

    def has(self, path: str) -> bool:
        """Like `kind`, but quicker for a name that is probably not in its group."""
        return self.kind(path) is not None

    def has_attribute(self, path: str, name: str) -> bool:
        return False

    def has_any_attribute(self, path: str, names: Collection[bytes]) -> bool:
        return False

    def objects(self, path: str) -> list[str]:
        """The groups and arrays below a group, as h5py's `visit` gives them."""
        return sorted((name for name, kind in self.walk(path) if kind), key=parts)

    def linked_files(self) -> list[File]:
        """The files that external links have led through, in the lookups so far."""
        return []

    def follow(self, references: Iterable[Any], holder: str) -> list[str]:
        """The paths of the objects that references point to. They were read from `holder`."""
        raise TypeError(f"{self.place()} is not an HDF5 file, so a key is a string.")

    def dtype_with_booleans(self, path: str) -> np.dtype[Any]:
        """An array's dtype, with bool in place of each bit field of one byte."""
        raise KeyError(path)

    def why_missing(self, path: str) -> str:
        """Names the first part of the path that is not there, and what is there instead."""
        reached = ""
        for part in parts(path):
            holder = quoted(reached) if reached else "the file"
            if self.kind(reached) is Kind.ARRAY:
                return f"no {quoted(path)}: {holder} is an array, not a group"
            if self.kind(join(reached, part)) is None:
                if cause := self.lost(join(reached, part)):
                    return f"no {quoted(path)}: {quoted(part)} {cause}"
                names = self.children(reached)
                if part in names:
                    return f"no {quoted(path)}: {quoted(part)} is a broken link, or holds no array"
                return f"no {quoted(path)}: {holder} has no {quoted(part)} (it has {some(names)})"
            reached = join(reached, part)
        inside = some(self.children(reached))
        return f'"{printable(path or "/")}" is a group, not an array (it has {inside})'
