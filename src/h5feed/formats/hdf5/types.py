"""Which HDF5 types have the same bytes on disk as h5py's dtype has in memory."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import h5py
import numpy as np
from h5py import h5t

from ...layout.dtypes import compound, sequence_dtype
from ...storage.bit_fields import has_one_bit, is_one_bit
from ...storage.handles import H5PY_ERRORS

_CONVERTED = "its type on disk differs from its dtype, so HDF5 has to convert it"


class Meaning(NamedTuple):
    dtype: np.dtype[Any]
    reason: str = ""  # why the raw bytes will not do
    problem: str = ""  # why h5py will not do either
    axes: tuple[int, ...] = ()  # what an array type, which may nest, adds to a dataset's shape
    terminated: tuple[tuple[int, int], ...] = ()  # as in `Encoding`


def _same_integer(stored: Any, dtype: np.dtype[Any]) -> bool:
    if dtype.kind not in "iu":
        return False
    if is_one_bit(stored):  # the other bits of the byte are zero
        return True
    if stored.get_class() == h5t.BITFIELD:
        order = "BE" if dtype.str[0] == ">" else "LE"
        orders = ("LE", "BE") if dtype.itemsize == 1 else (order,)
        return any(stored == getattr(h5t, f"STD_B{8 * dtype.itemsize}{each}") for each in orders)
    return bool(stored == (h5t.STD_I8BE if dtype == np.int8 else h5t.STD_U8BE))


def _same_bytes(stored: Any, dtype: np.dtype[Any]) -> bool:
    if stored.get_size() != dtype.itemsize:
        return False
    if stored == h5t.py_create(dtype, logical=True):
        return True
    kind = stored.get_class()
    if kind == h5t.STRING:
        return bool(stored.get_strpad() == h5t.STR_NULLTERM)  # which the core cuts off
    if kind in (h5t.INTEGER, h5t.BITFIELD):
        return _same_integer(stored, dtype)
    if kind == h5t.ARRAY and dtype.subdtype:
        return _same_bytes(stored.get_super(), dtype.subdtype[0])
    if kind == h5t.COMPOUND and dtype.names and dtype.fields:
        return all(
            stored.get_member_offset(i) == dtype.fields[name][1]
            and _same_bytes(stored.get_member_type(i), dtype[name])
            for i, name in enumerate(dtype.names)
        )
    if kind == getattr(h5t, "COMPLEX", None) and dtype.kind == "c":
        name = f"COMPLEX_IEEE_F{4 * dtype.itemsize}{'BE' if dtype.str[0] == '>' else 'LE'}"
        return hasattr(h5t, name) and bool(stored == getattr(h5t, name))
    return False


def _terminated(stored: Any, start: int = 0) -> list[tuple[int, int]]:
    kind = stored.get_class()
    if kind == h5t.COMPOUND:
        members = range(stored.get_nmembers())
        places = ((stored.get_member_type(i), start + stored.get_member_offset(i)) for i in members)
        return [text for place in places for text in _terminated(*place)]
    if kind == h5t.ARRAY and (texts := _terminated(inner := stored.get_super(), start)):
        steps = range(0, stored.get_size(), inner.get_size())
        return [(at + step, size) for step in steps for at, size in texts]
    is_cut = kind == h5t.STRING and stored.get_strpad() == h5t.STR_NULLTERM
    return [(start, stored.get_size())] if is_cut and stored.get_size() > 1 else []


def _why_not_from_heap(stored: Any, dtype: np.dtype[Any]) -> str:
    element = sequence_dtype(dtype)
    if element is None:
        return "its elements are references, or have variable-length parts within them"
    if stored.get_class() == h5t.STRING:
        return ""
    inner = stored.get_super()
    return "" if _same_bytes(inner, element) and not _terminated(inner) else _CONVERTED


def meaning_of(stored: Any) -> Meaning:
    """Admits a type only if it is known to need no conversion."""
    try:
        dtype = stored.dtype
        if dtype.hasobject:
            reason = _why_not_from_heap(stored, dtype)
        elif _same_bytes(stored, dtype):
            reason = ""
        elif not has_one_bit(stored) and h5t.find(stored, h5t.py_create(dtype)) is None:
            raise TypeError("no conversion exists")
        else:
            reason = _CONVERTED
    except H5PY_ERRORS as error:
        problem = (
            f"h5py has no NumPy type for its HDF5 type ({error}). Save it with a standard type"
        )
        return Meaning(np.dtype("V1"), "its type is unusual", problem)
    elements = np.empty(0, dtype)
    while stored.get_class() == h5t.ARRAY:
        stored = stored.get_super()
    texts = () if reason or dtype.hasobject else tuple(_terminated(stored))
    return Meaning(elements.dtype, reason, axes=elements.shape[1:], terminated=texts)


def with_booleans(stored: Any) -> np.dtype[Any]:
    """A type's dtype, with bool in place of each bit field of one byte."""
    kind = stored.get_class()
    dtype: Any = stored.dtype
    if kind == h5t.BITFIELD and dtype.itemsize == 1:
        return np.dtype(bool)
    if kind == h5t.VLEN:
        dtype = h5py.vlen_dtype(with_booleans(stored.get_super()))
    if kind == h5t.ARRAY:
        return np.dtype((with_booleans(stored.get_super()), dtype.shape))
    if kind != h5t.COMPOUND or not dtype.names:
        return cast(np.dtype[Any], dtype)
    members = [
        (name, with_booleans(stored.get_member_type(i)), dtype.fields[name][1])
        for i, name in enumerate(dtype.names)
    ]
    return compound(members, dtype.itemsize)
