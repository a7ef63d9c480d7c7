"""Continues windows and shifts from one file or group into the next.

A sample that crosses a border is read in pieces, one from each entry, which follow one another in
the sample's place in the buffer. So the window has to be the sample's first axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from ..layout.selection import Integers
from ..read.read import Read
from ..read.table import Table


def _widest(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """It keeps what their metadata says, such as which text is missing."""
    widest, metadata = np.result_type(*dtypes), dtypes[0].metadata
    return np.dtype(widest, metadata=dict(metadata)) if metadata else widest


def with_one_dtype(table: Table) -> Table:
    """The pieces share a buffer. The core casts numbers into it, but not text or compounds."""
    dtypes = [encoding.decoded_dtype for encoding in table.encodings]
    if all(each == dtypes[0] for each in dtypes) or dtypes[0].kind not in "SUOV":
        return table
    common = np.dtype(h5py.string_dtype())
    if names := dtypes[0].names:
        if any(set(each.names or ()) != set(names) for each in dtypes):
            names = tuple(
                name for name in names if all(name in (each.names or ()) for each in dtypes)
            )
        members = [(name, _widest([each[name].base for each in dtypes])) for name in names]
        common = np.dtype([(name, dtype, dtypes[0][name].shape) for name, dtype in members])
    elif any(each.kind not in "SU" and not h5py.check_string_dtype(each) for each in dtypes):
        return table  # the field's own check names the files that disagree
    return table.converted([common] * len(dtypes))


def split_at_entries(read: Read, along: int, starts: Integers, size: int) -> Iterator[Read]:
    """Reads that stay within their arrays, except at the two ends of the dataset.

    `along` is the arrays' axis of rows, `starts` is as in `RowIndex`, and a sample has `size`
    elements. The read must list its places.
    """
    number, axis = next(each for each in enumerate(read.selection) if each[1].axes == (along,))
    entries = np.broadcast_to(read.arrays, read.size)
    if not size:
        return
    if axis.points is None:
        reach = (axis.length - 1) * axis.step
        least, most = np.minimum(reach, 0), np.maximum(reach, 0)
    else:
        least, most = axis.points.min(axis=(-2, -1)), axis.points.max(axis=(-2, -1))
    crosses = (axis.start + least < 0) | (
        axis.start + most >= starts[entries + 1] - starts[entries]
    )
    yield read.take(np.flatnonzero(~crosses)) if crosses.any() else read
    if not crosses.any():
        return

    samples = np.flatnonzero(crosses)
    rows = axis.take(samples).positions() + starts[entries[samples], None]
    owners = starts.searchsorted(rows.clip(0, starts[-1] - 1), "right") - 1
    begins = np.ones(rows.shape, bool)  # each step of an uneven window is a piece of its own
    if axis.points is None:
        begins[:, 1:] = owners[:, 1:] != owners[:, :-1]
    which, firsts = np.nonzero(begins)
    pieces, owners = read.take(samples[which]), owners[begins]
    axis = pieces.selection[number]
    piece = axis._replace(
        length=np.diff(np.flatnonzero(begins), append=begins.size),
        start=rows[begins] - starts[owners],
        points=None,
        low=axis.low - firsts,
        high=axis.high - firsts,
    )
    yield pieces._replace(
        arrays=owners,
        selection=(*pieces.selection[:number], piece, *pieces.selection[number + 1 :]),
        places=pieces.places + firsts * (size // axis.length),
        scale_start=pieces.scale_start + firsts * axis.scale_step,
    )
