"""The native core. It moves bytes, and knows little of HDF5, and nothing of zip or torch."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]  # always C-contiguous

class Fault(Exception):
    """A read failed. The arguments are kind, detail, errno, array, chunk and read.

    The kinds are 0 system, 1 changed, 2 truncated and 3 damaged. An unknown number is -1.
    """

class Files:
    """Numbered files. Each row of `identities` is an inode, a size and an mtime in nanoseconds."""

    def __init__(self, paths: list[bytes], identities: _Integers, /) -> None: ...
    def check(self, file: int, /) -> None:
        """Opens the file if need be, and raises unless it is unchanged."""

    def redirect(self, file: int, path: bytes, inode: int, size: int, mtime_ns: int, /) -> None:
        """Sends later reads to a copy of the file, for as long as that can be opened."""

    def gathers(self, file: int, /) -> bool:
        """Whether many small ranges of this file can be read in one system call."""

    def duplicate(self, file: int, /) -> int:
        """A descriptor for the file, which the caller must close."""

    def forget_chunks(self) -> None: ...
    def close(self) -> None: ...

class Table:
    """Layouts, as read/table.py describes them, or one array in memory. It borrows the arrays.

    An encoding is (storage, itemsize, ndim, fortran, chunk shape, filters, fill, skip, bytewise,
    heap base, packing, has CRC). A packing is a `Packing` of layout/decoding.py, or None.
    With `resident`, contiguous arrays are kept whole in the chunk cache.
    """

    @overload
    def __init__(self, values: NDArray[Any], packing: Any, /) -> None: ...
    @overload
    def __init__(
        self, offsets: _Integers, columns: NDArray[Any], values: NDArray[Any], width: int, /
    ) -> None:
        """One CSR matrix. A read of it waits for the others, which may fill `columns` and
        `values`."""

    @overload
    def __init__(
        self,
        files: Files,
        encodings: list[tuple[Any, ...]],
        arrays: _Integers,
        chunks: _Integers,
        memory: NDArray[np.uint8],
        virtuals: _Integers,
        sources: Table | None,
        resident: bool,
        /,
    ) -> None: ...

class Pool:
    """Threads that start on demand, and leave when they are idle or the pool is dropped."""

class Reads:
    """Reads that finish together. Dropping them cancels what has not started, and never waits.

    `wait` and `run` return whether a value did not fit the type that it was cast to.
    """

    def add(self, table: Table, /, *read: Any) -> None:
        """Plans a read. The arguments are the fields of `Read` in read/read.py."""

    def locate(
        self,
        table: Table,
        arrays: int | _Integers,
        elements: NDArray[Any],
        unit: int,
        runs: _Integers,
        /,
    ) -> None:
        """Plans the lookup of variable-length values, whose elements other reads here will fetch.

        The first row of `runs` gets their addresses, and the second their lengths in `unit` bytes.
        """

    def done(self) -> bool:
        """Whether the reads were started and have ended, so that `wait` would return at once."""

    def slow(self) -> bool:
        """Whether the reads were started on storage that has made earlier ones wait for long."""

    def start(self, pool: Pool, threads: int, /) -> None: ...
    def wait(self) -> bool:
        """Works on the started reads until they are done. An interrupt leaves them running."""

    def run(self, pool: Pool, threads: int, /) -> bool:
        """Starts the reads and waits for them. When it raises, nothing is writing any more."""

    def cost(self) -> tuple[int, float]:
        """The bytes that the finished reads took from files, and the seconds of all their tasks."""

def release_abandoned(*ignored: Any) -> None:
    """Frees the buffers of dropped reads, if their last task has ended by now."""

def take_buffer(size: int, /) -> NDArray[np.uint8]:
    """Memory that comes back for reuse when the last view of it dies."""

def map_shared(descriptor: int, size: int, /) -> NDArray[np.uint8]:
    """A writable mapping of a file, which lasts until the last view of it dies."""

def copy_to_row(rows: NDArray[Any], row: int, source: NDArray[Any] | int, /) -> None:
    """Fills a row with the bytes of an array, or with those at an address that the caller vouches
    for. If `rows` is large, they are written past the CPU's cache."""

def moments(values: NDArray[Any], /) -> NDArray[np.float64]:
    """A row of `Moments` (see cpp/convert/moments.h) for each position on the second axis."""

def row_reader(
    table: Table, dtype: np.dtype[Any], shape: Sequence[int], /
) -> Callable[..., NDArray[Any]]:
    """Returns `read(array, row)`, or `read(array, row, count)`, for contiguous C-ordered arrays.

    `shape` is that of one row. A whole array of that shape counts as row 0.
    """

def generation() -> int:
    """A number that advances in the child of every fork."""

def children() -> int:
    """A number that advances in the parent of every fork."""

def plain_header(
    descriptor: int, base: int, address: int, names: _Integers, /
) -> tuple[bytes, tuple[int, ...], int, int] | None:
    """The members of `PlainHeader` in cpp/store/header.h."""

def lookup3(data: bytes, /) -> int: ...
def keeps_inodes(path: bytes, /) -> bool:
    """False on file systems that may give an untouched file another inode number at any time."""

def allow_mapping(allow: bool, /) -> None: ...
def load_codec(number: int, library: str, /) -> str: ...
def set_cache_budget(size: int, /) -> None: ...
def shrink_descriptors() -> bool: ...
def use_vector_loops(use: bool, /) -> None: ...
