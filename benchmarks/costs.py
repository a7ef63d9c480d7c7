"""What is not a rate of batches: single reads, indexing, memory, waiting, and mixing."""

import ctypes
import itertools
import operator
import statistics
import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

import files
import h5feed
import workloads
from comparison import in_child, kilobytes, load_pages
from conventions import attributes
from h5feed.cli.bench import timing
from parts import parts
from pipelines import pipelines
from training_thread import concatenation, training_thread

_MILLION = 1_000_000


def _seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _single_reads(
    path: Path, indices: list[Any], for_h5py: Callable[[Any, Any], Any] = operator.getitem
) -> dict[str, float]:
    readers = {
        "h5py": partial(for_h5py, h5py.File(path)["x"]),
        "h5feed": partial(operator.getitem, h5feed.open(path)["x"]),
    }
    assert all(np.array_equal(*(read(index) for read in readers.values())) for index in indices)

    def read_all(read: Callable[[Any], Any]) -> None:
        for index in indices:
            read(index)

    times = [[_seconds(partial(read_all, read)) for read in readers.values()] for _ in range(9)]
    medians = np.median(times, axis=0) / len(indices) * 1e6
    return {f"{name}_microseconds": float(us) for name, us in zip(readers, medians, strict=True)}


def single_row(folder: Path) -> dict[str, float]:
    rows = np.random.default_rng(0).integers(2_000_000, size=50_000).tolist()
    return _single_reads(workloads.contiguous("table", folder).path, rows)


def short_slice(folder: Path) -> dict[str, float]:
    starts = np.random.default_rng(0).integers(99_000_000, size=50_000).tolist()
    return _single_reads(workloads.tokens(folder).path, [slice(i, i + 180) for i in starts])


def small_array(folder: Path) -> dict[str, float]:
    return _single_reads(workloads.rows("small", (20, 16), "f4", 1, folder).path, [()] * 50_000)


def mesh(folder: Path) -> dict[str, float]:
    """32 of 36 neighbouring rows and columns. h5py reads the box, and NumPy picks from it."""
    rng = np.random.default_rng(0)

    def near(extent: int) -> np.ndarray:
        return rng.integers(extent - 36) + np.sort(rng.choice(36, 32, replace=False))

    def from_box(array: h5py.Dataset, index: Any) -> np.ndarray:
        rows, columns = (each.ravel() for each in index)
        box = array[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return box.take(rows - rows[0], 0).take(columns - columns[0], 1)

    path = workloads.rows("map", (4000, 4000), "f4", 1, folder).path
    return _single_reads(path, [np.ix_(near(4000), near(4000)) for _ in range(3000)], from_box)


def reopening(folder: Path) -> dict[str, float]:
    """A Dataset that opens its file for each sample: one file, and then a new file each time."""
    one = workloads.contiguous("thumbnail", folder).path
    write = partial(files.write_folder, count=2_000, shape=(3, 32, 32))
    many = sorted(files.once(folder / "reopened-files", write).iterdir())
    time.sleep(0.1)  # a file that has only just been written is opened with more care

    def read(opener: Any, path: Path, keys: tuple[str, ...], row: int) -> None:
        with opener(path, "r") as file:
            for key in keys:
                file[key][row]

    results: dict[str, float] = {}
    for name, paths, keys in (("same", [one] * len(many), ("x", "y")), ("new", many, ("x",))):
        for number, path in enumerate(paths):
            for reader, opener in (("h5feed", h5feed.open), ("h5py", h5py.File)):
                seconds = _seconds(partial(read, opener, path, keys, number % 3))
                label = f"{reader}_{name}_file_microseconds"
                results[label] = results.get(label, 0) + seconds * 1e6 / len(paths)
    return results


def _million(folder: Path) -> Path:
    return files.once(folder / "million.h5", partial(files.write_keys, count=_MILLION, size=16))


def new_key(folder: Path) -> dict[str, float]:
    """Looks up and reads arrays that have not been used before, in a group of a million."""
    path, rng = _million(folder), np.random.default_rng(0)
    path.read_bytes()
    rounds = rng.choice(files.key_names(_MILLION), (5, 2000), replace=False).tolist()

    def read(opener: Callable[[Path], Any], keys: list[str]) -> float:
        group = opener(path)
        return _seconds(lambda: [group[key][()] for key in keys]) / len(keys) * 1e6

    openers = {"h5py": h5py.File, "h5feed": h5feed.open}
    times = [[in_child(partial(read, each, keys)) for each in openers.values()] for keys in rounds]
    medians = np.median(times, axis=0).tolist()
    return {f"{name}_microseconds": us for name, us in zip(openers, medians, strict=True)}


def indexing(folder: Path) -> dict[str, float]:
    count, path = _MILLION, _million(folder)
    cache = folder / "million.index"
    cache.unlink(missing_ok=True)
    start = partial(h5feed.ItemDataset, path, keys="*", index_cache=cache)
    path.read_bytes()

    def visit() -> None:
        found = []
        with h5py.File(path) as file:
            file.visititems(lambda key, x: found.append((key, x.shape, x.dtype, x.id.get_offset())))

    def held() -> float:
        tracemalloc.start()
        dataset = start()
        dataset[:2]
        return tracemalloc.get_traced_memory()[0] / count - statistics.mean(map(len, dataset.keys))

    return {
        "visititems_seconds": in_child(partial(_seconds, visit)),
        "scan_seconds": in_child(partial(_seconds, start)),
        "cached_start_seconds": in_child(partial(_seconds, start)),
        "bytes_per_key_beyond_its_name": in_child(held),
    }


def memory(folder: Path) -> dict[str, list[float]]:
    """The rise in private memory, in MB, at the middle of each epoch."""

    def epochs(work: workloads.Workload) -> list[float]:
        before, loader, rises = kilobytes("/proc/self/status", "RssAnon"), work.loader(), []
        for _ in range(6):
            for step, _ in enumerate(loader):
                if step == len(loader) // 2:
                    rises.append(
                        round((kilobytes("/proc/self/status", "RssAnon") - before) / 1024, 1)
                    )
        return rises

    works = {f"thumbnail_{n}x": workloads.contiguous("thumbnail", folder, n) for n in (1, 10)}
    return {name: in_child(partial(epochs, work)) for name, work in works.items()}


def training(folder: Path) -> dict[str, dict[str, float]]:
    """A small network learns on thumbnails, with one core for its arithmetic."""
    torch.set_num_threads(1)
    work = workloads.contiguous("thumbnail", folder)
    work.path.read_bytes()
    model = torch.nn.Sequential(torch.nn.Linear(3072, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(loader: Any) -> tuple[float, float]:
        samples, busy, start = 0, 0.0, time.perf_counter()
        for x, y in timing.limited(loader, 3, float("inf")):
            step = time.perf_counter()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x.flatten(1) / 16), y % 10).backward()
            optimizer.step()
            samples, busy = samples + len(x), busy + time.perf_counter() - step
        elapsed = time.perf_counter() - start
        return samples / elapsed, 1 - busy / elapsed

    loaders: dict[str, DataLoader[Any]] = {
        **{f"h5py, {n} workers": timing.stock(work.plain(), 256, n) for n in (0, 2)},
        "DataLoader": timing.stock(work.dataset(), 256, 0),
        "Loader": work.loader(),
    }
    runs = np.median([[train(loader) for loader in loaders.values()] for _ in range(4)][1:], axis=0)
    return {
        name: {"samples_per_second": rate, "share_waiting": waiting}
        for name, (rate, waiting) in zip(loaders, runs.tolist(), strict=True)
    }


def _spin(seconds: float, value: Any = None) -> Any:
    """Keeps a core busy in torch, which releases the GIL as real work does."""
    deadline, matrix = time.perf_counter() + seconds, torch.ones(192, 192)
    while time.perf_counter() < deadline:
        matrix @ matrix
    return value


def overlap(folder: Path) -> dict[str, float]:
    """The share of a loop's time that it waits for its loader, behind a step of 20 ms."""
    torch.set_num_threads(1)

    def waiting(loader: h5feed.Loader, step: Callable[[float], Any]) -> float:
        for _ in itertools.islice(loader, 200):
            step(0.02)
        return loader.stats().waiting

    def hold_the_gil(seconds: float) -> None:
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    plain = workloads.contiguous("thumbnail", folder)
    gzip = workloads.WORKLOADS["gzip-rows"](folder)
    gzip.path.read_bytes(), plain.path.read_bytes()
    busy = plain.loader(batch_transform=partial(_spin, 0.01))
    return {
        "batch_transform_behind_a_step_that_sleeps": waiting(busy, time.sleep),
        "batch_transform_behind_a_step_that_computes": waiting(busy, _spin),
        "gzip_behind_a_step_that_holds_the_gil": waiting(gzip.loader(), hold_the_gil),
    }


def mixing(folder: Path) -> dict[str, float]:
    """The mean number of classes in a batch of 256, with 100 classes of 1,000 rows, in order."""
    labels = np.arange(100).repeat(1000)
    with h5py.File(folder / "sorted.h5", "w") as file:
        file.create_dataset("y", data=labels, chunks=(500,), compression="gzip")
    dataset = h5feed.RowDataset(folder / "sorted.h5")
    samplers = {
        "full shuffle": RandomSampler(dataset, generator=torch.Generator().manual_seed(0)),
        **{
            f"{n} blocks": h5feed.BlockShuffleSampler(dataset, buffer_blocks=n) for n in (4, 16, 64)
        },
        "no shuffle": None,
    }
    return {
        name: statistics.mean(len(y.unique()) for y in h5feed.Loader(dataset, 256, sampler=sampler))
        for name, sampler in samplers.items()
    }


def statistics_pass(folder: Path) -> dict[str, float]:
    """The speed of `statistics` for each channel or column, over that of a bare epoch."""

    def ratio(work: workloads.Workload) -> float:
        load_pages(work.path)
        dataset, loader = work.dataset(), work.loader()
        epoch, figures = partial(deque, loader, 0), partial(dataset.statistics, "x", keep_axes=0)
        return statistics.median(_seconds(epoch) / _seconds(figures) for _ in range(7))

    return {name: ratio(workloads.contiguous(name, folder)) for name in workloads.CONTIGUOUS}


COSTS = {
    each.__name__: each
    for each in (
        *(single_row, short_slice, small_array, mesh, new_key, reopening),
        *(indexing, attributes, memory, training, overlap, mixing),
        *(statistics_pass, pipelines, training_thread, concatenation, parts),
    )
}
