"""Runs one workload's loaders in turns, and checks what they deliver."""

import gc
import itertools
import math
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from h5feed.cli.bench import timing
from workloads import Workload

_UNCACHED_SHARE = 0.1  # of the file, for each run: too little to warm it again


def in_child(function: Callable[[], Any]) -> Any:
    """Runs a function in a process of its own, so that it leaves no memory or cache behind."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


def kilobytes(file: str, *names: str) -> int:
    lines = (line.split() for line in Path(file).read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0].rstrip(":") in names)


def _cpu_seconds() -> float:
    """Of this process and its workers."""
    stats = (
        Path(f"/proc/{child.pid}/stat").read_text() for child in multiprocessing.active_children()
    )
    ticks = sum(int(word) for stat in stats for word in stat.rpartition(")")[2].split()[11:13])
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def _peak_megabytes(make: Callable[[], Any]) -> float:
    """The rise in the machine's anonymous and shared memory, which counts workers too."""
    before = peak = kilobytes("/proc/meminfo", "AnonPages", "Shmem")
    start = due = time.perf_counter()
    for _ in timing.limited(make(), 1, math.inf):
        if (now := time.perf_counter()) > due:
            peak, due = max(peak, kilobytes("/proc/meminfo", "AnonPages", "Shmem")), now + 0.02
            if now > start + 3:
                break
    return (peak - before) / 1024


def _warm_up(name: str, loader: Any, oracle: Any, work: Workload) -> int:
    """Starts any workers, and checks some values. Returns the bytes in a sample."""
    if callable(loader):
        return 0
    for *fields, y in itertools.islice(timing.limited(loader, 0, 1), 2):
        for i, label in enumerate(y[:16].tolist()):
            if not all(map(work.matches, (field[i] for field in fields), oracle[label])):
                raise AssertionError(f"{name} gave wrong values for sample {label}")
    samples = [field[0] for field in (*fields, y)]
    return sum(len(each) if isinstance(each, str) else each.nbytes for each in samples)


def _drop_pages(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_pages(path: Path) -> None:
    """From the disk, so that the cache is the same whether or not the file was just written."""
    for each in path.iterdir() if path.is_dir() else [path]:
        _drop_pages(each)
        with open(each, "rb", buffering=0) as file:
            while file.read(16 << 20):
                continue


def compare(work: Workload, rounds: int, seconds: float, only: str | None) -> dict[str, Any]:
    makers = {name: make for name, make in work.makers().items() if re.search(only or "", name)}
    load_pages(work.path)
    oracle = work.plain()
    results: dict[str, dict[str, Any]] = {name: {} for name in makers}
    for name, make in makers.items():
        if name not in ("bare copy", "limit") and not work.uncached:
            results[name]["peak_megabytes"] = in_child(lambda make=make: _peak_megabytes(make))

    loaders: dict[str, Any] = {}
    runs: dict[str, list[timing.Run]] = {name: [] for name in makers}
    cpu = dict.fromkeys(makers, 0.0)
    size = 0
    for _, name in itertools.product(range(rounds), makers):
        if name not in loaders:
            loaders[name] = makers[name]()
            size = _warm_up(name, loaders[name], oracle, work) or size
        if work.uncached:
            _drop_pages(work.path)
        most = len(oracle) * _UNCACHED_SHARE if work.uncached else math.inf
        before, loader = _cpu_seconds(), loaders[name]
        runs[name].append(
            loader(seconds) if callable(loader) else timing.run(loader, seconds, most)
        )
        cpu[name] += _cpu_seconds() - before
        if work.uncached:  # pages that it has mapped could not be dropped
            del loaders[name], loader
            gc.collect()
    for name, result in results.items():
        gigabytes = sum(run.samples for run in runs[name]) * size / 1e9
        result |= timing.summary(runs[name]) | {"cpu_seconds_per_gigabyte": cpu[name] / gigabytes}
    return {"sample_bytes": size, "batch_size": work.batch_size, "readers": results}
