"""Chooses the fields that are read past the page cache, because it could not hold them.

Caching what will be evicted before it is needed again takes several times the CPU of a direct
read, and pushes other programs' pages out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..fields.plan import Reading
from ..storage import limits

_ALWAYS_FITS = 16 << 20  # which spares small datasets a look at the system's memory
_PAGE = 4096


def _touched_share(reading: Reading, samples: float, scattered: bool) -> float:
    """Roughly how much of a field's arrays some share of its dataset's samples brings into
    memory."""
    table, variant, footprint = reading.selected, reading.variants[0], reading.footprint
    encoding, shape = table.encoding(0), table.shape(0)
    if not footprint.use or footprint.box or len(table.encodings) > 1 or table.sources:
        return samples
    # The cache holds whole pages, and a chunk that has to be decoded is read whole.
    least = math.prod(encoding.chunks) * encoding.itemsize if encoding.filters else _PAGE
    size = math.prod(shape[axis] for axis in variant.roles.rest) * encoding.itemsize
    if scattered:
        samples *= max(abs(math.prod(footprint.window)), least / max(size, 1))
    chosen = 1.0
    for axis in (each for each in variant.selection if len(each.axes) == 1):
        extent = max(shape[axis.axes[0]], 1)
        if (size := size // extent) >= least:
            chosen *= min(axis.length / extent, 1)
    return min(samples, 1) * chosen


def choose_direct(
    readings: Sequence[Reading], samples: float = 1, scattered: bool = False
) -> set[Reading]:
    """`samples` is the share of the datasets' samples that is read. The smallest fields, such as
    the labels, are cached for as long as they fit."""
    if (forced := limits.forced_direct()) is not None:
        return set(readings) if forced else set()
    # The datasets of a concatenation may have files in common, and their fields stand or fall
    # together.
    fields: dict[Any, list[Reading]] = {}
    for reading in readings:
        fields.setdefault((reading.array.source.files, reading.array.key), []).append(reading)
    sizes = {}
    for key, same in fields.items():
        arrays: dict[Any, float] = {}
        for reading in same:
            table = reading.selected
            files = table.files.identities[np.flatnonzero(np.bincount(table.file_numbers))]
            name = files.tobytes(), table.keys[0], len(table)
            most = (
                table.stored_bytes()
                if table.sources
                else min(table.stored_bytes(), files[:, 1].sum())
            )
            arrays[name] = min(
                arrays.get(name, 0) + most * _touched_share(reading, samples, scattered), most
            )
        sizes[key] = sum(arrays.values())
    if sum(sizes.values()) <= _ALWAYS_FITS:
        return set()
    room, chosen = limits.memory_for_caching(), set[Reading]()
    for key in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[key]) < 0:
            chosen.update(each for each in fields[key] if each.table.files.is_on_local_disk())
    return chosen
