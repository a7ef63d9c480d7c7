"""A file that is opened for each sample is not indexed each time, and is never read stale."""

import os
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

import h5feed
from h5feed.arrays import known
from oracle import assert_same, descriptors_of, in_fork, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

X = np.arange(12).reshape(4, 3)


def settle():
    time.sleep(0.05)  # a file that has only just changed is not remembered


def read(path):
    with h5feed.open(path) as file:
        return file["g"]["x"][:], file.attrs["a"]


def write(path, x, a, before=0):
    with h5py.File(path, "w") as file:
        file["before"], file["g/x"], file.attrs["a"] = np.zeros(before), x, a
        file["after"] = np.zeros(9 - before)
    return path


@pytest.fixture
def path(tmp_path):
    path = write(tmp_path / "a.h5", X, 1, before=2)
    settle(), read(path)
    return path


def test_hdf5_is_not_asked_again(path, monkeypatch):
    monkeypatch.setattr(h5py.h5f, "open", None)
    for x, a in (read(path), in_fork(lambda: read(path))):
        assert_same(x, X)
        assert a == 1
    assert not descriptors_of(path)


def test_a_rewrite_is_noticed_even_with_the_same_size_and_time(path):
    before = os.stat(path)
    write(path, X + 1, 2, before=5)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size
    for _ in range(2):
        assert_same(read(path)[0], X + 1)
        assert read(path)[1] == 2
        settle()


def test_a_change_after_the_opening_is_an_error(path):
    file = h5feed.open(path)
    write(path, X + 1, 2, before=5)
    with pytest.raises(h5feed.FileChangedError):
        file["g/x"][:]


def test_a_writer_in_this_process_is_seen(path):
    with h5py.File(path, "a", locking=False) as file:
        settle()
        file["g/x"][0] = 7
        assert read(path)[0][0, 0] == 7


def test_a_writer_in_another_process_is_refused(path):
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline(), settle()
        with pytest.raises(BlockingIOError):
            h5feed.open(path)
        writer.communicate(b"\n")


def test_a_linked_file_is_looked_at_each_time(tmp_path):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["g"], file.attrs["a"] = h5py.ExternalLink("a.h5", "g"), 0
    for before in (2, 5):
        write(tmp_path / "a.h5", X + before, 0, before), settle()
        assert_same(read(tmp_path / "link.h5")[0], X + before)


def test_what_is_remembered_stays_within_its_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(known, "_MOST_BYTES", 5000)
    paths = [write_h5(tmp_path / f"{n}.h5", {"x": X + n}) for n in range(20)]
    settle()
    for n, path in [*enumerate(paths)] * 2:
        assert_same(h5feed.open(path)["x"][:], X + n)
    assert len(known._RECENT.get()) <= 5
