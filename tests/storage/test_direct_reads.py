"""Data that the page cache could not hold is read past it, without any argument."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import Subset

from h5feed import Loader, RowDataset, _core
from h5feed.storage import limits
from oracle import assert_equal, write_h5

X = np.random.default_rng(0).integers(0, 255, (600, 100_003), "u1")


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("H5FEED_DIRECT", raising=False)
    if not _core.is_on_local_disk(bytes(tmp_path)):
        pytest.skip("needs a local disk")
    return write_h5(tmp_path / "a.h5", {"x": X, "y": np.arange(len(X))})


def with_memory(monkeypatch, share):
    monkeypatch.setattr(limits, "memory_for_caching", lambda: share * X.nbytes)


def epoch(dataset):
    loader = Loader(dataset, 32, shuffle=True)
    for x, y in loader:
        assert_equal(x, X[y])
    return loader.stats()


@pytest.mark.parametrize(("memory", "is_direct"), [(0.9, True), (1.1, False)])
def test_the_choice_follows_the_memory(path, monkeypatch, memory, is_direct):
    with_memory(monkeypatch, memory)
    ds = RowDataset(path, ("x", "y"))
    evict(path)
    stats = epoch(ds)
    assert stats._direct_bytes > 0.5 * X.nbytes if is_direct else stats._direct_bytes == 0
    assert ds.explain().count("past the page cache") == is_direct  # the labels are cached
    assert ("past the page cache" in str(stats)) == is_direct


def test_a_subset_that_fits_is_cached(path, monkeypatch):
    with_memory(monkeypatch, 0.9)
    ds = Subset(RowDataset(path, ("x", "y")), range(300))
    evict(path)
    assert epoch(ds)._direct_bytes == 0


def test_what_is_cached_is_used_and_nothing_is_added(path, monkeypatch):
    with_memory(monkeypatch, 0.5)
    ds = RowDataset(path, ("x", "y"))
    Path(path).read_bytes()
    assert epoch(ds)._direct_bytes < 0.1 * X.nbytes
    ds = RowDataset(path, ("x", "y"))
    evict(path)
    first = epoch(ds)._direct_bytes
    assert epoch(ds)._direct_bytes >= first > 0.5 * X.nbytes


@pytest.mark.parametrize(("value", "memory"), [("0", 0.5), ("1", 100)])
def test_the_variable_forces_it(path, monkeypatch, value, memory):
    with_memory(monkeypatch, memory)
    monkeypatch.setenv("H5FEED_DIRECT", value)
    ds = RowDataset(path, ("x", "y"))
    evict(path)
    assert (epoch(ds)._direct_bytes > 0) == (value == "1")


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_file_system_without_direct_reads_gets_pread(monkeypatch):
    monkeypatch.setenv("H5FEED_DIRECT", "1")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = write_h5(Path(folder, "a.h5"), {"x": X[:40], "y": np.arange(40)})
        assert epoch(RowDataset(path, ("x", "y")))._direct_bytes == 0
