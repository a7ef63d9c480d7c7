"""Ragged rows from offsets, ranges and counts, as keys or as the user's own arrays."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from h5feed import Field, RowDataset
from h5feed.transforms import Pad
from oracle import assert_equal, numbers, write_h5

FORMS = {
    "offsets": lambda get: {"offsets": get("offsets")},
    "counts": lambda get: {"counts": get("counts")},
    "starts": lambda get: {"offsets": (get("starts"), None)},
    "stops": lambda get: {"offsets": (None, get("stops"))},
    "ranges": lambda get: {"offsets": (get("starts"), get("stops"))},
}
HELD = st.sampled_from(
    [None, list, torch.tensor, lambda x: pd.Series(x, x[::-1]), lambda x: x.astype("u1")]
)


@pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")
@given(st.data(), st.sampled_from(list(FORMS)), HELD, st.integers(1, 3), st.booleans())
def test_ragged_rows_equal_numpy_slices(data, form, held, count, native):
    files, expected = [], []
    for seed in range(count):
        counts = np.array(data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=5)))
        offsets = np.append(0, counts.cumsum())
        starts, stops, x = offsets[:-1], offsets[1:], numbers((offsets[-1], 2), seed=seed)
        if form == "ranges":
            starts, stops = np.sort(np.random.default_rng(seed).integers(0, len(x) + 1, (2, 4)), 0)
        files.append(
            {"x": x, "offsets": offsets, "counts": counts, "starts": starts, "stops": stops}
        )
        expected += [x[a:b] for a, b in zip(starts, stops, strict=True)]

    def get(key):
        own = held and [held(each[key]) for each in files]
        return key if held is None else own if count > 1 else own[0]

    with tempfile.TemporaryDirectory() as folder:
        paths = [write_h5(Path(folder, f"{n}.h5"), each) for n, each in enumerate(files)]
        fields = Field("x", **FORMS[form](get)), Field("x", **FORMS[form](get), transform=Pad(6))
        rows, padded = pickle.loads(pickle.dumps(RowDataset(paths, fields, native=native)))[:]
        assert_equal(rows, expected)
        assert_equal(
            padded, np.stack([np.pad(x[:6], ((0, 6 - len(x[:6])), (0, 0))) for x in expected])
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [0, 4]}, "run from 0 to 4, but must run from 0 to its length, 9"),
        ({"offsets": [0, 6, 4, 9]}, "fall at row 1"),
        ({"counts": [4, 4]}, "sums of `counts` run from 0 to 8"),
        ({"offsets": ([0, 2], [3, 10])}, "row 1 runs from 2 to 10"),
        ({"offsets": ([0, 2], [3])}, "2 starts and 1 stops"),
        ({"offsets": np.zeros((3, 2), int)}, "one flat array for each of 1"),
    ],
)
def test_bad_rows_are_refused_at_construction(tmp_path, options, message):
    with pytest.raises(ValueError, match=rf"a\.h5.*{message}"):
        RowDataset(write_h5(tmp_path / "a.h5", {"x": np.arange(9)}), Field("x", **options))


def test_two_fields_cut_one_array_in_their_own_ways(tmp_path):
    ds = RowDataset(
        write_h5(tmp_path / "a.h5", {"x": np.arange(4)}),
        (Field("x", counts=[1, 3]), Field("x", counts=[3, 1])),
    )
    assert [each.tolist() for each in ds[1]] == [[1, 2, 3], [3]]
    with pytest.raises(ValueError, match="ragged rows overlap"):
        ds.with_fields(Field("x", offsets=([0, 1], [2, 3]))).split([0.5, 0.5])
