"""What NumPy overlooks in a dtype: padding, and h5py's marks for text, sequences and enums."""

from typing import Any

import h5py
import numpy as np

_CLASSES = {"str": str, "bytes": bytes, "object": h5py.Reference, "region": h5py.RegionReference}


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
            marks[mark] = {"enum": [(ascii(name), int(value[name])) for name in value]}
        else:
            marks[mark] = {"value": value}
    return {"type": dtype.str, "marks": marks}


def from_json(data: dict[str, Any]) -> np.dtype[Any]:
    """The inverse of `to_json`, except that an enum comes back as its plain integer type."""
    if "base" in data:
        return np.dtype((from_json(data["base"]), tuple(data["shape"])))
    if "members" in data:
        members = data["members"]
        return np.dtype(
            {
                "names": [member[0] for member in members],
                "formats": [from_json(member[1]) for member in members],
                "offsets": [member[2] for member in members],
                "itemsize": data["itemsize"],
            }
        )
    marks: dict[str, Any] = {}
    for mark, value in data["marks"].items():
        if "dtype" in value:
            marks[mark] = from_json(value["dtype"])
        elif "class" in value:
            marks[mark] = _CLASSES[value["class"]]
        elif "value" in value:
            marks[mark] = value["value"]
    plain: np.dtype[Any] = np.dtype(str(data["type"]))
    return np.dtype(plain, metadata=marks) if marks else plain
