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


def test_a_view_through_numpy_stays_whole_until_its_copy_has_run(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": X, "offsets": np.cumsum([0] + [7, 9] * 25)})
    ragged = RowDataset(path, Field("x", offsets="offsets"), numpy=True, transform=lambda x: x[1:])
    loaders = [
        Loader(ragged, 2, pin_memory=True),
        Loader(
            RowDataset(path, "x"),
            8,
            pin_memory=True,
            batch_transform=lambda batch: [torch.from_numpy(batch.numpy()[1:])],
        ),
    ]
    for loader, firsts in zip(
        loaders, (np.cumsum([0] + [7, 9] * 25)[:-1], np.s_[::8]), strict=True
    ):
        copies = []
        for batch in loader:
            torch.cuda._sleep(20_000_000)
            copies += [each.to("cuda", non_blocking=True) for each in batch]
        np.testing.assert_array_equal(torch.cat(copies).cpu(), np.delete(X, firsts, axis=0))


def test_a_transform_that_draws_on_the_device_repeats(tmp_path):
    def add_noise(batch):
        return batch.cuda() + torch.rand(1, device="cuda")

    def run():
        torch.manual_seed(0)
        loader = Loader(RowDataset(path, "y"), 8, batch_transform=add_noise, num_threads=4)
        return [(batch.tolist(), torch.rand(1, device="cuda").item()) for batch in loader]

    path = write_h5(tmp_path / "a.h5", {"y": np.arange(400)})
    assert run() == run() == run()
