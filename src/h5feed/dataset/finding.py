"""Finds samples by their file, key and row."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import numpy as np

from ..arguments import array_of, integers_of, require_present
from ..batch.program import DatasetPlan
from ..errors import printable, some
from ..layout.selection import Integers, counting
from ..layout.url import without_secrets
from ..samples.numbers import Chosen
from ..scan.naming import EntryNames


def _names(given: Any, argument: str) -> tuple[list[Any], bool]:
    """Also whether it was a column, and not a single value."""
    if given is None or isinstance(given, str | bytes | os.PathLike) or not np.iterable(given):
        return [given], False
    require_present(values := array_of(given), argument)
    return values.tolist(), True


def _positions(row: Any, shape: tuple[int, ...]) -> tuple[Integers, bool]:
    """A row for each position, and whether there was a column of them."""
    given = array_of(row)
    if given.dtype == object and given.ndim == 1 and all(map(np.iterable, given)):
        given = array_of(given.tolist())  # a column of tuples
    if given.size and (
        given.ndim - len(shape) not in (0, 1) or given.shape[given.ndim - len(shape) :] != shape
    ):
        raise ValueError(
            f"`row` has the shape {given.shape}, but a sample's position has the shape {shape}."
        )
    return integers_of(given, "row").reshape(-1, *shape or (1,)), given.ndim > len(
        shape
    ) or not given.size


def _entries(plan: DatasetPlan, names: EntryNames, file: Any, key: Any, is_one: bool) -> list[int]:
    entries, file = plan.entries, without_secrets(file)
    if file is not None and not names.files(file):
        files = some([os.path.basename(each) for each in entries.files[:9]])
        raise KeyError(f"{plan.place}: the dataset has no file {printable(file)} (it has {files}).")
    if not (found := names.entries(file, key)):
        inside = "" if file is None else f" in {printable(file)}"
        raise KeyError(
            f"{plan.place}: the dataset has no key {printable(key)}{inside} (it has "
            f"{some(entries.keys)})."
        )
    places = list(dict.fromkeys(map(entries.place, found))) if is_one and len(found) > 1 else []
    if len(places) > 1:
        raise ValueError(
            f"Such a sample could be in {some(places, 3)}. Give `find` both its `file` and its "
            f"`key`."
        )
    return found[:1] if is_one else found


def _places(numbers: Integers, chosen: Chosen) -> Integers:
    """The first place of each among the chosen samples, or -1."""
    if isinstance(chosen, range) or not len(chosen):
        chosen = chosen if len(chosen) else range(0)
        assert isinstance(chosen, range)
        places, rest = np.divmod(numbers - chosen.start, chosen.step)
        return np.where((rest == 0) & (places >= 0) & (places < len(chosen)), places, -1)
    order = chosen.argsort(kind="stable")
    places = order[chosen.searchsorted(numbers, sorter=order).clip(max=len(order) - 1)]
    return np.where(chosen[places] == numbers, places, -1)


def find_samples(
    plan: DatasetPlan, names: EntryNames, chosen: Chosen, file: Any, key: Any, row: Any
) -> Any:
    # `locate` gives None for what does not apply, and a table of its results has columns of those.
    key, row = (
        None
        if isinstance(x, Collection)
        and getattr(x, "ndim", True)
        and len(x)
        and all(each is None for each in x)
        else x
        for x in (key, row)
    )
    index, has_rows = plan.index, bool(plan.index.grid().strides)
    if file is None and key is None and row is None:
        raise TypeError("`find` needs a `file`, a `key` or a `row`.")
    if not has_rows and row is not None:
        raise TypeError(f"{plan.place}: its samples are whole items, so `find` takes no `row`.")
    (files, many_files), (keys, many_keys) = _names(file, "file"), _names(key, "key")
    rows, many_rows = (
        (np.zeros((1, 0), np.int64), False)
        if row is None
        else _positions(row, index.position_shape)
    )
    lengths = {
        len(x) for x, many in ((files, many_files), (keys, many_keys), (rows, many_rows)) if many
    }
    if len(lengths) > 1:
        raise ValueError(
            f"The columns that `find` got have the lengths {sorted(lengths)}. They must be "
            f"equally long."
        )
    count = max(lengths, default=1)
    pairs = list(
        zip(files * (1 if many_files else count), keys * (1 if many_keys else count), strict=True)
    )
    is_one = row is not None or (not has_rows and (key is not None or not len(plan.entries.keys)))
    known = {pair: _entries(plan, names, *pair, is_one) for pair in dict.fromkeys(pairs)}
    entries = np.array([entry for pair in pairs for entry in known[pair]], np.int64)
    if not is_one:
        counts = index.offsets[entries + 1] - index.offsets[entries]
        places = _places(index.offsets[entries].repeat(counts) + counting(counts), chosen)
        return places[places >= 0]
    positions = np.broadcast_to(rows, (count, rows.shape[1]))
    numbers = index.find(entries, positions.T)
    places = np.where(numbers < 0, -1, _places(numbers, chosen))
    for i in np.flatnonzero(places < 0)[:1].tolist():
        at = f" at the row {some([*map(str, positions[i])])}" * has_rows
        why = (
            "that is outside this part"
            if numbers[i] >= 0
            else "it lies outside the array, between two strides, or where a window does not fit"
        )
        raise KeyError(
            f"{plan.entries.place(entries[i])} gives no sample{at}: {why}. "
            f"{np.count_nonzero(places < 0):,} of {count:,} were not found."
        )
    return places if lengths else int(places[0])
