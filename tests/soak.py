"""Loads epoch after epoch with fresh workers, checks every sample, and watches for growth.

Usage: python tests/soak.py [MINUTES]
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader

from h5feed import Field, Loader, RowDataset
from oracle import numbers, write_h5


def usage():
    """Private megabytes, descriptors and threads, once idle threads have left."""
    time.sleep(1.5)
    private = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) // 1024
    return private, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def soak(folder, minutes):
    x = numbers((2000, 3, 32, 32), "u1")
    arrays = {"x": x, "y": np.arange(len(x))}
    plain = write_h5(folder / "plain.h5", arrays)
    gzip = write_h5(folder / "gzip.h5", arrays, compression="gzip")
    np.savez_compressed(folder / "deflated.npz", **arrays)
    ds = ConcatDataset(
        [
            RowDataset([plain, gzip, folder / "deflated.npz"], ("x", "y")),
            RowDataset(gzip, (Field("x", cache=True), "y")),
            RowDataset(plain, ("x", "y"), native=False),
        ]
    )
    loaders = [
        Loader(ds, 128, shuffle=True, num_workers=2),
        DataLoader(ds.datasets[0], 128, shuffle=True, num_workers=2),
        Loader(ds, 128, shuffle=True),
    ]
    start, history, samples = time.monotonic(), [], 0
    for epoch, loader in enumerate(itertools.cycle(loaders), 1):
        seen = torch.zeros(len(x), dtype=torch.int64)
        for images, labels in loader:
            assert np.array_equal(images, x[labels])
            seen += labels.bincount(minlength=len(x))
        assert (seen == len(loader.dataset) // len(x)).all()
        samples += len(loader.dataset)
        if loader is loaders[-1] and time.monotonic() - start > (len(history) + 1) * minutes * 4:
            history.append(usage())
            print(f"{epoch} epochs, {samples:,} samples; MB, descriptors, threads: {history[-1]}")
            if len(history) == 15:
                return history


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        _, settled, *_, last = soak(Path(name), float(sys.argv[1]) if sys.argv[1:] else 15)
    sys.exit(last[0] > settled[0] + 10 or last[1] > settled[1] or last[2] > settled[2])
