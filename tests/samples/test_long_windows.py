"""A window takes no more time or memory than its length needs, and an absurd one is refused."""

import itertools

import numpy as np
import pytest

from h5feed import Field, Mask, RowDataset
from oracle import assert_equal, write_h5


@pytest.mark.parametrize("window", [range(10**8), range(10**30), range(0, -(10**8), -1)])
@pytest.mark.parametrize("make", [Mask, lambda window: Field("x", window=window)])
def test_a_window_past_the_limit_is_refused(make, window):
    with pytest.raises(ValueError, match="more than 10,000,000 steps"):
        make(window)


def test_an_endless_window_is_refused():
    with pytest.raises(ValueError, match="more than 10,000,000 steps"):
        Field("x", window=itertools.repeat(0))


def test_a_window_of_millions_of_steps_is_read(tmp_path):
    x = np.arange(3_000_002, dtype="i4")
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), Field("x", window=range(3_000_000)))
    assert len(ds) == 3
    assert_equal(ds[2], x[2:])
