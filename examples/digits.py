"""Trains a small classifier on scikit-learn's digits, from HDF5, with h5feed and with h5py.

Each image is shifted by up to a pixel and normalised. h5feed does both while it reads.

The data is the test set of "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, 1998,
UCI Machine Learning Repository, CC BY 4.0), as scikit-learn bundles it.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

import h5feed
from h5feed.transforms import Normalize, RandomCrop

shift = RandomCrop((8, 8), padding=1)


class H5pyDigits(Dataset[tuple[torch.Tensor, np.int64]]):
    def __init__(self, file: h5py.File, normalize: Normalize) -> None:
        self.normalize = normalize
        self.images, self.labels = file["images"], file["labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, np.int64]:
        return self.normalize(shift(self.images[index])), self.labels[index]


def train(loader: DataLoader[object]) -> tuple[nn.Module, float]:
    """Returns the model, and the last epoch's mean loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(15):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
    return model, total / len(loader)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, digits = Path(folder, "digits.h5"), load_digits()
        with h5py.File(path, "w") as file:
            file["images"], file["labels"] = digits.images.astype("u1"), digits.target

        ds = h5feed.RowDataset(path, ("images", "labels"))
        training, validation = ds.split([0.8, 0.2], stratify=digits.target)
        stats = training.statistics("images")
        normalize = Normalize(stats.mean, stats.std)
        training = training.with_fields(
            (h5feed.Field("images", transform=[shift, normalize]), "labels")
        )
        validation = validation.with_fields((h5feed.Field("images", transform=normalize), "labels"))

        loader = h5feed.Loader(training, batch_size=64, shuffle=True)
        model, loss = train(loader)
        images, labels = validation[:]
        print(f"Final loss with h5feed: {loss:.3f}")
        print(
            f"Accuracy on the validation part: "
            f"{(model(images).argmax(1) == labels).float().mean():.3f}"
        )

        with h5py.File(path) as file:
            plain = Subset(H5pyDigits(file, normalize), training.indices)
            print(
                f"Final loss with h5py: "
                f"{train(DataLoader(plain, batch_size=64, shuffle=True))[1]:.3f}"
            )
        print(loader.stats())


if __name__ == "__main__":
    main()
