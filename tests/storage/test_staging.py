import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from torch.utils.data import DataLoader

from builders import write_virtual
from h5feed import Field, FileChangedError, ItemDataset, Loader, RowDataset
from h5feed.scan import cache as cache_module
from h5feed.storage import copies, staging
from oracle import assert_equal, descriptors_of, numbers, patch, run_python, write_h5

X = numbers((300, 500))
pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning", "error:Not every file")


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return [write_h5(tmp_path / "data" / f"{i}.h5", {"x": X + i}) for i in range(3)]


@pytest.fixture
def stage(tmp_path):
    return tmp_path / "local" / "stage"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def settle(ds):
    """Reads, and waits until this process has nothing left to copy."""
    ds[0]
    wait_until(lambda: all(each.name != "h5feed-stage" for each in staging.threading.enumerate()))
    return ds


def staged(stage):
    return sorted(path.suffix for path in stage.rglob("*") if path.suffix in (".copy", ".partial"))


def spoil(path):
    """Overwrites a file so that no check can notice. Right values then come from its copy."""
    status = path.stat()
    patch(path, 0, bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_copying_starts_at_the_first_read_and_reads_move_to_the_copies(data, stage):
    ds = RowDataset(data, "x", stage=stage)
    loader = Loader(ds, 100)
    total = sum(path.stat().st_size for path in data)
    assert not stage.exists()
    assert (loader.stats().bytes_staged, loader.stats().bytes_to_stage) == (0, total)
    assert_equal(next(iter(loader)), X[:100])
    settle(ds)
    assert loader.stats().bytes_staged == total
    assert "1.7 MiB of 1.7 MiB staged" in str(loader.stats())
    assert staged(stage) == [".copy"] * 3
    assert not descriptors_of(data[0].parent)
    for path in data:
        spoil(path)
    for each in (ds, pickle.loads(pickle.dumps(ds))):
        assert_equal(each[:], np.concatenate([X, X + 1, X + 2]))
    assert ds.locate(300) == (str(data[1]), None, 0)


WRITERS = {
    "gzip.h5": lambda path: write_h5(path, {"x": X}, compression="gzip"),
    "fallback.h5": lambda path: write_h5(path, {"x": X}, scaleoffset=0),
    "stored.npz": lambda path: np.savez(path, x=X),
    "deflated.npz": lambda path: np.savez_compressed(path, x=X),
}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_a_later_run_reads_nothing_from_the_source(
    tmp_path, stage, native, name, cache, monkeypatch
):
    WRITERS[name](path := tmp_path / name)
    options = {"fields": Field("x", cache=cache), "stage": stage, "native": native}
    settle(RowDataset(path, **options)).close()
    monkeypatch.setattr(cache_module, "scan", None)
    ds = RowDataset(path, **options)
    spoil(path)
    assert_equal(ds[:], X)


@pytest.mark.parametrize("whole", [True, False])
def test_other_data_with_the_same_size_and_time_is_staged_anew(data, stage, whole):
    settle(RowDataset(data[0], "x", stage=stage)).close()
    if not whole:
        (copy,) = stage.rglob("*.copy")
        os.truncate(copy, 100_000)
        copy.rename(copy.with_suffix(f".{copies._boot()}.partial"))
    time.sleep(0.02)  # the clock of a file system moves in ticks
    status = data[0].stat()
    data[0].write_bytes(data[1].read_bytes())
    os.utime(data[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    ds = RowDataset(data[0], "x", stage=stage)
    assert_equal(ds[:], X + 1)
    assert_equal(settle(ds)[:], X + 1)
    assert staged(stage) == [".copy"]


def test_links_and_the_sources_of_a_virtual_dataset_are_staged(data, stage, native):
    source = h5py.VirtualSource("1.h5", "x", X.shape, X.dtype)
    path = write_virtual(data[0].with_name("all.h5"), X.shape, X.dtype, [(..., source)])
    with h5py.File(path, "a") as file:
        file["link"] = h5py.ExternalLink("2.h5", "x")
    ds = settle(RowDataset(path, ("x", "link"), stage=stage, native=native))
    assert_equal(ds[:], [X + 1, X + 2])
    assert staged(stage) == [".copy"] * 3


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_workers_make_one_copy_between_them(data, stage, kind):
    ds = ItemDataset(data, "x", stage=stage)
    loader = kind(ds, num_workers=2, persistent_workers=True)
    expected = [(X + i)[None] for i in range(3)]
    assert_equal(list(loader), expected)
    wait_until(lambda: staged(stage) == [".copy"] * 3)
    assert_equal(list(loader), expected)


JOB = """
import sys, time, h5feed
from h5feed.storage import copies
copies._BLOCK, copies._BLOCKS_IN_FLIGHT, block = 1 << 16, 1, copies.Copy._block
def held(self, source, start):
    if start == 4 << 16:
        print(flush=True)
        sys.stdin.readline()
    return block(self, source, start)
copies.Copy._block = held
h5feed.ItemDataset(sys.argv[1], "x", stage=sys.argv[2])[0]
time.sleep(60)
"""


@pytest.mark.parametrize("fate", ["finishes", "is killed"])
def test_a_job_in_mid_copy_is_waited_for_or_taken_over(data, stage, monkeypatch, fate):
    starts, block = [], copies.Copy._block
    monkeypatch.setattr(copies.Copy, "_block", lambda *args: starts.append(args[2]) or block(*args))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", JOB, data[0], stage], **pipes) as job:
        try:
            job.stdout.readline()
            ds = RowDataset(data[0], "x", stage=stage)
            assert_equal(ds[:], X)
            assert staged(stage) == [".partial"]
            assert 0 < Loader(ds).stats().bytes_staged < X.nbytes
            job.kill() if fate == "is killed" else job.stdin.close()
            settle(ds)
        finally:
            job.kill()
    assert starts == ([4 << 16] if fate == "is killed" else [])
    assert staged(stage) == [".copy"]
    spoil(data[0])
    assert_equal(ds[:], X)


def test_two_datasets_in_one_process_share_the_copies(data, stage):
    first, second = (RowDataset(data, "x", stage=stage) for _ in range(2))
    first[0], settle(second)
    assert staged(stage) == [".copy"] * 3
    spoil(data[2])
    assert_equal([first[-1], second[-1]], [X[-1] + 2] * 2)


def test_a_rewritten_source_is_copied_again_and_only_own_files_are_deleted(data, stage):
    old = settle(RowDataset(data[0], "x", stage=stage))
    assert_equal(old[:], X)
    (copy,) = stage.rglob("*.copy")
    others = [stage / "0.h5", copy.with_suffix(".copy.txt")]
    for path in (*others, copy.with_suffix(f".{'0' * 16}.partial")):  # that one is of another boot
        path.write_text("not a copy")
    os.utime(write_h5(data[0], {"x": -X}), (1e9, 1e9))
    assert_equal(settle(RowDataset(data[0], "x", stage=stage))[:], -X)
    assert staged(stage) == [".copy"]
    assert all(map(Path.exists, others))
    assert_equal(old[:], X)


def test_a_source_that_changes_before_it_is_copied_is_not_staged(data, stage):
    ds = RowDataset(data[:2], "x", stage=stage)
    os.utime(write_h5(data[1], {"x": -X}), (1e9, 1e9))
    with pytest.warns(UserWarning, match=r"1\.h5 changed after it was indexed"):
        settle(ds)[0]
    assert staged(stage) == [".copy"]
    with pytest.raises(FileChangedError):
        ds[-1]


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 9), lambda path: patch(path, 5000, bytes(9))]
)
def test_a_copy_that_was_touched_is_not_used(data, stage, native, harm):
    ds = settle(RowDataset(data[0], "x", stage=stage, native=native))
    harm(*stage.rglob("*.copy"))
    assert_equal(pickle.loads(pickle.dumps(ds))[:], X)
    again = settle(RowDataset(data[0], "x", stage=stage, native=native))
    spoil(data[0])
    assert_equal(again[:], X)


def test_what_does_not_fit_is_read_in_place_with_one_warning(data, stage, monkeypatch):
    usage = shutil.disk_usage(data[0])._replace(total=10**7, free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.warns(UserWarning, match=r"1\.h5 and 1 more, of 1\.1 MiB, would not fit") as caught:
        ds = settle(RowDataset(data, "x", stage=stage))
        assert_equal(ds[:], np.concatenate([X, X + 1, X + 2]))
    assert [each.filename for each in caught] == [__file__]
    assert staged(stage) == [".copy"]


def test_a_disk_that_fills_up_leaves_no_partial_copy(data, stage):
    script = """
        import resource, sys, threading, warnings, h5feed
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        ds = h5feed.RowDataset(sys.argv[1], "x", stage=sys.argv[2])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ds[0]
            [each.join() for each in threading.enumerate() if each.name == "h5feed-stage"]
            print(ds[:].double().sum().item(), ds[0].sum() > 0, *(each.message for each in caught))
    """
    printed = run_python(script, data[0].parent, stage)
    assert float(printed.split()[0]) == 3 * (X.astype(float) + 1).sum()
    assert printed.count("File too large") == 1
    assert not staged(stage)


@pytest.mark.parametrize(
    ("folder", "error"), [(" ", ValueError), (True, TypeError), (__file__, OSError)]
)
def test_a_stage_that_is_no_folder_is_refused(data, folder, error):
    with pytest.raises(error, match="`stage`"):
        RowDataset(data, "x", stage=folder)


def test_a_copy_that_was_modified_is_named_and_its_source_is_read_again(data, stage):
    ds = settle(RowDataset(data[0], stage=stage))
    assert_equal(ds[:9], X[:9])
    (copy,) = stage.rglob("*.copy")
    patch(copy, 4000, b"changed")
    with pytest.raises(FileChangedError, match=f"{copy.name}, the staged copy of"):
        ds[:9]
    assert_equal(ds[:], X)


def test_every_user_may_stage_in_a_folder_that_all_may_write_to(data, stage):
    stage.mkdir(parents=True)
    stage.chmod(0o1777)
    settle(RowDataset(data[0], stage=stage))
    assert (stage / copies.SUBFOLDER).stat().st_mode & 0o7777 == 0o1777


def test_a_compressed_npz_is_read_while_its_copy_takes_over(tmp_path, stage, native):
    np.savez_compressed(path := tmp_path / "a.npz", x=X)
    ds = ItemDataset(path, stage=stage, native=native)
    assert_equal(ds[0], X)
    assert_equal(settle(ds)[0], X)
