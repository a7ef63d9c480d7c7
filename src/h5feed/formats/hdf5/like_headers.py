"""A short cut for files with many similar datasets, since opening each one in HDF5 is slow.

All that HDF5 knows of a dataset is in its object header. So a dataset whose header equals that of
an admitted contiguous one, byte for byte but for its attributes, its shape and the place of its
data, has the same encoding.
"""

from __future__ import annotations

import math
from typing import Any

from h5py import h5g, h5l

from ...layout.file import File
from ...layout.layout import Layout, Storage
from ...storage.handles import H5PY_ERRORS
from .convention_attributes import Header, Headers

_MOST_HEADER_BYTES = 1024
_MOST_KNOWN = 16384
_PATIENCE = 64  # misses in a row; after that, only one dataset in so many is tried


class LikeHeaders:
    def __init__(self, root: Any, file: File, headers: Headers) -> None:
        self._root, self._file, self._headers, self._base = root, file, headers, headers.base
        self._parent: tuple[bytes | None, Any] = (None, None)
        # By the rest of the header: a layout, and the bytes in an element.
        self._known: dict[bytes, tuple[Layout, int]] = {}
        self._misses = 0

    def header(self, name: bytes) -> Header | None:
        """None unless the name is a hard link in this file, and its header is intact and plain."""
        self._misses += 1
        if self._misses > _PATIENCE and self._misses % _PATIENCE > 1:
            return None
        parent, _, leaf = name.rpartition(b"/")
        try:
            known, group = self._parent  # which another thread may replace
            if parent != known:
                group = h5g.open(self._root, parent or b"/")
                group = group if group.fileno == self._root.fileno else None
                self._parent = (parent, group)
            link = None if group is None else group.links.get_info(leaf)
            if link is None or link.type != h5l.TYPE_HARD:
                return None
        except H5PY_ERRORS:  # opening the dataset in HDF5 will report what is wrong
            return None
        return self._headers.plain(link.u)

    def find(self, header: Header) -> Layout | None:
        rest, shape, address, size = header
        if (known := self._known.get(rest)) is None:
            return None
        model, itemsize = known
        shape += model.shape[len(shape) :]  # the axes of an array type
        offset = self._base + address
        # An undefined address lies outside the file.
        if not 0 < size == math.prod(shape) * itemsize <= self._file.size - offset:
            return None
        self._misses = 0
        return Layout(model.encoding, shape, model.file, offset)

    def learn(self, header: Header, layout: Layout) -> None:
        if layout.encoding.storage != Storage.CONTIGUOUS or layout.file != self._file:
            return
        rest, shape, address, size = header
        itemsize = layout.encoding.itemsize
        ours = shape, self._base + address, size
        as_hdf5_says = ours == (
            layout.shape[: len(shape)],
            layout.offset,
            math.prod(layout.shape) * itemsize,
        )
        if as_hdf5_says and len(self._known) < _MOST_KNOWN and len(rest) <= _MOST_HEADER_BYTES:
            self._known[rest] = layout, itemsize
