"""Splitting, locating, defaults, globs as keys, NumPy samples and closing."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from h5feed import Attr, BlockShuffleSampler, Field, ItemDataset, Loader, Origin, RowDataset
from h5feed.transforms import Normalize, Pad, RandomCrop
from oracle import assert_equal, assert_samples, assert_travels, descriptors_of, numbers, write_h5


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
        ([0.5, 0.5], "episode", '"sample", "group" or "file"'),
        ([0.125] * 8, "file", "8 parts need as many files"),
    ],
)
def test_a_bad_split_is_named(episodes, fractions, by, message):
    with pytest.raises((ValueError, TypeError), match=message):
        episodes.split(fractions, by=by)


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


def test_a_glob_gives_a_dict_of_its_matches(tmp_path):
    keys = ["obs/cam_2/rgb", "obs/cam_10/rgb", "obs/state", "obs/odd[1]"]
    x = {key: numbers((3, 2), seed=i) for i, key in enumerate(keys)}
    path = write_h5(tmp_path / "a.h5", {f"demo_{n}/{key}": x[key] for key in x for n in (0, 1)})
    fields = "obs/*", Field("obs/cam_*/rgb", dtype="f8"), "obs/**", "obs/odd[1]", "/demo_1/obs/s*"
    got = RowDataset(path, fields, groups="demo_*")[3:]
    named = {key.removeprefix("obs/"): x[key] for key in sorted(keys, key=len)}
    assert_equal(got[0], {name: named[name] for name in ("odd[1]", "state")})
    assert_equal(got[1], {name: named[name].astype("f8") for name in ("cam_2/rgb", "cam_10/rgb")})
    assert got[2].keys() == named.keys()
    assert_equal(got[3:], [named["odd[1]"], {"state": named["state"]}])


@pytest.mark.parametrize("field", ["demo_*", "demo_0", "demo_*/x"])
def test_episodes_given_as_a_field_point_to_groups(tmp_path, field):
    path = write_h5(tmp_path / "a.h5", {f"demo_{n}/x": numbers(n + 2) for n in (0, 1)})
    with pytest.raises((KeyError, ValueError), match="`groups=`"):
        RowDataset(path, field)


def test_numpy_samples_hold_arrays_and_batches_stay_tensors(train):
    def as_for_h5py(sample):
        return {"x": np.flip(sample["x"], 0).astype("f8"), "y": sample["y"]}

    fields = {"x": Field("x", transform=[Pad(4), np.ndarray.copy]), "y": "y"}
    ds = RowDataset(train.path, fields, numpy=True)
    plain = RowDataset(train.path, ("x", "y"), numpy=True)
    for sample in (ds[1].values(), ds.__getitems__([1])[0].values(), plain[1]):
        assert [type(each) for each in sample] == [np.ndarray] * 2
    x = np.pad(train.x, ((0, 0), (0, 1), (0, 0)))[:5]
    for batch in (ds[:5], next(iter(Loader(ds, 5))), next(iter(DataLoader(ds, 5)))):
        assert_equal(batch, {"x": x, "y": train.y[:5]})
    ds.transform = as_for_h5py
    for batch in (ds[:5], next(iter(Loader(ds, 5))), next(iter(DataLoader(ds, 5)))):
        assert_equal(batch, {"x": x[:, ::-1].astype("f8"), "y": train.y[:5]})


def test_a_closed_dataset_lets_its_file_be_written(train, native):
    with RowDataset(train.path, ("x", Origin("index")), native=native) as ds:
        assert ds.statistics("y").max == 102
        batches = list(Loader(ds, 50))
    assert not descriptors_of(train.path)
    assert_equal(pickle.loads(pickle.dumps(ds))[3][0], ds[3][0])
    ds.close()
    with h5py.File(train.path, "a") as file:
        file["index"] = torch.cat([index for _, index in batches])
