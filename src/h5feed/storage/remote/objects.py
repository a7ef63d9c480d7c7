"""A remote file, pinned to the version that was first seen. Every later reply must be of that."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import os
import ssl
import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ... import _core
from ...errors import changed, where
from ...layout.file import File
from ...layout.url import Url, target_of
from .. import limits
from ..fork import Lazy, import_late, lazy
from . import failures, schemes

BLOCK = 4096
FIRST_BYTES = 64 << 10
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")

# The size, the ETag, the Last-Modified, and whether the server knows ranges.
_Version = tuple[int, bytes, bytes, bool]

_SIGNED: weakref.WeakValueDictionary[int, RemoteObject] = weakref.WeakValueDictionary()


def _sign_anew(number: int) -> None:
    """The core asks for this when an address has been refused."""
    if remote := _SIGNED.get(number):
        # This thread may hold h5py's lock, which fsspec's would wait for if it collected garbage.
        collects = gc.isenabled()
        gc.disable()
        try:
            with contextlib.suppress(OSError):  # the old address then gives the error
                remote.sign()
        finally:
            if collects:
                gc.enable()
        remote.core.set_origin(remote.address.url)


@functools.cache
def _load_curl(library: str) -> None:
    _core.load_curl(library, _sign_anew)


def _certificates() -> str:
    """The wheel's libcurl would look where the system that built it kept them."""
    chosen = (*map(os.environ.get, _CERTIFICATE_VARIABLES), ssl.get_default_verify_paths().cafile)
    return next(filter(None, chosen), None) or str(import_late("certifi").where())


class RemoteObject(Lazy):
    """It is pickled with its address and its version, so that a worker asks for neither again."""

    def __init__(self, url: Url) -> None:
        schemes.require_known(url)
        self.url = url
        self.sign()
        self._library()
        self.copy: str | None = None  # a local copy, which is read if the server knows no ranges
        self.blocks: dict[int, bytes] = {}  # what indexing has fetched, by the number of the block
        self.failure: OSError | None = None  # met while looking ahead, and not yet reported
        self._version: _Version = (-1, b"", b"", True)
        self._resolved, self._tag = b"", 0

    def _library(self) -> str:
        pycurl = schemes.package(self.url, "pycurl")
        return str(getattr(pycurl, "_pycurl", pycurl).__file__)

    def sign(self) -> None:
        self.address, self._signed_at = schemes.address_of(self.url), time.time()

    def __getstate__(self) -> dict[str, Any]:
        resolved = self.core.resolved() if "core" in vars(self) else self._resolved
        return {**super().__getstate__(), "blocks": {}, "_resolved": resolved}

    @lazy
    def core(self) -> _core.Remote:
        _load_curl(self._library())
        address = self.address
        if address.is_signed:
            _SIGNED[id(self)] = self
        return _core.Remote(
            address.url,
            address.headers,
            os.fsencode(_certificates()),
            self._resolved,
            self._version,
            id(self) * address.is_signed,
            limits.retry_seconds(),
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _core.Fault as fault:
            kind, detail, code = fault.args[:3]
            place = where(self.url)
            if kind == 0:
                message = f"{place} cannot be read: {detail} failed with {os.strerror(code)!r}."
                raise OSError(code, message) from None
            if kind == 1:
                raise changed(place, detail) from None
            raise failures.explain(self.url, place, code, detail) from None

    def pin(self, size: int = FIRST_BYTES) -> File:
        """The first call asks the server, and keeps so many of the first bytes as blocks."""
        if failure := self.failure:
            self.failure = None
            raise failure
        if self._version[0] < 0:
            if (
                self.address.is_signed
                and time.time() - self._signed_at > schemes.SIGNED_SECONDS / 2
            ):
                self.sign()
                vars(self).pop("core", None)
            with self._explaining():
                version, start = self.core.probe(size)
            # Without a tag or a time, nothing shows that a later run sees the same version.
            mark = version[1] or version[2] or self.url.scan or uuid.uuid4().bytes
            digest = hashlib.sha256(self.target.encode() + b"\0" + mark).digest()
            self._tag, self._version = int.from_bytes(digest[:8], "little", signed=True), version
            self.keep(0, start)
        return File(self.url, self._tag, self.size, 0)

    @property
    def size(self) -> int:
        return self._version[0]

    @property
    def target(self) -> str:
        """Says which file is meant. It may hold a secret, so only its digest may be stored."""
        return target_of(self.address.url)

    @property
    def has_version(self) -> bool:
        return bool(self._version[1] or self._version[2])

    @property
    def has_ranges(self) -> bool:
        return self._version[3]

    def keep(self, offset: int, data: bytes) -> None:
        """The offset is that of a block."""
        stop = len(data) if offset + len(data) == self.size else len(data) // BLOCK * BLOCK
        for at in range(0, stop, BLOCK):
            self.blocks[(offset + at) // BLOCK] = data[at : at + BLOCK]

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Each range is an offset and a size, and lies within the file."""
        if self.copy:
            with open(self.copy, "rb") as copy:
                return [os.pread(copy.fileno(), size, offset) for offset, size in ranges]
        if not self.has_ranges:
            raise failures.explain(self.url, where(self.url), failures.NO_RANGES)
        with self._explaining():
            return self.core.read(list(ranges))

    def check(self) -> None:
        """Asks the server whether it still has this version."""
        self.read([(0, min(self.size, 1))])

    def download(self, descriptor: int) -> None:
        with self._explaining():
            self.core.download(descriptor)


def remote_of(url: Url) -> RemoteObject:
    """The object stays with its name, also through a pickle."""
    if "remote" not in vars(url):
        vars(url).setdefault("remote", RemoteObject(url))
    remote: RemoteObject = vars(url)["remote"]
    return remote
