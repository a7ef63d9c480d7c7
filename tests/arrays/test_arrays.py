import pickle

import h5py
import numpy as np
import pytest
import torch

import h5feed
from oracle import assert_same, descriptors_of, run_python, write_h5


def test_a_group_is_a_read_only_mapping(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"g/h/x": [1, 2], "y": [3]})
    with h5py.File(path, "a") as file:
        file.attrs["title"], file["g/h/x"].attrs["scale"] = "demo", [0.5]
    with h5feed.open(path) as group:
        assert (list(group), len(group), group.get("z")) == (["g", "y"], 2, None)
        assert "g/h" in group and "g/x" not in group
        assert dict(group.attrs) == {"title": "demo"}
        array = group["g"]["h//x"]
        assert group["g"]["/y"][0] == 3
        with pytest.raises(TypeError):
            group["z"] = 1
    assert not descriptors_of(path)
    assert (array.shape, array.ndim, len(array), array.attrs["scale"]) == ((2,), 1, 2, 0.5)
    assert_same(np.asarray(array), np.array([1, 2]))


def test_tensors_index_as_arrays_do(train, native):
    array = h5feed.open(train.path, native=native)["x"]
    for index in (torch.tensor([5, -1, 5]), torch.tensor(5), torch.arange(103) > 99):
        assert_same(array[index], train.x[index.numpy()])


@pytest.mark.parametrize("index", [103, -104, [0, 103], (0, 3), (0, 0, 0, 0), 1.5, [True], 2**70])
def test_a_bad_index_names_the_array(train, native, index):
    with pytest.raises(IndexError, match=r'train\.h5: "x"'):
        h5feed.open(train.path, native=native)["x"][index]


def test_read_fills_a_buffer_of_the_callers(train, native):
    array = h5feed.open(train.path, native=native)["x"]
    for out in (
        np.empty((2, 3, 5), "f4"),
        np.empty((2, 3, 10), "f4")[..., ::2],
        torch.empty(2, 3, 5),
    ):
        assert array.read([7, 1], out=out) is out
        np.testing.assert_array_equal(out, train.x[[7, 1]])
    for out in (np.empty((3, 3, 5), "f4"), np.empty((2, 3, 5), "f8"), bytes(120)):
        with pytest.raises(ValueError, match="`out` must be a writable float32 array"):
            array.read([7, 1], out=out)


def test_results_belong_to_the_caller(train, native):
    array = h5feed.open(train.path, native=native)["x"]
    array[3][:], array[:][:] = -1, -1
    assert_same(array[:], train.x)


def test_groups_and_arrays_can_be_pickled(train, native):
    group = h5feed.open(train.path, native=native)
    group["x"][0]
    copies = pickle.loads(pickle.dumps((group, group["x"])))
    assert_same(copies[0]["y"][:], train.y)
    assert_same(copies[1][:], train.x)


def test_opening_a_file_does_not_import_torch(train):
    script = (
        "import sys, h5feed; h5feed.open(sys.argv[1])['x'][[1, 0]]; print('torch' in sys.modules)"
    )
    assert run_python(script, train.path) == "False\n"


def test_every_public_name_resolves():
    assert [getattr(h5feed, name).__name__ for name in h5feed.__all__] == h5feed.__all__
    for error in (h5feed.FormatError, h5feed.FileChangedError):
        assert issubclass(error, h5feed.H5FeedError) and issubclass(error, OSError)
