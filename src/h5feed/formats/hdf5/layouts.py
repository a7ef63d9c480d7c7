"""The allow-list: which HDF5 datasets the core may read, and where their bytes are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5i, h5z

from ...errors import damaged, printable, where
from ...layout import dtypes
from ...layout.file import File, absolute
from ...layout.layout import MOST_BYTES, Encoding, Filters, Layout, OtherFile, Storage, filter_name
from ...layout.url import Url
from ...storage.bit_fields import readable
from ...storage.handles import OPEN_FOR_WRITING, descriptor_of, load_plugins
from ...storage.names import decode
from ...storage.opening import read_at
from ...storage.remote.objects import remote_of
from ...storage.remote.stream import RemoteStream
from . import virtual
from .chunks import ChunkIndex, NotNative, filters_of, reach_of, sets_fill, written_part
from .convention_attributes import Headers
from .outside import Outside, is_elsewhere
from .types import Meaning, meaning_of

_ANY_PLUGIN = "Get its plugin from whoever wrote the file, and put it on HDF5_PLUGIN_PATH"
_IN_HDF5PLUGIN = (307, 32001, 32004, 32008, 32013, 32015, 32017, 32018, 32024, 32026, 32028, 32033)
_HOW_TO_INSTALL = {
    **dict.fromkeys(_IN_HDF5PLUGIN, "Run `pip install hdf5plugin`"),
    32020: "Run `pip install vbz-h5py-plugin`, and import `vbz_h5py_plugin` before you read",
}


class _Home(NamedTuple):
    """The file that holds a dataset. Behind an external link, it is not the one that was opened."""

    file: File
    user_block: int
    reason: str  # why nothing in it is native
    usual_heap: bool  # whether addresses and sizes take eight bytes
    descriptor: int | None  # it is set if what it reads is all that has been written

    def read(self, offset: int, size: int) -> bytes:
        if isinstance(self.file.path, Url):
            return RemoteStream(remote_of(self.file.path)).read_at(offset, size)
        assert self.descriptor is not None
        return read_at(self.descriptor, offset, size)


class _Type(NamedTuple):
    meaning: Meaning
    contiguous: dict[tuple[int, int], Encoding]  # by the number of axes, and the heap's base


# Most datasets repeat a type, so types are remembered by their encoded form.
_TYPES: dict[bytes, _Type] = {}
_MOST_TYPES = 4096


class Admission:
    """Makes the layouts of one open file."""

    def __init__(self, root: Any, file: File, native: bool, descriptor: int | None) -> None:
        self._file = file
        self._native, self._is_remote = native, isinstance(file.path, Url)
        self._number, self._own = root.fileno, self._home(root, file, descriptor)
        descriptor = self._own.descriptor if self._own.usual_heap else None
        self.headers = Headers(root, descriptor, self._own.user_block)

    def _home(self, opened: Any, file: File, descriptor: int | None) -> _Home:
        if opened.get_intent() & h5py.h5f.ACC_RDWR:
            reason = OPEN_FOR_WRITING
        elif not self._native:
            reason = "native=False"
        elif descriptor is None and not isinstance(file.path, Url):
            reason = "its file is not opened by HDF5's plain driver"
        else:
            reason = ""
        creation = opened.get_create_plist()
        return _Home(
            file,
            creation.get_userblock(),
            reason,
            creation.get_sizes() == (8, 8),
            None if reason == OPEN_FOR_WRITING else descriptor,
        )

    def layout(self, dataset: Any, key: str) -> Layout:
        home = self._own
        if dataset.fileno != self._number:
            descriptor = descriptor_of(linked := h5i.get_file_id(dataset))
            home = self._home(linked, File.of(absolute(linked.name), descriptor), descriptor)
        stored = dataset.get_type()
        code = stored.encode()
        known = _TYPES.get(code)
        if known is None:
            known = _Type(meaning_of(stored), {})
            if len(_TYPES) >= _MOST_TYPES:
                _TYPES.clear()
            _TYPES[code] = known
        dtype, reason, _, axes, terminated = known.meaning
        space = dataset.get_space()
        shape = space.get_simple_extent_dims()
        if shape is None:
            return Layout(Encoding(Storage.MEMORY, dtype, 1), (0,), home.file, null=True)
        shape += axes
        size = math.prod(shape) * dtypes.stored_size(dtype)
        # From a URL, h5py cannot read what lies in other files, so that is native or nothing.
        is_native_only = self._is_remote and is_elsewhere(dataset.get_create_plist())
        reason = reason if is_native_only else home.reason or reason
        if dtype.hasobject and not home.usual_heap:
            reason = reason or "its values have variable length, in a file with unusual addresses"
        # With a user block, an unwritten dataset reports its size minus one, and not None.
        offset = dataset.get_offset()
        placed = not reason and offset is not None and offset >= home.user_block
        if placed and dataset.get_storage_size() >= size > 0:
            if offset + size > home.file.size:
                raise damaged(where(home.file.path, key), "it is truncated")
            base = home.user_block * dtype.hasobject
            encoding = known.contiguous.get((len(shape), base))
            if encoding is None:
                encoding = known.contiguous[len(shape), base] = Encoding(
                    Storage.CONTIGUOUS, dtype, len(shape), heap_base=base, terminated=terminated
                )
            return Layout(encoding, shape, home.file, offset)
        if math.prod(filter(None, shape)) * max(dtype.itemsize, 1) > MOST_BYTES:
            raise damaged(where(home.file.path, key), f"it claims the impossible shape {shape}")
        try:
            if reason:
                raise NotNative(reason)
            return self._other_native(dataset, shape, home, known.meaning)
        except virtual.Unreadable as refusal:
            meaning = known.meaning._replace(problem=str(refusal))
            return self._fallback(dataset, shape, home, meaning, "a source cannot be read")
        except NotNative as refusal:
            if is_native_only:
                problem = f"{refusal}. That cannot be read from a URL, so download the files first"
                meaning = known.meaning._replace(problem=problem)
                return self._fallback(dataset, shape, home, meaning, str(refusal))
            return self._fallback(dataset, shape, home, known.meaning, str(refusal))

    def _other_native(
        self, opened: Any, shape: tuple[int, ...], home: _Home, meaning: Meaning
    ) -> Layout:
        creation = opened.get_create_plist()
        kind, dtype = creation.get_layout(), meaning.dtype
        if kind == h5d.COMPACT or not all(shape):
            data = _compact(h5py.Dataset(opened), dtype) if all(shape) else b""
            return Layout(Encoding(Storage.MEMORY, dtype, len(shape)), shape, home.file, data=data)
        if kind == h5d.VIRTUAL:
            return virtual.resolve(h5py.Dataset(opened), shape, home.file, meaning, _admit_sources)
        if isinstance(home.file.path, Url) and creation.get_external_count():
            return _remote_external(creation, shape, home.file.path, meaning)
        if kind != h5d.CHUNKED:
            external = creation.get_external_count()
            raise NotNative("it is in external storage" if external else "it was never written")
        filters, chunks = filters_of(creation), creation.get_chunk()
        itemsize = dtypes.stored_size(dtype) * math.prod(meaning.axes)
        index = ChunkIndex(opened, chunks, filters, itemsize, home.user_block, home.read)
        addresses, sizes = index.rows[:, 1], index.rows[:, 2]
        if np.count_nonzero(((addresses | sizes) < 0) | (sizes > home.file.size - addresses)):
            key = h5py.Dataset(opened).name
            raise damaged(where(home.file.path, key), "a chunk lies outside the file")
        written = () if index.stops is None else reach_of(index.stops, shape)
        encoding = Encoding(
            Storage.CHUNKED,
            dtype,
            len(shape),
            False,
            chunks + meaning.axes,
            filters,
            index.fill(),
            written,
            bool(written) and sets_fill(creation),
            heap_base=home.user_block * dtype.hasobject,
            terminated=meaning.terminated,
        )
        return Layout(encoding, shape, home.file, chunks=index.rows)

    def _fallback(
        self, opened: Any, shape: tuple[int, ...], home: _Home, meaning: Meaning, reason: str
    ) -> Layout:
        creation = opened.get_create_plist()
        chunked = creation.get_layout() == h5d.CHUNKED
        filters = filters_of(creation) if chunked else ()
        outside = Outside()
        if not chunked and not self._is_remote and is_elsewhere(creation):
            outside.add(h5py.Dataset(opened))
        if home.file != self._file:
            outside.files[OtherFile(home.file)] = None
        written = written_part(opened, creation, shape)
        encoding = Encoding(
            Storage.H5PY,
            meaning.dtype,
            len(shape),
            chunks=creation.get_chunk() + meaning.axes if chunked else (),
            filters=filters,
            written=written,
            fill_is_set=bool(written) and sets_fill(creation),
            added_axes=len(meaning.axes),
            reason=OPEN_FOR_WRITING if outside.written else reason,
            caveat=outside.caveat,
            problem=meaning.problem or outside.problem or _missing_filter(opened, filters),
            folder=outside.folder,
        )
        # h5py is given the original file and key, and follows the links again.
        return Layout(encoding, shape, self._file, others=tuple(outside.files))


def _admit_sources(root: Any, file: File) -> Callable[[Any, str], Layout]:
    return Admission(root, file, True, descriptor_of(root)).layout


def _remote_external(creation: Any, shape: tuple[int, ...], url: Url, meaning: Meaning) -> Layout:
    """External storage in one piece is a contiguous array in another file."""
    (name, offset, room), dtype = creation.get_external(0), meaning.dtype
    size = math.prod(shape) * dtype.itemsize
    if room < size or dtype.hasobject:
        raise NotNative("it is in external storage of several pieces")
    file = virtual.remote_file(url, decode(name))
    if offset + size > file.size:
        raise virtual.Unreadable(f"{printable(file.path)} is too short for it. Upload that again")
    encoding = Encoding(Storage.CONTIGUOUS, dtype, len(shape), terminated=meaning.terminated)
    return Layout(encoding, shape, file, offset)


def _compact(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> bytes:
    values = dtypes.mend_sequences(readable(dataset)[...], dtype)
    if not dtype.hasobject:
        return values.tobytes()
    return b"".join(dtypes.packed(values, values.size * dtypes.stored_size(dtype)))


def _missing_filter(dataset: Any, filters: Filters) -> str:
    """An optional filter that every chunk skipped does no harm."""
    for position, (number, _) in enumerate(filters):
        if h5z.filter_avail(number):
            continue
        load_plugins()
        if not h5z.filter_avail(number) and _some_chunk_uses(dataset, position):
            return (
                f"it needs the HDF5 filter {filter_name(number)} ({number}), which is not "
                f"installed. {_HOW_TO_INSTALL.get(number, _ANY_PLUGIN)}"
            )
    return ""


def _some_chunk_uses(dataset: Any, position: int) -> bool:
    if not hasattr(dataset, "chunk_iter"):
        return True
    return bool(dataset.chunk_iter(lambda chunk: None if chunk.filter_mask >> position & 1 else 1))
