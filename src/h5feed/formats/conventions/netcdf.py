"""netCDF-4 and the CF conventions, with the values and dtypes that xarray gives.

xarray lets through some values that the netCDF4 library masks. Those become NaN too.
"""

from __future__ import annotations

import functools
import posixpath
from typing import Any, NamedTuple

import numpy as np

from ...errors import quoted, where
from ...layout.decoding import Packing
from ...layout.layout import Layout, in_memory
from ..source import Source
from .common import USE_STORED, Convention, attribute, refusal, single_number, text_attribute
from .dimensions import DEFAULT_FILLS, is_bare, is_scale, scales_of, users_of

_NAME = "netCDF"
# A variable is stored under this prefix if it has a dimension's name, but is not its coordinate.
PREFIX = "_nc4_non_coord_"


def with_prefix(path: str) -> str:
    group, name = posixpath.split(path)
    return posixpath.join(group, PREFIX + name)


def is_bare_dimension(source: Source, path: str, stored: Layout) -> bool:
    return "CLASS" in stored.convention_attributes and is_bare(source, path)


def is_in_netcdf_file(source: Source) -> bool:
    if _NAME not in source.notes:
        source.notes[_NAME] = source.has_attribute("", "_NCProperties")
    return bool(source.notes[_NAME])


def stored_path(source: Source, path: str, stored: Layout | None) -> str | None:
    """Where a variable is stored, if that is not at its own path."""
    absent = is_bare_dimension(source, path, stored) if stored else not source.kind(path)
    return with_prefix(path) if absent and source.kind(with_prefix(path)) else None


def _view(source: Source, path: str, stored: Layout) -> tuple[np.dtype[Any], list[str]]:
    """What stored integers are taken for, and the attribute that says so."""
    dtype = stored.encoding.dtype
    if "_Unsigned" in stored.convention_attributes and dtype.kind in "iu":
        kind = {"true": "u", "false": "i"}.get(text_attribute(source, path, "_Unsigned").lower())
        if kind and kind != dtype.kind:
            return np.dtype(f"{dtype.str[0]}{kind}{dtype.itemsize}"), ["_Unsigned"]
    if (
        "dtype" in stored.convention_attributes
        and dtype == "i1"
        and text_attribute(source, path, "dtype") == "bool"
    ):
        return np.dtype(bool), ["dtype"]
    return dtype, []


def _missing_values(source: Source, path: str, name: str) -> list[Any]:
    values = np.ravel(attribute(source, path, name))
    return [*values[values == values]] if values.dtype.kind in "biufc" else []  # without NaN


def _as_element(value: Any, stored: np.dtype[Any], view: np.dtype[Any]) -> Any:
    """An attribute's number as an element of the view. None if no element equals it."""
    for dtype in (stored, view):
        with np.errstate(all="ignore"):
            element = np.array(value).astype(dtype)
        if element.item() == np.asarray(value).item():
            return element.view(view).item()
    return None


class _Invalid(NamedTuple):
    """The stored values that netCDF4 masks beside the missing ones."""

    low: Any = None
    high: Any = None
    default_fill: Any = None


def _bounds(source: Source, path: str, stored: Layout, view: np.dtype[Any]) -> list[Any]:
    """Like netCDF4, it ignores a bound that is no element of the array's type."""

    def elements(name: str, count: int) -> list[Any]:
        values = _missing_values(source, path, name) if name in stored.convention_attributes else []
        found = [_as_element(each, stored.encoding.dtype, view) for each in values]
        return found if len(found) == count and None not in found else [None] * count

    both = elements("valid_range", 2)
    return [*elements("valid_min", 1), *elements("valid_max", 1)] if None in both else both


def _has_default_fill(source: Source, path: str, stored: Layout, packed: bool) -> bool:
    dtype = stored.encoding.dtype
    # Bytes have too few values to spare one.
    if (
        "_FillValue" in stored.convention_attributes
        or dtype.str[1:] not in DEFAULT_FILLS
        or dtype.itemsize == 1
    ):
        return False
    if packed or "missing_value" in stored.convention_attributes:
        return True
    if dtype.kind != "f":
        return False
    if not stored.shape:  # a scalar has no dimension that would show it to be netCDF's
        return is_in_netcdf_file(source)
    return "DIMENSION_LIST" in stored.convention_attributes or is_scale(source, path, stored)


def _invalid(source: Source, path: str, stored: Layout, view: np.dtype[Any]) -> _Invalid:
    dtype = stored.encoding.dtype
    if view.kind not in "iuf" or dtype.char in "eg":  # netCDF has no such floats
        return _Invalid()
    packed = (
        "scale_factor" in stored.convention_attributes
        or "add_offset" in stored.convention_attributes
    )
    has_fill = view == dtype and _has_default_fill(source, path, stored, packed)
    low, high = _bounds(source, path, stored, view)
    return _Invalid(low, high, DEFAULT_FILLS[dtype.str[1:]] if has_fill else None)


def _unpacked_dtype(view: np.dtype[Any], scale: Any, offset: Any, masks: bool) -> np.dtype[Any]:
    if scale is None and offset is None:
        return view if view.kind == "f" else np.dtype("f4" if view.itemsize <= 2 else "f8")
    if offset is None:
        return np.dtype("f8" if masks and scale.dtype.kind != "f" else scale.dtype)
    single = scale is not None and scale.dtype == offset.dtype == np.float32
    return np.dtype("f4" if single and (view.kind == "f" or view.itemsize != 4) else "f8")


def _with_missing(
    packing: Packing, stored: Layout, view: np.dtype[Any], missing: list[Any], invalid: _Invalid
) -> Packing:
    """xarray compares the missing values with numbers that it has made floats, and netCDF4 with
    the stored ones. That differs only where the floats have fewer digits."""
    floats = stored.encoding.decoding.unpacked_in
    assert floats is not None
    elements = {_as_element(each, stored.encoding.dtype, view) for each in missing}
    elements = (elements | {invalid.default_fill}) - {None}
    exact = view.itemsize < floats.itemsize + (view.kind == "f")
    widest = (-np.inf, np.inf)
    if not exact and view.kind != "f":
        widest = np.iinfo(view).min, np.iinfo(view).max
    low, high = (most if own is None else own for own, most in zip(invalid, widest, strict=False))
    if exact:
        return packing._replace(missing=tuple(sorted(map(float, elements))), low=low, high=high)
    promoted = (each.astype(np.result_type(floats, each.dtype)) for each in missing)
    as_floats = {_as_element(each, floats, floats) for each in promoted} - {None}
    limits = np.array([low, high, *sorted(elements)], view.newbyteorder("="))
    needs_limits = view.char != "g" and bool(elements or invalid != _Invalid())
    return packing._replace(
        missing=tuple(sorted(as_floats)), stored_limits=limits.tobytes() if needs_limits else b""
    )


def _decode_numbers(
    source: Source,
    path: str,
    stored: Layout,
    view: np.dtype[Any],
    missing: list[Any],
    invalid: _Invalid,
) -> Layout:
    dtype = stored.encoding.dtype
    scale, offset = (single_number(source, path, name) for name in ("scale_factor", "add_offset"))
    plain = scale is None and offset is None
    if plain and not missing and invalid == _Invalid():
        return stored if view == dtype else stored.decoded(view=view)
    if dtype.kind == "c":
        raise refusal(source, path, f"h5feed does not unpack or mask complex numbers. {USE_STORED}")
    unpacked = _unpacked_dtype(view, scale, offset, bool(missing))
    if view.kind == "b" or (plain and not missing):
        # These keep their dtype, so a missing one fits only the float that a field may ask for.
        unpacked, view = view, dtype if view.kind == "b" else view
        exact = all(each is not None and abs(each) <= 2**53 for each in invalid[:2])
        if view.kind != "f" and view.itemsize == 8 and not exact:
            return stored.decoded(view=view)  # its valid values would be rounded on the way
    packing = Packing(
        1.0 if scale is None else float(scale),
        -0.0 if offset is None else float(offset),
        whole=view.kind == "f" and unpacked.kind in "iu",
    )
    layout = stored.decoded(
        view=None if view == dtype else view,
        packing=packing,
        unpacked=unpacked.newbyteorder("=").str,
    )
    return layout.decoded(packing=_with_missing(packing, layout, view, missing, invalid))


def _counts_characters(source: Source, dimension: str) -> bool:
    """It does if it has no variable, and is the last axis of nothing but arrays of characters."""
    users = ((source.layout(path), axis) for path, axis in users_of(source, dimension))
    return is_bare(source, dimension) and all(
        user and user.encoding.dtype == "S1" and axis == len(user.shape) - 1 for user, axis in users
    )


def _holds_strings(source: Source, path: str, stored: Layout) -> bool:
    if stored.encoding.dtype != "S1" or not stored.shape:
        return False
    dimension = scales_of(source, path, stored)[-1]
    try:
        if dimension and (note := (_NAME, dimension)) not in source.notes:
            source.notes[note] = _counts_characters(source, dimension)
    except (LookupError, ValueError, TypeError):  # these are not netCDF's own attributes
        return False
    return bool(source.notes.get((_NAME, dimension)))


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
    names += [
        name for name in ("scale_factor", "add_offset") if name in stored.convention_attributes
    ]
    missing: list[Any] = []
    for name in ("_FillValue", "missing_value"):
        values = _missing_values(source, path, name) if name in stored.convention_attributes else []
        # xarray makes a boolean of a boolean's fill value, after which it marks nothing.
        if values := [each for each in values if view.kind != "b" or each not in (0, 1)]:
            names.append(name)
            missing += values
    invalid = _invalid(source, path, stored, view)
    effects = [f"`{name}`" for name in names] + ["valid range"] * (invalid[:2] != (None, None))
    effects += ["default fill value"] * (invalid.default_fill is not None)
    if not effects:
        return None
    decode = functools.partial(_decode_numbers, source, path, stored, view, missing, invalid)
    return Convention(_NAME, "its " + " and ".join(effects), decode)
