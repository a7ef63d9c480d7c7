"""pandas, and PyTables, which it writes its files with."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import tables

from h5feed import Field, FormatError, Loader, RowDataset
from oracle import assert_equal, assert_travels, assert_values, numbers

pytestmark = [
    pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning"),
    pytest.mark.filterwarnings("ignore::tables.NaturalNameWarning"),
]
VARIANTS = [
    {"format": "fixed"},
    {"format": "fixed", "complevel": 4, "complib": "zlib"},
    {"format": "table"},
    {"format": "table", "complevel": 4, "complib": "blosc", "data_columns": ["a", "größe", "flag"]},
    {"format": "table", "data_columns": ["y"]},
]


@pytest.fixture(params=VARIANTS, ids=str)
def save(request, tmp_path):
    def write(frame, name="a.h5"):
        frame.to_hdf(tmp_path / name, key="df", **request.param)
        return tmp_path / name

    write.is_table = request.param["format"] == "table"
    # pandas fails to compress times in the fixed format.
    write.takes_times = write.is_table or "complevel" not in request.param
    return write


def frame(seed=0):
    columns = {"a": "f8", "y": "i8", "größe": "f4", "b": "f8", "small": "u1", "z": "c16"}
    data = {name: numbers(7, dtype, seed + i) for i, (name, dtype) in enumerate(columns.items())}
    return pd.DataFrame({**data, "flag": numbers(7) > 50})


def test_a_frame_is_a_compound_table(save, native):
    days = pd.date_range("2020", periods=7, tz="UTC")
    path = save(frame().assign(day=days if save.takes_times else days.astype("i8")))
    loaded = pd.read_hdf(path)
    loaded["day"] = loaded["day"].astype("i8")
    columns = {name: column.to_numpy() for name, column in loaded.items()}
    assert_equal(RowDataset(path, native=native)[:], columns)
    fields = Field("df", columns=["b", "y", "a"], dtype="f4"), Field("df", select="flag")
    expected = [loaded[["b", "y", "a"]].to_numpy("f4"), columns["flag"]]
    assert_equal(RowDataset(path, fields, decode=True, native=native)[:], expected)


def test_files_may_order_their_columns_differently(save, native, tmp_path):
    first, second = frame(), frame(1).iloc[:, ::-1]
    files, both = [save(first), save(second, "b.h5")], pd.concat([first, second])[["a", "b"]].values
    assert_values(RowDataset(files, Field("df", columns=["a", "b"]), native=native)[:], both)
    pairs = Field("df", columns=["a", "b"], window=[0, 1])

    def make(**more):
        return RowDataset(files, pairs, across_files=True, native=native, **more)

    assert_values(make()[:], np.stack([both[:-1], both[1:]], axis=1))
    assert_travels(make, tmp_path)


def test_numbered_columns_and_an_index_of_several_levels(save):
    x = numbers((4, 3))
    assert_values(
        RowDataset(save(pd.DataFrame(x)), Field("df", columns=["2", "0"]))[:], x[:, [2, 0]]
    )
    path = save(frame().set_index(["y", "small"]), "b.h5")
    assert list(RowDataset(path, "df")[0]) == ["a", "größe", "b", "z", "flag"]


def test_a_series_gives_its_values(save, native, tmp_path):
    series = pd.Series([True, False, True], name="y")
    series.to_hdf(other := tmp_path / "other.h5", key="df")
    for files in ([save(series), other], [other, save(series, "b.h5")]):
        assert_values(RowDataset(files, "df", native=native)[:], np.tile(series, 2))


def test_an_empty_frame_has_no_rows(tmp_path):
    for name, rows in (("a.h5", 0), ("b.h5", 7)):
        frame()[:rows].to_hdf(tmp_path / name, key="df")
    assert_values(RowDataset(tmp_path, Field("df", select="b"))[:], frame()["b"].to_numpy())


def test_text_is_read_from_a_table_and_refused_where_it_is_pickled(save):
    names = ["a", "bé", "", "d", "e", "f", "g"]
    path = save(frame().assign(name=np.array(names, object)))
    assert RowDataset(path, Field("df", select="y"))[:].tolist() == frame()["y"].tolist()
    if save.is_table:
        assert RowDataset(path, "df")[:]["name"] == names
        return
    for field in ("df", Field("df", select=["y", "name"])):
        with pytest.raises(FormatError, match=r'column "name" is pickled.*format="table"'):
            RowDataset(path, field)
    with h5py.File(path) as file:
        (key,) = (each.name for each in file["df"].values() if each.dtype == object)
    with pytest.raises(FormatError, match="pickled objects"):
        RowDataset(path, key, decode=True)
    assert len(RowDataset(path, key, decode=False)) == 1


def test_a_categorical_column_is_refused_by_name(tmp_path):
    path = tmp_path / "a.h5"
    frame().assign(kind=pd.Categorical(list("abababa"))).to_hdf(path, key="df", format="table")
    with pytest.raises(FormatError, match=r'column "kind" is categorical.*`columns` or `select`'):
        RowDataset(path, "df")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_attributes_are_never_unpickled(tmp_path):
    frame().to_hdf(path := tmp_path / "a.h5", key="df", format="table")
    with h5py.File(path, "a") as file:
        file["df"].attrs["values_cols"] = np.bytes_(pickle.dumps([Trap()], 0))
    with pytest.raises(FormatError, match="`values_cols` is not a list of text or numbers"):
        RowDataset(path, "df")


def test_pytables_reads_as_pytables_does(tmp_path, native):
    flags, table = numbers((3, 4)) > 50, np.zeros(3, [("n", "u1"), ("ok", "?"), ("two", "?", 2)])
    table["n"], table["ok"], table["two"] = 7, flags[:, 0], flags[:, 1:3]
    with tables.open_file(path := tmp_path / "a.h5", "w") as file:
        file.create_array("/", "array", flags)
        file.create_earray("/", "earray", obj=flags, filters=tables.Filters(3))
        file.create_array("/", "bytes", table["n"].copy())
        file.create_table("/", "table", table)
        atoms = tables.BoolAtom(), tables.VLUnicodeAtom(), tables.VLStringAtom()
        lists = [flags[i, i:] for i in range(3)], ["é", "", "abc"], [b"x", b"", b"yz"]
        for name, atom, rows in zip(("ragged", "unicode", "string"), atoms, lists, strict=True):
            array = file.create_vlarray("/", name, atom)
            for row in rows:
                array.append(row)
    got = RowDataset(path, "*", decode=True, native=native)[:]
    with tables.open_file(path) as file:
        for key in ("array", "earray", "bytes", "ragged", "unicode"):
            assert_equal(got[key], file.root[key].read())
        assert_equal(got["table"], {name: file.root.table.col(name) for name in table.dtype.names})
    assert got["string"] == ["x", "", "yz"]
    assert_values(RowDataset(path, "array", decode=False)[:], flags.astype("u1"))


def test_a_frame_that_was_stored_by_columns_is_refused(tmp_path):
    with pd.HDFStore(path := tmp_path / "a.h5") as store:
        store.append("df", pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}), axes=[1])
    with pytest.raises(FormatError, match=r"stored by columns, with `axes=\[1\]`"):
        RowDataset(path, "df")


@pytest.mark.parametrize("stand_in", ["nan", "gone"])
def test_missing_text_is_none(tmp_path, native, stand_in):
    names = [None, "a", "nan" * (stand_in != "nan"), None]
    for i, more in enumerate(("b", "much longer")):
        table = pd.DataFrame({"name": np.array([*names, more], object), "n": range(5)})
        table.to_hdf(tmp_path / f"{i}.h5", key="df", format="table", nan_rep=stand_in)
    expected = [*names, "b", *names, "much longer"]
    ds = RowDataset(tmp_path, Field("df", select="name"), native=native)
    assert [ds[i] for i in range(10)] == ds[:] == expected
    for options in ({}, {"transform": lambda row: row}):
        loader = Loader(RowDataset(tmp_path, "df", native=native, **options), 3)
        assert [name for batch in loader for name in batch["name"]] == expected
    following = RowDataset(tmp_path, Field("df", select="name", shift=1), across_files=True)
    assert following[:] == expected[1:]
    classes = ["much longer", "b", "a", names[2]]
    codes = RowDataset(tmp_path, Field("df", select="name", categories=classes))[:]
    assert codes.tolist() == [-1 if each is None else classes.index(each) for each in expected]


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_a_missing_time_is_nan_and_no_integer(tmp_path, form, native):
    times = pd.to_datetime(["2020-01-01", None])
    columns = {"t": times, "zoned": times.tz_localize("CET"), "span": times - times[0]}
    pd.DataFrame(columns).to_hdf(path := tmp_path / "a.h5", key="df", format=form)
    for name, column in pd.read_hdf(path).items():
        first = column.array.asi8[0]
        floats = RowDataset(path, Field("df", select=name, dtype="f8"), native=native)
        assert_values(floats[:], np.array([first, np.nan]))
        counts = RowDataset(path, Field("df", select=name), native=native)
        assert_values(counts[0], first)
        with pytest.raises(ValueError, match='"df" has a value in row 1 that does not fit int64'):
            counts[:]
