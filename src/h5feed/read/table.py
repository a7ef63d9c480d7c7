"""The layouts of many arrays, in flat columns that forked workers share."""

from __future__ import annotations

import math
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import unreadable, where
from ..formats.codecs import load_codec
from ..layout import advice
from ..layout.file import File
from ..layout.layout import RAGGED_RECIPES, ZIP_DEFLATE, Encoding, Layout, Recipe, Storage
from ..layout.selection import Integers, PerSample, counting, distinct, groups
from ..storage import limits
from ..storage.fork import Lazy, lazy
from ..storage.names import Names, NamesBuilder
from ..storage.store import Store
from . import buffers

# The columns of `Table._arrays`. The shape starts at _SHAPE, and is padded with zeros.
_FILE, _ENCODING, _OFFSET, _COUNT, _SHAPE = range(5)

# Takes an array's number, a row, and perhaps a number of rows. See `_core.row_reader`.
RowReader = Callable[..., NDArray[Any]]

MOST_ROW_READER_BYTES = 1 << 20
_MOST_RESIDENT_ROW_BYTES = 64
_NO_NUMBERS, _NO_CHUNKS, _NO_BYTES = (
    np.zeros(0, np.int64),
    np.zeros((0, 4), np.int64),
    np.zeros(0, np.uint8),
)
_BYTES = tuple(Encoding(each, np.dtype("u1"), 1) for each in (Storage.CONTIGUOUS, Storage.MEMORY))


_READ_BY_THE_CORE = (Recipe.SPARSE, *RAGGED_RECIPES)
_BOUND: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


def bound_table(number: int) -> Table:
    """The table that the core knows by this number."""
    return _BOUND[number]


@dataclass(frozen=True, eq=False)
class Table(Lazy):
    files: Store
    keys: Sequence[str]  # each array's path in its file
    encodings: tuple[Encoding, ...]
    _arrays: NDArray[np.int64]  # a row for each array, which the properties below describe
    # As in `Layout.chunks`. For an array that h5py reads, each row is an `OtherFile`, with -1 for
    # a missing one.
    chunks: NDArray[np.int64]
    memory: NDArray[np.uint8]
    virtuals: NDArray[np.int64] = field(default_factory=lambda: _NO_NUMBERS)
    sources: Table | None = None  # of the virtual and the derived arrays
    absent: NDArray[np.bool_] | None = None  # if set, the arrays that are never to be read

    def __len__(self) -> int:
        return len(self._arrays)

    @property
    def file_numbers(self) -> Integers:
        return self._arrays[:, _FILE]

    @property
    def encoding_numbers(self) -> Integers:
        return self._arrays[:, _ENCODING]

    @property
    def offsets(self) -> Integers:
        """Each is into the file or into `memory`, or is the first of `counts` rows of `chunks`,
        numbers of `virtuals` or, for a derived array, arrays of `sources`."""
        return self._arrays[:, _OFFSET]

    @property
    def counts(self) -> Integers:
        """A contiguous array has its `Layout.crc` here."""
        return self._arrays[:, _COUNT]

    @property
    def shapes(self) -> Integers:
        """A row for each array, padded with zeros."""
        return self._arrays[:, _SHAPE:]

    def numbers(self) -> Integers:
        """All of the above, as the constructor takes them."""
        return self._arrays

    def edited(
        self,
        numbers: Any,
        encodings: tuple[Encoding, ...] | None = None,
        encoding_numbers: Any = None,
        offsets: Any = None,
        shapes: Any = None,
    ) -> Table:
        """A copy in which these arrays differ. One that gets an offset is in one piece."""
        arrays = self._arrays.copy()
        if encoding_numbers is not None:
            arrays[numbers, _ENCODING] = encoding_numbers
        if offsets is not None:
            arrays[numbers, _OFFSET], arrays[numbers, _COUNT] = offsets, 0
        if shapes is not None:
            arrays[numbers, _SHAPE:] = shapes
        return replace(self, encodings=encodings or self.encodings, _arrays=arrays)

    def encoding(self, number: int) -> Encoding:
        return self.encodings[int(self._arrays[number, _ENCODING])]

    def shape(self, number: int) -> tuple[int, ...]:
        return tuple(self._arrays[number, _SHAPE : _SHAPE + self.encoding(number).ndim].tolist())

    def decoded_shape(self, number: int) -> tuple[int, ...]:
        return tuple(map(self.shape(number).__getitem__, self.encoding(number).axes))

    def nbytes(self, number: int) -> int:
        return math.prod(self.shape(number)) * self.encoding(number).itemsize

    def chunk_rows(self, number: int) -> NDArray[np.int64]:
        first, count = self._arrays[number, _OFFSET : _COUNT + 1]
        return self.chunks[first : first + count]

    def place(self, number: int) -> str:
        """The file and key, for a message."""
        return where(self.files.paths[self._arrays[number, _FILE]], self.keys[number])

    def describe(self, number: int, rows: bool = True) -> str:
        """How an array is stored and read. With `rows`, also what reading a single row costs."""
        encoding = self.encoding(number)
        text = advice.describe(encoding, self.shape(number), rows)
        if self.sources and encoding.storage in (Storage.VIRTUAL, Storage.DERIVED):
            first = int(self._arrays[number, _OFFSET])
            rows &= encoding.storage == Storage.VIRTUAL
            first = int(self.virtuals[first]) if encoding.storage == Storage.VIRTUAL else first
            place = self.sources.place(first)
            text += f" Its first source is {place}: {self.sources.describe(first, rows)}"
        return text

    def first_with(self, encoding: int) -> int:
        return int(np.argmax(self._arrays[:, _ENCODING] == encoding))

    def examples(self) -> list[int]:
        """The first array of each encoding, in the order of the arrays."""
        return sorted(np.unique(self._arrays[:, _ENCODING], return_index=True)[1].tolist())

    @lazy
    def native(self) -> bool:
        return all(encoding.native for encoding in self.encodings)

    @lazy
    def native_encodings(self) -> NDArray[np.bool_]:
        return np.array([encoding.native for encoding in self.encodings])

    @lazy
    def derived_encodings(self) -> NDArray[np.bool_]:
        return np.array([encoding.storage == Storage.DERIVED for encoding in self.encodings])

    def alike(self, numbers: PerSample, count: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Groups so many uses of arrays by encoding and shape of row. It gives one array of each
        group, and the group's positions."""
        if isinstance(numbers, int):
            yield numbers, np.arange(count)
            return
        layouts = self._arrays[numbers]
        kinds = np.column_stack([layouts[:, _ENCODING], layouts[:, _SHAPE + 1 :]])
        for _, these in groups(distinct(kinds)[1]):
            yield int(numbers[these[0]]), these

    def sources_of(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """The numbers in `sources` of what the derived arrays among these are made from."""
        rows = self._arrays[numbers]
        counts = rows[:, _COUNT] * self.derived_encodings[rows[:, _ENCODING]]
        return rows[:, _OFFSET].repeat(counts) + counting(counts)

    def take(self, numbers: Integers | slice, keys: Sequence[str]) -> Table:
        """A table of some of the arrays."""
        arrays = self._arrays[numbers].copy()
        used, arrays[:, _ENCODING] = np.unique(arrays[:, _ENCODING], return_inverse=True)
        encodings = tuple(map(self.encodings.__getitem__, used))
        return replace(self, keys=keys, encodings=encodings, _arrays=arrays)

    def with_encodings(self, encodings: Sequence[Encoding], numbers: Any = None) -> Table:
        """The same arrays with other encodings. `numbers` has each array's, if those change."""
        known: dict[Encoding, int] = {}
        merged = np.array([known.setdefault(each, len(known)) for each in encodings])
        arrays = self._arrays.copy()
        arrays[:, _ENCODING] = merged[arrays[:, _ENCODING] if numbers is None else numbers]
        if tuple(known) == self.encodings and np.array_equal(arrays, self._arrays):
            return self
        return replace(self, encodings=tuple(known), _arrays=arrays)

    def derive(self, encodings: Sequence[Encoding]) -> Table:
        """A derived array for each of these, which is its only source. There is a derived
        encoding for each of its own."""
        arrays = self._arrays.copy()
        arrays[:, _OFFSET], arrays[:, _COUNT] = np.arange(len(self)), 1
        table = replace(self, encodings=(), _arrays=arrays, sources=self, virtuals=_NO_NUMBERS)
        return table.with_encodings(encodings)

    def converted(self, dtypes: Sequence[np.dtype[Any]], **changes: Any) -> Table:
        """The decoded values, converted to a dtype for each encoding. See read/conversions.py."""
        return self.derive(
            [
                Encoding(
                    Storage.DERIVED,
                    dtype,
                    each.ndim,
                    recipe=Recipe.CONVERTED,
                    decoding=each.decoding.applied()._replace(**changes),
                )
                for each, dtype in zip(self.encodings, dtypes, strict=True)
            ]
        )

    def without_absent(self) -> Table | None:
        """Puts a layout that exists in the place of each absent one. None if there is none."""
        absent = np.array([each.absent for each in self.encodings])[self._arrays[:, _ENCODING]]
        if absent.all() or not absent.any():
            return None if absent.any() else self
        return self.standing_in_for(absent)

    def standing_in_for(self, absent: NDArray[np.bool_]) -> Table:
        numbers = np.where(absent, absent.argmin(), np.arange(len(self)))
        return replace(self.take(numbers, self.keys), absent=absent)

    def held(self, number: int) -> NDArray[Any]:
        """A view of an array that is in memory."""
        offset = self._arrays.item(number, _OFFSET)
        return np.ndarray(self.shape(number), self.encoding(number).dtype, self.memory, offset)

    def with_integers(self, columns: dict[int, NDArray[np.int64]]) -> Table:
        """The table with these flat arrays, in memory, in place of those of their numbers."""
        numbers, lengths = list(columns), np.array(list(map(len, columns.values())), np.int64)
        arrays = self._arrays.copy()
        arrays[numbers, _ENCODING], arrays[numbers, _COUNT:] = len(self.encodings), 0
        arrays[numbers, _OFFSET] = len(self.memory) + 8 * (np.cumsum(lengths) - lengths)
        arrays[numbers, _SHAPE] = lengths
        memory = np.concatenate([self.memory, *(each.view(np.uint8) for each in columns.values())])
        encodings = (*self.encodings, Encoding(Storage.MEMORY, np.dtype(np.int64), 1))
        table = replace(self, encodings=encodings, _arrays=arrays, memory=memory)
        return table.take(np.arange(len(self)), self.keys)

    def cut_into_rows(
        self, recipe: Recipe, bounds: Sequence[Sequence[Integers]], overlaps: bool
    ) -> Table:
        """Ragged rows of these arrays. For each, `bounds` has the further sources of the recipe."""
        width, count = 1 + len(bounds[0]), len(self)
        keys = Names.of(key for key in self.keys for _ in range(width))
        sources = replace(
            self.take(np.arange(count).repeat(width), keys), absent=None
        ).with_integers(
            {n * width + 1 + i: each for n, own in enumerate(bounds) for i, each in enumerate(own)}
        )
        arrays = self._arrays[:, : _SHAPE + 1].copy()
        arrays[:, _OFFSET], arrays[:, _COUNT] = np.arange(count) * width, width
        arrays[:, _SHAPE] = [len(own[0]) - (recipe == Recipe.RAGGED) for own in bounds]
        encodings = [
            Encoding(
                Storage.DERIVED, h5py.vlen_dtype(each.decoded_dtype), 1, recipe=recipe
            ).decoded(units=each.decoding.units, calendar=each.decoding.calendar, overlaps=overlaps)
            for each in self.encodings
        ]
        table = replace(self, encodings=(), _arrays=arrays, sources=sources, virtuals=_NO_NUMBERS)
        return table.with_encodings(encodings)

    def stored_encodings(self) -> Iterator[tuple[Table, int]]:
        """For each encoding, a table and the number of the first array that has it. In place of a
        derived array's own, it gives those of its sources."""
        firsts = np.unique(self._arrays[:, _ENCODING], return_index=True)[1]
        yield from ((self, int(n)) for n in np.sort(firsts[~self.derived_encodings]))
        if self.sources and self.derived_encodings.any():
            yield from self.sources.stored_encodings()

    def stored_bytes(self) -> float:
        """Roughly what the arrays take in their files, where the core reads them."""
        is_there = slice(None) if self.absent is None else ~self.absent
        kinds, total = self.encoding_numbers[is_there], 0.0
        for number, encoding in enumerate(self.encodings):
            own = np.arange(len(self))[is_there][kinds == number]
            if encoding.storage == Storage.CONTIGUOUS:
                elements = self.shapes[own, : encoding.ndim].prod(axis=1, dtype=float).sum()
                total += elements * (1 if encoding.bytewise else encoding.itemsize)
            elif encoding.storage == Storage.CHUNKED:
                rows = self.offsets[own].repeat(self.counts[own]) + counting(self.counts[own])
                total += self.chunks[rows, 2].sum(dtype=float)
        return total + (self.sources.stored_bytes() if self.sources else 0)

    @lazy
    def needs_python(self) -> bool:
        """Whether the core leaves any read of it to Python."""
        if any(each.recipe == Recipe.SPARSE for each in self.encodings):
            assert self.sources is not None
            if self.sources.needs_python:
                return True
        by_core = (each.native or each.recipe == Recipe.SPARSE for each in self.encodings)
        return self.has_objects or not all(by_core)

    @lazy
    def has_objects(self) -> bool:
        return any(encoding.dtype.hasobject for encoding in self.encodings)

    @lazy
    def heap(self) -> Table:
        """For each array, the bytes that its variable-length values lie among: its whole file, or
        the memory from its own start on."""
        stored = np.array([each.storage == Storage.MEMORY for each in self.encodings])
        in_memory, files = stored[self._arrays[:, _ENCODING]], self._arrays[:, _FILE]
        offsets = self._arrays[:, _OFFSET] * in_memory
        sizes = np.where(in_memory, len(self.memory) - offsets, self.files.identities[files, 1])
        arrays = np.column_stack([files, in_memory, offsets, np.zeros_like(files), sizes])
        return Table(self.files, self.keys, _BYTES, arrays, _NO_CHUNKS, self.memory)

    @lazy
    def core(self) -> _core.Table:
        return self._bind(self._resident())

    def _bind(self, resident: bool) -> _core.Table:
        for number, encoding in enumerate(self.encodings):
            # A spawned worker has to load the codecs that indexing loaded in its parent.
            codecs = [ZIP_DEFLATE] if encoding.has_crc else [each for each, _ in encoding.filters]
            for codec in codecs if encoding.native else ():
                if problem := load_codec(codec):
                    place = self.place(self.first_with(number))
                    raise unreadable(place, problem)
        has_rows = any(each.recipe in _READ_BY_THE_CORE for each in self.encodings)
        _BOUND[id(self)] = self
        return _core.Table(
            id(self),
            self.files.core,
            self.encodings,
            self._arrays,
            self.chunks,
            self.memory,
            self.virtuals,
            self.sources.core if self.sources and (len(self.virtuals) or has_rows) else None,
            resident,
            bool(limits.forced_direct()),
        )

    def _resident(self) -> bool:
        """Whether to keep these arrays in memory, as each tiny row would cost a system call."""
        budget = buffers.cache_budget()
        if len(self.encodings) != 1 or self.encodings[0].storage != Storage.CONTIGUOUS:
            return False
        encoding = self.encodings[0]
        sizes = self._arrays[:, _SHAPE : _SHAPE + encoding.ndim].prod(axis=1, dtype=float)
        total = sizes.sum() * encoding.itemsize
        rows = self._arrays[:, _SHAPE].sum(dtype=float) if encoding.ndim else 0
        if not 0 < total <= min(budget / 16, rows * _MOST_RESIDENT_ROW_BYTES):
            return False
        try:
            return not self.files.core.gathers(int(self._arrays[0, _FILE]))
        except _core.Fault:  # the read that needs this file will report it
            return False

    def row_reader(self, shape: tuple[int, ...]) -> RowReader | None:
        """A faster way to read small rows of this shape, if all the arrays are contiguous."""
        encoding = self.encodings[0]
        simple = all(
            each.storage == Storage.CONTIGUOUS
            and not (each.fortran or each.terminated)
            and each.dtype == encoding.dtype
            for each in self.encodings
        )
        size = math.prod(shape) * encoding.itemsize
        simple = simple and not limits.forced_direct()
        if simple and not encoding.dtype.hasobject and 0 < size <= MOST_ROW_READER_BYTES:
            return _core.row_reader(self._bind(False), encoding.dtype, shape)
        return None


class TableBuilder:
    """Collects layouts. Builders that share `files`, a numbering, can share a `Store`."""

    def __init__(self, files: dict[File, int]) -> None:
        self._files = files
        self._encodings: dict[Encoding, int] = {}
        self._last: tuple[Encoding | None, int] = (None, 0)
        self._heads = array("q")
        self._shapes = array("q")
        self._chunks = array("q")
        self._memory = bytearray()
        self._virtuals = array("q")
        self._sources: tuple[TableBuilder, NamesBuilder] | None = None

    def _number(self, file: File) -> int:
        return self._files.setdefault(file, len(self._files))

    def add(self, layout: Layout) -> None:
        encoding, shape, file, offset, chunks, data, others, _, virtual, sources = layout[:10]
        if encoding is not self._last[0]:  # hashing an encoding is slow
            self._last = (encoding, self._encodings.setdefault(encoding, len(self._encodings)))
        count = layout.crc
        if encoding.storage == Storage.MEMORY:
            offset = len(self._memory)
            self._memory += data
        elif virtual is not None:
            offset, count = len(self._virtuals), 1 + len(virtual)
            self._virtuals.append(self._add_sources(sources))
            self._virtuals.frombytes(virtual.tobytes())
            for other in others:  # an index cache must notice a change to any of them
                self._number(other.file or file)
        elif encoding.storage == Storage.DERIVED:
            offset, count = self._add_sources(sources), len(sources)
        elif encoding.storage != Storage.CONTIGUOUS:
            offset = len(self._chunks) // 4
            if chunks is not None:
                self._chunks.frombytes(chunks.tobytes())
            for other in others:
                self._chunks.extend((self._number(other.file) if other.file else -1, *other[1:]))
            count = len(self._chunks) // 4 - offset
        self._heads.extend((self._number(file), self._last[1], offset, count))
        self._shapes.extend(shape)

    def _add_sources(self, sources: Sequence[tuple[str, Layout]]) -> int:
        """Returns the number of the first."""
        builder, keys = self._sources = self._sources or (
            TableBuilder(self._files),
            NamesBuilder(),
        )
        first = len(builder._heads) // _SHAPE
        for key, layout in sources:
            builder.add(layout)
            keys.add(key)
        return first

    def build(self, files: Store, keys: Sequence[str]) -> Table:
        heads = np.array(self._heads, np.int64).reshape(-1, _SHAPE)
        ndims = np.array([encoding.ndim for encoding in self._encodings], np.int64)
        most = int(ndims.max(initial=0))
        arrays = np.zeros((len(heads), _SHAPE + most), np.int64)
        arrays[:, :_SHAPE] = heads
        arrays[:, _SHAPE:][np.arange(most) < ndims[heads[:, _ENCODING], None]] = self._shapes
        chunks = np.array(self._chunks, np.int64).reshape(-1, 4)
        memory = np.array(self._memory, np.uint8)
        virtuals = np.array(self._virtuals, np.int64)
        sources = self._sources[0].build(files, self._sources[1].build()) if self._sources else None
        return Table(files, keys, tuple(self._encodings), arrays, chunks, memory, virtuals, sources)


def table_of(layout: Layout, key: str, shared: Store) -> Table:
    """A table of one array. It uses the descriptor of `shared`, a set of one, where it can."""
    plain = layout.encoding.storage in (Storage.CONTIGUOUS, Storage.CHUNKED)
    if plain and layout.file == shared.first:
        # A program may open a million small arrays, and a builder takes longer than their reads.
        chunks = _NO_CHUNKS if layout.chunks is None else layout.chunks
        row = np.array([(0, 0, layout.offset, layout.crc or len(chunks), *layout.shape)], np.int64)
        return Table(shared, (key,), (layout.encoding,), row, chunks, _NO_BYTES)
    numbers = {shared.first: 0}
    builder = TableBuilder(numbers)
    builder.add(layout)
    return builder.build(shared if len(numbers) == 1 else Store.of(list(numbers)), (key,))
