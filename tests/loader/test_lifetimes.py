"""Iterators that are abandoned, threads that outlive the main one, and state that is shared."""

import itertools
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from h5feed import BlockShuffleSampler, Loader, RowDataset
from h5feed.storage.fork import lazy
from oracle import bytes_read, numbers, run_python, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")


def test_a_short_stress_run():
    script = Path(__file__).parent.parent / "stress.py"
    assert "300 rounds" in run_python(script.read_text(), 300)


@pytest.mark.parametrize("ahead", [1, 3])
def test_batches_are_read_ahead_while_the_loop_is_away(tmp_path, native, ahead):
    row = 1 << 19  # too large to be copied from a mapping, which would not be counted
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": numbers((20, row), "u1")}), native=native)
    batches, start = iter(Loader(ds, 1, num_threads=1, prefetch_factor=ahead)), bytes_read()
    next(batches)
    for _ in range(3000):
        if bytes_read() - start >= (1 + ahead) * row:
            break
        time.sleep(0.01)
    assert (bytes_read() - start) // row == 1 + ahead


def test_gzip_is_decoded_while_python_holds_the_gil(tmp_path):
    x = numbers((8, 1 << 19), "u1")
    path = write_h5(tmp_path / "a.h5", {"x": x}, chunks=(1, x.shape[1]), compression="gzip")
    script = """
        import ctypes, os, sys, h5feed
        holding = ctypes.PyDLL(None)  # whose calls keep the GIL
        counters, text = os.open("/proc/self/io", os.O_RDONLY), ctypes.create_string_buffer(99)
        def bytes_read():
            holding.pread(counters, text, 98, ctypes.c_long(0))
            return int(text.value.split()[1])
        batches = iter(h5feed.Loader(h5feed.RowDataset(sys.argv[1]), 1, prefetch_factor=8))
        sys.setswitchinterval(1e6)
        wanted = bytes_read() + 0.95 * os.path.getsize(sys.argv[1])
        next(batches)
        print(any(holding.usleep(10_000) or bytes_read() > wanted for _ in range(3000)))
    """
    assert run_python(script, path) == "True\n"


def test_training_goes_on_after_the_main_thread_has_returned(train, native):
    script = """
        import sys, threading, h5feed
        field = h5feed.Field("x", dtype="f8")
        ds = h5feed.RowDataset(sys.argv[1], field, native=sys.argv[2] == "True")
        def train():
            threading.main_thread().join()
            print(len(list(h5feed.Loader(ds, 10))))
        threading.Thread(target=train).start()
    """
    assert run_python(script, train.path, native) == "11\n"


def test_a_fork_waits_for_an_import_in_another_thread(tmp_path):
    (tmp_path / "slow.py").write_text("import time, __main__; __main__.began.set(); time.sleep(1)")
    script = """
        import os, signal, threading
        from h5feed.storage.fork import import_late
        began = threading.Event()
        threading.Thread(target=import_late, args=["slow"]).start()
        began.wait()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(import_late("slow") is None)
        print(os.wait()[1])
    """
    assert run_python(script, cwd=tmp_path) == "0\n"


def test_reading_imports_nothing_behind_the_back_of_a_fork(train):
    script = """
        import sys, h5feed
        from h5feed.storage import fork
        fields = (h5feed.Field("x", window=[0, 3, 4], pad=0, select=[2, 0]), h5feed.Origin("file"))
        both = [h5feed.RowDataset(sys.argv[1], fields, native=native) for native in (True, False)]
        loader = h5feed.Loader(both[0] + both[1], 8, shuffle=True)
        class Finder:
            def find_spec(name, *_):
                if not fork._IMPORTING._is_owned():
                    print(name)
        sys.meta_path.insert(0, Finder)
        print(len(list(loader)), len(both[1][[1, 5]]), len(both[0][0]))
        sys.meta_path.remove(Finder)
    """
    assert run_python(script, train.path) == "26 2 2\n"


def run_out(_):
    return next(iter(()))


@pytest.mark.parametrize("workers", [0, 1])
def test_stopiteration_from_the_users_code_is_an_error(train, workers):
    ds = RowDataset(train.path, "y", transform=run_out)
    attempts = [
        lambda: ds[:8],
        lambda: list(DataLoader(ds, 8, num_workers=workers)),
        lambda: list(Loader(ds, 8, num_workers=workers)),
        lambda: list(Loader(RowDataset(train.path, "y"), 8, None, None, None, workers, run_out)),
    ]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match="StopIteration"):
            attempt()


def test_a_subset_of_a_range_is_never_expanded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (20_000_000,), "u1", chunks=(1 << 12,), fillvalue=0)
    ds = RowDataset(tmp_path / "a.h5")
    part = Subset(ConcatDataset([Subset(ds, range(5, 18_000_000)), ds]), range(0, 30_000_000, 2))
    tracemalloc.start()
    try:
        for sampler in (None, BlockShuffleSampler(part)):
            assert len(next(iter(Loader(part, 256, sampler=sampler)))) == 256
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


class Watching:
    """Notes the state of the global generator whenever it is asked for an index."""

    def __init__(self):
        self.states = set()

    def __iter__(self):
        for index in torch.randperm(100).tolist():
            self.states.add(torch.get_rng_state().numpy().tobytes())
            yield index


def test_resuming_never_moves_the_global_generator(train):
    ds = RowDataset(train.path, "y")
    batches = iter(loader := Loader(ds, 10, sampler=Watching()))
    list(itertools.islice(batches, 3))
    (resumed := Loader(ds, 10, sampler=Watching())).load_state_dict(loader.state_dict())
    expected = torch.cat(list(batches)).tolist()
    before = torch.manual_seed(7).get_state().numpy().tobytes()
    assert torch.cat(list(resumed)).tolist() == expected
    assert resumed.sampler.states == {before}


def test_a_lazy_value_is_computed_once_by_many_threads():
    calls, together = [], threading.Barrier(4)

    class Slow:
        @lazy
        def value(self):
            calls.append(time.sleep(0.05))
            return object()

    slow = Slow()
    with ThreadPoolExecutor(4) as pool:
        values = set(pool.map(lambda _: (together.wait(), slow.value)[1], range(4)))
    assert len(values) == len(calls) == 1
