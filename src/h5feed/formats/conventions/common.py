"""What the conventions share."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from ...errors import FormatError, quoted, unreadable, where
from ...files.names import decode
from ...layout.layout import Layout, Recipe, derived
from ..source import Source

Named = tuple[str, Layout]  # an array's path, and its layout


def attribute(source: Source, path: str, name: str, default: Any = None) -> Any:
    try:
        return source.attribute(path, name)
    except KeyError:
        return default


def as_text(value: Any) -> str:
    """Text as it may be stored: bytes or a string, alone or in an array. Anything else is empty."""
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return decode(value) if isinstance(value, bytes) else value if isinstance(value, str) else ""


def refusal(source: Source, path: str, problem: str) -> FormatError:
    return unreadable(where(source.file.path, path or None), problem)


def member(source: Source, path: str, whole: str) -> Named:
    """An array that the object at `whole` cannot do without."""
    layout = source.layout(path)
    if layout is None:
        raise refusal(source, whole, f"it lacks the array {quoted(path)}. Write the file again")
    return path, layout


def require_integers(source: Source, named: Named, role: str) -> int:
    """Returns how many there are."""
    path, layout = named
    if len(layout.shape) != 1 or layout.encoding.dtype.kind not in "iu":
        raise refusal(
            source,
            path,
            f"it should list {role} as integers on one axis, but holds {layout.encoding.dtype} of "
            f"shape {layout.shape}. Check that it is the right array",
        )
    return layout.shape[0]


def ragged(source: Source, values: Named, offsets: Named, by_ends: bool = False) -> Layout:
    """The rows that `offsets` cut `values` into."""
    rows = require_integers(source, offsets, "the offsets of ragged rows") - (not by_ends)
    if rows < 0:
        problem = (
            "it is empty, but offsets have one more entry than there are rows. Start it with 0"
        )
        raise refusal(source, offsets[0], problem)
    if not values[1].shape:
        raise refusal(
            source,
            values[0],
            "it is a scalar, so offsets cannot cut it into rows. Name a flat array",
        )
    recipe = Recipe.RAGGED_BY_ENDS if by_ends else Recipe.RAGGED
    return derived(recipe, h5py.vlen_dtype(values[1].encoding.dtype), (rows,), [values, offsets])
