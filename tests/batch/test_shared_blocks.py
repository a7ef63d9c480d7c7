"""A stock DataLoader's workers use their shared memory again, but never while a batch is in it."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from h5feed import RowDataset
from oracle import assert_equal, numbers, write_h5


@pytest.fixture
def rows(tmp_path):
    x = numbers((160, 40_000))
    return RowDataset(write_h5(tmp_path / "a.h5", {"x": x})), x


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_batches_and_views_that_are_kept_never_change(rows, context):
    ds, x = rows
    loader = DataLoader(ds, 2, num_workers=1, multiprocessing_context=context)
    kept = {2 * n + 1: batch[1].numpy() for n, batch in enumerate(loader) if n % 3 == 0}
    for row, values in kept.items():
        assert np.array_equal(values, x[row])


def test_memory_is_used_again(rows):
    ds, x = rows
    files = set()
    for number, batch in enumerate(DataLoader(ds, 2, num_workers=1)):
        assert_equal(batch, x[2 * number : 2 * number + 2])
        with open("/proc/self/maps") as maps:
            files |= {
                line.split()[4] for line in maps if int(line.split("-")[0], 16) == batch.data_ptr()
            }
    assert 0 < len(files) < 10
