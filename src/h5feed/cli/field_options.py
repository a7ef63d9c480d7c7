"""Whether a sample can hold an array, and with which options of `Field`. It imports no torch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ..arrays.array import Array
from ..layout.dtypes import COUNTS
from ..layout.layout import RAGGED_RECIPES, Layout, Recipe, Storage
from ..read.table import table_of
from ..storage.handles import H5PY_ERRORS
from ..storage.store import Store
from .catalog import Catalog

_TORCH_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_MOST_READ_BYTES = 256 << 20
_NEAREST = {"f": "float64", "c": "complex128", "m": "int64", "M": "int64"}


def torch_has(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.newbyteorder("=") in _TORCH_DTYPES


def is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "SU" or bool(h5py.check_string_dtype(dtype))


def shape_of(layout: Layout) -> tuple[int, ...]:
    """The shape that a dataset sees."""
    return tuple(layout.shape[axis] for axis in layout.encoding.axes)


def _element(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What remains without the axes of an array type, and without sequences."""
    inner = dtype.base if dtype.subdtype else h5py.check_vlen_dtype(dtype)
    return _element(inner) if isinstance(inner, np.dtype) else dtype


def _fits_as_it_is(dtype: np.dtype[Any]) -> bool:
    dtype = _element(dtype)
    if dtype.names is not None:
        return bool(dtype.names) and all(_fits_as_it_is(dtype[name]) for name in dtype.names)
    counts = COUNTS in (dtype.metadata or ())
    return torch_has(dtype) or is_text(dtype) or dtype.kind == "V" or counts


def options_for(layouts: Sequence[Layout]) -> dict[str, Any] | None:
    """The options of a field that takes these alike arrays. None if no field can."""
    encoding = layouts[0].encoding
    dtypes = {_element(each.encoding.decoded_dtype) for each in layouts}
    dtype = _element(encoding.decoded_dtype)
    if dtype.names is not None:
        names = [name for name in dtype.names if _fits_as_it_is(dtype[name])]
        if names and len(names) == len(dtype.names) and not encoding.decoding.refused:
            return {}
        return {"select": names} if names and encoding.decoded_dtype.names else None
    if dtype.kind in "biufc" and len({each.newbyteorder("=") for each in dtypes}) > 1:
        common = np.result_type(*dtypes)
        return {"dtype": common.name if torch_has(common) else _NEAREST[common.kind]}
    if _fits_as_it_is(dtype):
        return {}
    return {"dtype": _NEAREST[dtype.kind]} if dtype.kind in _NEAREST else None


def is_readable(layout: Layout) -> bool:
    parts = (each for _, each in layout.sources if layout.encoding.storage == Storage.DERIVED)
    return not layout.null and not layout.encoding.problem and all(map(is_readable, parts))


def _array(file: Catalog, key: str) -> Array | None:
    layout, container = file.stored.get(key), file.container
    if isinstance(layout, Layout) and layout.nbytes and container.file:
        return Array(container, key, layout, table_of(layout, key, Store.of([container.file])))
    return None


def read_whole(file: Catalog, key: str) -> NDArray[Any]:
    """A stored array of numbers. One that is large, or cannot be read, gives two zeros."""
    with contextlib.suppress(*H5PY_ERRORS):
        if (array := _array(file, key)) and array.nbytes <= _MOST_READ_BYTES:
            return np.asarray(array)
    return np.zeros(2)


def _probe(file: Catalog, key: str) -> list[Any]:
    """The first, the middle and the last element of a stored array."""
    with contextlib.suppress(*H5PY_ERRORS):
        if array := _array(file, key):
            last = array.size - 1
            return [array[np.unravel_index(at, array.shape)] for at in (0, last // 2, last)]
    return []


def is_lost(file: Catalog, key: str, layout: Layout) -> bool:
    """Only a read shows that a file of an array's external storage is missing."""
    possible = layout.encoding.storage == Storage.H5PY and not layout.encoding.chunks
    return possible and bool(layout.nbytes) and key in file.stored and not _probe(file, key)


def _is_binary(value: Any) -> bool:
    if isinstance(value, np.void) and value.dtype.names:
        return any(_is_binary(value[name]) for name in value.dtype.names)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SOV" and any(map(_is_binary, value.flat))
    return isinstance(value, bytes) and value.decode(errors="ignore").encode() != value


def holds_binary(file: Catalog, key: str, layout: Layout) -> bool:
    """Whether what is stored as text is not UTF-8, as with encoded images."""
    dtype = layout.encoding.dtype
    possible = dtype.kind == "S" or dtype.names or h5py.check_string_dtype(dtype)
    return bool(possible) and any(map(_is_binary, _probe(file, key)))


def element_bytes(file: Catalog, key: str, layout: Layout) -> float:
    """The size of one element in a sample. It is an estimate where that varies."""
    encoding = layout.encoding
    if encoding.recipe in (*RAGGED_RECIPES, Recipe.CELLS):
        return sum(each.nbytes for _, each in layout.sources) / max(math.prod(layout.shape), 1)
    if h5py.check_vlen_dtype(encoding.dtype) and (values := _probe(file, key)):
        sizes = [len(each) * getattr(each, "itemsize", 1) for each in values]
        return max(sum(sizes) / len(sizes), 1)
    return encoding.dtype.itemsize
