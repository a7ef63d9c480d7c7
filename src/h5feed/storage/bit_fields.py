"""Reads bit fields that use only one bit of their byte, as PyTables 3.12 stores booleans.

h5py asks HDF5 to convert them to integers, which HDF5 cannot do. It can convert them to bit fields
of a whole byte, which have the same bytes as those integers.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t
from numpy.typing import NDArray

# h5py cannot ask a bit field for its precision, which is the last number of its encoded form.
_ONE_BIT = [
    h5t.decode(each.encode()[:-2] + (1).to_bytes(2, "little"))
    for each in (h5t.STD_B8LE, h5t.STD_B8BE)
]
# How HDF5 hands over a variable-length value, whose memory the caller must free.
_SEQUENCE = np.dtype([("length", np.uintp), ("address", np.uintp)])


def is_one_bit(stored: Any) -> bool:
    return stored.get_class() == h5t.BITFIELD and any(stored == each for each in _ONE_BIT)


def has_one_bit(stored: Any) -> bool:
    """Whether a type is such a bit field, or holds one."""
    kind = stored.get_class()
    if kind == h5t.COMPOUND:
        return any(has_one_bit(stored.get_member_type(i)) for i in range(stored.get_nmembers()))
    return has_one_bit(stored.get_super()) if kind in (h5t.ARRAY, h5t.VLEN) else is_one_bit(stored)


def _memory_type(stored: Any, dtype: np.dtype[Any]) -> Any:
    """The type that h5py would read into, with a whole bit field in place of each such integer."""
    if not has_one_bit(stored) or dtype.kind == "O":
        return h5t.py_create(dtype)
    if dtype.subdtype:
        return h5t.array_create(_memory_type(stored.get_super(), dtype.base), dtype.shape)
    if dtype.fields is None:
        return h5t.STD_B8LE
    compound = h5t.create(h5t.COMPOUND, dtype.itemsize)
    for i, (member, offset, *_) in enumerate(dtype.fields.values()):
        inner = _memory_type(stored.get_member_type(i), member)
        compound.insert(stored.get_member_name(i), offset, inner)
    return compound


def _read(read: Callable[[NDArray[Any], Any], None], shape: Any, stored: Any) -> NDArray[Any]:
    """`read` fills an array, given the HDF5 type of its elements."""
    values = np.zeros(shape, stored.dtype)
    if not values.size:
        return values
    if stored.get_class() != h5t.VLEN:
        read(values, _memory_type(stored, stored.dtype))
        return values
    element, sequences = stored.get_super(), np.zeros(shape, _SEQUENCE)
    read(sequences, h5t.vlen_create(_memory_type(element, element.dtype)))
    for index in np.ndindex(shape):
        length, address = sequences[index].tolist()
        data = bytearray(ctypes.string_at(address, length * element.dtype.itemsize))
        values[index] = np.frombuffer(data, element.dtype)
        ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return values


class _Dataset(h5py.Dataset):  # type: ignore[misc]
    def __getitem__(self, index: Any) -> Any:
        """It takes rising slices for the first axes, and an ellipsis after them."""
        items = index if isinstance(index, tuple) else (index,)
        slices = [each for each in items if each is not Ellipsis]
        slices += [slice(None)] * (self.ndim - len(slices))
        spans = [range(extent)[each] for extent, each in zip(self.shape, slices, strict=True)]
        shape, space = tuple(map(len, spans)), self.id.get_space()
        if spans and all(shape):
            starts, steps = zip(*((span.start, span.step) for span in spans), strict=True)
            space.select_hyperslab(starts, shape, steps)
        read = functools.partial(self.id.read, h5s.create_simple(shape), space)
        values = _read(read, shape, self.id.get_type())
        return values if items else values[()]


def readable(dataset: h5py.Dataset) -> h5py.Dataset:
    """The dataset itself or, if it holds such bit fields, one that can read slices of it."""
    return _Dataset(dataset.id) if has_one_bit(dataset.id.get_type()) else dataset


def read_attribute(owner: h5py.HLObject, name: bytes) -> Any:
    attribute = h5a.open(owner.id, name)
    if attribute.shape is None or not has_one_bit(stored := attribute.get_type()):
        return owner.attrs[name]
    return _read(attribute.read, attribute.shape, stored)[()]
