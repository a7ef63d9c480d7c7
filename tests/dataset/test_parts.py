"""`subset`, `with_fields` and `find`, and the parts that they work on."""

import pickle
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

from h5feed import (
    BlockShuffleSampler,
    Column,
    Field,
    ItemDataset,
    Loader,
    Mask,
    Origin,
    PatchDataset,
    RowDataset,
)
from h5feed.scan import cache
from h5feed.transforms import Normalize
from oracle import assert_equal, assert_samples, numbers, write_h5

X, Y = numbers((30, 4)), np.arange(30)


def write(folder):
    return [
        write_h5(Path(folder, f"f{n}.h5"), {"x": X[rows], "y": Y[rows]})
        for n, rows in enumerate(np.split(Y, [7, 20]))
    ]


@pytest.fixture
def ds(tmp_path):
    return RowDataset(write(tmp_path), ("x", "y"))


def choices(length):
    ends = st.integers(-length, length - 1) if length else st.nothing()
    ranges = st.builds(range, ends, ends, st.sampled_from([1, 2, -1, -3]))
    masks = st.lists(st.booleans(), min_size=length, max_size=length).map(
        lambda x: np.array(x, bool)
    )
    indices = st.lists(ends, max_size=min(length, 12)).filter(
        lambda x: len(x) != length or len(x) < 3
    )
    return st.slices(length) | masks | indices | ranges


@given(st.data())
def test_nested_parts_equal_numpy(data):
    with tempfile.TemporaryDirectory() as folder:
        whole = part = RowDataset(write(folder), ("x", "y"))
        rows = Y
        for _ in range(data.draw(st.integers(1, 3))):
            which = data.draw(choices(len(rows)))
            part, rows = (
                part.subset(which),
                rows[list(which) if isinstance(which, range) else which],
            )
        assert isinstance(part, Subset)
        assert_equal(part[:], [X[rows], rows])
        assert_equal(part.with_fields(Field("x", dtype="f8"))[:], X[rows].astype("f8"))
        assert part.locate(slice(None)) == whole.locate(rows)
        assert [y for _, ys in Loader(part, 4) for y in ys.tolist()] == rows.tolist()
        if len(rows):
            assert_equal(part[-1], (X[rows[-1]], rows[-1]))
            assert float(part.statistics("x").mean) == pytest.approx(X[rows].mean())
            assert (
                rows[part.find(*zip(*part.locate(slice(None)), strict=True))].tolist()
                == rows.tolist()
            )


HELD = {
    "list": lambda x: x.tolist(),
    "tensor": torch.tensor,
    "series": lambda x: pd.Series(x, index=np.arange(len(x))[::-1] + 5),
    "nullable": lambda x: pd.Series(x).convert_dtypes(),
    "small": lambda x: x if x.dtype == bool else x.astype("u1"),
    "generator": lambda x: iter(x.tolist()),
}


@pytest.mark.parametrize("held", HELD.values(), ids=HELD)
def test_masks_indices_and_labels_are_taken_as_people_hold_them(ds, held):
    assert ds.subset(held(Y % 3 == 0))[:][1].tolist() == list(range(0, 30, 3))
    assert ds.subset(held(np.array([9, 2])))[:][1].tolist() == [9, 2]
    ours, plain = (ds.split([0.5, 0.5], by=x) for x in (held(Y // 4), [f"p{n // 4}" for n in Y]))
    assert [x.indices.tolist() for x in ours] == [x.indices.tolist() for x in plain]
    assert ds.with_fields(Column(held(Y * 2), "sample"))[[3, 8]].tolist() == [6, 16]


@pytest.mark.parametrize(
    ("which", "error", "message"),
    [
        (np.ones(29, bool), IndexError, "a mask of 29 does not fit 30"),
        (range(31), IndexError, "index 30 is out of range"),
        (Y % 2, ValueError, "For a mask"),
        (pd.Series([1, None], dtype="Int64"), ValueError, "no value at position 1"),
    ],
)
def test_a_bad_choice_says_what_is_wrong(ds, which, error, message):
    with pytest.raises(error, match=message):
        ds.subset(which)


def test_a_slice_takes_no_memory(tmp_path):
    np.lib.format.open_memmap(path := tmp_path / "a.npy", "w+", "u1", (10**9,))
    ds = RowDataset(path)
    tracemalloc.start()
    part = ds.subset(slice(5, None, 2)).subset(range(10**8))
    assert (part.find(row=9), len(next(iter(Loader(part, 8))))) == (2, 8)
    assert tracemalloc.get_traced_memory()[1] < 1 << 22
    tracemalloc.stop()


def test_a_part_pickles_resumes_and_suits_any_loader(ds):
    part = ds.split([0.7, 0.3])[0].subset(slice(2, None)).with_fields("y")
    rows = part[:].tolist()
    assert pickle.loads(pickle.dumps(part))[:].tolist() == rows
    assert torch.cat(list(DataLoader(part, 4, num_workers=2))).tolist() == rows
    first, second = (Loader(part, 4, sampler=BlockShuffleSampler(part)) for _ in range(2))
    seen = next(iter(first)).tolist()
    second.load_state_dict(first.state_dict())
    assert sorted(seen + torch.cat(list(second)).tolist()) == rows


def test_only_unknown_arrays_are_scanned(tmp_path, monkeypatch):
    ds, scans, scan = RowDataset(write(tmp_path), Field("x", window=[0, 1])), [], cache.scan
    monkeypatch.setattr(cache, "scan", lambda query: scans.append(query.fields) or scan(query))
    rows = np.setdiff1d(Y, [6, 19, 29])
    assert_equal(ds.with_fields(Field("x", transform=Normalize(0, 2)))[:], X[rows] / 2)
    assert not scans
    other = ds.with_fields({"x": "x", "y": Field("y", shift=1)})
    assert_samples(other.with_fields("y"), list(rows))
    assert [[field.key for field in each] for each in scans] == [["y"]]


def test_a_window_that_does_not_fit_is_an_error(ds):
    with pytest.raises(ValueError, match=r"f0\.h5.*reaches outside"):
        ds.with_fields(Field("x", window=range(2)))
    padded = ds.with_fields((Field("y", window=[0, 1], pad=-1), Mask([0, 1])))
    assert [x.tolist() for x in padded[6]] == [[6, -1], [True, False]]


def test_a_wider_window_cannot_reach_into_another_part(ds):
    wide = Field("y", window=[0, 1], pad="edge")
    for by in (None, "order"):
        with pytest.raises(ValueError, match="did not give to this part"):
            ds.split([0.5, 0.5], by=by)[0].subset(slice(None)).with_fields(wide)
    training, validation = (
        x.with_fields(wide)[:].unique() for x in ds.split([0.5, 0.5], by="file")
    )
    assert not np.intersect1d(training, validation).size


def test_find_takes_any_name_of_a_file(ds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("f1.h5", "f1", "./f1.h5", b"f1.h5", tmp_path / "f1.h5", f"{tmp_path.name}/f1.h5"):
        assert ds.find(name, row=np.uint8(2)) == 9
    table = pd.DataFrame({"file": ["f2.h5", "f0.h5"], "row": [1.0, 3.0]}, index=[7, 3])
    assert ds.find(table.file, row=table.row).tolist() == [21, 3]
    assert ds.find("f0.h5").tolist() == list(range(7))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"file": ["f0.h5", "g.h5"], "row": 0}, KeyError, "no file g.h5"),
        ({"file": "f0.h5", "row": [0, 7]}, KeyError, "no sample at the row 7.*1 of 2"),
        ({"file": "f0.h5", "row": -1}, KeyError, "no sample at the row -1"),
        ({"row": 0}, ValueError, "could be in"),
        ({"file": ["f0.h5"], "row": [0, 1]}, ValueError, "lengths"),
        ({"file": ["f0.h5", None], "row": 0}, ValueError, "no value at position 1"),
    ],
)
def test_find_says_what_it_did_not_find(ds, arguments, error, message):
    with pytest.raises(error, match=message):
        ds.find(**arguments)


def test_find_inverts_locate_for_every_kind_of_sample(tmp_path):
    arrays = {f"g{n}/x": numbers((5 + n, 9)) for n in range(3)}
    paths = [write_h5(tmp_path / f"{n}.h5", arrays) for n in range(2)]
    for ds in (
        ItemDataset(paths, "x", keys="*"),
        RowDataset(paths, Field("x", window=[-1, 1]), groups="*", stride=2, across_files=True),
        RowDataset(paths, Field("x", shift=1), groups="*", axis=(0, 1)),
        PatchDataset(paths, "x", (2, 4), groups="*"),
        PatchDataset(paths, "x", (2, 2), groups="*", centers=[[(3, 5), (1, 1)]] * 6),
    ):
        places = ds.locate(slice(None))
        assert [ds.find(*each) for each in places] == list(range(len(ds)))
        table = pd.DataFrame(places, columns=["file", "key", "row"])
        assert ds.find(**table).tolist() == list(range(len(ds)))


def test_a_column_for_each_file_group_or_sample(tmp_path):
    paths = [write_h5(tmp_path / f"s{n}.h5", {"a/x": [0, 1], "b/x": [2]}) for n in (2, 10)]
    by_name = pd.Series([7, 5, 0], index=["s10.h5", "s2.h5", "other.h5"])
    fields = (
        Column([5, 7], "file"),
        Column(by_name, "file"),
        Column({"b": "B", "/a": "A"}, "group"),
        Column(range(6), "sample"),
    )
    ds = RowDataset(paths, ("x", *fields), groups="*")
    _, first, second, groups, samples = ds[:]
    assert first.tolist() == second.tolist() == [5, 5, 5, 7, 7, 7]
    assert ("".join(groups), samples.tolist()) == ("AABAAB", list(range(6)))
    part = ds.subset([4, 1])
    assert (
        part.with_fields(fields[3])[:].tolist()
        == part.with_fields(Column([4, 1], "sample"))[:].tolist()
        == [4, 1]
    )
    with pytest.raises(KeyError, match=r"no value for s10\.h5"):
        ds.with_fields(Column({"s2.h5": 1}, "file"))
    with pytest.raises(ValueError, match="3 values, but there are 4 groups"):
        ds.with_fields(Column([1, 2, 3], "group"))


def test_a_base_name_that_two_files_have_is_refused(tmp_path):
    for kind in ("cats", "dogs"):
        (tmp_path / kind).mkdir()
        np.save(tmp_path / kind / "1.npy", X)
    ds = ItemDataset(f"{tmp_path}/*/*.npy")
    with pytest.raises(ValueError, match="name of several files"):
        ds.with_fields(Column({"1.npy": 0}, "file"))
    assert ds.with_fields(Column({"dogs/1.npy": 1, "cats/1.npy": 0}, "file"))[:].tolist() == [0, 1]


def test_a_bare_list_that_fits_two_meanings_is_refused(tmp_path):
    paths = [
        write_h5(tmp_path / f"{n}.h5", {"x": np.zeros((rows, 2))})
        for n, rows in enumerate((2, 0, 1))
    ]
    with pytest.raises(ValueError, match="Column"):
        RowDataset(paths, ("x", [0, 1, 2]))
    with pytest.raises(ValueError, match="Column"):
        PatchDataset(paths, ("x", [0, 1, 2]), (1, 2))


def test_centers_from_a_table_go_by_the_names_of_the_files(tmp_path):
    for name in ("s2", "s3", "s10"):
        np.save(tmp_path / f"{name}.npy", np.zeros((9, 9)))
    table = pd.DataFrame({"file": ["s10.npy", "s2.npy", "s2.npy"], "y": [1, 4, 5], "x": [2, 6, 7]})
    centers = table.groupby("file")[["y", "x"]].apply(np.asarray)
    ds = PatchDataset(tmp_path, (None, Origin("corner")), (1, 1), centers=centers)
    assert (ds[:][1].tolist(), ds.offsets.tolist()) == ([[4, 6], [5, 7], [1, 2]], [0, 2, 2, 3])
    for one in (table[["y", "x"]], torch.tensor(table[["y", "x"]].values)):
        assert len(PatchDataset(tmp_path / "s2.npy", None, (1, 1), centers=one)) == 3
