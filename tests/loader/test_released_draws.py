"""What a release drew for its transforms is drawn again, also after a change of ranks or sampler.

To record a release, install it and run `python test_released_draws.py VERSION`.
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
from torch.utils.data import DistributedSampler

from h5feed import BlockShuffleSampler, Field, Loader, RowDataset
from h5feed.transforms import Normalize, RandomCrop, RandomFlip

RECORDS = sorted(Path(__file__).parent.glob("draws-*.pt.xz"))
pytestmark = pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)


def dataset(folder, own=False):
    """With `own`, a function of the user's comes first, so nothing is compiled into the read."""
    path = Path(folder, "a.h5")
    if not path.exists():
        with h5py.File(path, "w") as file:
            x = np.arange(60 * 5 * 6, dtype="i2").reshape(60, 5, 6)
            file.create_dataset("x", data=x, chunks=(8, 5, 6))
    crop, flip = RandomCrop((2, 3), (0, 1), padding=1), RandomFlip(1)
    first = [torch.clone] * own
    fields = (
        Field("x", transform=[*first, crop, flip, Normalize(1, 2)]),
        Field("x", transform=[RandomFlip(0, p=0.3), crop, flip]),
        Field("x", transform=lambda x: RandomCrop(2, 0)(x)[:, 0]),
    )
    return RowDataset(path, fields)


def add_draws(batch, generator):
    return [*batch, torch.randint(1000, (2,), generator=generator), RandomFlip(0)(batch[2])]


class Positioned:
    """A sampler whose order cannot be replayed, so the loader's state holds the sampler's own."""

    def __init__(self, order):
        self.order, self.given = list(order), 0

    def __iter__(self):
        while self.given < len(self.order):
            self.given += 1
            yield self.order[self.given - 1]
        self.given = 0

    def state_dict(self):
        return {"order": self.order, "given": self.given}

    def load_state_dict(self, state):
        self.order, self.given = state["order"], state["given"]


def shuffled(size, **options):
    return lambda ds: Loader(ds, size, shuffle=True, **options)


def distributed(size, world, rank):
    return lambda ds: Loader(ds, size, sampler=DistributedSampler(ds, world, rank, seed=2))


def in_blocks(size, world, rank):
    options = {"buffer_blocks": 2, "seed": 4, "num_replicas": world, "rank": rank}
    return lambda ds: Loader(ds, size, sampler=BlockShuffleSampler(ds, **options))


def positioned(ds):
    return Loader(ds, 5, sampler=Positioned(np.random.default_rng().permutation(60).tolist()))


# The loaders that each give two batches of one epoch, and last the one that loads their state.
RUNS = {
    "threads": [shuffled(7)] * 2,
    "workers": [shuffled(7, num_workers=1)] * 2,
    "batch_transform": [shuffled(7, batch_transform=add_draws)] * 2,
    "another batch size": [shuffled(7), shuffled(4), shuffled(4)],
    "other ranks": [distributed(4, 2, 1), distributed(3, 3, 0), distributed(3, 3, 2)],
    "other ranks in blocks": [in_blocks(4, 3, 1), in_blocks(3, 2, 0), in_blocks(5, 4, 3)],
    "a sampler's own state": [positioned] * 3,
}


def values(batches):
    return [[each.tolist() for each in batch] for batch in batches]


def rest_of_run(name, state, ds):
    torch.manual_seed(99)
    loader = RUNS[name][-1](ds)
    loader.load_state_dict(state)
    return values(loader) + values(loader)


def seeded_draws(ds):
    torch.manual_seed(5)
    epoch = values(Loader(ds, 9, shuffle=True, batch_transform=add_draws))
    return epoch + values([ds[3], ds[[4, 5, 6]], *ds.__getitems__([7, 8])])


def load(record):
    return torch.load(io.BytesIO(lzma.decompress(record.read_bytes())), weights_only=True)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_released_state_continues_with_the_same_batches_and_draws(tmp_path, record, name, own):
    state, expected = load(record)[name]
    assert rest_of_run(name, state, dataset(tmp_path, own)) == expected


@pytest.mark.parametrize("own", [False, True])
def test_a_seed_gives_the_draws_that_it_gave(tmp_path, record, own):
    assert seeded_draws(dataset(tmp_path, own)) == load(record)["seeded"]


def test_the_record_holds_states_of_version_2(record):
    assert [load(record)[name][0]["version"] for name in RUNS].count(2) == 4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ds = dataset(folder)
        recorded = {"seeded": seeded_draws(ds)}
        for name, makers in RUNS.items():
            torch.manual_seed(1)
            state = None
            for make in makers[:-1]:
                loader = make(ds)
                if state:
                    loader.load_state_dict(state)
                list(itertools.islice(batches := iter(loader), 2))
                state = loader.state_dict()
            recorded[name] = state, rest_of_run(name, state, ds)
    torch.save(recorded, stream := io.BytesIO())
    target = Path(__file__).with_name(f"draws-{sys.argv[1]}.pt.xz")
    target.write_bytes(lzma.compress(stream.getvalue()))
