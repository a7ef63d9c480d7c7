"""The user's transforms may use the global generators, as they may in a `DataLoader`."""

import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from h5feed import Field, Loader, RowDataset
from h5feed.transforms import RandomFlip


def slowly(draw):
    time.sleep(0.0002)  # which lets another thread in
    return draw()


def reseeded():
    seed, draws = random.getrandbits(31), []
    for _ in range(2):
        torch.manual_seed(seed)
        draws.append(slowly(lambda: torch.rand(())))
    return draws[0] - draws[1]


def put_back():
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return slowly(lambda: torch.rand(()))


DRAWS = {
    "torch": lambda: torch.rand(()),
    "numpy": np.random.rand,
    "random": random.random,
    "reseeded": reseeded,
    "put back": put_back,
}


def run(loader, transform=lambda batch: batch):
    """Two epochs of a loop that draws from all three generators itself."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    return [
        (
            transform(batch).tolist(),
            slowly(lambda: torch.rand(())),
            np.random.rand(),
            random.random(),
        )
        for _ in range(2)
        for batch in loader
    ]


@pytest.mark.parametrize("name", DRAWS)
def test_a_run_is_that_of_a_dataloader(train, name):
    def add(x):
        return x + slowly(DRAWS[name])

    ds = RowDataset(train.path, Field("y", transform=add))
    loader = Loader(ds, 8, shuffle=True, num_threads=3)
    assert run(loader) == run(DataLoader(ds, 8, shuffle=True))
    assert "global random generator" in str(loader.stats()._remedy("transform"))
    plain = RowDataset(train.path, "y")
    assert run(Loader(plain, 8, batch_transform=add)) == run(DataLoader(plain, 8), add)


def test_other_transforms_run_ahead_although_the_loop_draws(train):
    threads, own = [], random.Random()

    def note(x):
        threads.append(threading.current_thread())
        own.seed(1)
        return RandomFlip()(x) + own.random()

    ds = RowDataset(train.path, Field("x", transform=note))
    run(Loader(ds, 8, batch_transform=lambda batch: batch + torch.rand(())))
    assert len(threads) == 2 * 103
    assert threads.count(threading.current_thread()) == 2 * 8  # the first batch of each epoch


@pytest.mark.parametrize("draw", [reseeded, np.random.rand, np.random.randn, random.random])
def test_a_transform_that_draws_only_later_is_moved_to_the_loop(train, draw):
    threads = {}

    def late(y):
        threads[int(y)] = threading.current_thread()
        change = slowly(draw) if y >= 40 else 0
        return y + change if draw is reseeded else y  # its two draws cancel if they are aligned

    batches = list(Loader(RowDataset(train.path, Field("y", transform=late)), 4, num_threads=2))
    assert torch.cat(batches).tolist() == list(range(103))
    assert threads[102] is threading.current_thread() is not threads[4]


def test_the_threads_use_the_loops_device(train, monkeypatch):
    device = threading.local()
    device.index = 3
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: device.index)
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda n: setattr(device, "index", n)
    )
    loader = Loader(RowDataset(train.path, "y"), 8, batch_transform=lambda _: device.index)
    assert set(loader) == {3}
