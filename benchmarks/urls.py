"""Random rows from a slow HTTP server, against h5py over fsspec and tensorstore. Linux only."""

import argparse
import collections
import contextlib
import json
import os
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

import files
from comparison import in_child
from h5feed import Loader, RowDataset
from h5feed.cli.bench import timing

# The shape of the array, whether each row is a gzip chunk, and the rows in a batch.
JOBS = {
    "3 KB": ((300_000, 3, 32, 32), False, 256),
    "147 KB": ((12_000, 3, 224, 224), False, 64),
    "147 KB, gzip": ((8_000, 3, 224, 224), True, 64),
    "8 MB": ((200, 8, 1024, 1024), False, 4),
}
WORKERS, FILES = 8, 50


class OverFsspec(Dataset[Any]):
    """Without a cache, which is its best setting for random rows."""

    def __init__(self, url: str, length: int) -> None:
        self.url, self.length, self.array = url, length, None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if self.array is None:
            self.array = h5py.File(fsspec.open(self.url, cache_type="none").open())["x"]
        return (self.array[index],)


def _zarr(store: str, **more: Any) -> Any:
    import tensorstore  # it cannot be forked once it has run

    context = {"http_request_concurrency": {"limit": 384}}  # as many as h5feed opens
    return tensorstore.open({"driver": "zarr", "kvstore": store, "context": context}, **more)


class Tensorstore:
    """It keeps as many rows in flight as it has connections, and at least four batches."""

    def __init__(self, url: str, size: int) -> None:
        self.array, self.size = _zarr(url).result(), size
        self.batch_sampler = timing.Shuffle(self.array.shape[0], size, seed=time.time_ns())

    def __iter__(self) -> Iterator[Any]:
        ahead: collections.deque[Any] = collections.deque()
        for rows in self.batch_sampler:
            ahead.append(self.array[rows].read())
            if len(ahead) > (max(512 // self.size, 4) if self.size > 4 else 8):
                yield (torch.from_numpy(ahead.popleft().result()),)
        yield from ((torch.from_numpy(each.result()),) for each in ahead)


class Busy:
    """A training loop that computes in Python, and so holds the GIL, beside the loader."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.batch_sampler = loader, loader.batch_sampler

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            end = time.perf_counter() + 0.02
            while time.perf_counter() < end:
                sum(range(10_000))
            yield batch


def _write(path: Path, shape: tuple[int, ...], is_gzip: bool) -> None:
    import tensorstore

    count, chunks = min(shape[0], (64 << 20) // np.prod(shape[1:])), (1, *shape[1:])
    block = np.random.default_rng(0).integers(0, 16, (count, *shape[1:]), "u1")  # gzip halves it
    metadata = {"compressor": {"id": "zlib", "level": 1} if is_gzip else None, "chunks": chunks}
    spec = {"driver": "zarr", "kvstore": f"file://{path}.zarr", "metadata": metadata}
    spec["context"] = {"file_io_sync": False}
    copy = tensorstore.open(
        spec, create=True, delete_existing=True, dtype="uint8", shape=shape
    ).result()
    options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1} if is_gzip else {}
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", shape, "u1", **options)
        for start in range(0, shape[0], len(block)):
            rows = slice(start, min(start + len(block), shape[0]))
            array[rows] = copy[rows] = block[: rows.stop - start]


def _turn(make: Callable[[], Any], seconds: float) -> float:
    timing.run(loader := make(), 1.0)
    return timing.run(loader, seconds).rate


def _ours(url: str, size: int) -> Loader:
    ds = RowDataset(url, ("x",))
    return Loader(ds, batch_sampler=timing.Shuffle(len(ds), size, seed=time.time_ns()))


def _measure(folder: Path, base: str, job: str, rounds: int, seconds: float) -> dict[str, float]:
    shape, is_gzip, size = JOBS[job]
    path = folder / f"{job.replace(' ', '').replace(',', '-')}.h5"
    if not path.exists():
        in_child(partial(_write, path, shape, is_gzip))
    url, rows = f"{base}/{path.name}", [shape[0] - 1, 0, 77]
    with h5py.File(path) as file:
        assert np.array_equal(RowDataset(url)[rows], [file["x"][each] for each in rows])
    makers = {
        # Small batches, so that all its workers have a turn within a round.
        "h5py": lambda: timing.stock(OverFsspec(url, shape[0]), min(size, 8) // 2, WORKERS),
        "tensorstore": partial(Tensorstore, f"{url}.zarr", size),
        "Loader": partial(_ours, url, size),
        "busy": lambda: Busy(_ours(url, 256)),
    }
    makers = {name: each for name, each in makers.items() if name != "busy" or size == 256}
    turns = [
        {k: in_child(partial(_turn, v, seconds)) for k, v in makers.items()} for _ in range(rounds)
    ]
    rate = {name: statistics.median(each[name] for each in turns) for name in makers}
    figures = {f"times_{name}": rate["Loader"] / rate[name] for name in ("h5py", "tensorstore")}
    if "busy" in rate:
        figures["share_with_the_gil_held"] = rate["busy"] / rate["Loader"]
    return {"samples_per_second": rate["Loader"], **figures}


def _indexing(folder: Path, base: str) -> dict[str, float]:
    for number in range(FILES):
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            file["x"], file["y"] = files.noise((500, 3, 32, 32), "u1", 0), np.arange(500)
    urls, start = [f"{base}/part{number}.h5" for number in range(FILES)], time.perf_counter()
    for url in urls:
        with fsspec.open(url, cache_type="none") as stream, h5py.File(stream) as file:
            assert len(file["x"]) == len(file["y"])
    middle = time.perf_counter()
    RowDataset(urls, ("x", "y"))
    seconds = time.perf_counter() - middle
    return {"seconds": seconds, "times_h5py": (middle - start) / seconds}


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[str]:
    source, program = Path(__file__).with_name("object_server.c"), folder / "object_server"
    subprocess.run(["cc", "-O2", "-pthread", source, "-o", program], check=True)
    with subprocess.Popen([program], cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it keeps 12 GB of files")
    parser.add_argument("--port", type=int, help="of a server of your own for that folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each reader in each round")
    options = parser.parse_args()
    os.environ["no_proxy"] = "*"
    warnings.filterwarnings("ignore", "This DataLoader will create")
    (folder := options.folder.resolve()).mkdir(exist_ok=True)
    own = contextlib.nullcontext(f"http://127.0.0.1:{options.port}")
    with own if options.port else _serving(folder) as base:
        jobs = {
            x: partial(_measure, folder, base, x, options.rounds, options.seconds) for x in JOBS
        }
        for name, job in {**jobs, "indexing": partial(_indexing, folder, base)}.items():
            print(name, json.dumps({k: round(v, 2) for k, v in job().items()}), flush=True)


if __name__ == "__main__":
    main()
