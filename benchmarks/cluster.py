"""Workloads on cluster storage. `run.py --slow` preloads latency.c, which simulates it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py

import files
import workloads
from h5feed import ItemDataset, Loader
from h5feed.cli.bench.timing import stock
from workloads import Workload

WORKERS = 8


def restart_with_latency(folder: Path) -> None:
    library = folder / "latency.so"
    if str(library) not in os.environ.get("LD_PRELOAD", ""):
        source = Path(__file__).with_name("latency.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "LD_PRELOAD": str(library)})


def _slowly(path: Path) -> Path:
    """Another name for the same file, under which it is slow."""
    link = path.parent / "slow"
    if not link.exists():
        link.symlink_to(".")
    return link / path.name


def slow(make: Callable[[Path], Workload], folder: Path) -> Workload:
    path = make(folder).path
    work = make(_slowly(path).parent)
    work.path, size = path, work.batch_size
    work.others = {
        # Small batches, so that all workers have a turn within a round.
        f"h5py, {WORKERS} workers": lambda: stock(work.plain(), 16, WORKERS),
        "Loader": lambda: Loader(work.dataset(), batch_sampler=work.partial_epochs()),
        "DataLoader, 2 workers": lambda: stock(work.dataset(), size, 2),
    }
    work.only_others = True
    return work


def slow_indexing(folder: Path) -> dict[str, float]:
    write = partial(files.write_folder, count=1_200, shape=(3, 32, 32))
    paths = sorted(_slowly(files.once(folder / "small-files", write)).iterdir())
    start = time.perf_counter()
    for path in paths:
        with h5py.File(path) as file:
            file["x"].id.get_offset()
    middle = time.perf_counter()
    ItemDataset(paths, "x")
    return {"h5py_seconds": middle - start, "h5feed_seconds": time.perf_counter() - middle}


SLOW: dict[str, Callable[[Path], Workload]] = {
    "slow-thumbnail": partial(slow, partial(workloads.contiguous, "thumbnail")),
    "slow-image": partial(slow, partial(workloads.contiguous, "image")),
    "slow-gzip": partial(slow, workloads.WORKLOADS["gzip-rows"]),
}
SLOW_COSTS: dict[str, Callable[[Path], Any]] = {"slow-indexing": slow_indexing}
