"""Settles what a field's files have to agree on, once all of them have been scanned."""

from __future__ import annotations

from typing import Any

from ..formats.source import parts
from ..read.table import LayoutTable
from .categories import is_categorical, with_common_codes
from .cells import with_common_cells
from .index import FileIndex, IndexField


def category_key(key: str) -> str:
    return "/".join(parts(key)).removesuffix("/codes")


def unite(
    fields: list[IndexField], scanned: FileIndex
) -> tuple[list[dict[str, LayoutTable | None]], dict[str, list[Any]]]:
    """The tables, with None for an array that no file has, and the categories of each key."""
    result: list[dict[str, Any]] = []
    categoricals: dict[str, list[tuple[dict[str, Any], str]]] = {}
    for field, tables in zip(fields, scanned.tables, strict=True):
        result.append(united := {})
        for name, stored in tables.items():
            table = stored.without_absent()
            united[name] = table and with_common_cells(table)
            if table and is_categorical(table):
                is_root = field.key is None and not len(scanned.entries.keys)
                key = category_key(table.keys[0] if is_root else name)
                categoricals.setdefault(key, []).append((united, name))
    categories = {}
    for key, places in categoricals.items():
        renumbered, categories[key] = with_common_codes([each[name] for each, name in places])
        for (each, name), table in zip(places, renumbered, strict=True):
            each[name] = table
    return result, categories
