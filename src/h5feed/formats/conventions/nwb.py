"""Neurodata Without Borders: ragged columns, and the conversion of a series to its unit."""

from __future__ import annotations

import posixpath

import numpy as np

from ...layout.decoding import Packing
from ...layout.layout import Layout, Recipe
from ..source import Source, join
from .common import (
    USE_STORED,
    Convention,
    attribute,
    ragged,
    single_number,
    text_attribute,
    unsupported,
)

_NAME = "NWB"


def is_index(source: Source, path: str, stored: Layout) -> bool:
    typed = "neurodata_type" in stored.convention_attributes
    return typed and text_attribute(source, path, "neurodata_type") == "VectorIndex"


def _index_of(source: Source, path: str) -> Layout | None:
    index = source.layout(f"{path}_index")
    return index if index and is_index(source, f"{path}_index", index) else None


def _ragged(source: Source, path: str, layout: Layout) -> Layout:
    """An index may have an index of its own, as for the waveforms of each spike of each unit."""
    values = path
    while index := _index_of(source, path):
        path += "_index"
        layout = ragged(source, Recipe.RAGGED_BY_ENDS, (values, layout), (path, index))
    return layout


def _conversion(source: Source, path: str, stored: Layout) -> Convention | None:
    group = posixpath.dirname(path)
    if not any(attribute(source, each, "neurodata_type") is not None for each in (group, "")):
        return None
    channels = join(group, "channel_conversion")
    if source.layout(channels) and np.any(source.values(channels) != 1):
        remedy = f"{USE_STORED}, and scale them with `Normalize`"
        return unsupported(source, path, _NAME, "`channel_conversion`", remedy)
    scale, offset = (single_number(source, path, name) for name in ("conversion", "offset"))
    if scale == 1 and not offset:
        return None
    offset = -0.0 if offset is None else offset
    unpacked = np.result_type(stored.encoding.dtype, scale, offset, np.float16).newbyteorder("=")
    layout = stored.decoded(packing=Packing(float(scale), float(offset)), unpacked=unpacked.str)
    return Convention(_NAME, "its `conversion` and `offset`", lambda: layout)


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored is None:
        return None
    if "neurodata_type" in stored.convention_attributes and _index_of(source, path):
        effect = "the index that cuts it into ragged rows"
        return Convention(_NAME, effect, lambda: _ragged(source, path, stored))
    if "conversion" in stored.convention_attributes and stored.encoding.dtype.kind in "iuf":
        return _conversion(source, path, stored)
    return None
