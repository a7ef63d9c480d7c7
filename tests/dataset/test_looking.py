"""What `repr` says of a dataset, and what `show` draws."""

import importlib.metadata

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot

import h5feed
from builders import ragged
from h5feed import Field, Mask, Origin, RowDataset, Stack
from h5feed.transforms import CenterCrop, Normalize, Pad
from oracle import numbers, run_python, write_h5

matplotlib.use("Agg")

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 11, 3), "u1")
ARRAYS = {
    "last": RGB,
    "first": RGB.transpose(0, 3, 1, 2),
    "mask": RGB[..., 0] % 3 * 100,
    "volume": numbers((6, 7, 9, 11)),
    "signal": numbers((6, 2, 50)),
    "y": np.arange(6),
    "name": [b"$a_$"] * 6,
    "table": np.zeros((6, 5), [("pt", "f4"), ("n", "i2")]),
    "rows": ragged([np.arange(n, dtype="i4") for n in range(6)], "i4"),
}


@pytest.fixture
def path(tmp_path):
    yield write_h5(tmp_path / "a.h5", ARRAYS)
    pyplot.close("all")


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("last", 'uint8 (9, 11, 3), from "last"'),
        (Field("first", transform=[CenterCrop((4, 4)), Normalize(9, 2)]), "float32 (3, 4, 4)"),
        (Field("y", transform=[Normalize(0, 2, torch.half), Normalize(0, 2)]), "float32 ()"),
        (Field("y", window=[0, 1], dtype=torch.bfloat16), "bfloat16 (2,)"),
        (Field("table", columns=["pt", "n"]), "float32 (5, 2)"),
        ("table", "dict of pt: float32, n: int16, each (5,)"),
        (Stack(["y", "y"]), 'int64 (2,), from "y", "y"'),
        ("name", "str ()"),
        ("rows", "int32 of varying shape"),
        (Field("rows", transform=Pad()), "int32 (varying,)"),
        (Field("y", transform=str), "whatever its transform gives"),
        (Origin("file"), "str ()"),
        (Mask([0, 1]), "bool (2,)"),
        ([0.5] * 6, "float64 ()"),
    ],
)
def test_repr_gives_each_field(path, field, words):
    assert f"sample['a']: {words}" in repr(RowDataset(path, {"a": field, "b": "y"}))


def test_repr_counts_samples_and_files_and_lists_keys(path):
    ds = RowDataset([path, path], "y")
    assert repr(ds).startswith("<RowDataset of 12 samples in 2 files")
    assert repr(ds.subset([1, 2, 3])).startswith("<3 samples of RowDataset of 12")
    assert repr(h5feed.open(path)).endswith(
        "with first, last, mask, name, rows, signal, table, volume and 1 more>"
    )


def test_the_version_is_that_of_the_package():
    assert h5feed.__version__ == importlib.metadata.version("h5feed")


def test_images_masks_volumes_and_signals_are_drawn(path):
    keys = ("last", "first", "mask", "volume", "signal", "y", "name")
    figure = RowDataset(path, {key: key for key in keys}).subset([5, 4, 3]).show([1])
    figure.canvas.draw()
    last, first, mask, volume, signal = figure.axes
    assert last.get_title() == "sample 1\ny = 4\nname = $a_$"
    for axes in (last, first):
        assert np.array_equal(axes.images[0].get_array(), RGB[4])
    colours = np.unique(mask.images[0].get_array().reshape(-1, 3), axis=0)
    assert len(colours) == 3
    drawn = volume.images[0].get_array().ravel()
    assert np.corrcoef(drawn, ARRAYS["volume"][4, 3].ravel())[0, 1] > 0.99
    assert np.array_equal([line.get_ydata() for line in signal.lines], ARRAYS["signal"][4])


def test_normalised_values_are_drawn_after_all_transforms(path):
    field = Field("first", transform=Normalize(128, 50, torch.bfloat16))
    figure = RowDataset(path, field, transform=lambda x: -x).show()
    assert [each.get_title() for each in figure.axes] == [f"sample {n}" for n in (0, 1, 3, 5)]
    assert np.allclose(figure.axes[0].images[0].get_array(), 1 - RGB[0] / 255, atol=0.03)


@pytest.mark.parametrize(
    "fields", ["y", "rows", "table", Field("volume", transform=lambda x: x * np.nan)]
)
def test_any_sample_can_be_shown(path, fields):
    figure = RowDataset(path, fields).show(range(6))
    figure.canvas.draw()
    assert sum(bool(each.get_title()) for each in figure.axes) == 6


def test_too_many_samples_and_a_missing_matplotlib(path):
    with pytest.raises(ValueError, match="from 1 to 64"):
        RowDataset(path, "y").show([0, 3] * 50)
    script = """
        import sys, h5feed
        sys.modules["matplotlib"] = None
        try:
            h5feed.RowDataset(sys.argv[1], "y").show()
        except ImportError as error:
            print(error)
    """
    assert 'pip install "h5feed[plot]"' in run_python(script, path)
