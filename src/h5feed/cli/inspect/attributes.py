"""Reads the attributes of groups and arrays, as values that JSON can hold and as brief text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from ...errors import FormatError
from ...formats.detect import Container
from ...formats.source import Source

_MOST_ELEMENTS = 64
_MOST_SHOWN = 6
_MOST_CHARACTERS = 40
# The bookkeeping of HDF5, netCDF and PyTables, which only `--json` lists.
_INTERNAL = ("DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4", "_NCProperties", "PYTABLES_")
_INTERNAL_NAMES = ("CLASS", "NAME", "FLAVOR", "VERSION", "EXTDIM")  # only beside a `CLASS`


def _plain(value: Any) -> Any:
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, np.ndarray) and value.size > _MOST_ELEMENTS:
        return f"<{value.dtype} of shape {value.shape}>"
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _of(source: Source, path: str) -> dict[str, Any]:
    values = {}
    for name in source.attribute_names(path):
        try:
            values[name] = _plain(source.attribute(path, name))
        except (FormatError, KeyError):
            values[name] = "<unreadable>"
    return values


def with_groups(keys: Iterable[str]) -> list[str]:
    """The keys, each after the groups above it. The root is "."."""
    paths = {".": None}
    for key in keys:
        paths.update((key[:at], None) for at, char in enumerate(f"{key}/") if char == "/")
    return list(paths)


def read_attributes(container: Container, paths: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Objects without attributes are left out, and so are those that cannot be opened."""
    found = {}
    with container.open() as source:
        for path in paths:
            try:
                found[path] = _of(source, "" if path == "." else path)
            except (FormatError, KeyError):
                continue
    return {path: values for path, values in found.items() if values}


def _short(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 3]}..."


def brief(values: dict[str, Any]) -> str:
    hidden = _INTERNAL_NAMES if "CLASS" in values else ()
    names = [
        name
        for name, value in values.items()
        if value is not None and name not in hidden and not name.startswith(_INTERNAL)
    ]
    shown = ", ".join(
        f"{_short(name)}={_short(json.dumps(values[name], ensure_ascii=False))}"
        for name in names[:_MOST_SHOWN]
    )
    return shown if len(names) <= _MOST_SHOWN else f"{shown} and {len(names) - _MOST_SHOWN:,} more"
