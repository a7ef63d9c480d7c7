"""Guesses from one of HDF5's structures which others will be read next.

The guesses only decide what is fetched early from a server. HDF5 itself reads every structure, so
a wrong guess costs a request and changes no value. They assume addresses of eight bytes.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# The kinds of message in an object header.
_LINK_INFO, _LINK, _LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 2, 6, 8, 16, 17
_CHUNKED = 2


def _number(data: bytes, at: int, size: int = 8) -> int:
    return int.from_bytes(data[at : at + size], "little")


def _tree_node(data: bytes) -> Iterator[int]:
    """The size of a chunk's key depends on the rank, which the node does not state."""
    kind, level, count = struct.unpack_from("<BBH", data, 4)
    if kind == 0:
        yield from (_number(data, 32 + 16 * n) for n in range(count))
    elif level:
        # The last of a key's coordinates is 0, and the address that follows is the first large one
        # after a 0 that leaves all the other keys ending in 0 too.
        for key in range(24, 8 * 35, 8):
            places = [24 + key + (key + 8) * n for n in range(count)]
            places = [at for at in places if at + 8 <= len(data)]
            if all(_number(data, at) and not _number(data, at - 8) for at in places):
                yield from (_number(data, at) for at in places)
                return


def _links(data: bytes, at: int) -> Iterator[int]:
    """The targets of hard links, whose messages lie end to end."""
    while data[at] == 1 and not (flags := data[at + 1]) & 0xE8:
        at += 2 + 8 * bool(flags & 4) + bool(flags & 16)
        width = 1 << (flags & 3)
        at += width + _number(data, at, width) + 8
        yield _number(data, at - 8)


def _message(kind: int, body: bytes) -> Iterator[int]:
    if kind == _SYMBOL_TABLE:
        yield from (_number(body, 8), _number(body, 0))
    elif kind == _CONTINUATION:
        yield _number(body, 0)
    elif kind == _LINK_INFO:
        yield from (_number(body, at + 8 * (body[1] & 1)) for at in (2, 10))
    elif kind == _LINK:
        yield from _links(body + b"\0", 0)
    elif kind == _LAYOUT and body[1] == _CHUNKED:
        yield _number(body, 3 if body[0] == 3 else len(body) - 8)


def _old_header(data: bytes) -> Iterator[int]:
    at, end = 16, 16 + _number(data, 8, 4)
    while at < end:
        kind, size = struct.unpack_from("<HH", data, at)
        yield from _message(kind, data[at + 8 : at + 8 + size])
        at += 8 + size


def _new_header(data: bytes) -> Iterator[int]:
    flags = data[5]
    at, width = 6 + 16 * bool(flags & 32) + 4 * bool(flags & 16), 1 << (flags & 3)
    at, end, lead = at + width, at + width + _number(data, at, width), 6 if flags & 4 else 4
    while at + lead <= end:
        kind, size = struct.unpack_from("<BH", data, at)
        yield from _message(kind, data[at + lead : at + lead + size])
        at += lead + size


def _addresses(data: bytes, is_exact: bool) -> Iterator[int]:
    signature = data[:4]
    if signature == b"TREE":
        yield from _tree_node(data)
    elif signature == b"SNOD":
        yield from (_number(data, 16 + 40 * n) for n in range(min(_number(data, 6, 2), 256)))
    elif signature == b"HEAP":
        yield _number(data, 24)
    elif signature == b"OHDR":
        yield from _new_header(data)
    elif signature == b"FHDB" and is_exact:  # a group's links come after a checksum
        yield from _links(data, 21)
    elif signature in (b"EAIB", b"EASB", b"FHIB") and is_exact:  # they end in a list of addresses
        yield from (_number(data, at) for at in range((len(data) - 4) % 8 + 16, len(data) - 4, 8))
    elif data[:2] == b"\1\0" and _number(data, 4, 4) == 1:
        yield from _old_header(data)


class Hints:
    """Addresses count from the superblock, which a user block may precede."""

    def __init__(self) -> None:
        self._base = 0

    def __call__(self, data: bytes, is_exact: bool) -> list[int]:
        found: list[int] = []
        with contextlib.suppress(IndexError, struct.error):  # the structure is cut off, or is none
            if data.startswith(SIGNATURE):
                base, root = {0: (24, 64), 1: (28, 68)}.get(data[8], (12, 36))
                self._base = _number(data, base) if len(data) >= base + 8 else self._base
                return [self._base + _number(data, root)] if len(data) >= root + 8 else []
            for address in _addresses(data, is_exact):
                found.append(self._base + address)
        return found
