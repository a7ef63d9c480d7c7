"""Copies an npz or npy file, as one of the same kind or as HDF5, with every array in C order."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ...arrays import group
from ...errors import damaged, where
from ...formats.npy import Npy
from ...formats.source import Source
from ...layout.layout import Layout
from ..compare import ZIP_ERRORS
from ..survey import BLOCK_BYTES, Advance, blocks

_Blocks = Iterator[tuple[tuple[slice, ...], NDArray[Any]]]


class _Member(NamedTuple):
    name: str
    layout: Layout | None  # None if it is not an array
    size: int


def _header(stream: IO[bytes]) -> bytes:
    start = stream.read(8)
    length = stream.read(2 if start[6] == 1 else 4)
    return start + length + stream.read(int.from_bytes(length, "little"))


def _pour(stream: IO[bytes], out: IO[bytes], advance: Advance) -> None:
    while block := stream.read(BLOCK_BYTES):
        out.write(block)
        advance(len(block))


def _in_c_order(header: bytes, stream: IO[bytes], layout: Layout, folder: str) -> _Blocks:
    dtype = layout.encoding.dtype
    if not layout.encoding.fortran:
        for index in blocks(layout.shape, dtype):
            shape = tuple(each.stop - each.start for each in index)
            yield index, np.ndarray(shape, dtype, stream.read(math.prod(shape) * dtype.itemsize))
        while stream.read(BLOCK_BYTES):  # the CRC is checked at the end
            continue
        return
    # Transposing needs random access, so the stream is first copied to a temporary file.
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".h5feed-") as staged:
        staged.write(header)
        _pour(stream, staged, lambda _: None)
        staged.flush()
        with group.open(staged.name) as file:
            yield from ((index, file[Npy.KEY][index]) for index in blocks(layout.shape, dtype))


def _write_npy(
    member: _Member, stream: IO[bytes], out: IO[bytes], folder: str, advance: Advance
) -> None:
    if member.layout and member.layout.encoding.fortran:
        header = _header(stream)
        before, found, after = header.rpartition(b"'fortran_order': True")
        if found:  # as in every header that NumPy writes; any other is copied as it is
            out.write(before + b"'fortran_order':False" + after)
            for _, values in _in_c_order(header, stream, member.layout, folder):
                advance(out.write(values.tobytes()))
            return
        out.write(header)
    _pour(stream, out, advance)


def _create(file: h5py.File, member: _Member, path: str) -> h5py.Dataset:
    key = member.name.removesuffix(".npy")
    try:
        if member.layout is None:
            raise ValueError("it is not an array")
        return file.create_dataset(key, member.layout.shape, member.layout.encoding.dtype)
    except (TypeError, ValueError, OSError, RuntimeError) as error:
        raise ValueError(
            f"{where(path, key)} cannot be kept in HDF5 ({error}). Name a target that ends in .npz."
        ) from None


def _members(source: Source, archive: zipfile.ZipFile | None) -> list[_Member]:
    if archive is None:
        return [_Member(f"{Npy.KEY}.npy", source.layout(Npy.KEY), source.file.size)]
    sizes = {info.filename: info.file_size for info in archive.infolist() if not info.is_dir()}
    return [_Member(name, source.layout(name), size) for name, size in sizes.items()]


def copy(
    source: Source, kind: str, target: str, written: str, start: Callable[[int, int], Advance]
) -> None:
    path, folder = source.file.path, os.path.dirname(target)
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path)) if kind == "npz" else None
        members = _members(source, archive)
        staged = [each.size for each in members if each.layout and each.layout.encoding.fortran]
        advance = start(sum(each.size for each in members), max(staged, default=0))
        new: Any
        if written == "hdf5":
            new = stack.enter_context(h5py.File(target, "x", locking=False))
            for member in members:  # first, so that a refusal does not follow a long copy
                _create(new, member, path)
        elif written == "npz":
            new = stack.enter_context(zipfile.ZipFile(target, "x"))

        def transfer(member: _Member, stream: IO[bytes]) -> None:
            if written == "hdf5" and member.layout:
                for index, values in _in_c_order(_header(stream), stream, member.layout, folder):
                    new[member.name.removesuffix(".npy")][index] = values
                    advance(values.nbytes)
                return
            zipped = written == "npz"
            with (
                new.open(member.name, "w", force_zip64=True)
                if zipped
                else open(target, "xb") as out
            ):
                _write_npy(member, stream, out, folder, advance)

        for member in members:
            try:
                with archive.open(member.name) if archive else open(path, "rb") as stream:
                    transfer(member, stream)
            except ZIP_ERRORS as error:
                raise damaged(where(path, member.name), error) from None
