"""Files that are not what they seem, odd paths, and the limits on what a file may claim."""

import gzip
import os
import pickle
import zipfile

import h5py
import numpy as np
import pytest

import h5feed
from builders import npy, with_header, write_zip
from oracle import in_fork, numbers, run_python, write_h5


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (bytes(5000), "unfinished download"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (gzip.compress(b"\x89HDF\r\n\x1a\n"), "gunzip"),
        (b"MATLAB 5.0 MAT-file" + bytes(200), "save -v7.3"),
        (b"CDF\x01" + bytes(60), "netCDF-3"),
        (b"<!DOCTYPE html>", "web page"),
        (pickle.dumps([1]), "pickle"),
        (b"a,b\n1,2\n", "not an HDF5, npz or npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named(tmp_path, content, words):
    (tmp_path / "a.h5").write_bytes(content)
    for start in (h5feed.open, h5feed.RowDataset):
        with pytest.raises(h5feed.FormatError, match=rf"a\.h5 is .*{words}"):
            start(tmp_path / "a.h5")


@pytest.mark.parametrize("save", [lambda path, x: write_h5(path, {"x": x}), np.savez, np.save])
def test_a_half_downloaded_file_is_named(tmp_path, save):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, numbers((100, 100)))
    os.truncate(path, 20_000)
    with pytest.raises(h5feed.FormatError, match=rf"{path.name}.*truncated.*Download it again"):
        h5feed.RowDataset(path)


def test_what_is_not_a_data_file_at_all(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    write_zip(tmp_path / "photos.zip", [("a.jpg", b"...")])
    for name, error, words in [
        ("absent", FileNotFoundError, "absent cannot be opened"),
        ("", IsADirectoryError, "is a directory"),
        ("pipe", h5feed.FormatError, "pipe or device"),
        ("photos.zip", h5feed.FormatError, "no npy arrays"),
    ]:
        with pytest.raises(error, match=words):
            h5feed.open(tmp_path / name)


def test_a_read_only_folder_works_and_no_permission_is_named(train, tmp_path, native):
    secret = write_h5(tmp_path / "secret.h5", {"x": [1]})
    h5feed.RowDataset(train.path, "y", native=native)[:2]  # for the imports
    for path, mode in ((secret, 0), (train.path, 0o444), (tmp_path, 0o555)):
        path.chmod(mode)

    def child():
        folder = f"/proc/self/fd/{os.open(tmp_path, os.O_RDONLY)}"
        if os.getuid() == 0:  # who may read anything, and whose temporary folder nobody else may
            os.chroot(tmp_path)
            os.setuid(65534)
            folder = ""
        with pytest.raises(PermissionError, match=r"secret\.h5 cannot be opened.*read access"):
            h5feed.open(f"{folder}/secret.h5")
        return h5feed.RowDataset(f"{folder}/train.h5", "y", native=native)[:3].tolist()

    try:
        assert in_fork(child) == [0, 1, 2]
    finally:
        tmp_path.chmod(0o755)


@pytest.mark.parametrize(
    "name", ["with space.h5", "[1]*?.h5", "données 数据.H5", "nameless", "a.npz"]
)
def test_any_name_works(tmp_path, monkeypatch, native, name):
    write_h5(tmp_path / name, {"x": [4, 5]})
    (tmp_path / "link").symlink_to(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (tmp_path / name, f"~/{name}", tmp_path / "link", os.fsencode(tmp_path / name)):
        assert h5feed.open(path, native=native)["x"][1] == 5
        assert h5feed.RowDataset(path, native=native)[1] == 5


def test_names_in_a_file_cannot_drive_the_terminal(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"\x1b[2Jx": [1], "\x9by": [2]})
    with pytest.raises(ValueError) as caught:
        h5feed.RowDataset(path)
    array = h5feed.open(path)["\x1b[2Jx"]
    for text in (
        str(caught.value),
        repr(array),
        array.explain(),
        h5feed.RowDataset(path, "*").explain(),
    ):
        assert r"\x1b[2Jx" in text
        assert text.replace("\n", "").isprintable()


def test_groups_nested_past_the_limit_can_be_named_but_not_searched(tmp_path):
    key = "g/" * 300 + "x"
    path = write_h5(tmp_path / "a.h5", {key: [1]})
    assert h5feed.RowDataset(path, key)[0] == 1
    with pytest.raises(h5feed.FormatError, match="more than 200 deep"):
        h5feed.RowDataset(path)


def test_impossible_claims_are_refused_within_2_gb(tmp_path):
    def header(shape, descr="'<f8'"):
        return with_header(
            f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
        )

    claims = {
        "large": header((10**12,)),
        "overflowing": header((2**62, 2**62, 4)),
        "negative": header((-1, -8)),
        "wide": header((1,), "[('a', 'f8', (2147483647, 2147483647))]"),
        "code": header("__import__('os').abort()"),
        "nested": header("(" * 20_000 + ")" * 20_000),
        "long header": b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(200_000),
    }
    for name, content in claims.items():
        (tmp_path / f"{name}.npy").write_bytes(content)
        write_zip(tmp_path / f"{name}.npz", [("x.npy", content)], zipfile.ZIP_DEFLATED)
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        file.create_dataset("x", (2**40, 2**10), "f8", chunks=(1, 2**10))
    with h5py.File(tmp_path / "overflowing.h5", "w") as file:
        file.create_dataset("x", (2**31, 2**31), "f8", chunks=(1, 1))
    bomb = write_zip(
        tmp_path / "bomb.npz", [("x.npy", npy(np.zeros(9)) + bytes(1 << 26))], zipfile.ZIP_BZIP2
    )
    script = """
        import pathlib, resource, sys, h5feed
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                group = h5feed.open(path)
                print(path.name, "read", group[next(iter(group))][...].size)
            except (h5feed.FormatError, MemoryError) as error:
                print(path.name, "refused", path.name in str(error))
    """
    lines = set(run_python(script, tmp_path).splitlines())
    refused = {f"{path.name} refused True" for path in tmp_path.iterdir() if path != bomb}
    assert lines == {*refused, "bomb.npz read 9"}
