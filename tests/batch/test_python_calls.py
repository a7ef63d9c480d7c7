"""A batch takes few Python calls on the thread that trains, however much its fields do."""

import sys

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from h5feed import Field, Loader, PatchDataset, RowDataset
from h5feed.transforms import Normalize, Pad, RandomCrop, RandomFlip
from oracle import numbers, write_h5

AUGMENT = [RandomCrop((8, 8), padding=2), RandomFlip(), Normalize(121, 64)]
WINDOWS = {n: Field("x", window=range(-n, 4), pad="edge") for n in range(8)}


def concatenation(path):
    parts = [RowDataset(path, ("x", "y"), groups=f"ep{n}") for n in range(4)]
    return ConcatDataset([Subset(each, np.arange(len(each))[::-1]) for each in parts])


JOBS = {
    "rows": lambda path: RowDataset(path, ("x", "y"), groups="ep*"),
    "transforms": lambda path: RowDataset(path, (Field("x", transform=AUGMENT), "y"), groups="ep*"),
    "windows": lambda path: RowDataset(path, WINDOWS, groups="ep*"),
    "across": lambda path: RowDataset(path, WINDOWS, groups="ep*", across_files=True),
    "patches": lambda path: PatchDataset(path, "x", (2, 4), axes=(0, 2), groups="ep*"),
    "ragged": lambda path: RowDataset(
        path, Field("flat", offsets="ends", transform=Pad()), groups="ep*"
    ),
    "concatenation": concatenation,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    arrays = {"x": numbers((300, 3, 8, 8), "u1"), "y": np.arange(300), "flat": numbers(45150)}
    arrays["ends"] = np.cumsum(np.arange(301))
    episodes = {f"ep{n}/{key}": each for n in range(4) for key, each in arrays.items()}
    return write_h5(tmp_path_factory.mktemp("calls") / "a.h5", episodes)


def calls_in(function, times):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        for _ in range(times):
            function()
    finally:
        sys.setprofile(None)
    return events.count("call") / times


@pytest.mark.parametrize("job", JOBS)
def test_a_batch_takes_at_most_35_calls(path, job):
    batches = iter(Loader(JOBS[job](path), 4, shuffle=True))
    next(batches), next(batches)
    assert calls_in(batches.__next__, 256) <= 35


@pytest.mark.parametrize(("job", "most"), [("rows", 10), ("transforms", 20), ("windows", 20)])
def test_a_single_sample_takes_fewer(path, job, most):
    ds = JOBS[job](path)
    ds[0]
    assert calls_in(lambda: ds[777], 10) <= most
