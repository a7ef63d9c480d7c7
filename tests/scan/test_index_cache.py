import os
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import Attr, ItemDataset, RowDataset
from oracle import assert_equal, in_fork, numbers, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache" / "train.index"


def test_the_next_start_opens_no_file_with_h5py(tmp_path, cache, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for i in range(3):
            group = file.create_group(f"épisode {i}")
            group.create_dataset("x", (5, 2), ">f4", chunks=(2, 2), compression=1, fillvalue=i)[
                0
            ] = 9
            group["text"] = np.array(list("abcde"), h5py.string_dtype())
            group["pair"] = numbers(5, [("a", "u1"), ("b", "S2", (2,))], i)
            group.attrs["name"] = "n" * i

    def start():
        return RowDataset(tmp_path, ("*", Attr("name")), groups="*", index_cache=cache)

    first = start()
    with monkeypatch.context() as patched:
        patched.setattr(h5py, "File", None)
        second = start()
    assert_equal(second[:], first[:])
    assert (second.keys, second.files, second.explain()) == (
        first.keys,
        first.files,
        first.explain(),
    )
    assert os.listdir(cache.parent) == [cache.name]


def test_nothing_is_written_unless_asked(train):
    before = train.path.stat().st_mtime_ns
    RowDataset(train.path, "x")[:]
    assert (os.listdir(train.path.parent), train.path.stat().st_mtime_ns) == (["train.h5"], before)


def test_a_stale_cache_is_rebuilt(tmp_path, cache):
    def values():
        return RowDataset(tmp_path / "*.h5", "x", index_cache=cache)[:].tolist()

    write_h5(tmp_path / "linked.data", {"x": [1]})
    write_h5(tmp_path / "a.h5", {})
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["x"] = h5py.ExternalLink("linked.data", "x")
    assert values() == [1]
    write_h5(tmp_path / "linked.data", {"first": [0], "x": [2, 3]})
    assert values() == [2, 3]
    write_h5(tmp_path / "b.h5", {"x": [4]})
    assert values() == [2, 3, 4]


def test_a_cache_for_other_arguments_is_rebuilt(train, cache):
    assert_equal(RowDataset(train.path, "x", index_cache=cache)[:], train.x)
    assert_equal(RowDataset(train.path, "y", index_cache=cache)[:], train.y)
    assert "fallback" in RowDataset(train.path, "y", index_cache=cache, native=False).explain()
    assert_equal(ItemDataset(train.path, keys=["x"], index_cache=cache)[0], train.x)
    assert_equal(ItemDataset(train.path, keys=["y"], index_cache=cache)[0], train.y)


def test_a_cache_that_is_damaged_anywhere_is_rebuilt(train, cache):
    RowDataset(train.path, "x", index_cache=cache)
    good = cache.read_bytes()
    for at in range(0, len(good) - 16, 13):
        for damaged in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            cache.write_bytes(damaged)
            assert_equal(RowDataset(train.path, "x", index_cache=cache)[-1], train.x[-1])
            assert cache.read_bytes() == good


def test_a_cache_of_another_version_is_rebuilt(train, cache, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("h5feed.scan.cache._VERSION", 0)
        RowDataset(train.path, "x", index_cache=cache)
    old = cache.read_bytes()
    assert_equal(RowDataset(train.path, "x", index_cache=cache)[:], train.x)
    assert cache.read_bytes() != old


def test_any_other_file_is_refused_and_left_alone(train, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (train.path, tmp_path / "notes", tmp_path):
        with pytest.raises(FileExistsError, match="is not an h5feed index cache"):
            RowDataset(train.path, "x", index_cache=path)
    assert (tmp_path / "notes").read_text() == "mine"
    assert_equal(RowDataset(train.path, "x")[:], train.x)


def test_ranks_may_start_together(tmp_path, cache):
    path = write_h5(tmp_path / "a.h5", {str(i): i for i in range(300)})
    assert h5feed.ItemDataset  # imported once, before the forks

    def start():
        for _ in range(5):
            assert ItemDataset(path, keys="*", index_cache=cache)[:].tolist() == list(range(300))
            cache.unlink(missing_ok=True)

    def two():
        child = os.fork()
        if child == 0:
            try:
                start()
                os._exit(0)
            finally:
                os._exit(1)
        start()
        return os.waitpid(child, 0)[1]

    assert in_fork(two) == 0
    assert os.listdir(cache.parent) == []


def test_a_slow_scan_shows_progress_only_on_a_terminal(train):
    script = (
        "import sys; from h5feed.scan import query, progress, scan; progress._PATIENCE = 0;"
        "scan.scan(query.IndexQuery([[sys.argv[1]]], '*', [query.IndexField('.')], True))"
    )
    command, environment = (
        [sys.executable, "-c", script, train.path],
        {**os.environ, "TERM": "xterm"},
    )
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = os.openpty()
    subprocess.run(command, stderr=terminal, check=True, env=environment)
    assert b"Indexing" in os.read(screen, 10_000)
    os.close(screen)
    os.close(terminal)


def test_a_glob_passes_over_its_own_cache(train, tmp_path):
    for _ in range(2):
        assert len(RowDataset(tmp_path / "*", "x", index_cache=tmp_path / "index")) == 103


def test_other_data_with_the_same_size_and_time_is_indexed_anew(tmp_path):
    for name, values in (("a.h5", np.arange(3)), ("new.h5", np.arange(3) + 0.5)):
        os.utime(write_h5(tmp_path / name, {"x": values}), (1e9, 1e9))
    RowDataset(tmp_path / "a.h5", index_cache=tmp_path / "index").close()
    time.sleep(0.02)  # the clock of a file system moves in ticks
    shutil.copy2(tmp_path / "new.h5", tmp_path / "a.h5")
    ds = RowDataset(tmp_path / "a.h5", index_cache=tmp_path / "index")
    assert ds[:].tolist() == [0.5, 1.5, 2.5]
