"""Chooses what a dataset over alike files should read: the bulk, and what belongs with it."""

from __future__ import annotations

import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ..formats.conventions.lookup import DecodedTree
from ..formats.source import Kind, join
from ..layout.layout import Layout, Recipe
from ..scan import patterns
from .catalog import Arrays, Catalog, likeness
from .field_options import element_bytes, is_lost, is_readable, options_for, shape_of
from .folding import Folded, fold

_MANY_ENTRIES = 5
_CHANNELS = (1, 3, 4)
_SMALLEST_IMAGE = 16
# In an AnnData file these describe genes or pairs of cells, whatever their lengths are.
_NOT_BY_CELL = ("var/", "varm/", "varp/", "obsp/", "uns/", "raw/var")

Entry = tuple[int, str]  # the number of a file, and a group or array in it, or "" for its root


class Series(NamedTuple):
    """An array, together with its repetitions in other groups and files."""

    place: Folded
    key: str  # relative to the entries
    layouts: dict[Entry, Layout]
    nbytes: float

    @property
    def first(self) -> Layout:
        return next(iter(self.layouts.values()))


class Plan(NamedTuple):
    files: Sequence[Catalog]
    entries: list[Entry]  # in the dataset's order
    pattern: str | None  # a glob that matches just those entries, if there is one
    series: list[Series]  # the bulk comes first
    items: bool  # whether each entry is one sample
    axis: int = 0

    @property
    def used_files(self) -> list[Catalog]:
        return [self.files[number] for number in dict.fromkeys(n for n, _ in self.entries)]

    @property
    def keys(self) -> str | list[str] | None:
        """The dataset's `groups` or `keys`."""
        names = list(dict.fromkeys(name for _, name in self.entries))
        return None if names == [""] else self.pattern or names

    def layouts(self, series: Series) -> list[Layout]:
        return [series.layouts[entry] for entry in self.entries]

    def nbytes(self, series: Series) -> float:
        """Of the arrays in this plan's entries, which may be fewer than the series has."""
        used, every = (
            sum(each.nbytes for each in layouts)
            for layouts in (self.layouts(series), series.layouts.values())
        )
        return series.nbytes * used / every

    def example(self, series: Series) -> tuple[Catalog, str, Layout]:
        """The array in the first entry, with its file and its whole key."""
        number, name = entry = self.entries[0]
        return self.files[number], join(name, series.key), series.layouts[entry]


def _series(files: Sequence[Catalog], contents: Sequence[Arrays]) -> Iterator[Series]:
    arrays = [
        (number, key, layout)
        for number, each in enumerate(contents)
        for key, layout in each.items()
        if isinstance(layout, Layout) and is_readable(layout)
    ]
    places = fold({key: likeness(layout) for _, key, layout in arrays})
    found: dict[tuple[Folded, Hashable], dict[Entry, Layout]] = defaultdict(dict)
    for number, key, layout in arrays:
        entry = number, "/".join(key.split("/")[: places[key].depth])
        found[places[key], likeness(layout)][entry] = layout
    for (place, _), layouts in found.items():
        elements = sum(math.prod(each.shape) for each in layouts.values())
        if elements and options_for(list(layouts.values())) is not None:
            key = "/".join(place.parts[place.depth :]) or "."
            (number, name), layout = next(iter(layouts.items()))
            example = files[number], join(name, key), layout
            if not is_lost(*example):
                yield Series(place, key, layouts, elements * element_bytes(*example))


def _matches(file: Catalog, pattern: str, bulk: Series) -> list[str]:
    """What a dataset would find for the glob, in its order."""
    with file.container.open() as source:
        decoded = bulk.key == "." and bulk.first.encoding.decoding.convention
        tree = DecodedTree(source) if decoded else source
        other = Kind.GROUP if bulk.key == "." else Kind.ARRAY
        return [key for key in patterns.match(tree, pattern) if tree.kind(key) is not other]


def _entries(files: Sequence[Catalog], bulk: Series) -> tuple[list[Entry], str | None]:
    names: dict[int, list[str]] = defaultdict(list)
    for number, name in bulk.layouts:
        names[number].append(name)
    names = {number: patterns.naturally(each) for number, each in names.items()}
    entries = [(number, name) for number, each in names.items() for name in each]
    if not bulk.place.depth:
        return entries, None
    loose = "/".join(bulk.place.parts[: bulk.place.depth])
    for pattern in (loose, loose.replace("*", "[0-9]*"), loose.replace("*", "*[0-9]")):
        if all(_matches(files[number], pattern, bulk) == names[number] for number in names):
            return entries, pattern
    # A list has to hold in every file, so the files that lack any of its keys are left out.
    listed = next(iter(names.values()))
    whole = [number for number, each in names.items() if set(each) >= set(listed)]
    return [(number, name) for number in whole for name in listed], None


def _axis(layout: Layout) -> int:
    """MATLAB's samples often lie along the last axis, and in a sparse matrix they have to."""
    shape = shape_of(layout)
    if len(shape) < 2 or layout.encoding.axes[0] == 0:
        return 0
    return -1 if layout.encoding.recipe == Recipe.SPARSE or shape[-1] > shape[0] else 0


def _lengths(series: Series, entries: list[Entry], axis: int) -> list[int] | None:
    if not shape_of(series.first) or (
        series.first.encoding.recipe == Recipe.SPARSE and _axis(series.first) != axis
    ):
        return None
    return [shape_of(series.layouts[entry])[axis] for entry in entries]


def _is_image(shape: tuple[int, ...]) -> bool:
    sides = shape[:2] if shape[-1] in _CHANNELS else shape[1:] if shape[0] in _CHANNELS else (0,)
    return len(shape) == 3 and min(sides) >= _SMALLEST_IMAGE


def _beside(bulk: Series, others: list[Series], entries: list[Entry]) -> list[Series]:
    """The arrays that every entry has, apart from those of a parallel group, as `test` is to
    `train`."""
    present = [each for each in others if all(entry in each.layouts for entry in entries)]
    folder, name = posixpath.split(bulk.key)
    folders = {posixpath.dirname(each.key) for each in present if each.key.endswith(f"/{name}")}
    parallel = tuple(f"{each}/" for each in folders if not f"{folder}/".startswith(f"{each}/"))
    return [each for each in present if not each.key.startswith(parallel)]


def choose(files: Sequence[Catalog], contents: Callable[[Catalog], Arrays]) -> Plan | None:
    """`contents` gives the arrays of a file that are to be considered."""
    found = list(_series(files, [contents(each) for each in files]))
    is_anndata = {"obs", "var"} <= {key.partition("/")[0] for key in files[0].stored}
    is_anndata = is_anndata and any("AnnData" in note for note in files[0].conventions.values())
    if is_anndata:
        found = [each for each in found if not each.place.pattern.startswith(_NOT_BY_CELL)]
    if not found:
        return None

    def rank(each: Series) -> tuple[Any, ...]:
        has_samples = bool(each.place.depth or len(each.layouts) > 1 or shape_of(each.first))
        is_text = each.first.encoding.dtype.kind == "U"  # it is padded, at four bytes a character
        return is_anndata and each.key == "X", has_samples, each.nbytes / (4 if is_text else 1)

    bulk, *others = sorted(found, key=rank, reverse=True)
    entries, pattern = _entries(files, bulk)
    others, axis = _beside(bulk, others, entries), _axis(bulk.first)
    lengths, shape = _lengths(bulk, entries, axis), shape_of(bulk.first)
    rows = [each for each in others if lengths and _lengths(each, entries, axis) == lengths]
    labelled = any(
        not shape_of(each.first) and each.first.encoding.dtype.kind in "biuf" for each in others
    )
    items = not lengths or not any(lengths) or (bulk.key == "." and bulk.place.depth > 0)
    if not items and len(entries) >= _MANY_ENTRIES:
        has_row_labels = any(len(shape_of(each.first)) == 1 for each in rows)
        items = (labelled and not rows) or (_is_image(shape) and not has_row_labels)
    if items:
        return Plan(files, entries, pattern, [bulk, *others], items=True)
    return Plan(files, entries, pattern, [bulk, *rows], items=False, axis=axis)
