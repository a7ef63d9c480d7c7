"""A split by sample, group or file covers the dataset, and is the same in every release."""

import pytest
import torch

from h5feed import BlockShuffleSampler, Loader, Origin, RowDataset
from oracle import numbers, write_h5


@pytest.fixture
def episodes(tmp_path):
    for n in range(5):
        arrays = {f"ep_{i}/x": numbers(3 * n + i) for i in range(4)}
        write_h5(tmp_path / f"{n}.h5", arrays, compression="gzip")
    return RowDataset(tmp_path, ("x", Origin("index")), groups="ep_*")


@pytest.mark.parametrize(
    ("by", "width", "slack"), [("sample", 3, 0.5), ("group", 2, 15), ("file", 1, 54)]
)
def test_a_split_covers_the_dataset_and_divides_no_unit(episodes, by, width, slack):
    seen = set()
    for seed in range(8):
        parts = episodes.split([0.7, 0, 0.28, 0.02], by=by, seed=seed)
        indices = [[int(i) for _, i in part] for part in parts]
        assert sorted(i for each in indices for i in each) == list(range(150))
        units = [{place[:width] for place in episodes.locate(each)} for each in indices]
        assert sum(map(len, units)) == len(set().union(*units))
        assert [bool(each) for each in indices] == [True, False, True, True]
        assert abs(len(parts[0]) - 105) <= slack
        assert list(episodes.split([0.7, 0, 0.28, 0.02], by=by, seed=seed)[2].indices) == indices[2]
        seen.add(tuple(indices[0]))
    assert len(seen) > 2


def test_a_split_is_the_same_in_every_release(episodes):
    assert list(episodes.split([146, 4], seed=1)[1].indices) == [6, 9, 13, 27]


def test_a_file_that_is_listed_twice_stays_on_one_side(episodes):
    ds = RowDataset([*episodes.files[1:3]] * 3, "ep_1/x")
    assert [
        len({ds.locate(i)[0] for i in part.indices}) for part in ds.split([0.5, 0.5], by="file")
    ] == [1, 1]


def test_the_block_sampler_and_the_index_work_through_a_split(episodes):
    training, _ = episodes.split([0.8, 0.2], by="group")
    batches = list(Loader(training, 16, sampler=BlockShuffleSampler(training)))
    x, indices = map(torch.cat, zip(*batches, strict=True))
    assert sorted(indices.tolist()) == list(training.indices)
    assert torch.equal(episodes[indices][0], x)
    assert episodes.locate(indices) == [episodes.locate(i) for i in indices]


@pytest.mark.parametrize(
    ("fractions", "by", "message"),
    [
        ([0.8, 0.1], "sample", "adds up to 0.9"),
        ([1.5, -0.5], "sample", "must not be negative"),
        (0.8, "sample", "a list of numbers"),
        ([0.5, 0.5], "patient", '"group" or "file"'),
        ([0.125] * 8, "file", "8 parts need as many files"),
    ],
)
def test_a_bad_split_is_named(episodes, fractions, by, message):
    with pytest.raises((ValueError, TypeError), match=message):
        episodes.split(fractions, by=by)
