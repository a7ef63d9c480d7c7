"""Fetches the structure of many remote files at once, since h5py then opens them one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import IO, cast

from ..errors import FormatError, is_interrupt
from ..layout.url import Url
from ..storage.remote.objects import BLOCK, remote_of
from ..storage.remote.stream import RemoteStream
from ..storage.threads import on_threads
from . import npz
from .hdf5.hints import SIGNATURE, Hints

FILES_AT_A_TIME = 256
_THREADS = 64
_ROUND_TRIPS, _HINTS = 4, 48  # for each file


def _fetch_structure(url: Url) -> None:
    remote = remote_of(url)
    remote.pin()
    if not remote.has_ranges:
        return
    stream = RemoteStream(remote)
    stream.find_hints = Hints()
    if (start := stream.read_at(0, BLOCK)).startswith(b"PK"):
        with contextlib.suppress(FormatError):  # opening it will say what is wrong
            stream.hint(npz.Directory(stream.file, cast(IO[bytes], stream)).headers())
        stream.check()
    left = _HINTS * start.startswith((b"PK", SIGNATURE))
    for _ in range(_ROUND_TRIPS):
        left -= stream.fetch(left)


def for_each_url(job: Callable[[Url], object], paths: Iterable[str]) -> None:
    """An error is kept until its file is opened, unless the server cannot be reached at all."""

    def attempt(url: Url) -> None:
        try:
            job(url)
        except OSError as error:
            if isinstance(error, ConnectionError) or is_interrupt(error):
                raise
            remote_of(url).failure = error

    if urls := list({id(each): each for each in paths if isinstance(each, Url)}.values()):
        for url in urls:  # fsspec would make a client for each thread
            remote_of(url)
        on_threads(attempt, urls, _THREADS)


def look_ahead(paths: Iterable[str]) -> None:
    for_each_url(_fetch_structure, paths)


def forget(paths: Iterable[str]) -> None:
    for url in (each for each in paths if isinstance(each, Url)):
        remote_of(url).blocks.clear()
