"""Trains a cell-type classifier straight from h5ad files, whose counts are sparse matrices.

The cells are made up: each of four types expresses its own set of marker genes more strongly.
"""

import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import nn

from h5feed import Field, Loader, RowDataset

TYPES, GENES, MARKERS = ["B", "monocyte", "NK", "T"], 2_000, 25
rng = np.random.default_rng(0)


def write_donor(path: Path, cells: int) -> None:
    types = rng.integers(len(TYPES), size=cells)
    rates = np.where(np.arange(GENES) // MARKERS == types[:, None], 0.8, 0.05)
    obs = pd.DataFrame({"cell_type": types}, index=[f"cell_{i}" for i in range(cells)])
    anndata.AnnData(scipy.sparse.csr_matrix(rng.poisson(rates)), obs).write_h5ad(path)


def log_counts(batch: list[torch.Tensor]) -> list[torch.Tensor]:
    counts, types = batch
    return [counts.log1p(), types]


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            write_donor(Path(folder, f"donor_{number}.h5ad"), 500)

        # Each row is made dense as it is read. Only the first 1,000 genes are kept.
        ds = RowDataset(folder, (Field("X", select=np.s_[:1000], dtype="f4"), "obs/cell_type"))
        training, held_out = ds.split([0.75, 0.25], by="file")
        model = nn.Linear(1000, len(TYPES))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(3):
            for x, types in Loader(
                training, batch_size=128, shuffle=True, batch_transform=log_counts
            ):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), types).backward()
                optimizer.step()

        x, types = log_counts(held_out[:])
    print(f"Accuracy on another donor: {(model(x).argmax(1) == types).float().mean():.3f}")


if __name__ == "__main__":
    main()
