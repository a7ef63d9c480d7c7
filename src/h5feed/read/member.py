"""Reads an npy file or npz member without the core."""

from __future__ import annotations

import math
import threading
import zlib
from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import damaged
from ..formats.members import DecodeError, decode
from ..storage.fork import PerProcess
from . import buffers
from .table import Table

_OVERHEAD_BYTES = 1024  # for each member in the cache


class _Recent:
    """Whole members, of which the least recently used go first. It has the chunk cache's budget."""

    def __init__(self) -> None:
        self._members: OrderedDict[Any, NDArray[np.uint8]] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def take(self, name: Any) -> NDArray[np.uint8] | None:
        with self._lock:
            data = self._members.pop(name, None)
            self._size -= 0 if data is None else len(data) + _OVERHEAD_BYTES
        return data

    def put(self, name: Any, data: NDArray[np.uint8]) -> None:
        budget = buffers.cache_budget()
        with self._lock:
            if len(data) < budget and self._members.setdefault(name, data) is data:
                self._size += len(data) + _OVERHEAD_BYTES
            while self._size > budget and self._members:
                self._size -= len(self._members.popitem(last=False)[1]) + _OVERHEAD_BYTES


_RECENT = PerProcess(lambda _: _Recent())


class Member:
    """One array of a table, read with plain system calls and indexed by NumPy."""

    def __init__(self, table: Table, number: int, descriptor: int) -> None:
        self._encoding = table.encoding(number)
        self._place = table.place(number)
        self._descriptor = descriptor
        _, self._address, self._stored, self._crc = table.chunk_rows(number)[0].tolist()
        self.shape = table.shape(number)
        self._name = table.files[int(table.file_numbers[number])], self._address

    def read_into(self, out: NDArray[np.uint8], start: int = 0) -> None:
        """Reads the array's bytes as they are stored. A compressed one can only be read whole."""
        encoding = self._encoding
        method = encoding.filters[0][0] if encoding.filters else None
        # A compressed member is decoded to its end, which is where its CRC can be checked.
        size = encoding.filters[0][1][0] + encoding.skip + len(out) if method else len(out)
        checks = bool(method) or (encoding.has_crc and len(out) == self._stored)
        at, (crc, expected) = -encoding.skip, divmod(self._crc % 2**64, 2**32)
        try:
            for block in decode(
                self._descriptor, self._address + start, self._stored, method, size
            ):
                crc = zlib.crc32(block, crc) if checks else 0
                part = np.frombuffer(block, np.uint8)[max(-at, 0) : max(len(out) - at, 0)]
                out[max(at, 0) :][: len(part)] = part
                at += len(block)
        except DecodeError as error:
            raise damaged(self._place, error) from None
        except OSError as error:
            raise OSError(error.errno, f"{self._place} cannot be read: {error.strerror}") from None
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
        """It stays in a cache for the next rows, so the caller must not change it."""
        encoding, recent = self._encoding, _RECENT.get()
        data = recent.take(self._name)
        if data is None:
            data = np.empty(math.prod(self.shape) * encoding.dtype.itemsize, np.uint8)
            self.read_into(data)
            self._name[0].check(self._descriptor)
        recent.put(self._name, data)
        return np.ndarray(self.shape, encoding.dtype, data, order="F" if encoding.fortran else "C")
