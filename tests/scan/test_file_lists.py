"""Lists, folders and links as people really have them."""

import itertools
import os

import h5py
import pytest

import h5feed
from h5feed import Attr, Field, ItemDataset, RowDataset
from h5feed.scan import cache
from h5feed.scan.patterns import find_files
from oracle import in_fork, write_h5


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


def test_a_glob_names_the_folders_that_cannot_be_read(tmp_path, monkeypatch):
    for name in ("lost+found", "private", "secret", "train"):
        (tmp_path / name).mkdir()
    path, listdir = write_h5(tmp_path / "train" / "a.h5", {"x": [1]}), os.listdir

    def refusing(folder):
        if folder.endswith(("lost+found", "private", "secret")):
            raise PermissionError
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    for pattern in ("*/*.h5", "**/*.h5"):
        with pytest.raises(PermissionError, match=r"in \S*private, \S*secret, which you may not"):
            RowDataset(tmp_path / pattern)
    for name in ("private", "secret"):
        (tmp_path / name).rmdir()
    assert RowDataset(tmp_path / "*/*.h5").files == [str(path)]


def test_a_folder_that_cannot_be_entered_is_named_too(tmp_path):
    def build():
        os.chdir(tmp_path)
        os.chroot(".") if os.getuid() == 0 else None
        os.setuid(os.getuid() or 65534)  # root may enter any folder
        return find_files("*/a.h5")

    for name, mode in (("open", 0o755), ("shut", 0)):
        (tmp_path / name).mkdir()
        write_h5(tmp_path / name / "a.h5", {"x": [1]})
        (tmp_path / name).chmod(mode)
    tmp_path.chmod(0o755)
    with pytest.raises(PermissionError, match="shut, which you may not read"):
        in_fork(build)
    (tmp_path / "shut").chmod(0o755)


def test_one_error_names_every_file_of_a_directory_that_cannot_be_read(tmp_path):
    for name in ("good.nc", "shard-1", "unpacked.h5"):
        write_h5(tmp_path / name, {"x": [1]})
    harmless = {"README": b"Notes", "_SUCCESS": b"", "a.csv": b"", "unpacked.h5.gz": b"\x1f\x8b"}
    bad = {"shard-2": b"", "old.cdf": b"CDF\x01", "old.mat": b"MATLAB 5.0", "b.h5.gz": b"\x1f\x8b"}
    bad |= {f"{i}.nwb": b"version https://git-lfs" for i in range(20)}
    for name, content in harmless.items():
        (tmp_path / name).write_bytes(content)
    assert len(RowDataset(tmp_path, "x")) == 3
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(h5feed.FormatError, match="24 of 27 files cannot be read") as caught:
        RowDataset(tmp_path, "x")
    assert all(f"/{name}" in str(caught.value) for name in bad)


def test_a_file_or_group_is_taken_once_under_its_own_name(tmp_path):
    (data := tmp_path / "data").mkdir()
    first, second = (write_h5(data / f"run{i}.h5", {"ep1/x": [i], "ep2/x": [i]}) for i in (1, 2))
    (data / "latest.h5").symlink_to("run2.h5")
    os.link(first, data / "same.h5")
    (tmp_path / "alias").symlink_to("data")
    for files in (data, data / "*.h5", tmp_path / "*" / "*.h5"):
        assert RowDataset(files, "ep1/x").files == [str(first), str(second)]
    assert len(RowDataset([second, data / "latest.h5"], "ep1/x")) == 2
    with h5py.File(first, "a") as file:
        file["best"], file["hard"] = h5py.SoftLink("/ep2"), file["ep1"]
        file["far"], file["farther"] = (h5py.ExternalLink("run2.h5", "ep1") for _ in range(2))
    assert RowDataset(first, "x", groups="*").keys == ["ep1", "ep2", "far"]
    assert ItemDataset(first, keys="*/x").keys == ["ep1/x", "ep2/x", "far/x"]


@pytest.mark.parametrize("labels", ["y/case{}.h5", "y/label_0{}.h5", "{}/y/data.h5"])
def test_other_files_are_paired_by_name(tmp_path, labels):
    inputs = "{}/x/data.h5" if labels[0] == "{" else "x/case{}.h5"
    for name, n in itertools.product((inputs, labels), (1, 2, 3)):
        (tmp_path / name.format(n)).parent.mkdir(parents=True, exist_ok=True)
        write_h5(tmp_path / name.format(n), {"n": [n]})
    files = [tmp_path / inputs.format(n) for n in (3, 1, 2, 3)]
    x, y = RowDataset(files, ("n", Field("n", file=tmp_path / labels.format("*"))))[:]
    assert x.tolist() == y.tolist() == [3, 1, 2, 3]


def test_files_are_not_paired_by_position_against_their_names(tmp_path):
    for name in ("x/a", "x/b", "y/a", "y/c", "z/first", "z/second"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_h5(tmp_path / f"{name}.h5", {"n": [name]})
    files = sorted((tmp_path / "x").iterdir())
    with pytest.raises(ValueError, match=r"it has c\.h5 in place of b\.h5\. Give `file` a list"):
        RowDataset(files, Field("n", file=tmp_path / "y"))
    with pytest.raises(ValueError, match="nothing says which belong together"):
        RowDataset(files[::-1], Field("n", file=tmp_path / "z"))
    assert RowDataset(files, Field("n", file=tmp_path / "z"))[:] == ["z/first", "z/second"]
    assert RowDataset(files, Field("n", file=files[::-1]))[:] == ["x/b", "x/a"]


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
