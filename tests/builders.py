"""Writes files that h5py and NumPy have no short way to write."""

import io
import struct
import warnings
import zipfile

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t, h5z

FILTERS = {
    "gzip": lambda creation: creation.set_deflate(4),
    "shuffle": lambda creation: creation.set_shuffle(),
    "fletcher": lambda creation: creation.set_fletcher32(),
    "lzf": lambda creation: creation.set_filter(h5z.FILTER_LZF, h5z.FLAG_OPTIONAL),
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
