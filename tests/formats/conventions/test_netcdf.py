import itertools
import json

import h5py
import netCDF4
import numpy as np
import pytest
import torch
import xarray
from torch.utils.data import ConcatDataset
from typer.testing import CliRunner

import h5feed
from builders import write_virtual
from h5feed import Field, FormatError, ItemDataset, Loader, PatchDataset, RowDataset
from h5feed.cli import app
from h5feed.transforms import CenterCrop, Normalize, Pad, RandomFlip
from oracle import assert_equal, assert_travels, assert_values, corpus, numbers, write_h5

pytestmark = [
    pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning"),
    pytest.mark.filterwarnings("ignore::xarray.SerializationWarning"),
]
f4, f8 = np.float32, np.float64


def write(path, values, attributes, **options):
    """Stores the values as they are, under these attributes."""
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w") as file:
        names = [file.createDimension(f"d{i}", n).name for i, n in enumerate(values.shape)]
        fill, order = attributes.pop("_FillValue", None), {">": "big"}.get(values.dtype.byteorder)
        variable = file.createVariable(
            "x", values.dtype, names, fill_value=fill, endian=order or "native", **options
        )
        variable.set_auto_maskandscale(False)
        variable[:] = values
        variable.setncatts(attributes)
    return path


def expected(path, **options):
    return xarray.load_dataset(path, decode_times=False, decode_timedelta=False, **options)


def masked(path, key, values):
    """xarray's values, with NaN wherever netCDF4 masks one and they are floats."""
    with netCDF4.Dataset(path) as file:
        mask = np.ma.getmaskarray(file[key][...])
    return np.where(mask, np.nan, values) if values.dtype.kind == "f" and mask.any() else values


PACKINGS = [
    {"scale_factor": f4(0.37), "add_offset": f4(273.15)},
    {"scale_factor": f8(0.37), "add_offset": f8(273.15), "_FillValue": 7},
    {"scale_factor": f4(0.37), "add_offset": f8(273.15)},
    {"scale_factor": f4(0.37), "_FillValue": 7, "missing_value": 9},
    {"scale_factor": np.int32(3)},
    {"add_offset": f4(-1.5)},
    {"_FillValue": 7},
    {"_FillValue": 7, "missing_value": np.array([1, 2, 3], "i2")},
    {"missing_value": f8(1e20)},
    {"_Unsigned": "true"},
    {"_Unsigned": "false"},
    {"_Unsigned": "true", "_FillValue": 7, "scale_factor": f4(0.1), "add_offset": f4(1)},
]


@pytest.mark.parametrize("attributes", PACKINGS, ids=str)
def test_every_stored_type_is_unpacked_as_xarray_does(tmp_path, attributes, native, loops):
    for dtype in ("i1", "u1", "i2", ">i2", "u2", "i4", "i8", "f4", "f8"):
        if dtype == ">i2" and {"_Unsigned", "_FillValue"} <= attributes.keys():
            continue  # xarray takes that fill value in the wrong byte order
        values = (numbers((5, 300), "i8") * 3 - 50).astype(dtype)
        path = write(tmp_path / f"{dtype}.nc", values, attributes)
        ds, x = RowDataset(path, decode=True, native=native), expected(path).x.values
        assert_values(ds[:], x)
        assert_values(ds[3], x[3])


def test_an_unsigned_fill_value_is_stored_signed(tmp_path):
    path = write(
        tmp_path / "a.nc", np.array([-1, -2, 5], "i1"), {"_Unsigned": "true", "_FillValue": -1}
    )
    assert_values(RowDataset(path, "x", decode=True)[:], np.array([np.nan, 254, 5], f4))


@pytest.fixture(params=[f4, f8])
def years(tmp_path, request):
    """Files that xarray wrote, each with a packing and a layout of its own."""
    layouts = [{"contiguous": True}, {"contiguous": True}, {"zlib": True, "chunksizes": (2, 5, 9)}]
    for year, layout in enumerate(layouts):
        kelvin = 250 + numbers((4, 11, 20), "f8", year) / 3
        kelvin[kelvin > 281] = np.nan
        packing = {
            "scale_factor": request.param(0.01 + year / 99),
            "add_offset": request.param(260 + year),
        }
        encoding = {"t": {"dtype": "i2", "_FillValue": -32767 + year, **packing, **layout}}
        data = xarray.Dataset({"t": (("time", "y", "x"), kelvin)})
        engine = "h5netcdf" if year == 2 else "netcdf4"
        data.to_netcdf(tmp_path / f"{year}.nc", encoding=encoding, engine=engine)
    files = sorted(tmp_path.glob("*.nc"))
    return files, np.concatenate([expected(path).t.values for path in files])


@pytest.mark.parametrize("cache", [False, True])
def test_each_file_has_its_own_packing(years, native, cache):
    files, t = years
    order = np.random.default_rng(0).permutation(12)
    ds = RowDataset(files, Field("t", cache=cache), decode=True, native=native)
    assert_values(ds[order], t[order])
    joined = ConcatDataset([RowDataset(path, "t", decode=True, native=native) for path in files])
    assert_values(next(iter(Loader(joined, batch_sampler=[order]))), t[order])
    assert_values(ItemDataset(files, "t", decode=True, native=native)[:], t.reshape(3, 4, 11, 20))


def test_unpacking_combines_with_windows_patches_casts_and_transforms(years, native, loops):
    files, t = years

    def read(field, **options):
        return RowDataset(files, field, decode=True, native=native, **options)[:]

    padded = np.pad(t, ((0, 1), (0, 0), (0, 0)), constant_values=-1)
    windows = read(Field("t", window=[0, 1], pad=-1), across_files=True)
    assert_values(windows, np.stack([t, padded[1:]], axis=1))
    assert_values(read(Field("t", select=np.s_[::2, 3], dtype="f2")), t[:, ::2, 3].astype("f2"))
    patches = PatchDataset(files, "t", (2, 11, 20), decode=True, native=native)[:]
    assert_values(patches, t.reshape(6, 2, 11, 20))
    for mean in (260, np.arange(10)):
        steps = [CenterCrop((4, 10)), RandomFlip(0, p=1), Normalize(mean, 8), Pad(5)]
        normal = np.pad((t[:, 6:2:-1, 5:15] - mean) / 8, ((0, 0), (0, 1), (0, 0)))
        got = read(Field("t", transform=steps))
        torch.testing.assert_close(got, torch.from_numpy(normal).float(), equal_nan=True)
    with pytest.raises(ValueError, match="does not fit int32"):
        read(Field("t", dtype="i4"))


def test_decoding_survives_pickling_workers_subsets_and_an_index_cache(years, tmp_path):
    assert_travels(lambda **more: RowDataset(years[0], "t", decode=True, **more), tmp_path)


def test_ragged_rows_and_virtual_arrays_are_unpacked(tmp_path, native):
    packed = np.arange(40, dtype="i2")
    paths = [write_h5(tmp_path / f"{n}.h5", {"v": packed, "o": [0, 15, 40]}) for n in (2, 3)]
    for scale, path in enumerate(paths, 2):
        write_virtual(path, (40,), "i2", [(..., h5py.VirtualSource(".", "v", (40,), "i2"))])
        with h5py.File(path, "a") as file:
            file["v"].attrs["scale_factor"], file["x"].attrs["scale_factor"] = f4(scale), f4(-scale)
    rows = [part * f4(scale) for scale in (2, 3) for part in np.split(packed, [15])]
    options = {"decode": True, "native": native}
    assert_equal(RowDataset(paths, Field("v", offsets="o"), **options)[:], rows)
    assert_equal(RowDataset(paths, Field("v", offsets="o", shift=1), **options)[:], rows[1::2])
    assert_values(RowDataset(paths, "x", **options)[:], -np.concatenate(rows))


def test_values_are_decoded_unless_a_field_or_the_dataset_says_not_to(years, tmp_path):
    files, t = years
    with h5py.File(files[0]) as file:
        stored = file["t"][0]
    for _ in range(2):  # the second time, the index comes from the cache
        assert_values(RowDataset(files, "t", index_cache=tmp_path / "index")[:], t)
    assert_values(RowDataset(files, "t", decode=False)[0], stored)
    fields = Field("t", decode=False), "t"
    raw, decoded = RowDataset(files, fields, decode=True, index_cache=tmp_path / "index")[0]
    assert_values(raw, stored)
    assert_values(decoded, t[0])
    assert_values(RowDataset(files, Field("t", decode=True), decode=False)[0], t[0])


@pytest.mark.parametrize("others", [0, 6, 20, 100])
@pytest.mark.parametrize(
    "options", [{}, {"libver": "latest"}, {"track_order": True, "userblock_size": 512}], ids=str
)
def test_a_mark_is_found_among_many_arrays_and_attributes(tmp_path, monkeypatch, others, options):
    """The attributes lie in the header, in its continuations, or in a tree of one or two levels."""
    marked = (3, 20, 21, 39)
    with h5py.File(path := tmp_path / "a.h5", "w", **options) as file:
        ordered = "track_order" in options
        arrays = [
            file.create_dataset(f"{i}", data=np.ones(2, "f4"), track_order=ordered)
            for i in range(40)
        ]
        for n, i in itertools.product(range(others + 1), range(40)):
            if i in marked and n == i * others // 39:
                arrays[i].attrs["scale_factor"] = f4(2)
            arrays[i].attrs[f"note_{n}_of_{i}"] = "scale_factor"
    listed, iterate = [], h5py.h5a.iterate
    monkeypatch.setattr(h5py.h5a, "iterate", lambda *args: listed.append(0) or iterate(*args))
    values = ItemDataset(path, keys="*", decode=True)[:][:, 0]
    assert values.tolist() == [2 if i in marked else 1 for i in range(40)]
    assert len(listed) == len(marked)


def test_what_xarray_writes_by_default_needs_no_option(tmp_path):
    x = numbers((4, 3))
    xarray.Dataset({"x": (("a", "b"), x)}).to_netcdf(path := tmp_path / "a.nc")
    assert_values(RowDataset(path)[:], x)
    assert ItemDataset(path, Field(".", decode=True), keys="*").keys == ["x"]


def test_text_has_the_encoding_that_its_file_names(tmp_path):
    data = xarray.Dataset({"x": ("n", ["é", "ab"])})
    data.x.encoding.update(dtype="S1", _Encoding="latin-1")
    data.to_netcdf(path := tmp_path / "a.nc")
    assert RowDataset(path, decode=True)[:] == ["é", "ab"]


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_dimensions_text_booleans_and_times(tmp_path, engine, native):
    data = xarray.Dataset(
        {
            "flag": ("n", [True, False, True]),
            "name": ("n", np.array([b"ab", b"", "é".encode()])),
            "title": ("n", ["x", "yy", "zzz"]),
            "time": ("n", np.arange(3).astype("M8[D]").astype("M8[ns]")),
            "k": (("n", "m"), numbers((3, 2))),  # it has the name of a dimension that it is not on
            "other": (("n", "k"), numbers((3, 4))),
        }
    )
    data.to_netcdf(path := tmp_path / "a.nc", engine=engine)
    got = RowDataset(path, "*", decode=True, native=native)[:]
    assert got.keys() == set(data.variables)
    assert (got.pop("name"), got.pop("title")) == (["ab", "", "é"], ["x", "yy", "zzz"])
    for key, values in got.items():
        assert_values(values, expected(path)[key].values)
    with pytest.raises(KeyError, match=r'"n" is a netCDF dimension without a variable'):
        RowDataset(path, "n", decode=True)


@pytest.mark.parametrize("scale", [[1.0, 2.0], "0.5"])
def test_a_scale_that_is_not_one_number_is_refused_only_if_it_is_wanted(tmp_path, scale):
    path = write(tmp_path / "a.nc", numbers((3, 2), "i2"), {"scale_factor": scale})
    with pytest.raises(FormatError, match=r'"x" cannot be read: its `scale_factor`.*single number'):
        RowDataset(path, "x", decode=True)
    assert_values(RowDataset(path, "x", decode=False)[:], numbers((3, 2), "i2"))


def test_inspect_and_explain_show_the_convention(years):
    path = years[0][0]
    note = "It is netCDF data, and a dataset reads it with its `scale_factor`"
    assert note in h5feed.open(path)["t"].explain()
    assert note in RowDataset(path).explain()
    (report,) = json.loads(CliRunner().invoke(app, ["inspect", "--json", str(path)]).stdout)
    assert report["conventions"]["t"].startswith(note)
    assert f"t: {note}" in " ".join(CliRunner().invoke(app, ["inspect", str(path)]).stdout.split())


def test_decode_is_a_truth_value(train):
    with pytest.raises(TypeError, match="`decode` is True or False, not 'no'"):
        RowDataset(train.path, "x", decode="no")


@pytest.mark.parametrize(
    "path", corpus("*.nc", "*.nc4", "h5netcdf_test.hdf5"), ids=lambda p: p.name
)
def test_public_files_read_as_xarray_does(path, native):
    variables = expected(path, engine="netcdf4").variables
    got = ItemDataset(path, "*", decode=True, native=native)[0]
    assert {key for key in got if "/" not in key} == set(variables)
    for key, variable in variables.items():
        if variable.dtype.kind in "SUO":
            assert got[key] == variable.values.astype(str).tolist()
        else:
            assert_values(got[key], masked(path, key, variable.values))


LIMITS = [
    {},
    {"valid_range": [2, 100]},
    {"valid_min": 2},
    {"valid_max": 100, "_FillValue": 7},
    {"valid_range": [2, 100], "valid_min": 50},
    {"valid_min": f8(1.5), "valid_max": f8(100)},  # netCDF4 ignores a bound that is no element
    {"missing_value": "greatest as f4"},
    {"missing_value": "greatest as f8"},
    {"_FillValue": "greatest"},
]
SCALES = [
    {},
    {"scale_factor": f4(0.5)},
    {"scale_factor": f4(0.5), "add_offset": f4(1.5)},
    {"scale_factor": np.int32(3), "add_offset": np.int16(7)},
    {"add_offset": f8(1.5)},
]


@pytest.mark.filterwarnings("ignore:WARNING", "ignore::RuntimeWarning")
@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_what_xarray_or_netcdf4_masks_is_nan(tmp_path, limits, native, loops):
    for dtype, scales in itertools.product(("i1", "u1", ">i2", "i4", "i8", "f4", "f8"), SCALES):
        dtype = np.dtype(dtype)
        least, most = (
            (-1e6, 1e6) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        fill = netCDF4.default_fillvals[dtype.str[1:]]
        values = np.array([[1, 2, 7, 100, 101, fill, least, least + 1, most - 1, most]] * 2, dtype)
        named = {"greatest": most, "greatest as f4": f4(most), "greatest as f8": f8(most)}
        attributes = {
            name: value
            if isinstance(value, f8)
            else named[value]
            if isinstance(value, str)
            else np.array(value, dtype.newbyteorder("="))
            for name, value in limits.items()
        }
        path = write(tmp_path / "a.nc", values, attributes | scales)
        x = expected(path).x.values
        if x.dtype.kind == "f":
            with RowDataset(path, "x", native=native) as ds:
                assert_values(ds[:], masked(path, "x", x))


def test_an_integer_outside_its_valid_range_fits_only_a_float(tmp_path, native):
    path = write(tmp_path / "a.nc", np.array([3, 9, 12], "i2"), {"valid_range": np.int16([0, 9])})
    ds = RowDataset(path, "x", native=native)
    assert_values(ds[:2], np.array([3, 9], "i2"))
    with pytest.raises(ValueError, match="row 2 that does not fit int16"):
        ds[:]
    assert_values(RowDataset(path, Field("x", dtype="f4"))[:], np.array([3, 9, np.nan], f4))


@pytest.mark.parametrize(("values", "scale"), [([2, 100], np.int8(3)), ([2, 1.5], np.int32(3))])
def test_an_integer_scale_never_wraps_round_or_cuts_off(tmp_path, values, scale):
    path = write(tmp_path / "a.nc", np.array(values, f4), {"scale_factor": scale})
    assert_values(RowDataset(path, "x")[0], expected(path).x.values[0])
    with pytest.raises(ValueError, match="row 1 that does not fit"):
        RowDataset(path, "x")[:]
    assert RowDataset(path, Field("x", dtype="f8"))[:].tolist() == [3 * each for each in values]


def test_a_scalar_that_was_never_written_is_nan(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createVariable("x", "f4")
    assert ItemDataset(path, "x")[0].isnan()


def test_a_booleans_fill_value_hides_no_truth(tmp_path):
    data = xarray.Dataset({"b": ("n", [True, False])})
    data.to_netcdf(path := tmp_path / "a.nc", encoding={"b": {"_FillValue": -1}})
    assert_values(RowDataset(path, "b")[:], expected(path).b.values)


@pytest.mark.parametrize("coordinate", [True, False])
def test_a_variable_is_as_long_as_its_unlimited_dimensions(tmp_path, native, coordinate):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("u", None)
        file.createVariable("t" if coordinate else "long", "i4", ("t",))[:5] = range(5)
        file.createVariable("wide", "f4", ("t", "u"))[:2, :3] = numbers((2, 3))
        file.createVariable("narrow", "f8", ("t", "u"), zlib=True)[:4, :1] = numbers((4, 1))
        packed = file.createVariable("packed", "i2", ("t",), fill_value=-9)
        packed.scale_factor = f4(2)
        packed[:2] = [4, 6]
        file.createVariable("count", "i2", ("t",))[:1] = 3
        file.createVariable("name", str, ("t",))[0] = "first"
        file.createVariable("never", "f4", ("t",))
    ds = RowDataset(path, "*", native=native)
    got = ds[:]
    assert got.pop("name") == ["first", "", "", "", ""]
    for key in ("wide", "narrow"):  # some versions of netCDF misplace these rows as they read them
        with h5py.File(path) as file:
            stored, whole = file[key][...], np.full((5, 3), np.nan, file[key].dtype)
        whole[: len(stored), : stored.shape[1]] = stored
        assert_values(got.pop(key), whole)
        assert_values(RowDataset(path, key, axis=1, native=native)[:], whole.T)
    for key, values in got.items():
        assert_values(values, masked(path, key, expected(path)[key].values))
