"""Comparisons with h5py and NumPy, and builders for the files that many tests need."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed


def write_h5(path, arrays, libver=None, userblock_size=None, **options):
    with h5py.File(path, "w", libver=libver, userblock_size=userblock_size) as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **options)
    return path


def numbers(shape, dtype="f4", seed=0):
    """Values that differ enough to expose a misplaced byte, and still compress."""
    values = np.random.default_rng(seed).integers(0, 100, shape)
    return np.asarray(values).astype(dtype)


def assert_same(got, expected):
    """Equal in type, shape, dtype and bytes. The padding of compounds does not count."""
    assert type(got) is type(expected), (type(got), type(expected))
    if isinstance(expected, h5py.Reference):
        assert bool(got) == bool(expected)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert got == expected
    else:
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(got[name], expected[name])
        elif expected.dtype.hasobject:
            for a, b in zip(got.flat, expected.flat, strict=True):
                assert_same(a, b)
        elif got.tobytes() != expected.tobytes():  # a long double has padding too
            assert expected.dtype.char in "gG"
            np.testing.assert_array_equal(got, expected)


def mixed_indices(shape):
    yield from ((), ..., None, (..., None))
    if not shape or not all(shape):
        return
    n, rng = shape[0], np.random.default_rng(0)
    rows = rng.integers(-n, n, 7)
    yield from (0, -1, np.int64(n // 2), slice(1, None, 2), slice(None, None, -3), slice(2, 1))
    yield from (rows, rows.tolist(), [], rng.random(n) < 0.4, (..., -1), (None, rows[:, None]))
    if len(shape) > 1:
        columns = rng.integers(0, shape[1], 7)
        yield from ((rows, columns), (slice(None, None, -1), columns), (0, slice(1, None, 2)))
        yield rng.random(shape[:2]) < 0.2
    if len(shape) > 2:
        yield from ((rows, slice(None), 0), (slice(None), columns, -1))


def assert_reads_like(array, whole):
    if isinstance(whole, h5py.Empty):
        assert array.shape is None
        assert array[()] == whole
        return
    assert (array.shape, array.dtype) == (whole.shape, whole.dtype)
    for index in [*mixed_indices(whole.shape), *(whole.dtype.names or ())]:
        assert_same(array[index], whole[index])


def assert_matches_h5py(path, key="x", *, native):
    """Checks both paths, and that the default one is native or not, as expected."""
    with h5py.File(path) as file:
        whole = file[key][...]
    array = h5feed.open(path)[key]
    assert array.native == native, array.explain()
    assert_reads_like(array, whole)
    assert_reads_like(h5feed.open(path, native=False)[key], whole)
    return array


def assert_matches_numpy(path, key="x", *, native=True):
    with np.load(path) as archive:
        whole = archive[key]
    array = h5feed.open(path)[key]
    assert array.native == native, array.explain()
    assert_reads_like(array, whole)
    assert_reads_like(h5feed.open(path, native=False)[key], whole)
    return array


def descriptors_of(path):
    """The numbers of this process's descriptors for a file."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    links = [entry for entry in Path("/proc/self/fd").iterdir() if entry.is_symlink()]
    return {int(link.name) for link in links if os.readlink(link).startswith(str(path))}


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
