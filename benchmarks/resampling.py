"""Jobs that resize, rotate and join, each against h5py with the same work done in torch."""

import io
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

import files
from augment import MEAN, STD, jpeg_file, normalise
from h5feed import Field, Loader, RowDataset, Stack
from h5feed.cli.bench.timing import stock
from h5feed.transforms import (
    Normalize,
    Permute,
    RandomAffine,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRot90,
    Resize,
)
from plain import Plain
from workloads import Workload, rows, with_workers


class ByHand(Plain):
    """`make` gets the open arrays and the index, and gives the sample without its label."""

    def __init__(self, path: Path, keys: list[str], make: Callable[..., Any]) -> None:
        with h5py.File(path) as file:
            super().__init__(str(path), keys, len(file["y"]))
        self.make = make

    def __getitem__(self, index: int) -> Any:
        return *self.make(*self.arrays(), index), index


def _write(shapes: dict[str, tuple[tuple[int, ...], str]], count: int, path: Path) -> None:
    with h5py.File(path, "w") as file:
        for seed, (key, (shape, dtype)) in enumerate(shapes.items()):
            file[key] = files.noise((count, *shape), dtype, seed)
        file["y"] = np.arange(count)


def _is_alike(ours: Tensor, theirs: Tensor) -> bool:
    """The draws differ, so only the form is compared here. The tests compare the values."""
    return (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and bool(ours.isfinite().all())


def _job(
    path: Path, keys: list[str], make: Callable[..., Any], fields: tuple[Any, ...], size: int
) -> Workload:
    work = Workload(
        path, size, partial(ByHand, path, keys, make), partial(RowDataset, path, (*fields, "y"))
    )
    work.others = with_workers("h5py", lambda n: stock(work.plain(), size, n))
    work.only_others, work.matches = True, _is_alike
    _add(work, "Loader", fields)
    return work


def _add(work: Workload, name: str, fields: tuple[Any, ...], workers: int = 0) -> None:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    work.others[name] = lambda: Loader(
        RowDataset(work.path, (*fields, "y")), batch_sampler=work.partial_epochs(), **options
    )


def _resized_crop(x: Any) -> Tensor:
    """What torchvision does to an image with its channels last, whose uint8 loops are its
    fastest."""
    x = torch.as_tensor(x)
    for area, ratio, top, left in torch.rand(10, 4).tolist():
        area, ratio = x.shape[0] * x.shape[1] * (0.08 + 0.92 * area), 0.75 * (16 / 9) ** ratio
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= x.shape[0] and width <= x.shape[1]:
            x = x[int(top * (x.shape[0] - height + 1)) :, int(left * (x.shape[1] - width + 1)) :][
                :height, :width
            ]
            break
    x = functional.interpolate(
        x.contiguous()[None].permute(0, 3, 1, 2), 224, mode="bilinear", antialias=True
    )[0]
    return normalise((x.flip(-1) if torch.rand(()) < 0.5 else x).contiguous())


_IMAGENET = [RandomResizedCrop(224, (0, 1)), Permute(2, 0, 1), RandomFlip(), Normalize(MEAN, STD)]


def resized_crops(folder: Path) -> Workload:
    path = rows("photo-channels-last", (4_000, 256, 256, 3), "u1", 64, folder).path
    work = _job(
        path, ["x"], lambda x, i: [_resized_crop(x[i])], (Field("x", transform=_IMAGENET),), 64
    )
    _add(work, "Loader, in Python, 2 workers", (Field("x", transform=_resized_crop),), 2)
    return work


def _decode(data: Any) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(data)))


def decoded_crops(folder: Path) -> Workload:
    fields = (Field("x", dtype=bytes, transform=[_decode, *_IMAGENET]),)
    work = _job(jpeg_file(folder), ["x"], lambda x, i: [_resized_crop(_decode(x[i]))], fields, 64)
    _add(work, "Loader, 2 workers", fields, 2)
    return work


def _rotated(image: Any, mask: Any, index: int) -> list[Tensor]:
    turns, angle, zoom = torch.rand(3).tolist()
    cos, sin = (f(math.radians(40 * angle - 20)) / (0.8 + 0.4 * zoom) for f in (math.cos, math.sin))
    grid = functional.affine_grid(
        torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]]), [1, 1, 256, 256], False
    )
    results = []
    for array, warp, resize in (
        (image, "bilinear", "bilinear"),
        (mask, "nearest", "nearest-exact"),
    ):
        x = torch.from_numpy(array[index]).rot90(int(4 * turns))
        y = functional.grid_sample(x[None, None].float(), grid, warp, align_corners=False)
        results.append(
            functional.interpolate(y, 224, mode=resize, antialias=array is image)[0, 0].to(x.dtype)
        )
    return results


def segmentation(folder: Path) -> Workload:
    shapes = {"image": ((256, 256), "f4"), "mask": ((256, 256), "u1")}
    path = files.once(folder / "slices.h5", partial(_write, shapes, 2_000))
    steps = [RandomRot90(), RandomAffine(20, scale=(0.8, 1.2)), Resize((224, 224))]
    fields = (
        Field("image", transform=steps, interpolation="linear"),
        Field("mask", transform=steps, interpolation="nearest"),
    )
    return _job(path, list(shapes), _rotated, fields, 32)


def _pair(coarse: Any, fine: Any, index: int) -> list[Tensor]:
    top, left, turns, flips = (torch.rand(4) * torch.tensor([49, 49, 4, 2])).int().tolist()
    boxes = (
        array[index, :, n * top : n * (top + 48), n * left : n * (left + 48)]
        for array, n in ((coarse, 1), (fine, 4))
    )
    return [
        (x.flip(-1) if flips else x).rot90(turns, (1, 2)) / 255
        for x in map(torch.from_numpy, boxes)
    ]


def super_resolution(folder: Path) -> Workload:
    shapes = {"coarse": ((3, 96, 96), "u1"), "fine": ((3, 384, 384), "u1")}
    path = files.once(folder / "pairs.h5", partial(_write, shapes, 1_500))
    steps = [RandomCrop((48, 48)), RandomFlip(), RandomRot90(), Normalize(0, 255)]
    fields = Field("coarse", transform=steps), Field("fine", transform=steps, resolution=4)
    return _job(path, list(shapes), _pair, fields, 32)


def stacks(axis: int, folder: Path) -> Workload:
    shapes = dict.fromkeys("abcd", ((128, 128), "f4"))
    path = files.once(folder / "variables.h5", partial(_write, shapes, 2_500))

    def make(*given: Any) -> list[Tensor]:
        return [torch.from_numpy(np.stack([array[given[-1]] for array in given[:-1]], axis))]

    work = _job(path, list(shapes), make, (Stack(list(shapes), axis),), 32)
    # The fields that are read apart have two axes, and nothing to be compared with.
    work.matches = lambda ours, theirs: ours.ndim < 3 or torch.equal(ours, theirs)
    _add(work, "Loader, the fields apart", tuple(shapes))
    return work


RESAMPLING: dict[str, Callable[[Path], Workload]] = {
    "resized-crops": resized_crops,
    "decoded-crops": decoded_crops,
    "segmentation": segmentation,
    "super-resolution": super_resolution,
    "stack-first": partial(stacks, 0),
    "stack-last": partial(stacks, -1),
}
