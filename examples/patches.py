"""Trains a small 3-D segmentation network on patches, and stitches its predictions together.

The scans are made up: each is noise with a bright ball in it, and they differ in size.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

from h5feed import Field, Loader, Origin, PatchDataset
from h5feed.transforms import RandomFlip

SIZE = (12, 12, 12)
rng = np.random.default_rng(0)


def write_scan(path: Path) -> None:
    shape = rng.integers(24, 36, 3)
    offsets = np.indices(shape) - rng.integers(8, 16, (3, 1, 1, 1))
    label = np.linalg.norm(offsets, axis=0) < 7
    with h5py.File(path, "w") as file:
        file["image"] = (label + rng.normal(0, 0.5, (1, *shape))).astype("f4")  # one channel
        file["label"] = label.astype("u1")


def choose_centers(path: Path) -> np.ndarray:
    """Half of the patches are centred on the ball, although it fills a twentieth of the scan."""
    with h5py.File(path) as file:
        label = file["label"][:]
    return np.concatenate([rng.choice(np.argwhere(label == value), 24) for value in (0, 1)])


def train(paths: list[Path]) -> nn.Module:
    flip = RandomFlip()  # one object in both fields, so that they are flipped together
    fields = Field("image", transform=flip), Field("label", dtype="i8", transform=flip)
    ds = PatchDataset(paths, fields, SIZE, centers=[choose_centers(path) for path in paths])
    model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(4):
        for images, labels in Loader(ds, batch_size=8, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model


@torch.no_grad()
def predict(model: nn.Module, path: Path, shape: tuple[int, ...]) -> torch.Tensor:
    """Adds up the scores of overlapping patches, each at its own corner."""
    ds = PatchDataset(path, ("image", Origin("corner")), SIZE, stride=8)
    scores = torch.zeros(2, *shape)
    for images, corners in Loader(ds, batch_size=8):
        for patch, (z, y, x) in zip(model(images).softmax(1), corners.tolist(), strict=True):
            scores[:, z : z + SIZE[0], y : y + SIZE[1], x : x + SIZE[2]] += patch
    return scores.argmax(0).bool()


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        *training, held_out = paths = [Path(folder, f"scan_{i}.h5") for i in range(4)]
        for path in paths:
            write_scan(path)
        with h5py.File(held_out) as file:
            truth = torch.from_numpy(file["label"][:]).bool()
        predicted = predict(train(training), held_out, truth.shape)
    print(f"Dice score: {2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()):.3f}")


if __name__ == "__main__":
    main()
