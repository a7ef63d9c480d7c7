"""The native core. It moves bytes, and knows nothing of HDF5 metadata, zip or torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]  # always C-contiguous

class Fault(Exception):
    """A read failed. The arguments are kind, detail, errno, file, array, chunk and request.

    The kinds are 0 system, 1 changed, 2 truncated and 3 damaged. An unknown number is -1.
    """

class Files:
    """Numbered files. Each row of `identities` is an inode, a size and an mtime in nanoseconds."""

    def __init__(self, paths: list[bytes], identities: _Integers, /) -> None: ...
    def check(self, file: int, /) -> None:
        """Opens the file if need be, and raises unless it is unchanged."""

    def gathers(self, file: int, /) -> bool:
        """Whether many small ranges of this file can be read in one system call."""

    def duplicate(self, file: int, /) -> int:
        """A descriptor for the file, which the caller must close."""

    def forget_chunks(self) -> None: ...
    def close(self) -> None: ...

class Table:
    """Layouts, as storage/table.py describes them. It borrows the arrays.

    A form is (storage, itemsize, ndim, fortran, chunk shape, filters, fill, skip). With
    `resident`, contiguous arrays are kept whole in the chunk cache.
    """

    def __init__(
        self,
        files: Files,
        forms: list[tuple[Any, ...]],
        arrays: _Integers,
        chunks: _Integers,
        memory: NDArray[np.uint8],
        resident: bool,
        /,
    ) -> None: ...

class Pool:
    """Threads that start on demand and leave when idle."""

    def close(self) -> None: ...

class Job:
    """Reads that are planned, started and waited for together. Dropping a job cancels it."""

    def add(
        self,
        table: Table,
        arrays: _Integers,
        rows: _Integers | None,
        factors: tuple[tuple[Any, ...], ...],
        out: NDArray[Any],
        places: _Integers | None,
        /,
    ) -> None:
        """Plans a record for each row or, without rows, for each array.

        Axes that `factors` leave out are read whole. `places` are byte offsets into `out`.
        """

    def start(self, pool: Pool, threads: int, ahead: bool, /) -> None:
        """Lets `threads` threads help, if the job is large or is being read ahead.

        Whoever waits for a job that is read ahead also works on the pool's later jobs.
        """

    def wait(self) -> None: ...

class Buffers:
    """Memory that comes back for reuse when the last view of it dies."""

    def __init__(self, most_blocks: int, most_bytes: int, /) -> None: ...
    def take(self, size: int, /) -> NDArray[np.uint8]: ...

def record_reader(
    table: Table, dtype: np.dtype[Any], shape: Sequence[int], /
) -> Callable[[int, int], NDArray[Any]]:
    """Reads up to 1 MiB of a contiguous C-ordered array, by number and row. All of it is row 0."""

def generation() -> int:
    """A number that advances in the child of every fork."""

def lookup3(data: bytes, /) -> int: ...
def known_filters() -> list[int]: ...
def set_cache_budget(size: int, /) -> None: ...
def shrink_descriptors() -> bool: ...
def stop_threads() -> None: ...
def borrow_inflate(
    zlib: Callable[..., Any], raw: Callable[..., Any], crc32: Callable[..., int], /
) -> None: ...
