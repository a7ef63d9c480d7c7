"""NumPy's npz format: a zip archive of npy streams. A "/" in a name makes groups."""

from __future__ import annotations

import functools
import io
import struct
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import numpy as np

from ..errors import FormatError, damaged, unreadable, where
from ..layout.file import File
from ..layout.layout import ZIP_BZIP2, ZIP_DEFLATE, ZIP_LZMA, Layout
from ..storage.fork import lazy
from . import npy
from .members import DecodeError, ReadAt, decode, read_exactly
from .source import Kind, Source, parts

_METHODS = {
    zipfile.ZIP_STORED: None,
    zipfile.ZIP_DEFLATED: ZIP_DEFLATE,
    zipfile.ZIP_BZIP2: ZIP_BZIP2,
    zipfile.ZIP_LZMA: ZIP_LZMA,
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the sizes of the name and extra field
_ENCRYPTED = 0x41
_UTF8 = 0x800


class _Entry(NamedTuple):
    name: bytes
    header: int
    stored: int
    size: int
    method: int
    crc: int
    flags: int


class Directory:
    """An archive's members, by the keys that `np.load` gives them. It keeps nothing open."""

    def __init__(self, file: File, stream: IO[bytes]) -> None:
        try:
            with zipfile.ZipFile(stream) as archive:
                listed = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            cause = f"it is a truncated or broken zip archive ({error})"
            raise damaged(where(file.path), cause) from error
        # The last duplicate wins, and an exact name beats that name with ".npy".
        self.exact = {
            info.filename: _Entry(
                info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8 else "cp437"),
                info.header_offset,
                info.compress_size,
                info.file_size,
                info.compress_type,
                info.CRC,
                info.flag_bits,
            )
            for info in listed
            if not info.filename.endswith("/")
        }
        self.keys = list(dict.fromkeys(name.removesuffix(".npy") for name in self.exact))
        self.is_plain = not any(key.endswith("format") for key in self.keys)  # as SciPy's have

    @lazy
    def _tidy(self) -> dict[str, str]:
        return {"/".join(parts(key)): key for key in self.keys}

    @lazy
    def groups(self) -> dict[str, dict[str, None]]:
        """The names in each group."""
        groups: dict[str, dict[str, None]] = {"": {}}
        for path in map(parts, self.keys):
            for depth, name in enumerate(path):
                groups.setdefault("/".join(path[:depth]), {})[name] = None
        return groups

    def headers(self) -> list[int]:
        """Where each member starts."""
        return [entry.header for entry in self.exact.values()]

    def find(self, key: str) -> _Entry | None:
        entry = self.exact.get(key) or self.exact.get(key + ".npy")
        if entry is None and (other := self._tidy.get("/".join(parts(key)))):
            return self.find(other)
        return entry


class Npz(Source):
    def __init__(self, file: File, read: ReadAt, native: bool, directory: Directory) -> None:
        self.file = file
        self.directory = directory
        self._read = read
        self._native = native
        self.is_plain = directory.is_plain

    def _extent(self, entry: _Entry, path: str) -> npy.Extent:
        if entry.flags & _ENCRYPTED or entry.method not in _METHODS:
            raise unreadable(
                where(self.file.path, path),
                f"it is encrypted, or uses the unsupported zip method {entry.method}. "
                "Save it again with `np.savez`",
            )
        size = _LOCAL_HEADER.size + len(entry.name)
        if not 0 <= entry.header <= self.file.size - size:
            raise DecodeError("its zip header lies outside the file")
        # The local extra field usually differs from the one in the directory.
        header = read_exactly(self._read, entry.header, size)
        signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
        if signature != b"PK\3\4" or (header[30:], name_size) != (entry.name, len(entry.name)):
            raise DecodeError("its zip header does not match the archive's directory")
        address = entry.header + size + extra_size
        method = _METHODS[entry.method]
        if address + entry.stored > self.file.size or (not method and entry.size > entry.stored):
            raise DecodeError("it is truncated")
        return npy.Extent(address, entry.stored, entry.size, method, entry.crc)

    def _check_other(self, entry: _Entry, extent: npy.Extent) -> None:
        """A member named ".npy" that holds no array may be damaged, so its CRC is checked."""
        if entry.name.endswith(b".npy"):
            pieces = decode(self._read, extent.address, extent.stored, extent.method, extent.size)
            if functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0) != extent.crc:
                raise DecodeError("its CRC-32 does not match")

    def _is_array(self, entry: _Entry, path: str) -> bool:
        try:
            extent = self._extent(entry, path)
            if extent.start(self._read, 6) == npy.MAGIC:
                return True
            self._check_other(entry, extent)
            return False
        except (DecodeError, FormatError):  # reading it will say what is wrong
            return entry.name.endswith(b".npy")

    def kind(self, path: str) -> Kind | None:
        entry = self.directory.find(path) if path else None
        if entry and self._is_array(entry, path):
            return Kind.ARRAY
        return Kind.GROUP if "/".join(parts(path)) in self.directory.groups else None

    def layout(self, path: str) -> Layout | None:
        entry = self.directory.find(path) if path else None
        if entry is None:
            return None
        try:
            extent = self._extent(entry, path)
            layout = npy.layout_of(self.file, path, self._read, extent, self._native)
            if layout is None:
                self._check_other(entry, extent)
        except DecodeError as error:
            raise damaged(where(self.file.path, path), error) from None
        return layout

    def values(self, path: str, index: Any = ()) -> Any:
        entry = self.directory.find(path)
        if entry is None:
            raise KeyError(path)
        try:
            data = self._extent(entry, path).start(self._read, entry.size)
            if zlib.crc32(data) != entry.crc:
                raise DecodeError("its CRC-32 does not match")
        except DecodeError as error:
            raise damaged(where(self.file.path, path), error) from None
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)[index]

    def children(self, path: str) -> list[str]:
        return list(self.directory.groups.get("/".join(parts(path)), ()))

    def members(self, path: str) -> list[str]:
        """Whole names, as `np.load` lists them."""
        if parts(path):
            return super().arrays(path)
        return [key for key in self.directory.keys if self.kind(key) is Kind.ARRAY]

    def arrays(self, path: str, aliases: bool = False) -> list[str]:
        return self.members(path)

    def holds_arrays(self) -> bool:
        """False for other kinds of zip archive. An empty one counts as an npz."""
        keys = self.directory.keys
        return not keys or any(self.kind(key) is Kind.ARRAY for key in keys)
