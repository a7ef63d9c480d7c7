"""Writes files that h5py and NumPy have no short way to write."""

import io
import struct
import warnings
import zipfile

import h5py
import hdf5plugin
import numpy as np
from h5py import h5d, h5p, h5s, h5t, h5z


def plugin(options):
    number, values = options.filter_id, options.filter_options
    return lambda creation: creation.set_filter(number, h5z.FLAG_OPTIONAL, values)


FILTERS = {
    "gzip": lambda creation: creation.set_deflate(4),
    "shuffle": lambda creation: creation.set_shuffle(),
    "fletcher": lambda creation: creation.set_fletcher32(),
    "lzf": lambda creation: creation.set_filter(h5z.FILTER_LZF, h5z.FLAG_OPTIONAL),
    "zstd": plugin(hdf5plugin.Zstd()),
    "lz4": plugin(hdf5plugin.LZ4(nbytes=200)),
    "blosc": plugin(hdf5plugin.Blosc("lz4")),
    "bitshuffle": plugin(hdf5plugin.Bitshuffle(64)),
}
# Every codec of the plugins, with other settings too.
PLUGINS = {
    "zstd": hdf5plugin.Zstd(),
    "zstd-19": hdf5plugin.Zstd(19),
    "lz4": hdf5plugin.LZ4(),
    **{f"lz4-blocks-of-{n}": hdf5plugin.LZ4(nbytes=n) for n in (1, 100)},
    **{
        f"blosc-{name}-{shuffle}": hdf5plugin.Blosc(name, shuffle=shuffle)
        for name in ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
        for shuffle in (0, 1, 2)
    },
    **{
        f"bitshuffle-{name}-{block}": hdf5plugin.Bitshuffle(block, name)
        for name in ("none", "lz4", "zstd")
        for block in (0, 8, 72)
    },
}


def write_chunked(path, values, chunks, *steps):
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_chunk(chunks)
    for step in steps:
        step(creation)
    with h5py.File(path, "w") as file:
        space, stored = h5s.create_simple(values.shape), h5t.py_create(values.dtype)
        h5d.create(file.id, b"x", stored, space, creation).write(h5s.ALL, h5s.ALL, values)
    return path


def npy(values, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, values, version)
    return stream.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + data


def write_zip(target, members, method=zipfile.ZIP_STORED, **options):
    with zipfile.ZipFile(target, "w", method) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about duplicates
        for name, content in members:
            with archive.open(name, "w", **options) as stream:
                stream.write(content)
    return target


def write_virtual(path, shape, dtype, mappings, fill=None):
    """Adds "x". Each mapping is an index into it, and an `h5py.VirtualSource`."""
    layout = h5py.VirtualLayout(shape, dtype)
    for index, source in mappings:
        layout[index] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("x", layout, fill)
    return path


def ragged(rows, dtype):
    values = np.empty(len(rows), h5py.vlen_dtype(np.dtype(dtype)))
    for i, row in enumerate(rows):
        values[i] = np.asarray(row, dtype)
    return values
