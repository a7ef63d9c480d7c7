"""Splits by labels and classes, and splits of parts."""

import numpy as np
import pytest

from h5feed import Column, Field, PatchDataset, RowDataset
from oracle import write_h5

ROWS = np.arange(600)


@pytest.fixture
def paths(tmp_path):
    return [
        write_h5(tmp_path / f"{n}.h5", {"x": each}) for n, each in enumerate(ROWS.reshape(20, 30))
    ]


def assert_apart(parts):
    values = np.concatenate([np.unique(part[:]) for part in parts])
    assert all(map(len, parts))
    assert len(values) == len(set(values))


@pytest.mark.parametrize("seed", range(3))
def test_no_label_is_divided(paths, seed):
    patients = np.random.default_rng(seed).integers(0, 40, 600)
    parts = RowDataset(paths).split([0.7, 0.2, 0.1], by=patients, seed=seed)
    assert sum(len(set(patients[part.indices])) for part in parts) == 40
    assert [len(part) for part in parts] == pytest.approx([420, 120, 60], abs=30)


@pytest.mark.parametrize("seed", range(3))
def test_each_class_is_divided_in_the_shares(paths, seed):
    classes = np.minimum(np.random.default_rng(seed).geometric(0.3, 600), 12)
    parts = RowDataset(paths).split([0.7, 0.2, 0.1], stratify=classes, seed=seed)
    for part, share in zip(parts, [0.7, 0.2, 0.1], strict=True):
        assert (
            np.abs(
                np.bincount(classes[part.indices], minlength=13) - share * np.bincount(classes)
            ).max()
            < 1
        )
        assert len(part) == pytest.approx(600 * share, abs=2)


@pytest.mark.parametrize("by", ["file", Column(range(20), "file"), ROWS // 30])
def test_classes_are_shared_out_in_whole_units(paths, by):
    is_rare = Column(np.arange(20) % 4 == 0, "file")
    splits = [
        RowDataset(paths).split([0.8, 0.2], by=by, stratify=is_rare, seed=n) for n in range(4)
    ]
    for _, validation in splits:
        assert sorted(set(validation.indices // 30), key=lambda n: n % 4 > 0)[0] % 4 == 0
        assert (len(validation), np.count_nonzero(validation.indices // 30 % 4 == 0)) == (120, 30)
    assert len({tuple(each[1].indices) for each in splits}) > 1


def test_windows_that_cross_from_one_label_to_another_are_kept_apart(paths):
    ds = RowDataset(paths, Field("x", window=range(4)))
    assert_apart(parts := ds.split([0.5, 0.5], by=ds[:][:, 0] // 10))
    assert sum(map(len, parts)) > 0.8 * len(ds)
    ds = PatchDataset(paths, "x", 4, stride=2)
    assert_apart(ds.split([0.5, 0.5], by=ds[:][:, 0] // 10))


def test_a_file_that_is_listed_twice_is_not_divided_by_its_labels(paths):
    assert_apart(RowDataset([*paths, *paths[:9]]).split([0.5, 0.5], by=np.arange(870) // 30))


@pytest.mark.parametrize("by", ["order", "file", "episode"])
def test_a_part_is_split_within_its_own_samples(paths, by):
    part = RowDataset(paths, Field("x", window=range(3))).subset(slice(100, 400))
    assert_apart(parts := part.split([0.75, 0.25], by=by))
    assert all(100 <= each.indices.min() <= each.indices.max() < 400 for each in parts)
    assert len(parts[1]) == pytest.approx(75, abs=28)


def test_a_part_needs_a_choice_only_if_its_own_samples_overlap(paths):
    ds = RowDataset(paths, Field("x", window=range(4)))
    assert_apart(ds.subset(slice(0, None, 4)).split([0.5, 0.5]))
    for which, cause in ((slice(0, None, 3), "overlap"), ([0, 40, 0, 80], "more than once")):
        with pytest.raises(ValueError, match=cause):
            ds.subset(which).split([0.5, 0.5])


@pytest.mark.parametrize("argument", ["by", "stratify"])
def test_bad_labels_say_what_is_wrong(paths, argument):
    ds = RowDataset(paths)
    with pytest.raises(ValueError, match="599 labels, but there are 600"):
        ds.split([0.5, 0.5], **{argument: ROWS[1:]})
    for gap in (None, np.nan):
        with pytest.raises(ValueError, match="no value at position 599"):
            ds.split([0.5, 0.5], **{argument: [*"ab" * 299, "a", gap]})
