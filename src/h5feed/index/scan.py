"""Opens each file once, and collects the layouts that a query asks for."""

from __future__ import annotations

import contextlib
import os

import h5py
import numpy as np

from ..errors import quoted, some, where
from ..files.fileset import FileSet
from ..files.names import Names, NamesBuilder
from ..formats.conventions.common import plain_array, ragged
from ..formats.conventions.lookup import DecodedTree, layout_for, serves_others
from ..formats.detect import Container
from ..formats.source import Hierarchy, Kind, Source, join, parts
from ..layout.file import File
from ..layout.layout import Layout, in_memory
from ..read.table import LayoutTable, LayoutTableBuilder
from . import patterns
from .index import EVERY_ARRAY, FileIndex, IndexEntries, IndexField, IndexQuery, Paths
from .progress import LateProgress

_MOST_LISTED = 20


class _Missing(Exception):
    """The arguments are a source, and the path that it lacks."""


def _attribute_layout(source: Source, path: str, name: str) -> Layout:
    if source.kind(path) is None:
        raise _Missing(source, path)
    place = where(source.file.path, path or "/")
    try:
        value = source.attribute(path, name)
    except KeyError:
        present = some(source.attribute_names(path))
        raise KeyError(f"{place} has no attribute {quoted(name)} (it has {present}).") from None
    array = plain_array(value)
    if array.dtype.hasobject:
        kind = "empty" if isinstance(value, h5py.Empty) else "made of references or sequences"
        raise TypeError(f"{place}: the attribute {quoted(name)} is {kind}. Use numbers or text.")
    return in_memory(array, source.file)


def _layout(source: Source, path: str, decode: bool | None, stored: Layout | None = None) -> Layout:
    layout = layout_for(source, path, stored or source.layout(path), decode)
    if layout is None:
        raise _Missing(source, path)
    return layout


class _Collector:
    """The layouts of one field."""

    def __init__(self, field: IndexField, files: dict[File, int]) -> None:
        self.field = field
        self._files = files
        self._builders: dict[str, LayoutTableBuilder] = {}
        if field.key != EVERY_ARRAY:
            self._builders[field.key or "."] = LayoutTableBuilder(files)
        self._only = NamesBuilder()  # each entry's only array may have another name

    def add(self, source: Source, entry: str, itself: Layout | None) -> None:
        """`itself` is the entry's own layout, if that is at hand."""
        if self.field.key == EVERY_ARRAY:
            names = self._arrays(source, entry, self.field.decode)
            self._builders = self._builders or {
                name: LayoutTableBuilder(self._files) for name in names
            }
            if extra := [name for name in names if name not in self._builders]:
                raise ValueError(
                    f"{where(source.file.path, entry or None)} holds {some(extra)}, which the "
                    'first file or group does not, so "*" is ambiguous. Name arrays in `fields`.'
                )
        for name, builder in self._builders.items():
            if self.field.key is None:
                name = "." if itself else self._only_array(source, entry)
                self._only.add(name)
            path = join(entry, name)
            if self.field.attribute is not None:
                layout = _attribute_layout(source, path, self.field.attribute)
            else:
                layout = _layout(source, path, self.field.decode, itself if name == "." else None)
            if self.field.offsets is not None:
                offsets = join(entry, self.field.offsets)
                layout = ragged(source, (path, layout), (offsets, _layout(source, offsets, False)))
            builder.add(layout)

    def _arrays(self, source: Source, entry: str, decode: bool | None) -> list[str]:
        if source.kind(entry) is None:
            raise _Missing(source, entry)
        tree = DecodedTree(source) if decode else source
        names = ["."] if tree.kind(entry) is Kind.ARRAY else tree.arrays(entry)
        if not names:
            raise ValueError(
                f"{where(source.file.path, entry or None)} holds no array. Leave it out."
            )
        return names

    def _only_array(self, source: Source, entry: str) -> str:
        names = self._arrays(source, entry, self.field.decode)
        if len(names) > 1 and not self.field.decode:  # they may be the parts of a sparse matrix
            decoded = DecodedTree(source)
            whole = ["."] if decoded.kind(entry) is Kind.ARRAY else decoded.arrays(entry)
            names = whole if len(whole) == 1 else names
        if len(names) > 1:
            raise ValueError(
                f"{where(source.file.path, entry or None)} holds {len(names):,} arrays: "
                f'{some(names, _MOST_LISTED)}. Choose with `fields`, or pass "*" for all of them.'
            )
        return names[0]

    def build(self, entries: IndexEntries, files: FileSet) -> dict[str, LayoutTable]:
        only = self._only.build()
        if len(only) > 1 and len(set(only)) == 1:
            only = Names.of(only[:1])
        if self.field.attribute is not None:  # these keys serve only in messages
            only = Names.of([f"{self.field.key}@{self.field.attribute}".removeprefix(".")])
        return {
            name: builder.build(files, Paths(entries, only if len(only) else Names.of([name])))
            for name, builder in self._builders.items()
        }


class _Scan:
    def __init__(self, query: IndexQuery, progress: LateProgress) -> None:
        self._query = query
        self._progress = progress
        self._files: dict[File, int] = {}
        self._collectors = [_Collector(field, self._files) for field in query.fields]
        self._keys = NamesBuilder()
        self._firsts = [0]
        self._absent: list[str] = []
        self._first_absence = ""
        own = [field for field in query.fields if field.files == 0]
        arrays = [field.key for field in own if field.attribute is None]
        named = [field.key for field in own if field.key not in (None, EVERY_ARRAY)]
        # Whether the fields need each entry to be an array or a group. A glob skips other kinds.
        self._needs_array = "." in arrays
        self._needs_group = any(key and parts(key) and key[0] != "/" for key in named)
        self._reads_itself = self._needs_array or None in arrays

    def _tree(self, source: Source) -> Hierarchy:
        """Where the fields are inside the entries, a group stays a group."""
        return DecodedTree(source) if self._query.decode and not self._needs_group else source

    def _candidates(self, source: Source) -> tuple[list[str], bool]:
        """The entries of a file, and whether a glob found them."""
        keys = self._query.keys
        if not isinstance(keys, str):
            return keys or [""], False
        if source.kind(keys) or not patterns.is_glob(keys):
            return [keys], False
        found = patterns.match(self._tree(source), keys)
        if "**" in keys and self._reads_itself and not self._needs_group:
            # Leave out the groups. Their arrays match too, and would otherwise appear twice.
            above = {key[:at] for key in found for at, char in enumerate(key) if char == "/"}
            found = [key for key in found if key not in above]
        return found, True

    def _suits(self, source: Source, entry: str, itself: Layout | None) -> bool:
        kind = Kind.ARRAY if itself else self._tree(source).kind(entry)
        if kind is None:
            return bool(source.lost(entry))  # a broken external link is kept, to be reported
        if self._query.decode and serves_others(source, entry, itself):
            return False
        if self._needs_array or self._needs_group:
            return kind is (Kind.ARRAY if self._needs_array else Kind.GROUP)
        return True

    def add_file(self, number: int, sources: list[Source]) -> None:
        source, count = sources[0], 0
        for each in sources:
            self._files.setdefault(each.file, len(self._files))
        candidates, matched = self._candidates(source)
        for position, entry in enumerate(candidates):
            if position % 64 == 0:
                share = number + position / len(candidates)
                self._progress.show(share / len(self._query.files[0]))
            itself = source.layout(entry) if self._reads_itself and entry else None
            if matched and not self._suits(source, entry, itself):
                continue
            try:
                for collector in self._collectors:
                    which = collector.field.files
                    collector.add(sources[which], entry, None if which else itself)
                if not self._collectors and source.kind(entry) is None:
                    raise _Missing(source, entry)
            except _Missing as absence:
                self._note(*absence.args)
            if self._query.keys is not None:
                self._keys.add(entry)
            count += 1
        if not count:
            raise self._no_match(source)
        self._firsts.append(self._firsts[-1] + count)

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

    def _note(self, source: Source, path: str) -> None:
        if not self._absent:
            self._first_absence = f"{source.place()}: {source.why_missing(path)}."
        several = len(self._query.files[0]) > 1
        self._absent.append(f"{path} in {os.path.basename(source.file.path)}" if several else path)

    def finish(self) -> FileIndex:
        if self._absent:
            count, total = len(self._absent), self._firsts[-1]
            verb = "is" if count == 1 else "are"
            tally = (
                f" {count:,} of {total:,} keys {verb} missing: {some(self._absent, _MOST_LISTED)}."
            )
            raise KeyError(self._first_absence + (tally if total > 1 else ""))
        firsts = np.array(self._firsts, np.int64)
        entries = IndexEntries(Names.of(self._query.files[0]), self._keys.build(), firsts)
        files = FileSet.of(list(self._files))
        return FileIndex(entries, files, [each.build(entries, files) for each in self._collectors])


def scan(query: IndexQuery) -> FileIndex:
    with LateProgress("Indexing") as progress:
        work = _Scan(query, progress)
        for number, paths in enumerate(zip(*query.files, strict=True)):
            with contextlib.ExitStack() as stack:
                opening = (Container(path, query.native).open() for path in paths)
                work.add_file(number, [stack.enter_context(each) for each in opening])
        return work.finish()
