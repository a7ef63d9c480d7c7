"""The attributes of a group or array."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import FormatError, quoted, some, where
from ..formats.detect import Container


class Attributes(Mapping[str, Any]):
    """A read-only mapping, with the values that h5py gives."""

    def __init__(self, container: Container, path: str) -> None:
        self._place = where(container.path, path or "/")
        self._values: dict[str, Any] = {}
        with container.open() as source:
            for name in source.attribute_names(path):
                try:
                    self._values[name] = source.attribute(path, name)
                except FormatError as error:  # the other attributes must stay readable
                    self._values[name] = FormatError(*error.args)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(
                f"{self._place} has no attribute {quoted(name)} (it has {some([*self])})"
            )
        value = self._values[name]
        if isinstance(value, FormatError):
            raise FormatError(*value.args)
        return copy.copy(value) if hasattr(value, "__array__") else value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
