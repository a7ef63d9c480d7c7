"""Each workload is a file, and the loaders that compete on it."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import files
import peers
from h5feed import BlockShuffleSampler, Field, ItemDataset, Loader, RowDataset
from h5feed.cli.bench.timing import Shuffle, stock
from plain import Plain

Makers = dict[str, Callable[[], Any]]


@dataclass
class Workload:
    path: Path
    batch_size: int
    plain: Callable[[], Any]  # the baseline's dataset, which is the oracle too
    dataset: Callable[[], Any]
    others: Makers = field(default_factory=dict)
    only_others: bool = False  # whether they take the place of the usual readers
    uncached: bool = False
    matches: Callable[[Any, Any], bool] = np.array_equal  # a delivered sample, and the oracle's

    def makers(self) -> Makers:
        if self.only_others:
            return self.others
        return {
            **with_workers("h5py", lambda n: stock(self.plain(), self.batch_size, n)),
            "Loader": self.loader,
            **self.others,
        }

    def loader(self, **options: Any) -> Loader:
        return Loader(self.dataset(), self.batch_size, shuffle=True, **options)

    def partial_epochs(self) -> Shuffle:
        return Shuffle(len(self.plain()), self.batch_size, as_lists=False)


def with_workers(name: str, make: Callable[[int], Any]) -> Makers:
    return {f"{name}, {workers} workers": partial(make, workers) for workers in (0, 2)}


def rows(
    name: str, shape: tuple[int, ...], dtype: str, batch_size: int, folder: Path, **layout: Any
) -> Workload:
    write = partial(files.write_rows, shape=shape, dtype=dtype, **layout)
    path = files.once(folder / f"{name}.h5", write)
    plain = partial(Plain, str(path), "xy", shape[0])
    return Workload(path, batch_size, plain, partial(RowDataset, path, ("x", "y")))


CONTIGUOUS = {
    "table": ((2_000_000, 64), "f4", 1024),
    "thumbnail": ((200_000, 3, 32, 32), "u1", 256),
    "image": ((5_000, 3, 224, 224), "u1", 64),
    "volume": ((100, 128, 128, 128), "f4", 4),
}


def contiguous(name: str, folder: Path, larger: int = 1) -> Workload:
    (length, *row), dtype, size = CONTIGUOUS[name]
    stem = name if larger == 1 else f"{name}-{larger}x"
    work = rows(stem, (length * larger, *row), dtype, size, folder)
    work.others["memmap"] = lambda: peers.Indexed(peers.mapped(work.path), size)
    return work


def against_all(name: str, folder: Path) -> Workload:
    work = contiguous(name, folder)
    path, size, length = work.path, work.batch_size, len(work.plain())
    work.others |= with_workers("DataLoader", lambda n: stock(work.dataset(), size, n))
    work.others |= with_workers("h5py batched", partial(peers.h5py_batched, path, length, size))
    work.others |= {
        f"Loader with {n} threads": partial(work.loader, num_threads=n) for n in (1, 2, 4)
    }
    work.others["bare copy"] = partial(peers.bare_copy, path, size)
    if importlib.util.find_spec("tensordict"):
        work.others["tensordict"] = lambda: peers.Indexed(peers.tensordict_tensors(path), size)
    if importlib.util.find_spec("pyfive"):
        pyfive = partial(peers.Pyfive, str(path), "xy", length)
        work.others |= with_workers("pyfive", lambda n: stock(pyfive(), size, n))
    return work


def uncached(name: str, folder: Path) -> Workload:
    work = contiguous(name, folder)
    work.uncached = True
    work.others = {
        "Loader": lambda: Loader(work.dataset(), batch_sampler=work.partial_epochs()),
        "memmap": lambda: peers.Indexed(peers.mapped(work.path), 0, work.partial_epochs()),
    }
    return work


def keys(suffix: str, folder: Path) -> Workload:
    count = 50_000
    path = files.once(folder / f"keys{suffix}", partial(files.write_keys, count=count, size=256))
    dataset = partial(ItemDataset, path, (".", range(count)), keys="*")
    return Workload(path, 256, partial(peers.Keyed, path, files.key_names(count)), dataset)


def one_file_each(folder: Path) -> Workload:
    count = 2_000
    path = files.once(
        folder / "files", partial(files.write_folder, count=count, shape=(3, 128, 128))
    )
    plain = partial(peers.Files, [path / f"{i}.h5" for i in range(count)])
    return Workload(path, 64, plain, partial(ItemDataset, path, ("x", range(count))))


def windows(folder: Path) -> Workload:
    episodes, length, steps = 500, 1000, 16
    positions = length - steps + 1
    write = partial(files.write_episodes, episodes=episodes, rows=length, positions=positions)
    path = files.once(folder / "episodes.h5", write)
    dataset = partial(RowDataset, path, (Field("x", window=range(steps)), "y"), groups="ep_*")
    return Workload(path, 256, partial(peers.Windows, path, episodes, positions, steps), dataset)


def channels(folder: Path) -> Workload:
    work = rows("channels", (2_000, 20, 64, 64), "f4", 32, folder)
    work.plain = partial(peers.Channels, str(work.path), "xy", 2_000)
    fields = (Field("x", select=list(peers.Channels.CHOSEN)), "y")
    work.dataset = partial(RowDataset, work.path, fields)
    return work


def tokens(folder: Path) -> Workload:
    steps = peers.TokenWindows.STEPS
    work = rows("tokens", (100_000_000,), "i2", 256, folder)
    work.plain = partial(peers.TokenWindows, str(work.path), "xy", 100_000_000 - steps + 1)
    work.dataset = partial(RowDataset, work.path, (Field("x", window=range(steps)), "y"))
    work.others = {
        "Loader": lambda: Loader(work.dataset(), batch_sampler=work.partial_epochs()),
        "memmap": lambda: peers.token_windows(work.path, 256, work.partial_epochs()),
    }
    return work


def cast(folder: Path) -> Workload:
    work = contiguous("image", folder)
    work.plain = partial(peers.AsFloat, str(work.path), "xy", len(work.plain()))
    work.dataset = partial(RowDataset, work.path, (Field("x", dtype="f4"), "y"))
    work.others = {"NumPy": lambda: peers.Casting(peers.mapped(work.path), work.batch_size)}
    return work


# 553 MB: more than twice the chunk cache.
def chunked(name: str, folder: Path, **layout: Any) -> Workload:
    return rows(name, (20_000, 96, 96, 3), "u1", 64, folder, **layout)


def gzip_blocks(folder: Path) -> Workload:
    work = chunked("gzip-automatic", folder, chunks=True, compression="gzip")

    def blocks() -> Loader:
        dataset = work.dataset()
        return Loader(dataset, work.batch_size, sampler=BlockShuffleSampler(dataset))

    # A batch of 64 would take h5py many seconds, and its rate does not depend on the size.
    work.others = with_workers("h5py", lambda n: stock(work.plain(), 2, n))
    work.others["Loader"] = blocks
    work.others["Loader, full shuffle"] = lambda: Loader(
        work.dataset(), batch_sampler=work.partial_epochs()
    )
    return work


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    **{name: partial(against_all, name) for name in CONTIGUOUS},
    "thumbnail-10x": partial(contiguous, "thumbnail", larger=10),
    "thumbnail-uncached": partial(uncached, "thumbnail"),
    "image-uncached": partial(uncached, "image"),
    "hdf5-keys": partial(keys, ".h5"),
    "npz-members": partial(keys, ".npz"),
    "files": one_file_each,
    "windows": windows,
    "tokens": tokens,
    "cast": cast,
    "channels": channels,
    "automatic-chunks": partial(chunked, "automatic-chunks", chunks=True),
    "gzip-rows": partial(chunked, "gzip-rows", chunks=(1, 96, 96, 3), compression="gzip"),
    "gzip-automatic": gzip_blocks,
}
