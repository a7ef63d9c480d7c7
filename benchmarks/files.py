"""Writes the benchmark's files. Each sample's label is its own number, so it can be checked."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

_BLOCK_BYTES = 64 << 20


def once(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        write(unfinished)
        unfinished.rename(path)
    return path


def _values(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """Sixteen levels of noise, which gzip halves."""
    return np.random.default_rng(seed).integers(0, 16, shape, np.uint8).astype(dtype, copy=False)


def write_rows(path: Path, shape: tuple[int, ...], dtype: str, **layout: Any) -> None:
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", shape, dtype, **layout)
        chunk = x.chunks[0] if x.chunks else 1
        step = max(_BLOCK_BYTES // (math.prod(shape[1:]) * x.dtype.itemsize) // chunk, 1) * chunk
        for start in range(0, len(x), step):
            x[start : start + step] = _values((min(step, len(x) - start), *shape[1:]), dtype, start)
        file["y"] = np.arange(len(x))


def key_names(count: int) -> list[str]:
    return [f"sample_{i}" for i in range(count)]


def write_keys(path: Path, count: int, size: int) -> None:
    arrays = dict(zip(key_names(count), _values((count, size), "f4", 0), strict=True))
    if path.suffix == ".npz":
        return np.savez(path, **arrays)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_folder(path: Path, count: int, shape: tuple[int, ...]) -> None:
    path.mkdir(exist_ok=True)
    for i in range(count):
        with h5py.File(path / f"{i}.h5", "w") as file:
            file["x"] = _values(shape, "u1", i)


def write_episodes(path: Path, episodes: int, rows: int, positions: int) -> None:
    with h5py.File(path, "w") as file:
        for i in range(episodes):
            file[f"ep_{i}/x"] = _values((rows, 256), "f4", i)
            file[f"ep_{i}/y"] = np.arange(rows) + i * positions
