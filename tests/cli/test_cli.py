import json
import os
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import h5feed
from builders import npy, write_zip
from h5feed.samples.rows import RowIndex
from oracle import assert_same, numbers, patch, run_python, write_h5

X = numbers((40, 6, 5), ">i4")


@pytest.fixture
def slow(tmp_path):
    options = {"chunks": (20, 3, 5), "compression": "gzip", "fletcher32": True}
    return write_h5(tmp_path / "slow.h5", {"[red]g/x": X}, **options)


def test_help_imports_nothing_heavy():
    script = "import sys, h5feed.cli; print({'torch', 'h5py', 'numpy'} & set(sys.modules))"
    assert run_python(script) == "set()\n"
    text = subprocess.check_output([sys.executable, "-m", "h5feed", "--help"], text=True)
    assert all(name in text for name in ("inspect", "verify", "repack", "bench"))


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["bench"], ["repack", "out.h5"]])
def test_a_mistake_gets_one_line_and_an_exit_code(cli, tmp_path, command):
    (tmp_path / "notes.h5").write_text("notes")
    for name, words in (("absent.h5", "No such file"), ("notes.h5", "not an HDF5")):
        result = cli(command[0], tmp_path / name, *command[1:])
        assert result.code == 1
        (line,) = result.err.splitlines()
        assert name in line and words in line


def test_inspect_gives_the_cost_and_the_remedy(cli, slow):
    text = cli("inspect", slow).out
    assert all(
        word in text for word in ("[red]g/x", "(40, 6, 5)", "gzip", "native", "20.0", "repack")
    )
    (report,) = json.loads(cli("inspect", "--json", slow).out)
    assert report["arrays"][0].items() >= {"shape": [40, 6, 5], "read_per_byte": 20}.items()


def test_verify_finds_a_damaged_chunk(cli, slow):
    assert cli("verify", slow).code == 0
    with h5py.File(slow) as file:
        address = file["[red]g/x"].id.get_chunk_info(3).byte_offset
    patch(slow, address + 9, b"\xff\0")
    result = cli("verify", "--json", slow)
    assert result.code == 1
    assert "chunk at (20, 3, 0)" in json.loads(result.out)[0]["arrays"][0]["detail"]


def test_verify_checks_the_crc_of_a_stored_member(cli, tmp_path):
    np.savez(path := tmp_path / "a.npz", x=X, y=X.T)
    assert cli("verify", path).code == 0
    patch(path, 1000, b"\xff")
    result = cli("verify", path)
    assert result.code == 1
    assert "1 of 2" in result.out and "CRC" in result.out


def test_verify_notices_a_wrong_read(cli, train, monkeypatch):
    monkeypatch.setattr(h5feed.Array, "_fill", lambda self, selection, out: out.fill(1))
    result = cli("verify", train.path)
    assert result.code == 1
    assert '"x" differs in the block at (0, 0, 0)' in result.out


def test_repack_keeps_everything_but_the_layout(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("h5feed.cli.survey.BLOCK_BYTES", 500)
    write_h5(tmp_path / "other.h5", {"z": [1]})
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512, track_order=True) as file:
        x = file.create_dataset("g/x", data=X, compression="gzip", chunks=(7, 4, 2), fillvalue=3)
        file["text"] = np.array(["é", ""], h5py.string_dtype())
        file["enum"] = np.array([1], h5py.enum_dtype({"a": 1}))
        file["scalar"], file["null"], file["type"] = 2.5, h5py.Empty("f4"), np.dtype("u2")
        file["hard"], file["g/loop"], file["soft"] = x, file, h5py.SoftLink("/nowhere")
        file["far"] = h5py.ExternalLink("other.h5", "z")
        file["refs"] = np.array([x.ref], h5py.ref_dtype)
        file.attrs.update(title="é", large=np.arange(20_000), region=x.regionref[2:4])
        file["scale"] = np.arange(40)
        file["scale"].make_scale()
        x.dims[0].attach_scale(file["scale"])
    patch(tmp_path / "a.h5", 0, b"MATLAB 7.3")
    before = (tmp_path / "a.h5").read_bytes()
    (tmp_path / "out").mkdir()
    copy = tmp_path / "out" / "b.h5"
    assert cli("repack", tmp_path / "a.h5", copy).code == 0

    assert (tmp_path / "a.h5").read_bytes() == before
    assert copy.read_bytes()[:512] == before[:512]
    with h5py.File(tmp_path / "a.h5") as old, h5py.File(copy) as new:
        assert (list(new), list(new.attrs)) == (list(old), list(old.attrs))
        for key in ("g/x", "text", "enum", "scalar", "null", "far"):
            assert_same(new[key][()], old[key][()])
            assert new[key].dtype.metadata == old[key].dtype.metadata
        x = new["g/x"]
        assert (x.chunks, x.fillvalue, new.attrs["title"], new["type"].dtype) == (
            None,
            3,
            "é",
            "u2",
        )
        assert new["hard"] == new["g/loop/g/x"] == new[new["refs"][0]] == x
        assert new.get("soft", getlink=True).path == "/nowhere"
        assert x.dims[0][0] == new["scale"]
        assert_same(x[new.attrs["region"]], X[2:4])
        assert_same(new.attrs["large"], np.arange(20_000))


@pytest.mark.parametrize("target", ["b.npz", "b.h5"])
def test_repack_stores_an_npz_in_c_order(cli, tmp_path, monkeypatch, target):
    monkeypatch.setattr("h5feed.cli.survey.BLOCK_BYTES", 50)
    arrays = {"g/x": X, "turned": X.T, "scalar": np.array(2), "empty": np.zeros((0, 2))}
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert cli("repack", tmp_path / "a.npz", tmp_path / target).code == 0
    assert sorted(os.listdir(tmp_path)) == ["a.npz", target]
    with (np.load if target == "b.npz" else h5py.File)(tmp_path / target) as new:
        for key, values in arrays.items():
            assert_same(new[key][...], values)
    assert "contiguous; native" in h5feed.open(tmp_path / target)["turned"].explain()


def test_repack_refuses_by_name_and_leaves_nothing_behind(cli, slow, tmp_path):
    np.savez(tmp_path / "dates.npz", when=np.zeros(2, "M8[s]"))
    np.savez(tmp_path / "objects.npz", meta=np.array([{}]))
    bad = write_zip(tmp_path / "bad.npz", [("x.npy", npy(X))], zipfile.ZIP_STORED)
    patch(bad, 1000, b"\xff")
    before = sorted(os.listdir(tmp_path))
    for source, target, words in [
        ("dates.npz", "out.h5", '"when" cannot be kept'),
        ("objects.npz", "out.npz", '"meta"'),
        ("bad.npz", "out.npz", "CRC"),
        ("slow.h5", "out.npz", "cannot keep"),
        ("slow.h5", "no/out.h5", "not in a folder that exists"),
    ]:
        result = cli("repack", tmp_path / source, tmp_path / target)
        assert result.code == 1 and words in result.err
    assert sorted(os.listdir(tmp_path)) == before


def test_repack_overwrites_only_by_force_and_never_its_source(cli, slow, tmp_path):
    (taken := tmp_path / "taken.h5").write_text("mine")
    os.link(slow, tmp_path / "alias.h5")
    assert "--force" in cli("repack", slow, taken).err
    assert taken.read_text() == "mine"
    for target in (slow, tmp_path / "alias.h5"):
        assert "is the source" in cli("repack", "--force", slow, target).err
    assert cli("repack", "--force", slow, taken).code == 0
    assert h5py.is_hdf5(taken)


def test_repack_checks_the_free_space_first(cli, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (shutil.disk_usage(tmp_path).total,), "i2", compression="gzip")
    assert "of space" in cli("repack", tmp_path / "a.h5", tmp_path / "b.h5").err
    assert os.listdir(tmp_path) == ["a.h5"]


@pytest.mark.parametrize("source", ["demo", "big-endian", "npz"])
def test_bench_times_every_reader(cli, slow, tmp_path, monkeypatch, source):
    monkeypatch.setattr("h5feed.cli.bench.comparison._SECONDS", 0.01)
    if source == "demo":
        assert "h5feed.Loader" in cli("bench").out
        return
    np.savez(tmp_path / "a.npz", x=X.astype("f4"), y=np.arange(40), names=np.array(["a"] * 40))
    report = json.loads(cli("bench", "--json", tmp_path / "a.npz" if source == "npz" else slow).out)
    assert report["keys"] == (["x", "y"] if source == "npz" else ["[red]g/x"])
    assert [each["samples_per_second"] > 0 for each in report["results"]] == [True] * 5


def test_bench_stops_at_a_wrong_value(cli, train, monkeypatch):
    grid = RowIndex.grid
    monkeypatch.setattr(RowIndex, "grid", lambda self: grid(self)._replace(strides=(0,)))
    result = cli("bench", train.path, "x")
    assert result.code == 1
    assert "wrong values" in result.err


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["bench"], ["repack", "a.h5"]])
@pytest.mark.parametrize("blank", ["", " "])
def test_a_blank_path_is_never_the_working_directory(cli, slow, monkeypatch, command, blank):
    monkeypatch.chdir(os.path.dirname(slow))
    result = cli(*command, blank)
    assert (result.code, result.out) == (2, "")
    assert f"Path {len(command)} is blank" in result.err


def test_verify_takes_directories(cli, tmp_path):
    for name in ("a_10.npz", "a_2.npz"):
        np.savez(tmp_path / name, x=X)
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "empty").mkdir()
    assert "2 of 2 files are OK" in cli("verify", tmp_path).out
    patch(tmp_path / "a_10.npz", 1000, b"\xff")
    result = cli("verify", "--json", tmp_path / "empty", tmp_path)
    verdicts = [(os.path.basename(each["file"]), each["ok"]) for each in json.loads(result.out)]
    assert verdicts == [("empty", False), ("a_2.npz", True), ("a_10.npz", False)]
    assert result.code == 1
