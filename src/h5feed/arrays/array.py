"""An array in a file, indexed as NumPy indexes one in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _core
from ..errors import amount, some
from ..formats.conventions.lookup import describe_convention
from ..formats.detect import Container
from ..formats.source import parts
from ..layout.layout import Layout
from ..layout.selection import AxisSelection, Selected, select
from ..read import buffers
from ..read.preload import Decoded, fits_in_cache
from ..read.reads import explain, read_into, read_value
from ..read.table import MOST_ROW_READER_BYTES, RowReader, Table
from ..storage import limits
from ..storage.fork import Lazy, lazy
from . import views
from .attributes import Attributes
from .views import Converted

_BLOCK_BYTES = 8 << 20
_HUGE_BYTES = 1 << 30


class Array(Lazy):
    """`a[index]` equals `whole[index]`, where `whole` is what h5py or `np.load` would return.

    It can be pickled, inherited by a fork and shared by threads, and it outlives its group.
    """

    def __init__(self, container: Container, path: str, layout: Layout, table: Table) -> None:
        self._container = container
        self._path = path
        self._table = table
        self._encoding = layout.encoding
        self._shape = layout.shape
        self._null = layout.null
        self._nbytes = layout.nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        """None for HDF5's null dataspace, as in h5py."""
        return None if self._null else self._shape  # type: ignore[return-value]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._encoding.dtype

    @property
    def ndim(self) -> int:
        return 0 if self._null else len(self._shape)

    @property
    def size(self) -> int:
        return None if self._null else math.prod(self._shape)  # type: ignore[return-value]

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return self._encoding.chunks or None

    @property
    def name(self) -> str:
        return "/" + "/".join(parts(self._path))

    def astype(self, dtype: DTypeLike) -> Converted:
        wanted = np.dtype(dtype)
        return Converted(self, functools.partial(views.as_hdf5_casts, wanted), wanted)

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> Converted:
        if self.dtype.kind not in "SU" and not h5py.check_string_dtype(self.dtype):
            raise TypeError(f"{self._table.place(0)} holds {self.dtype}, which is not text.")
        convert = functools.partial(
            views.as_text, self._table.place(0), encoding or "utf-8", errors
        )
        return Converted(self, convert, np.dtype(object))

    def fields(self, names: str | Sequence[str]) -> Converted:
        names = names if isinstance(names, str) else list(names)
        convert = functools.partial(views.members, names)
        self._member_sample(names)
        return Converted(self, convert, convert(np.empty(0, self.dtype)).dtype)

    def read_direct(self, dest: NDArray[Any], source_sel: Any = None, dest_sel: Any = None) -> None:
        """Reads `a[source_sel]` into `dest[dest_sel]`, with any cast and broadcast."""
        index, place = (... if each is None else each for each in (source_sel, dest_sel))
        target, shape = dest[place], select(index, self._shape).shape
        is_view = isinstance(target, np.ndarray) and np.may_share_memory(target, dest)
        if is_view and (target.shape, target.dtype) == (shape, self.dtype):
            self.read(index, out=target)
        else:
            dest[place] = views.as_hdf5_casts(dest.dtype, self.read(index))

    @property
    def native(self) -> bool:
        """True where reads do not go through h5py or NumPy."""
        return self._encoding.native and self._container.native

    @lazy
    def attrs(self) -> Mapping[str, Any]:
        return Attributes(self._container, self._path)

    def explain(self) -> str:
        """The layout, the read path, the reason for any fallback, and what would be faster."""
        with self._container.open() as source:
            note = describe_convention(source, self._path, source.layout(self._path))
        return f"{self._table.place(0)}: {self._table.describe(0)} {note}".rstrip()

    def __repr__(self) -> str:
        return f"<h5feed.Array {self._table.place(0)}, {self.dtype} {self.shape}>"

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{self._table.place(0)} has no axes, so no length. Read it with [()].")
        return self._shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self._table.place(0)} is on disk, so reading it makes a copy.")
        return np.asarray(self.read(), dtype)

    @lazy
    def _rows(self) -> RowReader | None:
        return self._table.row_reader(self._shape[1:]) if self._shape else None

    def _few_rows(self, start: int, count: int) -> NDArray[Any]:
        """Spares them the work that a general index takes."""
        if self._rows is not None:
            return self._rows(0, start, count)
        out = buffers.empty((count, *self._shape[1:]), self._encoding.dtype)
        self._fill(Selected((AxisSelection((0,), count, start),), out.shape), out)
        return out

    def __getitem__(self, index: Any) -> Any:
        try:
            if type(index) is int or isinstance(index, np.integer):
                if self._rows is not None and 0 <= index < self._shape[0]:
                    row = self._rows(0, index)
                    return row if row.ndim else row[()]
            elif self._shape and type(index) is slice and index.step is None:
                start, stop, _ = index.indices(self._shape[0])
                if 0 < (stop - start) * self._nbytes <= MOST_ROW_READER_BYTES * self._shape[0]:
                    return self._few_rows(start, stop - start)
            elif index is Ellipsis or (type(index) is tuple and not index):
                small = 0 < self._nbytes <= MOST_ROW_READER_BYTES
                if small and self._shape:
                    return self._few_rows(0, self._shape[0])
        except _core.Fault as fault:
            raise explain(fault) from None
        except TypeError:  # a slice of floats, for which `read` has the message
            pass
        return self.read(index)

    def read(self, index: Any = ..., out: Any = None) -> Any:
        """Like `a[index]`. With `out`, an array of the result's shape and dtype, fills that."""
        if self._null:
            if index is Ellipsis or (isinstance(index, tuple) and not index):
                return h5py.Empty(self.dtype)
            raise IndexError(f"{self._table.place(0)} is null: it has no elements to index.")
        names = index if isinstance(index, list) else [index]
        if names and all(isinstance(name, str) for name in names):
            return self._members(index, out)
        try:
            selected = select(index, self._shape)
        except (IndexError, ValueError, TypeError) as error:
            raise type(error)(f"{self._table.place(0)}: {error}.") from None
        if selected.scalar and out is None and self.dtype.hasobject and self._encoding.native:
            return read_value(self._table, selected.selection)
        target = self._target(selected.shape, self.dtype, out)
        if target.flags.c_contiguous:
            self._fill(selected, target)
        else:
            target[...] = self.read(index)
        if out is not None:
            return out
        return target[()] if selected.scalar else target

    def _target(self, shape: tuple[int, ...], dtype: np.dtype[Any], out: Any) -> NDArray[Any]:
        if out is None:
            size = math.prod(shape) * dtype.itemsize
            if size > _HUGE_BYTES and size > limits.available_memory():
                raise MemoryError(
                    f"{self._table.place(0)}: this read needs {amount(size)}, which is more "
                    "memory than is available. Read it in slices."
                )
            return buffers.empty(shape, dtype)
        target = out if isinstance(out, np.ndarray) else _view(out, shape, dtype)
        if target.shape != shape or target.dtype != dtype or not target.flags.writeable:
            raise ValueError(
                f"{self._table.place(0)}: `out` must be a writable {dtype} array of shape {shape}, "
                f"not {'a' if target.flags.writeable else 'a read-only'} {target.dtype} array of "
                f"shape {target.shape}."
            )
        return target

    @lazy
    def _decoded(self) -> Decoded:
        return Decoded(self._table, [0])

    def _fill(self, selected: Selected, out: NDArray[Any]) -> None:
        table = self._table
        if self._encoding.all_or_nothing and out.nbytes:
            cached = fits_in_cache(self._nbytes)
            # An array that is read whole is probably read only once, so it is not kept.
            once = selected.shape == self._shape and len(self._shape) > 0
            if "_decoded" in vars(self) or not (cached or once):
                table = self._decoded.table
        read_into(table, 0, selected.selection, out)

    def _member_sample(self, names: str | list[str]) -> NDArray[Any]:
        try:
            return np.empty(0, self.dtype)[names]
        except (IndexError, KeyError, ValueError) as error:
            listed = some(self.dtype.names or ())
            message = f"{self._table.place(0)} has no member {names!r} (it has {listed})."
            raise type(error)(message) from None

    def _members(self, names: str | list[str], out: Any) -> Any:
        """Members of a compound, picked from a block of rows at a time."""
        sample = self._member_sample(names)
        target = self._target(self._shape + sample.shape[1:], sample.dtype, out)
        if not self._shape:
            target[...] = self.read()[names]
        elif self._nbytes:
            step = max(_BLOCK_BYTES * len(self) // self._nbytes, 1)
            for start in range(0, len(self), step):
                target[start : start + step] = self.read(slice(start, start + step))[names]
        return target if out is None else out


def _view(buffer: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array over a tensor or a writable buffer. Plain bytes take on the shape and dtype."""
    if hasattr(buffer, "numpy"):
        return np.asarray(buffer.numpy())
    view = np.asarray(memoryview(buffer))
    raw = view.dtype == np.uint8 and view.ndim == 1 and not dtype.hasobject
    if raw and view.size == math.prod(shape) * dtype.itemsize:
        return np.ndarray(shape, dtype, buffer)
    return view
