"""The numbered files of a dataset, and the descriptors through which this process reads them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import FormatError, changed, damaged, where
from ..layout.file import File
from . import limits
from .fork import Lazy, lazy
from .names import Names


def explain_fault(fault: _core.Fault, place: str) -> OSError:
    """The public error for a failure in the core."""
    kind, detail, code = fault.args[:3]
    if kind == 0:
        return OSError(
            code,
            f"{place} cannot be read: {detail} failed with {os.strerror(code)!r}. "
            "Check the disk or mount, the file's permissions, and `ulimit -n`.",
        )
    if kind == 4:
        return FormatError(f"{place} {detail}")
    if kind == 1:
        return changed(place, detail)
    return damaged(place, f"it is truncated, with {detail}" if kind == 2 else detail)


def open_for_reading(path: str) -> int:
    """It does not wait for a pipe, but it does for a file on which a file server holds a lease."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except BlockingIOError:
        return os.open(path, os.O_RDONLY)
    os.set_blocking(descriptor, True)  # or else Lustre's reads can fail with EAGAIN
    return descriptor


class FileSet(Lazy):
    """Numbered files, with descriptors that belong to the calling process."""

    def __init__(self, paths: Names, identities: NDArray[np.int64]) -> None:
        self.paths = paths
        self.identities = identities
        self.copies: dict[int, File] = {}  # the staged ones, which are read in place of their files

    @classmethod
    def of(cls, files: Sequence[File]) -> FileSet:
        identities = np.array([file[1:] for file in files], np.int64).reshape(-1, 3)
        return cls(Names.of(file.path for file in files), identities)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> File:
        return File(self.paths[number], *self.identities[number].tolist())

    @lazy
    def first(self) -> File:
        return self[0]

    @lazy
    def core(self) -> _core.Files:
        _core.allow_mapping(limits.may_map())
        core = _core.Files([os.fsencode(path) for path in self.paths], self.identities)
        for number, copy in list(self.copies.items()):
            core.redirect(number, os.fsencode(copy.path), *copy[1:])
        return core

    def redirect(self, number: int, copy: File) -> None:
        self.copies[number] = copy  # first, so that a descriptor of the copy is known for one
        self.core.redirect(number, os.fsencode(copy.path), *copy[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "copies": self.copies.copy()}  # a thread may add to it

    @contextlib.contextmanager
    def explaining(self, number: int, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except _core.Fault as fault:
            raise explain_fault(fault, where(self.paths[number], key)) from None

    def hold(self, most: int = 8) -> None:
        """Opens the first few files now, so that they stay readable if they are replaced."""
        for number in range(min(len(self), most)):
            with self.explaining(number):
                self.core.check(number)

    @contextlib.contextmanager
    def descriptor(self, number: int, key: str | None = None) -> Iterator[int]:
        """Lends a descriptor. If the file has changed, that is raised in place of other errors."""
        with self.explaining(number, key):
            descriptor = self.core.duplicate(number)
        try:
            yield descriptor
        finally:
            try:
                copy = self.copies.get(number)
                if copy is None or copy.difference(descriptor):
                    self[number].check(descriptor, key)
            finally:
                os.close(descriptor)
