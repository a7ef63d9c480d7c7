"""Generates dtypes, files and indices for the property tests."""

import itertools
import zipfile

import h5py
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from builders import PLUGINS, npy, ragged, write_virtual, write_zip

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
VARIABLE = st.sampled_from(
    [h5py.string_dtype(), h5py.string_dtype("ascii"), *map(h5py.vlen_dtype, ["u1", "i4", "f8"])]
)
BUILT_IN = st.sampled_from([{}, {"compression": "gzip"}, {"compression": "lzf"}])
CODECS = BUILT_IN | st.sampled_from(list(PLUGINS.values()))
# Blosc and bitshuffle crash when they write values of variable length.
VARIABLE_CODECS = BUILT_IN | st.sampled_from([PLUGINS["zstd"], PLUGINS["lz4"]])
# A few long axes, to pass the sizes at which reads are merged, split and gathered.
EXTENTS = st.integers(1, 7) | st.sampled_from([0, 1, 33, 300])


def variable_values(shape, dtype, rng):
    assume(np.prod(shape) < 3000)
    lengths = rng.choice([0, 1, 3, 8, 9, 700], int(np.prod(shape)))
    rows = [rng.integers(1, 128, length, "u1") for length in lengths]
    if h5py.check_string_dtype(dtype):
        return np.array([row.tobytes() for row in rows], dtype).reshape(shape)
    return ragged(rows, h5py.check_vlen_dtype(dtype)).reshape(shape)


def values_of(shape, dtype, seed):
    assume(np.prod(shape) < 100_000)
    rng = np.random.default_rng(seed)
    if dtype.hasobject:
        return variable_values(shape, dtype, rng)
    raw = rng.integers(
        0, 2 if "b1" in str(dtype.descr) else rng.choice([4, 64]), (*shape, dtype.itemsize), "u1"
    )
    return np.ndarray(shape, dtype, raw)


def write(dataset, values, part):
    if not values.dtype.hasobject:
        dataset[part] = values[part]
    elif values.size:  # an assignment would take sequences of one length for a further axis
        dataset.write_direct(values, part, part)


def draw_hdf5(draw, path, values):
    options = {}
    if values.ndim and values.size and draw(st.booleans()):
        options = {
            "chunks": tuple(draw(st.integers(n // 12 + 1, n + 2)) for n in values.shape),
            **draw(VARIABLE_CODECS if values.dtype.hasobject else CODECS),
            "shuffle": draw(st.booleans()),
            "fletcher32": not values.dtype.hasobject and draw(st.booleans()),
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
            write(dataset, values, ...)
        else:
            for _ in range(draw(st.integers(0, 2))):
                starts = [draw(st.integers(0, n - 1)) for n in values.shape]
                part = (*(slice(at, at + draw(st.integers(1, 9))) for at in starts), ...)
                write(dataset, values, part)
            if "fillvalue" not in options:  # a dataset would refuse an unwritten end
                write(dataset, values, (*(slice(n - 1, n) for n in values.shape), ...))
    with h5py.File(path) as file:
        return file["x"][...]


def draw_source(draw, path, values):
    """A source that holds these values, perhaps with margins around them, or a further axis."""
    margins = [(draw(st.integers(0, 2)), draw(st.integers(0, 1))) for _ in values.shape]
    index = [slice(low, low + n) for (low, _), n in zip(margins, values.shape, strict=True)]
    shape = [sum(margin) + n for margin, n in zip(margins, values.shape, strict=True)]
    if draw(st.booleans()):
        axis = draw(st.integers(0, len(shape)))
        shape.insert(axis, 2)
        index.insert(axis, 1)
    whole = np.zeros(shape, values.dtype)
    whole[tuple(index)] = values
    draw_hdf5(draw, path, whole)
    return h5py.VirtualSource(path.name, "x", whole.shape)[tuple(index)]


def draw_virtual(draw, path, values):
    """Cuts the array into boxes, of which a few are left out, overlap or are strided."""
    if not values.ndim or not values.size:
        return draw_hdf5(draw, path, values)
    borders = [
        sorted({0, n, *draw(st.lists(st.integers(0, n), max_size=max(2 - axis, 1)))})
        for axis, n in enumerate(values.shape)
    ]
    boxes = list(itertools.product(*map(itertools.pairwise, borders)))
    mappings = []
    for i, box in enumerate([boxes[-1], *draw(st.permutations(boxes[:-1]))[:4]]):
        index = [slice(*span) for span in box]
        odd = draw(st.integers(0, 30)) if i else 0  # a dataset would refuse an unmapped end
        index[0] = {1: slice(0, box[0][1]), 2: slice(*box[0], 2)}.get(odd, index[0])
        hidden = path.with_name(f".{path.name}-{i}")  # so that a search of the folder skips it
        mappings.append((tuple(index), draw_source(draw, hidden, values[tuple(index)])))
    fill = 7 if values.dtype.kind in "iuf" and draw(st.booleans()) else None
    with h5py.File(write_virtual(path, values.shape, values.dtype, mappings, fill)) as file:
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
    ways = [draw_hdf5] if dtype.hasobject else [draw_hdf5, draw_hdf5, draw_virtual, draw_npz]
    return draw(st.sampled_from(ways))(draw, path, values)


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
