"""Generated files, indices and fields, against h5py and NumPy.

For a long run: pytest tests/test_properties.py --hypothesis-profile long --timeout 0
"""

import signal
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import h5feed
from builders import npy, write_zip
from h5feed import Field, Mask
from oracle import assert_equal, assert_same, assert_samples, write_h5

pytestmark = [
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Stored array in format"),
]

NUMBERS = st.builds(
    lambda order, code: np.dtype(order + code),
    st.sampled_from("<>"),
    st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]),
)
SIMPLE = NUMBERS | st.sampled_from([np.dtype("?"), np.dtype("S3"), np.dtype("V5")])
COMPOUNDS = st.builds(
    lambda members, align: np.dtype([(f"m{i}", *each) for i, each in enumerate(members)], align),
    st.lists(st.tuples(SIMPLE, st.sampled_from([(), (2,)])), min_size=1, max_size=3),
    st.booleans(),
)
# A few long axes, to pass the sizes at which reads are merged, split and gathered.
EXTENTS = st.integers(1, 7) | st.sampled_from([0, 1, 33, 300])


def values_of(shape, dtype, seed):
    assume(np.prod(shape) < 100_000)
    rng = np.random.default_rng(seed)
    raw = rng.integers(
        0, 2 if "b1" in str(dtype.descr) else rng.choice([4, 64]), (*shape, dtype.itemsize), "u1"
    )
    return np.ndarray(shape, dtype, raw)


def draw_hdf5(draw, path, values):
    options = {}
    if values.ndim and values.size and draw(st.booleans()):
        options = {
            "chunks": tuple(draw(st.integers(n // 12 + 1, n + 2)) for n in values.shape),
            "compression": draw(st.sampled_from([None, "gzip", "lzf"])),
            "shuffle": draw(st.booleans()),
            "fletcher32": draw(st.booleans()),
            "maxshape": tuple(draw(st.sampled_from([None, n + 2])) for n in values.shape),
        }
    if values.dtype.kind in "iuf" and draw(st.booleans()):
        options["fillvalue"] = 7
    libver = draw(st.sampled_from(["earliest", "v108", "v110", "latest"]))
    with h5py.File(
        path, "w", libver=libver, userblock_size=draw(st.sampled_from([0, 512]))
    ) as file:
        file["pad"] = np.zeros(draw(st.integers(0, 3)), "u1")
        dataset = file.create_dataset("x", values.shape, values.dtype, **options)
        if not values.size or draw(st.booleans()):
            dataset[...] = values
        else:
            for _ in range(draw(st.integers(0, 2))):
                starts = [draw(st.integers(0, n - 1)) for n in values.shape]
                part = (*(slice(at, at + draw(st.integers(1, 9))) for at in starts), ...)
                dataset[part] = values[part]
    with h5py.File(path) as file:
        return file["x"][...]


def draw_npz(draw, path, values):
    content = npy(
        values.copy(draw(st.sampled_from("CF"))), draw(st.sampled_from([None, (2, 0), (3, 0)]))
    )
    method = draw(st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2]))
    members = [("p" * draw(st.integers(1, 4)), b""), ("x.npy", content)]
    with np.load(write_zip(path, members, method, force_zip64=draw(st.booleans()))) as archive:
        return archive["x"]


def draw_file(draw, path, shape, dtype):
    """Writes the array "x" in some way, and returns what the oracle reads."""
    values = values_of(shape, dtype, draw(st.integers(0, 99)))
    return draw(st.sampled_from([draw_hdf5, draw_hdf5, draw_npz]))(draw, path, values)


@st.composite
def indices(draw, shape):
    if not all(shape) or not shape or draw(st.booleans()):
        return draw(hnp.basic_indices(shape, allow_newaxis=True))
    points, items, axis = draw(st.sampled_from([(0,), (1,), (4,), (2, 3), (90,)])), [], 0
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    while axis < len(shape) and (not items or draw(st.integers(0, 4))):
        n, kind = (
            shape[axis],
            draw(st.sampled_from(["array", "outer", "slice", "int", "mask", "new"])),
        )
        width = draw(st.integers(1, len(shape) - axis)) if kind == "mask" else int(kind != "new")
        makers = {
            "array": lambda n=n: rng.integers(-n, n, points),
            "outer": lambda n=n: rng.integers(-n, n, (2, 1, 1)).tolist(),
            "slice": lambda n=n: draw(st.slices(n)),
            "int": lambda n=n: draw(st.integers(-n, n - 1)),
            "mask": lambda axes=shape[axis : axis + width]: rng.random(axes) < 0.4,
            "new": lambda: None,
        }
        items.append(makers[kind]())
        axis += width
    return tuple(items)


@given(st.data(), st.lists(EXTENTS, max_size=4).map(tuple), SIMPLE | COMPOUNDS)
def test_any_index_into_any_file(data, shape, dtype):
    with tempfile.TemporaryDirectory() as folder:
        whole = draw_file(data.draw, Path(folder, "a"), shape, dtype)
        arrays = [h5feed.open(Path(folder, "a"), native=native)["x"] for native in (True, False)]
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
    return h5feed.RowDataset(path)._contents.fields[0].table.files.core.gathers(0)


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
        # A thread that blocks the signal has the kernel copy for it.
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


def draw_select(draw, shapes):
    select = draw(st.none() | indices(min(shapes)))
    try:
        for shape in shapes:
            np.empty(shape, "u1")[select]
    except IndexError:
        return None
    return select


def picked(record, select, dtype):
    record = np.asarray(record) if select is None else np.asarray(record)[select]
    return np.asarray(record, dtype)


@given(st.data(), NUMBERS, st.lists(st.integers(0, 9), min_size=1, max_size=3), st.booleans())
def test_any_field_of_rows(data, stored, lengths, native):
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
        assert_samples(h5feed.RowDataset(folder, fields, stride=stride, native=native), expected)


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
