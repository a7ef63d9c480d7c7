"""Lists the arrays of a file, and cuts an array into blocks that fit in memory."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import FormatError
from ..formats.conventions.lookup import describe_convention
from ..formats.detect import Container
from ..layout import advice
from ..layout.layout import Layout

# Told how many more bytes are done.
Advance = Callable[[int], None]

BLOCK_BYTES = 32 << 20
_OBJECT_BYTES = 16 << 10  # a guess at one value of variable length


class LostLink(FormatError):
    """An external link whose file is missing."""


def survey(container: Container) -> dict[str, Layout | FormatError]:
    """Each array's layout, or else what is wrong with it."""
    found: dict[str, Layout | FormatError] = {}
    with container.open() as source:
        for key in source.arrays(""):
            try:
                layout = source.layout(key)
                found[key] = layout or LostLink(f"{source.place()}: {source.why_missing(key)}.")
            except FormatError as error:
                found[key] = error
    return found


def conventions(container: Container, found: dict[str, Layout | FormatError]) -> dict[str, str]:
    """Describes the convention of each group and array that has one."""
    groups = dict.fromkeys(posixpath.dirname(key) for key in found)
    layouts = {key: each for key, each in found.items() if not isinstance(each, FormatError)}
    with container.open() as source:
        notes = {
            key: describe_convention(source, key, each) for key, each in (groups | layouts).items()
        }
    return {key or ".": notes[key] for key in sorted(notes) if notes[key]}


def report(key: str, layout: Layout | FormatError) -> dict[str, Any]:
    """What `h5feed inspect` says of one array."""
    if isinstance(layout, FormatError):
        unknown = dict.fromkeys(["shape", "dtype", "layout", "read_per_byte"])
        return {"key": key, **unknown, "native": False, "path": "unreadable", "advice": str(layout)}
    encoding, shape = layout.encoding, layout.shape
    caveat = f"Warning: {encoding.caveat}." if encoding.caveat else ""
    stored = layout.sources[0][1] if layout.sources else layout  # which decides what a row costs
    return {
        "key": key,
        "shape": None if layout.null else list(shape),
        "dtype": str(encoding.dtype),
        "layout": advice.describe_storage(encoding),
        "read_per_byte": advice.amplification(stored.encoding, stored.shape),
        "native": encoding.native,
        "path": advice.describe_path(encoding),
        "advice": f"{caveat} {advice.remedy(stored.encoding, stored.shape)}".strip(),
    }


def blocks(
    shape: tuple[int, ...], dtype: Any, chunks: tuple[int, ...] = ()
) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array in C order. They hold whole chunks, so none is decoded twice."""
    if not all(shape):
        return
    most = BLOCK_BYTES // max(dtype.itemsize + _OBJECT_BYTES * dtype.hasobject, 1)
    block = [min(n, size) for n, size in zip(shape, chunks or [1] * len(shape), strict=False)]
    for axis in reversed(range(len(shape))):
        block[axis] = min(shape[axis], block[axis] * max(most // math.prod(block), 1))
        if block[axis] < shape[axis]:
            break
    counts = [-(-n // size) for n, size in zip(shape, block, strict=True)]
    for number in range(math.prod(counts)):
        index = []
        for extent, size, count in zip(shape[::-1], block[::-1], counts[::-1], strict=True):
            number, position = divmod(number, count)
            index.append(slice(position * size, min((position + 1) * size, extent)))
        yield tuple(index[::-1])
