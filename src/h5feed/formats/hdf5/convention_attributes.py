"""Notes which attributes of a dataset may belong to a convention.

HDF5 decodes all of a dataset's attributes to look for one, which can double the time that indexing
takes. So the core first searches the object header, and HDF5 is asked only if that finds a name.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from h5py import h5a, h5g

from ... import _core

_NAMES = (
    b"scale_factor",
    b"add_offset",
    b"_FillValue",
    b"missing_value",
    b"valid_range",
    b"valid_min",
    b"valid_max",
    b"_Unsigned",
    b"units",
    b"unit",
    b"DIMENSION_LABELS",
    b"dtype",
    b"DIMENSION_LIST",
    b"CLASS",
    b"MATLAB_class",
    b"categories",
    b"neurodata_type",
    b"conversion",
)
_HASHES = np.array(list(map(_core.lookup3, _NAMES)), np.int64)

# The other messages, the shape, and the address and size of contiguous data.
Header = tuple[bytes, tuple[int, ...], int, int]


class Headers:
    """The object headers of one file. Without a descriptor, none is read."""

    def __init__(self, root: Any, descriptor: int | None, base: int) -> None:
        self._number, self._descriptor, self.base = root.fileno, descriptor, base

    def plain(self, address: int) -> Header | None:
        """A header without its attributes. It is None if any of those may be a convention's."""
        if self._descriptor is None:
            return None
        return _core.plain_header(self._descriptor, self.base, address, _HASHES)

    def convention_attributes(self, dataset: Any) -> tuple[str, ...]:
        if not h5a.get_num_attrs(dataset):
            return ()
        status = h5g.get_objinfo(dataset)
        if status.fileno == self._number and self.plain(status.objno[0]):
            return ()
        names: list[bytes] = []
        h5a.iterate(dataset, names.append)
        return tuple(name.decode() for name in names if name in _NAMES)
