"""A store is the numbered files of a dataset. The rest of h5feed knows them by their numbers.

It alone holds their paths and identities, reads their bytes, and knows how they are best read.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import FileChangedError, FormatError, changed, damaged, where
from ..layout.file import File
from ..layout.url import Url
from . import limits
from .fork import Lazy, lazy
from .names import Names
from .remote import failures
from .remote.objects import RemoteObject, remote_of
from .waiting import map_requests


class Store(Lazy):
    """Numbered files, with descriptors that belong to the calling process."""

    def __init__(self, paths: Names, identities: NDArray[np.int64], urls: dict[int, Url]) -> None:
        self.paths = paths
        self.urls = urls  # of the remote files, with the secrets that `paths` lacks
        self.identities = identities
        self.copies: dict[int, File] = {}  # the staged ones, which are read in place of their files

    @classmethod
    def of(cls, files: Sequence[File]) -> Store:
        identities = np.array([file[1:] for file in files], np.int64).reshape(-1, 3)
        urls = {n: file.path for n, file in enumerate(files) if isinstance(file.path, Url)}
        return cls(Names.of(file.path for file in files), identities, urls)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> File:
        return File(self.urls.get(number) or self.paths[number], *self.identities[number].tolist())

    @lazy
    def first(self) -> File:
        return self[0]

    @lazy
    def core(self) -> _core.Store:
        _core.allow_mapping(limits.may_map())
        urls = map(self.urls.get, range(len(self) if self.urls else 0))
        remotes = [remote_of(url).core if url else None for url in urls]
        core = _core.Store([os.fsencode(path) for path in self.paths], self.identities, remotes)
        for number, copy in list(self.copies.items()):
            core.redirect(number, os.fsencode(copy.path), *copy[1:])
        return core

    def redirect(self, number: int, copy: File) -> None:
        self.copies[number] = copy  # first, so that a descriptor of the copy is known for one
        self.core.redirect(number, os.fsencode(copy.path), *copy[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "copies": self.copies.copy()}  # a thread may add to it

    def explain(self, fault: _core.Fault, number: int, place: str) -> OSError:
        """The public error for a failure in the core."""
        kind, detail, code = fault.args[:3]
        if kind == 0:
            return OSError(
                code,
                f"{place} cannot be read: {detail} failed with {os.strerror(code)!r}. "
                "Check the disk or mount, the file's permissions, and `ulimit -n`.",
            )
        if kind == 6:
            return failures.explain(self.urls[number], place, code, detail)
        if kind == 4:
            return FormatError(f"{place} {detail}")
        if kind == 5:
            return FileChangedError(
                f"{where(self.copies[number].path)}, the staged copy of {place}, changed while it "
                "was in use. It will not be read again. Keep other programs out of the staging "
                "folder, and go on or start again."
            )
        if kind == 1:
            return changed(place, detail)
        return damaged(place, f"it is truncated, with {detail}" if kind == 2 else detail)

    @contextlib.contextmanager
    def explaining(self, number: int, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except _core.Fault as fault:
            raise self.explain(fault, number, where(self.paths[number], key)) from None

    def hold(self, most: int = 8) -> None:
        """Opens the first few files now, so that they stay readable if they are replaced."""
        for number in range(min(len(self), most)):
            with self.explaining(number):
                self.core.check(number)

    def check_all(self) -> None:
        """Raises unless every name still leads to the file that was indexed."""
        map_requests(lambda number: self[number].check(), range(len(self)))
        remotes = [remote_of(url) for n, url in self.urls.items() if n not in self.copies]
        map_requests(RemoteObject.check, remotes)

    def read(self, number: int, key: str | None, offset: int, size: int) -> bytes:
        """It is cut off at the end of the file, and raises if the file has changed."""
        size = max(min(size, self.identities.item(number, 1) - offset), 0)
        with self.explaining(number, key):
            return self.core.read(number, offset, size)

    def is_on_local_disk(self) -> bool:
        """Whether direct reads are a gain. It goes by the first file, or else by its staged
        copy."""
        path = self.copies.get(0, self.first).path
        return not isinstance(path, Url) and _core.is_on_local_disk(os.fsencode(path))
