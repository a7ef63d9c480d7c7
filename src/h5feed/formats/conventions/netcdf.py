"""netCDF-4 and the CF conventions, with the values and dtypes that xarray gives."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np

from ...errors import quoted, where
from ...layout.layout import Layout, in_memory
from ..source import Source, join
from .common import USE_STORED, Convention, attribute, refusal, single_number, text_attribute

_NAME = "netCDF"
_BARE = "This is a netCDF dimension but not a netCDF variable"
# A variable is stored under this prefix if it has a dimension's name, but is not its coordinate.
PREFIX = "_nc4_non_coord_"


def with_prefix(path: str) -> str:
    group, name = posixpath.split(path)
    return posixpath.join(group, PREFIX + name)


def is_bare_dimension(source: Source, path: str, stored: Layout) -> bool:
    return "CLASS" in stored.marks and text_attribute(source, path, "NAME").startswith(_BARE)


def stored_path(source: Source, path: str, stored: Layout | None) -> str | None:
    """Where a variable is stored, if that is not at its own path."""
    absent = is_bare_dimension(source, path, stored) if stored else not source.kind(path)
    return with_prefix(path) if absent and source.kind(with_prefix(path)) else None


def _view(source: Source, path: str, stored: Layout) -> tuple[np.dtype[Any], list[str]]:
    """What stored integers are taken for, and the attribute that says so."""
    dtype = stored.encoding.dtype
    if "_Unsigned" in stored.marks and dtype.kind in "iu":
        kind = {"true": "u", "false": "i"}.get(text_attribute(source, path, "_Unsigned").lower())
        if kind and kind != dtype.kind:
            return np.dtype(f"{dtype.str[0]}{kind}{dtype.itemsize}"), ["_Unsigned"]
    if (
        "dtype" in stored.marks
        and dtype == np.int8
        and text_attribute(source, path, "dtype") == "bool"
    ):
        return np.dtype(bool), ["dtype"]
    return dtype, []


def _missing_values(source: Source, path: str, name: str) -> list[Any]:
    values = np.ravel(attribute(source, path, name))
    return [*values[values == values]] if values.dtype.kind in "biufc" else []  # without NaN


def _as_viewed(value: Any, stored: np.dtype[Any], view: np.dtype[Any]) -> float | None:
    """A missing value as the number that is compared with. None if no element can equal it."""
    for dtype in (stored, view):
        with np.errstate(all="ignore"):
            element = np.array(value).astype(dtype)
        if element == value:
            return float(element.view(view))
    return None


def _unpacked_dtype(view: np.dtype[Any], scale: Any, offset: Any, masks: bool) -> np.dtype[Any]:
    if scale is None and offset is None:
        return view if view.kind == "f" else np.dtype("f4" if view.itemsize <= 2 else "f8")
    if offset is None:
        return np.dtype("f8" if masks and scale.dtype.kind != "f" else scale.dtype)
    single = scale is not None and scale.dtype == offset.dtype == np.float32
    return np.dtype("f4" if single and (view.kind == "f" or view.itemsize != 4) else "f8")


def _decode_numbers(
    source: Source, path: str, stored: Layout, view: np.dtype[Any], missing: list[Any]
) -> Layout:
    dtype = stored.encoding.dtype
    scale, offset = (single_number(source, path, name) for name in ("scale_factor", "add_offset"))
    layout = stored if view == dtype else stored.decoded(view=view)
    if scale is None and offset is None and not missing:
        return layout
    if dtype.kind == "c":
        raise refusal(source, path, f"h5feed does not unpack or mask complex numbers. {USE_STORED}")
    matched = {_as_viewed(value, dtype, view) for value in missing}
    packing = (1.0 if scale is None else float(scale), -0.0 if offset is None else float(offset))
    return layout.decoded(
        packing=(*packing, *sorted(value for value in matched if value is not None)),
        unpacked=_unpacked_dtype(view, scale, offset, bool(missing)).newbyteorder("=").str,
    )


def _last_dimension(source: Source, path: str, stored: Layout) -> list[str]:
    """Its path, if any. A variable that is itself a dimension knows the others by number."""
    if "DIMENSION_LIST" in stored.marks:
        return source.follow(attribute(source, path, "DIMENSION_LIST")[-1][:1], path)
    number, group = attribute(source, path, "_Netcdf4Coordinates")[-1], posixpath.dirname(path)
    others = (join(group, name) for name in source.members(group))
    return [
        each
        for each in others
        if attribute(source, each, "_Netcdf4Dimid") == number and attribute(source, each, "CLASS")
    ]


def _counts_characters(source: Source, dimension: str) -> bool:
    """It does if it has no variable, and is the last axis of nothing but arrays of characters."""
    uses = attribute(source, dimension, "REFERENCE_LIST", ())
    users = map(source.layout, source.follow([use[0] for use in uses], dimension))
    return text_attribute(source, dimension, "NAME").startswith(_BARE) and all(
        user and user.encoding.dtype == "S1" and use[1] == len(user.shape) - 1
        for user, use in zip(users, uses, strict=True)
    )


def _holds_strings(source: Source, path: str, stored: Layout) -> bool:
    if stored.encoding.dtype != "S1":
        return False
    try:
        (dimension,) = _last_dimension(source, path, stored)
        if (note := (_NAME, dimension)) not in source.notes:
            source.notes[note] = _counts_characters(source, dimension)
    except (LookupError, ValueError, TypeError):  # these are not netCDF's own attributes
        return False
    return bool(source.notes[note])


def _join_characters(source: Source, path: str, stored: Layout) -> Layout:
    *shape, width = stored.shape
    text = source.values(path).view(f"S{width}") if width else np.zeros(shape, "S1")
    if encoding := text_attribute(source, path, "_Encoding"):
        try:
            text = np.char.encode(np.char.decode(text, encoding), "utf-8").astype("S")
        except (LookupError, UnicodeError):
            problem = f"its text is not in its `_Encoding`, {quoted(encoding)}. {USE_STORED}"
            raise refusal(source, path, problem) from None
    return in_memory(text.reshape(shape), source.file)


def _no_variable(source: Source, path: str) -> Layout:
    raise KeyError(
        f"{where(source.file.path, path)} is a netCDF dimension without a variable, so it has no "
        'values. For the positions along it, use `Origin("row")`.'
    )


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored is None:
        return None
    if is_bare_dimension(source, path, stored):
        effect = "its mark as a dimension that has no values"
        return Convention(_NAME, effect, lambda: _no_variable(source, path))
    if _holds_strings(source, path, stored):
        effect = "the joining of its characters into text"
        return Convention(_NAME, effect, lambda: _join_characters(source, path, stored))
    if stored.encoding.dtype.kind not in "iufc":
        return None
    view, names = _view(source, path, stored)
    names += [name for name in ("scale_factor", "add_offset") if name in stored.marks]
    missing: list[Any] = []
    for name in ("_FillValue", "missing_value"):
        if name in stored.marks and (values := _missing_values(source, path, name)):
            names.append(name)
            missing += values
    if not names:
        return None
    effect = "its " + " and ".join(f"`{name}`" for name in names)
    return Convention(_NAME, effect, lambda: _decode_numbers(source, path, stored, view, missing))
