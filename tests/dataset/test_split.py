"""No two parts of a split share a stored element. Every element here has a value of its own."""

import itertools
import os
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from h5feed import Field, ItemDataset, PatchDataset, RowDataset
from h5feed.dataset.balance import deal
from oracle import write_h5

pytestmark = pytest.mark.filterwarnings(
    "ignore::h5feed.FallbackWarning", "ignore:.*too short for a sample"
)
FRACTIONS = st.sampled_from([[0.5, 0.5], [0.8, 0.2], [0.4, 0, 0.3, 0.3]])
BY = st.sampled_from([None, "order", "group", "file"])


def write_files(folder, draw, shapes):
    """Returns a list of paths. Some groups, arrays and files are links to earlier ones."""
    values, paths = itertools.count(1), []
    for number in range(draw(st.integers(1, 3))):
        path = Path(folder, f"{number}.h5")
        if paths and draw(st.integers(0, 5)) == 0:
            draw(st.sampled_from([os.link, os.symlink]))(paths[0], path)
            paths.append(path)
            continue
        with h5py.File(path, "w") as file:
            for group in range(draw(st.integers(1, 3))):
                link = draw(st.integers(0, 9))
                if group and link < 2:
                    file[f"g{group}/x"] = file["g0/x"] if link else h5py.SoftLink("/g0/x")
                elif paths and link == 2:
                    file[f"g{group}/x"] = h5py.ExternalLink(paths[0].name, "g0/x")
                else:
                    shape = draw(shapes)
                    x = np.fromiter(values, int, int(np.prod(shape))).reshape(shape)
                    file.create_dataset(f"g{group}/x", data=x, chunks=(x.size and link > 6) or None)
        paths.append(path)
    return paths + paths[:1] * draw(st.integers(0, 5).map(lambda n: n == 0))


def check(ds, fractions, by, seed):
    held = [set(torch.cat([x.ravel() for x in ds[i]]).tolist()) - {0} for i in range(len(ds))]
    any_shared = sum(map(len, held)) > len(set().union(*held))
    try:
        parts = ds.split(fractions, by=by, seed=seed)
    except ValueError as error:
        if "random split" in str(error):
            # An array that two entries have counts as shared, whichever of its rows they read.
            assert by is None and (any_shared or "has an array of" in str(error))
        else:
            assert "parts need as many" in str(error) or "would be empty" in str(error)
        return
    elements = [set().union(*(held[i] for i in part.indices)) for part in parts]
    assert sum(map(len, elements)) == len(set().union(*elements))
    assert [bool(len(part)) for part in parts] == [bool(each) for each in fractions]
    indices = np.concatenate([part.indices for part in parts])
    if by is None:
        assert not any_shared and sorted(indices) == list(range(len(ds)))
    if by == "order":
        assert (np.diff(indices) > 0).all()


@st.composite
def row_fields(draw):
    steps = st.integers(-3, 3)
    window = draw(st.none() | st.lists(steps, min_size=1, max_size=3))
    pad = draw(st.sampled_from([None, None, 0, "edge"]))
    return Field("x", window=window, shift=draw(st.just(0) | steps), pad=pad)


@given(st.data(), st.lists(row_fields(), min_size=1, max_size=2), FRACTIONS, BY, st.booleans())
def test_windows_shifts_strides_and_links_never_leak(data, fields, fractions, by, across):
    lines = data.draw(st.sampled_from([(), (2,)]))
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(folder, data.draw, st.integers(0, 14).map(lambda n: (*lines, n)))
        options = {"stride": data.draw(st.integers(1, 4)), "native": data.draw(st.booleans())}
        axis = tuple(range(len(lines) + 1))
        try:
            ds = RowDataset(
                paths, tuple(fields), groups="g*", axis=axis, across_files=across, **options
            )
        except ValueError as error:
            assert "a sample spans" in str(error)
            return
        with ds:
            check(ds, fractions, by, data.draw(st.integers(0, 9)))


@given(st.data(), FRACTIONS, BY, st.booleans())
def test_patches_never_leak(data, fractions, by, has_centers):
    lengths = st.tuples(st.integers(1, 4), st.integers(1, 4))
    with tempfile.TemporaryDirectory() as folder:
        paths = write_files(folder, data.draw, st.tuples(st.integers(1, 9), st.integers(1, 9)))
        size, options = data.draw(lengths), {"stride": data.draw(st.none() | lengths)}
        if has_centers:
            count = len(ItemDataset(paths, "x", keys="g*"))
            centers = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=4)
            options = {"centers": [np.reshape(data.draw(centers), (-1, 2)) for _ in range(count)]}
        check(PatchDataset(paths, ("x",), size, groups="g*", **options), fractions, by, 0)


def test_many_centres_are_compared_with_their_neighbours(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(1, 160_001).reshape(400, 400)})
    apart = np.random.default_rng(0).permutation(np.argwhere(np.ones((40, 40))) * 10 + 5)
    for centers in (apart, np.vstack([apart, apart[7] + 3])):
        ds = PatchDataset(path, ("x",), (10, 10), centers=centers)
        for by in (None, "order"):
            check(ds, [0.5, 0.5], by, 0)
    assert 1601 - 4 <= sum(map(len, ds.split([0.5, 0.5], by="order"))) < 1601


def test_the_past_and_the_future_are_the_same_for_any_window(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.arange(1000)})
    ds = RowDataset(path, Field("x", window=range(10)))
    with pytest.raises(ValueError, match=r'by="order".*by="group".*by="file".*by="sample"'):
        ds.split([0.8, 0.2])
    assert [len(part) for part in ds.split([0.8, 0.2], by="sample")] == [793, 198]
    past, future = ds.split([0.8, 0.2], by="order")
    assert (list(past.indices), list(future.indices)) == ([*range(791)], [*range(800, 991)])
    assert RowDataset(path, "x").split([800, 200], by="order")[1][0] == 800


def test_a_group_goes_to_the_same_part_for_any_window_or_stride(tmp_path):
    lengths = np.random.default_rng(0).integers(3, 120, 40)
    path = write_h5(tmp_path / "a.h5", {f"{i}/x": np.zeros(n) for i, n in enumerate(lengths)})
    datasets = [
        RowDataset(path, "x", groups="*"),
        RowDataset(path, Field("x", window=range(10)), groups="*"),
        RowDataset(path, Field("x", window=range(5)), groups="*", stride=5),
        PatchDataset(path, "x", 7, groups="*"),
    ]
    for seed in range(30):
        parts = [ds.split([0.8, 0.2], by="group", seed=seed) for ds in datasets]
        training, validation = (
            {key for part in side for _, key, _ in part.dataset.locate(part.indices)}
            for side in zip(*parts, strict=True)
        )
        assert not training & validation


def test_a_split_by_group_is_that_of_release_0_2(tmp_path):
    path = write_h5(tmp_path / "a.h5", {f"{i}/x": np.full(5 + i % 7, i) for i in range(30)})
    ds = RowDataset(path, "x", groups="*")
    splits = (ds.split([0.8, 0.2], by="group", seed=seed) for seed in (0, 1))
    assert [ds[parts[1].indices].unique().tolist() for parts in splits] == [
        [5, 9, 14, 21, 24, 26],
        [6, 9, 13, 18, 23, 28],
    ]


def test_what_all_groups_have_in_common_does_not_join_them(tmp_path):
    arrays = {f"{i}/x": np.full(4, i) for i in range(4)}
    path = write_h5(tmp_path / "a.h5", {**arrays, "time": np.arange(4)})
    ds = RowDataset(path, ("x", "/time", Field("/time", whole=True)), groups="[0-9]")
    for by in (None, "group"):
        assert [len(part) for part in ds.split([0.5, 0.5], by=by)] == [8, 8]


def test_files_that_are_each_others_targets_are_split_by_order(tmp_path):
    files = [write_h5(tmp_path / f"{i}.h5", {"x": [i + 1]}) for i in range(9)]
    ds = ItemDataset(files[:-1], ("x", Field("x", file=files[1:])))
    with pytest.raises(ValueError, match="has an array of"):
        ds.split([0.5, 0.5])
    assert [list(x.indices) for x in ds.split([0.5, 0.5], by="order")] == [[0, 1, 2, 3], [5, 6, 7]]


def miss(sizes, parts, shares):
    return np.abs(np.bincount(parts, sizes, len(shares)) / sum(sizes) - shares).max()


@given(st.lists(st.sampled_from([1, 2, 3, 10, 40, 100]), min_size=4, max_size=7), FRACTIONS)
def test_a_share_is_missed_by_a_tenth_only_if_no_other_way_is_nearer(sizes, shares):
    parts, wanted = deal(np.array(sizes), np.array(shares)), np.flatnonzero(shares).tolist()
    assert sorted(set(parts.tolist())) == wanted
    ways = (x for x in itertools.product(wanted, repeat=len(sizes)) if len(set(x)) == len(wanted))
    best = min(miss(sizes, way, shares) for way in ways)
    assert miss(sizes, parts, shares) <= max(best, 0.1) + 1e-9


def test_one_large_file_among_many_does_not_skew_the_shares():
    for seed in range(20):
        sizes = np.random.default_rng(seed).permutation([5000, 3000, *range(1, 61)])
        assert miss(sizes, deal(sizes, np.array([0.7, 0.3])), [0.7, 0.3]) <= 0.1
