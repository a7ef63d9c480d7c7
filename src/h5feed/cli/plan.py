"""Lists the ways to cut a collection into samples, with the likeliest first.

What the file says counts first: a convention, the names of dimensions, or labels of the same
length. Shapes decide only where it says nothing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..layout.layout import Recipe
from .field_options import read_whole
from .series import TIME, Collection, Series

_SPACE = re.compile(r"(lat|lon)(itude)?|n?[xyz]|lev(el)?|depth|height|width|bands?|channels?", re.I)
_EPISODE_END = re.compile(r"terminals?|timeouts?|dones?|terminations|truncations|is_last")
_COUNTS = re.compile(r"count|len|size|(^|_)n(um)?_", re.I)
_VOLUME = re.compile(r"raw|vol", re.I)
_CHANNELS, _SMALLEST_SIDE, _LONG, _MOST_WHOLE_BYTES = 4, 8, 1000, 1 << 20


class Chosen(NamedTuple):
    series: Series
    shape: tuple[int, ...]  # in the first sample
    options: dict[str, Any]  # of its `Field`


class Plan(NamedTuple):
    collection: Collection
    dataset: str
    options: dict[str, Any]
    fields: list[Chosen]
    samples: int
    sample: str  # what one is


def _names(series: Series) -> list[str]:
    """Of its dimensions, where the file has any."""
    encoding = series.first.encoding
    dimensions = encoding.decoding.dimensions
    return [dimensions[axis].name if dimensions else "" for axis in encoding.axes]


def _is_numbers(series: Series, kinds: str = "biufc") -> bool:
    encoding = series.first.encoding
    return encoding.decoded_dtype.kind in kinds and encoding.recipe != Recipe.SPARSE


def _is_aligned(series: Series, bulk: Series) -> bool:
    """Whether it covers the same pixels, as a mask does."""
    ours, its = bulk.shape, series.shape
    return len(its) > 1 and (its[:2] == ours[:2] or its[-2:] == ours[-2:])


def _axis_of(series: Series, bulk: Series, axis: int, slack: int = 0) -> int | None:
    """Its axis that goes with the bulk's."""
    name, names, lengths = _names(bulk)[axis], _names(series), bulk.lengths(axis)
    is_turned = axis or bulk.first.encoding.decoding.convention == "MATLAB"
    axes = (
        [*range(len(names))][-1 if axis else 0 :: -1 if axis else 1]
        if is_turned
        else [0] * bool(names)
    )
    if name and any(names):
        axes = [names.index(name)] if name in names else []
    if series.first.encoding.recipe == Recipe.SPARSE:
        axes = [series.first.encoding.axes.index(0)]
    fitting = (x for x in axes if (abs(np.subtract(series.lengths(x), lengths)) <= slack).all())
    return axis if series is bulk else next(fitting, None)


def _labels(collection: Collection, axis: int) -> list[Series]:
    """The arrays that have something else for each position on that axis of the bulk."""
    bulk, *others = collection.series
    if max(bulk.lengths(axis)) <= _CHANNELS and len(bulk.shape) > 2:
        return [
            x for x in others if x.shape == (bulk.shape[axis],) and _axis_of(x, bulk, axis) == 0
        ]
    found = (x for x in others if _axis_of(x, bulk, axis) is not None and not _is_aligned(x, bulk))
    return [
        x
        for x in found
        if not (_SPACE.fullmatch(x.key) and x.key != "y") and x.key not in _names(bulk)
    ]


def _sample_axis(collection: Collection) -> tuple[int, bool]:
    """The bulk's axis that samples lie along, and whether the file says so."""
    bulk = collection.series[0]
    encoding, names, shape = bulk.first.encoding, _names(bulk), bulk.shape
    if encoding.recipe == Recipe.SPARSE:
        return encoding.axes.index(0), True
    if encoding.decoding.gene_axis is not None and len(shape) == 2:
        return 1 - encoding.decoding.gene_axis, True
    if timed := [axis for axis, name in enumerate(names) if TIME.fullmatch(name)]:
        return timed[0], True
    if _SPACE.fullmatch(names[0]):
        return 0, False
    is_matlab, last = encoding.decoding.convention == "MATLAB", len(shape) - 1
    for axis in (last, 0) if is_matlab else (0, last):
        labels = _labels(collection, axis) if shape[axis] > 1 else []
        if any(is_matlab or not axis or not _is_numbers(each, "f") for each in labels):
            return axis, True
    is_wide = len(shape) == 2 and shape[1] >= max(_LONG, 50 * shape[0])  # channels, and then time
    is_last = is_wide or (is_matlab and (shape[-1] > shape[0] or last > 1))
    return last if is_last else 0, bool(names[0] or encoding.decoded_dtype.names)


def _written(series: Series, axis: int) -> list[int]:
    """Its lengths, without any last rows that a writer never got to."""
    reaches = [each.encoding.written for each in series.layouts]
    stored, is_set = series.first.encoding.axes[axis], series.first.encoding.fill_is_set
    pairs = zip(reaches, series.lengths(axis), strict=True)
    return [reach[stored] if reach and not is_set else length for reach, length in pairs]


def _rows(collection: Collection, axis: int) -> tuple[Plan, list[int]]:
    """Also gives the rows of each entry."""
    bulk, fields, wholes, lengths = collection.series[0], [], [], []
    is_repeated = len(collection.entries) > 1
    for series in collection.series:
        # An episode may have one more observation than it has actions.
        slack = is_repeated and len(set(bulk.lengths(axis))) > 1
        if (own := _axis_of(series, bulk, axis, slack)) is not None:
            shape = series.shape[:own] + series.shape[own + 1 :]
            fields.append(Chosen(series, shape, {"axis": own} if own != axis else {}))
            lengths.append((series.lengths(own), _written(series, own)))
        elif is_repeated and _is_numbers(series) and series.first.nbytes <= _MOST_WHOLE_BYTES:
            wholes.append(Chosen(series, series.shape, {"whole": True}))
    stored, written = np.swapaxes(lengths, 0, 1)
    reached = np.where(written < stored, written, 0).max(axis=0)
    counts = np.where(reached > 0, np.minimum(reached, stored.min(axis=0)), stored.min(axis=0))
    is_matlab = any(x.series.first.encoding.decoding.convention == "MATLAB" for x in fields)
    options: dict[str, Any] = {"axis": axis} if axis or is_matlab else {}
    options |= {"lengths": "shortest"} if (stored != counts).any() else {}
    plan = Plan(collection, "RowDataset", options, fields + wholes, int(counts.sum()), "a row")
    return plan, counts.tolist()


def _windows(rows: Plan, counts: list[int]) -> Plan | None:
    moving = [x for x in rows.fields if "whole" not in x.options and _is_numbers(x.series)]
    actions = [x for x in moving if "action" in x.series.key.lower()]
    length = 64 if min(counts) >= _LONG and len(rows.fields[0].shape) < 2 and not actions else 4
    if not moving or min(counts) < length or "lengths" in rows.options:
        return None
    ends = [x.series.key for x in moving if _EPISODE_END.fullmatch(x.series.key) and not x.shape]
    # Padding keeps every row a sample, as policies that predict several actions need.
    window = {"window": range(length), **({"pad": "edge"} if actions or ends else {})}
    stepping = {x.series.key for x in actions or moving[:1]}
    fields = [
        x._replace(shape=(length, *x.shape), options=x.options | window)
        if x.series.key in stepping
        else x
        for x in rows.fields
    ]
    return rows._replace(
        options=rows.options | ({"episodes": ends} if ends else {}),
        fields=fields,
        samples=sum(counts) - ("pad" not in window) * (length - 1) * len(counts),
        sample=f"a window of {length} rows",
    )


def _steps(rows: Plan) -> Plan | None:
    """For simulations, whose arrays have an axis of trajectories and one of time."""
    bulk = rows.fields[0].series
    has_times = any(TIME.fullmatch(each.key) for each in rows.collection.series)
    if (
        rows.options
        or len(bulk.shape) < 4 - has_times
        or min(bulk.lengths(1)) <= _CHANNELS
        or not _is_numbers(bulk, "f")
    ):
        return None
    fields = [
        x if x.options else x._replace(shape=x.shape[1:])
        for x in rows.fields
        if x.options or not x.shape or x.series.lengths(1) == bulk.lengths(1)
    ]
    samples = int(np.dot(bulk.lengths(0), bulk.lengths(1)))
    return Plan(
        rows.collection, "RowDataset", {"axis": (0, 1)}, fields, samples, "a step of a trajectory"
    )


def _ragged(collection: Collection) -> Plan | None:
    """For sequences that lie end to end, beside their offsets or their lengths."""
    bulk, *others = collection.series
    for series in (x for x in others if len(x.shape) == 1 and _is_numbers(x, "iu")):
        if not 1 < series.shape[0] < bulk.shape[0] or not _is_numbers(bulk):
            continue
        numbers = read_whole(*collection.example(series)[:2]).astype(np.int64)
        if (numbers[0], numbers[-1]) == (0, bulk.shape[0]) and np.diff(numbers).min() >= 0:
            option, first, counts = "offsets", numbers[1], [n - 1 for n in series.lengths(0)]
        elif _COUNTS.search(series.key) and numbers.sum() == bulk.shape[0]:
            option, first, counts = "counts", numbers[0], series.lengths(0)
        else:
            continue
        cut = {option: series.key}
        fields = [
            Chosen(x, (int(first), *x.shape[1:]), cut)
            if x.lengths(0) != counts
            else Chosen(x, x.shape[1:], {})
            for x in collection.series
            if x.shape
            and x is not series
            and (x.lengths(0) == counts or (x.lengths(0) == bulk.lengths(0) and _is_numbers(x)))
        ]
        return Plan(collection, "RowDataset", {}, fields, sum(counts), "a sequence")
    return None


def _patches(collection: Collection) -> Plan | None:
    bulk = collection.series[0]
    rank = 3 if len(bulk.shape) > 2 and bulk.shape[-3] > _CHANNELS else 2
    sides = np.array([bulk.lengths(axis) for axis in range(-min(rank, len(bulk.shape)), 0)]).T
    has_channels = len(bulk.shape) == rank or bulk.shape[0] <= _CHANNELS
    if len(bulk.shape) - rank not in (0, 1) or not has_channels or not _is_numbers(bulk):
        return None
    if sides.min() < (_SMALLEST_SIDE if rank == 3 else 512) or bulk.first.encoding.axes[0]:
        return None
    side = min(64 if rank == 3 else 256, 1 << int(sides.max() - 1).bit_length() - 1)
    size = tuple(np.minimum(sides.min(axis=0), side).tolist())
    fields = [
        Chosen(x, x.shape[:-rank] + size, {})
        for x in collection.series
        if _is_numbers(x) and len(x.shape) >= rank
        if all(x.lengths(axis) == bulk.lengths(axis) for axis in range(-rank, 0))
    ]
    samples = int((-(-sides // size)).prod(axis=1).sum())
    return Plan(collection, "PatchDataset", {"size": size}, fields, samples, "a patch")


def _is_one_sample(collection: Collection) -> bool:
    """Whether each of several entries looks like one image or one trace, or has one label."""
    bulk, *others = collection.series
    shape = bulk.shape
    if any(math.prod(x.shape) == 1 and _is_numbers(x) for x in others) or bulk.key == ".":
        return len(shape) < 3 or shape[0] < 256 or shape[-1] <= _CHANNELS
    sides = shape[:2] if shape[-1] <= _CHANNELS else shape[1:] if shape[0] <= _CHANNELS else shape
    if len(shape) in (2, 3) and len(sides) == 2 and min(sides) >= _SMALLEST_SIDE:
        return (
            max(sides) <= 2 * min(sides)
            or len(shape) == 3
            or any(_is_aligned(x, bulk) for x in others)
        )
    is_short = math.prod(shape) < 100 * _LONG and len(collection.entries) > _CHANNELS
    return is_short and (
        len(shape) == 1 or (len(shape) == 2 and min(shape) <= _CHANNELS < max(shape) // 8)
    )


def plans(collection: Collection) -> Iterator[Plan]:
    bulk, *others = collection.series
    count, is_repeated = len(collection.entries), len(collection.entries) > 1
    fields = [Chosen(each, each.shape, {}) for each in collection.series]
    what = "an array" if bulk.key == "." else "a group" if collection.keys else "a file"
    items = Plan(collection, "ItemDataset", {}, fields, count, what)
    if not bulk.shape:
        yield items
        return
    axis, is_stated = _sample_axis(collection)
    (rows, counts), patches = _rows(collection, axis), _patches(collection)
    keys = [*_names(bulk), *(x.series.key for x in rows.fields)]
    is_timed = any(TIME.fullmatch(key) or "action" in key.lower() for key in keys)
    is_long = max(counts) >= _LONG and len(bulk.shape) <= 2 and not is_stated
    windows = _windows(rows, counts) if is_timed or is_long else None
    is_spatial = bool(_SPACE.fullmatch(_names(bulk)[0])) and not is_stated
    is_volume = patches and len(patches.options["size"]) == 3
    is_volume = is_volume and (bulk.shape[-3] <= 4 * max(bulk.shape[-2:]) or len(bulk.shape) == 4)
    # A lone signal, or a stream of tokens, is of no use one value at a time.
    signals = [
        x for x in rows.fields if "whole" not in x.options and not TIME.fullmatch(x.series.key)
    ]
    is_signal = len(signals) == 1 and (len(bulk.shape) == 1 or axis == 1) and _is_numbers(bulk)
    is_picture = "CLASS" in bulk.first.convention_attributes and bulk.first.encoding.dtype == "u1"
    is_map = (is_spatial or is_picture) and len(bulk.shape) > 1 and (is_repeated or not patches)
    is_item = not is_stated and (is_map or (is_repeated and _is_one_sample(collection)))
    ordered = [
        _ragged(collection),
        items
        if is_item and not (is_volume and any(_is_aligned(x, bulk) for x in others))
        else None,
        windows if is_signal and bulk.first.encoding.decoding.gene_axis is None else None,
        rows if is_stated else None,
        patches
        if is_spatial
        or (is_volume and (is_repeated or _VOLUME.match(bulk.key) or len(bulk.shape) == 4))
        else None,
        rows,
        windows,
        items if is_repeated else None,
        patches,
        _steps(rows),
    ]
    yield from {id(each): each for each in ordered if each and each.samples}.values()
