"""The ways in which a field can cut a flat array into ragged rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..errors import quoted, where
from ..formats.conventions.common import Named, ragged, require_integers
from ..formats.source import Source
from ..layout.layout import Layout, Recipe, in_memory
from ..layout.selection import AxisSelection, Integers
from ..read.read import Read
from ..read.reads import Reads
from ..read.sources import decoding_reads
from ..read.table import Table
from .query import IndexField

OTHER_FORMS = (
    "For only the starts of the rows, write `offsets=(key, None)`, and for only their ends, "
    "`offsets=(None, key)`. Any other ranges are `offsets=(starts, stops)`, and lengths are "
    "`counts=key`."
)


def any_overlap(starts: Integers, stops: Integers) -> bool:
    firsts, ends = (np.sort(each[stops > starts]) for each in (starts, stops))
    return bool((firsts[1:] < ends[:-1]).any())


def _integers(source: Source, named: Named, role: str) -> Integers:
    require_integers(source, named, role)
    return np.asarray(source.values(named[0])).astype(np.int64)


def _by_counts(source: Source, values: Named, counts: Named) -> Layout:
    lengths = _integers(source, counts, "the lengths of ragged rows")
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    layout = ragged(source, Recipe.RAGGED, values, (counts[0], in_memory(offsets, source.file)))
    total = values[1].shape[0]
    if offsets[-1] != total or not 0 <= lengths.min(initial=0) <= lengths.max(initial=0) <= total:
        raise ValueError(
            f"{where(source.file.path, counts[0])} adds up to {offsets[-1]:,}, but `counts` must "
            f"not be negative, and must add up to the {total:,} values of {quoted(values[0])}. For "
            "rows that leave values out, use `offsets=(starts, stops)`."
        )
    return layout


def _by_ranges(source: Source, values: Named, starts: Named | None, stops: Named | None) -> Layout:
    """Without stops, each row stops where the next starts, and likewise without starts."""
    if starts is None:
        assert stops is not None
        return ragged(source, Recipe.RAGGED_BY_ENDS, values, stops)
    firsts = _integers(source, starts, "the starts of ragged rows")
    if stops is None:
        ends = np.append(firsts, values[1].shape[:1]).astype(np.int64)[1:]
        stops = starts[0], in_memory(ends, source.file)
    elif len(ends := _integers(source, stops, "the stops of ragged rows")) != len(firsts):
        raise ValueError(
            f"{where(source.file.path, starts[0])} has {len(firsts):,} starts, but "
            f"{quoted(stops[0])} has {len(ends):,} stops. Give `offsets` one of each for each row."
        )
    layout = ragged(source, Recipe.RAGGED_BY_RANGES, values, starts, stops)
    return layout.decoded(overlaps=any_overlap(firsts, ends))


def cut_into_rows(
    source: Source, values: Named, field: IndexField, find: Callable[[str], Named]
) -> Layout:
    """`find` gives the stored array for one of the field's keys."""
    if field.counts is not None:
        return _by_counts(source, values, find(field.counts))
    if isinstance(field.offsets, tuple):
        return _by_ranges(source, values, *(None if x is None else find(x) for x in field.offsets))
    if field.offsets is not None:
        return ragged(source, Recipe.RAGGED, values, find(field.offsets))
    return values[1]


def require_whole_cover(table: Table) -> None:
    """Starts alone would lose the last row, and ends alone would move every row by one."""
    assert table.sources is not None
    sources, numbers = table.sources, table.offsets + 1
    firsts, lasts, reads = *np.empty((2, len(table)), np.int64), list[Read]()
    for out, rows in ((firsts, 0), (lasts, sources.shapes[numbers, 0] - 1)):
        selection = (AxisSelection((0,), 1, rows),)
        reads += decoding_reads(sources, len(table), numbers, selection, out, -1)
    Reads().run(reads)
    lengths = sources.shapes[numbers - 1, 0]
    for entry in np.flatnonzero((firsts != 0) | (lasts != lengths))[:1].tolist():
        raise ValueError(
            f"{sources.place(numbers[entry])} runs from {firsts[entry]:,} to {lasts[entry]:,}, but "
            f"`offsets` must run from 0 to {lengths[entry]:,}, the length of "
            f"{quoted(sources.keys[numbers[entry] - 1])}. {OTHER_FORMS}"
        )
