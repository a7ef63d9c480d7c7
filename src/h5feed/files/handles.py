"""Opens HDF5 files with h5py, and keeps the few handles that this process's fallback reads use."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import weakref
from collections import OrderedDict
from typing import Any

import h5py

from .. import _core
from ..errors import damaged, is_interrupt, unreadable, where
from ..layout.file import File
from . import limits
from .fileset import FileSet
from .fork import PerProcess, import_late
from .names import encode

# What h5py raises when HDF5 fails.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

_MOST_FILES = 32
_MOST_DATASETS = 16  # for each file; every open dataset has a chunk cache of its own
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # 524: the kernel's ENOTSUPP
_LOCK_FLAGS = (None, False, True, "best-effort")


@functools.cache
def load_plugins() -> None:
    """Importing hdf5plugin registers its filters. A spawned worker has to do so itself."""
    with contextlib.suppress(ImportError):
        import_late("hdf5plugin")


def _errno(error: Exception) -> int | None:
    found = re.search(r"errno = (\d+)", str(error))
    return int(found[1]) if found else getattr(error, "errno", None)


def explain_failure(error: Exception, place: str) -> Exception:
    """The public error for a failure in h5py."""
    if is_interrupt(error):
        return error
    code = _errno(error)
    if code == errno.EAGAIN or "already open for write" in str(error):
        return BlockingIOError(
            errno.EAGAIN,
            f"{place} is locked: another process has it open for writing. Let the writer close "
            "it. If the writer crashed, run `h5clear -s` on the file.",
        )
    if code:
        return OSError(
            code,
            f"{place} cannot be read: {os.strerror(code)}. "
            "Check the disk or mount, the file's permissions, and `ulimit -n`.",
        )
    if "external raw data file" in str(error):
        problem = "the file that stores its data is missing. HDF5 looks from the working directory"
        return unreadable(place, problem)
    return damaged(place, f"HDF5 says: {error}")


def make_room(error: Exception) -> bool:
    """If the error is a lack of descriptors, closes some. Returns whether to try again."""
    if _errno(error) not in (errno.EMFILE, errno.ENFILE):
        return False
    handles = _HANDLES.get()
    had_handles = bool(handles)
    handles.clear()
    return _core.shrink_descriptors() or had_handles


def open_hdf5(path: str) -> h5py.File:
    """Opens with default locking, unless this process holds the file otherwise or cannot lock."""
    untried = [{"locking": flag, "swmr": swmr} for swmr in (False, True) for flag in _LOCK_FLAGS]
    while True:
        try:
            return h5py.File(path, "r", **untried[0])
        except H5PY_ERRORS as error:
            if make_room(error):
                continue
            mismatch = "don't match" in str(error) or "flag not the same" in str(error)
            del untried[0]
            if not untried or not (mismatch or _errno(error) in _NO_LOCKS):
                raise explain_failure(error, where(path)) from error


class Handle:
    """An open file. Dropping the last reference closes it, so no thread loses it in mid-read."""

    def __init__(self, file: File, key: str) -> None:
        load_plugins()
        self.file = file
        file.check(key=key)
        try:
            self._root = open_hdf5(file.path)
        except OSError:
            file.check(key=key)  # a change since the check above looks like damage to HDF5
            raise
        self._descriptor = descriptor_of(self._root.id)
        self._datasets: dict[str, h5py.Dataset] = {}
        self.check(key)

    def check(self, key: str) -> None:
        self.file.check(self._descriptor, key)

    def dataset(self, key: str, folder: str) -> h5py.Dataset:
        if folder:
            return self._from_folder(key, folder)
        dataset = self._datasets.get(key)
        if dataset is None:
            if len(self._datasets) >= _MOST_DATASETS:
                self._datasets = {}
            found = h5py.h5d.open(self._root.id, encode(key))
            dataset = self._datasets[key] = h5py.Dataset(found, readonly=self._root.mode == "r")
        return dataset

    def _from_folder(self, key: str, folder: str) -> h5py.Dataset:
        # Never kept: while it is open, HDF5 refuses the same dataset to the user's own h5py.
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if os.getcwd() != folder:
            access.set_efile_prefix(os.fsencode(folder))
            access.set_virtual_prefix(os.fsencode(folder))
        return h5py.Dataset(h5py.h5d.open(self._root.id, encode(key), access))


def descriptor_of(file: Any) -> int | None:
    """The descriptor behind an HDF5 file ID, if the plain driver has it open."""
    plain = file.get_access_plist().get_driver() == h5py.h5fd.SEC2
    return int(file.get_vfd_handle()) if plain else None


_Handles = OrderedDict[tuple[int, int], Handle]


def _after_fork(inherited: _Handles | None) -> _Handles:
    # While an inherited handle lives, HDF5 hands out its state in place of a new one. So they all
    # go, except those that are the last way to reach a replaced or deleted file.
    kept = OrderedDict(item for item in (inherited or {}).items() if item[1].file.difference())
    if inherited:
        inherited.clear()
    return kept


_HANDLES = PerProcess(_after_fork)
_OWNERS: weakref.WeakSet[FileSet] = weakref.WeakSet()


def handle_for(files: FileSet, number: int, key: str) -> Handle:
    handles = _HANDLES.get()
    name = (id(files), number)
    handle = handles.pop(name, None)
    if handle is None:
        if files not in _OWNERS:
            _OWNERS.add(files)
            weakref.finalize(files, _release, id(files))
        with contextlib.suppress(KeyError):  # another thread emptied it
            while len(handles) >= min(_MOST_FILES, max(limits.most_descriptors() // 8, 1)):
                handles.popitem(last=False)
        handle = Handle(files[number], key)
    handles[name] = handle
    return handle


def _release(owner: int) -> None:
    handles = _HANDLES.get()
    for name in list(handles):
        if name[0] == owner:
            handles.pop(name, None)


def close(files: FileSet) -> None:
    """Lets go of the files' descriptors and locks. They reopen on demand."""
    _release(id(files))
    files.core.close()
