"""What cluster file systems, launchers and control groups do."""

import os
import pickle
import subprocess
import sys

import pytest

import h5feed
from h5feed.layout import file as file_module
from h5feed.storage import limits


@pytest.mark.skipif(sys.platform != "linux", reason="Linux")
def test_a_leased_file_is_waited_for(train):
    script = """if True:
        import fcntl, os, signal, sys
        fd = os.open(sys.argv[1], os.O_RDONLY)
        signal.signal(signal.SIGIO, lambda *_: fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK))
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        print("leased", flush=True)
        sys.stdin.read()"""
    with h5feed.open(train.path) as group:
        pickled = pickle.dumps(group["y"])
    for get in (lambda: pickle.loads(pickled), lambda: h5feed.open(train.path)["y"]):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script, train.path], **pipes) as holder:
            if not holder.stdout.readline():
                pytest.skip("this file system has no leases")
            assert get()[5] == 5


@pytest.mark.parametrize("lasting", [True, False])
def test_another_inode_is_a_change_only_where_inodes_last(train, monkeypatch, lasting):
    assert file_module.keeps_inodes(str(train.path))
    monkeypatch.setattr(file_module, "keeps_inodes", lambda _: lasting)
    renumbered = file_module.File.of(str(train.path))._replace(inode=1)
    assert renumbered.difference() == ("it was replaced" if lasting else None)
    assert renumbered._replace(mtime_ns=1).difference()


@pytest.mark.parametrize(
    ("variables", "allowed", "threads"),
    [
        ("", 16, 8),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=16", 16, 4),
        ("WORLD_SIZE=4 LOCAL_RANK=0 NODE_RANK=0", 16, 4),  # Lightning's launcher
        ("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1 RANK=5", 16, 4),
        ("WORLD_SIZE=8 LOCAL_RANK=0 SLURM_NNODES=2 SLURM_TASKS_PER_NODE=1(x2)", 16, 4),
        ("SLURM_TASKS_PER_NODE=4(x2),3", 16, 4),
        ("SLURM_NTASKS=4 SLURM_NNODES=2 SLURM_CPUS_ON_NODE=8", 8, 4),  # they share part of a node
        ("SLURM_NTASKS_PER_NODE=4 SLURM_CPUS_ON_NODE=16 WORLD_SIZE=4", 4, 4),  # each has its own
        ("OMPI_COMM_WORLD_LOCAL_SIZE=32", 16, 1),
    ],
)
def test_the_cores_are_divided_among_the_ranks(monkeypatch, variables, allowed, threads):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    monkeypatch.setattr(limits, "_cpu_quota", lambda: 64)
    assert limits.default_threads() == threads


@pytest.mark.parametrize(
    ("limit", "figures"),
    [
        ("memory.max", "anon 100 file 900 shmem 200"),
        ("memory.limit_in_bytes", "rss 90 shmem 200 total_rss 100 total_shmem 200"),
    ],
)
def test_shared_memory_counts_once_in_both_kinds_of_control_group(
    tmp_path, monkeypatch, limit, figures
):
    (tmp_path / limit).write_text("1000")
    (tmp_path / "memory.stat").write_text(figures)
    monkeypatch.setattr(limits, "_cgroups", lambda _: [tmp_path])
    assert limits.available_memory() == 700
