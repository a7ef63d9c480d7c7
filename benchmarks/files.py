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


def noise(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    """Sixteen levels of noise, which gzip halves."""
    return np.random.default_rng(seed).integers(0, 16, shape, np.uint8).astype(dtype, copy=False)


def write_rows(path: Path, shape: tuple[int, ...], dtype: str, **layout: Any) -> None:
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", shape, dtype, **layout)
        chunk = x.chunks[0] if x.chunks else 1
        step = max(_BLOCK_BYTES // (math.prod(shape[1:]) * x.dtype.itemsize) // chunk, 1) * chunk
        for start in range(0, len(x), step):
            x[start : start + step] = noise((min(step, len(x) - start), *shape[1:]), dtype, start)
        file["y"] = np.arange(len(x))


def key_names(count: int) -> list[str]:
    return [f"sample_{i}" for i in range(count)]


def write_keys(path: Path, count: int, size: int) -> None:
    arrays = dict(zip(key_names(count), noise((count, size), "f4", 0), strict=True))
    if path.suffix == ".npz":
        return np.savez(path, **arrays)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_folder(path: Path, count: int, shape: tuple[int, ...]) -> None:
    path.mkdir(exist_ok=True)
    for i in range(count):
        with h5py.File(path / f"{i}.h5", "w") as file:
            file["x"] = noise(shape, "u1", i)


def write_episodes(path: Path, episodes: int, rows: int, positions: int) -> None:
    with h5py.File(path, "w") as file:
        for i in range(episodes):
            file[f"ep_{i}/x"] = noise((rows, 256), "f4", i)
            file[f"ep_{i}/y"] = np.arange(rows) + i * positions


def _write_parts(
    folder: Path, count: int, part: Callable[[int], np.ndarray], **layout: Any
) -> None:
    """Writes the parts of "x" to a file each, and "all.h5", where a virtual dataset joins them."""
    folder.mkdir(exist_ok=True)
    rows, *row = part(0).shape
    joined = h5py.VirtualLayout((count * rows, *row), part(0).dtype)
    for i in range(count):
        with h5py.File(folder / f"{i}.h5", "w") as file:
            file.create_dataset("x", data=part(i), **layout)
        joined[i * rows : (i + 1) * rows] = h5py.VirtualSource(f"{i}.h5", "x", (rows, *row))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", joined)
        file["y"] = np.arange(count * rows)


def write_virtual(folder: Path, count: int, shape: tuple[int, ...]) -> None:
    _write_parts(folder, count, lambda i: noise(shape, "u1", i))


def write_jets(folder: Path, count: int, jets: int, **layout: Any) -> None:
    """Each jet has 40 tracks, and each track is a compound of 24 numbers."""
    dtype = np.dtype([(f"v{i}", "f4") for i in range(24)])
    _write_parts(folder, count, lambda i: noise((jets, 40 * 24), "f4", i).view(dtype), **layout)


def write_named(path: Path, count: int, shape: tuple[int, ...]) -> None:
    """Files of rows, with a name for each row."""
    path.mkdir(exist_ok=True)
    for i in range(count):
        rows = np.arange(shape[0]) + i * shape[0]
        with h5py.File(path / f"{i}.h5", "w") as file:
            file["x"], file["y"] = noise(shape, "u1", i), rows
            file["name"] = [f"sample-{row}" for row in rows]
