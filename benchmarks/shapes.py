"""Workloads whose samples are not plain rows: patches, trajectories, ragged and sparse rows."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import files
import peers
from h5feed import Field, Loader, PatchDataset, RowDataset
from h5feed.cli.bench.timing import Shuffle
from h5feed.transforms import Pad
from plain import Plain
from workloads import Workload, with_workers

PATCH, VOLUME, VOLUMES, PATCHES = 64, 256, 8, 4_000
STEPS = 4


def _write_volumes(path: Path, **layout: Any) -> None:
    with h5py.File(path, "w") as file:
        for i in range(VOLUMES):
            for key, dtype in (("image", "f4"), ("label", "u1")):
                values = files.noise((VOLUME,) * 3, dtype, i)
                file.create_dataset(f"case_{i}/{key}", data=values, **layout)


def _corners() -> np.ndarray:
    return np.random.default_rng(0).integers(VOLUME - PATCH + 1, size=(PATCHES, 3))


class Patches(Plain):
    def __init__(self, path: Path) -> None:
        keys = [f"case_{i}/{key}" for i in range(VOLUMES) for key in ("image", "label")]
        super().__init__(str(path), keys, PATCHES)
        self.corners = _corners().tolist()

    def boxes(self, index: int, arrays: list[Any]) -> list[Any]:
        case = index * VOLUMES // PATCHES
        box = tuple(slice(start, start + PATCH) for start in self.corners[index])
        return [array[box] for array in arrays[2 * case : 2 * case + 2]]

    def __getitem__(self, index: int) -> Any:
        return *self.boxes(index, self.arrays()), index


class Batches:
    """Calls a function on each batch of shuffled indices, with no workers."""

    def __init__(self, length: int, batch_size: int, make: Callable[[np.ndarray], Any]) -> None:
        self.batch_sampler, self.make = Shuffle(length, batch_size, as_lists=False), make

    def __iter__(self) -> Iterator[Any]:
        for indices in self.batch_sampler:
            yield [torch.from_numpy(each) for each in (*self.make(indices), indices)]


def _mapped_patches(path: Path, batch_size: int) -> Batches:
    plain = Patches(path)
    arrays = peers.mapped(path, plain.keys)

    def make(indices: np.ndarray) -> Any:
        return map(np.stack, zip(*(plain.boxes(i, arrays) for i in indices.tolist()), strict=True))

    return Batches(PATCHES, batch_size, make)


def _partial_epochs(work: Workload) -> Loader:
    return Loader(work.dataset(), batch_sampler=work.partial_epochs())


def patches(name: str, folder: Path, **layout: Any) -> Workload:
    path = files.once(folder / f"{name}.h5", partial(_write_volumes, **layout))
    centers = np.split(_corners() + PATCH // 2, VOLUMES)
    fields = ("image", "label", range(PATCHES))
    dataset = partial(PatchDataset, path, fields, (PATCH,) * 3, centers=centers, groups="case_*")
    work = Workload(path, 8, partial(Patches, path), dataset)
    work.others["Loader"] = partial(_partial_epochs, work)
    if not layout:
        work.others["memmap"] = partial(_mapped_patches, path, work.batch_size)
    return work


class Trajectories(Plain):
    def __getitem__(self, index: int) -> Any:
        (x,) = self.arrays()
        trajectory, time = divmod(index, x.shape[1] - STEPS + 1)
        return x[trajectory, time : time + STEPS], index


def trajectories(folder: Path) -> Workload:
    shape = (200, 101, 64, 64, 2)
    write = partial(files.write_rows, shape=shape, dtype="f4")
    path, length = files.once(folder / "trajectories.h5", write), 200 * (101 - STEPS + 1)
    numbers = np.zeros(shape[:2], np.int64)
    numbers[:, : 1 - STEPS] = np.arange(length).reshape(200, -1)
    fields = (Field("x", window=range(STEPS)), numbers.ravel())
    dataset = partial(RowDataset, path, fields, axis=(0, 1))
    return Workload(path, 32, partial(Trajectories, str(path), "x", length), dataset)


def _write_sequences(path: Path, count: int, by_offsets: bool) -> None:
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(20, 341, count)])
    values = files.noise((offsets[-1],), "i4", 0) + 1
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(count)
        if by_offsets:
            file["x"], file["offsets"] = values, offsets
        else:
            rows = np.fromiter(np.split(values, offsets[1:-1]), h5py.vlen_dtype("i4"))
            file.create_dataset("x", data=rows, dtype=h5py.vlen_dtype("i4"))


class ByOffsets(Plain):
    """The offsets and the labels are small, so they are kept in memory."""

    def __getitem__(self, index: int) -> Any:
        if not self._arrays:
            self._arrays[1:] = [each[:] for each in self.arrays()[1:]]
        x, y, offsets = self._arrays
        return x[offsets[index] : offsets[index + 1]], y[index]


def _padded(samples: list[Any]) -> Any:
    rows, labels = zip(*samples, strict=True)
    return pad_sequence(list(map(torch.from_numpy, rows)), True), torch.from_numpy(np.array(labels))


def sequences(by_offsets: bool, folder: Path) -> Workload:
    count, name = 700_000, "sequences-offsets.h5" if by_offsets else "sequences.h5"
    path = files.once(folder / name, partial(_write_sequences, count=count, by_offsets=by_offsets))
    plain = partial(Plain, str(path), "xy", count)
    if by_offsets:
        plain = partial(ByOffsets, str(path), ("x", "y", "offsets"), count)
    field = Field("x", offsets="offsets" if by_offsets else None, transform=Pad())
    work = Workload(path, 256, plain, partial(RowDataset, path, (field, "y")))
    work.matches = lambda got, row: np.array_equal(np.trim_zeros(np.asarray(got), "b"), row)

    def padding(workers: int) -> DataLoader[Any]:
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(plain(), batch_sampler=Shuffle(count, 256), collate_fn=_padded, **options)

    work.others = with_workers("h5py", padding) | {"Loader": partial(_partial_epochs, work)}
    return work


CELLS, GENES, EXPRESSED = 50_000, 20_000, 1_500


def write_cells(path: Path, count: int = CELLS) -> None:
    rng = np.random.default_rng(0)
    columns = np.concatenate(
        [np.sort(rng.choice(GENES, EXPRESSED, False)) for _ in range(count)], dtype="i4"
    )
    parts = files.noise(columns.shape, "f4", 0) + 1, columns, np.arange(count + 1) * EXPRESSED
    cells = pd.DataFrame({"y": np.arange(count)}, index=np.arange(count).astype(str))
    anndata.AnnData(scipy.sparse.csr_matrix(parts, (count, GENES)), cells).write_h5ad(path)


class Cells(Plain):
    """The offsets are kept in memory, and a row is two slices."""

    def __getitem__(self, index: int) -> Any:
        if not self._arrays:
            self._arrays[2:] = [self.arrays()[2][:]]
        values, columns, offsets = self._arrays
        span, row = slice(offsets[index], offsets[index + 1]), np.zeros(GENES, "f4")
        row[columns[span]] = values[span]
        return row, index


class Backed(Plain):
    """Takes a whole batch, as anndata's own loaders do."""

    def __getitem__(self, indices: np.ndarray) -> Any:
        self._arrays = self._arrays or [anndata.read_h5ad(self.path, backed="r").X]
        indices = np.sort(indices)
        return torch.from_numpy(self._arrays[0][indices].toarray()), torch.from_numpy(indices)


def cells(folder: Path) -> Workload:
    path, size = files.once(folder / "cells.h5ad", write_cells), 128
    plain = partial(Cells, str(path), ("X/data", "X/indices", "X/indptr"), CELLS)
    work = Workload(path, size, plain, partial(RowDataset, path, ("X", "obs/y")))

    def backed(workers: int) -> DataLoader[Any]:
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        order = Shuffle(CELLS, size, as_lists=False)
        return DataLoader(Backed(str(path), (), CELLS), None, sampler=order, **options)

    def in_memory() -> Batches:
        matrix = anndata.read_h5ad(path).X
        return Batches(CELLS, size, lambda indices: [matrix[indices].toarray()])

    work.others = with_workers("backed anndata", backed) | {"SciPy in memory": in_memory}
    return work


SHAPES: dict[str, Callable[[Path], Workload]] = {
    "patches": partial(patches, "volumes"),
    "patches-gzip": partial(patches, "volumes-gzip", chunks=(32,) * 3, compression="gzip"),
    "trajectories": trajectories,
    "sequences": partial(sequences, False),
    "sequences-offsets": partial(sequences, True),
    "cells": cells,
}
