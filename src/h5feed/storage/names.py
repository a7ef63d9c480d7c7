"""Many strings in two flat arrays, which a forked worker shares instead of copying."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray


def encode(name: str) -> bytes:
    """Names in files need not be valid UTF-8. This and `decode` keep their bytes."""
    return name.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


class Names(Sequence[str]):
    """A read-only sequence of strings, equal to a list or tuple of the same."""

    def __init__(self, text: NDArray[np.uint8], bounds: NDArray[np.int64]) -> None:
        self.text = text
        self.bounds = bounds

    @classmethod
    def of(cls, names: Iterable[str]) -> Names:
        builder = NamesBuilder()
        for name in names:
            builder.add(name)
        return builder.build()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        return decode(self.text[self.bounds[index] : self.bounds[index + 1]].tobytes())

    def take(self, numbers: NDArray[np.int64]) -> list[str]:
        text = self.text.data
        spans = map(slice, self.bounds[numbers].tolist(), self.bounds[numbers + 1].tolist())
        return [str(text[span], "utf-8", "surrogateescape") for span in spans]

    def __iter__(self) -> Iterator[str]:
        text, bounds = self.text.tobytes(), self.bounds.tolist()
        return (decode(text[bounds[i] : bounds[i + 1]]) for i in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Names | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        if len(self) <= 20:
            return repr(list(self))
        return f"[{self[0]!r}, {self[1]!r}, ... {len(self) - 3:,} more ..., {self[-1]!r}]"


class NamesBuilder:
    def __init__(self) -> None:
        self._text = bytearray()
        self._bounds = array("q", [0])

    def add(self, name: str) -> None:
        self._text += encode(name)
        self._bounds.append(len(self._text))

    def build(self) -> Names:
        return Names(np.array(self._text, np.uint8), np.array(self._bounds, np.int64))
