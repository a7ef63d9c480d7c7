import collections
import copy
import pickle

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import h5feed
from h5feed import Field, RowDataset
from oracle import assert_equal, assert_samples, numbers, write_h5

Pair = collections.namedtuple("Pair", "image label")


def test_a_sample_has_the_structure_of_the_fields(train, native):
    def check(fields, sample):
        expected = [sample(x, y) for x, y in zip(train.x, train.y, strict=True)]
        assert_samples(RowDataset(train.path, fields, native=native), expected)

    check("x", lambda x, y: x)
    check(("x", "y"), lambda x, y: (x, y))
    check({"b": "y", "a": Field("x")}, lambda x, y: {"b": y, "a": x})
    check(Pair("x", "y"), Pair)
    check({"in": ("x", {"y": "y"}), 3: "x"}, lambda x, y: {"in": (x, {"y": y}), 3: x})
    check("*", lambda x, y: {"x": x, "y": y})


def test_no_fields_means_the_only_array_in_each_file(tmp_path):
    x = numbers((6, 2))
    write_h5(tmp_path / "a.h5", {"deep/down": x[:2]})
    np.savez(tmp_path / "b.npz", other=x[2:5])
    np.save(tmp_path / "c.npy", x[5:])
    assert_samples(RowDataset(tmp_path), list(x))


@pytest.mark.parametrize(
    "index",
    [
        slice(3, 40, 7),
        slice(None, None, -9),
        range(4),
        (5, 1),
        np.array([7, 7, -1], "i1"),
        np.array([7, 0], "u8"),
        np.arange(20)[::-3],
        torch.tensor([4]),
        np.arange(103) % 5 == 0,
        (np.arange(103) % 5 == 0).tolist(),
        list(torch.arange(103) % 5 == 0),
        [],
    ],
)
def test_many_indices_give_a_stacked_batch(train, native, index):
    rows = np.arange(103)[index if isinstance(index, slice) else np.asarray(index).tolist()]
    batch = RowDataset(train.path, ("x", "y"), native=native)[index]
    assert_equal(batch, [train.x[rows], train.y[rows]])


@pytest.mark.parametrize("index", [-1, np.int8(102), np.array(102), torch.tensor(102)])
def test_any_integer_gives_one_sample(train, index):
    assert_equal(RowDataset(train.path, "x")[index], train.x[102])


def test_files_join_end_to_end(tmp_path, native):
    x = numbers((12, 4))
    paths = [write_h5(tmp_path / "ep_1.h5", {"x": x[:3]}), tmp_path / "ep_2.npz"]
    np.savez_compressed(paths[1], x=x[3:8])
    paths.append(write_h5(tmp_path / "ep_3.h5", {"x": np.empty(0, "i1")}))
    paths.append(write_h5(tmp_path / "ep_10.h5", {"x": x[8:].astype(">f4")}, compression="lzf"))
    ds = RowDataset(tmp_path / "ep_*", "x", native=native)
    assert_samples(ds, list(x))
    assert ds.files == [str(path) for path in paths]
    assert ds.offsets.tolist() == [0, 3, 8, 8, 12]
    assert ds.locate(8) == (str(paths[3]), None, 0)
    assert ds.locate(-5) == (str(paths[1]), None, 4)


def test_a_transform_runs_on_each_sample(train):
    ds = RowDataset(train.path, ("x", "y"), transform=lambda s: {"sum": s[0].sum() + s[1]})
    assert_samples(ds, [{"sum": np.float32(x.sum() + i)} for i, x in enumerate(train.x)])


def test_samples_are_writable_and_independent(train, native):
    ds = RowDataset(train.path, "x", native=native)
    first, second = ds.__getitems__([4, 4])
    first += 1
    ds[4].zero_()
    ds[[4, 5]].zero_()
    assert_equal([first, second, ds[4]], [train.x[4] + 1, train.x[4], train.x[4]])


def test_default_collate_takes_the_buffer_once(train):
    samples = RowDataset(train.path, {"x": "x", "rest": ("y",)}).__getitems__([9, 2, 2])
    assert type(samples) is list
    first, second = default_collate(samples), default_collate(samples)
    assert type(first["x"]) is torch.Tensor
    assert first["x"].data_ptr() == samples[0]["x"].data_ptr() != second["x"].data_ptr()
    assert first["rest"][0].data_ptr() == samples[0]["rest"][0].data_ptr()
    assert_equal(first, {"x": train.x[[9, 2, 2]], "rest": [train.y[[9, 2, 2]]]})
    assert_equal(second, first)


@pytest.mark.parametrize(
    "change",
    [
        lambda samples: samples.reverse(),
        lambda samples: samples.insert(1, samples.pop()),
        lambda samples: samples.pop(),
        lambda samples: samples.append(samples[1]),
        lambda samples: samples[2].update(x=samples[2]["x"] * 2),
        lambda samples: samples[1]["x"].mul_(3),
        lambda samples: [sample["x"].t_() for sample in samples],
        lambda samples: setattr(samples[1]["x"], "data", torch.ones(3, 5)),
        lambda samples: [sample["x"].unsqueeze_(0) for sample in samples],
    ],
)
def test_a_collate_function_may_change_the_samples_first(train, change):
    samples = RowDataset(train.path, {"x": "x"}).__getitems__([9, 2, 5, 7])
    expected = [{"x": torch.tensor(train.x[i])} for i in (9, 2, 5, 7)]
    change(samples)
    change(expected)
    assert_equal(default_collate(samples), default_collate(expected))


def test_the_first_sample_acts_as_a_plain_tensor(train, tmp_path):
    x, y = RowDataset(train.path, ("x", "y")).__getitems__([3, 4])[0]
    torch.save(x, tmp_path / "x.pt")
    copies = [x + 0, copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(tmp_path / "x.pt")]
    assert {type(each) for each in copies} == {torch.Tensor}
    assert_equal(copies, [train.x[3]] * 4)
    assert (repr(y), f"{y:02d}") == ("tensor(3)", "03")


def test_reading_works_in_inference_mode(train):
    with torch.inference_mode():
        batch = next(iter(DataLoader(RowDataset(train.path, "x"), 4)))
    assert_equal(batch, train.x[:4])


class Doubled(RowDataset):
    def __getitem__(self, index):
        assert type(index) is int
        return super().__getitem__(index) * 2


class DoubledTogether(Doubled):
    def __getitems__(self, indices):
        return [sample * 2 for sample in RowDataset.__getitems__(self, indices)]


class Quadrupled(DoubledTogether):
    def __getitem__(self, index):
        return super().__getitem__(index) * 2


@pytest.mark.parametrize(("kind", "factor"), [(Doubled, 2), (DoubledTogether, 2), (Quadrupled, 4)])
def test_an_overridden_getitem_runs_once_for_every_sample(train, kind, factor):
    assert_samples(kind(train.path, "x"), list(train.x * factor))


def test_a_pickle_holds_no_data(tmp_path):
    x = numbers((50_000, 4))
    np.savez_compressed(tmp_path / "a.npz", x=x)
    write_h5(tmp_path / "b.h5", {"x": x})
    ds = RowDataset(tmp_path, Field("x", cache=True))
    ds[0], ds[[1, -1]]
    pickled = pickle.dumps(ds)
    assert len(pickled) < 10_000
    assert_equal(pickle.loads(pickled)[49_999:50_001], x[[-1, 0]])
    assert_equal(copy.deepcopy(ds)[-1], x[-1])


def test_a_fallback_is_warned_of_once_and_explained(tmp_path, recwarn):
    path = write_h5(
        tmp_path / "a.h5", {"x": numbers(9, "i4"), "y": numbers(9, "i4")}, scaleoffset=0
    )
    ds = RowDataset([path, path], ("x", "y"))
    ds[:5]
    (warning,) = recwarn.list
    assert (warning.category, warning.filename) == (h5feed.FallbackWarning, __file__)
    assert "scale-offset" in str(warning.message)
    assert "sample[1]" in ds.explain()
    assert "fallback to h5py" in ds.explain()


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ("z", KeyError, 'train.h5: no "z": the file has no "z" .it has group, scalar, short, x, y'),
        ("group", KeyError, "is a group, not an array"),
        (None, ValueError, "train.h5 holds 4 arrays: scalar, short, x, y"),
        (("x", "short"), ValueError, '"x" has 103 rows, but "short" has 7'),
        ("scalar", ValueError, '"scalar" is a scalar.*whole=True'),
        (Field("x", whole=True), ValueError, "no field has rows"),
        (["x", "y"], TypeError, "use a tuple"),
        (("x", 3), TypeError, "3 is not a field"),
        ((), ValueError, "empty"),
        (("x", [1, 2]), ValueError, "train.h5: .* 2 entries, but there are 103"),
    ],
)
def test_bad_fields_fail_at_construction(train, fields, error, words):
    with h5py.File(train.path, "a") as file:
        file["short"], file["scalar"] = np.arange(7), 1
        file.create_group("group")
    with pytest.raises(error, match=words):
        RowDataset(train.path, fields)


@pytest.mark.parametrize("index", [103, -104, [0, 103], np.array([-104]), [2**70], [True]])
def test_an_index_out_of_range_names_the_file(train, index):
    with pytest.raises(IndexError, match=r"train\.h5.*103 samples"):
        RowDataset(train.path, "x")[index]


@pytest.mark.parametrize("index", [1.0, [1.5], "x", None, [[1, 2]]])
def test_an_index_of_the_wrong_type_is_refused(train, index):
    with pytest.raises(TypeError, match="chosen by an integer"):
        RowDataset(train.path, "x")[index]
