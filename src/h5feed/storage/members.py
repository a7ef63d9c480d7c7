"""Reads npy files and npz members without the core, never decoding more than was declared."""

from __future__ import annotations

import bz2
import lzma
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import damaged
from .layout import ZIP_BZIP2, ZIP_DEFLATE
from .table import Table

_BLOCK = 1 << 20
_MOST_DICTIONARY = 1 << 28


class DecodeError(Exception):
    """A member's bytes are not what its headers say."""


def _read(descriptor: int, offset: int, size: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    if size and not data:
        raise DecodeError(f"it is truncated, with no data at byte {offset}")
    return data


def read_exactly(descriptor: int, offset: int, size: int) -> bytes:
    data = _read(descriptor, offset, size)
    while len(data) < size:
        data += _read(descriptor, offset + len(data), size - len(data))
    return data


def _lzma_decoder(properties: bytes) -> lzma.LZMADecompressor:
    rest, literal_context = divmod(properties[0], 9)
    position, literal_position = divmod(rest, 5)
    dictionary = min(int.from_bytes(properties[1:], "little"), _MOST_DICTIONARY)
    settings = {"lc": literal_context, "lp": literal_position, "pb": position}
    return lzma.LZMADecompressor(
        lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, "dict_size": dictionary, **settings}]
    )


def decode(
    descriptor: int, address: int, stored: int, method: int | None, size: int
) -> Iterator[bytes]:
    """The first `size` bytes of a member, in blocks. `method` is None where it is stored."""
    end = address + stored
    decoder: Any = None
    try:
        if method == ZIP_DEFLATE:
            decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        elif method == ZIP_BZIP2:
            decoder = bz2.BZ2Decompressor()
        elif method is not None:  # zip puts four bytes of its own before LZMA's five
            decoder = _lzma_decoder(read_exactly(descriptor, address + 4, 5))
            address += 9
        while size > 0:
            data = getattr(decoder, "unconsumed_tail", b"")
            if not data and getattr(decoder, "needs_input", True):
                wanted = min(end - address, _BLOCK, size + 512 if decoder else size)
                data = _read(descriptor, address, max(wanted, 0))
                address += len(data)
            block = decoder.decompress(data, min(size, _BLOCK)) if decoder else data
            if not block and not data and address >= end:
                raise EOFError
            size -= len(block)
            yield block
            if size > 0 and decoder and decoder.eof:
                raise EOFError
    except EOFError:
        raise DecodeError("it is shorter than its header claims") from None
    except (zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise DecodeError(f"it cannot be decompressed ({error})") from None


class Member:
    """One array of a table, read with plain system calls and indexed by NumPy."""

    def __init__(self, table: Table, number: int, descriptor: int) -> None:
        self._form = table.form(number)
        self._place = table.place(number)
        self._descriptor = descriptor
        _, self._address, self._stored, self._crc = table.chunk_rows(number)[0].tolist()
        self.shape = table.shape(number)

    def _fill(self, out: NDArray[np.uint8], start: int = 0) -> None:
        form = self._form
        method = form.filters[0][0] if form.filters else None
        # A compressed member is decoded to its end, which is where its CRC can be checked.
        size = form.filters[0][1] + form.skip + len(out) if form.filters else len(out)
        at, crc = -form.skip, 0
        try:
            for block in decode(
                self._descriptor, self._address + start, self._stored, method, size
            ):
                crc = zlib.crc32(block, crc) if method else 0
                part = np.frombuffer(block, np.uint8)[max(-at, 0) : max(len(out) - at, 0)]
                out[max(at, 0) :][: len(part)] = part
                at += len(block)
        except DecodeError as error:
            raise damaged(self._place, error) from None
        except OSError as error:
            raise OSError(error.errno, f"{self._place} cannot be read: {error.strerror}") from None
        if method and crc != self._crc:
            raise damaged(self._place, "its CRC-32 does not match")

    def read_into(self, out: NDArray[np.uint8]) -> None:
        """The whole array's bytes, in the order in which they are stored."""
        self._fill(out)

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Only for a stored member in C order."""
        size = math.prod(self.shape[1:]) * self._form.dtype.itemsize
        out = np.empty((stop - start) * size, np.uint8)
        self._fill(out, start * size)
        return np.ndarray((stop - start, *self.shape[1:]), self._form.dtype, out)

    def whole(self) -> NDArray[Any]:
        out = np.empty(math.prod(self.shape) * self._form.dtype.itemsize, np.uint8)
        self._fill(out)
        return np.ndarray(
            self.shape, self._form.dtype, out, order="F" if self._form.fortran else "C"
        )
