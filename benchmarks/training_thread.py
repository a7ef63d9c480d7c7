"""What a batch costs the thread that trains, and what a concatenation or a single sample costs."""

import statistics
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import h5py
from torch.utils.data import ConcatDataset

import files
import workloads
from comparison import load_pages
from h5feed import Field, Loader, RowDataset
from h5feed.transforms import Normalize, RandomCrop, RandomFlip

_BATCHES = 256


def _augmented(path: Path) -> RowDataset:
    steps = [RandomCrop((32, 32), padding=4), RandomFlip(), Normalize(121, 64)]
    return RowDataset(path, (Field("x", transform=steps), "y"))


def _write_episodes(path: Path) -> None:
    with h5py.File(path, "w") as file:
        for episode in range(200):
            for key in range(8):
                file[f"ep_{episode}/{key}"] = files.noise((400, 3 + key), "f4", episode)


def _cost_of_next(dataset: RowDataset) -> dict[str, float]:
    """The loop sleeps between batches, so that the reads are done and the CPU's caches are cold."""
    batches, seconds, events = iter(Loader(dataset, 128, shuffle=True)), [], []
    for _ in range(_BATCHES):
        time.sleep(0.004)
        start = time.thread_time()
        next(batches)
        seconds.append(time.thread_time() - start)
    sys.setprofile(lambda frame, event, _: events.append(event))
    for _ in range(_BATCHES):
        next(batches)
    sys.setprofile(None)
    return {
        "microseconds": statistics.mean(seconds[8:]) * 1e6,
        "calls": events.count("call") / _BATCHES,
    }


def _seconds(function: Any, *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def training_thread(folder: Path) -> dict[str, Any]:
    path = workloads.contiguous("thumbnail", folder).path
    episodes = files.once(folder / "eight-keys.h5", _write_episodes)
    windows = {key: Field(str(key), window=range(-1, 15), pad="edge") for key in range(8)}
    load_pages(path), load_pages(episodes)
    single, indices = _augmented(path), range(0, 200_000, 20)
    return {
        "rows": _cost_of_next(RowDataset(path, ("x", "y"))),
        "transforms": _cost_of_next(_augmented(path)),
        "windows": _cost_of_next(RowDataset(episodes, windows, groups="ep_*")),
        "single_sample_microseconds": statistics.median(
            _seconds(deque, map(single.__getitem__, indices), 0) / len(indices) * 1e6
            for _ in range(5)
        ),
    }


def concatenation(folder: Path) -> dict[str, float]:
    """The speed of a `ConcatDataset` of four datasets, over that of one dataset of their files."""
    paths = [workloads.rows(f"quarter-{n}", (500_000, 64), "f4", 1, folder).path for n in range(4)]
    for path in paths:
        load_pages(path)
    dataset = partial(RowDataset, fields=("x", "y"))

    def ratio(size: int) -> float:
        one, four = (
            Loader(x, size, shuffle=True)
            for x in (dataset(paths), ConcatDataset(map(dataset, paths)))
        )
        return statistics.median(
            _seconds(deque, one, 0) / _seconds(deque, four, 0) for _ in range(7)
        )

    return {f"batches of {size}": ratio(size) for size in (128, 1024)}
