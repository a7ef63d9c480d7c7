"""Generated files, indices and fields, against h5py and NumPy.

For a long run: pytest tests/test_properties.py --hypothesis-profile long --timeout 0
"""

import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import h5feed
from h5feed import Field, Mask
from oracle import assert_equal, assert_same, assert_samples, write_h5
from strategies import (
    COMPOUNDS,
    EXTENTS,
    NUMBERS,
    SIMPLE,
    VARIABLE,
    draw_file,
    draw_select,
    indices,
    values_of,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Stored array in format"),
]


def urls_of(web, paths):
    """There are none if only h5py can resolve a virtual dataset, which it cannot from a URL."""
    reasons = [h5feed.open(path)["x"]._table.encodings[0].reason for path in paths]
    return [] if any("virtual" in each for each in reasons) else list(map(web.url, paths))


@given(st.data(), st.lists(EXTENTS, max_size=4).map(tuple), SIMPLE | COMPOUNDS | VARIABLE)
def test_any_index_into_any_file(web, data, shape, dtype):
    with tempfile.TemporaryDirectory() as folder:
        whole = draw_file(data.draw, Path(folder, "a"), shape, dtype)
        names = [Path(folder, "a"), *urls_of(web, [Path(folder, "a")])]
        arrays = [h5feed.open(x, native=native)["x"] for x in names for native in (True, False)]
        for index in (..., *data.draw(st.lists(indices(shape), min_size=3, max_size=3))):
            for array in arrays:
                try:
                    expected = whole[index]
                except IndexError:
                    with pytest.raises(IndexError):
                        array[index]
                else:
                    assert_same(array[index], expected)


def can_be_mapped(path):
    return h5feed.RowDataset(path)._plan.readings[0].table.files.core.gathers(0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")
@given(st.data(), st.sampled_from([(900,), (33, 29), (300, 3), (2, 7, 65)]), NUMBERS, st.booleans())
def test_any_index_into_a_mapped_file(data, row, dtype, guarded):
    shape = (100, *row)
    whole = values_of(shape, dtype, 0)
    chunks = data.draw(st.none() | st.tuples(*(st.integers(1 + n // 8, n) for n in shape)))
    with tempfile.TemporaryDirectory() as folder:
        path = write_h5(Path(folder, "a"), {"x": whole}, chunks=chunks)
        array = h5feed.open(path)["x"]
        for _ in range(100):  # only many small reads bring on a mapping
            array[::33]
        assume(can_be_mapped(path))
        assert str(path) in Path("/proc/self/maps").read_text()
        # A thread that blocks the signal falls back on pread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [] if guarded else [signal.SIGBUS])
        try:
            for index in data.draw(st.lists(indices(shape), min_size=4, max_size=4)):
                try:
                    expected = whole[index]
                except IndexError:
                    continue
                assert_same(array[index], expected)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def picked(record, select, dtype):
    record = np.asarray(record) if select is None else np.asarray(record)[select]
    return np.asarray(record, dtype)


@given(st.data(), NUMBERS, st.lists(st.integers(0, 9), min_size=1, max_size=3), st.booleans())
def test_any_field_of_rows(web, data, stored, lengths, native):
    draw = data.draw
    row = tuple(draw(st.lists(st.integers(1, 5), max_size=2)))
    window = draw(st.none() | st.lists(st.integers(-3, 3), min_size=1, max_size=4))
    shift, stride = draw(st.sampled_from([0, 0, -1, 2])), draw(st.integers(1, 3))
    pad, dtype = draw(st.sampled_from([None, "edge", 5])), draw(st.sampled_from([None, "c16"]))
    select, steps = draw_select(draw, [row]), np.array(window or [0]) + shift
    with tempfile.TemporaryDirectory() as folder:
        expected = []
        for i, n in enumerate(lengths):
            whole = draw_file(draw, Path(folder, str(i)), (n, *row), stored)
            fitting = [r for r in range(n) if pad or (r + steps.min() >= 0 and r + steps.max() < n)]
            for r in fitting[::stride]:
                inside = (r + steps >= 0) & (r + steps < n)
                values = np.stack(
                    [picked(whole[s], select, dtype) for s in np.clip(r + steps, 0, n - 1)]
                )
                if pad == 5:
                    values[~inside] = 5
                expected.append(
                    (values if window else values[0], inside, picked(whole[0], None, None))
                )
        assume(expected)
        options = {"select": select, "dtype": dtype, "window": window, "shift": shift, "pad": pad}
        field = Field("x", **options, cache=draw(st.booleans()))
        fields = (field, Mask(steps), Field("x", whole=True, select=0))
        paths = [Path(folder, str(i)) for i in range(len(lengths))]
        files = (draw(st.booleans()) and urls_of(web, paths)) or folder
        assert_samples(h5feed.RowDataset(files, fields, stride=stride, native=native), expected)


@given(st.data(), NUMBERS, st.integers(0, 3), st.booleans())
def test_any_field_of_items(data, stored, rank, native):
    shapes = data.draw(st.lists(st.tuples(*[st.integers(0, 4)] * rank), min_size=1, max_size=4))
    select = draw_select(data.draw, shapes)
    with tempfile.TemporaryDirectory() as folder:
        items = [
            draw_file(data.draw, Path(folder, str(i)), s, stored) for i, s in enumerate(shapes)
        ]
        expected = [picked(item, select, None) for item in items]
        ds = h5feed.ItemDataset(folder, Field("x", select=select), native=native)
        if len({each.shape for each in expected}) > 1:
            assert_samples(ds, expected, collate=list)
        else:
            assert_samples(ds, expected)
        assert_equal(ds[-1], expected[-1])
