"""Streams the bytes of an npy file or zip member, and never decodes more than was declared."""

from __future__ import annotations

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import H5FeedError
from ..layout.layout import ZIP_BZIP2, ZIP_DEFLATE

_BLOCK = 1 << 20
_MOST_DICTIONARY = 1 << 28


# Takes an offset and a size. It may give fewer bytes, and gives none only at the end of the file.
ReadAt = Callable[[int, int], bytes]


class DecodeError(Exception):
    """A member's bytes are not what its headers say."""


def _read(read: ReadAt, offset: int, size: int) -> bytes:
    data = read(offset, size)
    if size and not data:
        raise DecodeError(f"it is truncated, with no data at byte {offset}")
    return data


def read_exactly(read: ReadAt, offset: int, size: int) -> bytes:
    data = _read(read, offset, size)
    while len(data) < size:
        data += _read(read, offset + len(data), size - len(data))
    return data


def _lzma_decoder(properties: bytes) -> lzma.LZMADecompressor:
    rest, literal_context = divmod(properties[0], 9)
    position, literal_position = divmod(rest, 5)
    dictionary = min(int.from_bytes(properties[1:], "little"), _MOST_DICTIONARY)
    settings = {"lc": literal_context, "lp": literal_position, "pb": position}
    return lzma.LZMADecompressor(
        lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, "dict_size": dictionary, **settings}]
    )


def decode(
    read: ReadAt, address: int, stored: int, method: int | None, size: int
) -> Iterator[bytes]:
    """The first `size` bytes of a member, in blocks. `method` is None where it is stored."""
    end = address + stored
    decoder: Any = None
    try:
        if method == ZIP_DEFLATE:
            decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        elif method == ZIP_BZIP2:
            decoder = bz2.BZ2Decompressor()
        elif method is not None:  # zip puts four bytes of its own before LZMA's five
            decoder = _lzma_decoder(read_exactly(read, address + 4, 5))
            address += 9
        while size > 0:
            data = getattr(decoder, "unconsumed_tail", b"")
            if not data and getattr(decoder, "needs_input", True):
                wanted = min(end - address, _BLOCK, size + 512 if decoder else size)
                data = _read(read, address, max(wanted, 0))
                address += len(data)
            block = decoder.decompress(data, min(size, _BLOCK)) if decoder else data
            if not block and not data and address >= end:
                raise EOFError
            size -= len(block)
            yield block
            if size > 0 and decoder and decoder.eof:
                raise EOFError
    except EOFError:
        raise DecodeError("it is shorter than its header claims") from None
    except (zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, H5FeedError):
            raise
        raise DecodeError(f"it cannot be decompressed ({error})") from None
