"""PyTables stores a boolean as a bit field: of eight bits until 3.11, and of one bit since."""

import h5py
import numpy as np
import pytest
from h5py import h5a, h5d, h5p, h5s, h5t
from typer.testing import CliRunner

import h5feed
from h5feed.cli import app
from oracle import assert_reads_like, assert_same, numbers

FLAGS = (numbers((20, 3)) > 50).astype("u1")
TABLE = np.array(
    [(row[0], 7, row[1:]) for row in FLAGS], [("a", "u1"), ("n", ">i2"), ("b", "u1", 2)]
)


def table_type(flag):
    table = h5t.create(h5t.COMPOUND, TABLE.itemsize)
    table.insert(b"a", 0, flag)
    table.insert(b"n", 1, h5t.STD_I16BE)
    table.insert(b"b", 3, h5t.array_create(flag, (2,)))
    return table


@pytest.mark.parametrize("layout", ["contiguous", "compact", "chunked"])
@pytest.mark.parametrize("bits", [1, 8])
def test_both_forms_are_read_verified_and_repacked(tmp_path, bits, layout, native):
    flag = h5t.decode(h5t.STD_B8LE.encode()[:-2] + bytes([bits, 0]))
    arrays = {"flags": (FLAGS, flag), "table": (TABLE, table_type(flag))}
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for key, (values, stored) in arrays.items():
            creation, space = h5p.create(h5p.DATASET_CREATE), h5s.create_simple(values.shape)
            if layout == "chunked":
                creation.set_chunk((7, *values.shape[1:]))
                creation.set_deflate(1)
            elif layout == "compact":
                creation.set_layout(h5d.COMPACT)
            dataset = h5d.create(file.id, key.encode(), stored, space, creation)
            dataset.write(h5s.ALL, h5s.ALL, values, stored)
            h5a.create(file.id, key.encode(), stored, space).write(values, stored)
        h5a.create(file.id, b"one", flag, h5s.create(h5s.SCALAR)).write(np.ones((), "u1"), flag)
    copy = tmp_path / "copy.h5"
    for command in (["verify", str(path)], ["repack", str(path), str(copy)]):
        assert CliRunner().invoke(app, command).exit_code == 0
    for each in (path, copy):
        file = h5feed.open(each, native=native)
        assert_same(file.attrs["one"], np.uint8(1))
        for key, (values, _) in arrays.items():
            assert file[key].native == native
            assert_reads_like(file[key], values)
            assert_same(file.attrs[key], values)
