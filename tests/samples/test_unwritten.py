"""Data that a stopped writer never reached is not trained on as zeros."""

import h5py
import numpy as np
import pytest

from builders import write_virtual
from h5feed import Field, FormatError, RowDataset
from oracle import assert_equal, assert_travels, numbers, run_python, write_h5

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")
X, Y = numbers((30, 4)) + 1, np.arange(1, 31)


def stopped(path, y_options, axis=0, **x_options):
    with h5py.File(path, "w") as file:
        x = file.create_dataset(
            "x", (100, 4)[:: 1 - 2 * axis], "f4", chunks=(10, 2)[:: 1 - 2 * axis], **x_options
        )
        x[(np.s_[:30], np.s_[:])[:: 1 - 2 * axis]] = X.T if axis else X
        file.create_dataset("y", (100,), "i8", **y_options)[:30] = Y
    return path


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("y_options", [{"chunks": (10,)}, {"chunks": (25,)}, {}], ids=str)
def test_unwritten_last_rows_are_refused_left_out_or_accepted(tmp_path, native, y_options, axis):
    path = stopped(tmp_path / "a.h5", y_options, axis)

    def make(x_options=(), **more):
        fields = Field("x", axis=axis, **dict(x_options)), "y"
        return RowDataset(path, fields, native=native, **more)

    with pytest.raises(ValueError, match=r'last 70 of its 100 rows.*"shortest".*default=0'):
        make()
    assert_equal(make(lengths="shortest")[:], [X, Y])
    assert_travels(lambda **more: make(lengths="shortest", **more), tmp_path)
    following = make({"shift": 1, "pad": -1}, lengths="shortest")
    assert_equal(following[-1][0], np.full(4, -1, "f4"))
    for default in (0, -1):
        assert_equal(
            make({"default": default})[:][0], np.pad(X, ((0, 70), (0, 0)), constant_values=default)
        )


def test_a_gap_a_chosen_fill_value_and_a_mostly_empty_mask_are_data(tmp_path, native):
    with h5py.File(path := stopped(tmp_path / "a.h5", {}, fillvalue=0), "a") as file:
        file.create_dataset("gap", (100,), "i8", chunks=(10,))[[0, 99]] = 1
        file.create_dataset("mask", (100,), "u1", chunks=(10,))[0] = 1
    for fields in (("x", "y"), "gap", ("gap", "mask")):
        assert len(RowDataset(path, fields, native=native)) == 100


def test_an_array_that_was_never_written_and_an_unmapped_end(tmp_path, native):
    with h5py.File(path := write_h5(tmp_path / "a.h5", {"source": X}), "a") as file:
        file.create_dataset("never", (5, 2), "f4")
    write_virtual(path, (40, 4), "f4", [(np.s_[:30], h5py.VirtualSource(".", "source", X.shape))])
    for key, count in (("never", 5), ("x", 10)):
        with pytest.raises(ValueError, match=f"the last {count} of its"):
            RowDataset(path, key, native=native)
    assert_equal(RowDataset(path, "x", lengths="shortest", native=native)[:], X)


@pytest.mark.parametrize("index", [..., np.s_[:40]])
def test_a_short_source_is_an_error(tmp_path, native, index):
    write_h5(tmp_path / "source.h5", {"x": X}, maxshape=(None, 4))
    source = h5py.VirtualSource("source.h5", "x", (40, 4))
    path = write_virtual(
        tmp_path / "a.h5", (40, 4), "f4", [(..., source if index is ... else source[index])], -1
    )
    X.tofile(raw := tmp_path / "raw.bin")
    with h5py.File(path, "a") as file:
        for key, rows in (("whole", 30), ("cut", 31)):
            file.create_dataset(key, (rows, 4), "f4", external=[(raw, 0, h5py.h5f.UNLIMITED)])
    assert_equal(RowDataset(path, "whole", native=native)[:], X)
    for key, words in (("x", r"source\.h5 has the shape \(30, 4\)"), ("cut", "has only 480")):
        with pytest.raises(FormatError, match=words):
            RowDataset(path, key, native=native)


@pytest.mark.parametrize("prefix", ["${ORIGIN}/b", "${ORIGIN}/a:${ORIGIN}/b", "a:FOLDER/b"])
def test_sources_are_looked_for_where_hdf5_looks(tmp_path, monkeypatch, prefix):
    (tmp_path / "b").mkdir()
    write_h5(tmp_path / "b" / "source.h5", {"x": np.ones(4, "f4")})
    source = h5py.VirtualSource("source.h5", "x", (4,))
    for step in (1, 2):  # only the first is read natively
        write_virtual(tmp_path / f"{step}.h5", (4 // step,), "f4", [(..., source[::step])], -1)
    monkeypatch.setenv("HDF5_VDS_PREFIX", prefix.replace("FOLDER", str(tmp_path)))
    script = """
        import sys, h5py, h5feed
        for path in sys.argv[1:]:
            with h5py.File(path) as file:
                theirs = file["x"][0]
            try:
                ours = h5feed.open(path)["x"][0]
            except h5feed.FormatError:
                ours = None
            assert ours == (1 if theirs == 1 else None), (ours, theirs)
            print(ours)
    """
    found = run_python(script, tmp_path / "1.h5", tmp_path / "2.h5").split()
    assert found == ["None" if "/a:" in prefix else "1.0"] * 2
