"""Six whole jobs on files like those of real projects, through h5feed and through h5py.

Each job splits its data, finds a mean and a standard deviation, trains for an epoch with
augmentation, validates, and writes its predictions to a file. The model is a small one.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

import files
import shapes
from h5feed import Field, Loader, Origin, PatchDataset, RowDataset
from h5feed.transforms import CenterCrop, Normalize, Permute, RandomCrop, RandomFlip


class Job(NamedTuple):
    write: Callable[[Path], None]
    # It takes the transforms of the input. A sample is input, target and index.
    fields: Callable[[list[Any]], Any]
    key: Any  # what the statistics are of
    by: str
    batch_size: int
    # For h5py: reads one sample's input and target from its open file, group and position.
    read: Callable[[Any, Any], tuple[np.ndarray, np.ndarray]]
    crop: tuple[int, ...] = ()
    channels_last: bool = False
    dataset: Callable[[Path, Any], Any] = RowDataset


def _write_demos(folder: Path) -> None:
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for i in range(100):
            file[f"data/demo_{i}/obs/image"] = files.noise((120 + i, 84, 84, 3), "u1", i)
            file[f"data/demo_{i}/actions"] = files.noise((120 + i, 7), "f8", i)


def _demos(steps: list[Any]) -> Any:
    actions = Field("actions", window=range(10), pad="edge", dtype="f4")
    return Field("obs/image", transform=steps), actions, Origin("index")


def _read_demo(group: Any, row: int) -> Any:
    actions = group["actions"][row : row + 10].astype("f4")
    return group["obs/image"][row], np.pad(actions, ((0, 10 - len(actions)), (0, 0)), "edge")


def _write_knees(folder: Path) -> None:
    for i in range(24):
        with h5py.File(folder / f"{i}.h5", "w") as file:
            file["kspace"] = files.noise((30, 320, 368), "c8", i)
            file["reconstruction"] = files.noise((30, 320, 320), "f4", i)


def _knees(steps: list[Any]) -> Any:
    return Field("reconstruction", transform=steps), "kspace", Origin("index")


def _write_scans(folder: Path) -> None:
    for i in range(10):
        with h5py.File(folder / f"{i}.h5", "w") as file:
            for key, dtype in (("image", "f4"), ("label", "u1")):
                file[key] = files.noise((160, 192 + 16 * (i % 3), 192), dtype, i)


def _scans(steps: list[Any]) -> Any:
    flips = [step for step in steps if isinstance(step, RandomFlip)]
    return Field("image", transform=steps), Field("label", transform=flips), Origin("index")


def _read_patch(group: Any, corner: tuple[int, ...]) -> Any:
    box = tuple(slice(start, start + 64) for start in corner)
    return group["image"][box], group["label"][box]


def _write_years(folder: Path) -> None:
    for year in range(5):
        with h5py.File(folder / f"{year}.nc", "w") as file:
            t = file.create_dataset("t", data=files.noise((365, 6, 90, 180), "i2", year))
            t.attrs.update(scale_factor=np.float32(0.1 + year), add_offset=np.float32(270))


def _years(steps: list[Any]) -> Any:
    return Field("t", transform=steps), Field("t", shift=1), Origin("index")


def _read_days(group: Any, row: int) -> Any:
    days = group["t"][row : row + 2].astype("f4")
    days *= group["scale"]
    days += 270
    return days[0], days[1]


COLUMNS = [f"v{i}" for i in range(0, 20, 2)]


def _write_jets(folder: Path) -> None:
    dtype = np.dtype([(f"v{i}", "f4") for i in range(20)])
    with h5py.File(folder / "jets.h5", "w") as file:
        file["tracks"] = files.noise((40_000, 40 * 20), "f4", 0).view(dtype)
        file["flavour"] = files.noise((40_000,), "i8", 0)


def _jets(steps: list[Any]) -> Any:
    tracks = Field("tracks", columns=COLUMNS, transform=steps)
    return tracks, "flavour", Origin("index")


def _read_jet(group: Any, row: int) -> Any:
    return group["tracks"][row].view("f4").reshape(40, 20)[:, ::2], group["flavour"][row]


def _cells(steps: list[Any]) -> Any:
    return Field("X", transform=steps), "obs/y", Origin("index")


def _read_cell(group: Any, row: int) -> Any:
    span, dense = slice(*group["offsets"][row : row + 2]), np.zeros(shapes.GENES, "f4")
    dense[group["X/indices"][span]] = group["X/data"][span]
    return dense, group["obs/y"][row]


JOBS = {
    "robomimic": Job(
        _write_demos,
        _demos,
        "obs/image",
        "group",
        64,
        _read_demo,
        (76, 76),
        True,
        partial(RowDataset, groups="data/demo_*"),
    ),
    "fastMRI": Job(
        _write_knees,
        _knees,
        "reconstruction",
        "file",
        4,
        lambda group, row: (group["reconstruction"][row], group["kspace"][row]),
        (256, 256),
    ),
    "patches": Job(
        _write_scans,
        _scans,
        "image",
        "file",
        8,
        _read_patch,
        dataset=partial(PatchDataset, size=(64, 64, 64), stride=32),
    ),
    "ERA5": Job(_write_years, _years, "t", "file", 16, _read_days),
    "jets": Job(_write_jets, _jets, Field("tracks", columns=COLUMNS), "sample", 512, _read_jet),
    "h5ad": Job(
        lambda folder: shapes.write_cells(folder / "cells.h5ad", 15_000),
        _cells,
        "X",
        "sample",
        128,
        _read_cell,
    ),
}


class _Group(dict[str, Any]):
    """Keeps a group's dataset objects, and its small values, as a careful user does."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __missing__(self, key: str) -> Any:
        small = {
            "scale": lambda: self["t"].attrs["scale_factor"],
            "offsets": lambda: self["X/indptr"][:],
        }
        return self.setdefault(key, small[key]() if key in small else self.group[key])


class ByHand(Dataset[Any]):
    """The same samples through h5py. Their places are given, which spares it indexing."""

    def __init__(self, job: Job, places: list[Any], moments: Any, random: bool) -> None:
        self.job, self.places, self.moments, self.random = job, places, moments, random
        self.groups: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Any:
        path, key, position = self.places[index]
        if (path, key) not in self.groups:
            self.groups[path, key] = _Group(h5py.File(path)[key or "/"])
        x, y = self.job.read(self.groups[path, key], position)
        x = torch.from_numpy(x)
        if self.moments is None:
            return x
        x = x.permute(2, 0, 1) if self.job.channels_last else x
        for axis, size in enumerate(self.job.crop, -len(self.job.crop)):
            spare = x.shape[axis] - size
            x = x.narrow(
                axis, int(torch.randint(spare + 1, ())) if self.random else spare // 2, size
            )
        if self.random and x.ndim > 1 and torch.rand(()) < 0.5:
            x = x.flip(-2)
        return x.to(torch.float32, copy=True).sub_(self.moments[0]).div_(self.moments[1]), y, index


def _learn(training: Any, validation: Any, count: int, out: Path) -> None:
    def features(x: Tensor) -> Tensor:
        return x.flatten(1)[:, :256]

    model, predictions = torch.nn.Linear(256, 1), torch.zeros(count)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for x, y, _ in training:
        optimizer.zero_grad()
        target = y.reshape(len(y), -1)[:, :1].real.float().clamp(0, 16)
        torch.nn.functional.mse_loss(model(features(x)), target).backward()
        optimizer.step()
    with torch.no_grad():
        for x, _, index in validation:
            predictions[index] = model(features(x))[:, 0]
    with h5py.File(out, "w") as file:
        file["prediction"] = predictions


def _through_h5feed(job: Job, folder: Path, out: Path) -> float:
    plain = job.dataset(folder, job.fields([]))
    training, validation = plain.split([0.8, 0.2], by=job.by)
    stats = training.statistics(job.key)
    first = [Permute(2, 0, 1)] * job.channels_last
    flips = [RandomFlip(-2)] * (job.key != "X")
    random, centre = ([kind(job.crop)] if job.crop else [] for kind in (RandomCrop, CenterCrop))
    last = [Normalize(stats.mean, stats.std)]
    training = training.with_fields(job.fields(first + random + flips + last))
    validation = validation.with_fields(job.fields(first + centre + last))
    _learn(
        Loader(training, job.batch_size, True), Loader(validation, job.batch_size), len(plain), out
    )
    return float(stats.mean)


def _sums(samples: list[Tensor]) -> Tensor:
    x = torch.stack(samples).float()
    return torch.tensor([x.numel(), x.sum(), x.square().sum()], dtype=torch.float64)


def _through_h5py(job: Job, places: Any, parts: Any, out: Path, workers: int) -> float:
    load = partial(DataLoader, batch_size=job.batch_size, num_workers=workers)
    count, total, squares = sum(
        load(Subset(ByHand(job, places, None, False), parts[0]), collate_fn=_sums)
    ).tolist()
    moments = total / count, (squares / count - (total / count) ** 2) ** 0.5
    training, validation = (
        load(Subset(ByHand(job, places, moments, random), part), shuffle=random)
        for random, part in zip((True, False), parts, strict=True)
    )
    _learn(training, validation, len(places), out)
    return moments[0]


def _write(job: Job, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    job.write(folder)


def pipelines(root: Path) -> dict[str, dict[str, float]]:
    """The median seconds of three turns. h5py gets the better of 0 and 2 workers."""
    torch.set_num_threads(1)
    results, out = {}, root / "predictions.h5"
    for name, job in JOBS.items():
        folder = files.once(root / f"job-{name}", partial(_write, job))
        plain = job.dataset(folder, job.fields([]))
        parts = [part.indices.tolist() for part in plain.split([0.8, 0.2], by=job.by)]
        by_hand = partial(_through_h5py, job, plain.locate(slice(None)), parts, out)
        runs = [
            partial(_through_h5feed, job, folder, out),
            partial(by_hand, 0),
            partial(by_hand, 2),
        ]
        seconds, means = [[], [], []], []
        for turn in range(9):
            start = time.perf_counter()
            means.append(runs[turn % 3]())
            seconds[turn % 3].append(time.perf_counter() - start)
        np.testing.assert_allclose(means, means[0], rtol=1e-4)
        ours, *theirs = map(statistics.median, seconds)
        results[name] = {"h5feed_seconds": ours, "h5py_seconds": min(theirs)}
    return results
