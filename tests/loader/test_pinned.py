"""Pinned batches and copies that do not block. These need a CUDA device."""

import numpy as np
import pytest
import torch

from h5feed import Field, Loader, RowDataset
from h5feed.transforms import Normalize
from oracle import numbers, write_h5

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
]

X = numbers((400, 3, 64, 64), "u1")
TRANSFORMS = {
    "none": (None, {}),
    "compiled": (Normalize(0, 1, torch.bfloat16), {}),
    "function": (torch.Tensor.float, {}),
    "batch": (None, {"batch_transform": torch.Tensor.float}),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_batch_stays_whole_until_its_copy_has_run(tmp_path, native, name, workers):
    transform, options = TRANSFORMS[name]
    path = write_h5(tmp_path / "a.h5", {"x": X})
    ds = RowDataset(path, Field("x", transform=transform), native=native)
    loader, copies = Loader(ds, 8, pin_memory=True, num_workers=workers, **options), []
    for batch in loader:
        assert batch.is_pinned()
        torch.cuda._sleep(20_000_000)  # so that the copies fall far behind the loader
        copies.append(batch.to("cuda", non_blocking=True))
    np.testing.assert_array_equal(torch.cat(copies).float().cpu(), X)


@pytest.mark.parametrize("name", ["none", "compiled", "function"])
def test_threads_write_straight_into_pinned_memory(tmp_path, monkeypatch, name):
    pinned_already = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *_: pinned_already.append(x) or x)
    ds = RowDataset(
        write_h5(tmp_path / "a.h5", {"x": X}), Field("x", transform=TRANSFORMS[name][0])
    )
    assert len(list(Loader(ds, 8, pin_memory=True))) == len(pinned_already) == 50
    assert all(batch.is_pinned() for batch in pinned_already)
