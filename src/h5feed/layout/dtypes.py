"""What NumPy overlooks in a dtype: padding, and h5py's marks for text, sequences and enums."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

_CLASSES = {"str": str, "bytes": bytes, "object": h5py.Reference, "region": h5py.RegionReference}

# Marks in a dtype's metadata: that times are given as counts of their unit even if no dtype is
# asked for, and the text that stands for a missing one.
COUNTS, MISSING = "counts", "missing"
# A variable-length value as a file stores it: its length, and its object in the global heap.
HEAP_ELEMENT = np.dtype([("length", "<u4"), ("address", "<u8"), ("number", "<u4")])


def stored_size(dtype: np.dtype[Any]) -> int:
    return HEAP_ELEMENT.itemsize if dtype.kind == "O" else dtype.itemsize


def sequence_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """What each value of a variable-length dtype is made of, with bytes for text. It is None for
    any other dtype, and where the values nest."""
    element = h5py.check_vlen_dtype(dtype)
    if isinstance(element, np.dtype):
        return None if element.hasobject or element.subdtype or not element.itemsize else element
    return None if element is None else np.dtype(np.uint8)


def mark_of(dtype: np.dtype[Any], name: str) -> Any:
    return dtype.metadata.get(name) if dtype.metadata else None


def enum_codes(dtype: np.dtype[Any]) -> dict[Any, int] | None:
    """The code of each of an enum's names. It is None for any other dtype."""
    if (codes := mark_of(dtype, "enum")) is None:
        return None
    return {
        name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else name: int(code)
        for name, code in codes.items()
    }


def leaves(dtype: np.dtype[Any], path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The dtype of each member that is not itself a compound, by the names that lead to it."""
    if dtype.subdtype:
        return leaves(dtype.base, path)
    if not dtype.names:
        return {path: dtype}
    return {k: v for name in dtype.names for k, v in leaves(dtype[name], (*path, name)).items()}


def with_leaves(dtype: np.dtype[Any], new: dict[tuple[str, ...], Any]) -> np.dtype[Any]:
    """A packed dtype with the same members, of which those in `new` have another type."""
    if dtype.subdtype:
        return np.dtype((with_leaves(dtype.base, new), dtype.shape))
    if not dtype.names:
        leaf: np.dtype[Any] = new.get((), dtype)
        return leaf
    inner = {name: {k[1:]: v for k, v in new.items() if k[0] == name} for name in dtype.names}
    return np.dtype([(name, with_leaves(dtype[name], inner[name])) for name in dtype.names])


def compound(members: Sequence[tuple[str, Any, int]], itemsize: int) -> np.dtype[Any]:
    """Each member is a name, a dtype and an offset."""
    names, formats, offsets = ([member[i] for member in members] for i in range(3))
    layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
    return np.dtype(layout)  # type: ignore[no-any-return]


def packed(values: NDArray[Any], address: int) -> tuple[bytes, bytes]:
    """Variable-length values as heap elements, and the bytes at `address` that those point to."""
    pieces = [each if isinstance(each, bytes) else each.tobytes() for each in values.flat]
    sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
    elements = np.zeros(len(pieces), HEAP_ELEMENT)
    elements["length"] = np.fromiter(map(len, values.flat), np.int64, len(pieces))
    elements["address"] = address + np.cumsum(sizes) - sizes
    return elements.tobytes(), b"".join(pieces)


@functools.cache
def _h5py_mislabels_sequences() -> bool:
    """Some versions give sequences of the other byte order as they are stored, but as native."""
    swapped = np.dtype("i2").newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("x", (1,), h5py.vlen_dtype(swapped))
        dataset[0] = np.ones(2, swapped)
        return bool(dataset[0][0] != 1)


def mend_sequences(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Gives the sequences that h5py has read the byte order that they are stored in."""
    element = sequence_dtype(dtype)
    if element is not None and element.byteorder not in "=|":
        convert: Any = np.ndarray.view if _h5py_mislabels_sequences() else np.ndarray.astype
        for index in np.ndindex(values.shape):
            values[index] = convert(values[index], element)
    return values


def same_values(a: Any, b: Any) -> bool:
    """Compares dtypes, shapes and bytes, leaving out the padding of compounds."""
    if isinstance(a, h5py.Reference):  # they have no equality of their own
        return type(a) is type(b) and bool(a) == bool(b)
    if not hasattr(a, "tobytes"):
        return bool(a == b)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.dtype.names:
        return all(same_values(a[name], b[name]) for name in a.dtype.names)
    if a.dtype.hasobject:
        return all(map(same_values, a.flat, b.flat))
    padded = a.dtype.char in "gG"  # a long double
    return a.tobytes() == b.tobytes() or (padded and np.array_equal(a, b, equal_nan=True))


def to_json(dtype: np.dtype[Any]) -> dict[str, Any]:
    if dtype.subdtype:
        return {"base": to_json(dtype.base), "shape": dtype.shape}
    if dtype.fields is not None:
        members = [(name, dtype[name], dtype.fields[name][1]) for name in dtype.names or ()]
        return {
            "members": [(name, to_json(member), offset) for name, member, offset in members],
            "itemsize": dtype.itemsize,
        }
    marks: dict[str, Any] = {}
    for mark, value in (dtype.metadata or {}).items():
        if isinstance(value, np.dtype):
            marks[mark] = {"dtype": to_json(value)}
        elif isinstance(value, type):
            marks[mark] = {"class": next(name for name in _CLASSES if _CLASSES[name] is value)}
        elif isinstance(value, dict):
            marks[mark] = {"enum": list((enum_codes(dtype) or {}).items())}
        else:
            marks[mark] = {"value": value}
    return {"type": dtype.str, "marks": marks}


def from_json(data: dict[str, Any]) -> np.dtype[Any]:
    if "base" in data:
        return np.dtype((from_json(data["base"]), tuple(data["shape"])))
    if "members" in data:
        members = [(name, from_json(member), offset) for name, member, offset in data["members"]]
        return compound(members, data["itemsize"])
    marks: dict[str, Any] = {}
    for mark, value in data["marks"].items():
        if "dtype" in value:
            marks[mark] = from_json(value["dtype"])
        elif "class" in value:
            marks[mark] = _CLASSES[value["class"]]
        else:
            marks[mark] = dict(value["enum"]) if "enum" in value else value["value"]
    plain: np.dtype[Any] = np.dtype(str(data["type"]))
    return np.dtype(plain, metadata=marks) if marks else plain
