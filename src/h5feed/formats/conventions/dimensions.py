"""The names, coordinates and lengths that netCDF and HDF5's dimension scales give to axes."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np

from ...errors import FormatError
from ...layout.decoding import Dimension
from ...layout.layout import Layout, resized
from ...storage.names import decode
from ..source import Source, join
from .common import as_text, attribute, plain_array, text_attribute

_BARE = "This is a netCDF dimension but not a netCDF variable"
# A longer coordinate is only told by its direction, which its two ends give.
_MOST_TICKS = 4096
# What netCDF puts where nothing was written, unless a variable has a `_FillValue`.
DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
}


def is_bare(source: Source, scale: str) -> bool:
    """Whether a dimension has no variable, so that its array holds no values."""
    return text_attribute(source, scale, "NAME").startswith(_BARE)


def is_scale(source: Source, path: str, stored: Layout) -> bool:
    return (
        "CLASS" in stored.convention_attributes
        and text_attribute(source, path, "CLASS") == "DIMENSION_SCALE"
    )


def scales_of(source: Source, path: str, stored: Layout) -> list[str]:
    """The path of each axis's dimension, which is empty for an axis that has none. A variable
    that is itself a dimension knows the others by number."""
    scales = [""] * len(stored.shape)
    try:
        if "DIMENSION_LIST" in stored.convention_attributes:
            lists = attribute(source, path, "DIMENSION_LIST")
            found = iter(source.follow([each[0] for each in lists if len(each)], path))
            scales[: len(lists)] = [next(found) if len(each) else "" for each in lists]
        elif scales and is_scale(source, path, stored):
            scales[0], group = path.lstrip("/"), posixpath.dirname(path)
            numbers = attribute(source, path, "_Netcdf4Coordinates", ()) if scales[1:] else ()
            for other in (join(group, name) for name in source.members(group) if len(numbers)):
                if attribute(source, other, "CLASS"):
                    for axis in np.flatnonzero(
                        numbers == attribute(source, other, "_Netcdf4Dimid")
                    ):
                        scales[axis] = other
    except (LookupError, ValueError, TypeError, FormatError):  # they are not netCDF's attributes
        return [""] * len(stored.shape)
    return scales[: len(stored.shape)]


def users_of(source: Source, scale: str) -> list[tuple[str, int]]:
    """The arrays that lie along a dimension, each with the axis on which it does."""
    uses = attribute(source, scale, "REFERENCE_LIST", ())
    paths = source.follow([use[0] for use in uses], scale)
    return [(path, int(use[1])) for path, use in zip(paths, uses, strict=True)]


def _direction(source: Source, scale: str, values: Any) -> int:
    if values.dtype.kind not in "iuf" or len(values) < 2:
        return 0
    rises, falls = (values[1:] > values[:-1]).all(), (values[1:] < values[:-1]).all()
    is_reversed = np.any(np.asarray(attribute(source, scale, "scale_factor", 1)) < 0)
    return (int(rises) - int(falls)) * (-1 if is_reversed else 1)


def _dimension(source: Source, scale: str) -> Dimension:
    name, extents = posixpath.basename(scale), source.extents(scale)
    if len(extents) != 1 or is_bare(source, scale):
        return Dimension(name)
    length = extents[0][0]
    is_long = length > _MOST_TICKS
    values = plain_array(source.values(scale, slice(None, None, length - 1 if is_long else 1)))
    ticks = ""
    if not is_long and values.dtype.kind in "iufS":
        # One file may store in single precision what another stores in double.
        listed = values.tolist()
        ticks = "\0".join(decode(x) if isinstance(x, bytes) else f"{np.float32(x)}" for x in listed)
    return Dimension(name, _direction(source, scale, values), ticks)


def _length(source: Source, scale: str) -> int:
    """An unlimited dimension is as long as the longest variable on it. Any other gives 0."""
    length, unlimited = source.extents(scale)[0]
    if not unlimited:
        return 0
    lengths = [source.extents(path)[axis][0] for path, axis in users_of(source, scale)]
    return max([0 if is_bare(source, scale) else length, *lengths])


def _noted(source: Source, find: Any, scale: str, otherwise: Any) -> Any:
    """Many variables share a dimension, so what is found out about one is kept."""
    if scale and (find, scale) not in source.notes:
        try:
            source.notes[find, scale] = find(source, scale)
        except (LookupError, ValueError, TypeError):  # a variable on it may have been deleted
            source.notes[find, scale] = otherwise
    return source.notes.get((find, scale), otherwise)


def _extended(source: Source, path: str, layout: Layout, scales: list[str]) -> Layout:
    """A variable that stops early is filled up to the length of its unlimited dimensions."""
    if not layout.shape or not any(unlimited := [each for _, each in source.extents(path)]):
        return layout
    shape = tuple(
        max(length, _noted(source, _length, scale, 0)) if grows else length
        for length, scale, grows in zip(layout.shape, scales, unlimited, strict=False)
    )
    if shape == layout.shape[: len(shape)]:
        return layout
    dtype, fill = layout.encoding.decoded_dtype, None
    if dtype.kind in "fiu":
        fill = np.nan if dtype.kind == "f" else DEFAULT_FILLS[dtype.str[1:]]
    encoding = resized(layout.encoding, layout.shape, fill)
    shape += layout.shape[len(shape) :]
    return Layout(encoding, shape, layout.file, sources=((path, layout),))


def with_dimensions(source: Source, path: str, stored: Layout, layout: Layout) -> Layout:
    """`layout` is the array once it is decoded, which may have taken its last axis away."""
    scales = scales_of(source, path, stored)[: len(layout.shape)]
    dimensions = [_noted(source, _dimension, scale, Dimension()) for scale in scales]
    if "DIMENSION_LABELS" in stored.convention_attributes:
        labels = map(as_text, np.ravel(attribute(source, path, "DIMENSION_LABELS")))
        for axis, label in zip(range(len(dimensions)), labels, strict=False):
            dimensions[axis] = dimensions[axis]._replace(name=label or dimensions[axis].name)
    if len(dimensions) != len(layout.shape) or not any(each.name for each in dimensions):
        return layout
    layout = layout.decoded(dimensions=tuple(dimensions))
    return _extended(source, path, layout, scales) if any(scales) else layout
