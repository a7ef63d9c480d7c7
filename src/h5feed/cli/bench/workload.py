"""Chooses the arrays that `h5feed bench` times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import h5py

from ...errors import FormatError, where
from ...formats.conventions.lookup import layout_for
from ...layout.layout import Layout, Recipe, Storage
from ...layout.url import Url
from ..catalog import Arrays, Catalog
from ..field_options import element_bytes, is_readable, is_text, torch_has
from ..plan import plans
from ..series import Collection, Series, collections

_MOST_KEYS = 4


class Workload(NamedTuple):
    collection: Collection
    items: bool  # whether each entry is one sample
    axis: int = 0

    @property
    def series(self) -> list[Series]:
        return self.collection.series


def _can_time(layout: Layout | FormatError) -> bool:
    if isinstance(layout, FormatError) or not is_readable(layout):
        return False
    if isinstance(layout.file.path, Url) and layout.encoding.storage == Storage.VIRTUAL:
        return False  # h5py cannot read it from a URL
    dtype = layout.encoding.dtype
    if dtype.names:
        return all(torch_has(dtype[name].base) for name in dtype.names)
    if is_text(dtype):
        return len(layout.shape) <= 1
    element = h5py.check_vlen_dtype(dtype)
    return torch_has(dtype) if element is None else len(layout.shape) == 1 and torch_has(element)


def _contents(file: Catalog) -> Arrays:
    """The stored arrays, with each sparse matrix in place of its parts."""
    wholes = {key: each for key, each in file.decoded.items() if key not in file.stored}
    sparse: Arrays = {
        key: each
        for key, each in wholes.items()
        if isinstance(each, Layout) and each.encoding.recipe == Recipe.SPARSE
    }
    # The parts of a matrix that cannot be read by rows are not samples either.
    refused = [key for key, each in wholes.items() if isinstance(each, FormatError)]
    inside = tuple("" if key == "." else f"{key}/" for key in (*sparse, *refused))
    arrays = {key: each for key, each in file.data.items() if not key.startswith(inside)}
    arrays = {k: each for k, each in arrays.items() if "pickled" not in file.conventions.get(k, "")}
    if isinstance(path := file.container.path, Url):  # nor can it follow an external link there
        arrays = {k: x for k, x in arrays.items() if isinstance(x, Layout) and x.file.path == path}
    return {key: each for key, each in (arrays | sparse).items() if _can_time(each)}


def _named(files: Sequence[Catalog], key: str) -> Series:
    layouts = []
    for file in files:
        with file.container.open() as source:
            path = "" if key == "." else key
            layout = layout_for(source, path, source.layout(path), False)
            if layout is None:
                raise KeyError(f"{source.place()}: {source.why_missing(key)}.")
        simple = layout.encoding.recipe in (Recipe.NONE, Recipe.SPARSE)
        if not (simple and layout.shape and _can_time(layout)):
            place = where(file.container.path, key)
            raise ValueError(f"{place} has no rows of numbers to time. Name another key.")
        layouts.append(layout)
    size = element_bytes(files[0], key, layouts[0]) / layouts[0].encoding.dtype.itemsize
    total = size * sum(each.nbytes for each in layouts)
    if not total:
        raise ValueError(f"{where(files[0].container.path, key)} is empty. Name another key.")
    return Series(key, layouts, total)


def workload(files: Sequence[Catalog], keys: Sequence[str]) -> Workload:
    """Without keys, the bulk of the data, and a few arrays of numbers that belong with it."""
    if keys:
        series = [_named(files, key) for key in keys]
        entries = [(number, "") for number in range(len(files))]
        found = Collection(files, entries, None, series)
        return Workload(found, False, series[0].first.encoding.axes.index(0))
    if (collection := next(collections(files, _contents), None)) is None:
        raise ValueError(
            f"{where(files[0].container.path)} has no rows of numbers. See `h5feed inspect`."
        )
    bulk, *others = collection.series
    is_listed = bulk.first.encoding.dtype.kind in "OSU"  # each of its elements is then a sample
    likeliest = next(plans(collection), None)
    items = not bulk.shape or (
        not is_listed and likeliest is not None and likeliest.dataset == "ItemDataset"
    )
    axis = 0 if items else bulk.first.encoding.axes.index(0)
    numbers = [each for each in others if each.first.encoding.dtype.kind not in "OSU" and not axis]
    beside = [x for x in numbers if items or (x.shape and x.lengths(0) == bulk.lengths(0))]
    return Workload(collection._replace(series=[bulk, *beside][:_MOST_KEYS]), items, axis)
