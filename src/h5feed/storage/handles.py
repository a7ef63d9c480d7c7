"""Opens HDF5 files with h5py, and keeps the few handles that this process uses again.

A handle that is kept is opened apart from the user's own h5py, so it never stops the user from
reading the file, with any flags. It holds a read lock only once arrays have been read through it.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import functools
import os
import re
import weakref
from collections import OrderedDict
from typing import Any

import h5py
from h5py import h5f

from .. import _core
from ..errors import damaged, is_interrupt, unreadable, where
from ..layout.file import File
from ..layout.url import Url
from . import limits
from .fork import PerProcess, import_late
from .names import encode
from .remote.objects import remote_of
from .remote.stream import RemoteStream
from .store import Store

# What h5py raises when HDF5 fails.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

OPEN_FOR_WRITING = "this process has its file open for writing"

_MOST_FILES = 32
_MOST_SOURCES = 1024
_MOST_DATASETS = 16  # for each file; every open dataset has a chunk cache of its own
_CACHE_SLOTS = 100_003  # a prime, as two chunks that fall into one slot evict each other
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # 524: the kernel's ENOTSUPP
_LOCKING = "HDF5_USE_FILE_LOCKING"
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
    """If descriptors ran out, or one went stale, closes some. Returns whether to try again."""
    if (code := _errno(error)) not in (errno.EMFILE, errno.ENFILE, errno.ESTALE):
        return False
    handles = _HANDLES.get()
    had_handles = bool(handles)
    handles.clear()
    return (code != errno.ESTALE and _core.shrink_descriptors()) or had_handles


def open_stream(stream: RemoteStream) -> h5py.File:
    """The caller must check the stream once it has read, and keep HDF5 from other files."""
    try:
        return h5py.File(stream, "r")
    except H5PY_ERRORS as error:
        raise explain_failure(error, where(stream.file.path)) from error
    finally:
        stream.check()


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
                failure = explain_failure(error, where(path))
                if isinstance(failure, BlockingIOError) and _is_written_here(path):
                    failure = BlockingIOError(
                        errno.EAGAIN,
                        f"{where(path)} is locked: this process has it open for writing, through "
                        "a library such as pandas, PyTables or netCDF4. Close it there first.",
                    )
                raise failure from error


def is_any_written() -> bool:
    """Whether this process has any file open for writing in h5py."""
    return any(each.get_intent() & h5f.ACC_RDWR for each in h5f.get_obj_ids(types=h5f.OBJ_FILE))


def _is_written_here(path: str) -> bool:
    def writes(descriptor: int) -> bool:
        try:
            same = os.path.samestat(os.fstat(descriptor), os.stat(path))
            return same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        except OSError:
            return False

    return os.path.isdir("/dev/fd") and any(map(writes, map(int, os.listdir("/dev/fd"))))


@functools.cache
def _access_apart() -> Any:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fapl_log(b"", 0, 0)
    access.set_file_locking(False, True)
    # After a read has failed, HDF5 would serve later ones from this buffer, which it never filled.
    access.set_sieve_buf_size(0)
    return access


def _open_apart(file: File) -> h5py.File | None:
    """HDF5 shares an open file only within one driver, and with nothing to log, its logging driver
    is a copy of the plain one. Returns None on any failure, which `open_hdf5` then explains."""
    _forget_earlier_version(file)
    try:
        return h5py.File(h5f.open(os.fsencode(file.path), h5f.ACC_RDONLY, _access_apart()))
    except H5PY_ERRORS as error:
        if is_interrupt(error):
            raise
        return None


def _forget_earlier_version(file: File) -> None:
    """While a file is open, HDF5 would answer from what it has cached of the old content."""
    versions = _VERSIONS.get()
    if versions.setdefault(file.inode, file[2:]) != file[2:]:
        _HANDLES.get().clear()
        versions[file.inode] = file[2:]


def require_spare_descriptor() -> None:
    """HDF5 takes a source that it cannot open for a missing one, and keeps the others open. So if
    it ran out of descriptors, there is still none to spare."""
    os.close(os.open(os.devnull, os.O_RDONLY))


def most_sources() -> int:
    """How many sources of virtual datasets HDF5 may keep open."""
    return max(min(limits.most_descriptors() * 3 // 8, _MOST_SOURCES), 1)


class Handle:
    """An open file. Dropping the last reference closes it, so no thread loses it in mid-read."""

    def __init__(self, file: File, key: str | None, written: bool) -> None:
        """`written` says that the user has it open for writing, and so it must be shared."""
        load_plugins()
        self.file = file
        file.check(key=key)
        url = file.path if isinstance(file.path, Url) else None
        self._stream = None if url is None else RemoteStream(remote_of(url), keeps=False)
        apart = None if written or url else _open_apart(file)
        try:
            if self._stream is None:
                self.root = open_hdf5(file.path) if apart is None else apart
            else:
                self.root = open_stream(self._stream)
        except OSError:
            file.check(key=key)  # a change since the check above looks like damage to HDF5
            raise
        self.apart = apart is not None
        self.lookups: Any = None  # whatever indexing wants to keep along with the file
        root = self.root.id
        self.descriptor = int(root.get_vfd_handle()) if self.apart else descriptor_of(root)
        self._datasets: dict[str, h5py.Dataset] = {}
        self._sources: dict[File, Any] = {}
        self._lock: int | None = None
        self._locked = not self.apart or os.environ.get(_LOCKING) in ("FALSE", "0")
        self.check(key)

    def lock(self, key: str) -> None:
        """Takes the read lock that HDF5 would, and checks that the file is unchanged."""
        self.check(key)
        if self._locked:
            return
        try:
            if (
                self._lock is None
            ):  # HDF5's descriptor may be shared with a handle that lasts longer
                self._lock = os.open(self.file.path, os.O_RDONLY | os.O_CLOEXEC)
                weakref.finalize(self, os.close, self._lock)
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (*_NO_LOCKS, errno.ENOENT):
                raise
        self._locked = True

    def open_sources(self, files: list[File], key: str) -> None:
        """Opens the sources of a virtual dataset as HDF5 is about to, which would hide a failure.

        HDF5 closes them only along with the dataset, so when there are too many, all start anew.
        """
        new = [file for file in files if file not in self._sources]
        handles = [self, *(each for each in list(_HANDLES.get().values()) if each is not self)]
        if new and len(new) + sum(len(each._sources) for each in handles) > most_sources():
            for each in handles:
                each._datasets, each._sources = {}, {}
            new = files
        access, intent = self.root.id.get_access_plist(), self.root.id.get_intent()
        for file in new:
            _forget_earlier_version(file)
            try:
                opened = h5py.h5f.open(
                    os.fsencode(file.path), intent & h5py.h5f.ACC_SWMR_READ, access
                )
            except H5PY_ERRORS as error:
                raise explain_failure(error, where(file.path, key)) from error
            # If the virtual file is writable, HDF5 opens its sources so too, which ours would stop.
            self._sources[file] = None if intent & h5py.h5f.ACC_RDWR else opened

    def check(self, key: str | None) -> None:
        if self._stream is not None:
            self._stream.check()
        self.file.check(self.descriptor, key)

    def dataset(self, key: str, folder: str, cache_bytes: int = 0) -> h5py.Dataset:
        """`cache_bytes` enlarges HDF5's chunk cache, if this opens the dataset."""
        if folder:
            return self._from_folder(key, folder)
        dataset = self._datasets.get(key)
        if dataset is None:
            if len(self._datasets) >= _MOST_DATASETS:
                self._datasets = {}
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            if cache_bytes > access.get_chunk_cache()[1]:
                access.set_chunk_cache(_CACHE_SLOTS, cache_bytes, 0)
            found = h5py.h5d.open(self.root.id, encode(key), access)
            dataset = self._datasets[key] = h5py.Dataset(found, readonly=self.root.mode == "r")
        return dataset

    def _from_folder(self, key: str, folder: str) -> h5py.Dataset:
        # Never kept: while it is open, HDF5 refuses the same dataset to the user's own h5py.
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        if os.getcwd() != folder:
            access.set_efile_prefix(os.fsencode(folder))
            access.set_virtual_prefix(os.fsencode(folder))
        return h5py.Dataset(h5py.h5d.open(self.root.id, encode(key), access))


def descriptor_of(file: Any) -> int | None:
    """The descriptor behind an HDF5 file ID, if a plain driver has it open."""
    plain = file.get_access_plist().get_driver() in (h5py.h5fd.SEC2, h5py.h5fd.LOG)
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
# The size and modification time with which each inode was last opened.
_VERSIONS: PerProcess[dict[int, tuple[Any, ...]]] = PerProcess(lambda known: dict(known or {}))
_OWNERS: weakref.WeakSet[Store] = weakref.WeakSet()


def handle_for(
    files: Store, number: int, key: str | None, written: bool = False, copy: File | None = None
) -> Handle:
    """With `copy`, it opens that staged copy of the file."""
    handles = _HANDLES.get()
    name = (id(files), ~number if copy else number)
    handle = handles.pop(name, None)
    if handle is None or (written and handle.apart):
        if files not in _OWNERS:
            _OWNERS.add(files)
            weakref.finalize(files, _release, id(files))
        with contextlib.suppress(KeyError):  # another thread emptied it
            while len(handles) >= min(_MOST_FILES, max(limits.most_descriptors() // 8, 1)):
                handles.popitem(last=False)
        handle = Handle(copy or files[number], key, written)
    handles[name] = handle
    return handle


@atexit.register
def _close_all() -> None:
    """HDF5 would call a remote file's Python object after Python has ended."""
    _HANDLES.get().clear()


def forget(files: Store) -> None:
    _release(id(files))


def _release(owner: int) -> None:
    handles = _HANDLES.get()
    for name in list(handles):
        if name[0] == owner:
            handles.pop(name, None)


def close(files: Store) -> None:
    """Lets go of the files' descriptors and locks. They reopen on demand."""
    forget(files)
    files.core.close()
