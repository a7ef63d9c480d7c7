"""A short cut for files with many similar datasets, since opening each one in HDF5 is slow.

All that HDF5 knows of a dataset is in its object header. So a dataset whose header equals that of
an admitted contiguous one, byte for byte but for the address of the data, has the same layout at
that address.
"""

from __future__ import annotations

import math
import os
from typing import Any

from h5py import h5g, h5l

from ... import _core
from ...files.handles import H5PY_ERRORS, descriptor_of
from ...layout.file import File
from ...layout.layout import Layout, Storage

_MOST_HEADER_BYTES = 1024
_MOST_KNOWN = 16384
_MOST_PLACES = 8
_PATIENCE = 64  # misses in a row; after that, only one dataset in so many is tried


def _whole_header(start: bytes) -> bytes:
    """The header that these bytes start with, less any checksum. Empty if they hold none whole."""
    if start.startswith(b"\1\0"):
        size = 16 + int.from_bytes(start[8:12], "little")
        return start[:size] if size <= len(start) else b""
    if not start.startswith(b"OHDR\2") or len(start) < 6:
        return b""
    flags = start[5]  # whether times and attribute limits come first, and the width of the size
    at, width = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0), 1 << (flags & 3)
    size = at + width + int.from_bytes(start[at : at + width], "little")
    intact = start[size : size + 4] == _core.lookup3(start[:size]).to_bytes(4, "little")
    return start[:size] if intact else b""


class Twins:
    def __init__(self, root: Any, file: File) -> None:
        self._root, self._file = root, file
        self._descriptor = descriptor_of(root)
        self._base = root.get_create_plist().get_userblock()
        self._parent: tuple[bytes | None, Any] = (None, None)
        # By the address's place in the header, and then by the rest of the header.
        self._known: dict[int, dict[bytes, tuple[Layout, int]]] = {}
        self._misses = 0

    def header(self, name: bytes) -> bytes:
        """Empty unless the name is a hard link in this file, to a small and intact header."""
        self._misses += 1
        if self._descriptor is None or (self._misses > _PATIENCE and self._misses % _PATIENCE > 1):
            return b""
        parent, _, leaf = name.rpartition(b"/")
        try:
            known, group = self._parent  # which another thread may replace
            if parent != known:
                group = h5g.open(self._root, parent or b"/")
                group = group if group.fileno == self._root.fileno else None
                self._parent = (parent, group)
            link = None if group is None else group.links.get_info(leaf)
            if link is None or link.type != h5l.TYPE_HARD:
                return b""
            start = os.pread(self._descriptor, _MOST_HEADER_BYTES, self._base + link.u)
        except H5PY_ERRORS:  # opening the dataset in HDF5 will report what is wrong
            return b""
        return _whole_header(start)

    def find(self, header: bytes) -> Layout | None:
        for place, known in list(self._known.items()):
            if twin := known.get(header[:place] + header[place + 8 :]):
                layout, size = twin
                offset = self._base + int.from_bytes(header[place : place + 8], "little")
                if offset + size <= self._file.size:  # which an undefined address is not
                    self._misses = 0
                    return Layout(
                        layout.encoding, layout.shape, layout.file, offset, marks=layout.marks
                    )
        return None

    def learn(self, header: bytes, layout: Layout) -> None:
        if layout.encoding.storage != Storage.CONTIGUOUS or layout.file != self._file:
            return
        # A layout message goes on with its class, 1 for contiguous, the address and the size.
        address, size = (
            layout.offset - self._base,
            math.prod(layout.shape) * layout.encoding.itemsize,
        )
        message = b"\1" + address.to_bytes(8, "little") + size.to_bytes(8, "little")
        place = header.find(message) + 1
        if not place or header.find(message, place) >= 0:
            return
        if place in self._known or len(self._known) < _MOST_PLACES:
            known = self._known.setdefault(place, {})
            if len(known) < _MOST_KNOWN:
                known[header[:place] + header[place + 8 :]] = (layout, size)
