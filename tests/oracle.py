"""Comparisons with h5py and NumPy, and builders for the files that many tests need."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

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


def assert_equal(got, expected):
    """Compares samples or batches. An expected array stands for a tensor of the same dtype."""
    if isinstance(expected, np.ndarray | np.generic):
        native = np.asarray(expected).astype(expected.dtype.newbyteorder("="))
        expected = torch.from_numpy(native)
    if isinstance(expected, torch.Tensor):
        assert isinstance(got, torch.Tensor), type(got)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert torch.equal(got, expected) or got.numpy().tobytes() == expected.numpy().tobytes()
        return
    assert type(got) is type(expected), (type(got), type(expected))
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_equal(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(got, expected, strict=True):
            assert_equal(a, b)
    else:
        assert got == expected


def assert_samples(ds, expected, collate=torch.utils.data.default_collate):
    """Checks every way to read a dataset against a list of its samples."""
    assert len(ds) == len(expected)
    samples = [ds[i] for i in range(len(ds))]
    assert_equal(samples, expected)
    indices = np.random.default_rng(0).integers(-len(ds), len(ds), 2 * len(ds)).tolist()
    assert_equal(ds.__getitems__(indices), [expected[i] for i in indices])
    assert_equal(ds[indices], collate([samples[i] for i in indices]))
    batches = [indices[:1], indices[1:]]
    loaded = list(h5feed.Loader(ds, batch_sampler=batches))
    assert_equal(loaded, [collate([samples[i] for i in batch]) for batch in batches])


def assert_travels(make, folder):
    """`make` builds a dataset with further arguments. Its copies and wrappers must agree."""
    ds, cache = make(), folder / "travels.index"
    indices = list(range(len(ds)))[::-1]
    expected = [ds[indices[i : i + 3]] for i in range(0, len(ds), 3)]
    make(index_cache=cache)
    written = cache.stat().st_ino
    for each in (pickle.loads(pickle.dumps(ds)), make(index_cache=cache)):
        subset = torch.utils.data.Subset(each, indices)
        assert_equal(list(h5feed.Loader(subset, batch_size=3)), expected)
    assert cache.stat().st_ino == written
    for loader in (h5feed.Loader, torch.utils.data.DataLoader):
        assert_equal(list(loader(subset, batch_size=3, num_workers=1)), expected)


def run_python(script, *arguments, **options):
    """Runs a script in a new interpreter, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def in_fork(function):
    """Returns what a function returns in a forked child, or raises what it raises."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    pid = os.fork()
    if pid == 0:
        try:
            sender.send((True, function()))
        except BaseException as error:
            sender.send((False, error))
        finally:
            os._exit(0)
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        succeeded, result = receiver.recv()
    finally:
        receiver.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if not succeeded:
        raise result
    return result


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
    forced = h5feed.open(path, native=False)[key]
    assert_reads_like(array, whole)
    assert_reads_like(forced, whole)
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


def bytes_read():
    """By this process's system calls so far."""
    if not os.path.exists("/proc/self/io"):
        pytest.skip("needs /proc")
    return int(Path("/proc/self/io").read_text().split()[1])


def assert_values(got, expected):
    """Compares a tensor with an array, in dtype too. Any NaN equals any other."""
    expected = np.asarray(expected)
    native = expected.astype(expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(got.numpy(), native, strict=True)


def corpus(*patterns):
    """Those files in the folder H5FEED_TEST_DATA that fit a pattern."""
    folder = os.environ.get("H5FEED_TEST_DATA")
    return sorted(p for pattern in patterns for p in Path(folder).rglob(pattern)) if folder else []


def count_descriptors():
    """Sockets are left out, because a test of URLs may have left some that are still in use."""
    names = (f"/dev/fd/{number}" for number in os.listdir("/dev/fd"))
    return sum(
        not os.path.realpath(each).rpartition("/")[2].startswith("socket:") for each in names
    )
