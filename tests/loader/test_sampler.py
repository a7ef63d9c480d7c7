import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, random_split

from h5feed import BlockShuffleSampler, Field, ItemDataset, RowDataset
from oracle import numbers, write_h5


@pytest.fixture
def chunked(tmp_path):
    """Two files whose chunks hold 10 rows. The label is the number of the row's chunk."""
    for i, length in enumerate((95, 108)):
        labels = np.arange(length) // 10 + 100 * i
        write_h5(
            tmp_path / f"{i}.h5", {"x": np.tile(labels, (4, 1)).T}, chunks=(10, 2), compression=1
        )
    return tmp_path


def visits(ds, sampler):
    """How often the chunk changes from one sample to the next, and how many chunks there are."""
    chunks = np.array([int(ds[i].ravel()[0]) for i in sampler])
    return np.count_nonzero(np.diff(chunks)) + 1, len(set(chunks))


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("field", ["x", Field("x", window=[0, -4])])
def test_blocks_are_whole_chunks_of_each_file(chunked, field, stride):
    ds = RowDataset(chunked, field, stride=stride)
    for data in (ds, random_split(ds, [0.7, 0.3])[0], RowDataset(chunked / "0.h5", field) + ds):
        sampler = BlockShuffleSampler(data, buffer_blocks=1)
        assert sorted(sampler) == list(range(len(data)))
        if not hasattr(data, "datasets"):
            changes, chunks = visits(data, sampler)
            assert changes == chunks


def test_a_few_blocks_are_mixed_at_a_time():
    order = np.array(list(BlockShuffleSampler(range(600), block_size=20, buffer_blocks=3)))
    assert [len(set(buffer // 20)) for buffer in order.reshape(10, 60)] == [3] * 10
    assert len(set(order[:20] // 20)) == 3


def test_the_default_buffer_fits_in_the_cache(chunked, monkeypatch):
    monkeypatch.setenv("H5FEED_CACHE_BYTES", "2000")
    sampler = BlockShuffleSampler(RowDataset(chunked))
    assert (sampler.block_size, sampler.buffer_blocks) == (10, 3)


@pytest.mark.parametrize("length", [0, 1, 3, 100, 101])
@pytest.mark.parametrize("world", [1, 2, 7])
def test_ranks_get_equal_shares_that_cover_everything(length, world):
    samplers = [
        BlockShuffleSampler(range(length), block_size=8, num_replicas=world, rank=rank)
        for rank in range(world)
    ]
    shares = [list(sampler) for sampler in samplers]
    expected = len(DistributedSampler(range(length), world, 0))
    assert {len(each) for each in (*shares, *samplers)} == {expected}
    counts = np.bincount(np.array(shares, int).ravel(), minlength=length)
    assert set(counts) <= {expected * world // max(length, 1) + extra for extra in (0, 1)} - {0}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_order_changes_until_set_epoch_fixes_it(train, workers):
    ds = RowDataset(train.path, "y")
    sampler, state = BlockShuffleSampler(ds, block_size=5), torch.get_rng_state()
    assert list(sampler) != list(BlockShuffleSampler(ds, block_size=5, seed=1))
    assert torch.equal(state, torch.get_rng_state())
    loader = DataLoader(ds, 200, sampler=sampler, num_workers=workers)
    second, third = (next(iter(loader)).tolist() for _ in range(2))
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == second != third


def test_items_and_contiguous_rows_get_blocks_too(tmp_path):
    path = write_h5(tmp_path / "a.h5", {str(i): numbers((3, 2)) for i in range(70)})
    for ds in (ItemDataset(path, keys="*"), RowDataset(path, groups="*")):
        assert sorted(BlockShuffleSampler(ds)) == list(range(len(ds)))


@pytest.mark.parametrize(
    "options", [{"block_size": 0}, {"buffer_blocks": -1}, {"num_replicas": 2}, {"rank": 1}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError):
        BlockShuffleSampler(range(10), **options)


def test_blocks_of_a_large_split_take_a_few_numbers_for_each_sample(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2000, 1000), "u1", chunks=(10, 100), fillvalue=1)
    part = RowDataset(tmp_path / "a.h5", axis=(0, 1)).split([0.9, 0.1])[0]
    tracemalloc.start()
    sampler = BlockShuffleSampler(part)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(sampler) == len(part)
    assert peak < 40 * len(part)
