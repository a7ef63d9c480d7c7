"""The datasets of a `ConcatDataset` are read as one, whatever they are like."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

from h5feed import Field, ItemDataset, Loader, Origin, PatchDataset, RowDataset
from oracle import assert_equal, numbers, write_h5


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    arrays = {
        "x": numbers((9, 4)),
        "long": numbers(30, "i2"),
        "a": numbers(4),
        "b": numbers(4, ">f4", 1),
    }
    path, index = write_h5(tmp_path_factory.mktemp("parts") / "a.h5", arrays), Origin("index")
    return [
        RowDataset(path, ("x", index)),
        RowDataset(path, (Field("x", transform=torch.neg), index), native=False),
        RowDataset(path, (Field("long", window=range(4), dtype="f4"), index), stride=3),
        PatchDataset(path, (Field("long", dtype="f4"), index), 4),
        ItemDataset(path, (".", index), keys=["a", "b"]),
    ]


def nested(draw, datasets, depth):
    if not depth:
        return draw(st.sampled_from(datasets))
    ds = ConcatDataset([nested(draw, datasets, depth - 1) for _ in range(draw(st.integers(1, 3)))])
    ranges = st.builds(lambda cut: range(len(ds))[cut], st.slices(len(ds)))
    lists = st.lists(st.integers(-len(ds), len(ds) - 1)) if len(ds) else st.just([])
    return draw(st.just(ds) | st.builds(Subset, st.just(ds), ranges | lists))


@given(st.data(), st.integers(1, 3))
def test_any_nesting_of_any_kinds_gives_a_dataloaders_batches(datasets, data, depth):
    ds = nested(data.draw, datasets, depth)
    assert_equal(list(Loader(ds, 7)), list(DataLoader(ds, 7)))


def test_an_index_outside_an_inner_part_names_that_part(datasets):
    ds = ConcatDataset([datasets[0], Subset(Subset(datasets[0], [1, 2]), np.array([0, 5]))])
    with pytest.raises(IndexError, match="Subset: index 5 is out of range for 2 samples"):
        list(Loader(ds, 4))


def test_a_fork_server_starts_workers_for_hundreds_of_decoded_files(tmp_path):
    for n in range(300):
        np.savez_compressed(tmp_path / f"{n}.npz", x=np.full((2, 4), n))
    ds = ConcatDataset([RowDataset(tmp_path / f"{n}.npz") for n in range(300)])
    (batch,) = Loader(ds, 600, num_workers=1, multiprocessing_context="forkserver")
    assert batch[:, 0].tolist() == np.arange(300).repeat(2).tolist()
