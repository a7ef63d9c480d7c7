"""Lists, folders and links as people really have them."""

import os

import h5py
import pytest

import h5feed
from h5feed import Attr, Field, ItemDataset, RowDataset
from h5feed.index import cache
from oracle import write_h5


@pytest.mark.parametrize("blank", ["", " ", "\r", b""])
def test_a_blank_in_any_list_is_refused_by_its_position(train, blank):
    makers = {
        "files": lambda: RowDataset([train.path, blank], "x"),
        "file": lambda: RowDataset([train.path] * 2, Field("x", file=[train.path, blank])),
        "groups": lambda: RowDataset(train.path, "x", groups=["/", blank]),
        "keys": lambda: ItemDataset(train.path, keys=["x", blank]),
    }
    for argument, make in makers.items():
        with pytest.raises(ValueError, match=rf"`{argument}\[1\]` is blank"):
            make()


def test_a_directory_passes_over_backups_and_unfinished_downloads(tmp_path):
    for name in ("a.h5", "a.h5.bak", "a.h5~", "b.nc", "b.nc.part", "c.h5.0001", "old", "d.part1"):
        write_h5(tmp_path / name, {"x": [1]})
    names = [os.path.basename(each) for each in RowDataset(tmp_path).files]
    assert names == ["a.h5", "b.nc", "c.h5.0001", "d.part1", "old"]


def test_a_glob_passes_over_folders_that_cannot_be_read(tmp_path, monkeypatch):
    for name in ("lost+found", "private", "train"):
        (tmp_path / name).mkdir()
    path, listdir = write_h5(tmp_path / "train" / "a.h5", {"x": [1]}), os.listdir

    def refusing(folder):
        if folder.endswith(("lost+found", "private")):
            raise PermissionError
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    for pattern in ("*/*.h5", "**/*.h5"):
        with pytest.warns(UserWarning, match="passes over .*private") as caught:
            assert RowDataset(tmp_path / pattern).files == [str(path)]
        assert not any("lost+found" in str(each.message) for each in caught)


@pytest.mark.parametrize("hard", [False, True])
def test_groups_that_link_to_one_another_are_entered_once(tmp_path, hard):
    with h5py.File(
        path := write_h5(tmp_path / "a.h5", {f"cam{i}/x": [i] for i in range(12)}), "a"
    ) as file:
        for i in range(12):
            for j in set(range(12)) - {i}:
                file[f"cam{i}/a{j}"] = file[f"cam{j}"] if hard else h5py.SoftLink(f"/cam{j}")
    for ds in (ItemDataset(path, ".", keys="**/x"), ItemDataset(path, keys="**")):
        assert sorted(ds[:].ravel().tolist()) == list(range(12))
        assert hard or ds.keys == [f"cam{i}/x" for i in range(12)]
    assert hard or ItemDataset(path, "*")[0]["cam3/a5/x"] == 5


def write(path, mode="w", **items):
    with h5py.File(path, mode) as file:
        file.update({key.replace("_", "/"): value for key, value in items.items()})


def set_label(value):
    with h5py.File("end.h5", "a") as file:
        file["g"].attrs["label"] = value


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"fields": Attr("label", of="g")}, lambda: set_label(2)),
        ({"fields": "g/e0/x"}, lambda: write("middle.h5", g=h5py.ExternalLink("other.h5", "g"))),
        ({"fields": "x", "keys": "g/*"}, lambda: write("end.h5", "a", g_e1_x=[5])),
        ({"fields": Field("g/e0/y", default=0)}, lambda: write("end.h5", "a", g_e0_y=5)),
    ],
)
def test_an_index_cache_notices_a_change_behind_external_links(
    tmp_path, monkeypatch, options, change
):
    monkeypatch.chdir(tmp_path)
    write("end.h5", g_e0_x=[1])
    write("other.h5", g_e0_x=[2])
    set_label(1)
    write("middle.h5", g=h5py.ExternalLink("end.h5", "g"))
    write("a.h5", link=h5py.ExternalLink("middle.h5", "/"), g=h5py.SoftLink("link/g"))
    for path in tmp_path.iterdir():
        os.utime(path, (1e9, 1e9))
    before = ItemDataset("a.h5", **options, index_cache="index")[:].tolist()
    change()
    after = ItemDataset("a.h5", **options, index_cache="index")[:].tolist()
    assert before != after == ItemDataset("a.h5", **options)[:].tolist()


def test_a_cache_that_cannot_be_written_is_found_before_the_scan(train, monkeypatch):
    monkeypatch.setattr(cache, "scan", None)
    with pytest.raises(OSError, match="cannot be written"):
        RowDataset(train.path, "x", index_cache="/proc/nowhere/index")


def test_a_writer_in_this_process_is_not_blamed_on_another(train):
    tables = pytest.importorskip("tables")
    with (
        tables.open_file(train.path, "a"),
        pytest.raises(OSError, match="this process has it open"),
    ):
        h5feed.open(train.path)
