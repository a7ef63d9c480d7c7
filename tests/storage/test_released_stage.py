"""The copies that an earlier release staged are still used.

A copy's name depends on its user and on its source's path and inode, so a staged folder cannot be
moved to another machine. The record instead lists a real one, with all that its names depend on.
`copy_of` is checked against that listing, and then lays out the same folder for a file made here.

To record a release, install it and run `python test_released_stage.py VERSION`.
"""

import hashlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from h5feed import Loader, RowDataset
from oracle import assert_equal, write_h5

RECORDS = sorted(Path(__file__).parent.glob("stage-*.json"))
X = np.arange(1000)


def describe(path):
    status = path.stat()
    numbers = {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "inode": status.st_ino}
    return {"user": os.getuid(), "path": str(path), **numbers}


def copy_of(user, path, size, mtime_ns, inode):
    """The name and the modification time of a whole copy, in version 1 of the format."""
    stem = hashlib.sha256(ascii((user, os.fsencode(path))).encode()).hexdigest()[:32]
    version = hashlib.sha256(ascii((size, mtime_ns, inode)).encode()).hexdigest()[:16]
    return [f"h5feed-stage-1/{stem}-{version}.copy", mtime_ns - mtime_ns % 2_000_000_000]


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)
def test_a_released_stage_is_read_and_not_copied_again(tmp_path, record):
    recorded = json.loads(record.read_text())
    assert copy_of(**recorded["source"]) == recorded["copy"]
    source = write_h5(tmp_path / "a.h5", {"x": X})
    name, stamp = copy_of(**describe(source))
    copy = tmp_path / "stage" / name
    copy.parent.mkdir(parents=True)
    write_h5(copy, {"x": -X})  # so that the values show which of the two is read
    os.utime(copy, ns=(stamp, stamp))
    ds = RowDataset(source, "x", stage=tmp_path / "stage")
    assert Loader(ds).stats().bytes_staged == source.stat().st_size
    assert_equal(ds[:], -X)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        source, stage = write_h5(Path(folder, "a.h5"), {"x": X}), Path(folder, "stage")
        RowDataset(source, "x", stage=stage)[0]
        while not (copies := list(stage.rglob("*.copy"))):
            time.sleep(0.1)
        copy = [str(copies[0].relative_to(stage)), copies[0].stat().st_mtime_ns]
        text = json.dumps({"source": describe(source), "copy": copy}, indent=1)
    Path(__file__).with_name(f"stage-{sys.argv[1]}.json").write_text(text + "\n")
