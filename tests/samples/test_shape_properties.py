"""Samples of any shape, with random layouts and transforms, against NumPy and SciPy.

For a long run, add `--hypothesis-profile long --timeout 0`.
"""

import itertools
import math
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, given
from hypothesis import strategies as st

from builders import ragged
from chains import LENGTHS, STORED, Chain, draw_array
from h5feed import BlockShuffleSampler, Field, ItemDataset, Mask, Origin, PatchDataset, RowDataset
from oracle import numbers
from strategies import BUILT_IN, draw_select

pytestmark = [
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:Stored array in format"),
    pytest.mark.filterwarnings("ignore:.* too short for a sample"),
]

NATIVE = st.sampled_from([True, True, False])
WINDOWS = st.sampled_from([None, range(1), range(3), range(-2, 9), [0, 3, -1], range(4, -1, -2)])


def draw_chain(draw, samples):
    return Chain(draw, samples, least=draw(st.integers(0, 1)))


def write(draw, file, key, values):
    options = {}
    if values.size and draw(st.booleans()):
        chunks = tuple(draw(st.integers(n // 8 + 1, n)) for n in values.shape)
        options = {"chunks": chunks, **draw(BUILT_IN)}
    file.create_dataset(key, data=values, **options)


def selected(rows, select):
    return rows if select is None else np.stack([np.asarray(row)[select] for row in rows])


def window_of(rows, position, window, shift, pad):
    """The oracle for one sample, or None if it does not fit."""
    steps = np.array(window or [0]) + shift + position
    outside = (steps < 0) | (steps >= len(rows))
    if pad is None and outside.any():
        return None
    values = rows.take(steps, 0, mode="clip")
    if pad not in (None, "edge"):
        values[outside] = pad
    return values if window else values[0, ...]


def windows_of(rows, window, shift, pad, stride):
    fitting = [(i, window_of(rows, i, window, shift, pad)) for i in range(len(rows))]
    return [each for each in fitting if each[1] is not None][::stride]


def assert_sampler_visits_each_once(ds):
    assert sorted(BlockShuffleSampler(ds)) == list(range(len(ds)))


@given(st.data(), st.lists(LENGTHS, max_size=2), STORED, WINDOWS, st.booleans(), NATIVE)
def test_windows_along_any_axes_and_across_files(data, row, stored, window, across, native):
    draw = data.draw
    outer = draw(st.sampled_from([(), (), (1,), (2,), (2, 3)]))
    lengths = draw(st.lists(st.sampled_from([0, 1, 2, 5, 12]), min_size=1, max_size=4))
    shift, stride = draw(st.sampled_from([0, 0, 1, -3])), draw(st.sampled_from([1, 1, 2, 5]))
    pad = draw(st.sampled_from([None, None, "edge", 5]))
    rank = len(outer) + 1 + len(row)
    axes = draw(st.permutations(range(rank)))[: len(outer) + 1]
    select = draw_select(draw, [tuple(row)]) if draw(st.integers(0, 3)) == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        parts = []
        for name, length in enumerate(lengths):
            shape = np.moveaxis(np.empty((*outer, length, *row)), range(len(axes)), axes).shape
            dtype = stored if name % 2 else np.dtype("f4")
            whole = draw_array(draw, Path(folder, str(name)), shape, dtype).astype("f4")
            parts.append(np.moveaxis(whole, axes, range(len(axes))))
        found, starts = [], np.cumsum([0, *lengths])
        for line in np.ndindex(outer):
            lines = [part[line] for part in parts]
            for number, rows in enumerate([np.concatenate(lines)] if across else lines):
                rows = selected(rows, select) if len(rows) else rows
                for i, sample in windows_of(rows, window, shift, pad, stride):
                    file = starts.searchsorted(i, "right") - 1 if across else number
                    inside = [0 <= i + step < len(rows) for step in range(-3, 4)]
                    found.append((file, (*line, i - starts[file] * across), sample, inside))
        assume(found)
        _, positions, samples, masks = zip(*sorted(found, key=lambda x: x[:2]), strict=True)
        chain = draw_chain(draw, samples)
        moves = {"window": window, "shift": shift, "pad": pad, "dtype": "f4"}
        field = Field("x", **moves, select=select, transform=chain.transforms)
        named = [axis - rank * draw(st.booleans()) for axis in axes]
        options = {"axis": named, "stride": stride, "across_files": across, "native": native}
        ds = RowDataset(folder, field, **options)
        chain.check(ds, samples)
        assert_sampler_visits_each_once(ds)
        fields = (Field("x", **moves), Origin("row"), Mask(range(-3, 4)))
        _, rows, inside = RowDataset(folder, fields, **options)[:]
        assert rows.tolist() == [list(each) if outer else each[0] for each in positions]
        assert inside.tolist() == list(masks)
        assert ds.locate(-1)[2] == (positions[-1] if outer else positions[-1][0])


def corners_on(length, size, stride):
    return sorted({*range(0, length - size + 1, stride), max(length - size, 0)})


@given(st.data(), st.integers(1, 3), st.sampled_from([(), (1,), (3,)]), STORED, NATIVE)
def test_patches(data, rank, channels, stored, native):
    draw = data.draw
    size = [draw(st.sampled_from([1, 2, 4, 9])) for _ in range(rank)]
    stride = draw(st.none() | st.tuples(*[st.sampled_from([2, 3, 11])] * rank))
    shapes = draw(st.lists(st.tuples(*[LENGTHS] * rank), min_size=1, max_size=2))
    axes = draw(st.permutations(range(rank + len(channels))))[:rank]
    pad, rng = draw(st.sampled_from([None, "edge", 5])), np.random.default_rng(0)
    centers = None
    if stride is None and draw(st.booleans()):
        centers = [rng.integers(-2, 36, (draw(st.integers(0, 4)), rank)) for _ in shapes]
    box = np.moveaxis(np.empty((*size, *channels)), range(rank), axes).shape
    select = draw(st.sampled_from([None, None, 0, np.s_[::-1], np.s_[None, ..., [0, 0]]]))
    with tempfile.TemporaryDirectory() as folder:
        samples, corners = [], []
        for name, shape in enumerate(shapes):
            full = np.moveaxis(np.empty((*shape, *channels)), range(rank), axes).shape
            whole = draw_array(draw, Path(folder, str(name)), full, stored)
            widths = [(0, max(b - n, 0)) for b, n in zip(box, full, strict=True)]
            mode = {"mode": "edge"} if pad == "edge" else {"constant_values": pad or 0}
            whole = np.pad(whole, widths, **mode)
            own = list(itertools.product(*map(corners_on, shape, size, stride or size)))
            if centers:
                last = np.maximum(np.subtract(shape, size), 0)
                own = np.clip(centers[name] - np.array(size) // 2, 0, last).tolist()
            for corner in own:
                index = [slice(None)] * whole.ndim
                for axis, start, length in zip(axes, corner, size, strict=True):
                    index[axis] = slice(start, start + length)
                samples.append(np.asarray(whole[tuple(index)][... if select is None else select]))
            corners += map(list, own)
        assume(0 < len(samples) < 700)
        chain = draw_chain(draw, samples)
        options = {"stride": stride, "axes": axes, "centers": centers, "native": native}
        field = Field("x", pad=pad, select=select, transform=chain.transforms)
        ds = PatchDataset(folder, field, size, **options)
        chain.check(ds, samples)
        assert_sampler_visits_each_once(ds)
        assert (
            PatchDataset(folder, ("x", Origin("corner")), size, **options)[:][1].tolist() == corners
        )


@given(st.data(), st.booleans(), STORED, NATIVE, st.booleans())
def test_ragged_rows(data, by_offsets, stored, native, cache):
    draw = data.draw
    inner = draw(st.sampled_from([(), (), (1,), (3,)])) if by_offsets else ()
    select = draw(st.sampled_from([None, np.s_[:, 0], np.s_[..., ::-1]])) if inner else None
    stored = stored if by_offsets else stored.newbyteorder("=")
    with tempfile.TemporaryDirectory() as folder:
        samples = []
        for name in range(draw(st.integers(1, 3))):
            lengths = draw(st.lists(LENGTHS | st.sampled_from([0, 700]), max_size=5))
            offsets = np.cumsum([0, *lengths])
            values = numbers((offsets[-1], *inner), stored, name)
            rows = [values[a:b] for a, b in itertools.pairwise(offsets)]
            with h5py.File(Path(folder, str(name)), "w", userblock_size=512 * (name % 2)) as file:
                file["pad"] = np.zeros(draw(st.integers(0, 3)), "u1")
                if by_offsets:
                    write(draw, file, "x", values)
                    at = offsets.astype(draw(st.sampled_from(["u2", ">i8"])))
                    forms = {"at": at, "starts": at[:-1], "stops": at[1:], "counts": np.diff(at)}
                    for key, integers in forms.items():
                        write(draw, file, key, integers)
                else:
                    x = file.create_dataset("x", len(rows), h5py.vlen_dtype(stored))
                    rows and x.write_direct(ragged(rows, stored))
            own = stored.newbyteorder("=")
            samples += [row.astype(own)[... if select is None else select] for row in rows]
        assume(samples)
        chain = Chain(draw, samples, least=draw(st.integers(0, 1)), ragged=True)
        pairs = [("starts", "stops"), ("starts", None), (None, "stops")]
        ways = [{"counts": "counts"}, *({"offsets": each} for each in ["at", "at", *pairs])]
        options = {
            "select": select,
            "cache": cache,
            **draw(st.sampled_from(ways if by_offsets else [{}])),
        }
        field = Field("x", **options, transform=chain.transforms)
        chain.check(RowDataset(folder, field, native=native), samples, stacked=False)


def draw_matrix(draw, path, shape, dtype):
    """Its rows may be empty, and may list a column twice or out of order."""
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    offsets = np.cumsum([0, *rng.choice([0, 0, 1, 3, shape[1], 40], shape[0])])
    columns = rng.integers(0, shape[1], offsets[-1])
    values = rng.integers(0, 3, offsets[-1]).astype(dtype)
    matrix = scipy.sparse.csr_matrix((values, columns, offsets), shape)
    kind = draw(st.sampled_from(["anndata", "anndata", "dense"]))
    with h5py.File(path, "w") as file:
        if kind == "dense":
            write(draw, file, "x", matrix.toarray())
            return matrix.toarray()
        file.create_group("x").attrs.update({"encoding-type": "csr_matrix", "shape": shape})
        write(draw, file, "x/data", values.astype(dtype.newbyteorder(draw(st.sampled_from("<>")))))
        for key, each in (("x/indices", columns), ("x/indptr", offsets)):
            write(draw, file, key, each.astype(draw(st.sampled_from(["i4", "i8", ">u2"]))))
    return matrix.toarray()


@given(st.data(), LENGTHS, st.sampled_from(["f4", "f8", "u1", "i2", "i8"]), WINDOWS, NATIVE)
def test_sparse_rows(data, width, dtype, window, native):
    draw = data.draw
    kind = draw(st.sampled_from(["rows", "rows", "across", "items", "patches"]))
    pad, cast = draw(st.sampled_from([None, "edge", 5])), draw(st.sampled_from([None, "f4", "i2"]))
    with tempfile.TemporaryDirectory() as folder:
        shapes = [(rows, width) for rows in draw(st.lists(LENGTHS, min_size=1, max_size=3))]
        matrices = [
            draw_matrix(draw, Path(folder, str(name)), shape, np.dtype(dtype)).astype(cast or dtype)
            for name, shape in enumerate(shapes)
        ]
        options = {"dtype": cast, "cache": draw(st.booleans())}
        if kind == "patches":
            samples = [
                np.pad(x, (0, 4))[top : top + 2, left : left + 4]
                for x in matrices
                for top in corners_on(len(x), 2, 2)
                for left in corners_on(width, 4, 4)
            ]
        elif kind == "items":
            select = options["select"] = draw(st.none() | st.just(draw_select(draw, shapes)))
            samples = [np.asarray(x if select is None else x[select]) for x in matrices]
            assume(len({x.ndim for x in samples}) == 1)
        else:
            select = draw_select(draw, [(width,)]) if draw(st.booleans()) else None
            options |= {"select": select, "window": window, "pad": pad}
            joined = [np.concatenate(matrices)] if kind == "across" else matrices
            found = (windows_of(selected(x, select), window, 0, pad, 1) for x in joined)
            samples = [sample for each in found for _, sample in each]
        assume(samples and math.prod(samples[0].shape) < 5000)
        chain = draw_chain(draw, samples)
        field = Field("x", **options, transform=chain.transforms)
        if kind == "patches":
            ds = PatchDataset(folder, field, (2, 4), native=native)
        elif kind == "items":
            ds = ItemDataset(folder, field, native=native)
        else:
            ds = RowDataset(folder, field, across_files=kind == "across", native=native)
        chain.check(ds, samples)
        assert_sampler_visits_each_once(ds)
