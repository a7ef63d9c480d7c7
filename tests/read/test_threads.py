"""Many threads in the core at once. These also run under ThreadSanitizer."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import h5feed
from oracle import numbers, write_h5

X = numbers((200, 3000))


@pytest.fixture(params=[None, "none", "gzip", "lzf"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setenv("H5FEED_CACHE_BYTES", "500000")  # so that chunks are evicted all the time
    options = {"chunks": (7, 1000)} if request.param else {}
    compression = request.param if request.param != "none" else None
    return write_h5(tmp_path / "a.h5", {"x": X}, **options, compression=compression)


def test_many_threads_read_one_array_while_it_is_closed(path, native):
    group = h5feed.open(path, native=native)

    def work(seed):
        rows = np.random.default_rng(seed).integers(0, 200, 150)
        if seed % 3 == 0:
            group.close()
        return all(np.array_equal(group["x"][index], X[index]) for index in (rows, seed))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(24)))


@pytest.mark.parametrize("dtype", [None, "f8"])
def test_loaders_on_several_threads_finish_or_abandon_epochs(path, dtype):
    ds = h5feed.RowDataset(path, (h5feed.Field("x", dtype=dtype), h5feed.Origin("row")))

    def work(batches):
        loader = h5feed.Loader(ds, 16, shuffle=True, num_threads=3)
        return all(
            np.array_equal(x, X[rows.numpy()]) for x, rows in itertools.islice(loader, batches)
        )

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, [1, 3, 99] * 3))


def test_a_file_shrinks_under_the_threads_of_a_loader(tmp_path):
    for attempt in range(5):
        path = write_h5(tmp_path / f"{attempt}.h5", {"x": X})
        ds = h5feed.RowDataset(path, ("x", h5feed.Origin("row")))
        with pytest.raises(h5feed.FileChangedError):
            for step, (x, rows) in enumerate(h5feed.Loader(ds, 4, shuffle=True, num_threads=3)):
                assert np.array_equal(x, X[rows.numpy()])
                if step == 30:
                    os.truncate(path, 4096)
