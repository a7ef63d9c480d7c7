"""Whole training inputs: images that are cropped, flipped and normalised, or decoded from JPEG."""

import io
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image

import files
import peers
from h5feed import Field, Loader, RowDataset
from h5feed.cli.bench.timing import Run, stock
from h5feed.read.buffers import keep_temporaries
from h5feed.transforms import Normalize, Permute, RandomCrop, RandomFlip
from plain import Plain
from workloads import Workload, contiguous, rows, with_workers

MEAN = torch.tensor([123.7, 116.3, 103.5]).view(3, 1, 1)
STD = torch.tensor([58.4, 57.1, 57.4]).view(3, 1, 1)


def normalise(x: torch.Tensor) -> torch.Tensor:
    return x.float().sub_(MEAN).div_(STD)


@dataclass
class Augment:
    """What torchvision's crop, flip and normalise do to a tensor, without their checks."""

    size: int
    channels_last: bool = False
    dtype: torch.dtype = torch.float32

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = x.permute(2, 0, 1) if self.channels_last else x
        top, left = torch.randint(x.shape[-1] - self.size + 1, (2,)).tolist()
        x = x[:, top : top + self.size, left : left + self.size]
        x = x.flip(-1) if torch.rand(()) < 0.5 else x
        return normalise(x.contiguous()).to(self.dtype)

    def built_in(self) -> list[Any]:
        steps = [RandomCrop((self.size,) * 2), RandomFlip(), Normalize(MEAN, STD, self.dtype)]
        return [Permute(2, 0, 1)] * self.channels_last + steps

    def could_give(self, got: torch.Tensor, source: np.ndarray) -> bool:
        """Whether some placement and flip of the source gives this result."""
        source = source.transpose(2, 0, 1) if self.channels_last else source
        boxes = np.lib.stride_tricks.sliding_window_view(source, got.shape)[0]
        pixels = (got.float() * STD + MEAN).numpy()
        return any(
            np.abs(boxes[top, left] - each).max() < 0.8
            for each in (pixels, pixels[..., ::-1])
            for top, left in np.argwhere(np.abs(boxes[:, :, 0, 0] - each[0, 0]).max(-1) < 0.8)
        )


class Transformed(Plain):
    def __init__(self, work: Workload, transform: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(str(work.path), "xy", len(work.plain()))
        self.transform = transform

    def __getitem__(self, index: int) -> Any:
        x, y = self.arrays()
        return self.transform(torch.from_numpy(x[index])), y[index]


def limit(
    load: Callable[[], Any], transform: Callable[[Any], torch.Tensor], batch_size: int
) -> Callable[[float], Run]:
    """A process on each core transforms rows in memory into a reused batch, and delivers none."""
    source, context = load(), multiprocessing.get_context("fork")

    def serve(connection: Any) -> None:
        torch.set_num_threads(1)
        first = transform(source[0])
        slots = first.new_zeros(batch_size, *first.shape).unbind()
        while True:
            deadline, samples = connection.recv() + time.perf_counter(), 0
            while time.perf_counter() < deadline:
                chosen = torch.randint(len(source), (batch_size,)).tolist()
                for slot, row in zip(slots, chosen, strict=True):
                    slot.copy_(transform(source[row]))
                samples += batch_size
            connection.send(samples)

    pipes = [context.Pipe() for _ in os.sched_getaffinity(0)]
    for _, theirs in pipes:
        context.Process(target=serve, args=(theirs,), daemon=True).start()

    def run(seconds: float) -> Run:
        start = time.perf_counter()
        for ours, _ in pipes:
            ours.send(seconds)
        return Run(sum(ours.recv() for ours, _ in pipes), time.perf_counter() - start, 0)

    return run


def _loader(work: Workload, dataset: Callable[[], Any], workers: int, **options: Any) -> Loader:
    order, options["persistent_workers"] = work.partial_epochs(), workers > 0
    return Loader(dataset(), batch_sampler=order, num_workers=workers, **options)


def _with_field(work: Workload, transform: Any) -> Callable[[], RowDataset]:
    return partial(RowDataset, work.path, (Field("x", transform=transform), "y"))


def _against_h5py(work: Workload, transform: Any) -> None:
    keep_temporaries()  # h5feed does this for its transforms, so the peers get it too
    work.others = with_workers(
        "h5py", lambda n: stock(Transformed(work, transform), work.batch_size, n)
    )


def _on_image(transform: Any, sample: Any) -> Any:
    return transform(sample[0]), sample[1]


def augmented(augment: Augment, folder: Path) -> Workload:
    if augment.size < 32:
        work = contiguous("thumbnail", folder)
    elif augment.channels_last:
        work = rows("photo-channels-last", (4_000, 256, 256, 3), "u1", 64, folder)
    else:
        work = rows("photo", (4_000, 3, 256, 256), "u1", 64, folder)
    _against_h5py(work, augment)
    work.dataset, work.matches = _with_field(work, augment.built_in()), augment.could_give
    work.others |= with_workers("DataLoader", lambda n: stock(work.dataset(), work.batch_size, n))
    return work


def in_python(augment: Augment, folder: Path) -> Workload:
    work = augmented(augment, folder)
    by_sample = partial(RowDataset, work.path, ("x", "y"), transform=partial(_on_image, augment))
    for name, dataset in (("Field", _with_field(work, augment)), ("dataset", by_sample)):
        work.others |= with_workers(f"Loader, {name} transform", partial(_loader, work, dataset))

    def load() -> torch.Tensor:
        return torch.from_numpy(peers.mapped(work.path)[0].copy())

    work.others["limit"] = partial(limit, load, augment, work.batch_size)
    return work


def whole_batches(folder: Path) -> Workload:
    work = contiguous("thumbnail", folder)
    _against_h5py(work, normalise)
    transform = partial(_on_image, normalise)
    make = partial(_loader, work, work.dataset, batch_transform=transform)
    work.others |= {"Loader": partial(make, 0), "Loader, 2 workers": partial(make, 2)}
    work.matches = lambda got, x: torch.allclose(got, normalise(torch.from_numpy(x)))
    return work


def decode(data: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(Image.open(io.BytesIO(np.asarray(data)))))


def _write_jpegs(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        x, file["y"] = file.create_dataset("x", (count,), h5py.vlen_dtype("u1")), np.arange(count)
        for i in range(count):
            picture = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
            picture.resize((256, 256), Image.BICUBIC).save(data := io.BytesIO(), "JPEG", quality=90)
            x[i] = np.frombuffer(data.getvalue(), np.uint8)


def jpeg_file(folder: Path) -> Path:
    return files.once(folder / "jpeg.h5", partial(_write_jpegs, count=10_000))


def jpeg(folder: Path) -> Workload:
    path = jpeg_file(folder)
    work = Workload(path, 64, partial(Plain, str(path), "xy", 10_000), lambda: None)
    _against_h5py(work, decode)
    work.dataset, work.matches = _with_field(work, decode), lambda got, x: got.equal(decode(x))
    work.others["Loader"] = partial(_loader, work, work.dataset, 0)
    work.others["Loader, 2 workers"] = partial(_loader, work, work.dataset, 2)
    work.others["limit"] = partial(limit, lambda: h5py.File(path)["x"][:], decode, 64)
    return work


def bare_workers(folder: Path) -> Workload:
    work = contiguous("image", folder)
    work.others = {"Loader, 2 workers": partial(_loader, work, work.dataset, 2)}
    return work


JOBS: dict[str, Callable[[Path], Workload]] = {
    "augment-32": partial(in_python, Augment(28)),
    "augment-256": partial(in_python, Augment(224)),
    "augment-channels-last": partial(augmented, Augment(224, channels_last=True)),
    "augment-float16": partial(augmented, Augment(224, dtype=torch.float16)),
    "augment-bfloat16": partial(augmented, Augment(224, True, torch.bfloat16)),
    "batch-transform": whole_batches,
    "jpeg": jpeg,
    "workers": bare_workers,
}
