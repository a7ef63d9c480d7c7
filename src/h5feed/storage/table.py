"""The layouts of many arrays, in flat columns that forked workers share."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from ..errors import where
from . import process
from .files import File, FileSet
from .layout import Form, Layout, Storage
from .lazy import lazy

# The columns of `Table.arrays`. The shape starts at SHAPE, and is padded with zeros.
FILE, FORM, OFFSET, COUNT, SHAPE = range(5)

RecordReader = Callable[[int, int], NDArray[Any]]

_MOST_RECORD_BYTES = 1 << 20
_MOST_RESIDENT_ROW_BYTES = 64


@dataclass(frozen=True, eq=False)
class Table:
    files: FileSet
    keys: Sequence[str]  # each array's path in its file
    forms: tuple[Form, ...]
    # OFFSET is into the file, into `memory`, or to the first of COUNT rows of `chunks`.
    arrays: NDArray[np.int64]
    # As in `Layout.chunks`. For an array that h5py reads, each row starts with another file.
    chunks: NDArray[np.int64]
    memory: NDArray[np.uint8]

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, tuple(getattr(self, field.name) for field in fields(self))

    def __len__(self) -> int:
        return len(self.arrays)

    def form(self, number: int) -> Form:
        return self.forms[int(self.arrays[number, FORM])]

    def shape(self, number: int) -> tuple[int, ...]:
        return tuple(self.arrays[number, SHAPE : SHAPE + self.form(number).ndim].tolist())

    def nbytes(self, number: int) -> int:
        return math.prod(self.shape(number)) * self.form(number).dtype.itemsize

    def chunk_rows(self, number: int) -> NDArray[np.int64]:
        first, count = self.arrays[number, OFFSET : COUNT + 1]
        return self.chunks[first : first + count]

    def place(self, number: int) -> str:
        """The file and key, for a message."""
        return where(self.files.paths[self.arrays[number, FILE]], self.keys[number])

    def first_with(self, form: int) -> int:
        return int(np.argmax(self.arrays[:, FORM] == form))

    @lazy
    def native(self) -> bool:
        return all(form.native for form in self.forms)

    @lazy
    def native_forms(self) -> NDArray[np.bool_]:
        return np.array([form.native for form in self.forms])

    @lazy
    def core(self) -> _core.Table:
        return self._bind(self._resident())

    def _bind(self, resident: bool) -> _core.Table:
        forms = [
            (
                min(form.storage, Storage.H5PY),
                form.dtype.itemsize,
                form.ndim,
                form.fortran,
                form.chunks,
                form.filters,
                form.fill,
                form.skip,
            )
            for form in self.forms
        ]
        return _core.Table(self.files.core, forms, self.arrays, self.chunks, self.memory, resident)

    def _resident(self) -> bool:
        """Whether to keep these arrays in memory: a column of labels, at a system call a row."""
        budget = process.cache_budget()
        if len(self.forms) != 1 or self.forms[0].storage != Storage.CONTIGUOUS:
            return False
        form = self.forms[0]
        sizes = self.arrays[:, SHAPE : SHAPE + form.ndim].prod(axis=1, dtype=float)
        total = sizes.sum() * form.dtype.itemsize
        rows = self.arrays[:, SHAPE].sum(dtype=float) if form.ndim else 0
        if not 0 < total <= min(budget / 16, rows * _MOST_RESIDENT_ROW_BYTES):
            return False
        try:
            return not self.files.core.gathers(int(self.arrays[0, FILE]))
        except _core.Fault:  # the read that needs this file will report it
            return False

    def record_reader(self, shape: tuple[int, ...]) -> RecordReader | None:
        """A short cut to single records of this shape, if every array allows it."""
        form = self.forms[0]
        simple = all(
            each.storage == Storage.CONTIGUOUS and not each.fortran and each.dtype == form.dtype
            for each in self.forms
        )
        if simple and 0 < math.prod(shape) * form.dtype.itemsize <= _MOST_RECORD_BYTES:
            return _core.record_reader(self._bind(False), form.dtype, shape)
        return None


class TableBuilder:
    """Collects layouts. Builders that share `files`, a numbering, can share a `FileSet`."""

    def __init__(self, files: dict[File, int]) -> None:
        self._files = files
        self._forms: dict[Form, int] = {}
        self._last: tuple[Form | None, int] = (None, 0)
        self._heads = array("q")
        self._shapes = array("q")
        self._chunks = array("q")
        self._memory = bytearray()

    def _number(self, file: File) -> int:
        return self._files.setdefault(file, len(self._files))

    def add(self, layout: Layout) -> None:
        form, shape, file, offset, chunks, data, others, _ = layout
        if form is not self._last[0]:  # hashing a form is slow
            self._last = (form, self._forms.setdefault(form, len(self._forms)))
        count = 0
        if form.storage == Storage.MEMORY:
            offset = len(self._memory)
            self._memory += data
        elif form.storage != Storage.CONTIGUOUS:
            offset = len(self._chunks) // 4
            if chunks is not None:
                self._chunks.frombytes(chunks.tobytes())
            for other in others:
                self._chunks.extend((self._number(other), 0, 0, 0))
            count = len(self._chunks) // 4 - offset
        self._heads.extend((self._number(file), self._last[1], offset, count))
        self._shapes.extend(shape)

    def build(self, files: FileSet, keys: Sequence[str]) -> Table:
        heads = np.array(self._heads, np.int64).reshape(-1, SHAPE)
        ndims = np.array([form.ndim for form in self._forms], np.int64)
        most = int(ndims.max(initial=0))
        arrays = np.zeros((len(heads), SHAPE + most), np.int64)
        arrays[:, :SHAPE] = heads
        arrays[:, SHAPE:][np.arange(most) < ndims[heads[:, FORM], None]] = self._shapes
        chunks = np.array(self._chunks, np.int64).reshape(-1, 4)
        memory = np.array(self._memory, np.uint8)
        return Table(files, keys, tuple(self._forms), arrays, chunks, memory)


def table_of(layout: Layout, key: str, shared: FileSet) -> Table:
    """A table of one array. It uses the descriptor of `shared`, a set of one, where it can."""
    numbers = {shared[0]: 0}
    builder = TableBuilder(numbers)
    builder.add(layout)
    return builder.build(shared if len(numbers) == 1 else FileSet.of(list(numbers)), (key,))
