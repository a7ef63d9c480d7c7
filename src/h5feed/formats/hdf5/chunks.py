"""Finds a dataset's chunks, or the reason that h5py has to read them."""

from __future__ import annotations

import math
from array import array
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ...layout.dtypes import HEAP_ELEMENT, leaves, same_values
from ...layout.layout import Filters
from ...storage.bit_fields import readable
from ...storage.fork import lazy
from ..codecs import load_codec
from ..members import DecodeError, ReadAt, read_exactly

_MOST_CHUNK_BYTES = 1 << 32
_MOST_EDGE_TRIALS = 8
_BITSHUFFLE = 32008


class NotNative(Exception):
    """The argument is the reason."""


def filters_of(creation: Any) -> Filters:
    """These come from the creation properties, because `Dataset.compression` hides some."""
    listed = (creation.get_filter(i) for i in range(creation.get_nfilters()))
    return tuple((number, values) for number, _, values, _ in listed)


def sets_fill(creation: Any) -> bool:
    return bool(creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED)


def reach_of(stops: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`Encoding.written`, from a row for each written box that says where it stops on the first
    axes."""
    stops = np.asarray(stops, np.int64)
    most = stops.max(axis=0).tolist() if len(stops) else [0] * len(shape)
    written = (*map(min, most, shape), *shape[len(most) :])
    return () if written == shape or not all(shape) else written


def written_part(opened: Any, creation: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`Encoding.written` for a dataset that h5py reads."""
    kind, stops = creation.get_layout(), list[Any]()
    if kind == h5py.h5d.CONTIGUOUS and not creation.get_external_count():
        return () if opened.get_storage_size() else reach_of(stops, shape)
    if kind == h5py.h5d.VIRTUAL:
        for space in map(creation.get_virtual_vspace, range(creation.get_virtual_count())):
            if space.get_select_type() == h5py.h5s.SEL_NONE:
                continue
            if is_unlimited(space):
                return ()
            stops.append(np.add(space.get_select_bounds()[1], 1))
        return reach_of(stops, shape)
    if kind != h5py.h5d.CHUNKED or not hasattr(opened, "chunk_iter") or not all(shape):
        return ()
    chunks = creation.get_chunk()
    last = tuple((n - 1) // size * size for n, size in zip(shape, chunks, strict=False))
    if _misplaces_chunks(opened) or opened.get_chunk_info_by_coord(last).byte_offset is not None:
        return ()
    opened.chunk_iter(lambda chunk: stops.append(chunk.chunk_offset))
    return reach_of(np.reshape(stops, (-1, len(chunks))) + chunks, shape)


def is_unlimited(space: Any) -> bool:
    """Whether a selection goes on without end, as a virtual dataset's mapping may."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5py.h5s.UNLIMITED in each for each in space.get_regular_hyperslab())


def _misplaces_chunks(opened: Any) -> bool:
    limits = opened.get_space().get_simple_extent_dims(True)
    unlimited = [axis for axis, most in enumerate(limits) if most == h5py.h5s.UNLIMITED]
    return len(unlimited) == 1 and unlimited != [0] and not _has_old_index(h5py.Dataset(opened))


def _has_old_index(dataset: h5py.Dataset) -> bool:
    """Whether the chunks are in a version 1 B-tree, whose nodes have this size."""
    info = h5py.h5o.get_info(dataset.id)
    node = 24 + 64 * 8 + 65 * (8 + 8 * (dataset.ndim + 1))
    return bool(info.hdr.version == 1 and info.meta_size.obj.index_size % node == 0)


class ChunkIndex:
    """`rows` is the chunk table of a `Layout`. Raises `NotNative` if there can be none."""

    def __init__(
        self,
        opened: Any,
        chunks: tuple[int, ...],
        filters: Filters,
        itemsize: int,
        user_block: int,
        read: ReadAt,
    ) -> None:
        self._opened, space = opened, opened.get_space()
        self._shape, self._chunks = space.get_simple_extent_dims(), chunks
        self._grid = [-(-n // size) for n, size in zip(self._shape, chunks, strict=True)]
        self._raw_size = math.prod(chunks) * itemsize
        for number, parameters in filters:
            if problem := load_codec(number):
                raise NotNative(problem)
            if number == _BITSHUFFLE and parameters[4:5] not in ((), (0,), (2,), (3,)):
                raise NotNative("its bitshuffle filter has an unknown compression")
        if self._raw_size > _MOST_CHUNK_BYTES:
            raise NotNative("its chunks are larger than 4 GiB")
        if not hasattr(opened, "chunk_iter"):
            raise NotNative("this build of HDF5 cannot list chunks")
        if _misplaces_chunks(opened):
            raise NotNative("HDF5 misplaces the chunks when only a later axis is unlimited")

        corners, self.rows = self._list()
        is_full = len(corners) == math.prod(self._grid)
        self.stops = None if is_full else corners + chunks  # of each chunk, if any is missing
        for position, (number, parameters) in enumerate(filters):
            sizeless = number == h5py.h5z.FILTER_SHUFFLE and not any(parameters[:1])
            # That is so for variable-length data, and then every chunk skips the filter.
            if sizeless and not (self.rows[:, 3] >> position & 1).all():
                raise NotNative("its shuffle filter gives no element size")
        raw_sized = np.count_nonzero(self.rows[:, 2] == self._raw_size)
        if filters and raw_sized:
            self._check_edges(corners, len(filters))
        elif not filters and raw_sized < len(self.rows):
            raise NotNative("an unfiltered chunk has an unexpected size")
        if len(self.rows) and user_block:
            self._find_base(corners[0], user_block, read)

    @lazy
    def _dataset(self) -> h5py.Dataset:
        """It takes a while to make, and most datasets can do without."""
        return readable(h5py.Dataset(self._opened))

    def _list(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        flat = array("q")

        def collect(chunk: Any) -> None:
            flat.extend((*chunk.chunk_offset, chunk.byte_offset, chunk.size, chunk.filter_mask))

        self._opened.chunk_iter(collect)
        listed = np.frombuffer(flat, np.int64).reshape(-1, len(self._shape) + 3)
        listed = listed[(listed[:, :-3] < self._shape).all(axis=1)]
        places, misplaced = np.divmod(listed[:, :-3], self._chunks)
        numbers = places @ [math.prod(self._grid[axis + 1 :]) for axis in range(len(self._grid))]
        order = numbers.argsort(kind="stable")
        listed, numbers = listed.take(order, 0), numbers[order]
        if np.count_nonzero(misplaced) or np.count_nonzero(numbers[1:] == numbers[:-1]):
            raise NotNative("its chunk index is irregular")
        rows = listed[:, -4:].copy()
        rows[:, 0] = numbers
        return listed[:, :-3], rows

    def _check_edges(self, corners: NDArray[np.int64], count: int) -> None:
        """A dataset can store its partial edge chunks raw, with nothing in their masks to say so.

        One edge chunk that h5py reads as something other than its raw bytes rules that out.
        """
        everything = (1 << count) - 1
        partial = (corners + self._chunks > self._shape).any(axis=1)
        filtered = self.rows[:, 3] & everything != everything
        doubtful = corners[partial & filtered & (self.rows[:, 2] == self._raw_size)]
        if self._dataset.dtype.hasobject:
            # h5py does not give stored elements, but few chunks shrink to just their raw size.
            if len(doubtful) < np.count_nonzero(partial & filtered):
                return
        else:
            for corner in doubtful[:: max(len(doubtful) // _MOST_EDGE_TRIALS, 1)].tolist():
                window = tuple(
                    slice(at, at + n) for at, n in zip(corner, self._chunks, strict=True)
                )
                values = self._dataset[window]
                stored = self._dataset.id.read_direct_chunk(tuple(corner))[1]
                raw = np.ndarray(self._chunks, self._dataset.dtype, stored)
                if not same_values(
                    _as_hdf5_reads(raw[tuple(map(slice, values.shape))], self._opened), values
                ):
                    return
        if len(doubtful):
            raise NotNative("its edge chunks may be stored without their filters")

    def _find_base(self, corner: NDArray[np.int64], user_block: int, read: ReadAt) -> None:
        """Some versions of HDF5 leave the user block out of chunk addresses."""
        expected = self._dataset.id.read_direct_chunk(tuple(corner.tolist()))[1]
        address = int(self.rows[0, 1])
        fitting = [base for base in (0, user_block) if _holds(read, address + base, expected)]
        if len(fitting) == 2 and h5py.version.hdf5_version_tuple >= (1, 14, 4):
            fitting = [0]  # a chunk of one repeated byte fits both
        if len(fitting) != 1:
            raise NotNative("its chunks cannot be located behind the user block")
        self.rows[:, 1] += fitting[0]

    def fill(self) -> bytes:
        """One element of a missing chunk, as h5py reads it: `fillvalue` can disagree."""
        if len(self.rows) == math.prod(self._grid):
            return b""
        gaps = np.flatnonzero(self.rows[:, 0] != np.arange(len(self.rows)))
        number = int(gaps[0]) if len(gaps) else len(self.rows)
        corner = []
        for count, size in zip(self._grid[::-1], self._chunks[::-1], strict=True):
            number, position = divmod(number, count)
            corner.append(position * size)
        return fill_at(self._dataset, corner[::-1])


def fill_at(dataset: h5py.Dataset, position: list[int]) -> bytes:
    """The stored form of an element that was never written."""
    if dataset.dtype.hasobject and sets_fill(dataset.id.get_create_plist()):
        # HDF5 cannot read such an element from a read-only file, but it can read the others.
        raise NotNative("its fill value has variable length")
    values = readable(dataset)[tuple(slice(at, at + 1) for at in position)]
    if values.dtype.hasobject:
        return bytes(HEAP_ELEMENT.itemsize)
    element: bytes = values.tobytes()[: values.itemsize]
    if values.tobytes() != element * values.size:
        raise NotNative("its fill value is an array")
    return element


def _as_hdf5_reads(raw: NDArray[Any], opened: Any) -> NDArray[Any]:
    """HDF5 drops whatever follows the NUL of some kinds of text."""
    if not any(each.kind == "S" for each in leaves(raw.dtype).values()):
        return raw
    values, stored = raw.copy(), opened.get_type()
    count = values.nbytes // stored.get_size()
    h5py.h5t.convert(stored, h5py.h5t.py_create(opened.dtype), count, values, values.copy())
    return values


def _holds(read: ReadAt, address: int, expected: bytes) -> bool:
    try:
        return read_exactly(read, address, len(expected)) == expected
    except DecodeError:
        return False
