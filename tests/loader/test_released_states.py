"""States that earlier releases saved still continue in the same order.

To record a release's states, install it and run `python test_released_states.py VERSION`.
"""

import io
import itertools
import lzma
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, Subset

from h5feed import BlockShuffleSampler, Loader, RowDataset

RECORDS = sorted(Path(__file__).parent.glob("states-*.pt.xz"))


def seeded():
    return torch.Generator().manual_seed(3)


def in_blocks(ds, **options):
    return Loader(ds, 7, sampler=BlockShuffleSampler(ds, buffer_blocks=2, seed=4, **options))


LOADERS = {
    "in order": lambda ds: Loader(ds, 7),
    "shuffled": lambda ds: Loader(ds, 7, shuffle=True),
    "workers": lambda ds: Loader(ds, 7, shuffle=True, num_workers=1),
    "generator": lambda ds: Loader(ds, 7, shuffle=True, generator=seeded()),
    "replacement": lambda ds: Loader(ds, 7, sampler=RandomSampler(ds, True, 80, seeded())),
    "distributed": lambda ds: Loader(ds, 7, sampler=DistributedSampler(ds, 2, 1)),
    "blocks": in_blocks,
    "blocks on a rank": lambda ds: in_blocks(ds, block_size=5, num_replicas=2, rank=1),
    "blocks of a range": lambda ds: in_blocks(Subset(ds, range(3, 99, 2))),
    "blocks of a list": lambda ds: in_blocks(Subset(ds, [i * 37 % 100 for i in range(60)])),
    "blocks of a concatenation": lambda ds: in_blocks(Subset(ds, range(10, 45)) + ds),
}


def dataset(folder):
    with h5py.File(Path(folder, "a.h5"), "w") as file:
        file.create_dataset("y", data=np.arange(100), chunks=(8,))
    return RowDataset(Path(folder, "a.h5"))


def labels(*epochs):
    return [batch.tolist() for epoch in epochs for batch in epoch]


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)
def test_a_released_state_continues_its_epoch_and_the_next(tmp_path, record, name):
    stream = io.BytesIO(lzma.decompress(record.read_bytes()))
    state, expected = torch.load(stream, weights_only=True)[name]
    torch.manual_seed(99)
    loader = LOADERS[name](dataset(tmp_path))
    loader.load_state_dict(state)
    assert labels(loader, loader) == expected


if __name__ == "__main__":
    states, stream = {}, io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        ds = dataset(folder)
        for name, make in LOADERS.items():
            torch.manual_seed(1)
            list(loader := make(ds))
            list(itertools.islice(batches := iter(loader), 3))
            states[name] = (loader.state_dict(), labels(batches, loader))
    torch.save(states, stream)
    Path(__file__).with_name(f"states-{sys.argv[1]}.pt.xz").write_bytes(
        lzma.compress(stream.getvalue())
    )
