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


def with_common_codes(table: LayoutTable) -> tuple[LayoutTable, list[Any] | None]:
    """Also returns the sorted union of the categories, or None if the table has no categorical.

    Each file's categories are replaced by their numbers in that union, after a -1 for its own -1.
    """
    if all(encoding.recipe != Recipe.CATEGORICAL for encoding in table.encodings):
        return table, None
    assert table.sources is not None
    own = {
        entry: table.arrays.item(entry, OFFSET) + 1
        for entry in range(len(table))
        if table.encoding(entry).recipe == Recipe.CATEGORICAL
    }
    first = next(iter(own))
    values = [
        _listed(table.sources.held(own[n]) if n in own else _plain_values(table, n, first))
        for n in range(len(table))
    ]
    is_text = {isinstance(each[0], str): entry for entry, each in enumerate(values) if each}
    if len(is_text) > 1:
        raise ValueError(
            f"{table.place(is_text[True])} has text as its categories, but "
            f"{table.place(is_text[False])} has numbers. Store the two alike."
        )
    union = sorted({value for each in values for value in each if value == value})  # not NaN
    numbers = {value: number for number, value in enumerate(union)}
    codes = [np.array([-1, *(numbers.get(value, -1) for value in each)]) for each in values]
    sources = table.sources.with_integers({own[entry]: codes[entry] for entry in own})
    plain = {entry: each[1:] for entry, each in enumerate(codes) if entry not in own}
    return dataclasses.replace(table.with_integers(plain), sources=sources), union
