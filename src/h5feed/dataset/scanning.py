"""Works out which arrays a dataset's fields need, and scans the files for those not yet known."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..fields.options import Attr, Field, Required
from ..layout.url import Options, Url
from ..read.table import Table
from ..scan import patterns
from ..scan.cache import load_or_scan, load_staged
from ..scan.cells import with_common_cells
from ..scan.pairing import pair_files
from ..scan.query import IndexEntries, IndexField, IndexQuery
from ..storage.names import Names
from ..storage.staging import Staging
from ..storage.store import Store

Tables = dict[str, Table | None]  # by key, with None for an array that no file has


class IndexFields:
    """Collects what the fields need from the files, so that nothing is indexed twice."""

    def __init__(
        self, files: Sequence[Sequence[str]], decode: bool | None, options: Options
    ) -> None:
        """`files` is as in `IndexQuery`."""
        self.files, self._decode = list(map(list, files)), decode is not False
        self.options = options
        self.fields: dict[IndexField, None] = {}

    def decodes_entries(self) -> bool:
        """A field that is the entry itself decides, if there is one."""
        own = [
            each.decode for each in self.fields if each.key in (None, ".") and not each.attribute
        ]
        return any(own or [self._decode])

    def _others(self, files: patterns.Files) -> int:
        others = pair_files(self.files[0], files, self.options)
        if others not in self.files:
            self.files.append(others)
        return self.files.index(others)

    def add(self, leaf: Any) -> IndexField | None:
        if not isinstance(leaf, Attr | Field):
            return None
        optional = leaf.default is not Required.REQUIRED
        if isinstance(leaf, Attr):
            needed = IndexField(leaf.of, leaf.name, decode=self._decode, optional=optional)
        else:
            files = 0 if leaf.file is None else self._others(leaf.file)
            decode = self._decode if leaf.decode is None else leaf.decode
            offsets, counts = (None, None) if leaf._has_own_rows else (leaf.offsets, leaf.counts)
            needed = IndexField(leaf.key, None, files, offsets, counts, decode, optional)
        self.fields[needed] = None
        return needed


def _present(table: Table) -> Table | None:
    filled = table.without_absent()
    return filled and with_common_cells(filled)


def _packed(paths: Sequence[str]) -> Sequence[str]:
    """A `Url` is more than its text, so it stays an object."""
    return paths if any(isinstance(each, Url) for each in paths) else Names.of(paths)


class Scan(NamedTuple):
    """What is known of a dataset's files. The datasets that `with_fields` makes share it."""

    entries: IndexEntries
    files: tuple[Sequence[str], ...]  # as in `IndexQuery`
    tables: dict[IndexField, Tables]
    stores: tuple[Store, ...]  # one for each time that the files were scanned
    stagings: tuple[Staging, ...]
    native: bool
    decode: bool | None
    folder: str | None  # for staging
    options: Options

    @classmethod
    def of(
        cls,
        query: IndexQuery,
        cache: patterns.Path | None,
        decode: bool | None,
        folder: str | None,
        options: Options,
    ) -> Scan:
        index, staging = (
            load_staged(query, cache, folder) if folder else (load_or_scan(query, cache), None)
        )
        index.files.hold()
        tables = [{name: _present(table) for name, table in each.items()} for each in index.tables]
        return cls(
            index.entries,
            tuple(map(_packed, query.files)),
            dict(zip(query.fields, tables, strict=True)),
            (index.files,),
            (staging,) if staging else (),
            query.native,
            decode,
            folder,
            options,
        )

    def wanted(self) -> IndexFields:
        return IndexFields(self.files, self.decode, self.options)

    def _known(self, needed: IndexField) -> Tables | None:
        """It may have been found by a glob, or by a field with or without a default."""
        if needed in self.tables:
            return self.tables[needed]
        for field, tables in self.tables.items():
            if (
                field._replace(key=needed.key, optional=needed.optional) != needed
                or field.attribute
            ):
                continue
            table = tables.get(needed.key or "") if field.key is not None else None
            if table and (needed.optional or table.absent is None):
                return {needed.key or "": table}
        return None

    def extended(self, wanted: IndexFields) -> Scan:
        known = {each: tables for each in wanted.fields if (tables := self._known(each))}
        if not (unknown := [each for each in wanted.fields if each not in known]):
            return self._replace(tables=self.tables | known)
        self.stores[0].check_all()
        entries = self.entries
        keys = tuple(
            list(entries.keys[a:b]) for a, b in itertools.pairwise(entries.firsts.tolist())
        )
        query = IndexQuery(wanted.files, keys if len(entries.keys) else None, unknown, self.native)
        more = Scan.of(query, None, self.decode, self.folder, self.options)
        return self._replace(
            files=more.files,
            tables=self.tables | known | more.tables,
            stores=self.stores + more.stores,
            stagings=self.stagings + more.stagings,
        )
