"""A layout says where one array's bytes lie, and what they mean."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import dtypes
from .decoding import AS_STORED, Decoding
from .file import File

# Sizes and offsets past this are refused, so that the core's sums cannot overflow.
MOST_BYTES = 1 << 61

# Each filter's number and parameters.
Filters = tuple[tuple[int, tuple[int, ...]], ...]

# A zip member's compression counts as a filter. HDF5's own numbers are positive.
ZIP_DEFLATE, ZIP_BZIP2, ZIP_LZMA = -1, -2, -3
FILTER_NAMES = {
    ZIP_DEFLATE: "deflate",
    ZIP_BZIP2: "bzip2",
    ZIP_LZMA: "lzma",
    1: "gzip",
    2: "shuffle",
    3: "Fletcher-32",
    4: "szip",
    5: "N-bit",
    6: "scale-offset",
    307: "bzip2",
    32000: "LZF",
    32001: "Blosc",
    32004: "LZ4",
    32008: "bitshuffle",
    32013: "ZFP",
    32015: "zstd",
    32020: "VBZ",
    32026: "Blosc2",
}


def filter_name(number: int) -> str:
    return FILTER_NAMES.get(number, f"number {number}")


class Storage(enum.IntEnum):
    """Who reads an array, and from where. The core knows the first four by number."""

    CONTIGUOUS = 0
    MEMORY = 1
    CHUNKED = 2
    VIRTUAL = 3
    H5PY = 4
    NUMPY = 5
    DERIVED = 6  # its rows are put together from other arrays, which are its sources


class Recipe(str, enum.Enum):
    """How the rows of a derived array are made. Each comment lists the sources, in order."""

    NONE = ""
    SPARSE = "sparse rows"  # values, the offsets of the rows, and each value's column
    RAGGED = "ragged rows"  # values, and the offsets of the rows
    RAGGED_BY_ENDS = "ragged rows, by their ends"  # values, and the end of each row
    RAGGED_BY_RANGES = "ragged rows, by their starts and stops"  # values, starts, and stops
    CONVERTED = "converted"  # values, which get the derived array's dtype, time unit or codes
    RESIZED = "cut or filled at its end"  # values, of which it takes the `written` part
    CATEGORICAL = "categorical"  # codes, and the categories, which scan/categories.py replaces
    NULLABLE = "nullable"  # values, and a mask that is true where they are missing
    SIDE_BY_SIDE = "blocks of columns"  # an array for each member of the compound
    CELLS = "an array for each row"  # those arrays


# The recipes whose rows are runs of their first source.
RAGGED_RECIPES = (Recipe.RAGGED, Recipe.RAGGED_BY_ENDS, Recipe.RAGGED_BY_RANGES)


@dataclass(frozen=True)
class Encoding:
    """The part of a layout that many arrays share."""

    storage: Storage
    dtype: np.dtype[Any]
    ndim: int
    fortran: bool = False
    chunks: tuple[int, ...] = ()  # empty where the whole array is one chunk
    filters: Filters = ()
    fill: bytes = b""  # one element, for chunks that were never written
    # If the end of an axis was never written: how far the written part reaches on each axis.
    written: tuple[int, ...] = ()
    fill_is_set: bool = False  # in that case, whether the writer chose the value that stands there
    has_crc: bool = False  # whether it is a stored zip member, with `Layout.crc`
    skip: int = 0  # bytes in a decoded chunk before its first element
    heap_base: int = 0  # where in the file the addresses of variable-length values count from
    added_axes: int = 0  # for h5py: how many of the last axes come from an array type
    reason: str = ""  # why the array falls back
    caveat: str = ""  # what its reader should be warned of
    problem: str = ""  # why it cannot be read at all, and the remedy
    folder: str = ""  # the working directory, if finding the array's other files depends on it
    path: str = ""  # for h5py: where the array is, if that is not at its key
    bytewise: bool = False  # whether its one axis has an element at every byte
    absent: bool = False  # whether it only holds the place of an array that a file lacks
    # The start and size of each text in an element that ends at its first NUL, whatever follows.
    terminated: tuple[tuple[int, int], ...] = ()
    recipe: Recipe = Recipe.NONE
    decoding: Decoding = AS_STORED
    # NumPy compares dtypes without their metadata, so text would equal a sequence of numbers.
    meaning: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        view = None if self.decoding.view is None else dtypes.to_json(self.decoding.view)
        object.__setattr__(self, "meaning", repr([dtypes.to_json(self.dtype), view]))

    @property
    def native(self) -> bool:
        return self.storage < Storage.H5PY

    @property
    def itemsize(self) -> int:
        """Of an element as the core reads it."""
        return dtypes.stored_size(self.dtype)

    @property
    def viewed_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.decoding.view is None else self.decoding.view

    @property
    def decoded_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.decoding.unpacked) if self.decoding.packing else self.viewed_dtype

    @property
    def axes(self) -> tuple[int, ...]:
        """The stored axis behind each axis that a user sees."""
        return tuple(range(self.ndim)) if self.decoding.axes is None else self.decoding.axes

    def decoded(self, **changes: Any) -> Encoding:
        """The same encoding, with changes to its decoding."""
        return replace(self, decoding=self.decoding._replace(**changes))

    @property
    def zipped(self) -> bool:
        return bool(self.filters) and self.filters[0][0] < 0

    @property
    def all_or_nothing(self) -> bool:
        """Whether reading one row costs as much as reading them all."""
        return self.zipped or (self.fortran and not self.native)


class OtherFile(NamedTuple):
    """A further file that an array depends on, with the rows that may need it."""

    file: File | None  # None for a source that is missing
    start: int = 0
    stop: int = MOST_BYTES
    is_source: bool = False  # of a virtual dataset


class Layout(NamedTuple):
    """It is a tuple because indexing may make millions of them."""

    encoding: Encoding
    shape: tuple[int, ...]
    file: File  # where the bytes are; for h5py, the file to open
    offset: int = 0
    # A row for each chunk, sorted: its number in the C-ordered grid, address, stored size, and
    # filter mask or CRC. An array that NumPy reads is one chunk.
    chunks: NDArray[np.int64] | None = None
    data: bytes = b""  # for Storage.MEMORY
    others: tuple[OtherFile, ...] = ()
    null: bool = False  # HDF5's null dataspace: no shape, and no elements
    # For Storage.VIRTUAL: the numbers that formats/hdf5/virtual.py describes.
    virtual: NDArray[np.int64] | None = None
    # For a virtual or derived array: each source's key and layout.
    sources: tuple[tuple[str, Any], ...] = ()
    convention_attributes: tuple[str, ...] = ()  # the names of those that may belong to one
    # For a stored zip member: the CRC-32 of its header in the upper half, and its own in the lower.
    crc: int = 0

    @property
    def nbytes(self) -> int:
        return 0 if self.null else math.prod(self.shape) * self.encoding.dtype.itemsize

    def decoded(self, **changes: Any) -> Layout:
        """The same array, with changes to its decoding."""
        return self._replace(encoding=self.encoding.decoded(**changes))


@functools.lru_cache(maxsize=256)
def _memory_encoding(dtype: np.dtype[Any], ndim: int) -> Encoding:
    return Encoding(Storage.MEMORY, dtype, ndim)


def in_memory(values: NDArray[Any], file: File) -> Layout:
    """For a small array that was read while its file was indexed."""
    return Layout(
        _memory_encoding(values.dtype, values.ndim), values.shape, file, data=values.tobytes()
    )


def derived(
    recipe: Recipe, dtype: np.dtype[Any], shape: tuple[int, ...], sources: list[tuple[str, Layout]]
) -> Layout:
    encoding = Encoding(Storage.DERIVED, dtype, len(shape), recipe=recipe)
    return Layout(encoding, shape, sources[0][1].file, sources=tuple(sources))


def resized(encoding: Encoding, written: tuple[int, ...], fill: Any) -> Encoding:
    """For an array that has another's decoded values within `written`, and then `fill`."""
    dtype = encoding.decoded_dtype
    return Encoding(
        Storage.DERIVED,
        dtype,
        encoding.ndim,
        fill=b"" if dtype.hasobject or fill is None else np.array(fill, dtype).tobytes(),
        written=written,
        fill_is_set=True,
        recipe=Recipe.RESIZED,
        decoding=encoding.decoding.applied(),
    )
