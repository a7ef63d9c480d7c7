"""Trains a small 3-D segmentation network on patches, and stitches its predictions together.

The scans are made up: each is noise with a bright ball in it, and they differ in size.
"""

import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import nn

from h5feed import Field, Loader, Origin, PatchDataset
from h5feed.transforms import Normalize, RandomFlip

SIZE = (12, 12, 12)
rng = np.random.default_rng(0)


def write_scan(path: Path) -> None:
    shape = rng.integers(24, 36, 3)
    offsets = np.indices(shape) - rng.integers(8, 16, (3, 1, 1, 1))
    label = np.linalg.norm(offsets, axis=0) < 7
    with h5py.File(path, "w") as file:
        file["image"] = (label + rng.normal(0, 0.5, (1, *shape))).astype("f4")  # one channel
        file["label"] = label.astype("u1")


def train(part: Any) -> tuple[nn.Module, Normalize]:
    stats, flip = part.statistics("image"), RandomFlip()
    normalize = Normalize(stats.mean, stats.std)
    # One flip object is in both fields, so that they are flipped together.
    ds = part.with_fields(
        (Field("image", transform=[flip, normalize]), Field("label", dtype="i8", transform=flip))
    )
    model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(6):
        for images, labels in Loader(ds, batch_size=8, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model, normalize


@torch.no_grad()
def predict(
    model: nn.Module, normalize: Normalize, part: Any, shape: tuple[int, ...]
) -> torch.Tensor:
    """Adds up the scores of overlapping patches, each at its own corner."""
    ds = part.with_fields((Field("image", transform=normalize), Origin("corner")))
    scores = torch.zeros(2, *shape)
    for images, corners in Loader(ds, batch_size=8):
        for patch, (z, y, x) in zip(model(images).softmax(1), corners.tolist(), strict=True):
            scores[:, z : z + SIZE[0], y : y + SIZE[1], x : x + SIZE[2]] += patch
    return scores.argmax(0).bool()


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            write_scan(Path(folder, f"scan_{number}.h5"))
        ds = PatchDataset(folder, ("image", "label"), SIZE, stride=8)
        training, held_out = ds.split([0.75, 0.25], by="file")
        with h5py.File(held_out.locate(0)[0]) as file:
            truth = torch.from_numpy(file["label"][:]).bool()
        predicted = predict(*train(training), held_out, truth.shape)
    print(f"Dice score: {2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()):.3f}")


if __name__ == "__main__":
    main()
