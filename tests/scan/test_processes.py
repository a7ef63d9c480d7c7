import multiprocessing
import pickle
import threading

import h5py
import numpy as np
import pytest

from h5feed import Attr, FormatError, ItemDataset, Origin, RowDataset
from h5feed.formats.detect import Container
from h5feed.scan import processes
from h5feed.storage import waiting
from oracle import assert_equal, count_descriptors, numbers, write_h5


@pytest.fixture
def opened(monkeypatch):
    """Makes every scan seem slow, and lists the files that this process opens itself."""
    paths, real, wanted = [], Container.open, processes._processes_wanted
    monkeypatch.setattr(
        processes, "_processes_wanted", lambda _, left: min(wanted([(1, 0.1)], left), 3)
    )
    monkeypatch.setattr(Container, "open", lambda self: paths.append(self.path) or real(self))
    return paths


@pytest.fixture
def files(tmp_path):
    for i in range(12):
        arrays = {f"ep_{n}/{key}": x for n in range(i % 3 + 1) for key, x in contents(i).items()}
        path = write_h5(tmp_path / f"{i}.h5", arrays, compression="gzip" if i % 2 else None)
        with h5py.File(path, "a") as file:
            file.attrs["number"] = i
    return [tmp_path / f"{i}.h5" for i in range(12)]


def contents(i):
    return {"x": numbers((2, 3), seed=i), "name": [f"a{i}", "b"]}


def read(files):
    return RowDataset(files, ("*", Attr("number", "/"), Origin("key")), groups="ep_*")[:]


def test_other_processes_find_the_same_and_are_gone_afterwards(files, request):
    expected, before = read(files), count_descriptors()
    opened = request.getfixturevalue("opened")
    assert_equal(read(files), expected)
    assert opened == [str(files[0])]
    assert count_descriptors() <= before
    for path in files:
        h5py.File(path, "a").close()  # so no lock is left


def test_a_daemonic_worker_can_start_them(files, opened):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work():
        sender.send_bytes(pickle.dumps((read(files)[1].tolist(), len(opened))))

    multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
    sender.close()
    numbers, count = receiver.recv()
    assert (set(numbers), count) == (set(range(12)), 1)


def test_errors_are_those_of_a_scan_in_one_process(files, opened):
    with h5py.File(files[7], "a") as file:
        del file["ep_1/x"]
    with pytest.raises(KeyError, match=r'7\.h5: no "ep_1/x".*1 of 24 keys is missing'):
        read(files)
    files[4].write_bytes(b"")
    with pytest.raises(FormatError, match=r"4\.h5 is empty"):
        read(files)


@pytest.mark.parametrize("program", ["raise SystemExit(1)", "import sys; sys.stdin.buffer.read()"])
def test_the_scan_goes_on_here_if_they_die(files, opened, monkeypatch, program):
    monkeypatch.setattr(processes, "_PROGRAM", program)
    assert len(ItemDataset(files, "ep_0/x")) == len(opened) == 12


@pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")
def test_a_file_that_this_process_writes_keeps_the_scan_here(files, opened):
    with h5py.File(files[5], "a") as file:
        file.attrs["number"] = -1
        file.flush()
        assert ItemDataset(files, Attr("number"))[5] == -1
    assert len(opened) == 12


def test_only_a_long_scan_gets_processes_and_a_waiting_one_gets_many():
    assert processes._processes_wanted([(0.001, 0.001)] * 5, 500) == 0
    assert processes._processes_wanted([(0.02, 0.001)] * 5, 500) >= 16


def test_requests_that_wait_overlap_and_keep_their_order():
    threads = set()

    def request(number):
        waiting.time.sleep(0.002)
        threads.add(threading.get_ident())
        return 1 / (number - 90)

    assert waiting.map_requests(request, range(90)) == list(1 / (np.arange(90) - 90))
    assert len(threads) > 4
    with pytest.raises(ZeroDivisionError):
        waiting.map_requests(request, range(100))
