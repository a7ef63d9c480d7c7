"""With `numpy=True`, samples hold arrays."""

import numpy as np
from torch.utils.data import DataLoader

from h5feed import Field, Loader, RowDataset
from h5feed.transforms import Pad
from oracle import assert_equal


def test_numpy_samples_hold_arrays_and_batches_stay_tensors(train):
    def as_for_h5py(sample):
        return {"x": np.flip(sample["x"], 0).astype("f8"), "y": sample["y"]}

    fields = {"x": Field("x", transform=[Pad(4), np.ndarray.copy]), "y": "y"}
    ds = RowDataset(train.path, fields, numpy=True)
    plain = RowDataset(train.path, ("x", "y"), numpy=True)
    for sample in (ds[1].values(), ds.__getitems__([1])[0].values(), plain[1]):
        assert [type(each) for each in sample] == [np.ndarray] * 2
    x = np.pad(train.x, ((0, 0), (0, 1), (0, 0)))[:5]
    for batch in (ds[:5], next(iter(Loader(ds, 5))), next(iter(DataLoader(ds, 5)))):
        assert_equal(batch, {"x": x, "y": train.y[:5]})
    ds.transform = as_for_h5py
    for batch in (ds[:5], next(iter(Loader(ds, 5))), next(iter(DataLoader(ds, 5)))):
        assert_equal(batch, {"x": x[:, ::-1].astype("f8"), "y": train.y[:5]})
