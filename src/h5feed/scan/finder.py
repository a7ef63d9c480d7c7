"""Opens one file, and finds its entries and the layouts that a query asks for in each."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import NamedTuple

import h5py
import numpy as np

from ..errors import quoted, some, where
from ..formats import lookahead
from ..formats.conventions.common import plain_array
from ..formats.conventions.lookup import DecodedTree, layout_for, serves_others
from ..formats.detect import Container
from ..formats.source import Hierarchy, Kind, Source, join, parts
from ..layout.file import File
from ..layout.layout import Encoding, Layout, Storage, in_memory
from . import patterns
from .query import EVERY_ARRAY, IndexField, IndexQuery
from .ragged import cut_into_rows

MOST_LISTED = 20
_ABSENT = Encoding(Storage.MEMORY, np.dtype(np.uint8), 1, absent=True)
_USE_GROUPS = "To take samples from each of several groups, name those in `groups=` or `keys=`."


class Opened(NamedTuple):
    """It comes before the entries of a file, and may come again after them."""

    files: list[File]  # the dataset's own, and any that are matched with it or linked from it
    candidates: int  # there are at most so many entries


class Absence(NamedTuple):
    """An entry that lacks something."""

    path: str
    file: str
    cause: str  # it is given only for the first, since it takes time to work out


# An entry, and each of its arrays: the number of its field, its name, and its layout.
Found = tuple[str, list[tuple[int, str, Layout]]]
Finding = Opened | Absence | Found


class _Missing(Exception):
    """The arguments are a source, and the path that it lacks."""


def _lacks(source: Source, path: str) -> bool:
    """Whether there is nothing at the path. A broken link on the way to it does not count."""
    steps = parts(path)
    above = ["/".join(steps[:depth]) for depth in range(1, len(steps) + 1)]
    return source.kind(path) is None and not any(map(source.lost, above))


def _attribute_layout(source: Source, path: str, name: str, optional: bool) -> Layout:
    if source.kind(path) is None:
        raise _Missing(source, path)
    place = where(source.file.path, path or "/")
    try:
        value = source.attribute(path, name)
    except KeyError:
        if optional:
            return Layout(_ABSENT, (0,), source.file)
        present = some(source.attribute_names(path))
        raise KeyError(f"{place} has no attribute {quoted(name)} (it has {present}).") from None
    array = plain_array(value)
    if array.dtype.hasobject:
        kind = "empty" if isinstance(value, h5py.Empty) else "made of references or sequences"
        raise TypeError(f"{place}: the attribute {quoted(name)} is {kind}. Use numbers or text.")
    layout = in_memory(array, source.file)
    dtype = source.attribute_dtype(path, name) if array.dtype.kind in "iu" else None
    if dtype is None or not dtype.metadata:
        return layout
    dtype = dtype.newbyteorder(array.dtype.byteorder)
    return layout._replace(encoding=Encoding(Storage.MEMORY, dtype, array.ndim))


def _layout(source: Source, path: str, decode: bool, stored: Layout | None = None) -> Layout:
    layout = layout_for(source, path, stored or source.layout(path), decode)
    if layout is None:
        raise _Missing(source, path)
    return layout


def _field_layout(
    source: Source, entry: str, name: str, field: IndexField, stored: Layout | None
) -> Layout:
    """`stored` is the array's stored layout, if that is at hand."""
    path = join(entry, name)
    if field.attribute is not None:
        return _attribute_layout(source, path, field.attribute, field.optional)
    layout = _layout(source, path, field.decode, stored)
    if field.offsets is None and field.counts is None:
        return layout

    def find(key: str) -> tuple[str, Layout]:
        return join(entry, key), _layout(source, join(entry, key), False)

    return cut_into_rows(source, (path, layout), field, find)


def _matches(decoded: DecodedTree, entry: str, field: IndexField, required: bool) -> list[str]:
    """The arrays that fit a field's key. Like it, their paths start at the entry or the root."""
    source, key = decoded.source, field.key or ""
    tree = decoded if field.decode else source
    base = "" if key.startswith("/") else "/".join(parts(entry))
    if source.kind(base) is None:
        raise _Missing(source, entry)
    found = patterns.match(tree, key, base) if source.kind(base) is Kind.GROUP else []
    arrays = [path for path in found if decoded.kind(path) is Kind.ARRAY or source.lost(path)]
    if field.decode:
        arrays = [path for path in arrays if not decoded.serves_others(path)]
    if required and not arrays:
        inside = some(source.children(base)) if source.kind(base) is Kind.GROUP else "no keys"
        there = f"it matches only the groups {some(found)}" if found else f"it has {inside}"
        place = where(source.file.path, entry or None)
        raise KeyError(f"{place}: no array matches {quoted(key)} ({there}). {_USE_GROUPS}")
    return ["/" * key.startswith("/") + path.removeprefix(base).lstrip("/") for path in arrays]


def _arrays(decoded: DecodedTree, entry: str, decode: bool) -> list[str]:
    source = decoded.source
    tree = decoded if decode else source
    if (kind := tree.kind(entry)) is None:
        raise _Missing(source, entry)
    names = ["."] if kind is Kind.ARRAY else tree.arrays(entry, aliases=True)
    if not names:
        raise ValueError(f"{where(source.file.path, entry or None)} holds no array. Leave it out.")
    return names


def _only_array(decoded: DecodedTree, entry: str, decode: bool) -> str:
    source, names = decoded.source, _arrays(decoded, entry, decode)
    if len(names) > 1 and not decode:  # they may be the parts of a sparse matrix
        with contextlib.suppress(ValueError):
            (name,) = _arrays(decoded, entry, True)
            return name
    if len(names) > 1:
        raise ValueError(
            f"{where(source.file.path, entry or None)} holds {len(names):,} arrays: "
            f'{some(names, MOST_LISTED)}. Choose with `fields`, or pass "*" for all of them.'
        )
    return names[0]


class Finder:
    """All that it learns from one file for the next is what each glob stands for. So once it has
    seen the first file, copies of it can work on the others."""

    def __init__(self, query: IndexQuery, watch_links: bool) -> None:
        self._query, self._watch_links = query, watch_links
        self._globs: dict[int, bool] = {}
        self._every: dict[int, dict[str, None]] = {}  # the names, for each field that is a glob
        self._explained = False
        own = [field for field in query.fields if field.files == 0]
        arrays = [field.key for field in own if field.attribute is None]
        named = [field.key for field in own if field.key not in (None, EVERY_ARRAY)]
        # Whether the fields need each entry to be an array or a group. A glob skips other kinds.
        self._needs_array = "." in arrays
        self._needs_group = any(key and parts(key) and key[0] != "/" for key in named)
        self._reads_itself = self._needs_array or None in arrays

    def _tree(self, source: Source) -> Hierarchy:
        """Where the fields are inside the entries, a group stays a group."""
        decodes = self._query.decode and not self._needs_group and not source.is_plain
        return DecodedTree(source) if decodes else source

    def _candidates(self, source: Source, number: int) -> tuple[list[str], bool]:
        """The entries of a file, and whether a glob found them."""
        keys = self._query.keys
        keys = keys[number] if isinstance(keys, tuple) else keys
        if not isinstance(keys, str):
            return keys or [""], False
        if source.kind(keys) or not patterns.is_glob(keys):
            return [keys], False
        found = patterns.match(self._tree(source), keys)
        if "**" in keys and self._reads_itself and not self._needs_group:
            # Leave out the groups. Their arrays match too, and would otherwise appear twice.
            above = {key[:at] for key in found for at, char in enumerate(key) if char == "/"}
            found = [key for key in found if key not in above]
        return source.distinct(found), True

    def _suits(self, source: Source, entry: str, itself: Layout | None) -> bool:
        kind = Kind.ARRAY if itself else self._tree(source).kind(entry)
        if kind is None:
            return bool(source.lost(entry))  # a broken external link is kept, to be reported
        if self._query.decode and serves_others(source, entry, itself):
            return False
        if self._needs_array or self._needs_group:
            return kind is (Kind.ARRAY if self._needs_array else Kind.GROUP)
        return True

    def _is_glob(self, number: int, key: str, source: Source, entry: str) -> bool:
        """The first entry decides: a key that exists there is literal."""
        if number not in self._globs:
            literal = not patterns.is_glob(key) or source.kind(join(entry, key))
            self._globs[number] = key == EVERY_ARRAY or not literal
        return self._globs[number]

    def _names(self, number: int, field: IndexField, decoded: DecodedTree, entry: str) -> list[str]:
        """The arrays of a glob."""
        source = decoded.source
        if field.key == EVERY_ARRAY:
            names = _arrays(decoded, entry, field.decode)
        else:
            names = _matches(decoded, entry, field, number not in self._every)
        known = self._every.setdefault(number, dict.fromkeys(names))
        if extra := [name for name in names if name not in known]:
            raise ValueError(
                f"{where(source.file.path, entry or None)} holds {some(extra)}, which the first "
                f"file or group does not, so {quoted(field.key)} is ambiguous. Name arrays in "
                f"`fields`. {_USE_GROUPS}"
            )
        return list(known)

    def _found(self, sources: list[Source], entry: str, own: Layout | None) -> Found:
        """`own` is the entry's own layout, if that is at hand."""
        arrays = []
        for number, field in enumerate(self._query.fields):
            source, itself = sources[field.files], None if field.files else own
            decoded = DecodedTree(source)
            if field.key is None:
                names = ["." if itself else _only_array(decoded, entry, field.decode)]
            elif field.attribute is None and self._is_glob(number, field.key, source, entry):
                names = self._names(number, field, decoded, entry)
            else:
                names = [field.key or "."]
            for name in names:
                stored = itself if name == "." else decoded.layouts.get(join(entry, name))
                try:
                    layout = _field_layout(source, entry, name, field, stored)
                except _Missing:
                    if not field.optional or not _lacks(source, join(entry, name)):
                        raise
                    layout = Layout(_ABSENT, (0,), source.file)
                arrays.append((number, name, layout))
        if not arrays and sources[0].kind(entry) is None:
            raise _Missing(sources[0], entry)
        return entry, arrays

    def _absence(self, source: Source, path: str) -> Absence:
        cause = "" if self._explained else f"{source.place()}: {source.why_missing(path)}."
        if cause and source.kind(path) is Kind.GROUP:
            cause += f" Name an array in it, or all of them with a glob. {_USE_GROUPS}"
        self._explained = True
        return Absence(path, source.file.path, cause)

    def looking_ahead(self, numbers: range) -> Iterator[int]:
        """Gives the numbers of these files, while it fetches the next remote ones together."""
        for start in range(0, len(numbers), lookahead.FILES_AT_A_TIME):
            some_numbers = numbers[start : start + lookahead.FILES_AT_A_TIME]
            lookahead.look_ahead(each[n] for each in self._query.files for n in some_numbers)
            yield from some_numbers

    def find(self, number: int) -> Generator[Finding, None, None]:
        """`number` is that of a file in the query."""
        with contextlib.ExitStack() as stack:
            stack.callback(lookahead.forget, [each[number] for each in self._query.files])
            opening = (
                Container(each[number], self._query.native).open() for each in self._query.files
            )
            sources = [stack.enter_context(each) for each in opening]
            source, any_suits = sources[0], False
            candidates, matched = self._candidates(source, number)
            yield Opened([each.file for each in sources], len(candidates))
            for entry in candidates:
                itself = source.layout(entry) if self._reads_itself and entry else None
                if matched and not self._suits(source, entry, itself):
                    continue
                any_suits = True
                try:
                    yield self._found(sources, entry, itself)
                except _Missing as missing:
                    yield self._absence(*missing.args)
            if not any_suits:
                raise self._no_match(source)
            if self._watch_links:
                yield Opened([file for each in sources for file in each.linked_files()], 1)

    def _no_match(self, source: Source) -> KeyError:
        pattern = str(self._query.keys)
        segments = parts(pattern)
        above = "/".join(segments[: [*map(patterns.is_glob, segments)].index(True)])
        if source.kind(above) is Kind.GROUP:
            hint = f"{quoted(above) if above else 'the file'} has {some(source.children(above))}"
        else:
            hint = source.why_missing(join(above, pattern))
        kind = "array" if self._needs_array else "group" if self._needs_group else "key"
        return KeyError(f"{source.place()}: no {kind} matches {quoted(pattern)} ({hint}).")
