"""The parts of h5py's interface that hand-written datasets use."""

import h5py
import numpy as np
import pytest

import h5feed
from oracle import assert_same, numbers, write_h5


@pytest.fixture
def both(tmp_path, native):
    table = np.rec.fromarrays([numbers(4), numbers(4, "i2"), numbers(4, "f8")], names="a,b,c")
    arrays = {"g/x": numbers((4, 6), "i4") * 9 - 300, "g/f": numbers(4) * 9.1 - 300, "t": table}
    arrays |= {"g/h/text": ["é", "", "c", "d"], "fixed": np.array([b"ab", b"c"]), "one": 3}
    with h5py.File(path := write_h5(tmp_path / "a.h5", arrays), "a") as file:
        file.create_dataset("g-chunked", data=numbers((4, 6)), chunks=(3, 2))
        file["null"], file["soft"], file["hard"] = (
            h5py.Empty("f4"),
            h5py.SoftLink("/g"),
            file["g/x"],
        )
    with h5feed.open(path, "r", native=native) as ours, h5py.File(path) as theirs:
        yield ours, theirs


def describe(group):
    found = []
    names = ("name", "size", "nbytes", "chunks")
    group.visititems(lambda key, x: found.append((key, *(getattr(x, n, None) for n in names))))
    return group.name, found, group.visit(lambda key: key if "t" in key else None)


@pytest.mark.parametrize("key", ["/", "g"])
def test_visiting_and_the_attributes_of_arrays(both, key):
    ours, theirs = both
    assert describe(ours[key]) == describe(theirs[key])


@pytest.mark.parametrize("index", [(), 1, slice(1, 3), [0, 1]], ids=str)
def test_conversions(both, index):
    def views(file):
        yield from (file[key].astype(t) for key in ("g/x", "g/f") for t in ("f8", "u1", "i1"))
        yield from (
            file["g/h/text"].asstr(),
            file["fixed"].asstr(),
            file["g/h/text"].asstr("latin-1"),
        )
        yield file["t"].astype([("c", "f4"), ("a", "i1")])
        yield from (file["t"].fields("b"), file["t"].fields(["c", "a"]))

    for ours, theirs in zip(*map(views, both), strict=True):
        assert_same(ours[index], theirs[index])
        assert len(ours) == len(theirs)
    assert_same(np.asarray(both[0]["g/x"].astype("f2")), both[1]["g/x"].astype("f2")[...])


@pytest.mark.parametrize("dtype", ["i4", "f8", "u1"])
@pytest.mark.parametrize(
    "selections", [(), (np.s_[1:3], np.s_[:2]), (np.s_[0, :4], np.s_[:, 2]), (np.s_[2], np.s_[1:])]
)
def test_read_direct(both, dtype, selections):
    ours, theirs = np.zeros((2, 4, 6), dtype)
    for file, out in zip(both, (ours, theirs), strict=True):
        file["g/x"].read_direct(out, *selections)
    assert_same(ours, theirs)


def test_mistakes_are_named(both, tmp_path):
    with pytest.raises(ValueError, match="only reads"):
        h5feed.open(tmp_path / "a.h5", "a")
    with pytest.raises(TypeError, match=r'"g/x" holds int32, which is not text'):
        both[0]["g/x"].asstr()
    with pytest.raises(ValueError, match="has no member 'z'"):
        both[0]["t"].fields("z")


def test_an_npz_can_be_visited(tmp_path):
    np.savez(tmp_path / "a.npz", **{"b": [1], "a/x": [1, 2]})
    assert describe(h5feed.open(tmp_path / "a.npz"))[1] == [
        ("a", "/a", None, None, None),
        ("a/x", "/a/x", 2, 16, None),
        ("b", "/b", 1, 8, None),
    ]
