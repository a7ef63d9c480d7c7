"""Cached rows are copied from a mapping. That must not kill, nor hide a program's own faults."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import h5feed
from oracle import numbers, run_python, write_h5

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps files")

PRELUDE = """
import faulthandler, os, resource, signal, sys, numpy as np, h5feed
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.chdir(sys.argv[1])
x = np.arange(400_000).reshape(4000, 100)
rows = np.random.default_rng(0).permutation(4000)[:900]

def warm(name):
    np.save(name, x)
    array = h5feed.open(name)["arr_0"]
    for _ in range(3):
        assert np.array_equal(array[rows], x[rows])
    return array

def survives(name, array):
    os.truncate(name, 4096)
    try:
        array[rows]
    except h5feed.FileChangedError:
        return True
"""
TRACE = "faulthandler.enable()"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        (TRACE, ""),
        ("", TRACE),
        (TRACE, "faulthandler.disable()"),
        ("", f"{TRACE}; faulthandler.disable()"),
        ("", "signal.signal(signal.SIGBUS, signal.SIG_DFL)"),
        ("signal.signal(signal.SIGBUS, signal.SIG_IGN)", ""),
        ("", "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGBUS])"),
        ("", "if os.fork(): sys.exit(os.wait()[1] != 0)"),
    ],
)
def test_a_shrunken_file_raises_whoever_handles_the_signal(tmp_path, before, after):
    script = f"""
{before}
first = warm("a.npy")
{after}
print(survives("a.npy", first), survives("b.npy", warm("b.npy")))
"""
    assert run_python(PRELUDE + script, tmp_path) == "True True\n"


@pytest.mark.parametrize("read_first", [False, True])
def test_a_shrunken_file_raises_in_a_worker(tmp_path, read_first):
    script = f"""
from torch.utils.data import DataLoader
warm("a.npy") if {read_first} else np.save("a.npy", x)
try:
    for step, _ in enumerate(DataLoader(h5feed.RowDataset("a.npy"), 100, True, num_workers=1)):
        if step == 5:
            os.truncate("a.npy", 4096)
except h5feed.FileChangedError:
    print("raised")
"""
    assert run_python(PRELUDE + script, tmp_path) == "raised\n"


@pytest.mark.parametrize(("before", "after"), [("", ""), (TRACE, ""), ("", TRACE)])
@pytest.mark.parametrize("fault", ["own[-1, -1]", "os.kill(os.getpid(), signal.SIGBUS)"])
def test_the_programs_own_bus_error_still_ends_it(tmp_path, before, after, fault):
    script = f"""
{before}
array, own = warm("a.npy"), np.load("a.npy", "r")
assert survives("a.npy", array)
{after}
{fault}
"""
    command = [sys.executable, "-c", PRELUDE + script, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == -signal.SIGBUS
    assert ("Bus error" in result.stderr) == (TRACE in (before, after))


@pytest.mark.parametrize("forks", [1, 6])
@pytest.mark.parametrize("after", ["", "faulthandler.disable()"])
def test_a_childs_own_bus_error_ends_it_however_the_handlers_are_chained(tmp_path, forks, after):
    """`faulthandler` passes each signal back to the handler that it displaced."""
    script = f"""
warm("a.npy")
for _ in range({forks}):
    faulthandler.disable()
    faulthandler.enable()
    if os.fork():
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    signal.alarm(30)
    array, own = warm("a.npy"), np.load("a.npy", "r")
    assert survives("a.npy", array)
{after}
own[-1, -1]
"""
    codes = list(map(int, run_python(PRELUDE + script, tmp_path).split()))
    assert codes == [-signal.SIGBUS] + [0] * (forks - 1)


def test_a_file_survives_more_displaced_handlers_than_can_be_replaced(tmp_path):
    script = """
for _ in range(7):
    print(survives("a.npy", warm("a.npy")), flush=True)
    if os.fork():
        os._exit(os.wait()[1] != 0)
    signal.signal(signal.SIGBUS, signal.SIG_DFL)
"""
    assert run_python(PRELUDE + script, tmp_path) == "True\n" * 7


@pytest.mark.parametrize("after", ["", TRACE])
def test_large_rows_are_mapped_and_survive_a_shrunken_file(tmp_path, after):
    script = f"""
x, rows = np.random.default_rng(0).integers(0, 256, (12, 3_000_001), "u1"), [9, 2, 11, 5]
array = warm("a.npy")
{after}
print(all(np.array_equal(array[rows], x[rows]) for _ in range(20)))
print("a.npy" in open("/proc/self/maps").read(), survives("a.npy", array))
"""
    assert run_python(PRELUDE + "warm('small.npy')" + script, tmp_path).split() == ["True"] * 3


def test_an_earlier_handler_still_gets_its_signals(tmp_path):
    script = """
signal.signal(signal.SIGBUS, lambda *_: print("handled"))
array = warm("a.npy")
signal.raise_signal(signal.SIGBUS)
signal.raise_signal(signal.SIGBUS)
print(survives("a.npy", array))
"""
    assert run_python(PRELUDE + script, tmp_path).split() == ["handled", "handled", "True"]


def test_a_fault_leaves_the_floating_point_modes_alone(tmp_path):
    script = """
import torch
array, tiny = warm("a.npy"), sys.float_info.min
flushes = torch.set_flush_denormal(True)
print(survives("a.npy", array), (tiny / 2 == 0) == flushes)
"""
    assert run_python(PRELUDE + script, tmp_path) == "True True\n"


@pytest.mark.parametrize("width", [16384, 16385, 50_001])
def test_large_batches_are_right_at_any_alignment(tmp_path, width):
    x = numbers((600, width), "u1")
    array = h5feed.open(write_h5(tmp_path / "a.h5", {"x": x}))["x"]
    for seed in range(3):
        rows = np.random.default_rng(seed).permutation(600)
        assert np.array_equal(array[rows], x[rows])
