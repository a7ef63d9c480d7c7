"""What every way of fetching bytes must do. The `back_end` fixture runs each test on all."""

import os
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

import h5feed
from builders import ragged
from h5feed import Field, FileChangedError, Loader, RowDataset
from h5feed.transforms import CenterCrop, Normalize
from oracle import assert_equal, assert_same, in_fork, mixed_indices, numbers, write_h5

X = numbers((300, 7, 101), "i2")
WRITERS = {
    "a.npy": lambda path: np.save(path, X),
    "stored.npz": lambda path: np.savez(path, x=X),
    "deflated.npz": lambda path: np.savez_compressed(path, x=X),
    "plain.h5": lambda path: write_h5(path, {"x": X}),
    "user_block.h5": lambda path: write_h5(path, {"x": X}, userblock_size=512),
    "chunked.h5": lambda path: write_h5(path, {"x": X}, chunks=(16, 3, 50)),
    "gzip.h5": lambda path: write_h5(path, {"x": X}, chunks=(16, 3, 50), compression="gzip"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_its_values_up_to_the_last_byte(back_end, tmp_path, name, native):
    WRITERS[name](tmp_path / name)
    (array,) = h5feed.open(back_end(tmp_path / name), native=native).values()
    for index in (*mixed_indices(X.shape), -1, (-1, -1, -1)):
        assert_same(array[index], X[index])


@pytest.mark.parametrize("name", WRITERS)
def test_crops_and_scales_are_compiled_into_any_read(back_end, tmp_path, name):
    WRITERS[name](tmp_path / name)
    field = Field(None, transform=[CenterCrop((3, 41)), Normalize(8, 2)])
    rows = np.random.default_rng(0).integers(0, len(X), 500)
    got = RowDataset(back_end(tmp_path / name), field)[rows]
    assert_equal(got, ((X[rows, 2:5, 30:71] - 8) / 2).astype("f4"))


def test_variable_length_values(back_end, tmp_path):
    rows = [np.arange(n * 37 % 900, dtype="f4") for n in range(200)]
    ds = RowDataset(back_end(write_h5(tmp_path / "a.h5", {"x": ragged(rows, "f4")})))
    assert_equal(ds[::-1], rows[::-1])


def test_a_row_that_is_longer_than_any_request(back_end, tmp_path):
    x = np.random.default_rng(0).integers(0, 255, (3, 9_000_001), "u1")
    ds = RowDataset(back_end(write_h5(tmp_path / "a.h5", {"x": x})))
    assert_equal(ds[[2, 0, 2]], x[[2, 0, 2]])


def test_one_batch_from_many_files(back_end, tmp_path):
    paths = [
        back_end(write_h5(tmp_path / f"{n}.h5", {"x": X[n : n + 2]})) for n in range(0, 140, 2)
    ]
    assert_equal(RowDataset(paths)[::-1], X[139::-1])


def test_copies_children_and_workers_read_by_themselves(back_end, tmp_path):
    ds = RowDataset(back_end(write_h5(tmp_path / "a.h5", {"x": X})))
    assert_equal(ds[:], X)
    assert_equal(pickle.loads(pickle.dumps(ds))[:], X)
    assert_same(in_fork(lambda: ds[:].numpy()), X)
    for kind in (Loader, DataLoader):
        assert_same(np.concatenate(list(kind(ds, 32, num_workers=2))), X)


@pytest.mark.parametrize("name", ["plain.h5", "gzip.h5"])
@pytest.mark.parametrize("change", ["cut", "rewritten"])
def test_a_file_that_changes_is_never_read(back_end, tmp_path, name, change):
    WRITERS[name](path := tmp_path / name)
    ds = RowDataset(back_end(path))
    assert_equal(ds[:4], X[:4])
    if change == "cut":
        os.truncate(path, path.stat().st_size // 2)
    else:
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, (1, 1))
    with pytest.raises(FileChangedError, match=name):
        ds[200:]
