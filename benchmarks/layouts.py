"""Workloads on the layouts that people's files come in: codecs, virtual datasets and text."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch.utils.data import DataLoader, Dataset

import files
from h5feed import BlockShuffleSampler, Field, Loader, RowDataset
from h5feed.cli.bench.timing import stock
from plain import Plain
from workloads import Workload, chunked, with_workers

ROW = (96, 96, 3)
TRACK_COLUMNS = [[f"v{i}" for i in numbers] for numbers in (range(18), range(18, 23), [23])]
SLICE = 1000


def virtual(folder: Path) -> Workload:
    count, rows = 300, 600
    write = partial(files.write_virtual, count=count, shape=(rows, 3, 32, 32))
    parts = files.once(folder / "virtual", write)
    plain = partial(Plain, str(parts / "all.h5"), "xy", count * rows)
    return Workload(parts, 256, plain, partial(RowDataset, parts / "all.h5", ("x", "y")))


class Jets(Plain):
    """Takes a row, or the slice that is a whole batch. It is read once, and split into fields."""

    def __getitem__(self, index: Any) -> Any:
        x, y = self.arrays()
        tracks = x[index]
        fields = [structured_to_unstructured(tracks[names], copy=True) for names in TRACK_COLUMNS]
        return *fields, y[index]


class Slices:
    """Runs of rows in a random order, as slices for h5py and as lists for h5feed."""

    def __init__(self, length: int, as_lists: bool) -> None:
        self.length, self.as_lists = length, as_lists

    def __iter__(self) -> Iterator[Any]:
        for start in (np.random.permutation(self.length // SLICE) * SLICE).tolist():
            stop = start + SLICE
            yield list(range(start, stop)) if self.as_lists else slice(start, stop)


def jets(folder: Path) -> Workload:
    count, rows = 8, 20_000
    write = partial(files.write_jets, count=count, jets=rows, chunks=(100, 40), **hdf5plugin.LZ4())
    parts = files.once(folder / "jets", write)
    fields = (*(Field("x", columns=names) for names in TRACK_COLUMNS), "y")
    plain = partial(Jets, str(parts / "all.h5"), "xy", count * rows)
    work = Workload(parts, SLICE, plain, partial(RowDataset, parts / "all.h5", fields))

    def sliced(workers: int) -> DataLoader[Any]:
        order = Slices(count * rows, as_lists=False)
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(plain(), None, sampler=order, **options)

    work.others = with_workers("h5py", sliced)
    order = Slices(count * rows, as_lists=True)
    work.others["Loader"] = lambda: Loader(work.dataset(), batch_sampler=order)
    return work


class Named(Dataset[Any]):
    """Rows of many files, which stay open."""

    def __init__(self, folder: Path, count: int, rows: int) -> None:
        self.folder, self.count, self.rows = folder, count, rows
        self.arrays: list[Any] = []

    def __len__(self) -> int:
        return self.count * self.rows

    def __getitem__(self, index: int) -> Any:
        if not self.arrays:
            opened = (h5py.File(self.folder / f"{i}.h5") for i in range(self.count))
            self.arrays = [(file["x"], file["name"].asstr(), file["y"]) for file in opened]
        number, row = divmod(index, self.rows)
        return [array[row] for array in self.arrays[number]]


def text(folder: Path) -> Workload:
    count, rows = 300, 600
    write = partial(files.write_named, count=count, shape=(rows, 3, 32, 32))
    path = files.once(folder / "named", write)
    dataset = partial(RowDataset, path, ("x", "name", "y"))
    return Workload(path, 256, partial(Named, path, count, rows), dataset)


class Channels(Plain):
    """One read of a row, split into three fields."""

    def __getitem__(self, index: int) -> Any:
        x, y = self.arrays()
        return *torch.from_numpy(x[index]).unbind(-1), y[index]


def fallback(
    name: str, folder: Path, split: bool = False, blocks: bool = False, **layout: Any
) -> Workload:
    """Scale-offset, which the core does not decode. Both sides get the same sampler and workers."""
    work = chunked(name, folder, scaleoffset=0, **layout)
    if split:
        fields = (*(Field("x", select=(..., channel)) for channel in range(3)), "y")
        work.plain = partial(Channels, str(work.path), "xy", len(work.plain()))
        work.dataset = partial(RowDataset, work.path, fields)

    def make(loader: Any, dataset: Callable[[], Any], workers: int) -> Any:
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        if blocks:
            sampler = BlockShuffleSampler(work.dataset())
            return loader(dataset(), work.batch_size, sampler=sampler, **options)
        if loader is DataLoader:
            return stock(dataset(), work.batch_size, workers)
        return loader(dataset(), batch_sampler=work.partial_epochs(), **options)

    work.others = with_workers("h5py", partial(make, DataLoader, work.plain))
    work.others |= with_workers("Loader", partial(make, Loader, work.dataset))
    work.others["Loader"] = work.others.pop("Loader, 0 workers")
    return work


_CODECS = {
    "zstd": hdf5plugin.Zstd(),
    "blosc": hdf5plugin.Blosc("lz4"),
    "lz4": hdf5plugin.LZ4(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
}
LAYOUTS: dict[str, Callable[[Path], Workload]] = {
    **{
        f"{name}-rows": partial(chunked, f"{name}-rows", chunks=(1, *ROW), **codec)
        for name, codec in _CODECS.items()
    },
    "virtual": virtual,
    "jets": jets,
    "text": text,
    "fallback": partial(fallback, "scale-offset", chunks=(1, *ROW)),
    "fallback-three-fields": partial(fallback, "scale-offset", split=True, chunks=(1, *ROW)),
    "fallback-blocks": partial(fallback, "scale-offset-16", blocks=True, chunks=(16, *ROW)),
}
