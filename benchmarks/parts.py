"""What parts, episodes and a choice of sparse columns cost, each against the plain dataset."""

import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import files
import workloads
from comparison import load_pages
from h5feed import Field, Loader, RowDataset


def _rate(dataset: Any, batch_size: int) -> float:
    start = time.perf_counter()
    for _ in Loader(dataset, batch_size, shuffle=True):
        continue
    return len(dataset) / (time.perf_counter() - start)


def ratio(dataset: Any, plain: Any, batch_size: int) -> float:
    return statistics.median(
        _rate(dataset, batch_size) / _rate(plain, batch_size) for _ in range(7)
    )


def _write_10x(path: Path) -> None:
    rng, cells, expressed = np.random.default_rng(0), 10_000, 1_500
    columns = [np.sort(rng.choice(22_000, expressed, False)) for _ in range(cells)]
    with h5py.File(path, "w") as file:
        file["matrix/indices"] = np.concatenate(columns, dtype="i4")
        file["matrix/data"] = files.noise((cells * expressed,), "f4", 0) + 1
        file["matrix/indptr"], file["matrix/shape"] = (
            np.arange(cells + 1) * expressed,
            [22_000, cells],
        )
        file["matrix/features/id"] = np.arange(22_000).astype("S")


def parts(folder: Path) -> dict[str, float]:
    results = {}
    for name, size in (("table", 1024), ("thumbnail", 256)):
        load_pages(path := workloads.contiguous(name, folder).path)
        whole = RowDataset(path, ("x", "y"))
        results[f"part of {name}"] = ratio(whole.split([0.8, 0.2])[0], whole, size)

    windows = partial(RowDataset, path, Field("x", window=range(4), pad="edge"))
    results["episodes of 100 rows"] = ratio(
        windows(episodes=np.arange(len(whole)) // 100), windows(), 64
    )

    load_pages(path := files.once(folder / "10x.h5", _write_10x))
    chosen, every = (
        np.random.default_rng(1).permutation(22_000)[:16_000],
        RowDataset(path, "matrix"),
    )
    for name, options in (("select", chosen), ("columns", chosen.astype(str))):
        results[name] = ratio(RowDataset(path, Field("matrix", **{name: options})), every, 128)
    return results
