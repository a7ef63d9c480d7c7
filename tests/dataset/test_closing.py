"""A closed dataset releases its files."""

import pickle

import h5py
import torch

from h5feed import Loader, Origin, RowDataset
from oracle import assert_equal, descriptors_of


def test_a_closed_dataset_lets_its_file_be_written(train, native):
    with RowDataset(train.path, ("x", Origin("index")), native=native) as ds:
        assert ds.statistics("y").max == 102
        batches = list(Loader(ds, 50))
    assert not descriptors_of(train.path)
    assert_equal(pickle.loads(pickle.dumps(ds))[3][0], ds[3][0])
    ds.close()
    with h5py.File(train.path, "a") as file:
        file["index"] = torch.cat([index for _, index in batches])
