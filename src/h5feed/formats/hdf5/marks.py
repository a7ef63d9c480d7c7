"""Notes which attributes of a dataset may belong to a convention.

It is done for every dataset while that is open, and so has to be quick. formats/conventions/ then
reads the values, for the few datasets that have any of these.
"""

from __future__ import annotations

from typing import Any

from h5py import h5a

_NAMES = (
    b"scale_factor",
    b"add_offset",
    b"_FillValue",
    b"missing_value",
    b"_Unsigned",
    b"dtype",
    b"DIMENSION_LIST",
    b"CLASS",
    b"MATLAB_class",
    b"categories",
    b"neurodata_type",
    b"conversion",
)
_FEW = 12  # past so many attributes, asking for each name is quicker than listing them


def marks_of(dataset: Any) -> tuple[str, ...]:
    count = h5a.get_num_attrs(dataset)
    if not count:
        return ()
    if count > _FEW:
        return tuple(name.decode() for name in _NAMES if h5a.exists(dataset, name))
    names: list[bytes] = []
    h5a.iterate(dataset, names.append)
    return tuple(name.decode() for name in names if name in _NAMES)
