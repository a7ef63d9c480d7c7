"""Abandons iterators under random garbage collection, forks and interrupts, and checks each batch.

Usage: python tests/stress.py [ROUNDS [SEED]]

The seed fixes what each round does. A crash or a wrong value fails the run, and so does a round
that takes a minute.
"""

import faulthandler
import gc
import os
import random
import signal
import sys
import tempfile
import warnings
from collections import Counter

import h5py
import numpy as np
import torch

from h5feed import Field, Loader, Origin, RowDataset

X = np.random.default_rng(0).integers(0, 9, (240, 8192), "u1")
LAYOUTS = [{}, {"chunks": (1, 8192), "compression": 1}, {"chunks": (16, 999), "compression": "lzf"}]
SIZE = 24


class Alarm:
    """A signal handler that raises `kind`, but only inside a loader's `next`."""

    kind = None

    def __call__(self, number, frame):
        while frame and not frame.f_globals["__name__"].endswith("loader.iterator"):
            frame = frame.f_back
        if frame and self.kind:
            kind, self.kind = self.kind, None
            raise kind


def datasets(folder):
    for number, layout in enumerate(LAYOUTS):
        with h5py.File(path := f"{folder}/{number}.h5", "w") as file:
            file.create_dataset("x", data=X, **layout)
        for dtype, native in [(None, True), ("f4", True), (None, False)]:
            yield RowDataset(path, (Field("x", dtype=dtype), Origin("row")), native=native)


def rows_of(batch):
    assert np.array_equal(batch[0].numpy(), X[batch[1].numpy()])
    return batch[1].tolist()


def read_in_a_child(loader):
    if (pid := os.fork()) == 0:
        status = 1
        try:
            gc.collect(1)  # which frees iterators whose threads the child does not have
            rows_of(next(iter(loader)))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


def one_round(rng, ds, alarm, counts):
    order = rng.sample(range(len(X)), len(X))
    workers = int(rng.random() < 0.02)
    loader = Loader(ds, SIZE, sampler=order, num_threads=rng.randrange(4), num_workers=workers)
    gc.set_threshold(rng.choice([1, 10, 100, 700]), rng.choice([1, 10]))
    cycle = [iter(loader)]
    cycle.append(cycle)  # so that only the garbage collector can free the iterator
    for step in range(rng.randrange(1, 6)):
        alarm.kind = rng.choice([None, KeyboardInterrupt, TimeoutError])
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-3))
        try:
            batch = next(cycle[0])
        except (KeyboardInterrupt, TimeoutError):
            counts["interrupts"] += 1
            assert loader.state_dict()["progress"]["delivered"] == step
            batch = next(cycle[0])
        alarm.kind = None
        assert rows_of(batch) == order[step * SIZE :][:SIZE]
        if rng.random() < 0.03 and not workers:
            counts["forks"] += 1
            read_in_a_child(loader)
    counts["rounds"] += 1


def stress(rounds=10_000, seed=0):
    os.environ["H5FEED_CACHE_BYTES"] = "100000"
    warnings.simplefilter("ignore")
    faulthandler.enable()
    torch.set_num_threads(1)
    rng, counts, alarm = random.Random(seed), Counter(), Alarm()
    signal.signal(signal.SIGALRM, alarm)
    with tempfile.TemporaryDirectory() as folder:
        every = list(datasets(folder))
        gc.freeze()  # or each full collection would walk all of torch
        for _ in range(rounds):
            faulthandler.dump_traceback_later(60, exit=True)
            one_round(rng, rng.choice(every), alarm, counts)
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{count} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    stress(*map(int, sys.argv[1:]))
