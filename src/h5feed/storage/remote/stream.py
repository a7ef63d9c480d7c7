"""A remote file as a file object, for h5py and zipfile.

These make many small reads, each of which would wait for the server. So a read that misses fetches
the blocks around it, and with them those that the file's own structures say will be read next.
"""

from __future__ import annotations

import heapq
import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from .objects import BLOCK, FIRST_BYTES, RemoteObject

# Given the bytes at an address, and whether they are exactly one structure, it gives the addresses
# that they point to.
FindHints = Callable[[bytes, bool], Iterable[int]]

# A place in the order of a walk through the structures, and an address.
_Hint = tuple[tuple[int, ...], int]

_HINTED_BYTES = 2 * BLOCK
_MOST_HINTS = 512  # for one round trip
_MOST_BLOCKS = 16384
_MOST_KEPT_READ = 1 << 20


class RemoteStream(io.RawIOBase):
    """Without `keeps`, each read is a request, so a change of the file is noticed at once."""

    def __init__(self, remote: RemoteObject, keeps: bool = True) -> None:
        self.file = remote.pin(FIRST_BYTES if keeps else 1)
        self.find_hints: FindHints | None = None
        self._remote, self._keeps, self._position = remote, keeps, 0
        self._failure: BaseException | None = None
        self._hints: list[_Hint] = []
        self._hinted: set[int] = set()
        self._followed: set[int] = set()
        self._useful = 0  # hints that have come true

    def __repr__(self) -> str:
        return "<remote file>"  # HDF5 takes it for the file's name

    def check(self) -> None:
        """Raises what a read has raised. HDF5 may have reported that as a missing object."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure from None

    def hint(self, addresses: Iterable[int], place: tuple[int, ...] | None = None) -> None:
        """These will probably be read, in this order, and before those of earlier calls."""
        place = place or (-len(self._hinted),)
        for number, address in enumerate(addresses):
            if 0 < address < self.file.size and address not in self._hinted:
                self._hinted.add(address)
                heapq.heappush(self._hints, ((*place, number), address))

    def _numbers(self, offset: int, size: int) -> range:
        return range(offset // BLOCK, -(-min(offset + size, self.file.size) // BLOCK))

    def _kept(self, offset: int, size: int) -> bytes | None:
        found: list[Any] = list(map(self._remote.blocks.get, self._numbers(offset, size)))
        return None if None in found else b"".join(found)[offset % BLOCK :][:size]

    def _follow(self, address: int, data: bytes | None, place: tuple[int, ...] | None) -> None:
        """There is no `place` for what was read, as against hinted at."""
        if data and self.find_hints and address not in self._followed:
            found = list(self.find_hints(data, place is None))
            if found:
                self._followed.add(address)
                self.hint(found, place)

    def fetch(self, most_hints: int, numbers: Iterable[int] = ()) -> int:
        """Fetches these blocks and the first hints, all at once. Returns how many hints it took."""
        blocks, taken = self._remote.blocks, list[_Hint]()
        while self._hints and len(taken) < most_hints:
            place, address = heapq.heappop(self._hints)
            if (data := self._kept(address, _HINTED_BYTES)) is None:
                taken.append((place, address))
            self._follow(address, data, place)
        for number in list(blocks)[: _MOST_BLOCKS // 4] if len(blocks) > _MOST_BLOCKS else ():
            blocks.pop(number, None)
        wanted = {*numbers}.union(*(self._numbers(each, _HINTED_BYTES) for _, each in taken))
        missing, ranges = sorted(each for each in wanted if each not in blocks), []
        for _, pairs in itertools.groupby(enumerate(missing), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            ranges.append((run[0] * BLOCK, min(len(run) * BLOCK, self.file.size - run[0] * BLOCK)))
        for (offset, _), data in zip(ranges, self._remote.read(ranges), strict=True):
            self._remote.keep(offset, data)
        for place, address in taken:
            self._follow(address, self._kept(address, _HINTED_BYTES), place)
        return len(taken)

    def _read(self, offset: int, size: int) -> bytes:
        if not self._keeps or size > _MOST_KEPT_READ:
            return self._remote.read([(offset, size)])[0]
        self._useful += offset in self._hinted
        while (data := self._kept(offset, size)) is None:
            start = max(min(offset, self.file.size - FIRST_BYTES), 0)
            around = self._numbers(start, max(offset + size - start, FIRST_BYTES))
            # The more hints have come true, the more it bets on. So looking up one name in a large
            # group fetches little, and a walk through all of it takes few round trips.
            self.fetch(min(4 + 4 * self._useful, _MOST_HINTS), around)
        self._follow(offset, data, None)
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        """It is cut off at the end of the file."""
        if self._failure:
            raise self._failure
        if (size := min(size, self.file.size - offset)) <= 0:
            return b""
        try:
            return self._read(offset, size)
        except BaseException as error:
            self._failure = error
            raise

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read_at(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self.file.size - self._position, 0)) or b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.file.size)[whence]) < 0:
            raise OSError("the position lies before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
