"""Samples on other axes than the first, across files, and in fields of different lengths."""

import h5py
import numpy as np
import pytest

from h5feed import Field, ItemDataset, Mask, Origin, RowDataset
from oracle import assert_samples, assert_travels, numbers, write_h5


def test_a_field_without_the_time_axis_is_constant_along_it(tmp_path, native):
    u, viscosity = numbers((3, 5, 2)), numbers(3, "f8")
    path = write_h5(tmp_path / "pde.h5", {"u": u, "nu": viscosity, "t": u[0, :, 0]})
    fields = (Field("u", window=range(2)), Field("u", shift=2), "nu", Origin("row"))
    ds = RowDataset(path, fields, axis=(0, 1), stride=2, native=native)
    places = [(i, t) for i in range(3) for t in (0, 2)]
    assert_samples(
        ds, [(u[i, t : t + 2], u[i, t + 2], viscosity[i], np.array([i, t])) for i, t in places]
    )
    assert ds.locate(3) == (str(path), None, (1, 2))


def test_each_field_may_have_its_own_axis(tmp_path, native):
    x, y = numbers((2, 3, 6)), numbers(6, "i8")
    path = write_h5(tmp_path / "a.h5", {"x": x, "y": y})
    ds = RowDataset(path, ("x", Field("y", axis=0)), axis=-1, native=native)
    assert_samples(ds, [(x[..., i], y[i]) for i in range(6)])


@pytest.fixture
def years(tmp_path):
    """Files whose numbers, text and compounds are stored in different types."""
    parts = []
    for year, (length, kind) in enumerate([(3, "f4"), (0, "f4"), (1, ">f8"), (4, "i2")]):
        values = numbers(length, kind, year)
        table = np.rec.fromarrays([values, values + 1], names=["a", "b"])
        text = np.array([b"y" * (year + 1)] * length, h5py.string_dtype() if year == 2 else "S")
        write_h5(tmp_path / f"{year}.h5", {"x": values, "table": table, "text": text})
        parts.append((values.astype("f4"), [each.decode() for each in text]))
    return (
        tmp_path / "*.h5",
        np.concatenate([x for x, _ in parts]),
        [t for _, p in parts for t in p],
    )


def test_windows_and_shifts_continue_into_the_next_file(years, native):
    files, x, text = years
    fields = (
        Field("x", window=range(3), dtype="f4"),
        Field("table", columns=["b", "a"], window=[0, 2], dtype="f4"),
        Field("text", shift=2),
    )
    ds = RowDataset(files, fields, across_files=True, native=native)
    pairs = np.stack([x + 1, x], axis=1)
    assert_samples(ds, [(x[i : i + 3], pairs[[i, i + 2]], text[i + 2]) for i in range(6)])
    assert [ds.locate(i)[2] for i in range(6)] == [0, 1, 2, 0, 0, 1]


def test_across_files_only_the_two_ends_are_padded(years):
    files, x, _ = years
    fields = (Field("x", window=[-1, 0, 1], pad=-1, dtype="f4"), Mask([-1, 0, 1]))
    padded = np.pad(x, 1, constant_values=-1)
    expected = [(padded[i : i + 3], padded[i : i + 3] >= 0) for i in range(8)]
    assert_samples(RowDataset(files, fields, across_files=True), expected)


def test_joined_files_survive_pickling_workers_subsets_and_an_index_cache(years, tmp_path):
    fields = (Field("x", window=range(3), dtype="f4"), Field("text", shift=1))
    assert_travels(lambda **more: RowDataset(years[0], fields, across_files=True, **more), tmp_path)


@pytest.fixture
def episodes(tmp_path):
    arrays = {}
    for i, steps in enumerate([4, 1, 2]):
        arrays |= {f"{i}/obs": numbers((steps + 1, 2), seed=i), f"{i}/act": numbers(steps, "i8", i)}
    return write_h5(tmp_path / "rl.h5", arrays), arrays


def test_each_field_fits_its_own_array(episodes, native):
    path, arrays = episodes
    fields = ("obs", "act", Field("obs", shift=1))
    ds = RowDataset(path, fields, groups="*", lengths="shortest", native=native)
    expected = []
    for i in range(3):
        obs, actions = arrays[f"{i}/obs"], arrays[f"{i}/act"]
        expected += zip(obs[:-1], actions, obs[1:], strict=True)
    assert_samples(ds, expected)


def test_the_error_for_unequal_lengths_names_the_option(episodes):
    with pytest.raises(ValueError, match=r'"0/obs" has 5 rows, but "0/act" has 4.*"shortest"'):
        RowDataset(episodes[0], ("obs", "act"), groups="*")


def test_groups_that_are_too_short_give_one_warning_with_their_count(episodes):
    with pytest.warns(UserWarning, match='2 of 3 groups are too short.*"1", with 1') as caught:
        ds = RowDataset(episodes[0], Field("act", window=range(3)), groups="*")
    assert (len(ds), len(caught), caught[0].filename) == (2, 1, __file__)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ("x", {"axis": 3}, r"has the shape \(103, 3, 5\)"),
        ("x", {"axis": (0, -3)}, "must exist and differ"),
        ("x", {"axis": (1, 1)}, "each only once"),
        ("y", {"axis": (0, 1)}, r"has the shape \(103,\)"),
        ("x", {"lengths": "longest"}, '"equal" or "shortest"'),
        ("x", {"lengths": "shortest", "across_files": True}, "Drop one of the two"),
    ],
)
def test_mistakes_are_named_at_construction(train, fields, options, message):
    with pytest.raises(ValueError, match=message):
        RowDataset(train.path, fields, **options)


def test_rows_of_different_shapes_cannot_be_joined(tmp_path):
    files = [write_h5(tmp_path / f"{n}.h5", {"x": numbers((3, n))}) for n in (2, 4)]
    with pytest.raises(ValueError, match="Drop `across_files`"):
        RowDataset(files, Field("x", window=[0, 1]), across_files=True)


def test_an_item_has_no_sample_axis(train):
    with pytest.raises(ValueError, match="Use `RowDataset`"):
        ItemDataset(train.path, Field("x", axis=1))
