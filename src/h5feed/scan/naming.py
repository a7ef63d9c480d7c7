"""Finds a dataset's files and entries by the names that a user's table has for them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import quoted, some
from ..formats.source import parts
from ..layout.file import absolute
from ..layout.url import without_secrets
from ..storage.names import decode
from .query import IndexEntries


def _text(name: Any) -> str:
    name = decode(name) if isinstance(name, bytes) else name
    name = without_secrets(name)
    return os.fsdecode(name) if isinstance(name, os.PathLike) else str(name)


def _endings(path: str) -> Iterator[str]:
    """The base name, and each longer end of the path."""
    steps = parts(path)
    return ("/".join(steps[start:]) for start in range(len(steps)))


class EntryNames:
    """A file is known by its path, by any end of that, or by its base name without the suffix."""

    def __init__(self, entries: IndexEntries) -> None:
        self._entries, self._paths = entries, list(entries.files)
        self._files: dict[str, list[int]] = {}
        for number, path in enumerate(self._paths):
            for name in (path, *_endings(path)):
                self._files.setdefault(name, []).append(number)
        self._stems: dict[str, list[int]] = {}
        for number, path in enumerate(self._paths):
            self._stems.setdefault(os.path.splitext(os.path.basename(path))[0], []).append(number)
        # For each key, its entries in each file.
        self._keys: dict[str, dict[int, list[int]]] = {}
        files = np.arange(len(self._paths)).repeat(np.diff(entries.firsts)).tolist()
        for entry, (key, file) in enumerate(zip(entries.keys, files, strict=False)):
            self._keys.setdefault("/".join(parts(key)), {}).setdefault(file, []).append(entry)

    def files(self, name: Any) -> list[int]:
        """There are several only if one path is listed more than once."""
        text = _text(name).strip() if _text(name) not in self._files else _text(name)
        found = (
            self._files.get(text) or self._files.get(absolute(text)) or self._stems.get(text, [])
        )
        if len(paths := list(dict.fromkeys(self._paths[number] for number in found))) > 1:
            raise ValueError(
                f"{quoted(text)} is the name of several files: {some(paths)}. Give more of its "
                f"path."
            )
        return found

    def entries(self, file: Any, key: Any) -> list[int]:
        """Either may be None, which stands for any."""
        firsts = self._entries.firsts
        files = None if file is None else self.files(file)
        if key is None:
            files = list(range(len(self._paths))) if files is None else files
            return [entry for n in files for entry in range(firsts[n], firsts[n + 1])]
        own = self._keys.get("/".join(parts(_text(key))), {})
        return [entry for n in (own if files is None else files) for entry in own.get(n, ())]

    def _named(self, name: Hashable, by_file: bool) -> list[int]:
        if by_file:
            return self.files(name)
        if isinstance(name, tuple) and len(name) == 2:
            return self.entries(*name)
        return self.entries(None, name) if self._keys else self.files(name)

    def mapping_of(self, values: Any, by_file: bool) -> Mapping[Any, Any] | None:
        """None for values that go by position, which a pandas column does unless its index has
        names of the dataset's."""
        if isinstance(values, Mapping):
            return values
        if not hasattr(values, "iloc") or values.ndim != 1:
            return None
        is_count = values.index.dtype.kind in "iu" and list(values.index) == list(
            range(len(values))
        )
        if is_count or not any(self._named(each, by_file) for each in values.index):
            return None
        if values.index.dtype.kind in "iu" and not all(
            self._named(each, by_file) for each in values.index
        ):
            return None  # what is left of a longer table, whose numbers match a name by chance
        if not values.index.is_unique:
            raise ValueError(
                f"the index has {some(list(values.index[values.index.duplicated()]))} more than "
                f"once"
            )
        return dict(values.items())

    def in_order(self, values: Mapping[Any, Any], by_file: bool) -> dict[int, Any]:
        """The values by the numbers of the files or entries. Other names are passed over."""
        pairs = (
            zip(self._named(name, by_file), itertools.repeat(value))
            for name, value in values.items()
        )
        return dict(itertools.chain.from_iterable(pairs))

    def unknown(self, values: Mapping[Any, Any], by_file: bool) -> list[Any]:
        return [name for name in values if not self._named(name, by_file)]
