"""Gives the categoricals of all files one list of categories, so that a code has one meaning."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files.names import decode
from ..layout.layout import Recipe
from ..read.reads import read_into
from ..read.table import OFFSET, LayoutTable


def _listed(values: NDArray[Any]) -> list[Any]:
    return [decode(each) if isinstance(each, bytes) else each for each in values.tolist()]


def _plain_values(table: LayoutTable, entry: int, categorical: int) -> NDArray[Any]:
    """anndata stores a column as plain text in a file where none of its values repeats."""
    encoding, shape = table.encoding(entry), table.shape(entry)
    if len(shape) != 1 or encoding.decoding.packing:
        raise ValueError(
            f"{table.place(entry)} is not a categorical or a plain column, but "
            f"{table.place(categorical)} is a categorical. Store the two alike."
        )
    values = np.empty(shape, encoding.dtype)
    read_into(table, entry, (), values)
    return values


def _own_categories(table: LayoutTable) -> dict[int, int]:
    """For each entry that is a categorical, the number of its categories among the sources."""
    return {
        entry: table.arrays.item(entry, OFFSET) + 1
        for entry in range(len(table))
        if table.encoding(entry).recipe == Recipe.CATEGORICAL
    }


def is_categorical(table: LayoutTable) -> bool:
    return any(encoding.recipe == Recipe.CATEGORICAL for encoding in table.encodings)


def _values(table: LayoutTable) -> list[list[Any]]:
    """Each entry's categories or, if it is no categorical, its values."""
    assert table.sources is not None
    own = _own_categories(table)
    return [
        _listed(
            table.sources.held(own[n]) if n in own else _plain_values(table, n, next(iter(own)))
        )
        for n in range(len(table))
    ]


def _renumbered(
    table: LayoutTable, values: list[list[Any]], numbers: dict[Any, int]
) -> LayoutTable:
    """Each file's categories are replaced by their numbers, after a -1 for its own -1."""
    assert table.sources is not None
    own = _own_categories(table)
    codes = [np.array([-1, *(numbers.get(value, -1) for value in each)]) for each in values]
    sources = table.sources.with_integers({own[entry]: codes[entry] for entry in own})
    plain = {entry: each[1:] for entry, each in enumerate(codes) if entry not in own}
    return dataclasses.replace(table.with_integers(plain), sources=sources)


def with_common_codes(tables: list[LayoutTable]) -> tuple[list[LayoutTable], list[Any]]:
    """Tables whose codes count in the sorted union of all their categories, and that union."""
    values = list(map(_values, tables))
    is_text = {
        isinstance(each[0], str): (table, entry)
        for table, listed in zip(tables, values, strict=True)
        for entry, each in enumerate(listed)
        if each
    }
    if len(is_text) > 1:
        text, other = (LayoutTable.place(*is_text[each]) for each in (True, False))
        raise ValueError(
            f"{text} has text as its categories, but {other} has numbers. Store the two alike."
        )
    found = {value for listed in values for each in listed for value in each}
    union = sorted(value for value in found if value == value)  # which NaN is not
    numbers = {value: number for number, value in enumerate(union)}
    return [_renumbered(*each, numbers) for each in zip(tables, values, strict=True)], union
