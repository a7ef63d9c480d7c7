"""Reads every array twice, through h5feed and through h5py or NumPy, and compares."""

from __future__ import annotations

import contextlib
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..arrays.array import Array
from ..errors import FormatError, H5FeedError, damaged, unreadable, where
from ..formats.detect import Container
from ..formats.hdf5.remote import RemoteHdf5
from ..formats.npy import MOST_HEADER_BYTES
from ..layout.dtypes import mend_sequences, same_values
from ..layout.layout import Layout
from ..layout.url import Url
from ..read.table import table_of
from ..storage import handles, limits
from ..storage.bit_fields import readable
from ..storage.names import encode
from ..storage.opening import open_file
from ..storage.store import Store
from .survey import BLOCK_BYTES, Advance, LostLink, blocks

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)

_SHUFFLED_ROWS = 16


class Verdict(NamedTuple):
    key: str
    ok: bool | None  # None where there was nothing to compare
    detail: str = ""


class _Unequal(Exception):
    """The argument says where."""


class _NoOracle(Exception):
    """There is nothing to compare an array with."""


def _compare(array: Array, layout: Layout, oracle: Any, advance: Advance) -> None:
    if layout.null:
        if oracle.shape is not None:
            raise _Unequal("its shape")
        return
    rank = len(oracle.shape)  # h5py leaves out the axes of an array type
    if oracle.shape != layout.shape[:rank]:
        raise _Unequal("its shape")
    for index in blocks(oracle.shape, oracle.dtype, layout.encoding.chunks):
        values = array[(*index, ...)]
        if not same_values(values, mend_sequences(oracle[(*index, ...)], array.dtype)):
            raise _Unequal(f"the block at {tuple(each.start for each in index)}")
        advance(values.nbytes)
    # Scattered rows take another path than blocks do.
    if rank and layout.nbytes and layout.nbytes // len(array) * _SHUFFLED_ROWS <= BLOCK_BYTES:
        rows = np.random.default_rng(0).integers(len(array), size=_SHUFFLED_ROWS).tolist()
        for row, values in zip(rows, array[rows][:, None], strict=True):
            if not same_values(values, mend_sequences(oracle[row : row + 1], array.dtype)):
                raise _Unequal(f"row {row}")


@contextlib.contextmanager
def _oracle(container: Container) -> Iterator[Any]:
    handles.load_plugins()
    if container.format == "hdf5" and isinstance(container.path, Url):
        with container.open() as source:
            yield source
    elif container.format == "hdf5":
        with handles.open_hdf5(container.path) as file:
            yield file
    else:
        with open_file(container.path) as opened:
            # Not `np.load`, which refuses an archive with anything before it.
            is_zip = container.format == "npz"
            yield (
                np.lib.npyio.NpzFile(opened.stream, max_header_size=MOST_HEADER_BYTES)
                if is_zip
                else opened.stream
            )


def _check(container: Container, key: str, layout: Layout, oracle: Any, advance: Advance) -> str:
    assert container.file is not None
    array = Array(container, key, layout, table_of(layout, key, Store.of([container.file])))
    if layout.encoding.problem:
        raise unreadable(where(container.path, key), layout.encoding.problem)
    if layout.encoding.caveat:
        raise FormatError(f"{where(container.path, key)}: {layout.encoding.caveat}.")
    if isinstance(oracle, RemoteHdf5):
        if (expected := oracle.stored(key)) is None:
            raise _NoOracle(
                f"{where(container.path, key)} is in other files, where h5py cannot follow from "
                f"a URL, so it was not compared."
            )
    elif container.format == "hdf5":
        expected = readable(oracle[encode(key)])
    elif container.format == "npy" and isinstance(container.path, Url):
        if 3 * layout.nbytes > limits.available_memory():
            raise _NoOracle(f"{where(container.path)} is too large for NumPy to load from a URL.")
        expected = np.load(oracle, max_header_size=MOST_HEADER_BYTES)
    elif container.format == "npy":
        expected = np.load(container.path, "r", max_header_size=MOST_HEADER_BYTES)
    elif 3 * layout.nbytes < limits.available_memory():
        expected = oracle[key]  # which checks the CRC
    else:
        with oracle.zip.open(key if key in oracle.zip.NameToInfo else f"{key}.npy") as stream:
            while block := stream.read(BLOCK_BYTES):
                advance(len(block))
        return "too large for NumPy to load, so only its checksum was checked"
    _compare(array, layout, expected, advance)
    return ""


def verify(
    container: Container, arrays: dict[str, Layout | FormatError], advance: Advance
) -> list[Verdict]:
    verdicts = []
    with _oracle(container) as oracle, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # NumPy's, about headers that Python 2 wrote
        for key, layout in arrays.items():
            place = where(container.path, key)
            try:
                if isinstance(layout, FormatError):
                    raise layout
                verdicts.append(Verdict(key, True, _check(container, key, layout, oracle, advance)))
            except (LostLink, _NoOracle) as error:
                verdicts.append(Verdict(key, None, f"Warning: {error}"))
            except _Unequal as spot:
                advice = "Read it with `native=False`, and report this as a bug in h5feed"
                verdicts.append(Verdict(key, False, f"{place} differs in {spot}. {advice}."))
            except (*handles.H5PY_ERRORS, *ZIP_ERRORS, MemoryError) as error:
                verdicts.append(Verdict(key, False, str(named(error, place))))
    return verdicts


def named(error: Exception, place: str) -> Exception:
    """An error from h5py or zipfile, made to name the array. h5feed's own already do."""
    if isinstance(error, H5FeedError | MemoryError):
        return error
    if isinstance(error, ZIP_ERRORS):
        return damaged(place, error)
    return handles.explain_failure(error, place)
