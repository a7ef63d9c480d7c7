"""The copies of data files in a staging folder, and how one is made.

A copy is named after its source's path, size and modification time, so that it can only ever be
taken for that version of that file. It grows under another name, which its writer holds a lock
on, and is renamed once it is whole. The system drops that lock when the writer dies, and the next
job goes on from where it stopped.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import UrlUnreachable, damaged, where
from ..layout.file import File
from ..layout.url import Url
from .opening import open_for_reading
from .remote.objects import remote_of
from .threads import on_threads

SUBFOLDER = "h5feed-stage-1"  # the number is that of the format
# A source, a version of it, and what kind of file this is.
_OWN_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})\.(copy|[0-9a-f]{16}\.partial)")
_TWO_SECONDS = 2_000_000_000
_DAY = 24 * 3600
_BLOCK = 4 << 20
_BLOCKS_IN_FLIGHT = 4


def _digest(length: int, *parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]


@functools.cache
def _boot() -> str:
    """After a crash, the end of a partial copy may be garbage. So each boot has its own."""
    try:
        return _digest(16, Path("/proc/sys/kernel/random/boot_id").read_text())
    except OSError:
        return _digest(16, uuid.uuid4())


def own_files(folder: str) -> dict[str, list[str]]:
    """The names of the copies in a folder, whole or partial, by the part that names the source."""
    found: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for match in filter(None, map(_OWN_NAME.fullmatch, os.listdir(folder))):
            found.setdefault(match[1], []).append(match[0])
    return found


def _age(path: str) -> float:
    try:
        return time.time() - os.lstat(path).st_ctime
    except OSError:
        return 0


def size_of(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0


class Copy(NamedTuple):
    """The place for the copy of one file."""

    source: File
    folder: str
    stem: str  # the same for every version of the source
    version: str
    # When the source last changed. A copy from before then may be of other data with the same size
    # and modification time, as `cp -p` leaves.
    changed_ns: int

    @classmethod
    def of(cls, source: File, folder: str, with_inode: bool, changed_ns: int) -> Copy:
        # Each user has copies of their own, since nobody else's can be trusted.
        name = remote_of(source.path).target if isinstance(source.path, Url) else source.path
        stem = _digest(32, os.getuid(), os.fsencode(name))
        version = _digest(16, source.size, source.mtime_ns, source.inode if with_inode else 0)
        return cls(source, folder, stem, version, changed_ns)

    @property
    def path(self) -> str:
        return os.path.join(self.folder, f"{self.stem}-{self.version}.copy")

    @property
    def partial(self) -> str:
        return os.path.join(self.folder, f"{self.stem}-{self.version}.{_boot()}.partial")

    @property
    def _stamp(self) -> int:
        """The modification time of an untouched copy. Every file system can hold even seconds."""
        return min(max(self.source.mtime_ns // _TWO_SECONDS, 1), 2**30 - 1) * _TWO_SECONDS

    def whole(self) -> File | None:
        try:
            status = os.lstat(self.path)
        except OSError:
            return None
        ours = stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid()
        intact = (status.st_size, status.st_mtime_ns) == (self.source.size, self._stamp)
        current = status.st_ctime_ns >= self.changed_ns
        return File.from_status(self.path, status) if ours and intact and current else None

    def leftovers(self, own: dict[str, list[str]]) -> list[str]:
        """The copies of other versions, and those that were not finished before a reboot."""
        paths = (os.path.join(self.folder, name) for name in own.get(self.stem, ()))
        others = [path for path in paths if path not in (self.path, self.partial)]
        if isinstance(url := self.source.path, Url) and not remote_of(url).has_version:
            # Each dataset then has a copy of its own, and the others may be in use.
            return [path for path in others if _age(path) > _DAY]
        return others

    def make(self, leftovers: list[str]) -> File | None:
        """None if another process is at it. No two threads of one process may call it at a time."""
        descriptor = os.open(self.partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            try:
                # Unlike `flock`, this lock does not pass to forked workers, which may outlive us.
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(descriptor), os.stat(self.partial)):
                    return self.whole()
            except (BlockingIOError, PermissionError, FileNotFoundError):
                return self.whole()
            try:
                if not self.whole():
                    self._fill(descriptor, leftovers)
                    os.rename(self.partial, self.path)
                    return self._replace(changed_ns=0).whole()  # whatever this disk's clock says
            except OSError as error:
                if not isinstance(error, UrlUnreachable):  # after which it can go on
                    _remove(self.partial)
                raise
            _remove(self.partial)
            return self.whole()
        finally:
            os.close(descriptor)

    def _fill(self, descriptor: int, leftovers: list[str]) -> None:
        status = os.fstat(descriptor)
        with self._reading() as read:  # first, so that a job with an old index removes nothing
            for path in (*leftovers, self.path):
                _remove(path)
            if status.st_uid != os.getuid() or status.st_size > self.source.size:
                raise FileExistsError(
                    f"{where(self.partial)} was not written by this user's h5feed"
                )
            if isinstance(url := self.source.path, Url) and not remote_of(url).has_ranges:
                remote_of(url).download(descriptor)
            else:
                with open(descriptor, "r+b", closefd=False) as out:
                    is_current = status.st_ctime_ns >= self.changed_ns
                    starts = range(
                        out.seek(status.st_size if is_current else out.truncate(0)),
                        self.source.size,
                        _BLOCK,
                    )
                    step = _BLOCKS_IN_FLIGHT * (4 if isinstance(url, Url) else 1)
                    for i in range(0, len(starts), step):
                        out.writelines(read(starts[i : i + step]))
        os.utime(descriptor, ns=(time.time_ns(), self._stamp))
        os.fsync(descriptor)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Callable[[range], list[bytes]]]:
        """Gives a function that reads the source's blocks at some offsets, all at once."""
        file = self.source
        if isinstance(file.path, Url):
            remote = remote_of(file.path)
            yield lambda starts: remote.read([(at, min(_BLOCK, file.size - at)) for at in starts])
            return
        source = open_for_reading(file.path)
        try:
            file.check(source)
            yield lambda some: on_threads(functools.partial(self._block, source), some, len(some))
            file.check(source)
        finally:
            os.close(source)

    def _block(self, source: int, start: int) -> bytes:
        data, size = b"", min(_BLOCK, self.source.size - start)
        while len(data) < size:
            if not (more := os.pread(source, size - len(data), start + len(data))):
                raise damaged(where(self.source.path), "it is truncated")
            data += more
        return data


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
