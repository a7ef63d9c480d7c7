"""Opens a file as the format that its content shows, or says what it is instead."""

from __future__ import annotations

import contextlib
import enum
import errno
import traceback
import zipfile
from collections.abc import Iterator

from ..errors import FormatError, where
from ..layout.file import File
from ..storage import handles
from ..storage.opening import OpenFile, open_file
from ..storage.remote.stream import RemoteStream
from ..storage.store import Store
from . import npy, npz
from .hdf5 import source as hdf5
from .hdf5.hints import SIGNATURE as _HDF5_SIGNATURE
from .hdf5.references import Addresses
from .hdf5.remote import open_remote
from .source import Source

_SUFFIXES: tuple[str, ...] = (
    ".h5",
    ".hdf5",
    ".hdf",
    ".he5",
    ".h5ad",
    ".h5mu",
    ".loom",
    ".nc",
    ".nc4",
    ".mat",
)
_SUFFIXES += (".nwb", ".nxs", ".npz", ".npy")
_COMPRESSED = tuple(each + end for each in _SUFFIXES for end in (".gz", ".bz2", ".xz", ".zst"))
# How the older forms of these formats start, and then the pointers to files not yet fetched.
_OLD_FORMATS = (
    b"MATLAB 5.0",
    b"MATLAB 7.3",
    b"CDF\x01",
    b"CDF\x02",
    b"CDF\x05",
    b"\x0e\x03\x13\x01",
)
_POINTERS = (b"version https://git-lfs", b"/annex/objects/")
_FEW_OPENINGS = 8
_LOOKALIKES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the data. Run `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer, not the data. Run `git annex get`"),
    (b"\x1f\x8b", "compressed with gzip as a whole. Unpack it with `gunzip < old > new`"),
    ((b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "compressed as a whole. Decompress it first"),
    (b"MATLAB 7.3", "a truncated MATLAB 7.3 file. Download it again"),
    (
        b"MATLAB",
        "a MATLAB file older than version 7.3. In MATLAB, convert it with "
        "`load old.mat; save -v7.3 new.mat`",
    ),
    (
        (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
        "a netCDF-3 file, which is not HDF5. Convert it with `nccopy -k nc4 old.nc new.nc`",
    ),
    (b"\x0e\x03\x13\x01", "an HDF4 file. Convert it with `h4toh5`"),
    ((b"<!DOCTYPE", b"<!doctype", b"<html", b"<?xml"), "a web page, not data. Download it again"),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle. Save it with `np.savez`"),
)


def _describe(start: bytes) -> str:
    if not start:
        return "empty (0 bytes). Download or write it again"
    if not start.strip(b"\0") or _HDF5_SIGNATURE.startswith(start):
        return "not an HDF5, npz or npy file, and looks like an unfinished download. Fetch it again"
    found = (what for prefix, what in _LOOKALIKES if start.startswith(prefix))
    return next(found, "not an HDF5, npz or npy file. Check the path, or convert the file")


def _format(opened: OpenFile) -> str:
    file = opened.file
    try:
        start = opened.read(0, 64)
        if start.startswith(npy.MAGIC):
            return "npy"
        if start.startswith(_HDF5_SIGNATURE):
            return "hdf5"
        zipped = zipfile.is_zipfile(opened.stream)
        if zipped and start.startswith(b"PK"):
            return "npz"
        # HDF5 starts after a user block, whose size is a power of two.
        offsets = (1 << power for power in range(9, file.size.bit_length()))
        if any(opened.read(offset, 8) == _HDF5_SIGNATURE for offset in offsets):
            return "hdf5"
    except OSError as error:
        opened.check(file)
        raise OSError(error.errno, f"{where(file.path)} cannot be read: {error.strerror}") from None
    if zipped or start.startswith(b"PK\3\4"):
        return "npz"
    raise FormatError(f"{where(file.path)} is {_describe(start)}.")


def _is_from_h5py(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "h5py"


class Container:
    """A file that can be indexed many times. It holds no lock in between."""

    def __init__(self, path: str, native: bool = True) -> None:
        self.path = path
        self.native = native
        self.file: File | None = None
        self.format = ""
        self.files: Store | None = None  # if it is set, a handle may be kept in its name
        self._directory: npz.Directory | None = None
        self._addresses = Addresses()
        self._openings = 0

    def keep_open(self, files: Store) -> None:
        """For an HDF5 file that nobody is writing to. Even its first lookups then share a
        handle."""
        self.files, self.file, self.format = files, files.first, "hdf5"
        self._openings = _FEW_OPENINGS

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_directory": None, "_addresses": Addresses()}

    def open(self, afresh: bool = False) -> contextlib.AbstractContextManager[Source]:
        """In a large group, opening an HDF5 file takes far longer than a lookup. So a file that is
        opened often is kept open."""
        self._openings += 1
        if self.files and self.format == "hdf5" and self._openings > _FEW_OPENINGS and not afresh:
            self.files.first.check()
            handle = handles.handle_for(self.files, 0, None)
            if handle.apart:
                return hdf5.KeptSource(handle, self.native, self._addresses)
            handles.forget(self.files)
            self.files = None
        return self._open()

    @contextlib.contextmanager
    def _open(self) -> Iterator[Source]:
        if self.file:
            self.file.check()
        with open_file(self.path) as opened:
            file = self.file = self.file or opened.file
            try:
                self.format = self.format or _format(opened)
                if self.format == "hdf5" and isinstance(opened.stream, RemoteStream):
                    with open_remote(opened.stream, self.native, self._addresses) as remote:
                        yield remote
                elif self.format == "hdf5":
                    with hdf5.open_source(file, self.native, self._addresses) as source:
                        if source.written:  # only the user's own handle sees the latest content
                            self.files, self._addresses = None, Addresses()
                        yield source
                elif self.format == "npy":
                    yield npy.Npy(file, opened.read, self.native)
                else:
                    yield self._npz(file, opened)
            except BlockingIOError:  # "locked by a writer" helps more than "the file changed"
                raise
            except Exception as error:
                opened.check(file)
                if _is_from_h5py(error):  # wherever damage may make it fail
                    raise handles.explain_failure(error, where(file.path)) from error
                raise
            opened.check(file)

    def _npz(self, file: File, opened: OpenFile) -> Source:
        directory = self._directory or npz.Directory(file, opened.stream)
        if isinstance(opened.stream, RemoteStream):
            opened.stream.hint(directory.headers())
        source = npz.Npz(file, opened.read, self.native, directory)
        if self._directory is None and not source.holds_arrays():
            raise FormatError(
                f"{where(file.path)} is a zip archive with no npy arrays, so not an npz file. "
                "If it holds data files, unpack it. If `torch.save` wrote it, load it, and save "
                "its arrays with `np.savez`."
            )
        self._directory = directory
        return source


class Content(enum.Enum):
    """What a file in a directory holds, as far as its name and its first bytes say."""

    DATA = enum.auto()  # whether h5feed can read it or not
    COMPRESSED = enum.auto()  # data that is compressed as a whole
    UNKNOWN = enum.auto()  # it is empty, unfetched, cut short or closed to this user
    OTHER = enum.auto()


def has_data_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES + _COMPRESSED)


def content_of(path: str) -> Content:
    if has_data_suffix(path):
        return Content.COMPRESSED if path.lower().endswith(_COMPRESSED) else Content.DATA
    start = None
    try:
        with open_file(path) as opened:
            file, start = opened.file, opened.read(0, 64)
            if _format(opened) != "npz":
                return Content.DATA
            archive = npz.Npz(file, opened.read, True, npz.Directory(file, opened.stream))
            return Content.DATA if archive.holds_arrays() else Content.OTHER
    except FormatError:
        if start is None:  # a pipe or device
            return Content.OTHER
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.ENOENT, errno.ELOOP, errno.ENXIO):
            raise
        return Content.UNKNOWN
    if start.startswith(_OLD_FORMATS):
        return Content.DATA
    unfinished = not start.strip(b"\0") or _HDF5_SIGNATURE.startswith(start)
    is_unknown = unfinished or start.startswith((*_POINTERS, b"PK\3\4"))
    return Content.UNKNOWN if is_unknown else Content.OTHER
