"""Reads in which each sample has a selection of its own, against NumPy."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from h5feed import RowDataset
from h5feed.layout.selection import AxisSelection
from h5feed.read.read import Cast, Read
from h5feed.read.reads import Reads
from oracle import numbers, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

COUNT = 5
FILL = -7


def draw_numbers(draw, values):
    """One number for all samples, or one for each."""
    return draw(values | st.lists(values, min_size=COUNT, max_size=COUNT).map(np.array))


def sample_of(x, selection):
    inside = np.ones((), bool)
    x = x.transpose([axis.axes[0] for axis in selection])
    for number, axis in enumerate(selection):
        steps = np.arange(axis.length)
        positions = axis.start + axis.step * steps
        fits = axis.edge | ((positions >= 0) & (positions < x.shape[number]))
        inside = np.logical_and.outer(inside, fits & (steps >= axis.low) & (steps < axis.high))
        x = x.take(positions, number, mode="clip")
    return np.where(inside, x.astype("f4"), FILL).ravel()


@given(st.data(), st.lists(st.integers(1, 20), min_size=1, max_size=3), st.booleans())
def test_any_start_length_and_step_on_every_axis(data, shape, native):
    draw = data.draw
    x = numbers(shape, draw(st.sampled_from(["u1", ">i2", "f4"])))
    chunks = draw(st.none() | st.tuples(*(st.integers(1, n) for n in shape)))
    compression = chunks and draw(st.sampled_from([None, "gzip"]))
    selection = tuple(
        AxisSelection(
            (axis,),
            length=draw_numbers(draw, st.integers(0, shape[axis] + 2)),
            start=draw_numbers(draw, st.integers(-2, shape[axis] + 1)),
            step=draw_numbers(draw, st.sampled_from([1, 1, -1, 2, -3])),
            low=draw_numbers(draw, st.sampled_from([0, 0, 0, 2])),
            high=draw_numbers(draw, st.sampled_from([99, 99, 99, 4])),
            edge=draw(st.booleans()),
        )
        for axis in draw(st.permutations(range(len(shape))))
    )
    expected = [sample_of(x, [axis.take(i) for axis in selection]) for i in range(COUNT)]
    bounds = np.cumsum([0, *map(len, expected)])
    out = np.full(bounds[-1], np.nan, "f4")
    with tempfile.TemporaryDirectory() as folder:
        path = write_h5(Path(folder, "a.h5"), {"x": x}, chunks=chunks, compression=compression)
        table = RowDataset(path, native=native)._plan.readings[0].table
        outputs = ((out, Cast(fill=np.array([FILL], "f4"))),)
        Reads().run([Read(table, x.dtype, COUNT, 0, selection, outputs, bounds[:-1])])
    np.testing.assert_array_equal(out, np.concatenate(expected))
