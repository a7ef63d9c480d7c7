"""Tells whether a loader's state was saved on the same data."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ...dataset.datasets import FileDataset


def _indices(indices: Any) -> bytes:
    """A list that is evenly spaced gives the same as its range, which is never expanded."""
    if not isinstance(indices, range):
        array = np.asarray(indices)
        if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
            return b""
        array = array.astype("<i8")
        step = int(array[1] - array[0]) if len(array) > 1 else 1
        if not step or (np.diff(array) != step).any():
            return array.tobytes()
        indices = range(int(array[0]), int(array[-1]) + step, step)
    return repr((len(indices), *indices[:2])).encode() if indices else b""


def _parts(dataset: Any, files: list[str]) -> Iterator[bytes]:
    if isinstance(dataset, FileDataset):
        files += dataset.files
        entries = dataset._plan.entries
        yield from (entries.keys.text.tobytes(), dataset.offsets.astype("<i8").tobytes())
        yield from dataset._plan.index.identity()
    elif isinstance(dataset, Subset):
        yield _indices(dataset.indices)
        yield from _parts(dataset.dataset, files)
    elif isinstance(dataset, ConcatDataset):
        yield repr(dataset.cumulative_sizes).encode()
        for each in dataset.datasets:
            yield from _parts(each, files)


def data_digest(dataset: Any) -> str:
    """It covers the names and order of the files and their keys, but not the folder they share."""
    digest, files = hashlib.sha256(), list[str]()
    for part in _parts(dataset, files):
        digest.update(len(part).to_bytes(8, "little") + part)
    files = [file.partition(":/")[2] if file[0] != os.sep else file for file in files]  # a URL
    start = len(os.path.commonpath({*map(os.path.dirname, files)} or [os.sep]).rstrip(os.sep))
    digest.update(os.fsencode("\0".join(file[start:] for file in files)))
    return digest.hexdigest()
