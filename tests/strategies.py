"""Generates dtypes, files and indices for the property tests."""

import zipfile

import h5py
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from builders import npy, write_zip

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


def draw_select(draw, shapes):
    select = draw(st.none() | indices(min(shapes)))
    try:
        for shape in shapes:
            np.empty(shape, "u1")[select]
    except IndexError:
        return None
    return select
