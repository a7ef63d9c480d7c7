"""A field's default stands in where a file lacks its array."""

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from h5feed import Attr, Field, ItemDataset, Loader, RowDataset
from h5feed.transforms import Normalize, RandomCrop
from oracle import assert_equal, assert_samples, assert_travels, numbers, write_h5


@pytest.fixture
def partly(tmp_path):
    """The middle file has no mask, no note and no attribute."""
    for n in range(3):
        arrays = {"x": numbers((n + 2, n + 4)), "mask": numbers((n + 2, 2), "i2", n)}
        arrays |= {"wide": arrays["x"], "note": [f"n{n}"] * (n + 2)}
        with h5py.File(
            write_h5(tmp_path / f"{n}.h5", {"x": arrays["x"]} if n == 1 else arrays), "a"
        ) as file:
            file.attrs.update({} if n == 1 else {"age": n})
    return sorted(tmp_path.iterdir()), [
        *numbers((2, 2), "i2", 0),
        *[None] * 3,
        *numbers((4, 2), "i2", 2),
    ]


def test_a_default_of_the_fields_shape_is_stacked(partly, native, tmp_path):
    files, masks = partly
    fields = (
        Field("mask", default=[-1, -1]),
        Field("note", default=""),
        Attr("age", default=-1),
        Attr("age", default=0.5),
        Field("nowhere", default=3, dtype="f4"),
        Field("x", select=0),
    )
    ds = RowDataset(files, fields, native=native)
    expected = []
    for i, mask in enumerate(masks):
        n = int(ds.locate(i)[0][-4])
        own = (np.array([-1, -1], "i2"), "", -1, 0.5) if n == 1 else (mask, f"n{n}", n, n)
        expected.append((*own[:2], np.int64(own[2]), np.float64(own[3]), np.float32(3), ds[i][-1]))
    assert_samples(ds, expected)
    assert_equal(ds[2:4][0], np.full((2, 2), -1, "i2"))
    assert_travels(lambda **more: RowDataset(files, fields, native=native, **more), tmp_path)


@pytest.mark.parametrize("default", [None, 0, {"any": "thing"}])
def test_any_other_default_makes_the_batch_a_list(partly, default):
    files, masks = partly
    ds = RowDataset(files, {"mask": Field("mask", default=default), "x": Field("x", select=0)})
    expected = [default if each is None else each for each in masks]
    for dataset in (ds, ConcatDataset([ds])):
        batches = [batch["mask"] for batch in Loader(dataset, 2, num_workers=dataset is ds)]
        assert_equal(batches, [expected[i : i + 2] for i in range(0, 9, 2)])
    assert ItemDataset(files, Attr("age", default=None))[1] is None
    if not isinstance(default, dict):
        ds.transform = dict
        assert_equal([ds[[1, 2]]["mask"], ds[[2, 1]]["mask"]], [expected[1:3], expected[2:0:-1]])


def test_files_that_have_only_defaults_are_named_and_skipped_by_statistics(partly):
    files, masks = partly
    with pytest.warns(UserWarning, match=r"1 of 3 files or groups give no sample.*1\.h5"):
        assert len(RowDataset(files, Field("mask", default=0))) == 6
    stats = RowDataset(files, ("x", Field("mask", default=0))).statistics("mask")
    assert stats.mean.item() == pytest.approx(np.mean([each for each in masks if each is not None]))


def test_a_default_is_not_transformed_and_shares_no_draw(partly):
    crop = RandomCrop(3)
    wide = Field("wide", transform=[crop, Normalize(0, 1)], default=np.zeros(3))
    x, same = RowDataset(partly[0], (Field("x", transform=crop), wide))[:]
    x[2:5] = 0
    assert torch.equal(x, same)


def test_a_default_hides_no_other_fault(partly):
    files, _ = partly
    with pytest.raises(ValueError, match="int16 cannot hold its `default`"):
        RowDataset(files, ("x", Field("mask", default=[0.5, 0])))
    with h5py.File(files[1], "a") as file:
        file["mask"] = h5py.ExternalLink("gone.h5", "mask")
    with pytest.raises(KeyError, match=r"gone\.h5"):
        RowDataset(files, ("x", Field("mask", default=None)))


@pytest.mark.parametrize("text", [False, True])
def test_a_cached_array_is_kept_once_however_many_groups_lack_it(tmp_path, text, native):
    values = [f"note {n}" for n in range(50)] if text else numbers((50, 1000))
    arrays = {f"ep{n}/x": numbers(50) for n in range(40)} | {"ep3/depth": values}
    path, depth = write_h5(tmp_path / "a.h5", arrays), Field("depth", default=None, cache=True)
    ds = RowDataset(path, ("x", depth), groups="ep*", native=native)
    assert len(ds._plan.readings[1].table.memory) < 2 * 50 * 4000
    assert_equal(ds[[0, 151, 1999]][1], [None, values[1], None])
