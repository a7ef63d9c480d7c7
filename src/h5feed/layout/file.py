"""A file as it was when it was indexed, which is the only version that a layout is valid for."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _core
from ..errors import changed, where
from .url import Options, Url, without_secrets


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def absolute(path: str | bytes | os.PathLike[Any]) -> str:
    """The path, made to mean the same after a change of directory. A URL becomes a `Url`."""
    name = os.fsdecode(path)
    if ":" in name and isinstance(url := without_secrets(name), Url):
        return url
    if name.startswith("~") and not os.path.lexists(name):
        name = os.path.expanduser(name)
    if ".." in name.split(os.sep):  # after a symbolic link, ".." is not the folder before it
        return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))
    return os.path.abspath(name)


def keeps_inodes(path: str) -> bool:
    """False on a FUSE mount, for example, which may number an untouched file anew at any time."""
    return isinstance(path, Url) or _core.keeps_inodes(os.fsencode(path))


class File(NamedTuple):
    """A file as it was when indexed. Device numbers are left out: they differ between nodes.

    For a remote file, the path is a `Url`, the inode is a digest of its address and its ETag, and
    the time is 0.
    """

    path: str
    inode: int
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: str, descriptor: int | None = None) -> File:
        return cls.from_status(path, os.stat(path if descriptor is None else descriptor))

    @classmethod
    def from_status(cls, path: str, status: os.stat_result) -> File:
        return cls(path, _wrapped(status.st_ino), status.st_size, _wrapped(status.st_mtime_ns))

    def difference(self, descriptor: int | None = None) -> str | None:
        """How the file behind the descriptor, or else behind the path, differs by now."""
        if isinstance(self.path, Url):
            return None  # the core compares each of the server's replies instead
        try:
            now = File.of(self.path, descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return "it was deleted or moved"
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return "it was deleted or replaced" if descriptor is None else self.difference()
        if now.inode != self.inode and keeps_inodes(self.path):
            return "it was replaced"
        if now[2:] == self[2:]:
            return None
        if now.size != self.size:
            return f"its size went from {self.size} to {now.size} bytes"
        return "it was modified"

    def check(self, descriptor: int | None = None, key: str | None = None) -> None:
        if cause := self.difference(descriptor):
            raise changed(where(self.path, key), cause)


def local_path(path: str | os.PathLike[Any], argument: str) -> str:
    """Like `absolute`, for a place that h5feed writes to."""
    if isinstance(found := absolute(path), Url):
        raise ValueError(f"{argument} must be on a local disk, and {where(found)} is a URL.")
    return found


def named(path: str | bytes | os.PathLike[Any], options: Options) -> str:
    """Like `absolute`. A URL gets the `storage_options`, and is not yet tied to a version."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"`storage_options` is a dict, not a {type(options).__name__}.")
    found = absolute(path)
    return Url(found.whole, options or found.options) if isinstance(found, Url) else found
