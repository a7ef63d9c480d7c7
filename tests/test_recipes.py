"""The layouts of well-known training sets, each against a plain h5py implementation."""

import h5py
import numpy as np
import pytest

from h5feed import Attr, Field, ItemDataset, Mask, Origin, RowDataset
from oracle import assert_samples, numbers, write_h5


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_folder(folder, count, make):
    folder.mkdir()
    return [write_h5(folder / f"{i}.h5", make(i)) for i in range(count)]


def test_rows_of_many_files(tmp_path, native):
    paths = write_folder(
        tmp_path / "train", 11, lambda i: {"x": numbers((3, 4), seed=i), "y": [i] * 3}
    )
    files = map(h5py.File, paths)
    expected = [{"image": f["x"][r], "label": f["y"][r]} for f in files for r in range(3)]
    assert_samples(RowDataset("train/*.h5", {"image": "x", "label": "y"}, native=native), expected)


def test_one_file_per_sample(tmp_path, native):
    paths = write_folder(tmp_path / "data_h5", 12, lambda i: {"data": numbers((3, 4), "u1", i)})
    expected = [file["data"][...].astype("f4") for file in map(h5py.File, paths)]
    assert_samples(ItemDataset("data_h5/*.h5", Field("data", dtype="f4"), native=native), expected)


def test_patchcamelyon(native):
    write_h5("x.h5", {"x": numbers((9, 96, 96, 3), "u1")})
    write_h5("y.h5", {"y": numbers((9, 1, 1, 1), "u1")})
    expected = [(h5py.File("x.h5")["x"][i], h5py.File("y.h5")["y"][i, 0, 0, 0]) for i in range(9)]
    ds = RowDataset("x.h5", ("x", Field("y", file="y.h5", select=(0, 0, 0))), native=native)
    assert_samples(ds, expected)


def test_robomimic(native):
    lengths, arrays, expected = {0: 14, 2: 3, 10: 11}, {"mask/train": [b"demo_0"]}, []
    for i, n in lengths.items():
        arrays[f"data/demo_{i}/obs/image"] = numbers((n, 8, 8, 3), "u1", i)
        arrays[f"data/demo_{i}/actions"] = numbers((n, 7), "f8", i)
    with h5py.File(write_h5("demos.hdf5", arrays)) as file:
        for i, n in lengths.items():
            demo = file[f"data/demo_{i}"]
            for t in range(n):
                actions = np.stack([demo["actions"][min(t + k, n - 1)] for k in range(10)])
                valid = t + np.arange(10) < n
                expected.append({"obs": demo["obs/image"][t], "valid": valid, "actions": actions})
    actions = Field("actions", window=range(10), pad="edge")
    fields = {"obs": "obs/image", "valid": Mask(range(10)), "actions": actions}
    assert_samples(RowDataset("demos.hdf5", fields, groups="data/demo_*", native=native), expected)


def test_fourcastnet(tmp_path, native):
    paths = write_folder(
        tmp_path / "era5", 2, lambda i: {"fields": numbers((4, 5, 721, 8), seed=i)}
    )
    channels, years = [3, 0], [file["fields"] for file in map(h5py.File, paths)]
    expected = [(y[t][channels, :720], y[t + 1][channels, :720]) for y in years for t in range(3)]
    crop = np.s_[channels, :720]
    fields = (Field("fields", select=crop), Field("fields", select=crop, shift=1))
    assert_samples(RowDataset("era5/*.h5", fields, native=native), expected)


def test_fastmri(tmp_path, native):
    def scan(i):
        return {"kspace": numbers((3 + i, 2, 6, 5), "c8", i), "mask": numbers(5, seed=i)}

    expected = []
    for i, path in enumerate(write_folder(tmp_path / "knee", 3, scan)):
        with h5py.File(path, "a") as file:
            file.attrs["max"] = i / 7
            for row, kspace in enumerate(file["kspace"]):
                expected.append((kspace, file["mask"][...], file.attrs["max"], np.int64(row)))
    fields = ("kspace", Field("mask", whole=True), Attr("max"), Origin("row"))
    assert_samples(RowDataset("knee/*.h5", fields, native=native), expected)


def test_particle_physics(native):
    tracks = np.zeros((8, 40), [("eta", "f2"), ("valid", "?"), ("pt", "f4")])
    tracks["eta"], tracks["pt"] = numbers((8, 40)), numbers((8, 40), seed=1)
    with h5py.File(write_h5("jets.h5", {"tracks": tracks}, compression="lzf")) as file:
        expected = [np.stack([jet["pt"], jet["eta"]], -1).astype("f4") for jet in file["tracks"]]
    ds = RowDataset("jets.h5", Field("tracks", columns=["pt", "eta"], dtype="f4"), native=native)
    assert_samples(ds, expected)
