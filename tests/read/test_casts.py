"""Every cast that the core's copy makes, against NumPy and torch."""

import numpy as np
import pytest
import torch

from h5feed import Field, RowDataset
from oracle import assert_equal, write_h5

CODES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:Casting complex values"),
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
]


def any_values(dtype, shape):
    """Random bits, so that rounding, infinities and subnormal numbers all occur."""
    rng = np.random.default_rng(0)
    raw = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), "u1")
    return np.ndarray(shape, dtype, raw)


def assert_cast(got, expected):
    """The bits of a NaN are not compared."""
    assert (got.numpy().dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.numpy(), expected)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("source", CODES)
def test_every_pair_of_types(tmp_path, source, order):
    stored = np.dtype(order + source)
    wide = any_values(stored, (6, 301))
    # A float outside an integer type's range has no defined result.
    small = np.random.default_rng(0).uniform(0, 127, wide.shape).astype(stored)
    path = write_h5(tmp_path / "a.h5", {"wide": wide, "small": small})
    for target in map(np.dtype, CODES):
        key, x = ("small", small) if stored.kind in "fc" and target.kind in "iu" else ("wide", wide)
        for select in (np.s_[:], np.s_[::-1], np.s_[2::3], np.s_[5:8]):
            with np.errstate(all="ignore"):
                expected = x[:, select].astype(target)
            assert_cast(RowDataset(path, Field(key, dtype=target, select=select))[:], expected)


@pytest.mark.parametrize("source", ["u1", "i2", ">u2", "f2", "f4", ">f4"])
def test_bfloat16_rounds_as_torch_does(tmp_path, source, native):
    x = any_values(np.dtype(source), (40, 301))
    path = write_h5(tmp_path / "a.h5", {"x": x})
    got = RowDataset(path, Field("x", dtype=torch.bfloat16), native=native)[:]
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(x.astype("f4")).bfloat16()
    assert got.dtype == torch.bfloat16
    assert_cast(got.float(), expected.float().numpy())


def test_a_float_that_no_integer_holds_warns_as_in_numpy(tmp_path, native):
    path = write_h5(tmp_path / "a.h5", {"x": np.array([[1.5], [np.nan]])})
    ds = RowDataset(path, Field("x", dtype="i4"), native=native)
    with pytest.warns(RuntimeWarning, match="invalid value encountered in cast"):
        assert ds[:][0] == 1


@pytest.mark.parametrize("dtype", [None, "f2", "f4"])
def test_a_batch_that_is_written_past_the_cpu_cache(tmp_path, dtype):
    x = any_values(np.dtype("u1"), (130, 70_001))
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), Field("x", dtype=dtype))
    for _ in range(3):  # the file is mapped after the first of these
        assert_equal(ds[::-1], x[::-1].astype(dtype or "u1"))
