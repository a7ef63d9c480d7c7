"""Episodes that lie end to end, against the same episodes as arrays of their own in NumPy."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from h5feed import BlockShuffleSampler, Field, Mask, RowDataset
from h5feed.transforms import CenterCrop, Normalize, RandomFlip
from oracle import assert_equal, assert_samples, assert_travels, write_h5

WINDOWS = st.builds(range, st.integers(-3, 0), st.integers(1, 4), st.integers(1, 2)) | st.lists(
    st.integers(-3, 3), min_size=1, max_size=4
)


@given(
    st.data(),
    WINDOWS,
    st.sampled_from([None, "edge", -7]),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_windows_stay_within_their_episode(data, window, pad, stride, across, native):
    flags = np.array(
        data.draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=24)), bool
    )
    rows, cuts = (
        np.arange(len(flags)),
        sorted(data.draw(st.lists(st.integers(0, len(flags)), max_size=2))),
    )
    borders = {*(np.flatnonzero(flags) + 1), *([] if across else cuts)}
    episodes, steps, expected = (
        [x for x in np.split(rows, sorted(borders)) if len(x)],
        np.array(window),
        [],
    )
    before, after = (max(-steps.min(), 0), max(steps.max(), 0)) if pad is None else (0, 0)
    for episode in episodes:
        for row in range(before, len(episode) - after, stride):
            inside = (row + steps >= 0) & (row + steps < len(episode))
            values = episode[(row + steps).clip(0, len(episode) - 1)]
            values = np.where(inside | (pad == "edge"), values, -7)
            turned = np.pad(values[::-1], 1, constant_values=-7) if pad != "edge" else values[::-1]
            expected.append((values, inside, episode[row], ((turned - 1) / 2).astype("f4")))
    assume(expected)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = data.draw(st.sampled_from([{}, {"compression": "gzip"}]))
        paths = [
            write_h5(Path(folder, f"{n}.h5"), {"x": x, "done": flags[x]}, **options)
            for n, x in enumerate(np.split(rows, cuts))
        ]
        compiled = [
            RandomFlip(0, p=1),
            *[CenterCrop(len(steps) + 2, 0, fill=-7)] * (pad != "edge"),
            Normalize(1, 2),
        ]
        fields = (
            Field("x", window=window, pad=pad),
            Mask(window),
            "x",
            Field("x", window=window, pad=pad, transform=compiled),
        )
        given_as = data.draw(st.sampled_from(["done", np.cumsum(flags) - flags]))
        ds = RowDataset(
            paths, fields, episodes=given_as, stride=stride, across_files=across, native=native
        )
        assert_samples(ds, expected)
        assert [ds.find(*ds.locate(i)) for i in range(len(ds))] == list(range(len(ds)))
        assert sorted(BlockShuffleSampler(ds, block_size=3)) == list(range(len(ds)))
        for by in (None, "episode", "order"):
            try:
                parts = ds.split([0.5, 0.5], by=by)
            except ValueError:
                continue
            first, second = (
                {*part[:][0].ravel().tolist(), *part[:][2].tolist()} - {-7} for part in parts
            )
            assert not first & second
            if by == "episode":
                assert sum(map(len, parts)) == len(ds)
                assert not any(first & set(each) and second & set(each) for each in episodes)


@pytest.fixture
def flat(tmp_path):
    rows = np.arange(12)
    arrays = {
        "x": rows,
        "terminals": rows == 3,
        "timeouts": (rows == 8).astype("f4")[:, None],
        "ids": rows // 4,
    }
    return write_h5(tmp_path / "a.h5", arrays)


def test_any_of_several_flags_ends_an_episode(flat, tmp_path):
    def make(**more):
        return RowDataset(flat, Field("x", shift=1), episodes=("terminals", "timeouts"), **more)

    assert make()[:].tolist() == [1, 2, 3, 5, 6, 7, 8, 10, 11]
    assert_travels(make, tmp_path)


def test_other_fields_must_fit_the_episodes_too(flat):
    ds = RowDataset(flat, Field("x", shift=-1), episodes=list("aaaabbbbbccc"))
    assert_equal(ds.with_fields(Field("x", shift=1, pad=-1))[:4], np.array([2, 3, -1, 6]))
    with pytest.raises(ValueError, match="outside its array or episode"):
        RowDataset(flat, "x", episodes="terminals", stride=3).with_fields(Field("x", shift=1))


def test_short_episodes_give_one_warning(flat):
    with pytest.warns(UserWarning, match="2 of 3 episodes are too short") as caught:
        assert (
            len(RowDataset(flat, Field("x", window=range(5)), episodes=("terminals", "timeouts")))
            == 1
        )
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("episodes", "error", "message"),
    [
        ("ids", ValueError, "holds 2 in row 8.*pass them as an array"),
        ("done", KeyError, '"done"'),
        (np.arange(11), ValueError, "11 IDs, but there are 12 rows"),
        (np.arange(12) == 3, TypeError, "look like flags"),
        ([0.0] * 11 + [np.nan], ValueError, "no value at position 11"),
    ],
)
def test_bad_episodes_say_what_is_wrong(flat, episodes, error, message):
    with pytest.raises(error, match=message):
        RowDataset(flat, "x", episodes=episodes)


def test_a_trajectory_is_an_episode(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"u": np.arange(80).reshape(10, 8)})
    parts = RowDataset(path, Field("u", window=range(3)), axis=(0, 1)).split(
        [0.8, 0.2], by="episode"
    )
    assert [len(np.unique(part[:] // 8)) for part in parts] == [8, 2]
