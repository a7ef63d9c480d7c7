"""What the conventions share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import h5py
import numpy as np
from numpy.typing import NDArray

from ...errors import FormatError, printable, quoted, unreadable, where
from ...layout.layout import Layout, Recipe, Storage, derived
from ...storage.names import decode, encode
from ..source import Source

USE_STORED = "Pass `decode=False` for the stored values"

Named = tuple[str, Layout]  # an array's path, and its layout


class Convention(NamedTuple):
    """What a format's own library makes of one array or group."""

    name: str
    effect: str  # as in `Decoding`
    decode: Callable[[], Layout]  # it raises if a part of the convention is not supported


def attribute(source: Source, path: str, name: str, default: Any = None) -> Any:
    try:
        return source.attribute(path, name)
    except KeyError:
        return default


def as_text(value: Any) -> str:
    """Text as it may be stored: bytes or a string, alone or in an array. Anything else is empty."""
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return decode(value) if isinstance(value, bytes) else value if isinstance(value, str) else ""


def text_attribute(source: Source, path: str, name: str) -> str:
    return as_text(attribute(source, path, name))


def plain_array(value: Any) -> NDArray[Any]:
    """An array of the value, in which any text is UTF-8 of a fixed width."""
    array = np.asarray(value)
    if array.dtype.kind in "OU" and all(isinstance(each, str | bytes) for each in array.flat):
        text = [encode(each) if isinstance(each, str) else each for each in array.flat]
        return np.array(text, "S").reshape(array.shape)
    return array


def texts_of(values: Any) -> list[str]:
    listed = np.asarray(values).ravel().tolist()
    return [decode(each) if isinstance(each, bytes) else str(each) for each in listed]


def single_number(source: Source, path: str, name: str) -> Any:
    """An attribute as a NumPy scalar, or None if there is none."""
    if (value := attribute(source, path, name)) is None:
        return None
    array = np.ravel(value)
    if array.size != 1 or array.dtype.kind not in "iuf":
        problem = f"its `{name}` is {value!r:.60}, but h5feed applies only a single number"
        raise refusal(source, path, f"{printable(problem)}. {USE_STORED}")
    return array[0]


def unsupported(source: Source, path: str, name: str, part: str, remedy: str) -> Convention:
    def refuse() -> NoReturn:
        raise refusal(source, path, f"h5feed does not decode {name}'s {part}. {remedy}")

    return Convention(name, f"its {part}", refuse)


def refusal(source: Source, path: str, problem: str) -> FormatError:
    return unreadable(where(source.file.path, path or None), problem)


def member(source: Source, path: str, whole: str) -> Named:
    """An array that the object at `whole` cannot do without."""
    layout = source.layout(path)
    if layout is None:
        raise refusal(source, whole, f"it lacks the array {quoted(path)}. Write the file again")
    return path, layout


def standing_in(named: Named) -> Layout:
    """The array, for a field whose key is another path. h5py has to be given the array's own."""
    path, layout = named
    if layout.encoding.storage != Storage.H5PY or layout.encoding.path:
        return layout
    return layout._replace(encoding=dataclasses.replace(layout.encoding, path=path))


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


def ragged(source: Source, recipe: Recipe, values: Named, offsets: Named, *stops: Named) -> Layout:
    """The rows that `offsets` cut `values` into, in the way that the recipe says."""
    rows = require_integers(source, offsets, "the offsets of ragged rows")
    rows -= recipe == Recipe.RAGGED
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
    encoding = values[1].encoding
    if encoding.axes != tuple(range(encoding.ndim)) or encoding.recipe == Recipe.CATEGORICAL:
        problem = f"offsets cannot cut it into rows once it is decoded. {USE_STORED}"
        raise refusal(source, values[0], problem)
    dtype = h5py.vlen_dtype(encoding.decoded_dtype)
    layout = derived(recipe, dtype, (rows,), [values, offsets, *stops])
    return layout.decoded(units=encoding.decoding.units, calendar=encoding.decoding.calendar)
