import gc
import os
import pickle
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    StackDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

import h5feed
from h5feed import BlockShuffleSampler, Field, Loader, Origin, RowDataset
from h5feed.storage import limits
from oracle import assert_equal, count_descriptors, numbers, patch, run_python, write_h5


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def jitter(sample):
    return sample[0] + torch.rand(()) + random.random(), sample[1]


def backwards(samples):
    return samples[::-1]


class Eager:
    """Draws as soon as it is asked for an iterator."""

    def __iter__(self):
        return iter(torch.randperm(100).view(10, 10).tolist())


class Refilling:
    def __iter__(self):
        batch = []
        for start in range(0, 100, 10):
            batch[:] = range(start, start + 10)
            yield batch


ARGUMENTS = {
    "in order": lambda ds: {"batch_size": 10},
    "shuffled": lambda ds: {"batch_size": 10, "shuffle": True},
    "generator": lambda ds: {"batch_size": 10, "shuffle": True, "generator": seeded()},
    "drop last": lambda ds: {"batch_size": 25, "shuffle": True, "drop_last": True},
    "replacement": lambda ds: {"batch_size": 9, "sampler": RandomSampler(ds, True, 40)},
    "weighted": lambda ds: {"batch_size": 9, "sampler": WeightedRandomSampler([1] * 103, 30)},
    "distributed": lambda ds: {"batch_size": 9, "sampler": DistributedSampler(ds, 3, 1)},
    "blocks": lambda ds: {"batch_size": 9, "sampler": BlockShuffleSampler(ds, block_size=4)},
    "eager": lambda ds: {"batch_sampler": Eager()},
    "unbatched": lambda ds: {"batch_size": None, "shuffle": True},
    "own batching": lambda ds: {"batch_size": None, "sampler": BatchSampler(range(50), 7, False)},
    "collate": lambda ds: {"batch_size": 10, "shuffle": True, "collate_fn": backwards},
}


def assert_like_dataloader(ds, arguments, **more):
    def run(kind):
        torch.manual_seed(1)
        random.seed(1)
        loader = kind(ds, **arguments(ds), **more)
        epochs = [list(loader), torch.rand(1), list(loader)]
        return epochs, torch.get_rng_state(), loader.generator and loader.generator.get_state()

    assert_equal(run(Loader), run(DataLoader))


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize(
    "more",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["threads", "workers", "persistent"],
)
def test_batches_and_generators_match_a_dataloader(train, name, more):
    assert_like_dataloader(RowDataset(train.path, ("x", "y")), ARGUMENTS[name], **more)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_random_transform_draws_as_in_a_dataloader(train, workers):
    noisy = RowDataset(train.path, ("x", "y"), transform=jitter)
    ds = ConcatDataset([noisy, RowDataset(train.path, ("x", "y")), noisy])
    assert_like_dataloader(ds, ARGUMENTS["shuffled"], num_workers=workers)


def test_a_sampler_may_refill_one_list(train):
    assert_like_dataloader(RowDataset(train.path, "y"), lambda ds: {"batch_sampler": Refilling()})


@pytest.mark.parametrize(
    "field",
    [
        Field("x"),
        Field("x", window=[0, 1], pad="edge", select=0),
        Field("x", window=[0, 1], pad=-1, dtype=torch.bfloat16),
        Field("*"),
    ],
)
def test_subsets_and_concatenations_keep_the_fast_path(train, tmp_path, field, monkeypatch):
    other = write_h5(tmp_path / "other.h5", {"x": train.x[:40] + 1, "y": range(40)}, chunks=True)
    paths = [(train.path, True), (other, True), (other, False)]
    a, b, c = (RowDataset(path, (field, Origin("file")), native=native) for path, native in paths)
    ds = Subset(ConcatDataset([random_split(a, [0.5, 0.5])[0], b + c]), torch.arange(-100, 20))
    assert_like_dataloader(ds, ARGUMENTS["shuffled"])
    monkeypatch.setattr("h5feed.batch.batch.as_samples", None)
    monkeypatch.setattr("h5feed.dataset.datasets.as_sample", None)
    assert len(list(Loader(ds, 10, shuffle=True))) == 12


def test_concatenated_shapes_that_differ_come_as_a_list(train):
    ds = RowDataset(train.path, "x") + RowDataset(train.path, Field("x", select=0))
    batches = list(Loader(ds, batch_sampler=[[0, 1], [104, 2]]))
    assert_equal(batches, [[train.x[0], train.x[1]], [train.x[1, 0], train.x[2]]])


class Counting(Subset):
    def __getitems__(self, indices):
        assert threading.current_thread() is threading.main_thread()
        assert type(indices) is list
        return [sample + 1 for sample in super().__getitems__(indices)]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(25))


def test_other_datasets_are_fetched_as_a_dataloader_would(train):
    x, y = RowDataset(train.path, "x"), RowDataset(train.path, "y")
    for ds in (TensorDataset(torch.arange(30)), StackDataset(x, y), Counting(y, range(50))):
        assert_like_dataloader(ds, ARGUMENTS["shuffled"])
    assert_like_dataloader(Stream(), ARGUMENTS["in order"])


def set_transform(number):
    get_worker_info().dataset.transform = lambda y: y * 0 + number


def test_a_worker_sees_the_users_dataset(train):
    loader = Loader(RowDataset(train.path, "y"), 60, num_workers=2, worker_init_fn=set_transform)
    assert [set(batch.tolist()) for batch in loader] == [{0}, {1}]


@pytest.fixture
def images(tmp_path):
    x = numbers((256, 40_000), "u1")
    return write_h5(tmp_path / "images.h5", {"x": x}), x


@pytest.mark.parametrize("threads", [0, 1, 4])
@pytest.mark.parametrize("keep", [lambda b: b, lambda b: b[1, 5:], lambda b: b.numpy()[::2].T])
def test_a_kept_batch_or_view_never_changes(images, threads, keep):
    path, x = images
    loader = Loader(RowDataset(path), 8, num_threads=threads, prefetch_factor=1)
    kept = [keep(batch) for batch in loader]
    list(Loader(RowDataset(path), 8, shuffle=True))
    for i, view in enumerate(kept):
        np.testing.assert_array_equal(view, keep(torch.from_numpy(x[8 * i : 8 * i + 8])))


def test_buffers_are_reused(images):
    loader = Loader(RowDataset(images[0]), 8, num_threads=1)
    assert len({batch.data_ptr() for batch in loader}) <= 6


@pytest.mark.parametrize("cast", [None, "f4"])
def test_an_error_arrives_at_its_own_batch(tmp_path, native, cast):
    x = numbers((40, 500), "i4")
    path = write_h5(tmp_path / "a.h5", {"x": x}, chunks=(4, 500), fletcher32=True)
    patch(path, path.read_bytes().index(x[20].tobytes()), b"\xff")
    ds = RowDataset(path, Field("x", dtype=cast), native=native)
    batches = iter(Loader(ds, batch_sampler=[[0], [4], [21], [8], [99], [9]]))
    assert [next(batches)[0, 7] for _ in range(2)] == [x[0, 7], x[4, 7]]
    with pytest.raises(h5feed.FormatError, match=r"a\.h5"):
        next(batches)
    assert next(batches)[0, 7] == x[8, 7]
    with pytest.raises(IndexError, match="99"):
        next(batches)
    assert [batch[0, 7] for batch in batches] == [x[9, 7]]


def resources():
    return len(os.listdir("/proc/self/task")), count_descriptors()


def test_breaking_out_of_an_epoch_leaks_nothing(images, native):
    loader = Loader(RowDataset(images[0], native=native), 8, num_threads=3)
    next(iter(loader))
    gc.collect()
    gc.disable()
    try:
        before, addresses = resources(), set()
        for _ in range(50):
            for batch in loader:
                addresses.add(batch.data_ptr())
                break
        time.sleep(0.1)  # a thread that was joined stays listed for a moment
        threads, descriptors = resources()
    finally:
        gc.enable()
    assert threads <= before[0]
    assert descriptors <= before[1]
    assert len(addresses) <= 16


ENDLESS = """
import itertools, sys, h5feed
ds = h5feed.RowDataset(sys.argv[1], native=sys.argv[2] == "True")
batches = iter(h5feed.Loader(ds, 64, sampler=itertools.cycle(range(len(ds))), prefetch_factor=20))
next(batches)
print("ready", flush=True)
"""


def test_the_interpreter_exits_with_an_iterator_alive(tmp_path, native):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((256, 9999))}, compression="gzip")
    environment = {**os.environ, "H5FEED_CACHE_BYTES": "0"}
    assert run_python(ENDLESS, path, native, env=environment) == "ready\n"


def test_pin_memory_does_what_it_does_in_a_dataloader(train):
    ds = RowDataset(train.path, ("x", Field("y", dtype="f4"), Origin("row")))
    if torch.accelerator.is_available():
        batch = next(iter(Loader(ds, 8, pin_memory=True)))
        assert all(tensor.is_pinned() for tensor in batch)
    else:
        with pytest.warns(UserWarning, match="no accelerator is found"):
            batch = next(iter(Loader(ds, 8, pin_memory=True)))
    assert_equal(batch, ds[:8])


def test_a_loader_can_be_pickled_in_mid_epoch(train):
    loader = Loader(RowDataset(train.path, "y"), 50)
    batches = iter(loader)
    next(batches)
    assert len(batches) == len(loader) == 3
    assert_equal(list(pickle.loads(pickle.dumps(loader))), list(loader))


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "expected"),
    [(6, "max", 1, 6), (6, "150000", 1, 2), (12, "max", 4, 3), (2, "max", 8, 1), (64, "max", 1, 8)],
)
def test_the_default_thread_count(tmp_path, monkeypatch, cores, quota, ranks, expected):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(limits, "_cgroups", lambda controller: [tmp_path])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert limits.default_threads() == expected


def reverse(number):
    get_worker_info().dataset.indices.reverse()


def test_late_changes_to_a_dataset_take_effect(train):
    class Late(RowDataset):
        pass

    subset = Subset(RowDataset(train.path, "y"), [0, 1, 2])
    loader = Loader(subset, 3, num_workers=1, worker_init_fn=reverse)
    assert next(iter(loader)).tolist() == [2, 1, 0]
    ds = Late(train.path, "y")
    batches = iter(Loader(ds, 2))
    next(batches)
    ds.transform = torch.neg
    assert next(batches).tolist() == [-2, -3]
    Late.__getitem__ = lambda self, index: index * 10
    assert next(iter(Loader(ds, 2))).tolist() == [0, 10]
