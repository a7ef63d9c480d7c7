"""`Stack` and `Concat`, against NumPy."""

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from builders import ragged
from h5feed import Attr, Column, Concat, Field, ItemDataset, Loader, PatchDataset, RowDataset, Stack
from h5feed.transforms import CenterCrop, Normalize, Pad, RandomCrop, Resize
from oracle import assert_equal, assert_samples, assert_travels, numbers, write_h5

A, B, LEVELS = numbers((6, 5, 7)), numbers((6, 5, 7), seed=1), numbers((6, 2, 5, 7), seed=2)
IN_PLACE = "straight into its place"


@pytest.fixture
def path(tmp_path):
    arrays = {
        "s/a": A,
        "s/b": B,
        "levels": LEVELS,
        "packed": B.astype("i2"),
        "small": B.astype("u1"),
        "y": np.arange(6),
    }
    with h5py.File(path := write_h5(tmp_path / "a.h5", arrays), "a") as file:
        file["packed"].attrs["scale_factor"], file.attrs["n"] = np.float32(0.5), 3
    return path


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (Stack(["s/a", "s/b"]), np.stack([A, B], 1)),
        (Stack("s/*", -1), np.stack([A, B], -1)),
        (Stack(["small", "packed"], 1), np.stack([B, B / 2], 2)),
        (
            Concat([Stack(["s/a", "s/b"]), "levels"]),
            np.concatenate([A[:, None], B[:, None], LEVELS], 1),
        ),
        (Concat([Field("s/a", select=np.s_[:, :2]), "s/b"], 1), np.concatenate([A[..., :2], B], 2)),
        (
            Stack(["s/a", "s/b"], transform=Normalize([[[2]], [[4]]], 2)),
            np.stack([A / 2 - 1, B / 2 - 2], 1),
        ),
        (Stack(["y", "y"]), np.arange(6).repeat(2).reshape(6, 2)),
    ],
)
def test_arrays_are_read_straight_into_their_places(path, native, field, expected, tmp_path):
    ds = RowDataset(path, field, native=native)
    assert_samples(ds, list(expected))
    assert IN_PLACE in ds.explain()
    assert "Applied" not in ds.explain()
    assert_travels(lambda **more: RowDataset(path, (field, "y"), **more), tmp_path)


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (
            Stack(["s/a", Field("s/b", transform=torch.neg)], transform=Normalize(0, 2)),
            np.stack([A, -B], 1) / 2,
        ),
        (Stack(["s/a", "s/b"], transform=torch.neg), -np.stack([A, B], 1)),
        (
            Stack(["s/a", Field("absent", default=np.ones((5, 7), "f4"))]),
            np.stack([A, np.ones_like(A)], 1),
        ),
        (
            Stack(["y", Attr("n"), Column(range(6), "sample")]),
            np.array([[n, 3, n] for n in range(6)]),
        ),
        (Stack([Stack(["s/a", "s/b"]), "levels"]), np.stack([np.stack([A, B], 1), LEVELS], 1)),
    ],
)
def test_any_other_fields_are_joined_too(path, field, expected, tmp_path):
    assert_samples(RowDataset(path, field), list(expected))
    assert_travels(lambda **more: RowDataset(path, (field, "y"), **more), tmp_path)


def test_patches_with_a_crop_that_another_field_shares(path):
    crop = RandomCrop((2, 2))
    ds = PatchDataset(
        path, (Stack(["s/a", "s/b"], 1, transform=crop), Field("s/b", transform=crop)), (4, 4)
    )
    both, second = ds[:]
    assert torch.equal(both[:, :, 1], second)


def test_each_array_keeps_its_own_interpolation(path):
    parts = [Field("s/a", interpolation="linear"), Field("s/b", interpolation="nearest")]
    resize = Resize((10, 14))
    got = RowDataset(path, Stack(parts, transform=resize))[:]
    assert_equal([got[:, 0], got[:, 1]], [resize(A).numpy(), B.repeat(2, 1).repeat(2, 2)])


def test_items_and_rows_that_differ_in_shape(tmp_path):
    paths = [write_h5(tmp_path / f"{n}.h5", {"a": A[:n], "b": B[:n]}) for n in (2, 4)]
    assert_equal(
        ItemDataset(paths, Stack(["a", "b"], 1))[:], [np.stack([A[:n], B[:n]], 1) for n in (2, 4)]
    )
    assert_equal(
        ItemDataset(paths, Concat(["a", "b"]))[:], [np.concatenate([A[:n], B[:n]]) for n in (2, 4)]
    )
    path = write_h5(
        tmp_path / "r.h5",
        {"a": ragged([[1], [2, 3], [4]], "f4"), "b": ragged([[5], [6, 7], []], "f4")},
    )
    ds = RowDataset(path, Stack(["a", "b"], -1, transform=Pad()))
    assert ds[:2].tolist() == [[[1, 5], [0, 0]], [[2, 6], [3, 7]]]
    with pytest.raises(ValueError, match=r"row 2: its fields give \(1,\), \(0,\)"):
        ds[2]


def test_a_concatenation_of_joined_and_plain_fields(path):
    fields = Stack(["s/a", "s/b"]), "levels", Stack(["s/b", Field("s/a", transform=torch.clone)])
    expected = np.concatenate([np.stack([A, B], 1), LEVELS, np.stack([B, A], 1)])
    order = np.random.default_rng(0).permutation(18).tolist()
    for count in (12, 18):
        chosen = [n for n in order if n < count]
        ds = ConcatDataset([RowDataset(path, each) for each in fields[: count // 6]])
        assert_equal(next(iter(Loader(ds, batch_sampler=[chosen]))), expected[chosen])


def test_statistics_have_a_figure_for_each_array(path):
    part = RowDataset(path, "y").subset(slice(1, 4))
    for transform in (None, CenterCrop((9, 9), (1, 2))):
        stats = part.statistics(Stack(["s/a", "packed"], transform=transform), keep_axes=0)
        np.testing.assert_allclose(stats.mean.ravel(), [A[1:4].mean(), B[1:4].mean() / 2], 1e-6)
        assert stats.count.tolist() == [[[105]], [[105]]]


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (Stack(["s/a", "levels"]), r'"levels" gives samples of shape \(2, 5, 7\).*\(5, 7\)'),
        (
            Concat(["s/a", Field("s/b", select=np.s_[:, :3])]),
            r'"s/b" gives samples of shape \(5, 3\)',
        ),
        (Stack(["s/a", "s/b"], 3), '"s/a".*axis=3'),
        (Stack(["s/a", "s/b"], transform=Normalize([1, 2], 1)), '"s/a".*do not broadcast'),
    ],
)
def test_fields_that_do_not_fit_are_named_at_construction(path, field, message):
    with pytest.raises(ValueError, match=message):
        RowDataset(path, field)


def test_text_cannot_be_joined(tmp_path):
    with pytest.raises(TypeError, match=r'"t".*gives text'):
        RowDataset(write_h5(tmp_path / "a.h5", {"x": [1], "t": ["a"]}), Stack(["x", "t"]))
