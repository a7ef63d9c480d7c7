"""Goes through the files of a query in order, and collects what is found in them into tables."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

import numpy as np

from ..errors import FormatError, is_interrupt, some
from ..layout.file import File
from ..layout.layout import Layout
from ..read.table import Table, TableBuilder
from ..storage.names import Names, NamesBuilder
from ..storage.store import Store
from .finder import MOST_LISTED, Absence, Finder, Finding, Opened
from .processes import find_in_all
from .progress import LateProgress
from .query import FileIndex, IndexEntries, IndexField, IndexQuery, Paths

_MOST_EXPLAINED = 10


class _Collector:
    """The layouts of one field."""

    def __init__(self, field: IndexField, files: dict[File, int]) -> None:
        self.field = field
        self._files = files
        self._builders: dict[str, TableBuilder] = {}
        self._only = NamesBuilder()  # each entry's only array may have another name

    def add(self, name: str, layout: Layout) -> None:
        if self.field.key is None:
            self._only.add(name)
            name = "."
        if name not in self._builders:
            self._builders[name] = TableBuilder(self._files)
        self._builders[name].add(layout)

    def build(self, entries: IndexEntries, files: Store) -> dict[str, Table]:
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
        self._absent: list[Absence] = []

    def add_file(self, findings: Iterable[Finding]) -> None:
        count, most = 0, 1
        for finding in findings:
            if isinstance(finding, Opened):
                most = finding.candidates
                for file in finding.files:
                    self._files.setdefault(file, len(self._files))
                continue
            if count % 64 == 0:
                share = len(self._firsts) - 1 + count / most
                self._progress.show(share / len(self._query.files[0]))
            count += 1
            if isinstance(finding, Absence):
                self._absent.append(finding)
                continue
            for number, name, layout in finding[1]:
                self._collectors[number].add(name, layout)
            if self._query.keys is not None:
                self._keys.add(finding[0])
        self._firsts.append(self._firsts[-1] + count)

    def _missing(self) -> KeyError:
        count, total, several = len(self._absent), self._firsts[-1], len(self._firsts) > 2
        names = [
            f"{each.path} in {os.path.basename(each.file)}" if several else each.path
            for each in self._absent
        ]
        verb = "is" if count == 1 else "are"
        tally = f" {count:,} of {total:,} keys {verb} missing: {some(names, MOST_LISTED)}."
        return KeyError(self._absent[0].cause + (tally if total > 1 else ""))

    def finish(self) -> FileIndex:
        if self._absent:
            raise self._missing()
        firsts = np.array(self._firsts, np.int64)
        entries = IndexEntries(Names.of(self._query.files[0]), self._keys.build(), firsts)
        files = Store.of(list(self._files))
        return FileIndex(entries, files, [each.build(entries, files) for each in self._collectors])


def _all_failures(failures: dict[str, OSError], total: int) -> OSError:
    errors = list({str(error): error for error in failures.values()}.values())
    if len(errors) == 1:
        return errors[0]
    lines = [error.strerror or str(error) for error in errors[:_MOST_EXPLAINED]]
    if others := list(failures)[len(lines) :]:
        lines.append(f"The others are {some(others, len(others))}.")
    message = "\n  ".join([f"{len(failures):,} of {total:,} files cannot be read:", *lines])
    if len({(type(error), error.errno) for error in errors}) > 1:
        return FormatError(message)
    return (
        type(errors[0])(errors[0].errno, message) if errors[0].errno else type(errors[0])(message)
    )


def scan(query: IndexQuery, watch_links: bool = False) -> FileIndex:
    """With `watch_links`, the index lists every file that an external link led through."""
    files = find_in_all(Finder(query, watch_links), len(query.files[0]))
    with LateProgress("Indexing") as progress, contextlib.closing(files):
        work = _Scan(query, progress)
        failures: dict[str, OSError] = {}
        for path, findings in zip(query.files[0], files, strict=True):
            try:
                work.add_file(findings)
            except OSError as error:  # the other files are looked at too, to name all the bad ones
                if is_interrupt(error) or isinstance(error, ConnectionError):
                    raise
                failures[path] = error
            except (LookupError, ValueError, TypeError) as error:
                if not failures or is_interrupt(error):
                    raise
        if failures:
            raise _all_failures(failures, len(query.files[0]))
        return work.finish()
