"""The calls that `h5feed inspect` offers run, and the one that a user wants is among them."""

import json
import os
import re

import lookalikes
import numpy as np
import pytest
from torch.utils._pytree import tree_leaves

import h5feed
from oracle import corpus, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")

# These files have the layout of another that is more common, so they cannot come first.
NOT_FIRST = {"chunks of actions", "flat episodes", "simulations"}


def offered(cli, path):
    """The datasets, each of which has as many samples as its suggestion says."""
    reports = [x for x in json.loads(cli("inspect", "--json", path).out) if "error" not in x]
    assert all(each["suggestions"] == reports[0]["suggestions"] for each in reports)
    suggestions = reports[0]["suggestions"] if reports else []
    datasets = [
        eval(each["call"], {**{name: getattr(h5feed, name) for name in h5feed.__all__}})
        for each in suggestions
    ]
    assert list(map(len, datasets)) == [each["samples"] for each in suggestions]
    assert len(datasets) <= 3
    return datasets


@pytest.mark.parametrize("name", lookalikes.WANTED)
def test_the_wanted_call_is_offered(cli, tmp_path, name):
    write, *wanted = lookalikes.WANTED[name]
    datasets = offered(cli, write(tmp_path))
    found = [[len(ds), [tuple(np.shape(each)) for each in tree_leaves(ds[0])]] for ds in datasets]
    assert wanted in (found if name in NOT_FIRST else found[:1])


def test_each_call_states_its_samples_and_their_shapes(cli, tmp_path):
    text = cli("inspect", lookalikes.robomimic(tmp_path / "a.h5")).out
    code = text[text.index("from h5feed import") :]
    exec(code, {})
    assert re.findall(r"# ([0-9]+) samples. Each is (a \w+)", code) == [
        ("126", "a row"),
        ("126", "a window"),
        ("12", "a group"),
    ]
    assert "obs/image (16, 16, 3), actions (4, 7), goal (3,)." in code.replace("\n#", "")


def test_training_files_are_offered_apart_from_test_files(cli, tmp_path):
    for name in ("train0", "train1", "test0"):
        write_h5(tmp_path / f"{name}.h5", {"x": np.zeros((5, 3)), "y": np.arange(5)})
    assert list(map(len, offered(cli, tmp_path)[:2])) == [15, 10]


def test_data_of_another_length_gets_a_call_of_its_own(cli, tmp_path):
    path = write_h5(tmp_path / "a.h5", {"a": np.zeros((9, 5)), "b": np.zeros((7, 5))})
    assert list(map(len, offered(cli, path))) == [9, 7]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "path", [x for x in corpus("corpus/**/*") if x.is_file()], ids=os.path.basename
)
def test_every_suggestion_for_a_public_file_runs(cli, path):
    for ds in offered(cli, path):
        assert len(ds.__getitems__([0, len(ds) - 1])) == 2
