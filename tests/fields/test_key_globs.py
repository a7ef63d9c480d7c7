"""A glob as a field's key gives a dict."""

import pytest

from h5feed import Field, RowDataset
from oracle import assert_equal, numbers, write_h5


def test_a_glob_gives_a_dict_of_its_matches(tmp_path):
    keys = ["obs/cam_2/rgb", "obs/cam_10/rgb", "obs/state", "obs/odd[1]"]
    x = {key: numbers((3, 2), seed=i) for i, key in enumerate(keys)}
    path = write_h5(tmp_path / "a.h5", {f"demo_{n}/{key}": x[key] for key in x for n in (0, 1)})
    fields = "obs/*", Field("obs/cam_*/rgb", dtype="f8"), "obs/**", "obs/odd[1]", "/demo_1/obs/s*"
    got = RowDataset(path, fields, groups="demo_*")[3:]
    named = {key.removeprefix("obs/"): x[key] for key in sorted(keys, key=len)}
    assert_equal(got[0], {name: named[name] for name in ("odd[1]", "state")})
    assert_equal(got[1], {name: named[name].astype("f8") for name in ("cam_2/rgb", "cam_10/rgb")})
    assert got[2].keys() == named.keys()
    assert_equal(got[3:], [named["odd[1]"], {"state": named["state"]}])


@pytest.mark.parametrize("field", ["demo_*", "demo_0", "demo_*/x"])
def test_episodes_given_as_a_field_point_to_groups(tmp_path, field):
    path = write_h5(tmp_path / "a.h5", {f"demo_{n}/x": numbers(n + 2) for n in (0, 1)})
    with pytest.raises((KeyError, ValueError), match="`groups=`"):
        RowDataset(path, field)
