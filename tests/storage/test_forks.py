import itertools
import os
import signal
import threading

import numpy as np
import pytest

import h5feed
from h5feed.read import buffers
from oracle import in_fork, numbers, run_python, write_h5

X = numbers((400, 2000))
ROWS = np.random.default_rng(0).integers(0, 400, 250)


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("H5FEED_CACHE_BYTES", "500000")
    gzip = write_h5(tmp_path / "gzip.h5", {"x": X}, chunks=(8, 2000), compression=1)
    return [(write_h5(tmp_path / "plain.h5", {"x": X}), True), (gzip, True), (gzip, False)]


def all_right(arrays, rows=ROWS):
    return all(np.array_equal(array[rows], X[rows]) for array in arrays)


def test_two_hundred_forks_while_threads_and_loaders_read(paths):
    arrays = [h5feed.open(path, native=native)["x"] for path, native in paths]
    datasets = [h5feed.RowDataset(path, native=native) for path, native in paths]
    endless = [iter(h5feed.Loader(ds, batch_sampler=itertools.repeat(ROWS[:9]))) for ds in datasets]
    stop, results = threading.Event(), []

    def read(array):
        while not stop.wait(0.002):
            results.append(all_right([array], ROWS[:20]))

    threads = [threading.Thread(target=read, args=(array,)) for array in arrays]
    for thread in threads:
        thread.start()
    try:
        for _ in range(200):
            results += [np.array_equal(next(batches), X[ROWS[:9]]) for batches in endless]
            assert in_fork(lambda: all_right(arrays, ROWS[:9]) and all_right(arrays[:1]))
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert all(results)


def test_a_fork_while_another_thread_prepares_its_first_read(train, monkeypatch):
    array, inside, forked = h5feed.open(train.path)["x"], threading.Event(), threading.Event()
    budget = buffers.cache_budget

    def pausing():
        if threading.current_thread() is thread:
            inside.set()
            forked.wait()
        return budget()

    thread = threading.Thread(target=array.read, args=([2, 1],))
    monkeypatch.setattr(buffers, "cache_budget", pausing)
    thread.start()
    try:
        assert inside.wait(60)
        assert np.array_equal(in_fork(lambda: array[[2, 1]]), train.x[[2, 1]])
    finally:
        forked.set()
        thread.join()


def test_a_fork_in_a_forked_child(paths):
    arrays = [h5feed.open(path, native=native)["x"] for path, native in paths]

    def descend(depth):
        return all_right(arrays) and (not depth or in_fork(lambda: descend(depth - 1)))

    assert descend(3)
    assert all_right(arrays)


def test_a_child_may_close_every_descriptor_first(train):
    array = h5feed.open(train.path)["y"]
    array[0]

    def child():
        for number in os.listdir("/dev/fd"):
            if os.path.exists(f"/dev/fd/{number}") and os.path.samefile(
                f"/dev/fd/{number}", train.path
            ):
                os.dup2(os.open(os.devnull, os.O_RDONLY), int(number))
        return array[5]

    assert in_fork(child) == 5


def test_an_inherited_iterator_says_so_and_a_new_one_works(train, native):
    loader = h5feed.Loader(h5feed.RowDataset(train.path, "y", native=native), 10)
    held = [iter(loader)]
    next(held[0])

    def child():
        with pytest.raises(RuntimeError, match="does not survive a fork"):
            next(held.pop())
        return len(list(loader))

    assert in_fork(child) == 11
    assert len(list(held[0])) == 10


def die(sample):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_reported_and_the_dataset_lives_on(train):
    ds = h5feed.RowDataset(train.path, h5feed.Field("y", cache=True), transform=die)
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(h5feed.Loader(ds, 10, num_workers=1))
    ds.transform = None
    assert next(iter(h5feed.Loader(ds, 200, num_workers=1))).tolist() == train.y.tolist()


TRACED = """
import os, sys, threading, tracemalloc, h5feed
array, stop = h5feed.open(sys.argv[1])["x"], threading.Event()
def read():
    while not stop.is_set():
        array[...]
tracemalloc.start()
thread = threading.Thread(target=read)
thread.start()
for _ in range(10):
    if os.fork() == 0:
        os._exit(int(array[...].sum() != 0))
    assert os.wait()[1] == 0
stop.set()
thread.join()
print("done")
"""


def test_a_fork_under_tracemalloc_while_threads_inflate(tmp_path):
    x = np.zeros((256, 4096), "u1")
    path = write_h5(tmp_path / "a.h5", {"x": x}, chunks=(1, 4096), compression=1)
    environment = {**os.environ, "H5FEED_CACHE_BYTES": "0"}
    assert run_python(TRACED, path, env=environment) == "done\n"
