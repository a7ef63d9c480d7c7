import itertools
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import torch

from builders import ragged
from h5feed import Field, FileChangedError, ItemDataset, PatchDataset, RowDataset
from h5feed.dataset import statistics
from h5feed.storage import limits
from h5feed.transforms import CenterCrop, Normalize, Pad, Permute
from oracle import numbers, write_h5


def assert_statistics(got, samples, keep_axes=()):
    rank = samples.ndim - 1
    axes = (0, *(n + 1 for n in range(rank) if n not in [each % rank for each in keep_axes]))
    x = samples.astype(np.longdouble)
    functions = {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about positions at which all is NaN
        expected = {name: each(x, axes, keepdims=True) for name, each in functions.items()}
    expected["count"] = (x == x).sum(axes, keepdims=True)
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        values = values[0] if keep_axes else values.reshape(())
        assert got[name].shape == values.shape
        np.testing.assert_allclose(
            got[name], values.astype(float), rtol=1e-11, atol=1e-13, err_msg=name
        )


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(statistics, "_BATCH_BYTES", 200_000)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u2", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    "shape", [(70_001,), (1100, 3), (150, 5, 37), (9, 2, 70, 65), (700, 600)], ids=str
)
def test_every_type_shape_and_choice_of_axes_matches_numpy(
    tmp_path, small_batches, loops, dtype, shape
):
    x = (numbers(shape, "i8") * 5 - 250).astype(dtype)
    if x.dtype.kind == "f":
        x[numbers(shape, seed=1) < 20] = x[0] = np.nan
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}))
    for count in range(len(shape)):
        for axes in itertools.combinations(range(1 - len(shape), 0), count):
            assert_statistics(ds.statistics("x", keep_axes=axes), x, axes)


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"), [("f8", 1e9, 1e-3), ("f4", 1e5, 0.1), ("i8", 1e12, 3)]
)
def test_a_large_mean_does_not_hide_a_small_spread(tmp_path, small_batches, dtype, mean, spread):
    x = np.random.default_rng(0).normal(mean, spread, (30_000, 3, 7)).astype(dtype)
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}))
    assert_statistics(ds.statistics("x"), x)
    assert_statistics(ds.statistics("x", keep_axes=0), x, [0])


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4"])
@pytest.mark.parametrize("shape", [(2000, 3, 7), (3, 2, 100_001)], ids=str)
def test_sums_of_the_largest_integers_do_not_overflow(tmp_path, loops, dtype, shape):
    x = np.full(shape, np.iinfo(dtype).max, dtype)
    x[-1, -1, -1] = np.iinfo(dtype).min
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": x}))
    assert_statistics(ds.statistics("x"), x)
    assert_statistics(ds.statistics("x", keep_axes=0), x, [0])


def test_nan_and_infinity(tmp_path):
    x = np.array([[np.nan, np.inf, 1, np.inf], [np.nan, 2, 3, -np.inf]] * 40, "f4")
    got = RowDataset(write_h5(tmp_path / "a.h5", {"x": x})).statistics("x", keep_axes=0)
    assert got.count.tolist() == [0, 80, 80, 80]
    np.testing.assert_array_equal(got.mean, [np.nan, np.inf, 2, np.nan])
    np.testing.assert_array_equal(got.std, [np.nan, np.nan, 1, np.nan])
    np.testing.assert_array_equal(got.min, [np.nan, 2, 1, -np.inf])


def test_the_figures_are_ready_for_normalize(train):
    got = RowDataset(train.path, "y").statistics("x", keep_axes=[0])
    x = RowDataset(train.path, Field("x", transform=Normalize(got.mean, got.std)))[:]
    torch.testing.assert_close(
        torch.std_mean(x, (0, 2), correction=0), (torch.ones(3), torch.zeros(3))
    )


def test_it_goes_over_the_datasets_own_samples(tmp_path, native):
    arrays = {
        f"{n}/{key}": numbers((n, 4, 6), seed=n) + (key == "y") for n in (5, 9) for key in "xy"
    }
    path, options = (
        write_h5(tmp_path / "a.h5", arrays, compression=1),
        {"groups": "*", "native": native},
    )
    ds = RowDataset(path, Field("x", window=[0, 2], cache=True), stride=2, **options)
    rows = np.concatenate([arrays["5/x"][:3:2], arrays["9/x"][:7:2]])
    assert_statistics(ds.statistics("x"), rows)
    field = Field("y", transform=[CenterCrop(2), Permute(1, 0), torch.neg])
    assert_statistics(ds.statistics(field, keep_axes=1), -(rows + 1)[..., 2:4].swapaxes(1, 2), [1])
    with pytest.raises(ValueError, match="reaches outside its array"):
        ds.statistics(Field("x", shift=3))
    patches = PatchDataset(path, "x", (2, 3, 6), **options)
    assert_statistics(patches.statistics("y"), patches[:].numpy() + 1)
    items = np.concatenate([arrays["5/x"], arrays["9/x"]])
    got = ItemDataset(path, "x", keys="*", native=native).statistics("x", keep_axes=-1)
    assert_statistics(got, items[None], [-1])


def test_ragged_rows_and_columns(tmp_path):
    table = np.rec.fromarrays([numbers(9), numbers(9, "i2", 1)], names="a,b")
    path = write_h5(
        tmp_path / "a.h5", {"r": ragged([range(n) for n in range(9)], "i4"), "t": table}
    )
    ds = RowDataset(path, "r")
    assert_statistics(ds.statistics("r"), np.concatenate([np.arange(n) for n in range(9)]))
    assert ds.statistics(Field("r", transform=Pad())).count == 36
    got = ds.statistics(Field("t", columns=["a", "b"]), keep_axes=-1)
    assert_statistics(got, np.column_stack([table.a, table.b]), [-1])
    with pytest.raises(TypeError, match=r'"t" does not give real numbers.*`columns`'):
        ds.statistics("t")
    with pytest.raises(ValueError, match="differ on the axes"):
        ds.statistics("r", keep_axes=0)


def test_mistakes_are_named(train):
    ds = RowDataset(train.path, "y")
    with pytest.raises(ValueError, match=r"shape \(3, 5\), so `keep_axes` cannot be \(2,\)"):
        ds.statistics("x", keep_axes=2)
    with pytest.raises(KeyError, match='no "z"'):
        ds.statistics("z")
    with pytest.raises(KeyError, match="is not one array"):
        ds.statistics("*")
    write_h5(train.path, {"x": train.x, "y": train.y, "z": train.y})
    with pytest.raises(FileChangedError):
        ds.statistics("z")


def test_memory_is_bounded(tmp_path):
    ds = RowDataset(write_h5(tmp_path / "a.h5", {"x": np.ones(20_000_000, "u1")}))
    tracemalloc.start()
    assert ds.statistics("x").count == 20_000_000
    assert tracemalloc.get_traced_memory()[1] < 16 << 20
    tracemalloc.stop()


@pytest.mark.parametrize(("compression", "helpers"), [(None, 0), ("gzip", 3)])
def test_threads_get_helpers_only_to_decode(
    tmp_path, small_batches, monkeypatch, compression, helpers
):
    x = np.random.default_rng(0).integers(0, 256, (400, 5000), "u1")
    path = write_h5(tmp_path / "a.h5", {"x": x}, compression=compression)
    ds, granted, ask = RowDataset(path), [], limits.helper_threads
    monkeypatch.setattr(limits, "default_threads", lambda: 4)
    monkeypatch.setattr(limits, "_helper_threads", lambda *_: 3)
    monkeypatch.setattr(limits, "helper_threads", lambda: granted.append(n := ask()) or n)
    assert_statistics(ds.statistics("x"), x)
    assert set(granted) == {helpers}
    assert ask() == 3


def test_files_that_are_stored_in_different_ways(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 6))
    for n, compression in enumerate([None, None, None, "gzip"]):
        write_h5(tmp_path / f"{n}.h5", {"x": x[10 * n : 10 * n + 10]}, compression=compression)
    assert_statistics(RowDataset(tmp_path).statistics("x"), x)


def test_a_key_means_the_array_that_its_field_reads(tmp_path):
    arrays = {"t": np.int16([10, 20, -1]), "y": np.zeros(3), "flat": [1, 2, 3, 6], "n": [1, 0, 3]}
    path, other = write_h5(tmp_path / "a.h5", arrays), write_h5(tmp_path / "b.h5", {"y": [4, 5, 6]})
    with h5py.File(path, "a") as file:
        file["t"].attrs.update(scale_factor=0.1, _FillValue=np.int16(-1))
    fields = (
        Field("t", decode=True),
        Field("y", file=other, transform=torch.neg),
        Field("flat", counts="n"),
    )
    ds = RowDataset(path, fields, decode=False)
    assert [ds.statistics(key).mean for key in ("t", "y", "flat")] == [1.5, 5, 3]
    assert RowDataset(path, Field("t", decode=False)).statistics("t").min == -1
    assert RowDataset(path, (Field("y", file=other), "y")).statistics("y").mean == 0
    with pytest.raises(ValueError, match="Pass the `Field` that you mean"):
        RowDataset(path, (Field("y", file=other), Field("y", decode=False))).statistics("y")


@pytest.mark.parametrize("own", [[], [torch.abs]])
def test_padding_is_not_counted(tmp_path, own):
    x = numbers((5, 3), "u1") + 1
    path = write_h5(tmp_path / "a.h5", {"x": x})
    rows, patches = RowDataset(path, "x"), PatchDataset(path, "x", (8, 4))
    cases = [
        (rows, Field("x", window=[0, 1], pad=0, transform=own), np.vstack([x, x[1:]])),
        (rows, Field("x", shift=-1, pad="edge", transform=own), x[:-1]),
        (rows, Field("x", transform=[Pad(9), CenterCrop(12, 0, fill=1), *own]), x),
        (patches, "x", x),
    ]
    for ds, field, values in cases:
        found = ds.statistics(field)
        assert (found.count, found.min) == (values.size, values.min())
        assert found.std == pytest.approx(values.std())
    noisy = Field("x", transform=[CenterCrop(2), lambda row: row + torch.rand(2)])
    assert rows.statistics(noisy).count == 10
