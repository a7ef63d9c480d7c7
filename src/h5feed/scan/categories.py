"""Gives the classes of all files one numbering, so that a code has one meaning.

They may be AnnData's categoricals, HDF5's enums, or plain values that a field lists as categories.
"""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import quoted, some
from ..layout import dtypes
from ..layout.layout import Recipe
from ..read.reads import read_into
from ..read.table import Table
from ..storage.names import decode
from .times import MemberNames, read_leaves

_FIX_THEM = "List the classes in their order, as in `Field(key, categories=names)`."
# The code of each class.
Codes = dict[Any, int]


def _listed(values: NDArray[Any]) -> list[Any]:
    if values.dtype == "V1":  # names, each of which ends in a NUL
        return decode(values.tobytes()).split("\0")[:-1]
    return [decode(each) if isinstance(each, bytes) else each for each in values.tolist()]


def _plain_values(table: Table, entry: int, categorical: int) -> NDArray[Any]:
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


def _own_categories(table: Table) -> dict[int, int]:
    """For each entry that is a categorical, the number of its categories among the sources."""
    return {
        entry: table.offsets.item(entry) + 1
        for entry in range(len(table))
        if table.encoding(entry).recipe == Recipe.CATEGORICAL
    }


def is_categorical(table: Table) -> bool:
    return any(encoding.recipe == Recipe.CATEGORICAL for encoding in table.encodings)


def _values(table: Table) -> list[list[Any]]:
    """Each entry's categories or, if it is no categorical, its values."""
    assert table.sources is not None
    own = _own_categories(table)
    return [
        _listed(
            table.sources.held(own[n]) if n in own else _plain_values(table, n, next(iter(own)))
        )
        for n in range(len(table))
    ]


def _renumbered(table: Table, values: list[list[Any]], numbers: dict[Any, int]) -> Table:
    """Each file's categories are replaced by their numbers, after a -1 for its own -1."""
    assert table.sources is not None
    own = _own_categories(table)
    codes = [np.array([-1, *(numbers.get(value, -1) for value in each)]) for each in values]
    sources = table.sources.with_integers({own[entry]: codes[entry] for entry in own})
    plain = {entry: each[1:] for entry, each in enumerate(codes) if entry not in own}
    return dataclasses.replace(table.with_integers(plain), sources=sources)


def _ordered_union(ordered: dict[str, list[Any]], found: set[Any]) -> list[Any]:
    """The one order that agrees with each of the lists, which are given by their places."""
    sorter = graphlib.TopologicalSorter(dict.fromkeys(found, ()))
    for before, after in itertools.chain(*map(itertools.pairwise, ordered.values())):
        sorter.add(after, before)
    union: list[Any] = []
    try:
        sorter.prepare()
        while len(ready := sorter.get_ready()) == 1:
            union += ready
            sorter.done(*ready)
    except graphlib.CycleError as error:
        ready = error.args[1][1:]
    if ready:
        raise ValueError(
            f"{next(iter(ordered))} has ordered categories, but the files together do not give "
            f"one order for {some(sorted(ready))}. {_FIX_THEM}"
        )
    return union


def _require_listed(table: Table, values: list[list[Any]], codes: Codes) -> None:
    """A file may have further categories, as long as none of its rows is of them."""
    assert table.sources is not None
    own = _own_categories(table)
    for entry, listed in enumerate(values):
        unknown = {n: x for n, x in enumerate(listed) if x not in codes and x == x}
        if unknown and entry in own:
            used = set(np.unique(_plain_values(table.sources, own[entry] - 1, 0)).tolist())
            unknown = {n: name for n, name in unknown.items() if n in used}
        if unknown:
            raise ValueError(
                f"{table.place(entry)} holds {some(list(dict.fromkeys(unknown.values())))}, which "
                f"`categories` does not list (it has {some(list(codes))}). List every class."
            )


def _union(tables: list[Table], values: list[list[list[Any]]]) -> list[Any]:
    """It is sorted, unless the files give their categories an order."""
    lists = [
        (table, entry, each)
        for table, listed in zip(tables, values, strict=True)
        for entry, each in enumerate(listed)
    ]
    is_text = {isinstance(each[0], str): (table, entry) for table, entry, each in lists if each}
    if len(is_text) > 1:
        text, other = (Table.place(*is_text[each]) for each in (True, False))
        raise ValueError(
            f"{text} has text as its categories, but {other} has numbers. Store the two alike."
        )
    found = {value for _, _, each in lists for value in each if value == value}  # NaN is not
    ordered = {t.place(n): each for t, n, each in lists if t.encoding(n).decoding.ordered}
    # As in `anndata.concat`, a column that has further classes in another file has no order.
    is_ordered = bool(found) and found <= {value for each in ordered.values() for value in each}
    return _ordered_union(ordered, found) if is_ordered else sorted(found)


def with_common_codes(
    tables: list[Table], names: Sequence[Any] | None
) -> tuple[list[Table], Codes]:
    """Tables of categoricals whose codes count in `names`, or else in all their categories."""
    values = list(map(_values, tables))
    codes = {name: code for code, name in enumerate(names or _union(tables, values))}
    for each in zip(tables, values, strict=True) if names else ():
        _require_listed(*each, codes)
    return [_renumbered(*each, codes) for each in zip(tables, values, strict=True)], codes


def _merged(enums: list[Codes]) -> Codes | None:
    """All their codes, unless they number a class differently or give one code two meanings."""
    pairs = dict.fromkeys(pair for each in enums for pair in each.items())
    merged = dict(iter(pairs))
    return merged if len(pairs) == len(merged) == len(set(merged.values())) else None


def with_common_enums(
    table: Table, members: MemberNames, names: Sequence[Any] | None
) -> tuple[Table, dict[tuple[str, ...], Codes]]:
    """Enums keep their stored codes if all files agree. Also gives the codes of each member."""
    leaves = [read_leaves(encoding, members) for encoding in table.encodings]
    enums: dict[tuple[str, ...], list[Codes]] = {}
    for encoding, own in zip(table.encodings, leaves, strict=True):
        stored = dtypes.leaves(encoding.dtype)  # a view or a packing drops the names
        for path in own:
            found = dtypes.enum_codes(stored.get(path, own[path]))
            if found or names:
                enums.setdefault(path, []).extend([found] if found else [])
        if names and len(own) > 1:
            raise TypeError(
                f"{table.place(0)} has several members, and `categories` is for one. Pick it with "
                f"`select={quoted(next(iter(own))[0])}`."
            )
    codes, renumbered = {}, {}
    for path, each in enums.items():
        if names or not (merged := _merged(each)):
            listed = names or sorted({name for enum in each for name in enum})
            merged = {name: code for code, name in enumerate(listed)}
            renumbered[path] = np.dtype(np.int64, metadata={"enum": merged})
        codes[path] = merged
    if renumbered:
        wanted = [dtypes.with_leaves(each.decoded_dtype, renumbered) for each in table.encodings]
        table = table.converted(wanted)
    return table, codes
