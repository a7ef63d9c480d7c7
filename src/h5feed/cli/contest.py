"""Shuffled loading of one file's rows, through h5feed and through h5py or NumPy."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from ..dataset.datasets import RowDataset
from ..dataset.memory import TORCH_DTYPES
from ..errors import FormatError, H5FeedError, where
from ..formats.detect import Container
from ..layout import advice
from ..layout.dtypes import same_values
from ..layout.layout import Layout
from ..loader.loader import Loader
from .survey import survey
from .timing import Plain, Shuffle, limited, run, stock, summary

_ROUNDS = 3
_SECONDS = 0.8
_MOST_KEYS = 4
_BATCH_BYTES = 8 << 20
_BATCH_SECONDS = 0.1  # for the baseline, on files where one row takes it long


def write_demo(path: str) -> None:
    random = np.random.default_rng(0)
    with h5py.File(path, "x") as file:
        file["x"] = random.integers(0, 256, (50_000, 3, 32, 32), np.uint8)
        file["y"] = random.integers(0, 10, 50_000)


def _has_rows(layout: Layout | FormatError) -> bool:
    if isinstance(layout, FormatError) or layout.encoding.problem:
        return False
    return (
        bool(layout.shape and layout.nbytes)
        and layout.encoding.dtype.newbyteorder("=") in TORCH_DTYPES
    )


def _choose(container: Container) -> list[str]:
    """The largest array of numbers, and a few beside it that have as many rows."""
    arrays: dict[str, Any] = {k: each for k, each in survey(container).items() if _has_rows(each)}
    if not arrays:
        raise ValueError(f"{where(container.path)} has no rows of numbers. See `h5feed inspect`.")
    keys = sorted(arrays, key=lambda key: -arrays[key].nbytes)
    kinds = [(os.path.dirname(key), arrays[key].shape[0]) for key in keys]
    return [key for key, kind in zip(keys, kinds, strict=True) if kind == kinds[0]][:_MOST_KEYS]


class _Swapping(Plain):
    """torch refuses the other byte order."""

    def __getitem__(self, index: int) -> Any:
        return [each.astype(each.dtype.newbyteorder("=")) for each in super().__getitem__(index)]


def _batch_size(plain: Plain, row_bytes: int) -> int:
    plain[0]
    start = time.perf_counter()
    plain[len(plain) // 2]
    fitting = min(_BATCH_BYTES / row_bytes, _BATCH_SECONDS / (time.perf_counter() - start), 256)
    return 1 << int(math.log2(max(fitting, 1)))


def _check(loader: Any, plain: Plain, name: str) -> None:
    """Also starts the loader's workers."""
    (batch,) = limited(loader, 0, 1)
    rows = loader.batch_sampler.latest.tolist()
    for got, expected in zip(batch, zip(*map(plain.__getitem__, rows), strict=True), strict=True):
        if not same_values(got.numpy(), np.stack(expected).view(got.numpy().dtype)):
            raise H5FeedError(
                f"{where(plain.path)}: {name} gave wrong values. Run `h5feed verify`."
            )


def bench(
    path: str, keys: Sequence[str], batch_size: int | None, show: Callable[[str, float], None]
) -> dict[str, Any]:
    """`show` is told what is running, and the share that is done."""
    container = Container(path)
    keys = list(keys) or _choose(container)
    ds = RowDataset(path, tuple(keys))
    with container.open() as source:
        layouts: list[Any] = [source.layout(key) for key in keys]
    for key, layout in zip(keys, layouts, strict=True):
        if not layout or not _has_rows(layout):
            raise ValueError(
                f"{where(path, key)} has no rows of numbers to time. Name another key."
            )
    row_bytes = sum(layout.nbytes for layout in layouts) // len(ds)
    kind = Plain if all(layout.encoding.dtype.isnative for layout in layouts) else _Swapping
    oracle, baseline = kind(path, keys, len(ds)), "h5py" if container.format == "hdf5" else "NumPy"
    size = min(batch_size or _batch_size(oracle, row_bytes), len(ds))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create|The given NumPy array")
        loaders: dict[tuple[str, int], Any] = {}
        for workers in (0, 2):
            loaders[f"{baseline} + DataLoader", workers] = stock(
                kind(path, keys, len(ds)), size, workers
            )
        loaders |= {
            ("h5feed + DataLoader", workers): stock(ds, size, workers) for workers in (0, 2)
        }
        loaders["h5feed.Loader", 0] = Loader(ds, batch_sampler=Shuffle(len(ds), size, False))
        runs: dict[Any, list[Any]] = {name: [] for name in loaders}
        for step, name in enumerate([*loaders] * (1 + _ROUNDS)):
            show(name[0], step / len(loaders) / (1 + _ROUNDS))
            if step < len(loaders):
                _check(loaders[name], oracle, name[0])
            else:
                runs[name].append(run(loaders[name], _SECONDS))

    results: list[dict[str, Any]] = [
        {"reader": reader, "workers": workers, **summary(each)}
        for (reader, workers), each in runs.items()
    ]
    best = max(each["samples_per_second"] for each in results[:2])
    remedies = (advice.remedy(layout.encoding, layout.shape) for layout in layouts)
    return {
        "file": path,
        "keys": keys,
        "rows": len(ds),
        "row_bytes": row_bytes,
        "batch_size": size,
        "baseline": baseline,
        "results": [{**each, "speedup": each["samples_per_second"] / best} for each in results],
        "advice": list(dict.fromkeys(filter(None, remedies))),
    }
