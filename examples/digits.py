"""Trains a small classifier on scikit-learn's digits, from HDF5, with h5feed and with h5py.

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
from torch.utils.data import DataLoader, Dataset

import h5feed


class H5pyDigits(Dataset[tuple[np.ndarray, np.int64]]):
    def __init__(self, file: h5py.File) -> None:
        self.images, self.labels = file["images"], file["labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int64]:
        return self.images[index].astype("f4"), self.labels[index]


def train(loader: DataLoader[object]) -> list[float]:
    """Returns each epoch's mean loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(5):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images / 16), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(loader))
    return losses


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, digits = Path(folder, "digits.h5"), load_digits()
        with h5py.File(path, "w") as file:
            file["images"], file["labels"] = digits.images.astype("u1"), digits.target

        ds = h5feed.RowDataset(path, (h5feed.Field("images", dtype="f4"), "labels"))
        print("h5feed", *train(h5feed.Loader(ds, batch_size=64, shuffle=True)))
        with h5py.File(path) as file:
            print("h5py  ", *train(DataLoader(H5pyDigits(file), batch_size=64, shuffle=True)))


if __name__ == "__main__":
    main()
