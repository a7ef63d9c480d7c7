"""Real DataLoaders, with real worker processes."""

import os

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, random_split

import h5feed
from h5feed import Field, ItemDataset, Loader, RowDataset
from oracle import assert_equal, descriptors_of, in_fork, numbers, run_python, write_h5

METHODS = [None, "fork", "spawn", "forkserver"]


def workers(method, **options):
    return {"num_workers": 2, "multiprocessing_context": method, **options} if method else {}


class OpenedInInit(torch.utils.data.Dataset):
    def __init__(self, path, native):
        self.file = h5feed.open(path, native=native)
        self.x = self.file["x"]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.file["y"][index]


@pytest.mark.parametrize("method", METHODS)
def test_values_are_right_under_every_start_method(train, tmp_path, method):
    arrays = {"x": train.x, "y": train.y}
    np.savez(tmp_path / "stored.npz", **arrays)
    np.savez_compressed(tmp_path / "deflated.npz", **arrays)
    gzip = write_h5(tmp_path / "gzip.h5", arrays, compression="gzip")
    parts = {"cached": RowDataset(gzip, (Field("x", cache=True), "y"))}
    for native in (True, False):
        for path in (train.path, gzip, tmp_path / "stored.npz", tmp_path / "deflated.npz"):
            ds = RowDataset(path, ("x", "y"), native=native)
            parts[f"{path.name} {native}"] = ds
            parts[f"own {path.name} {native}"] = OpenedInInit(path, native)
            parts[f"subset {path.name} {native}"] = Subset(ds, range(103))
            parts[f"concat {path.name} {native}"] = ConcatDataset(random_split(ds, [50, 53]))
    ds = StackDataset(**parts)
    ds[0]  # a read in the parent
    loader = DataLoader(ds, 16, shuffle=True, **workers(method, persistent_workers=True))
    for _ in range(2):
        batches = list(loader)
        for name in parts:
            x, y = (torch.cat([batch[name][i] for batch in batches]) for i in (0, 1))
            assert sorted(y.tolist()) == train.y.tolist(), name
            assert_equal(x, train.x[y])


@pytest.mark.parametrize("method", METHODS[1:])
def test_loader_reads_in_workers_under_every_start_method(train, method):
    parts = [RowDataset(train.path, ("x", "y"), native=native) for native in (True, False)]
    loader = Loader(ConcatDataset(parts), 16, shuffle=True, **workers(method))
    x, y = map(torch.cat, zip(*loader, strict=True))
    assert sorted(y.tolist()) == sorted([*train.y, *train.y])
    assert_equal(x, train.x[y])


def was_not_copied(samples):
    batch = torch.utils.data.default_collate(samples)
    return batch.is_shared() and batch.data_ptr() == samples[0].data_ptr()


def test_a_worker_reads_straight_into_shared_memory(train):
    loader = DataLoader(RowDataset(train.path, "x"), 16, collate_fn=was_not_copied, num_workers=2)
    assert list(loader) == [True] * 7


def test_a_worker_can_send_its_samples_uncollated(train):
    loader = DataLoader(RowDataset(train.path, "x"), 16, collate_fn=list, num_workers=1)
    assert_equal([sample for batch in loader for sample in batch], list(train.x))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_with_a_member_per_sample_works_with_two_workers(tmp_path, native, save):
    x = numbers((600, 40))
    save(tmp_path / "clips.npz", *x)
    ds = ItemDataset(tmp_path / "clips.npz", keys="*", native=native)
    ds[0]
    assert_equal(torch.cat(list(DataLoader(ds, 8, num_workers=2))), x)


def test_two_runs_share_a_folder_of_one_sample_files(tmp_path):
    for i in range(100):
        write_h5(tmp_path / f"{i}.h5", {"data": [i]})
    first = iter(DataLoader(ItemDataset(tmp_path, "data"), 10, num_workers=2))
    seen = [next(first)]
    script = """
        import sys, h5py, h5feed
        ds = h5feed.ItemDataset(sys.argv[1], "data")
        print(sum(int(batch.sum()) for batch in h5feed.Loader(ds, 10)))
        h5py.File(ds.files[0], "r").close()
    """
    assert run_python(script, tmp_path) == "4950\n"
    assert torch.cat([*seen, *first]).ravel().tolist() == list(range(100))


def test_a_forked_child_reads_through_its_own_descriptor(train):
    array = h5feed.open(train.path)["x"]
    array[0]
    (inherited,) = descriptors_of(train.path)
    os.lseek(inherited, 7, os.SEEK_SET)  # the position is shared by all copies of a descriptor

    def child():
        row = array[5]
        return row, [os.lseek(each, 0, os.SEEK_CUR) for each in descriptors_of(train.path)]

    row, positions = in_fork(child)
    assert positions == [0]
    np.testing.assert_array_equal(row, train.x[5])
    assert descriptors_of(train.path) == {inherited}


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_an_error_keeps_its_type_and_message_across_a_worker(train, tmp_path, kind):
    text = RowDataset(write_h5(tmp_path / "text.h5", {"t": np.array([b"\xff"])}))
    with pytest.raises(UnicodeDecodeError, match=r"text\.h5"):
        list(kind(text, num_workers=1))
    ds = RowDataset(train.path, "x")
    with h5py.File(train.path, "a") as file:
        file["z"] = np.arange(1000)
    with pytest.raises(h5feed.FileChangedError, match=r'train\.h5: "x" changed'):
        list(kind(ds, 8, num_workers=1))
