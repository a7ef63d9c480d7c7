"""Every cast that the core's copy makes, against NumPy and torch."""

import itertools

import numpy as np
import pytest
import torch

from builders import ragged
from h5feed import Field, ItemDataset, Loader, PatchDataset, RowDataset
from h5feed.transforms import Normalize, RandomCrop
from oracle import assert_equal, write_h5

CODES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]

pytestmark = [
    pytest.mark.usefixtures("loops"),
    pytest.mark.filterwarnings("ignore:overflow encountered"),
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


def fits(values, target):
    """Whether each value has a place in the target, apart from rounding and its fraction."""
    with np.errstate(all="ignore"):
        if target.kind in "fc":
            return np.isfinite(values.astype(target)) | ~np.isfinite(values)
        if target.kind == "b":
            return values == values
        limits, whole = np.iinfo(target), np.where(np.isfinite(values), values, 0).ravel().tolist()
        inside = [limits.min <= int(each) <= limits.max for each in whole]
    return np.reshape(inside, values.shape) & np.isfinite(values)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("source", CODES)
def test_every_pair_of_types(tmp_path, source, order):
    stored = np.dtype(order + source)
    targets = [np.dtype(code) for code in CODES if stored.kind != "c" or code[0] == "c"]
    wide = any_values(stored, (6, 301))
    small = np.random.default_rng(0).uniform(0, 127, wide.shape).astype(stored)
    if stored.kind == "c":  # one part may overflow while the other is not finite
        wide = np.where(np.isfinite(wide), wide, small)
    arrays = {each.name: np.where(fits(wide, each), wide, small).astype(stored) for each in targets}
    path = write_h5(tmp_path / "a.h5", arrays)
    for target, select in itertools.product(targets, np.s_[:, ::-1, 2::3, 5:8]):
        with np.errstate(all="ignore"):
            expected = arrays[target.name][:, select].astype(target)
        assert_cast(RowDataset(path, Field(target.name, dtype=target, select=select))[:], expected)


def limits_in(stored):
    """The values of a type that lie at the limits of any other."""
    powers = [sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)]
    if stored.kind in "iu":
        near = [each + step for each in [*powers, 65519, 65520] for step in (-1, 0, 1)]
        own = np.iinfo(stored)
        return np.array([each for each in near if own.min <= each <= own.max], stored)
    floats = [*powers, -129, -32769, -(2**31) - 1, 65520, 2.0**128 - 2.0**103, np.nan, np.inf]
    with np.errstate(all="ignore"):
        values = np.array(floats, float).astype(stored)
        steps = (np.nextafter(values, stored.type(each)) for each in (np.inf, -np.inf))
        return np.concatenate([values, *steps])


@pytest.mark.parametrize("source", CODES[1:-2])
def test_just_the_values_that_do_not_fit_are_errors(tmp_path, source):
    values = limits_in(np.dtype(source))
    x = np.zeros((len(values), 37), values.dtype)
    x[np.arange(len(x)), np.arange(len(x)) % 37] = values
    path = write_h5(tmp_path / "a.h5", {"x": x})
    for target in map(np.dtype, CODES):
        ds, good = RowDataset(path, Field("x", dtype=target)), fits(values, target)
        with np.errstate(all="ignore"):
            assert_cast(ds[good], x[good].astype(target))
        for row in np.flatnonzero(~good).tolist():
            with pytest.raises(ValueError, match=f'"x" has a value in row {row} .* {target.name},'):
                ds[row]


@pytest.mark.parametrize("source", ["u1", "i2", ">u2", "f2", "f4", ">f4"])
def test_bfloat16_rounds_as_torch_does(tmp_path, source, native):
    x = any_values(np.dtype(source), (40, 301))
    x[np.abs(x) > min(3.38e38, np.finfo(x.dtype).max if x.dtype.kind == "f" else np.inf)] = 0
    path = write_h5(tmp_path / "a.h5", {"x": x})
    got = RowDataset(path, Field("x", dtype=torch.bfloat16), native=native)[:]
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(x.astype("f4")).bfloat16()
    assert got.dtype == torch.bfloat16
    assert_cast(got.float(), expected.float().numpy())


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bfloat16, 3.4e38), (torch.float8_e4m3fn, 500), (torch.float8_e5m2, 61440)],
)
def test_types_that_only_torch_has_are_checked_too(tmp_path, dtype, value):
    x = np.array([[np.nan, torch.finfo(dtype).max] * 8, [1, value] * 8], "f4")
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), Field("x", dtype=dtype))
    assert_cast(ds[0].float(), x[0])
    with pytest.raises(ValueError, match="row 1 that does not fit"):
        ds[:]


NARROW = {"dtype": "u1"}
WAYS = {
    "rows": (RowDataset, Field("x", **NARROW), {}, '"x" has a value in row 3 '),
    "windows": (RowDataset, Field("x", window=[0, 1, 2], **NARROW), {}, "in row 3 "),
    "across": (RowDataset, Field("x", shift=6, **NARROW), {"across_files": True}, "in row 3 "),
    "cached": (RowDataset, Field("x", cache=True, **NARROW), {}, "in row 3 "),
    "cropped": (RowDataset, Field("x", transform=RandomCrop(2), **NARROW), {}, "in row 3 "),
    "own": (RowDataset, Field("x", transform=torch.neg, **NARROW), {}, "in row 3 "),
    "scaled": (RowDataset, Field("huge", dtype="f4", transform=Normalize(1, 2)), {}, "in row 3 "),
    "member": (RowDataset, Field("table", columns=["a"], **NARROW), {}, "in row 3 "),
    "offsets": (RowDataset, Field("x", offsets="offsets", **NARROW), {}, "in row 1 "),
    "sequences": (RowDataset, Field("sequences", **NARROW), {}, "in row 3 "),
    "shifted sequences": (RowDataset, Field("sequences", shift=1, **NARROW), {}, "in row 3 "),
    "items": (ItemDataset, Field("x", **NARROW), {}, "in item 1 "),
    "patches": (PatchDataset, Field("x", **NARROW), {"size": (1, 2)}, r"in position \(3, 0\) "),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_misfit_is_named_however_it_is_read(tmp_path, native, way):
    kind, field, options, words = WAYS[way]
    for name, value in (("a.h5", 255), ("b.h5", 300)):
        x = np.ones((5, 2), "i4")
        x[3, 1] = value
        arrays = {"x": x, "huge": np.where(x == 300, 1e300, x), "offsets": [0, 2, 5]}
        arrays |= {"table": x.view([("a", "i4")]), "sequences": ragged(x, "i4")}
        write_h5(tmp_path / name, arrays)
    ds = kind(tmp_path, field, native=native, **options)
    for read in (lambda: ds[:], lambda: list(Loader(ds, 2))):
        with pytest.raises(ValueError, match=words) as caught:
            read()
        assert "b.h5" in str(caught.value)


def test_complex_numbers_are_never_made_real(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": np.ones(2, "c8")})
    for dtype in ("f4", "i8", bool, torch.bfloat16):
        with pytest.raises(TypeError, match="would drop their imaginary parts"):
            RowDataset(path, Field("x", dtype=dtype))


@pytest.mark.parametrize("dtype", [None, "f2", "f4"])
def test_a_batch_that_is_written_past_the_cpu_cache(tmp_path, dtype):
    x = any_values(np.dtype("u1"), (130, 70_001))
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}), Field("x", dtype=dtype))
    for _ in range(3):  # the file is mapped after the first of these
        assert_equal(ds[::-1], x[::-1].astype(dtype or "u1"))
