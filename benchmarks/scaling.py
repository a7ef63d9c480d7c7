"""Prints the samples a second of some jobs by threads and workers, for a machine with many cores.

Usage: python benchmarks/scaling.py FOLDER
"""

import os
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from augment import JOBS
from h5feed import Loader
from h5feed.cli.bench import timing
from workloads import WORKLOADS, Workload

NAMES = ("thumbnail", "image", "gzip-rows", "augment-32", "augment-256", "jpeg")


def rate(work: Workload, workers: int = 0, **options: Any) -> str:
    options |= {"num_workers": workers, "persistent_workers": workers > 0}
    loader = Loader(work.dataset(), batch_sampler=work.partial_epochs(), **options)
    runs = [timing.run(loader, 0.7).rate for _ in range(4)]
    return f"{statistics.median(runs[1:]):,.0f}"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    counts = [n for n in (1, 3, 7, 15, 31) if n < len(os.sched_getaffinity(0))]
    for name in NAMES:
        measure = partial(rate, (WORKLOADS | JOBS)[name](folder))
        print(f"{name}: by default {measure()}")
        print("  threads:", *(f"{n}: {measure(num_threads=n)};" for n in counts))
        print("  workers:", *(f"{n + 1}: {measure(n + 1)};" for n in counts), flush=True)
        if torch.accelerator.is_available():
            print(f"  pinned, by default: {measure(pin_memory=True)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
