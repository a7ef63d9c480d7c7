"""System calls that fail or are refused. syscalls.c injects the faults from outside."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from builders import ragged
from oracle import numbers, run_python, write_h5

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="Linux")

PRELUDE = """
import ctypes, errno, os, resource, signal, sys, numpy as np, h5feed
folder = sys.argv[1]
x = np.load(f"{folder}/x.npy")
rows = np.random.default_rng(0).integers(0, len(x), 900)
names = ["x.npy", "stored.npz", "deflated.npz", "plain.h5", "chunked.h5", "gzip.h5"]

def arrays(native):
    groups = [h5feed.open(f"{folder}/{name}", native=native) for name in names]
    return [group[next(iter(group))] for group in groups]

def check(arrays):
    for array in arrays:
        for index in (rows, rows, 7, ..., np.s_[::5, 3:200:2]):
            assert np.array_equal(array[index], x[index]), array
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("faults"), numbers((2000, 200))
    np.save(folder / "x.npy", x)
    np.savez(folder / "stored.npz", x=x)
    np.savez_compressed(folder / "deflated.npz", x=x)
    write_h5(folder / "ragged.h5", {"x": ragged(np.tile(x[:300], 20), "f4")})
    for i in range(64):
        write_h5(
            folder / f"part_{i}.h5", {"x": x[i : i + 1]}, compression="gzip" if i % 2 else None
        )
    write_h5(folder / "plain.h5", {"x": x})
    write_h5(folder / "chunked.h5", {"x": x}, chunks=(64, 50))
    write_h5(folder / "gzip.h5", {"x": x}, chunks=(64, 50), compression="gzip")
    library, source = folder / "syscalls.so", Path(__file__).with_name("syscalls.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}"
    environment = {**os.environ, "LD_PRELOAD": preload, "H5FEED_CACHE_BYTES": "0"}
    return lambda script, *rest: run_python(PRELUDE + script, folder, *rest, env=environment)


@pytest.mark.parametrize(
    "fault",
    [
        "short",
        "EINTR",
        "no-nowait",
        "uncached",
        "uncached no-fadvise",
        "no-guard short",
        "no-mmap",
        "no-memfd",
        "no-locks",
        "no-proc",
    ],
)
def test_every_path_gives_the_same_bytes(run, fault):
    if fault == "no-memfd" and not hasattr(os, "memfd_create"):
        pytest.skip("this Python never makes the call")
    script = """
both = arrays(True) + arrays(False)
os.environ["FAULT"] = sys.argv[2]
if sys.argv[2] == "no-locks":
    both = arrays(True) + arrays(False)
if "no-guard" in sys.argv[2]:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])
check(both)
if os.fork() == 0:
    check(both)
    injected = ctypes.c_long.in_dll(ctypes.CDLL(None), "injected").value
    print(injected > 0 or os.environ.get("H5FEED_DIRECT") == "1", flush=True)
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""
    assert run(script, fault) == "True\n"


@pytest.mark.parametrize(
    "fault", ["no-aio", "no-aio short", "aio-full", "EINTR", "no-direct", "no-proc"]
)
def test_direct_reads_give_the_same_bytes_whatever_the_system_refuses(run, fault):
    script = """
os.environ.update(H5FEED_DIRECT="1", FAULT=sys.argv[2])
h5feed._core.use_cached_pages(False)
check(both := arrays(True))
if os.fork() == 0:
    check(both)
    print(ctypes.c_long.in_dll(ctypes.CDLL(None), "injected").value > 0, flush=True)
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""
    assert run(script, fault) == "True\n"


def test_a_worker_copies_from_the_mapping_after_its_parent_has_read(run):
    """torch gives each worker a SIGBUS handler of its own, in place of the inherited one."""
    script = """
import torch
def with_system_reads(batch):
    return torch.stack(batch), ctypes.c_long.in_dll(ctypes.CDLL(None), "injected").value
ds = h5feed.RowDataset(f"{folder}/plain.h5")
for _ in range(3):
    ds[rows]
os.environ["FAULT"] = "no-nowait"
options = {"batch_sampler": [rows] * 3, "num_workers": 1, "collate_fn": with_system_reads}
for batch, copies in torch.utils.data.DataLoader(ds, **options):
    print(np.array_equal(batch, x[rows]), copies)
"""
    assert run(script) == "True 0\n" * 3


def test_an_io_error_is_named_and_passes(run):
    script = """
both = arrays(True) + arrays(False)
os.environ["FAULT"] = "EIO"
for array, name in zip(both, names * 2):
    try:
        array[rows]
    except OSError as error:
        print(error.errno == errno.EIO and name in str(error))
del os.environ["FAULT"]
check(both)
"""
    assert run(script).split() == ["True"] * 12


def test_descriptors_are_given_back_when_they_run_out(run):
    script = """
both = arrays(True) + arrays(False) + arrays(True)
check(both)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
hoard = []
try:
    while True:
        hoard.append(os.dup(0))
except OSError:
    pass
check(arrays(True) + arrays(False) + both)
print(len(hoard) > 0)
"""
    assert run(script) == "True\n"


def test_without_proc_a_child_still_reads_a_replaced_file(run, tmp_path):
    script = """
np.save(sys.argv[2], x)
array = h5feed.open(sys.argv[2])["arr_0"]
os.unlink(sys.argv[2])
np.save(sys.argv[2], x + 1)
os.environ["FAULT"] = "no-proc"
if os.fork() == 0:
    print(np.array_equal(array[rows], x[rows]), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(script, tmp_path / "a.npy") == "True\n"


@pytest.mark.parametrize("name", ["x.npy", "plain.h5", "chunked.h5", "gzip.h5"])
def test_uncached_ranges_are_prefetched_together_and_cached_ones_never(run, name):
    script = """
os.environ["H5FEED_DIRECT"] = "0"  # direct reads make none of the calls that this counts
longest = ctypes.c_long.in_dll(ctypes.CDLL(None), "longest_prefetch")
for fault in ("", "uncached"):
    array = arrays(True)[names.index(sys.argv[2])]
    os.environ["FAULT"] = fault
    assert all(np.array_equal(array[i::100], x[i::100]) for i in (0, 1))
    print(longest.value)
"""
    cached, uncached = map(int, run(script, name).split())
    assert cached == 0
    assert uncached >= 20


def test_a_child_leaves_open_another_file_with_the_same_descriptor_and_inode(run):
    script = """
path = f"{folder}/x.npy"
group = h5feed.open(path)
array = group["arr_0"]
array[rows]
ours = [n for n in range(99) if os.path.realpath(f"/proc/self/fd/{n}") == os.path.realpath(path)]
inode = os.stat(path).st_ino
if os.fork() == 0:
    others = [os.dup2(os.open("/dev/zero", os.O_RDONLY), number) for number in ours]
    os.environ["FAULT"] = f"inode={inode}"
    group.close()
    del group, array
    print(len(others) > 0 and all(os.read(number, 1) for number in others), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(script) == "True\n"


SLOW = """
import torch
from torch.utils.data import DataLoader
def counter(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(None), name)
most, requests = counter("most_in_flight"), counter("requests")
def with_most(batch):
    return torch.stack(batch), most.value
"""


def test_slow_reads_overlap_on_every_layout_and_in_workers(run):
    """The rows are too far apart to be merged, and each is in chunks of its own."""
    script = """
os.environ["H5FEED_DIRECT"] = "0"  # direct reads make none of the calls that this counts
apart = np.arange(0, 2000, 222)
for name in ("chunked.h5", "gzip.h5", "ragged.h5"):
    ds = h5feed.RowDataset(f"{folder}/{name}")
    chosen = apart % len(ds)
    for fault in ("no-nowait no-mmap slow-reads", "uncached no-mmap no-fadvise slow-reads"):
        os.environ["FAULT"], most.value = fault, 0
        assert all(np.array_equal(row[:200], x[i]) for row, i in zip(ds[chosen], chosen))
        print(most.value)
    os.environ["FAULT"] = ""
os.environ["FAULT"], most.value = "no-nowait no-mmap slow-reads", 0
ds = h5feed.RowDataset(f"{folder}/plain.h5")
((batch, in_worker),) = DataLoader(ds, batch_sampler=[apart], num_workers=1, collate_fn=with_most)
assert np.array_equal(batch, x[apart])
print(in_worker)
"""
    counts = list(map(int, run(SLOW + script).split()))
    assert len(counts) == 7
    assert min(counts) >= 4


def test_a_loader_keeps_small_batches_in_flight_and_merges_near_rows(run):
    script = """
os.environ["H5FEED_DIRECT"] = "0"  # direct reads make none of the calls that this counts
ds = h5feed.RowDataset(f"{folder}/plain.h5")
os.environ["FAULT"] = "no-nowait no-mmap slow-reads"
order = np.random.default_rng(0).permutation(2000)[:300]
assert np.array_equal(torch.cat(list(h5feed.Loader(ds, 1, sampler=order))), x[order])
print(most.value)
requests.value = 0
assert np.array_equal(ds[::20], x[::20])
print(requests.value)
"""
    most, requests = map(int, run(SLOW + script).split())
    assert most >= 8
    assert requests <= 3


def test_slow_openings_overlap(run):
    script = """
for pattern in ("part_*[02468].h5", "part_*[13579].h5"):
    for cache in (False, True):
        os.environ["FAULT"] = ""
        ds = h5feed.RowDataset(f"{folder}/{pattern}", h5feed.Field("x", cache=cache))
        ds._plan.readings[0].table.files.core.close()
        os.environ["FAULT"], most.value = "slow-opens", 0
        assert np.array_equal(ds[:], x["1" in pattern : 64 : 2])
        print(most.value)
"""
    assert min(map(int, run(SLOW + script).split())) >= 8


def test_a_stale_descriptor_is_reopened_or_named(run):
    script = """
native = arrays(True)
for fault in ("no-nowait no-mmap EAGAIN", "no-nowait no-mmap stale"):
    os.environ["FAULT"] = fault
    check(native)
os.environ["FAULT"] = ""
held = h5feed.open(f"{folder}/part_0.h5")["x"]
os.environ["FAULT"] = "no-nowait stale for-good"
try:
    for _ in range(2):
        held[0]
        ours = next(n for n in range(99) if "part_0" in os.path.realpath(f"/proc/self/fd/{n}"))
        ctypes.CDLL(None).dup2(ours, ours)  # in case an earlier file with this number was renewed
except OSError as error:
    print(error.errno == errno.ESTALE and "part_0.h5" in str(error))
"""
    assert run(script) == "True\n"


def test_mapping_can_be_turned_off(run):
    script = """
for setting in ("0", "1"):
    os.environ["H5FEED_MMAP"] = setting
    check(kept := arrays(True))
    print("plain.h5" in open("/proc/self/maps").read())
"""
    assert run(script).split()[0] == "False"
