import io
import os
import zipfile

import numpy as np
import pytest

import h5feed
from builders import npy, with_header, write_zip
from oracle import (
    assert_matches_numpy,
    assert_reads_like,
    assert_samples,
    bytes_read,
    numbers,
    patch,
    run_python,
)

X = numbers((9, 4, 3), ">i4")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("zip64", [False, True])  # which lengthens only the local extra field
@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_members_in_any_order_and_compression(tmp_path, method, zip64, order):
    members = [("pad", b"odd"), ("x.npy", npy(X.copy(order)))]
    path = write_zip(
        tmp_path / "a.npz", members, getattr(zipfile, f"ZIP_{method}"), force_zip64=zip64
    )
    assert_matches_numpy(path, native=method in ("STORED", "DEFLATED"))
    assert_samples(h5feed.RowDataset(path), list(X))


@pytest.mark.parametrize("values", [X, X.T, np.array(5), np.zeros((0, 2))])
def test_an_npy_file_is_a_group_of_one(tmp_path, native, values):
    np.save(tmp_path / "a.npy", values)
    group = h5feed.open(tmp_path / "a.npy", native=native)
    assert list(group) == ["arr_0"]
    assert_reads_like(group["arr_0"], values)


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("prefix", [b"", b"#!/bin/sh\n"])
def test_data_descriptors_and_a_prefix(tmp_path, prefix):
    content = write_zip(Unseekable(), [("x.npy", npy(X))]).getvalue()
    (tmp_path / "a.npz").write_bytes(prefix + content)
    assert_reads_like(h5feed.open(tmp_path / "a.npz")["x"], X)


def test_names_resolve_as_in_numpy(tmp_path):
    names = ["twice.npy", "twice.npy", "x", "x.npy", "bare", "a/b.npy"]
    members = [(name, npy(np.array([i]))) for i, name in enumerate(names)]
    group = h5feed.open(write_zip(tmp_path / "a.npz", [*members, ("notes.npy", b"text")]))
    assert {key: group[key][0] for key in group} == {"twice": 1, "x": 2, "bare": 4, "a/b": 5}
    assert (group["x.npy"][0], group["a"]["b"][0]) == (3, 5)


@pytest.mark.parametrize(
    "content",
    [
        npy(X, (1, 0)),
        npy(X, (2, 0)),
        npy(numbers(4, [("größe", "f4"), ("π", "i2")]), (3, 0)),
        npy(numbers(4, np.dtype([("a", "u1"), ("b", "f8")], align=True))),
        with_header(b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 1L), }\n", b"abcd"),
    ],
    ids=["1.0", "2.0", "3.0", "padded", "Python 2"],
)
@pytest.mark.filterwarnings("ignore:Reading `.npy` or `.npz` file required additional")
def test_every_kind_of_header(tmp_path, content):
    assert_matches_numpy(write_zip(tmp_path / "a.npz", [("x.npy", content)]))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_an_object_array_is_refused_and_its_neighbours_are_not(tmp_path, native):
    np.savez(tmp_path / "a.npz", meta=np.array([Trap()]), x=X)
    group = h5feed.open(tmp_path / "a.npz", native=native)
    with pytest.raises(h5feed.FormatError, match=r'a\.npz: "meta".*pickled object array'):
        group["meta"]
    assert_reads_like(group["x"], X)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_short_member_does_not_run_into_the_next(tmp_path, method):
    path = write_zip(tmp_path / "a.npz", [("x.npy", npy(X)[:-1]), ("y.npy", npy(X))], method)
    with pytest.raises(h5feed.FormatError, match="truncated"):
        h5feed.open(path)["x"]


@pytest.mark.parametrize("size", [1000, 2_000_000])
def test_a_compressed_member_is_not_inflated_for_each_row(tmp_path, native, size):
    x = np.random.default_rng(0).integers(0, 256, (100, size // 100), "u1")
    np.savez_compressed(tmp_path / "a.npz", x=x)
    array = h5feed.open(tmp_path / "a.npz", native=native)["x"]
    array[0]
    before = bytes_read()
    assert np.array_equal(list(array), x)
    assert bytes_read() - before < size


def test_many_compressed_files_stay_within_the_budget_and_the_descriptors(tmp_path, native):
    for i in range(300):
        np.savez_compressed(tmp_path / f"{i}.npz", x=np.full((8, 16384), i, "f4"))
    script = """
        import re, resource, sys, torch, h5feed
        def held():
            sizes = re.findall(r"Rss(?:Anon|Shmem):\\s*(\\d+)", open("/proc/self/status").read())
            return sum(map(int, sizes)) >> 10
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        options = {"native": sys.argv[2] == "True"}
        ds = h5feed.RowDataset(sys.argv[1], ("x", range(2400)), **options)
        before = most = held()
        for x, row in h5feed.Loader(ds, 8, shuffle=True, num_threads=2):
            assert x[:, -1].tolist() == (row // 8).tolist()
            most = max(most, held())
        each = [h5feed.RowDataset(f"{sys.argv[1]}/{i}.npz", "x", **options) for i in range(300)]
        assert [ds[7][0] for ds in each] == list(range(300))
        print(most - before)
    """
    environment = {**os.environ, "H5FEED_CACHE_BYTES": str(16 << 20)}
    assert int(run_python(script, tmp_path, native, env=environment)) < 16 + 40  # of 150 MiB


def test_the_crc_of_a_compressed_member_is_checked(tmp_path, native):
    path = write_zip(tmp_path / "a.npz", [("x.npy", npy(X))], zipfile.ZIP_DEFLATED)
    patch(path, path.read_bytes().index(b"PK\1\2") + 16, b"\0\0")
    with pytest.raises(h5feed.FormatError, match="CRC"):
        h5feed.open(path, native=native)["x"][0]


class Sparse(io.FileIO):
    def write(self, data):
        if len(data) < 1 << 20:
            return super().write(data)
        self.seek(len(data), 1)
        return len(data)


def test_an_archive_past_4_gib(tmp_path, native):
    zeros = bytes(64 << 20)
    with Sparse(tmp_path / "a.npz", "w") as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("big.npy", "w", force_zip64=True) as stream:
            header = {"descr": "|u1", "fortran_order": False, "shape": ((65 << 24) + 1, 4)}
            np.lib.format.write_array_header_1_0(stream, header)
            for _ in range(65):
                stream.write(zeros)
            stream.write(b"\1\2\3\4")
        archive.writestr("x.npy", npy(X))
    group = h5feed.open(tmp_path / "a.npz", native=native)
    assert group["big"][[0, -1]].tolist() == [[0, 0, 0, 0], [1, 2, 3, 4]]
    assert_reads_like(group["x"], X)


@pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")
@pytest.mark.parametrize("order", "CF")
def test_a_stored_member_that_is_read_whole_has_its_crc_checked(tmp_path, native, order):
    x = np.asarray(numbers((300, 400)), order=order)
    np.savez(path := tmp_path / "a.npz", x=x, y=np.arange(300))
    reads = [
        lambda: h5feed.open(path, native=native)["x"][:],
        lambda: h5feed.ItemDataset(path, "x", native=native)[0],
        lambda: h5feed.ItemDataset(path, h5feed.Field("x", dtype="f8"), native=native)[:][0],
        lambda: h5feed.RowDataset(path, "x", native=native)[:],
        lambda: h5feed.RowDataset(path, h5feed.Field("x", cache=True), native=native)[:],
        lambda: h5feed.RowDataset(path, ("y", h5feed.Field("x", whole=True)), native=native)[0][1],
    ]
    for read in reads:
        np.testing.assert_array_equal(read(), x)
    patch(path, 300_000, b"\x7f")
    for read in reads:
        with pytest.raises(h5feed.FormatError, match='"x" is damaged: its CRC-32 does not match'):
            read()
