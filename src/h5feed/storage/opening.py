"""Opens a file while it is being indexed."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..errors import FormatError, where
from ..layout.file import File
from ..layout.url import Url
from . import handles
from .remote.objects import remote_of
from .remote.stream import RemoteStream


class OpenFile(NamedTuple):
    file: File  # as it is now
    read: Callable[[int, int], bytes]  # takes an offset and a size, as `ReadAt` does
    stream: Any  # a binary file object
    descriptor: int | None

    def check(self, file: File) -> None:
        """Raises unless all that was read is of this version of the file."""
        if isinstance(self.stream, RemoteStream):
            self.stream.check()
        file.check(self.descriptor)


def read_at(descriptor: int, offset: int, size: int) -> bytes:
    return os.pread(descriptor, size, offset)


def open_for_reading(path: str) -> int:
    """It does not wait for a pipe, but it does for a file on which a file server holds a lease."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except BlockingIOError:
        return os.open(path, os.O_RDONLY)
    os.set_blocking(descriptor, True)  # or else Lustre's reads can fail with EAGAIN
    return descriptor


@contextlib.contextmanager
def open_file(path: str) -> Iterator[OpenFile]:
    if isinstance(path, Url):
        remote = RemoteStream(remote_of(path))
        yield OpenFile(remote.file, remote.read_at, remote, None)
        return
    while True:
        try:
            descriptor = open_for_reading(path)
            break
        except OSError as error:
            if not handles.make_room(error):
                denied = error.errno in (errno.EACCES, errno.EPERM)
                remedy = "Ask its owner for read access" if denied else "Check the path"
                message = f"{where(path)} cannot be opened: {error.strerror}. {remedy}."
                raise OSError(error.errno, message) from None
    try:
        status = os.fstat(descriptor)
        mode = status.st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(
                errno.EISDIR, f"{where(path)} is a directory. Name a file in it."
            )
        if not stat.S_ISREG(mode):
            raise FormatError(f"{where(path)} is a pipe or device. Save its data to a file first.")
        with open(descriptor, "rb", closefd=False) as stream:
            read = functools.partial(read_at, descriptor)
            yield OpenFile(File.from_status(path, status), read, stream, descriptor)
    finally:
        os.close(descriptor)
