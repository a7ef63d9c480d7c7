"""Draws the picture on the page about transforms: python benchmarks/picture.py docs/show.png"""

import sys
import tempfile

import h5py
import numpy as np
import torch

from h5feed import Field, RowDataset
from h5feed.transforms import Normalize, Permute, RandomAffine, RandomFlip, RandomResizedCrop


def scene(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A sun and a house, with their mask."""
    y, x = np.mgrid[:96, :96]
    sun, house = random.integers(25, 70, 2)
    mask = np.where(np.hypot(y - 24, x - sun) < 11, 1, 0)
    mask[(abs(x - house) < 15) & (abs(y - 62) < 13)] = 2
    image = np.where((y > 68)[..., None], (80, 150, 70), (130, 180, 235))
    image[mask == 1], image[mask == 2] = (250, 210, 60), (180, 70, 50)
    return image.astype("u1"), mask.astype("u1")


with tempfile.TemporaryDirectory() as folder:
    with h5py.File(path := f"{folder}/photos.h5", "w") as file:
        random = np.random.default_rng(0)
        file["image"], file["mask"] = zip(*(scene(random) for _ in range(8)), strict=True)
    moves = [RandomAffine(20, (0, 1)), RandomResizedCrop(64, (0, 1), scale=(0.6, 1)), RandomFlip(1)]
    to_input = [Normalize([124, 116, 104], [58, 57, 57]), Permute(2, 0, 1)]
    fields = {
        "image": Field("image", transform=moves + to_input),
        "mask": Field("mask", transform=moves, interpolation="nearest"),
    }
    torch.manual_seed(1)
    RowDataset(path, fields).show([0, 1]).savefig(sys.argv[1], dpi=80)
