"""The other ways to load the same samples, each tuned as a careful user would."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from h5feed.cli.bench.timing import Run, Shuffle
from plain import Plain


class SortedBatches(Plain):
    """One sorted index list for each batch."""

    def __getitem__(self, indices: Any) -> Any:
        return [torch.from_numpy(array[np.sort(indices)]) for array in self.arrays()]


def h5py_batched(path: Path, length: int, batch_size: int, workers: int) -> DataLoader[Any]:
    order = Shuffle(length, batch_size, as_lists=False)
    dataset = SortedBatches(str(path), "xy", length)
    return DataLoader(
        dataset, None, sampler=order, num_workers=workers, persistent_workers=workers > 0
    )


class Pyfive(Plain):
    def __getitem__(self, index: int) -> Any:
        if not self._arrays:
            import pyfive

            file = pyfive.File(self.path)
            self._arrays = [file[key] for key in self.keys]
        return [np.array(array[index]) for array in self._arrays]


class Keyed(Dataset[Any]):
    """One look-up for each sample, in a file that each worker opens once."""

    def __init__(self, path: Path, keys: list[str]) -> None:
        self.path, self.keys, self.file = path, keys, None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        if self.file is None:
            self.file = np.load(self.path) if self.path.suffix == ".npz" else h5py.File(self.path)
        return self.file[self.keys[index]][()], index


class Files(Dataset[Any]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        with h5py.File(self.paths[index]) as file:
            return file["x"][()], index


class Windows(Dataset[Any]):
    """One slice for each sample, from episodes of one length."""

    def __init__(self, path: Path, episodes: int, positions: int, steps: int) -> None:
        self.path, self.episodes, self.positions, self.steps = path, episodes, positions, steps
        self.arrays: list[Any] = []

    def __len__(self) -> int:
        return self.episodes * self.positions

    def __getitem__(self, index: int) -> Any:
        if not self.arrays:
            file = h5py.File(self.path)
            self.arrays = [(file[f"ep_{i}/x"], file[f"ep_{i}/y"]) for i in range(self.episodes)]
        episode, row = divmod(index, self.positions)
        x, y = self.arrays[episode]
        return x[row : row + self.steps], y[row]


class Channels(Plain):
    CHOSEN = (1, 4, 11)

    def __getitem__(self, index: int) -> Any:
        x, y = self.arrays()
        return x[index, list(self.CHOSEN)], y[index]


class TokenWindows(Plain):
    """One slice of a flat array for each sample."""

    STEPS = 1024

    def __getitem__(self, index: int) -> Any:
        x, y = self.arrays()
        return x[index : index + self.STEPS], y[index]


class AsFloat(Plain):
    def __getitem__(self, index: int) -> Any:
        x, y = self.arrays()
        return x[index].astype(np.float32), y[index]


def mapped(path: Path, keys: Sequence[str] = "xy") -> list[np.ndarray]:
    """Plain arrays over a mapping, which spares each index the cost of `np.memmap`'s subclass."""
    with h5py.File(path) as file:
        places = [(file[k].dtype, "r", file[k].id.get_offset(), file[k].shape) for k in keys]
    return [np.asarray(np.memmap(path, *place)) for place in places]


class Indexed:
    """One fancy index for each batch, with no workers. Without a `Shuffle`, whole epochs."""

    def __init__(self, arrays: list[Any], batch_size: int, order: Shuffle | None = None) -> None:
        self.arrays, self.batch_size, self.batch_sampler = arrays, batch_size, order

    def _epoch(self) -> Iterator[np.ndarray]:
        order = torch.randperm(len(self.arrays[0])).numpy()
        return (order[i : i + self.batch_size] for i in range(0, len(order), self.batch_size))

    def __iter__(self) -> Iterator[Any]:
        for rows in self.batch_sampler or self._epoch():
            if isinstance(self.arrays[0], torch.Tensor):
                yield [array[torch.from_numpy(rows)] for array in self.arrays]
            else:
                yield [torch.from_numpy(array[rows]) for array in self.arrays]


def token_windows(path: Path, batch_size: int, order: Shuffle) -> Indexed:
    """A sliding view makes a batch of windows one fancy index."""
    x, y = mapped(path)
    return Indexed(
        [np.lib.stride_tricks.sliding_window_view(x, TokenWindows.STEPS), y], batch_size, order
    )


class Casting(Indexed):
    """Casts each row from the mapping straight into a reused float32 batch."""

    def __iter__(self) -> Iterator[Any]:
        x, y = self.arrays
        out = np.empty((self.batch_size, *x.shape[1:]), np.float32)
        for rows in self._epoch():
            for slot, row in enumerate(rows.tolist()):
                out[slot] = x[row]
            yield torch.from_numpy(out[: len(rows)]), torch.from_numpy(y[rows])


def tensordict_tensors(path: Path) -> list[Any]:
    """Converts the file, if that has not been done."""
    from tensordict import MemoryMappedTensor

    tensors = []
    for key, array in zip("xy", mapped(path), strict=True):
        copy = path.with_suffix(f".{key}.memmap")
        if not copy.exists():
            array.tofile(copy)
        dtype = torch.from_numpy(array[:1].copy()).dtype
        tensors.append(MemoryMappedTensor.from_filename(copy, dtype, array.shape))
    return tensors


def bare_copy(path: Path, batch_size: int) -> Callable[[float], Run]:
    """The limit: every core copies shuffled rows into a buffer of its own, and delivers nothing."""
    arrays, cores = mapped(path), len(os.sched_getaffinity(0))
    shares = np.array_split(np.random.default_rng(0).permutation(len(arrays[0])), cores)

    def copy(share: np.ndarray, deadline: float) -> int:
        buffers, samples = [np.empty_like(array[:batch_size]) for array in arrays], 0
        while time.perf_counter() < deadline:
            for start in range(0, len(share) - batch_size + 1, batch_size):
                for array, buffer in zip(arrays, buffers, strict=True):
                    array.take(share[start : start + batch_size], 0, buffer, "clip")
                samples += batch_size
        return samples

    def run(seconds: float) -> Run:
        start = time.perf_counter()
        with ThreadPoolExecutor(cores) as pool:
            samples = sum(pool.map(copy, shares, [start + seconds] * cores))
        return Run(samples, time.perf_counter() - start, 0)

    return run
