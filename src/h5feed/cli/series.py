"""Finds the bulk of the data in some files, the entries that repeat it, and what lies beside it."""

from __future__ import annotations

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ..formats.conventions.lookup import DecodedTree
from ..formats.source import Kind, join
from ..layout.layout import Layout
from ..scan import patterns
from .catalog import Arrays, Catalog, likeness
from .field_options import element_bytes, is_lost, is_readable, options_for, shape_of
from .folding import fold
from .paths import wildcard

# These describe genes or pairs of cells, whatever their lengths are.
_NOT_BY_CELL = re.compile(r"(raw/)?(var[mp]?|obsp|uns|row_attrs|(row|col)_graphs)(/|$)")
TIME = re.compile(r"(.*[_/])?(t|times?|timestamps?|steps?|date)([_-]coord\w*)?", re.I)
_PART_OF_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev(?![a-z]))", re.I)

Entry = tuple[int, str]  # the number of a file, and a group or array in it, or "" for its root


class Series(NamedTuple):
    """An array, together with its repetitions in the other entries."""

    key: str  # relative to the entries
    layouts: list[Layout]  # one for each entry
    nbytes: float
    files: tuple[Catalog, ...] = ()  # one for each entry, if they are not the entries' own

    @property
    def first(self) -> Layout:
        return self.layouts[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.first)

    def lengths(self, axis: int) -> list[int]:
        return [shape_of(each)[axis] for each in self.layouts]


class Collection(NamedTuple):
    """Entries that one dataset can take its samples from."""

    files: Sequence[Catalog]
    entries: list[Entry]  # in the dataset's order
    pattern: str | None  # a glob that matches just those entries, if there is one
    series: list[Series]  # the bulk comes first

    @property
    def used_files(self) -> list[Catalog]:
        return [self.files[number] for number in dict.fromkeys(n for n, _ in self.entries)]

    @property
    def keys(self) -> str | list[str] | None:
        """The dataset's `groups` or `keys`."""
        names = list(dict.fromkeys(name for _, name in self.entries))
        return None if names == [""] else self.pattern or names

    def example(self, series: Series) -> tuple[Catalog, str, Layout]:
        """The array in the first entry, with its file and its whole key."""
        number, name = self.entries[0]
        return (*series.files, self.files[number])[0], join(name, series.key), series.first


def part_of_split(name: str) -> list[str]:
    return [word.lower() for word in _PART_OF_SPLIT.findall(name)]


def _kind(layout: Layout) -> Hashable:
    """Equal for arrays that one field can take."""
    decoding = layout.encoding.decoding
    axes = sorted((x.name, sorted(x.labels) if x.genes else []) for x in decoding.dimensions)
    return likeness(layout), decoding.convention, decoding.units, hash(str(axes))


def _usable(file: Catalog, arrays: Arrays) -> dict[str, Layout]:
    found = {key: x for key, x in arrays.items() if isinstance(x, Layout) and is_readable(x)}
    found = {
        key: x for key, x in found.items() if all(x.encoding.written) or x.encoding.fill_is_set
    }
    tops = {key.partition("/")[0] for key in file.stored}
    if {"obs", "var"} <= tops or {"row_attrs", "col_attrs"} <= tops:
        return {key: each for key, each in found.items() if not _NOT_BY_CELL.match(key)}
    return found


def _matches(file: Catalog, pattern: str, bulk: Series) -> list[str]:
    """What a dataset would find for the glob, in its order."""
    with file.container.open() as source:
        decoded = bulk.key == "." and bulk.first.encoding.decoding.convention
        tree = DecodedTree(source) if decoded else source
        other = Kind.GROUP if bulk.key == "." else Kind.ARRAY
        return [key for key in patterns.match(tree, pattern) if tree.kind(key) is not other]


class _Finder:
    def __init__(self, files: Sequence[Catalog], contents: Callable[[Catalog], Arrays]) -> None:
        self._files = files
        self._arrays = [_usable(each, contents(each)) for each in files]
        self._kinds = [{key: _kind(x) for key, x in each.items()} for each in self._arrays]

    def _series(self, entries: list[Entry], key: str) -> Series | None:
        """None unless every entry has the array, and one field can take them all."""
        paths = [(number, join(name, key) or ".") for number, name in entries]
        kinds = {self._kinds[number].get(path) for number, path in paths}
        if len(kinds) > 1 or None in kinds:
            return None
        layouts = [self._arrays[number][path] for number, path in paths]
        example = self._files[paths[0][0]], paths[0][1], layouts[0]
        elements = sum(math.prod(each.shape) for each in layouts)
        if not elements or options_for(layouts) is None or is_lost(*example):
            return None
        # NumPy's text is padded, at four bytes a character.
        size = element_bytes(*example) / (4 if layouts[0].encoding.dtype.kind == "U" else 1)
        return Series(key, layouts, elements * size)

    def repetitions(self) -> list[tuple[list[Entry], Series]]:
        """Each array with its repetitions, the likeliest to be the bulk first."""
        places = fold({key: likeness(x) for each in self._arrays for key, x in each.items()})
        found: dict[Hashable, tuple[str, list[Entry]]] = {}
        for number, kinds in enumerate(self._kinds):
            for path, kind in kinds.items():
                steps, depth = path.split("/"), places[path].depth
                name, key = "/".join(steps[:depth]), "/".join(steps[depth:]) or "."
                place = places[path], kind, *part_of_split(name)
                found.setdefault(place, (key, []))[1].append((number, name))

        def rank(each: tuple[list[Entry], Series]) -> tuple[bool, bool, float, int]:
            entries, series = each
            decoding = series.first.encoding.decoding
            is_main = series.key in ("X", "matrix") and (decoding.convention or decoding.dimensions)
            is_training = "train" in part_of_split(join(entries[0][1], series.key))
            return (
                bool(is_main),
                bool(len(entries) > 1 or series.shape) and not TIME.fullmatch(series.key),
                series.nbytes * (1 + is_training),
                -len(series.key),
            )

        made = ((entries, self._series(entries, key)) for key, entries in found.values())
        return sorted(((x, series) for x, series in made if series), key=rank, reverse=True)

    def _widened(self, entries: list[Entry], bulk: Series) -> list[Entry]:
        """Adds the entries of other names that hold the same, such as `noise_*` to `quake_*`."""
        (number, name), dtype = entries[0], bulk.first.encoding.dtype
        kind, tail = _kind(bulk.first), "" if bulk.key == "." else f"/{bulk.key}"
        fixed = [axis for axis in range(len(bulk.shape)) if len(set(bulk.lengths(axis))) == 1]
        alike = [
            (n, path.removesuffix(tail))
            for n, arrays in enumerate(self._arrays)
            for path, layout in arrays.items()
            if path.endswith(tail) and path.count("/") == (name + tail).count("/")
            if self._kinds[n][path] == kind and part_of_split(path) == part_of_split(name + tail)
            if tail or layout.encoding.dtype == dtype
            if tail or all(shape_of(layout)[axis] == bulk.shape[axis] for axis in fixed)
        ]
        # As many arrays again are more likely the targets of these than further samples.
        is_paired = not tail and len(alike) == 2 * len(entries)
        return entries if is_paired or (number, name) not in alike else [*{*entries, *alike}]

    def collection(self, entries: list[Entry], bulk: Series) -> Collection | None:
        names: dict[int, list[str]] = defaultdict(list)
        for number, name in sorted(self._widened(entries, bulk) if entries[0][1] else entries):
            names[number].append(name)
        names = {number: patterns.naturally(each) for number, each in names.items()}
        pattern = self._pattern(names, bulk) if entries[0][1] else None
        if (
            pattern is None
        ):  # a list has to hold in every file, so it leaves out any that lack a key
            listed = next(iter(names.values()))
            names = {number: listed for number, each in names.items() if {*each} >= {*listed}}
        entries = [(number, name) for number, each in names.items() for name in each]
        number, start = entries[0][0], f"{entries[0][1]}/".lstrip("/")
        keys = [x.removeprefix(start) for x in self._arrays[number] if x.startswith(start)]
        # A group that is parallel to the bulk's, as `test` is to `train`, holds other samples.
        folder, name = posixpath.split(bulk.key)
        folders = {posixpath.dirname(key) for key in keys if key.endswith(f"/{name}")}
        parallel = tuple(f"{each}/" for each in folders if not f"{folder}/".startswith(f"{each}/"))
        own = part_of_split(bulk.key)
        keys = [x for x in keys if not x.startswith(parallel) and part_of_split(x) in (own, [])]
        others = (
            self._series(entries, key)
            for key in keys
            if key != bulk.key and not key.endswith("_bnds")
        )
        first = self._series(entries, bulk.key)
        series = sorted(filter(None, others), key=lambda each: each.nbytes, reverse=True)
        return first and Collection(self._files, entries, pattern, [first, *series])

    def _pattern(self, names: dict[int, list[str]], bulk: Series) -> str | None:
        levels = zip(*(name.split("/") for each in names.values() for name in each), strict=True)
        loose = "/".join(wildcard(list(level)) for level in map(set, levels))
        for pattern in (loose, loose.replace("*", "[0-9]*"), loose.replace("*", "*[0-9]")):
            if all(_matches(self._files[n], pattern, bulk) == names[n] for n in names):
                return pattern
        return None


def collections(
    files: Sequence[Catalog], contents: Callable[[Catalog], Arrays]
) -> Iterator[Collection]:
    """One for each array and its repetitions, from the likeliest bulk on. `contents` gives the
    arrays of a file that are to be considered."""
    finder = _Finder(files, contents)
    return filter(None, (finder.collection(*each) for each in finder.repetitions()))
