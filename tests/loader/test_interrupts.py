"""Ctrl-C and the exceptions of signal handlers, at any moment."""

import itertools
import os
import signal
import sys
import time

import h5py
import numpy as np
import pytest
import torch

import h5feed
from h5feed import Loader, Origin, RowDataset
from oracle import bytes_read

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")


def interrupted(function, moment, kind):
    """Runs a function, and raises `kind` inside it at the nth place where Python handles signals.

    Returns the function's result in a list, which is empty if the interrupt came first.
    """
    moments = itertools.count()

    def handler(frame, event, _):
        inside = "h5feed" in frame.f_globals["__name__"] and frame.f_code.co_name != "<genexpr>"
        if inside and event in ("call", "c_return") and next(moments) == moment:
            raise kind

    sys.setprofile(handler)
    try:
        result = function()
    except kind:
        return []
    finally:
        sys.setprofile(None)
    assert next(moments) <= moment, "the interrupt was swallowed"
    return [result]


def slow_sampler():
    yield from torch.randperm(103).tolist()


class Generating:
    __iter__ = staticmethod(slow_sampler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": Generating()}])
def test_an_interrupt_at_any_moment_loses_no_batch_and_no_position(train, kind, before, order):
    ds = RowDataset(train.path, "y")

    def loader():
        torch.manual_seed(0)
        return Loader(ds, 20, num_threads=1, **order)

    expected = [batch.tolist() for batch in loader()]
    for moment in itertools.count():
        batches = iter(first := loader())
        seen = list(itertools.islice(batches, before))
        seen += (result := interrupted(batches.__next__, moment, kind))
        state = first.state_dict()
        assert [batch.tolist() for batch in [*seen, *batches]] == expected
        (resumed := loader()).load_state_dict(state)
        assert [batch.tolist() for batch in [*seen, *resumed]] == expected
        if result:
            break
    assert moment > 20


def test_an_interrupt_while_waiting_for_workers_loses_no_batch(train):
    loader = Loader(RowDataset(train.path, "y"), 20, num_workers=2)
    batches = iter(loader)
    seen = [next(batches)]
    for moment in (3, 4, 5, 6, 7):
        seen += interrupted(batches.__next__, moment, KeyboardInterrupt)
    assert torch.cat([*seen, *batches]).tolist() == list(range(103))


@pytest.fixture
def long_read(tmp_path, monkeypatch):
    """A file whose rows take seconds to decode, and an alarm that rings once some are read."""
    monkeypatch.setenv("H5FEED_CACHE_BYTES", "0")
    row = np.random.default_rng(0).integers(1, 9, 1 << 20, "u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (400, len(row)), "u1", chunks=(1, len(row)), compression=1)
        x[0] = row
        for i in range(1, len(x)):
            x.id.write_direct_chunk((i, 0), x.id.read_direct_chunk((0, 0))[1])
    start = bytes_read()

    def ring(*_):
        if bytes_read() - start > 2 << 20:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    handler = signal.signal(signal.SIGVTALRM, ring)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
    yield tmp_path / "a.h5"
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, handler)


def test_an_interrupted_read_ends_early_and_writes_no_more(long_read):
    array = h5feed.open(long_read)["x"]
    out = np.zeros(array.shape, array.dtype)
    with pytest.raises(KeyboardInterrupt):
        array.read(..., out=out)
    written = np.count_nonzero(out[:, -1])
    time.sleep(0.2)  # a thread that was still at work would write more
    assert 0 < written == np.count_nonzero(out[:, -1]) < len(out)


def test_ctrl_c_is_handled_before_the_batch_is_read_to_its_end(long_read):
    ds, start = RowDataset(long_read, ("x", Origin("row"))), bytes_read()
    batches = iter(Loader(ds, len(ds), num_threads=0))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert bytes_read() - start < 0.9 * os.path.getsize(long_read)
    x, rows = next(batches)
    assert rows.tolist() == list(range(len(ds)))
    assert x[:, -1].all()
