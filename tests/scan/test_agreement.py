"""Files that hold the same labelled data in another order, unit or packing give the same samples,
or an error."""

import tempfile
from pathlib import Path

import anndata
import cftime
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from h5feed import Attr, Field, ItemDataset, Loader, PatchDataset, RowDataset
from h5feed.transforms import CenterCrop, Normalize, RandomFlip
from oracle import assert_travels, assert_values, numbers, write_h5

pytestmark = pytest.mark.filterwarnings(
    "ignore::h5feed.FallbackWarning", "ignore:Variable names are not unique"
)
fewer = settings(max_examples=settings().max_examples // 2)
COORDINATES = {"time": [0, 1, 2], "level": [500, 850, 1000], "lat": [0.1, 1.0, 2.0, 3.0]}
KELVIN = xarray.DataArray(
    250.0 + numbers((3, 3, 4)) / 2, COORDINATES, name="t", attrs={"units": "K"}
)
READERS = {
    "rows": lambda files, **more: RowDataset(files, "t", **more),
    "windows": lambda files, **more: RowDataset(files, Field("t", window=[0, 1]), **more),
    "selected": lambda files, **more: RowDataset(files, Field("t", select=(0, [2, 1])), **more),
    "cropped": lambda files, **more: RowDataset(files, Field("t", transform=CenterCrop(2)), **more),
    "patches": lambda files, **more: PatchDataset(files, "t", (2, 2), **more),
    "items": lambda files, **more: ItemDataset(files, "t", **more),
}


@fewer
@given(st.data(), st.permutations(list(COORDINATES)), st.sampled_from(list(READERS)), st.booleans())
def test_netcdf_files_give_the_same_samples_or_an_error(data, order, reader, native):
    other, must_work = KELVIN.transpose(*order), True
    change = data.draw(st.sampled_from([None, None, "tile", "spelling", "unit", "level", "lat"]))
    if change == "tile":
        other = other.assign_coords(lat=other.lat + 10)
    elif change == "spelling":
        other = other.assign_attrs(units="kelvin")
    elif change == "unit":
        other, must_work = (other - 273).assign_attrs(units="degC"), False
    elif change:
        positions = data.draw(st.permutations(range(other.sizes[change])))
        other, must_work = other.isel({change: positions}), positions == sorted(positions)
    packing = {"dtype": "i2", "scale_factor": np.float32(0.5), "_FillValue": -1}
    encoding = {"t": data.draw(st.sampled_from([{}, packing, {"zlib": True}]))}
    with tempfile.TemporaryDirectory() as folder:
        KELVIN.to_netcdf(Path(folder, "a.nc"))
        engine = data.draw(st.sampled_from(["netcdf4", "h5netcdf"]))
        other.to_netcdf(Path(folder, "b.nc"), encoding=encoding, engine=engine)
        try:
            ds = READERS[reader](folder, native=native)
        except ValueError as error:
            assert not must_work and "b.nc" in str(error) and "ConcatDataset" in str(error)
            return
        with ds:
            assert torch.equal(*ds[:].chunk(2))


def test_the_remedies_for_another_direction_and_unit_work(tmp_path):
    KELVIN.to_netcdf(first := tmp_path / "a.nc")
    other = (KELVIN - 273).assign_attrs(units="degC").isel(lat=slice(None, None, -1))
    other.assign_coords(lat=other.lat + 9).to_netcdf(second := tmp_path / "b.nc")
    mended = Field("t", select=np.s_[:, ::-1], transform=Normalize(-273, 1))
    joined = ConcatDataset([RowDataset(first, "t"), RowDataset(second, mended)])
    assert torch.equal(*Loader(joined, 3))
    with pytest.raises(ValueError, match='the direction of the coordinate "lat"'):
        Loader(RowDataset(first, "t") + RowDataset(second, "t"))
    assert len(RowDataset(tmp_path, "t", decode=False)) == 6


def test_the_order_of_independent_samples_does_not_matter(tmp_path):
    KELVIN.to_netcdf(tmp_path / "a.nc")
    KELVIN.isel(time=[2, 1, 0]).to_netcdf(tmp_path / "b.nc")
    assert_values(RowDataset(tmp_path, "t")[3:], KELVIN.values[::-1])
    with pytest.raises(ValueError, match='"time" that runs the other way'):
        RowDataset(tmp_path, Field("t", shift=1))


def test_plain_hdf5_may_label_its_axes_and_units(tmp_path):
    x, folder = numbers((2, 3, 3)), tmp_path / "data"
    folder.mkdir()
    for name, axes, units in (("a.h5", (0, 1, 2), "m s-1"), ("b.h5", (0, 2, 1), "m/s")):
        with h5py.File(write_h5(folder / name, {"x": x.transpose(axes), "y": x}), "a") as file:
            for dimension, axis in zip(file["x"].dims, axes, strict=True):
                dimension.label = "nyx"[axis]
            file["x"].attrs["units"], file["y"].attrs["unit"] = units, name
    assert_values(RowDataset(folder, "x")[:], np.concatenate([x, x]))
    assert_travels(lambda **more: RowDataset(folder, "x", **more), tmp_path)
    with pytest.raises(ValueError, match=r'b\.h5: "y" is in "b\.h5", but'):
        RowDataset(folder, "y")
    assert len(ItemDataset(folder / "a.h5", keys="*")) == 2  # other quantities, in other units


GENES = [f"gene{i}" for i in range(6)]
COUNTS = numbers((4, 6)) * (numbers((4, 6), seed=1) > 40)


def write_cells(path, genes, sparse=False):
    x = COUNTS[:, [GENES.index(name) for name in genes]]
    x = scipy.sparse.csr_matrix(x) if sparse else x
    var = pd.DataFrame({"number": [int(name[-1]) for name in genes]}, np.array(genes, object))
    data = anndata.AnnData(x, var=var, layers={"counts": x})
    data.raw = data
    data.write_h5ad(path)
    return path


@fewer
@given(
    st.lists(st.tuples(st.permutations(GENES), st.booleans()), min_size=2, max_size=3),
    st.sampled_from(["X", "layers/counts", "raw/X"]),
    st.sampled_from([None, 2, np.s_[::-2], [4, 0, 0]]),
    st.sampled_from([None, GENES, GENES[:0:-1]]),
    st.sampled_from([{}, {"cache": True}, {"window": [0]}, {"transform": RandomFlip(p=0)}]),
    st.booleans(),
)
def test_genes_are_aligned_as_anndata_aligns_them(files, key, select, columns, options, native):
    with tempfile.TemporaryDirectory() as folder:
        paths = [write_cells(Path(folder, f"{i}.h5ad"), *each) for i, each in enumerate(files)]
        x = anndata.concat([*map(anndata.read_h5ad, paths)], index_unique="-")
        x = (
            x[:, columns or files[0][0]]
            .to_df()
            .to_numpy()[:, np.s_[:] if select is None else select]
        )
        options = {} if x.ndim == 1 and "transform" in options else options
        field = Field(key, select=select, columns=columns, **options)
        with RowDataset(paths, (field, Field("var/number", whole=True)), native=native) as ds:
            got, numbered = ds[:]
        assert_values(got, x[:, None] if "window" in options else x)
        assert (numbered == torch.tensor([int(name[-1]) for name in files[0][0]])).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_other_genes_are_an_error_that_columns_settles(tmp_path, sparse):
    lists = GENES[:4], GENES[:1:-1], [*GENES[:3], GENES[0]], [GENES[0], *GENES[:3]]
    files = [write_cells(tmp_path / f"{i}.h5ad", each, sparse) for i, each in enumerate(lists)]
    with pytest.raises(ValueError, match=r"lacks gene0, gene1 and has gene5, gene4.*columns="):
        RowDataset(files[:2], "X")
    shared = Field("X", columns=GENES[2:4])
    assert_values(RowDataset(files[:2], shared)[:], np.tile(COUNTS[:, 2:4], (2, 1)))
    assert_travels(lambda **more: RowDataset(files[:2], shared, **more), tmp_path)
    with pytest.raises(KeyError, match=r"1\.h5ad.* has no gene gene1"):
        RowDataset(files[:2], Field("X", columns=GENES[1:3]))
    with pytest.raises(ValueError, match="several genes named gene0"):
        RowDataset(files[2:], "X")
    assert len(RowDataset([files[2]] * 2, "X")) == len(RowDataset(files[:2], "X", decode=False))
    with pytest.raises(ValueError, match="its genes or their order"):
        Loader(ConcatDataset([RowDataset(path, "X") for path in files[:2]]))
    assert torch.equal(*Loader(ConcatDataset([RowDataset(path, shared) for path in files[:2]]), 4))


def test_the_genes_of_loom_files_are_aligned(tmp_path):
    for name, step in (("a.loom", 1), ("b.loom", -1)):
        write_h5(tmp_path / name, {"matrix": COUNTS.T[::step], "row_attrs/Gene": GENES[::step]})
    assert_values(RowDataset(tmp_path, "matrix", axis=1)[:], np.tile(COUNTS, (2, 1)))


DAYS = np.array(["1969-12-31T06", "2020-02-29T13", "2021-01-01T00"], "M8[ns]")
CLOCKS = [
    ("hours since 1900-01-01", "i4"),
    ("days since 1850-1-1 00:00:0.0", "f8"),
    ("seconds since 2020-03-01T01:00:00+01:00", "i8"),
    ("hours since 1-1-1 00:00:0.0", "f8"),  # of the Julian calendar
    ("nanoseconds since 1970-01-01", "i8"),
]


def write_times(path, clock):
    if path.suffix == ".npz":
        np.savez(path, t=DAYS.astype(f"M8[{clock}]"), first=DAYS[0].astype(f"M8[{clock}]"))
    elif path.suffix == ".h5":
        pd.Series(pd.to_datetime(DAYS).as_unit(clock)).to_hdf(path, key="t", format="table")
    else:
        units, dtype = clock
        dates = DAYS.astype("M8[s]").tolist()
        counts = DAYS.view("i8") if "nano" in units else cftime.date2num(dates, units, "standard")
        counts, attributes = np.asarray(counts, dtype), {"units": units}
        variables = {"t": ("n", counts, attributes), "first": ((), counts[0], attributes)}
        xarray.Dataset(variables).to_netcdf(path)
    return path


KINDS = [
    *((".nc", clock) for clock in CLOCKS),
    *((".npz", unit) for unit in ("h", "s", "ns")),
    *((".h5", unit) for unit in ("s", "us", "ns")),
]


@fewer
@given(
    st.lists(st.sampled_from(KINDS), min_size=2, max_size=2, unique=True),
    st.sampled_from(["Y", "D", "h", "15m", "s", "ns"]),
    st.booleans(),
)
def test_times_are_counted_alike_or_refused(kinds, unit, native):
    expected = DAYS.astype(f"M8[{unit}]").view("i8")
    with tempfile.TemporaryDirectory() as folder:
        files = [write_times(Path(folder, f"{i}{end}"), x) for i, (end, x) in enumerate(kinds)]
        try:
            assert torch.equal(*RowDataset(files, Field("t", dtype="i8"))[:].chunk(2))
        except ValueError as error:
            assert 'dtype="datetime64[s]"' in str(error)
        options = {"dtype": f"datetime64[{unit}]"}
        with RowDataset(files, Field("t", **options), native=native) as ds:
            assert_values(ds[:], np.tile(expected, 2))
        if ".h5" not in dict(kinds):
            assert_values(ItemDataset(files, Field("first", **options))[:], expected[[0, 0]])
            pairs = RowDataset(files, Field("t", window=[0, 1], **options), across_files=True)
            assert_values(pairs[2], expected[[2, 0]])


def test_times_beside_other_columns_and_of_your_own(tmp_path):
    for unit in ("us", "ns"):
        times = pd.to_datetime(DAYS).as_unit(unit)
        frame = pd.DataFrame({"t": times, "n": [1.5, 2, 3], "span": times - times[0]})
        frame.to_hdf(tmp_path / f"{unit}.h5", key="df", format="table")
    seconds = np.tile(DAYS.astype("M8[s]"), 2)
    fields = Field("df", select=["n", "t"], dtype="datetime64[s]"), seconds, Field("df", select="n")
    table, own, _ = RowDataset(tmp_path, fields)[:]
    assert table["n"].tolist() == [1.5, 2, 3] * 2
    assert table["t"].tolist() == own.tolist() == seconds.view("i8").tolist()
    with pytest.raises(ValueError, match=r'in "span" as timedelta64.*dtype="timedelta64\[s\]"'):
        RowDataset(tmp_path, Field("df", select="span"))
    spans = RowDataset(tmp_path, Field("df", select="span", dtype="timedelta64[s]"))[:]
    assert_values(spans, (seconds - seconds[0]).view("i8"))
    with pytest.raises(TypeError, match="nothing says that it holds times"):
        RowDataset(tmp_path, Field("df", select="n", dtype="datetime64[s]"))
    with pytest.raises(ValueError, match="the unit or origin of its times"):
        Loader(ConcatDataset([RowDataset(x, Field("df", select="t")) for x in tmp_path.iterdir()]))


def test_a_calendar_without_real_dates_is_refused(tmp_path):
    attributes = {"units": "days since 2000-01-01", "calendar": "360_day"}
    xarray.Dataset({"t": ("n", [59], attributes)}).to_netcdf(path := tmp_path / "a.nc")
    assert RowDataset([path, path], "t")[:].tolist() == [59, 59]
    with pytest.raises(TypeError, match=r"360_day.* real dates"):
        RowDataset(path, Field("t", dtype="datetime64[D]"))


def write_classes(path, values, categories=None, ordered=False):
    obs = pd.DataFrame({"kind": pd.Categorical(values, categories, ordered)})
    obs.index = obs.index.astype(str).astype(object)
    anndata.AnnData(np.zeros((len(obs), 1), "f4"), obs).write_h5ad(path)
    return path


def test_ordered_categories_keep_their_order(tmp_path):
    lists = ["low", "high"], ["low", "mid", "high"], ["low", "mid"], ["high", "low"]
    files = [write_classes(tmp_path / f"{i}.h5ad", x, x, True) for i, x in enumerate(lists)]
    ds = RowDataset(files[:2], "obs/kind")
    assert (ds.categories("obs/kind"), ds[:].tolist()) == (lists[1], [0, 2, 0, 1, 2])
    for other in files[2:]:  # the order is open, or contradicts
        with pytest.raises(ValueError, match=r"one order for high, .*categories=names"):
            RowDataset([files[0], other], "obs/kind")
    assert RowDataset(files, Field("obs/kind", categories=lists[1]))[-2:].tolist() == [2, 0]


def test_categories_give_datasets_one_numbering(tmp_path):
    first = write_classes(tmp_path / "a.h5ad", ["B", "NK", None], ["B", "NK", "unused"])
    second = write_classes(tmp_path / "b.h5ad", ["T", "NK"])
    with pytest.raises(ValueError, match=r'the class "NK".*categories=names'):
        Loader(ConcatDataset([RowDataset(path, "obs/kind") for path in (first, second)]))
    for names in (["T", "NK", "B"], np.array(["T", "NK", "B"]), pd.Index(["T", "NK", "B"])):
        parts = [RowDataset(path, Field("obs/kind", categories=names)) for path in (first, second)]
        assert next(iter(Loader(ConcatDataset(parts), 5))).tolist() == [2, 1, -1, 0, 1]
        assert parts[0].categories("obs/kind") == ["T", "NK", "B"]
    with pytest.raises(ValueError, match="holds T, which `categories` does not list"):
        RowDataset(second, Field("obs/kind", categories=["NK"]))


def write_enums(path, codes, names):
    dtype = h5py.enum_dtype(codes, "i2")
    y = np.array([codes[name] for name in names], dtype)
    table = np.array([(1.5, each) for each in y], [("n", "f4"), ("y", dtype)])
    with h5py.File(
        write_h5(path, {"y": y, "mask": np.stack([y, y], 1).view(dtype), "table": table}), "a"
    ) as file:
        file.create_dataset("label", data=y[0], dtype=dtype)
        file.attrs.create("label", y[0], dtype=dtype)
    return path


def test_enums_that_are_numbered_differently_are_united(tmp_path, native):
    first = write_enums(tmp_path / "a.h5", {"dog": 0, "cat": 1}, ["cat", "dog"])
    second = write_enums(tmp_path / "b.h5", {"cat": -5, "dog": 1, "ant": 70}, ["dog", "ant", "cat"])
    files, codes = [first, second], np.array([1, 2, 2, 0, 1])

    def make(**more):
        return RowDataset(files, ("y", "mask", "table"), native=native, **more)

    y, mask, table = make()[:]
    for got in (y, mask[:, 1], table["y"]):
        assert_values(got, codes)
    assert make().categories("y") == make().categories("table") == ["ant", "cat", "dog"]
    assert_travels(make, tmp_path)
    for labels in ItemDataset(files, ("label", Attr("label")), native=native)[:]:
        assert labels.tolist() == [1, 2]
    assert RowDataset(files, "y", decode=False)[:].tolist() == [1, 0, 1, 70, -5]
    with pytest.raises(ValueError, match='the class "cat"'):
        Loader(RowDataset(first, "y") + RowDataset(second, "y"))


def test_enums_that_agree_keep_their_codes(tmp_path):
    write_enums(tmp_path / "a.h5", {"dog": 0, "cat": 1}, ["cat", "dog"])
    write_enums(tmp_path / "b.h5", {"dog": 0, "cat": 1, "ant": 2}, ["ant"])
    ds = RowDataset(tmp_path, "y")
    assert_values(ds[:], np.array([1, 0, 2], "i2"))
    assert ds.categories("y") == ["dog", "cat", "ant"]
    assert RowDataset(tmp_path, Field("y", categories=["cat", "ant", "dog"]))[:].tolist() == [
        0,
        2,
        1,
    ]


def test_plain_labels_are_numbered_by_categories(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"name": ["b", "a", "c"], "number": [30, 10, 20]})
    fields = Field("name", categories=["a", "b"]), Field("number", categories=[10, 20, 30])
    ds = RowDataset(path, fields)
    assert [each.tolist() for each in ds[:2]] == [[1, 0], [2, 0]]
    with pytest.raises(ValueError, match='holds "c", which is not among its categories'):
        ds[2]
