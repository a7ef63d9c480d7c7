"""A reader goes on with the original bytes or raises FileChangedError, and does nothing else."""

import os
import pickle
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest

import h5feed
from oracle import descriptors_of, in_fork, numbers, run_python, write_h5

X = numbers((600, 64)) + 1
ROWS = np.random.default_rng(0).permutation(600)

WRITERS = {
    "contiguous": lambda path, x: write_h5(path, {"x": x}),
    "chunked": lambda path, x: write_h5(path, {"x": x}, chunks=(50, 16)),
    "gzip": lambda path, x: write_h5(path, {"x": x}, chunks=(50, 16), compression="gzip"),
    "fallback": lambda path, x: write_h5(path, {"x": x}, scaleoffset=0),
    "stored": lambda path, x: np.savez(path, x=x),
    "deflated": lambda path, x: np.savez_compressed(path, x=x),
}


def write(kind, path, x):
    WRITERS[kind](path, x)
    os.utime(path, (1e9, 1e9))  # a change within one tick of the file system's clock cannot be seen
    return path


def rewrite(path, other):
    with open(path, "r+b") as file:
        file.write(other.read_bytes()[: path.stat().st_size])


def append(path, other):
    with open(path, "ab") as file:
        file.write(b"more")


CHANGES = {
    "truncated": lambda path, other: os.truncate(path, 3000),
    "rewritten": rewrite,
    "appended": append,
    "replaced": lambda path, other: os.replace(other, path),  # with the same size and time
    "deleted": lambda path, other: path.unlink(),
}


def outcome(array):
    results = set()
    for index in (ROWS, 599, ...):
        try:
            results.add("original" if np.array_equal(array[index], X[index]) else "wrong")
        except h5feed.FileChangedError as error:
            results.add("changed" if "data.npz" in str(error) else "unnamed")
    return results


@pytest.mark.parametrize("when", ["between reads", "before a fork", "before a spawn", "evicted"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", WRITERS)
def test_a_changed_file_is_never_read_at_old_offsets(tmp_path, kind, change, when):
    path, other = write(kind, tmp_path / "data.npz", X), write(kind, tmp_path / "new.npz", X[::-1])
    group = h5feed.open(path)
    array = group["x"]
    assert outcome(array) == outcome(array) == {"original"}
    if when == "evicted":
        group.close()
    pickled = pickle.dumps(array)  # which is all that a spawned worker gets
    CHANGES[change](path, other)
    if when == "before a spawn":
        array = pickle.loads(pickled)
    result = in_fork(lambda: outcome(array)) if when == "before a fork" else outcome(array)
    held = change in ("replaced", "deleted") and when in ("between reads", "before a fork")
    assert result == {"original" if held else "changed"}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_never_see_a_replaced_file(train, tmp_path, method):
    loader = h5feed.Loader(
        h5feed.RowDataset(train.path, "y"), 200, num_workers=1, multiprocessing_context=method
    )
    os.replace(write_h5(tmp_path / "new.h5", {"x": train.x, "y": -train.y}), train.path)
    if method == "fork":
        assert next(iter(loader)).tolist() == train.y.tolist()
    else:
        with pytest.raises(h5feed.FileChangedError, match="replaced"):
            next(iter(loader))


def test_what_is_served_from_memory_is_checked_too(tmp_path):
    path = write("gzip", tmp_path / "a.h5", X)
    ds = h5feed.RowDataset(path, h5feed.Field("x", cache=True))
    append(path, None)
    with pytest.raises(h5feed.FileChangedError, match="its size went from"):
        ds[0]


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "fallback"])
def test_a_file_that_shrinks_during_reads_raises_and_sends_no_signal(tmp_path, kind):
    for attempt in range(20):
        path = write(kind, tmp_path / f"{attempt}.h5", X)
        array = h5feed.open(path)["x"]
        timer = threading.Timer(attempt / 4000, os.truncate, (path, 4100))
        timer.start()
        with pytest.raises(h5feed.FileChangedError):
            while True:
                assert np.array_equal(array[ROWS], X[ROWS])
        timer.join()


def test_a_change_of_directory_does_no_harm(train, monkeypatch, native):
    monkeypatch.chdir(train.path.parent)
    group, ds = (
        h5feed.open("train.h5", native=native),
        h5feed.RowDataset("*.h5", "y", native=native),
    )
    monkeypatch.chdir("/")
    group.close()
    assert group["y"][5] == pickle.loads(pickle.dumps(ds))[5] == 5


@pytest.mark.parametrize("flags", [{}, {"locking": False}, {"swmr": True}], ids=str)
def test_the_user_may_hold_the_file_already(train, native, flags):
    with h5py.File(train.path, **flags) as mine:
        array = h5feed.open(train.path, native=native)["y"]
        assert (array.native, array[5], mine["y"][6]) == (native, 5, 6)


@pytest.mark.parametrize("flags", [{}, {"locking": False}, {"swmr": True}, {"mode": "a"}], ids=str)
def test_the_user_may_open_the_file_afterwards(train, flags):
    array = h5feed.open(train.path)["y"]
    array[0]
    with h5py.File(train.path, **flags) as mine:
        assert mine["y"][6] == 6
        assert "mode" in flags or array[5] == 5


def test_a_fallback_holds_a_read_lock_until_it_is_closed(train):
    with h5feed.open(train.path, native=False) as group:
        assert group["y"][5] == 5
        for locking in (None, False, True, "best-effort"):
            h5py.File(train.path, locking=locking).close()
        with pytest.raises(OSError, match="unable to lock"):
            h5py.File(train.path, "a")
    assert not descriptors_of(train.path)
    h5py.File(train.path, "a").close()


def test_many_lookups_open_the_file_a_few_times_and_hold_no_lock(tmp_path, monkeypatch):
    path = write_h5(tmp_path / "a.h5", {f"a{i}": [i] for i in range(100)})
    opened, real = [], h5py.h5f.open
    monkeypatch.setattr(h5py.h5f, "open", lambda *a, **k: opened.append(a) or real(*a, **k))
    group = h5feed.open(path)
    assert [group[f"a{i}"][0] for i in range(99)] == list(range(99))
    assert [in_fork(lambda: group["a99"][0])] == [99]
    assert len(opened) < 12
    with h5py.File(path, "a") as file:
        file["more"] = np.arange(1000)
    with pytest.raises(h5feed.FileChangedError):
        group["a99"]
    assert h5feed.open(path)["more"][-1] == 999


def test_a_file_that_this_process_writes_is_read_through_h5py(train):
    with h5py.File(train.path, "a") as mine:
        y = mine["y"]
        y[5] = -5  # which HDF5 has yet to write out
        array = h5feed.open(train.path)["y"]
        assert (array.native, array[5]) == (False, -5)


def test_a_writer_in_another_process_is_named(train):
    script = "import sys, h5py; f = h5py.File(sys.argv[1], 'a'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, train.path], **pipes) as writer:
        writer.stdout.readline()
        try:
            with pytest.raises(OSError, match=r"train\.h5 is locked: another process .* writing"):
                h5feed.RowDataset(train.path, "x")
        finally:
            writer.communicate(b"\n")


def test_a_swmr_append_is_a_change(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": X}, "latest", maxshape=(None, 64), compression="gzip")
    os.utime(path, (1e9, 1e9))
    array = h5feed.open(path)["x"]
    script = """
        import sys, h5py
        with h5py.File(sys.argv[1], "a", libver="latest") as file:
            file.swmr_mode = True
            file["x"].resize(601, 0)
            file["x"][600] = 7
    """
    run_python(script, path)
    with pytest.raises(h5feed.FileChangedError):
        array[599]
