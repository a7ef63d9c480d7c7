"""An index in a file of its own.

The file is: the signature, the length of a JSON header (8 bytes, little-endian), the header, the
flat arrays that it lists, a CRC-32 of all that (4 bytes), and the signature again. Either
signature marks the file as one that h5feed may replace.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import hashlib
import json
import math
import os
import stat
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import deflate
import numpy as np
from numpy.typing import NDArray

from ..errors import where
from ..formats.codecs import load_codec
from ..formats.hdf5.outside import SEARCH_PATHS
from ..formats.lookahead import for_each_url
from ..layout import dtypes
from ..layout.decoding import Decoding
from ..layout.file import File, absolute, local_path
from ..layout.layout import Encoding, Recipe, Storage
from ..layout.url import Url
from ..read.table import Table
from ..storage.handles import OPEN_FOR_WRITING
from ..storage.names import Names
from ..storage.remote.objects import remote_of
from ..storage.staging import Staging, download_first
from ..storage.store import Store
from ..storage.waiting import map_requests
from .patterns import Path
from .query import FileIndex, IndexEntries, IndexQuery, Paths
from .scan import scan

_SIGNATURE = b"\x89h5feed index\r\n\x1a"
# Raise this whenever the format changes, or what a scan admits to the native path.
_VERSION = 9


def _fingerprint(query: IndexQuery) -> str:
    described = json.dumps([_VERSION, sys.byteorder, query, [*map(os.environ.get, SEARCH_PATHS)]])
    return hashlib.sha256(described.encode()).hexdigest()


def _encoding_to_json(encoding: Encoding) -> dict[str, Any]:
    plain = {
        each.name: getattr(encoding, each.name)
        for each in dataclasses.fields(encoding)
        if each.init
    }
    rich = {"dtype": dtypes.to_json(encoding.dtype), "decoding": encoding.decoding.to_json()}
    return {**plain, **rich, "fill": encoding.fill.hex()}


def _encoding_from_json(data: dict[str, Any]) -> Encoding:
    rich = {
        "storage": Storage(data["storage"]),
        "dtype": dtypes.from_json(data["dtype"]),
        "chunks": tuple(data["chunks"]),
        "terminated": tuple(map(tuple, data["terminated"])),
        "written": tuple(data["written"]),
        "filters": tuple((number, tuple(values)) for number, values in data["filters"]),
        "fill": bytes.fromhex(data["fill"]),
        "recipe": Recipe(data["recipe"]),
        "decoding": Decoding.from_json(data["decoding"]),
    }
    return Encoding(**{**data, **rich})


def _encodings(index: FileIndex) -> list[Encoding]:
    tables = [table for each in index.tables for table in each.values()]
    for table in tables:  # which grows, so that the sources of sources are visited too
        tables += [table.sources] if table.sources else []
    return [encoding for table in tables for encoding in table.encodings]


def _codecs_at_hand(index: FileIndex) -> list[int]:
    """Which of the index's filters the core can decode now. That decided what is native."""
    used = {number for encoding in _encodings(index) for number, _ in encoding.filters}
    return sorted(number for number in used if not load_codec(number))


def _change_time(file: File) -> int | None:
    """Unlike the modification time, no program can set it, so it gives away a copy that `cp -p`
    has made over the file. It is None if the file differs from what was indexed."""
    if isinstance(file.path, Url):  # its ETag does the same job
        with contextlib.suppress(FileNotFoundError):
            return 1 if remote_of(file.path).pin(1) == file else None
        return None
    try:
        status = os.stat(file.path)
    except OSError:
        return None
    is_same = File.from_status(file.path, status) == file or not file.difference()
    return status.st_ctime_ns if is_same else None


def _change_times(files: Store) -> list[int | None]:
    for_each_url(lambda url: remote_of(url).pin(1), files.urls.values())
    return map_requests(lambda number: _change_time(files[number]), range(len(files)))


def _scan_and_encode(query: IndexQuery, fingerprint: str) -> tuple[FileIndex, list[Any]]:
    began = time.time_ns()
    index = scan(query, watch_links=True)
    # A file that changed during the scan gets a time that will never match.
    times = [each if each and each <= began else 0 for each in _change_times(index.files)]
    return index, _encode(index, fingerprint, times)


def _encode(index: FileIndex, fingerprint: str, change_times: list[int]) -> list[Any]:
    entries, files = index.entries, index.files
    arrays: list[NDArray[Any]] = [entries.firsts, files.identities]
    for names in (entries.files, entries.keys, files.paths):
        arrays += [names.text, names.bounds]

    def add(table: Table) -> dict[str, Any]:
        names = table.keys.names if isinstance(table.keys, Paths) else table.keys
        assert isinstance(names, Names)
        arrays.extend(
            [names.text, names.bounds, table.numbers(), table.chunks, table.memory, table.virtuals]
        )
        return {
            "encodings": [*map(_encoding_to_json, table.encodings)],
            "sources": add(table.sources) if table.sources else None,
        }

    tables = [{name: add(table) for name, table in each.items()} for each in index.tables]
    header = {
        "fingerprint": fingerprint,
        "change times": change_times,
        "codecs": _codecs_at_hand(index),
        "arrays": [(array.itemsize, array.shape) for array in arrays],
        "tables": tables,
    }
    text = json.dumps(header).encode()
    pieces = [_SIGNATURE, len(text).to_bytes(8, "little"), text]
    pieces += [array.ravel().view(np.uint8).data for array in arrays]  # type: ignore[misc]
    checksum = 0
    for piece in pieces:
        checksum = deflate.crc32(piece, checksum)
    return [*pieces, checksum.to_bytes(4, "little"), _SIGNATURE]


def _urls_of(paths: Names, query: IndexQuery) -> dict[int, Url]:
    """The cache has no secrets, so each remote file takes those of the query's, or of one that it
    lies beside or below."""
    given = {str(x): x for each in query.files for x in each if isinstance(x, Url)}
    folders = {name.rpartition("/")[0]: url for name, url in given.items()}

    def find(name: str) -> Url | None:
        folder = name
        while name not in given and (folder := folder.rpartition("/")[0]):
            if url := folders.get(folder):
                below = name[len(folder) + 1 :]
                return url.beside(
                    unquote(below, errors="surrogateescape") if url.is_http else below
                )
        return given.get(name)

    return {n: url for n, name in enumerate(paths if given else ()) if (url := find(name))}


def _decode_table(
    described: dict[str, Any], take: Callable[[], Any], files: Store, entries: IndexEntries | None
) -> Table:
    """`take` gives the next array. A table of sources has no `entries`."""
    names, encodings = Names(take(), take()), map(_encoding_from_json, described["encodings"])
    return Table(
        files,
        names if entries is None else Paths(entries, names),
        tuple(encodings),
        take(),
        take(),
        take(),
        take(),
        described["sources"] and _decode_table(described["sources"], take, files, None),
    )


def _decode(content: memoryview, fingerprint: str, query: IndexQuery) -> FileIndex:
    """Raises ValueError, among others, unless the content is whole, current and for this query."""
    body, checksum = content[: -len(_SIGNATURE) - 4], content[-len(_SIGNATURE) - 4 :][:4]
    if deflate.crc32(body) != int.from_bytes(checksum, "little"):
        raise ValueError("damaged")
    start = len(_SIGNATURE) + 8
    offset = start + int.from_bytes(body[start - 8 : start], "little")
    header = json.loads(bytes(body[start:offset]))
    if header["fingerprint"] != fingerprint:
        raise ValueError("made for something else")
    arrays = []
    for itemsize, shape in header["arrays"]:
        flat = np.frombuffer(
            body, np.int64 if itemsize == 8 else np.uint8, math.prod(shape), offset
        )
        arrays.append(flat.reshape(shape).copy())
        offset += flat.nbytes
    take = iter(arrays).__next__
    firsts, identities = take(), take()
    entries = IndexEntries(Names(take(), take()), Names(take(), take()), firsts)
    paths = Names(take(), take())
    files = Store(paths, identities, _urls_of(paths, query))

    tables = [
        {name: _decode_table(one, take, files, entries) for name, one in each.items()}
        for each in header["tables"]
    ]
    index = FileIndex(entries, files, tables)
    if header["codecs"] != _codecs_at_hand(index):
        raise ValueError("made with other codecs")
    if not _depends_only_on_files(index) or header["change times"] != _change_times(files):
        raise ValueError("out of date")
    return index


def _depends_only_on_files(index: FileIndex) -> bool:
    return not any(
        encoding.problem
        or encoding.caveat
        or encoding.reason == OPEN_FOR_WRITING
        or (encoding.folder and encoding.folder != os.getcwd())
        for encoding in _encodings(index)
    )


def _read(path: str) -> bytes:
    """Empty where there is no cache yet. Raises where there is some other file."""
    try:
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                start = file.read(len(_SIGNATURE))
                file.seek(max(file.seek(0, os.SEEK_END) - len(_SIGNATURE), 0))
                if _SIGNATURE.startswith(start) or file.read() == _SIGNATURE:
                    file.seek(0)
                    return file.read()
    except FileNotFoundError:  # it may also go between the two looks
        return b""
    raise _Occupied(
        f"{where(path)} exists and is not an h5feed index cache, so it was left as it is. "
        "Give `index_cache` the path of a new file."
    )


class _Occupied(FileExistsError, ValueError):
    """Both a bad argument and a file in the way."""


def _write(path: str, pieces: list[Any] | None) -> None:
    """Ranks that start together each write a whole file, and the last rename wins. Without
    `pieces`, it only checks that it could write."""
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".h5feed-{uuid.uuid4().hex}.tmp")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(temporary, "xb") as file:
            file.writelines(pieces or ())
        if pieces:
            os.replace(temporary, path)
    except OSError as error:
        raise OSError(
            error.errno or errno.EIO,
            f"{where(path)} cannot be written: {error.strerror}. "
            "Give `index_cache` a path in a writable folder.",
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def without_cache(files: list[str], cache: Path | None) -> list[str]:
    """A glob may match the cache that an earlier start wrote."""
    if cache is None:
        return files
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"`index_cache` is the path of a file to keep the index in, not {cache!r}.")
    path = local_path(cache, "`index_cache`")
    return [file for file in files if file != path] if path in files and _read(path) else files


def _load(content: bytes, fingerprint: str, query: IndexQuery) -> FileIndex | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, StopIteration):
        return _decode(memoryview(content), fingerprint, query)
    return None


def load_or_scan(query: IndexQuery, cache: Path | None) -> FileIndex:
    if cache is None:
        return scan(query)
    path, fingerprint = os.path.realpath(absolute(cache)), _fingerprint(query)
    if index := _load(_read(path), fingerprint, query):
        return index
    _write(path, None)  # before the scan, which can take long
    index, pieces = _scan_and_encode(query, fingerprint)
    _read(path)  # the scan may have taken long enough for another file to appear
    _write(path, pieces)
    return index


def load_staged(
    query: IndexQuery, cache: Path | None, folder: str
) -> tuple[FileIndex, Staging | None]:
    """Unless the user has a cache, one is kept beside the copies to spare later runs the scan."""
    paths = [path for each in query.files for path in each]
    for_each_url(lambda url: remote_of(url).pin(1), paths)
    download_first(paths, folder)
    fingerprint, save = _fingerprint(query), None
    path, index = os.path.join(folder, f"{os.getuid()}-{fingerprint[:32]}.index"), None
    with contextlib.suppress(OSError):
        if cache is None and os.stat(path).st_uid == os.getuid():
            index = _load(_read(path), fingerprint, query)
    if cache is not None:
        index = load_or_scan(query, cache)
    elif index is None:
        index, pieces = _scan_and_encode(query, fingerprint)
        save = functools.partial(_write, path, pieces)
    if any(encoding.reason == OPEN_FOR_WRITING for encoding in _encodings(index)):
        return index, None  # what is on disk may not be what h5py reads
    return index, Staging(index.files, folder, save)
