"""Files written by other software. H5FEED_TEST_DATA names a folder of them."""

import os
import zipfile
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import h5feed
from oracle import assert_reads_like

FOLDER = os.environ.get("H5FEED_TEST_DATA")
FILES = sorted(Path(FOLDER).resolve().rglob("*")) if FOLDER else []
HDF5 = [path for path in FILES if path.is_file() and h5py.is_hdf5(path)]
NUMPY = [path for path in FILES if path.suffix in (".npz", ".npy")]
MOST_ELEMENTS = 20_000_000
NATIVE_FILTERS = {1, 2, 3, 32000, 32001, 32004, 32008, 32015}

pytestmark = pytest.mark.filterwarnings("ignore::h5feed.FallbackWarning")


def dataset_keys(file):
    keys = []
    file.visit_links(keys.append)
    for key in keys:
        try:
            if isinstance(file[key], h5py.Dataset):
                yield key
        except (KeyError, RuntimeError, OSError):
            continue


def must_be_native(dataset):
    """Ordinary numbers, written out, with no filter but those that the core decodes."""
    if dataset.dtype.kind not in "iuf" or dataset.id.get_type() != h5py.h5t.py_create(
        dataset.dtype
    ):
        return False
    if not dataset.chunks:
        return not dataset.is_virtual and not dataset.external and dataset.id.get_storage_size() > 0
    creation = dataset.id.get_create_plist()
    filters = {creation.get_filter(i)[0] for i in range(creation.get_nfilters())}
    whole_chunks = not any(n % size for n, size in zip(dataset.shape, dataset.chunks, strict=True))
    simple = filters <= NATIVE_FILTERS and (whole_chunks or not filters)
    return simple and None not in dataset.maxshape[1:]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("path", HDF5, ids=lambda path: path.name)
def test_hdf5_reads_as_h5py_does(path, native, monkeypatch):
    monkeypatch.chdir(path.parent)
    group = h5feed.open(path, native=native)
    with h5py.File(path) as file:
        assert set(group) <= set(file)
        assert list(group.attrs) == list(file.attrs)
        for key in dataset_keys(file):
            if (file[key].size or 0) > MOST_ELEMENTS:
                continue
            try:
                whole = file[key][...]
            except (OSError, ValueError, TypeError, KeyError):
                with pytest.raises(OSError, match=path.name):
                    group[key][...]
                continue
            if "is missing" in group[key].explain():  # where h5py gives fill values
                assert file[key].is_virtual
                with pytest.raises(h5feed.FormatError, match="is missing"):
                    group[key][...]
                continue
            assert_reads_like(group[key], whole)
            if native and must_be_native(file[key]):
                assert group[key].native, group[key].explain()


@pytest.mark.filterwarnings("ignore:Reading `.npy` or `.npz` file required additional")
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("path", NUMPY, ids=lambda path: path.name)
def test_npz_reads_as_numpy_does(path, native):
    group = h5feed.open(path, native=native)
    loaded = np.load(path)
    arrays = loaded if zipfile.is_zipfile(path) else {"arr_0": loaded}
    for key in arrays:
        try:
            whole = arrays[key]
        except ValueError:
            with pytest.raises(h5feed.FormatError):
                group[key]
            continue
        assert_reads_like(group[key], whole)
        assert group[key].native == native
