"""The numbered files of a dataset, and the descriptors through which this process reads them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import changed, damaged, where
from ..layout.file import File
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
    if kind == 1:
        return changed(place, detail)
    return damaged(place, f"it is truncated, with {detail}" if kind == 2 else detail)


class FileSet(Lazy):
    """Numbered files, with descriptors that belong to the calling process."""

    def __init__(self, paths: Names, identities: NDArray[np.int64]) -> None:
        self.paths = paths
        self.identities = identities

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
        return _core.Files([os.fsencode(path) for path in self.paths], self.identities)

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
                self[number].check(descriptor, key)
            finally:
                os.close(descriptor)
