"""Remembers what `h5feed.open` has found in a file, for programs that open it for every sample.

It holds only layouts and attributes, and nothing that is open. They are used again only while the
file is exactly as it was, and nobody is writing to it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections import OrderedDict

from ..formats.hdf5.hints import SIGNATURE
from ..layout.file import File
from ..layout.layout import Layout
from ..storage import handles
from ..storage.fork import PerProcess
from ..storage.opening import open_for_reading
from .attributes import Attributes

_MOST_BYTES = 64 << 20
_ENTRY_BYTES = 512  # roughly, for a file or for one lookup in it
_SECOND = 10**9


class Known:
    """What lookups have found in one version of an HDF5 file."""

    def __init__(self, file: File, changed_ns: int) -> None:
        self.file, self.changed_ns = file, changed_ns
        self.is_sound = False  # whether HDF5 has opened it
        self.layouts: dict[str, Layout | None] = {}  # with None for a group
        self.attributes: Attributes | None = None  # of the root
        self.size = 0

    def add(self, path: str, layout: Layout | None) -> None:
        """An array that depends on other files is left out, since those may change."""
        if layout is None or not (layout.file != self.file or layout.others):
            self.layouts[path] = layout
            chunks = 0 if layout is None or layout.chunks is None else layout.chunks.nbytes
            self.grow(chunks + (len(layout.data) if layout else 0))

    def grow(self, size: int) -> None:
        recent = _RECENT.get()
        self.size += size + _ENTRY_BYTES
        recent.size += size + _ENTRY_BYTES
        with contextlib.suppress(KeyError):  # another thread has emptied it
            while recent.size > _MOST_BYTES and recent:
                recent.popitem(last=False)[1].clear()
        if self.size > _MOST_BYTES:
            self.clear()

    def clear(self) -> None:
        _RECENT.get().size -= self.size
        self.layouts, self.attributes, self.size = {}, None, 0


class _Recent(OrderedDict[tuple[str, bool], Known]):
    size = 0


_RECENT: PerProcess[_Recent] = PerProcess(lambda inherited: inherited or _Recent())


def _is_settled(status: os.stat_result) -> bool:
    """Otherwise a further change could fall within the same tick of the file system's clock."""
    tick = _SECOND // 50 if status.st_ctime_ns % _SECOND else 2 * _SECOND
    return time.time_ns() - status.st_ctime_ns > tick


def _status_at_rest(path: str) -> os.stat_result | None:
    """None unless it is an HDF5 file without a user block, which no writer has locked or marked."""
    try:
        descriptor = open_for_reading(path)
    except OSError:
        return None
    try:
        start = os.pread(descriptor, 12, 0)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        is_marked = start[8:9] >= b"\2" and start[11:] != b"\0"
        return os.fstat(descriptor) if start.startswith(SIGNATURE) and not is_marked else None
    except OSError:
        return None
    finally:
        os.close(descriptor)


def recall(path: str, native: bool) -> Known | None:
    """None where the file has to be opened with all care, which also says what is wrong with it."""
    status = _status_at_rest(path)
    if status is None or handles.is_any_written():
        return None
    recent, file = _RECENT.get(), File.from_status(path, status)
    known = recent.pop((path, native), None)
    if known and (known.file, known.changed_ns) != (file, status.st_ctime_ns):
        known.clear()
        known = None
    if known is None and not _is_settled(status):
        return None
    recent[path, native] = known = known or Known(file, status.st_ctime_ns)
    if not known.size:
        known.grow(0)
    return known
