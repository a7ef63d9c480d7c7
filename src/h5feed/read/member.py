"""Reads an npy file or npz member without the core."""

from __future__ import annotations

import functools
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import damaged
from ..formats.members import DecodeError, decode
from . import buffers
from .table import Table


class Member:
    """One array of a table, read through its store and indexed by NumPy."""

    def __init__(self, table: Table, number: int) -> None:
        self._encoding = table.encoding(number)
        self._place = table.place(number)
        _, self._address, self._stored, self._crc = table.chunk_rows(number)[0].tolist()
        self.shape = table.shape(number)
        self._files, self._file = table.files, int(table.file_numbers[number])
        self._read = functools.partial(self._files.read, self._file, table.keys[number])

    def read_into(self, out: NDArray[np.uint8], start: int = 0) -> None:
        """Reads the array's bytes as they are stored. A compressed one can only be read whole."""
        encoding = self._encoding
        method = encoding.filters[0][0] if encoding.filters else None
        # A compressed member is decoded to its end, which is where its CRC can be checked.
        size = encoding.filters[0][1][0] + encoding.skip + len(out) if method else len(out)
        checks = bool(method) or (encoding.has_crc and len(out) == self._stored)
        at, (crc, expected) = -encoding.skip, divmod(self._crc % 2**64, 2**32)
        try:
            for block in decode(self._read, self._address + start, self._stored, method, size):
                crc = zlib.crc32(block, crc) if checks else 0
                part = np.frombuffer(block, np.uint8)[max(-at, 0) : max(len(out) - at, 0)]
                out[max(at, 0) :][: len(part)] = part
                at += len(block)
        except DecodeError as error:
            raise damaged(self._place, error) from None
        if checks and crc != expected:
            raise damaged(self._place, "its CRC-32 does not match")

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        if self._encoding.all_or_nothing:
            return self.whole()[start:stop]
        size = math.prod(self.shape[1:]) * self._encoding.dtype.itemsize
        out = np.empty((stop - start) * size, np.uint8)
        self.read_into(out, start * size)
        return np.ndarray((stop - start, *self.shape[1:]), self._encoding.dtype, out)

    def whole(self) -> NDArray[Any]:
        """It stays in the chunk cache for the next rows, so the caller must not change it."""
        encoding, cache = self._encoding, self._files.core
        size = math.prod(self.shape) * encoding.dtype.itemsize
        data = cache.find_decoded(self._file, ~self._address, size)  # no chunk has such an address
        if data is None:
            self.read_into(data := np.empty(size, np.uint8))
            if size < buffers.cache_budget():
                cache.keep_decoded(self._file, ~self._address, data)
        self._read(0, 0)  # which checks the file
        return np.ndarray(self.shape, encoding.dtype, data, order="F" if encoding.fortran else "C")
