"""Reads an npy file or npz member without the core."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import damaged
from ..formats.members import DecodeError, decode
from .table import LayoutTable


class Member:
    """One array of a table, read with plain system calls and indexed by NumPy."""

    def __init__(self, table: LayoutTable, number: int, descriptor: int) -> None:
        self._encoding = table.encoding(number)
        self._place = table.place(number)
        self._descriptor = descriptor
        _, self._address, self._stored, self._crc = table.chunk_rows(number)[0].tolist()
        self.shape = table.shape(number)

    def read_into(self, out: NDArray[np.uint8], start: int = 0) -> None:
        """Reads the array's bytes as they are stored. A compressed one can only be read whole."""
        encoding = self._encoding
        method = encoding.filters[0][0] if encoding.filters else None
        # A compressed member is decoded to its end, which is where its CRC can be checked.
        size = encoding.filters[0][1][0] + encoding.skip + len(out) if method else len(out)
        at, crc = -encoding.skip, 0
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

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Only for a stored member in C order."""
        size = math.prod(self.shape[1:]) * self._encoding.dtype.itemsize
        out = np.empty((stop - start) * size, np.uint8)
        self.read_into(out, start * size)
        return np.ndarray((stop - start, *self.shape[1:]), self._encoding.dtype, out)

    def whole(self) -> NDArray[Any]:
        out = np.empty(math.prod(self.shape) * self._encoding.dtype.itemsize, np.uint8)
        self.read_into(out)
        return np.ndarray(
            self.shape, self._encoding.dtype, out, order="F" if self._encoding.fortran else "C"
        )
