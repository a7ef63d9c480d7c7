"""The shared memory in which a loader's workers hand their batches over."""

import gc
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from h5feed import Field, ItemDataset, Loader, RowDataset
from h5feed.transforms import RandomFlip
from oracle import assert_equal, count_descriptors, numbers, run_python, write_h5

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc")

X = numbers((400, 5000), "u1")


@pytest.fixture
def path(tmp_path):
    return write_h5(tmp_path / "a.h5", {"x": X})


def blocks():
    """The file behind each shared mapping, by its range of addresses."""
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = ((each[0].split("-"), each[3:5]) for each in lines if each[1] == "rw-s")
    return {range(int(a, 16), int(b, 16)): tuple(file) for (a, b), file in spans}


def block_of(tensor):
    return next(file for span, file in blocks().items() if tensor.data_ptr() in span)


KINDS = {
    "bare": lambda path: (RowDataset(path), {}),
    "field": lambda path: (RowDataset(path, Field("x", transform=torch.clone)), {}),
    "dataset": lambda path: (RowDataset(path, transform=torch.clone), {}),
    "batch": lambda path: (RowDataset(path), {"batch_transform": torch.clone}),
    "collate": lambda path: (RowDataset(path), {"collate_fn": torch.stack}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_few_blocks_serve_all_epochs(path, kind):
    ds, options = KINDS[kind](path)
    loader, used = Loader(ds, 8, num_workers=2, persistent_workers=True, **options), set()
    for stop in (50, 3, 3, 50):
        for start, batch in zip(range(0, 8 * stop, 8), loader, strict=False):
            assert_equal(batch, X[start : start + 8])
            used.add(block_of(batch))
    assert len(used) <= 12


@pytest.mark.parametrize(("held", "made_again"), [(3, False), (12, True)])
def test_a_few_idle_blocks_are_kept_and_the_rest_are_freed(path, held, made_again):
    batches, used = iter(Loader(RowDataset(path), 4, num_workers=1, prefetch_factor=1)), set()
    for count in [held, *[1] * 70, held]:
        used.update(map(block_of, [next(batches) for _ in range(count)]))
    assert (len(used) > held + 1) == made_again


@pytest.mark.parametrize("keep", [lambda b: b, lambda b: b[1, 5:], lambda b: b.numpy()[::2].T])
def test_a_kept_batch_never_changes_and_holds_no_descriptor(path, keep):
    gc.collect()
    mapped, descriptors = len(blocks()), count_descriptors()
    loader = Loader(RowDataset(path), 4, num_workers=1, persistent_workers=True)
    kept = [keep(batch) for batch in loader]
    assert count_descriptors() < descriptors + 30
    assert len(list(loader)) == 100
    del loader
    for i, view in enumerate(kept):
        np.testing.assert_array_equal(view, keep(torch.from_numpy(X[4 * i : 4 * i + 4])))
    del kept, view
    gc.collect()
    assert len(blocks()) <= mapped


def test_keeping_a_small_result_holds_no_large_one(path):
    loader = Loader(RowDataset(path), 8, num_workers=1, batch_transform=lambda x: (x * 2.0, x + 1))
    large, small = next(iter(loader))
    assert block_of(large) != block_of(small)


def test_a_batch_never_changes_in_a_child_that_was_forked_with_it(path):
    batches = iter(Loader(RowDataset(path), 8, num_workers=1))
    batch, (receiver, sender) = next(batches), os.pipe()
    if (pid := os.fork()) == 0:
        os.read(receiver, 1)
        os._exit(not np.array_equal(batch.numpy(), X[:8]))
    del batch
    assert sum(1 for _ in batches) == 49
    os.write(sender, b".")
    assert os.waitpid(pid, 0)[1] == 0
    os.close(receiver), os.close(sender)


CONSTANT = torch.arange(9000.0)


def odd_tensors(x):
    images = x.view(8, 2, 50, 50)
    return {
        "twice": (x, x),
        "view": x[::2, 3:].T,
        "channels last": images.float().contiguous(memory_format=torch.channels_last),
        "expanded": x[:1].float().expand(4, -1),
        "pieces": [x[i].double() for i in range(8)],
        "small": [x[0, 0].bool(), x[:0], x[0, :3].bfloat16(), (x[0, :3] * 1j).conj()],
        "constant": CONSTANT,
        "gradient": torch.ones(3, requires_grad=True),
        "text": "a",
    }


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_any_result_arrives_as_it_was(path, method):
    ds = RowDataset(path, Field("x", transform=RandomFlip(p=0)))
    options = {"num_workers": 1, "multiprocessing_context": method}
    batches = list(Loader(ds, 8, sampler=range(80), batch_transform=odd_tensors, **options))
    for i, batch in enumerate(batches):
        assert_equal(batch, odd_tensors(torch.from_numpy(X[8 * i : 8 * i + 8])))
        assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)
        assert batch["gradient"].requires_grad
    torch.save(batches[0]["pieces"][0], stream := io.BytesIO())
    assert stream.tell() < 45_000


class Remembering:
    """Returns the first batch that it saw again and again."""

    first = None

    def __call__(self, x):
        self.first = x if self.first is None else self.first
        return self.first, x


def test_a_worker_may_keep_a_batch_and_send_it_again(path):
    loader = Loader(RowDataset(path), 8, num_workers=1, batch_transform=Remembering())
    for i, (first, x) in enumerate(loader):
        assert_equal([first, x], [X[:8], X[8 * i : 8 * i + 8]])


def test_batches_of_many_sizes_and_fields(tmp_path):
    arrays = {f"a{i}": numbers(int(5000 * 1.1**i), seed=i) for i in range(40)}
    path = write_h5(tmp_path / "a.h5", arrays)
    loaded = Loader(ItemDataset(path, keys="*"), 2, num_workers=2)
    assert_equal([x for batch in loaded for x in batch], list(arrays.values()))
    wide = RowDataset(write_h5(tmp_path / "b.h5", {"x": X}), ("x",) * 100)
    for i, batch in enumerate(Loader(wide, 8, sampler=range(32), num_workers=2)):
        assert_equal(batch, [X[8 * i : 8 * i + 8]] * 100)


@pytest.mark.parametrize("kind", ["bare", "field", "dataset"])
def test_dev_shm_is_not_used_for_batches(path, kind, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", None)
    ds, _ = KINDS[kind](path)
    assert_equal(torch.cat(list(Loader(ds, 133, num_workers=2))), X)


def test_a_killed_program_leaves_no_file(path, tmp_path):
    script = """
import os, signal, sys, h5feed
batches = iter(h5feed.Loader(h5feed.RowDataset(sys.argv[1]), 8, num_workers=2))
kept = [next(batches) for _ in range(5)]
names = [line.split(maxsplit=5)[5] for line in open("/proc/self/maps") if " rw-s " in line]
print([name for name in names if not name.endswith("(deleted)\\n")], flush=True)
os.killpg(0, signal.SIGKILL)
"""
    (temporary := tmp_path / "temporary").mkdir()
    options = {"env": {**os.environ, "TMPDIR": str(temporary)}, "start_new_session": True}
    result = subprocess.run([sys.executable, "-c", script, path], stdout=subprocess.PIPE, **options)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, b"[]\n")
    assert not list(temporary.iterdir())


def test_a_lack_of_shared_memory_is_a_clear_error(path):
    script = """
        import resource, sys, h5feed
        def limit(_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        ds = h5feed.RowDataset(sys.argv[1])
        try:
            list(h5feed.Loader(ds, 8, num_workers=1, worker_init_fn=limit))
        except OSError as error:
            print(error)
    """
    assert "bytes of shared memory: File too large. Lower `batch_size`" in run_python(script, path)


@pytest.mark.parametrize("workers", [0, 2])
def test_large_transformed_samples_of_an_odd_size_arrive_whole(tmp_path, workers):
    x = numbers((24, 700_001), "u1")
    ds = RowDataset(write_h5(tmp_path / "large.h5", {"x": x}), "x", transform=torch.bitwise_not)
    assert np.array_equal(torch.cat(list(Loader(ds, 12, num_workers=workers))), ~x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x[5:],
        lambda x: x.flip(0)[::2],
        lambda x: x.view(500, -1).T,
        lambda x: x[:1].expand(300_000),
        lambda x: x.bfloat16(),
        lambda x: (x * 1j).conj(),
        lambda x: torch._neg_view(x.float()),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: torch._efficientzerotensor(x.shape)[5:],
        lambda x: x.numpy()[5:],
        lambda x: x.numpy().reshape(500, -1).T,
    ],
)
def test_a_large_result_arrives_whatever_its_memory_holds(tmp_path, transform):
    x = numbers((5, 600_000), "u1")
    ds = RowDataset(write_h5(tmp_path / "large.h5", {"x": x}), Field("x", transform=transform))
    (batch,) = Loader(ds, 5)
    for got, row in zip(batch, torch.from_numpy(x), strict=True):
        assert got.equal(torch.as_tensor(transform(row)).clone())


def test_workers_never_wait_for_the_loop_to_take_their_blocks(tmp_path):
    """One that did could not be stopped, and torch would end it with a signal after five
    seconds."""
    np.save(tmp_path / "x.npy", x := np.arange(700 * 4096, dtype="f4").reshape(700, -1))
    count = multiprocessing.Value("i", 0)

    def counted(batch):
        count.value += 1
        return batch

    loader = Loader(
        RowDataset(tmp_path / "x.npy"), num_workers=1, prefetch_factor=700, batch_transform=counted
    )
    batches, deadline = iter(loader), time.monotonic() + 60
    while count.value < 700 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert count.value == 700
    assert np.array_equal(torch.cat(list(batches)), x)
