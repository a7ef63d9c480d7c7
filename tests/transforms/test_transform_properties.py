"""Random lists of the built-in transforms that only move and scale elements, against NumPy.

For a long run, add `--hypothesis-profile long --timeout 0`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chains import LENGTHS, STORED, Chain, draw_array
from h5feed import Field, ItemDataset, RowDataset
from strategies import draw_select

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Stored array in format"),
]


@given(st.data(), st.lists(LENGTHS, max_size=3), STORED, st.sampled_from([True, True, False]))
def test_any_transforms_of_rows(data, row, stored, native):
    draw = data.draw
    window = draw(st.sampled_from([None, None, None, range(-1, 3), [0, 2, -1], range(4, 0, -2)]))
    pad = draw(st.sampled_from(["edge", 0, 5])) if window else None
    select = draw_select(draw, [tuple(row)]) if draw(st.integers(0, 2)) == 0 else None
    dtype = draw(st.sampled_from([None, None, None, "f4", "f2", "i2"]))
    with tempfile.TemporaryDirectory() as folder:
        samples, steps = [], np.array(window or [0])
        for name, count in enumerate(draw(st.sampled_from([[5], [3, 4]]))):
            whole = draw_array(draw, Path(folder, str(name)), (count, *row), stored)
            rows = np.stack([x if select is None else np.asarray(x)[select] for x in whole])
            for position in range(count):
                values = rows.take(position + steps, 0, mode="clip").astype(dtype or rows.dtype)
                if pad not in (None, "edge"):
                    values[(position + steps < 0) | (position + steps >= count)] = pad
                samples.append(values if window else values[0, ...])
        chain = Chain(draw, samples)
        options = {"window": window, "pad": pad, "select": select, "dtype": dtype}
        field = Field("x", **options, transform=chain.transforms)
        chain.check(RowDataset(folder, field, native=native), samples)


@given(st.data(), st.integers(1, 3), STORED, st.sampled_from([True, True, False]))
def test_any_transforms_of_items_that_differ_in_shape(data, rank, stored, native):
    draw = data.draw
    axes = [LENGTHS | st.just(0) if draw(st.booleans()) else st.just(3) for _ in range(rank)]
    shapes = draw(st.lists(st.tuples(*axes), min_size=2, max_size=4))
    select = draw(st.sampled_from([None, None, np.s_[::-1], np.s_[None, 1:]]))
    with tempfile.TemporaryDirectory() as folder:
        items = [draw_array(draw, Path(folder, str(i)), s, stored) for i, s in enumerate(shapes)]
        samples = [x if select is None else x[select] for x in items]
        chain = Chain(draw, samples)
        field = Field("x", select=select, transform=chain.transforms)
        chain.check(ItemDataset(folder, field, native=native), samples)
