"""NumPy's npy format: a header, and then the elements."""

from __future__ import annotations

import dataclasses
import functools
import io
import math
import tokenize
import warnings
import zlib
from typing import NamedTuple

import numpy as np
from numpy.lib import format as numpy_format

from ..errors import damaged, unreadable, where
from ..layout.file import File
from ..layout.layout import MOST_BYTES, ZIP_DEFLATE, Encoding, Layout, Storage
from .codecs import load_codec
from .members import DecodeError, ReadAt, decode
from .source import Kind, Source, parts

MAGIC = b"\x93NUMPY"
MOST_HEADER_BYTES = 100_000  # ten times what `np.load` takes

_MOST_DEFLATE_RATIO = 1032
_MOST_NATIVE_INFLATE = 1 << 31


class Extent(NamedTuple):
    """Where an npy stream lies in a file."""

    address: int
    stored: int
    size: int
    method: int | None = None  # None where it is not compressed
    crc: int | None = None  # None outside a zip archive

    def start(self, read: ReadAt, size: int) -> bytes:
        size = min(size, self.size)
        return b"".join(decode(read, self.address, self.stored, self.method, size))


def _read_header(read: ReadAt, extent: Extent) -> bytes | None:
    start = extent.start(read, 128)
    if not start.startswith(MAGIC):
        return None
    if len(start) < 12 or start[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise DecodeError("its npy header is cut short, or of an unknown version")
    width = 2 if start[6] == 1 else 4
    size = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
    if size > min(extent.size, MOST_HEADER_BYTES):
        raise DecodeError(f"its npy header claims {size:,} bytes: it is truncated, or too long")
    return start[:size] if size <= len(start) else extent.start(read, size)


@functools.lru_cache(maxsize=256)
def _parse(header: bytes, has_crc: bool) -> tuple[tuple[int, ...], Encoding]:
    try:
        text = header[10 if header[6] == 1 else 12 :]
        if header[6] == 3:  # NumPy has no public reader for UTF-8 headers, but escapes do as well
            text = text.decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about headers that Python 2 wrote
            shape, fortran, dtype = numpy_format.read_array_header_2_0(stream, len(text))
        size = math.prod(filter(None, shape)) * max(dtype.itemsize, 1)
        if min(shape, default=0) < 0 or size > MOST_BYTES or len(shape) > 64 or dtype.shape:
            raise ValueError(f"no array has the shape {shape} and dtype {dtype}")
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        RecursionError,
        MemoryError,
        OverflowError,
        tokenize.TokenError,
    ) as error:
        raise DecodeError(f"its npy header is not valid ({str(error)[:200]})") from None
    fortran = fortran and len(shape) > 1
    encoding = Encoding(Storage.CONTIGUOUS, dtype, len(shape), fortran, has_crc=has_crc)
    return tuple(map(int, shape)), encoding


_changed = functools.lru_cache(maxsize=256)(dataclasses.replace)


def layout_of(file: File, key: str, read: ReadAt, extent: Extent, native: bool) -> Layout | None:
    """None if the stream is not in npy format."""
    try:
        header = _read_header(read, extent)
        if header is None:
            return None
        shape, encoding = _parse(header, extent.crc is not None and extent.method is None)
        if encoding.dtype.hasobject:
            member = f"[{key!r}]" if extent.address else ""  # an npy file starts with its array
            raise unreadable(
                where(file.path, key),
                "it is a pickled object array, and h5feed never unpickles. If you trust the file, "
                f"load it with `x = np.load(path, allow_pickle=True){member}`, and save "
                + (
                    "its elements with `np.savez('new.npz', *x.flat)`, or `x.astype(str)` if "
                    "they are text"
                    if shape
                    else "a dict's arrays with `np.savez('new.npz', **x.item())`, "
                    "or a sparse matrix with `scipy.sparse.save_npz`"
                ),
            )
        size = math.prod(shape) * encoding.dtype.itemsize
        surplus = extent.size - len(header) - size
        most = extent.stored * _MOST_DEFLATE_RATIO if extent.method == ZIP_DEFLATE else MOST_BYTES
        if surplus < 0 or extent.size > most:
            raise DecodeError(
                f"it is truncated: its header claims {size:,} bytes, and it is shorter"
            )
    except DecodeError as error:
        raise damaged(where(file.path, key), error) from None

    reason = "" if native else "native=False"
    if extent.method is None:
        if surplus:  # `np.load` does not reach the CRC of such a member either
            encoding = _changed(encoding, has_crc=False)
        start = zlib.crc32(header)
        crc = (start - (start >> 31 << 32)) << 32 | (extent.crc or 0)  # it fits a signed integer
        if native:
            return Layout(encoding, shape, file, extent.address + len(header), crc=crc)
        chunk = (0, extent.address + len(header), size, crc)
    else:
        reason = reason or load_codec(extent.method)
        if surplus or size > _MOST_NATIVE_INFLATE:
            reason = reason or "it cannot be inflated in one piece"
        chunk = (0, extent.address, extent.stored, extent.crc or 0)
        # The parameter of a zip filter is the number of bytes that follow the array.
        encoding = _changed(encoding, filters=((extent.method, (surplus,)),), skip=len(header))
    encoding = _changed(
        encoding, storage=Storage.NUMPY if reason else Storage.CHUNKED, reason=reason
    )
    return Layout(encoding, shape, file, chunks=np.array([chunk], np.int64))


class Npy(Source):
    """A group with one array."""

    KEY = "arr_0"
    is_plain = True

    def __init__(self, file: File, read: ReadAt, native: bool) -> None:
        self.file = file
        extent = Extent(0, file.size, file.size)
        self._layout = layout_of(file, self.KEY, read, extent, native)

    def kind(self, path: str) -> Kind | None:
        return {(): Kind.GROUP, (self.KEY,): Kind.ARRAY}.get(tuple(parts(path)))

    def layout(self, path: str) -> Layout | None:
        return self._layout if self.kind(path) is Kind.ARRAY else None

    def children(self, path: str) -> list[str]:
        return [self.KEY]
