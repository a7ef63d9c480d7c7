"""Random rows of a file that is larger than memory, against h5py and against fio. Linux only."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from torch.utils.data import DataLoader

from comparison import in_child
from h5feed import Loader, RowDataset
from h5feed.cli.bench import timing
from h5feed.storage.limits import memory_for_caching
from plain import Plain

# The bytes in a row, the rows in a batch, and fio's requests in flight.
JOBS = {"3 KB": (3072, 256, 128), "147 KB": (150_528, 64, 32), "8 MB": (8 << 20, 4, 4)}
_BLOCK = 64 << 20


def _reshape(file: h5py.File, size: int, row: int) -> int:
    """Describes the same bytes as rows of another length, which spares writing them again."""
    file.pop("x", None)
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    array = file.create_dataset("x", (size // row, row), "u1", dcpl=options, fill_time="never")
    return int(array.id.get_offset())


def _write(path: Path, size: int) -> None:
    with h5py.File(path, "w") as file:
        start = _reshape(file, size, _BLOCK)
    noise = np.random.default_rng(0).bytes(_BLOCK + size // _BLOCK)
    with open(path, "r+b", buffering=0) as file:
        file.seek(start)
        for number in range(size // _BLOCK):
            file.write(memoryview(noise)[number : number + _BLOCK])
        os.fsync(file.fileno())


def _busy_seconds() -> float:
    """Of the whole machine, because the kernel's own threads evict pages."""
    ticks = list(map(int, Path("/proc/stat").read_text().split()[1:8]))
    return (sum(ticks) - ticks[3] - ticks[4]) / os.sysconf("SC_CLK_TCK")


def _fio(path: Path, row: int, depth: int, seconds: float) -> float:
    options = "--name=x --rw=randread --direct=1 --ioengine=libaio --invalidate=0 --readonly"
    command = ["fio", *options.split(), "--norandommap", "--output-format=json", "--time_based"]
    command += [
        f"--filename={path}",
        f"--bs={row}",
        f"--iodepth={depth}",
        f"--runtime={seconds:.0f}",
    ]
    command += [f"--randseed={time.time_ns()}"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(report["jobs"][0]["read"]["iops"])


def _turn(make: Callable[[], Any], seconds: float) -> tuple[float, float]:
    """Samples a second, and the seconds of CPU for each."""
    timing.run(loader := make(), 0.2)
    before = _busy_seconds()
    run = timing.run(loader, seconds)
    return run.rate, (_busy_seconds() - before) / run.samples


def _measure(path: Path, size: int, job: str, rounds: int, seconds: float) -> dict[str, float]:
    row, batch, depth = JOBS[job]
    with h5py.File(path, "r+") as file:
        _reshape(file, size, row)
    ours, plain = RowDataset(path, ("x",)), Plain(str(path), ["x"], size // row)
    rows = np.random.default_rng(1).integers(0, len(ours), 8).tolist()
    with h5py.File(path) as file:
        assert np.array_equal(ours[rows][0], [file["x"][each] for each in rows])

    def make(kind: Any, dataset: Any, workers: int) -> Any:
        """Each turn has an order of its own, or it would find the rows of the last one cached."""
        order = timing.Shuffle(len(dataset), batch, seed=time.time_ns())
        return kind(
            dataset, batch_sampler=order, num_workers=workers, persistent_workers=workers > 0
        )

    makers = {
        "h5py": partial(make, DataLoader, plain, 2),
        "Loader": partial(make, Loader, ours, 0),
        "DataLoader": partial(make, DataLoader, ours, 2),
    }
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in makers}
    limits = []
    for _ in range(rounds):
        limits.append(_fio(path, row, depth, seconds))
        for name, maker in makers.items():
            turns[name].append(in_child(partial(_turn, maker, seconds)))
    rate, cpu = ({k: statistics.median(x[i] for x in v) for k, v in turns.items()} for i in (0, 1))
    ours.close()
    return {
        "fio_gigabytes_per_second": statistics.median(limits) * row / 1e9,
        "loader_times_fio": rate["Loader"] / statistics.median(limits),
        "loader_times_h5py": rate["Loader"] / rate["h5py"],
        "loader_cpu_times_h5py": cpu["Loader"] / cpu["h5py"],
        "dataloader_times_h5py": rate["DataLoader"] / rate["h5py"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each reader in each round")
    options = parser.parse_args()
    size = int(1.5 * memory_for_caching()) // _BLOCK * _BLOCK
    print(f"This needs {size / 1e9:.0f} GB in {options.folder}, and removes its file.", flush=True)
    if shutil.disk_usage(options.folder).free < 1.05 * size or not shutil.which("fio"):
        sys.exit("Free that much space, and install fio.")
    path = options.folder / f"beyond-memory-{os.getpid()}.h5"
    try:
        _write(path, size)
        with open(path, "rb", buffering=0) as file:  # which leaves its end in the page cache
            while file.read(_BLOCK):
                continue
        for job in JOBS:
            figures = _measure(path, size, job, options.rounds, options.seconds)
            print(job, json.dumps({k: round(v, 2) for k, v in figures.items()}), flush=True)
    finally:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
