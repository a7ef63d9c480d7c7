import itertools
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from h5feed import Attr, BlockShuffleSampler, Field, Loader, Mask, Origin, PatchDataset, RowDataset
from h5feed.transforms import RandomFlip
from oracle import assert_equal, assert_samples, assert_travels, numbers, write_h5


@pytest.fixture
def scans(tmp_path):
    """Images with two channels and their labels. The second is narrower than the patches."""
    shapes = {"a": (9, 7), "b": (4, 3)}
    arrays = {f"{key}/image": numbers((2, *shape)) for key, shape in shapes.items()}
    arrays |= {f"{key}/label": numbers(shape, "u1", 1) for key, shape in shapes.items()}
    return write_h5(tmp_path / "scans.h5", arrays, compression="gzip"), arrays


def test_the_grid_covers_each_array_and_short_axes_are_filled(scans, native):
    path, arrays = scans
    fields = ("image", Field("label", pad=255), Origin("key"), Origin("corner"))
    ds = PatchDataset(path, fields, (4, 4), stride=3, groups="*", native=native)
    expected = [
        (*(arrays[f"a/{key}"][..., y : y + 4, x : x + 4] for key in ("image", "label")), "a")
        for y, x in itertools.product((0, 3, 5), (0, 3))
    ]
    image = np.pad(arrays["b/image"], ((0, 0), (0, 0), (0, 1)))
    expected.append((image, np.pad(arrays["b/label"], ((0, 0), (0, 1)), constant_values=255), "b"))
    corners = np.array([*itertools.product((0, 3, 5), (0, 3)), (0, 0)])
    assert_samples(ds, [(*each, corner) for each, corner in zip(expected, corners, strict=True)])
    assert ds.locate(5) == (str(path), "a", (5, 3))
    assert ds.offsets.tolist() == [0, 6, 7]


def test_centres_are_moved_inside(scans):
    path, arrays = scans
    centers = [torch.tensor([[0, 0], [4, 3], [100, -5]]), []]
    ds = PatchDataset(path, ("label", Origin("corner")), (2, 3), centers=centers, groups="*")
    corners, label = np.array([[0, 0], [3, 2], [7, 0]]), arrays["a/label"]
    assert_samples(ds, [(label[c[0] : c[0] + 2, c[1] : c[1] + 3], c) for c in corners])


def test_whole_fields_attributes_and_own_columns_belong_to_the_group(scans):
    path, arrays = scans
    with h5py.File(path, "a") as file:
        file["a"].attrs["age"], file["b"].attrs["age"] = 30, 40
    fields = ("label", Field("label", whole=True), Attr("age"), ["left", "right"])
    _, whole, ages, sides = PatchDataset(path, fields, (9, 4), groups="*")[:]
    assert_equal(whole, [arrays["a/label"]] * 2 + [arrays["b/label"]])
    assert (ages.tolist(), sides) == ([30, 30, 40], ("left", "left", "right"))


def test_one_flip_keeps_a_patch_and_its_label_aligned(tmp_path):
    x = numbers((16, 16))
    path, flip = write_h5(tmp_path / "a.h5", {"x": x[None], "y": x}), RandomFlip(-1)
    fields = Field("x", transform=flip), Field("y", transform=flip), "y"
    images, labels, plain = PatchDataset(path, fields, (4, 4), stride=1)[:]
    assert torch.equal(images[:, 0], labels)
    assert 40 < (labels == plain.flip(-1)).all(-1).all(-1).sum() < 130


def test_patches_survive_pickling_workers_subsets_and_an_index_cache(scans, tmp_path):
    fields = ("image", "label", Origin("corner"))
    assert_travels(
        lambda **more: PatchDataset(scans[0], fields, (4, 4), groups="*", **more), tmp_path
    )


def test_a_trillion_positions_take_no_memory(tmp_path):
    with h5py.File(path := tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10_003,) * 3, "u1", chunks=(64,) * 3)[-1, -1, -1] = 7
    tracemalloc.start()
    ds = PatchDataset(path, "x", (4, 4, 4), stride=1)
    last = Subset(ds, range(len(ds) - 2, len(ds)))
    (batch,) = Loader(last, batch_size=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(ds), batch.sum((1, 2, 3)).tolist()) == (10**12, [0, 7])
    assert peak < 4 << 20


@pytest.mark.parametrize("grid", [True, False], ids=["grid", "centres"])
def test_the_sampler_keeps_the_patches_of_a_chunk_together(tmp_path, grid):
    path = write_h5(tmp_path / "a.h5", {"x": numbers((64, 64))}, chunks=(16, 16), compression=1)
    centers = np.random.default_rng(0).integers(64, size=(300, 2))
    options = {"stride": 2} if grid else {"centers": centers}
    ds = PatchDataset(path, ("x", Origin("corner")), (4, 4), **options)
    order = list(BlockShuffleSampler(ds, buffer_blocks=1))
    assert sorted(order) == list(range(len(ds))) != order
    chunks = map(tuple, (ds[order][1] // 16).tolist())
    assert len(list(itertools.groupby(chunks))) == 16


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ("image", {"size": (2, 2, 2, 2)}, "has the shape .2, 9, 7."),
        ("image", {"size": (2, 0)}, "`size` must hold numbers from 1"),
        ("image", {"stride": (1, 1, 1)}, "a number for each of 2 axes"),
        ("image", {"stride": 1, "centers": [[], []]}, "`centers` replaces the grid"),
        ("image", {"centers": [[[1, 1]]]}, "`centers` has 1 arrays, but there are 2"),
        ("image", {"centers": [[[1, 1, 1]], []]}, r'"a": its `centers` have the shape \(1, 3\)'),
        ("image", {"centers": [[[0.5, 1]], []]}, "not all whole numbers"),
        (("image", "label"), {"axes": (0, 1)}, 'lengths="shortest"'),
        (Field("image", window=[0, 1]), {}, "a `PatchDataset` has none"),
        (("image", Mask([0, 1])), {}, "a `PatchDataset` has none"),
        (("image", Origin("row")), {}, r'Origin\("corner"\)'),
    ],
)
def test_mistakes_are_named_at_construction(scans, fields, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PatchDataset(scans[0], fields, **{"size": (2, 2), **options}, groups="*")


def test_a_row_has_no_corner(train):
    with pytest.raises(ValueError, match="Use `PatchDataset`"):
        RowDataset(train.path, ("x", Origin("corner")))
