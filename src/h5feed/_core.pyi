"""The native core. It moves bytes, and knows little of HDF5, and nothing of zip or torch."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]  # always C-contiguous

class Fault(Exception):
    """A read failed. The arguments are kind, detail, errno, array, chunk and table.

    The kinds are 0 system, 1 changed, 2 truncated, 3 damaged, 4 invalid and 5 a changed copy. An
    unknown number is -1.
    """

class Misfit(Exception):
    """A value did not fit the type that it was cast to."""

class ShapeError(Exception):
    """A sample does not suit a compiled transform. The arguments are the numbers of the field, of
    the transform and of the sample in its batch, and the sample's shape."""

_Version = tuple[int, bytes, bytes, bool]

class Remote:
    """An object on an HTTP server. cpp/store/remote.h describes the arguments and the methods."""

    def __init__(
        self,
        url: str,
        headers: list[str],
        certificates: bytes,
        resolved: bytes,
        version: _Version,
        signer: int,
        seconds: float,
        /,
    ) -> None: ...
    def probe(self, size: int, /) -> tuple[_Version, bytes]: ...
    def read(self, ranges: list[tuple[int, int]], /) -> list[bytes]: ...
    def download(self, descriptor: int, /) -> None: ...
    def resolved(self) -> bytes: ...
    def set_origin(self, url: str, /) -> None: ...

def load_curl(library: str, sign: Callable[[int], None], /) -> None:
    """A thread that waits in the core calls `sign` with the `signer` of an address that expired."""

def requests_made() -> tuple[int, int]:
    """The requests that this thread has made itself, and how many of them were retries."""

def end_waits(end: bool, /) -> None:
    """While this is set, a thread that waits for long in the core raises instead."""

class Store:
    """Numbered files. Each row of `identities` is an inode, a size and an mtime in nanoseconds."""

    def __init__(
        self, paths: list[bytes], identities: _Integers, remotes: list[Remote | None], /
    ) -> None:
        """`remotes` is empty if all the files are local."""

    def check(self, file: int, /) -> None:
        """Opens the file if need be, and raises unless it is unchanged."""

    def redirect(self, file: int, path: bytes, inode: int, size: int, mtime_ns: int, /) -> None:
        """Sends later reads to a copy of the file, for as long as that can be opened."""

    def gathers(self, file: int, /) -> bool:
        """Whether many small ranges of this file can be read in one system call."""

    def read(self, file: int, offset: int, size: int, /) -> bytes:
        """All of the range. It then checks that the file is unchanged."""

    def find_decoded(self, file: int, address: int, size: int, /) -> NDArray[np.uint8] | None:
        """What `keep_decoded` put into the chunk cache, if it is still there."""

    def keep_decoded(self, file: int, address: int, values: NDArray[np.uint8], /) -> None: ...
    def forget_chunks(self) -> None: ...
    def close(self) -> None: ...

class Table:
    """Layouts, as read/table.py describes them, or one array in memory. It borrows the arrays.

    Errors name a table by its `number`. With `resident`, contiguous arrays are kept whole in the
    chunk cache. With `direct`, every read of what is not cached goes past the page cache.
    """

    @overload
    def __init__(self, values: NDArray[Any], packing: Any, /) -> None: ...
    @overload
    def __init__(
        self,
        number: int,
        files: Store,
        encodings: tuple[Any, ...],
        arrays: _Integers,
        chunks: _Integers,
        memory: NDArray[np.uint8],
        virtuals: _Integers,
        sources: Table | None,
        resident: bool,
        direct: bool,
        /,
    ) -> None: ...

class Pool:
    """Threads that start on demand, and leave when they are idle or the pool is dropped."""

class Ticket:
    """Reads that finish together. Dropping it cancels what has not started, and never waits."""

    def start(self, pool: Pool, threads: int, ahead: bool, /) -> None:
        """Lets so many threads work on it: at once if `ahead`, and otherwise during a long wait."""

    def wait(self) -> list[dict[str, Any]]:
        """Works until it is done, or returns the reads that Python has to do before `resume`.

        After an interrupt, a ticket that was started ahead runs on, and any other has stopped.
        """

    def resume(self) -> None: ...
    def cost(self) -> tuple[int, int, int, int, float, float]:
        """The bytes that it took from files, those that went past the page cache, its requests to
        servers and their retries, and its seconds of reading and of planning."""

class BatchTicket(Ticket):
    def arrays(self, fields: list[int], /) -> list[NDArray[Any]]:
        """The only buffer of each of these fields."""

    def pieces(self, field: int, /) -> list[dict[str, Any]]:
        """The members of each `Piece` of batch/assembly.py."""

class Passes:
    """A list of transforms/passes.py's `Pass`."""

    def __init__(self, passes: list[Any], /) -> None: ...
    def apply(
        self,
        sample: NDArray[Any],
        draws: NDArray[np.float64] | None,
        lengths: _Integers | None,
        slot: int,
        rows: NDArray[Any] | None,
        row: int,
        /,
    ) -> NDArray[Any] | None:
        """None if the result has the shape and dtype of a row of `rows`, and so went into that
        row."""

class Program:
    """Each dataset's `Grid`, and for each field a list of batch/program.py's `_BoundPlan`."""

    def __init__(self, grids: list[Any], fields: list[list[Any]], /) -> None: ...
    def submit(
        self,
        numbers: _Integers,
        draws: NDArray[np.float64] | None,
        lengths: _Integers | None,
        buffers: list[list[NDArray[Any]]] | None,
        /,
    ) -> BatchTicket:
        """Planning is the ticket's first task. It takes its own buffers for a field that has none.

        `draws` and `lengths` are those of `Draws` in transforms/draws.py.
        """

    def pace(self) -> int:
        """1 if the storage made the latest batch wait for long, 2 if a server did, and else 0."""

class IndexMap:
    """The members are those in cpp/program/index.h."""

    def __init__(
        self,
        place: str,
        length: int,
        chosen: _Integers | None = None,
        start: int = 0,
        step: int = 1,
        inners: Sequence[IndexMap] = (),
        first_numbers: Sequence[int] = (),
    ) -> None: ...
    def numbers(self, indices: Any, /) -> _Integers | None:
        """None unless the indices are packed int64, or a list of ints."""

def plan_reads(reads: list[Any], tables: list[Table], /) -> Ticket:
    """Takes each `Read` of read/read.py with its table. Its label is its place in the list."""

def plan_runs(table: Table, arrays: int | _Integers, rows: _Integers, runs: _Integers, /) -> Ticket:
    """Finds ragged rows. The first row of `runs` gets their starts, and the second their
    lengths."""

def plan_values(
    table: Table, arrays: int | _Integers, elements: NDArray[Any], unit: int, runs: _Integers, /
) -> Ticket:
    """The same for variable-length values, whose lengths count in `unit` bytes."""

def find_samples(grid: Any, numbers: _Integers, /) -> tuple[_Integers, _Integers]:
    """Each sample's entry, and a row of positions for each sample axis."""

def release_abandoned(*ignored: Any) -> None:
    """Frees the buffers of dropped tickets, if their last task has ended by now."""

def take_buffer(size: int, /) -> NDArray[np.uint8]:
    """Memory that comes back for reuse when the last view of it dies."""

def map_shared(descriptor: int, size: int, /) -> NDArray[np.uint8]:
    """A writable mapping of a file, which lasts until the last view of it dies."""

def copy_to_row(rows: NDArray[Any], row: int, values: NDArray[Any], /) -> None:
    """If `rows` is large, the values are written past the CPU's cache."""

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

def is_on_local_disk(path: bytes, /) -> bool: ...
def use_cached_pages(use: bool, /) -> None: ...
def allow_mapping(allow: bool, /) -> None: ...
def load_codec(number: int, library: str, /) -> str: ...
def set_cache_budget(size: int, /) -> None: ...
def shrink_descriptors() -> bool: ...
def use_vector_loops(use: bool, /) -> None: ...
