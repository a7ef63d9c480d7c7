"""Copies a dataset's files to a local folder in the background, and moves its reads there.

Every process that reads the dataset has a thread for this. They share out the files through the
locks in copies.py, and each takes up the copies that the others have made.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import UrlUnreachable, amount, where
from ..layout.file import File, keeps_inodes, local_path
from ..layout.url import Url
from .copies import SUBFOLDER, Copy, own_files, size_of
from .fork import PerProcess, generation
from .remote.objects import remote_of
from .store import Store
from .threads import on_threads
from .waiting import map_requests

_FILES_AT_A_TIME = 4
_PAUSE = 0.1  # seconds between looks at what other processes are copying
_MOST_RETRIES = 3  # of copies whose server has failed for as long as a request is tried
_MOST_SPARED = 1 << 30

# The copies that a thread of this process is making. File locks only keep other processes out.
_CLAIMED: PerProcess[dict[str, object]] = PerProcess(lambda _: {})


def staging_folder(stage: Any) -> str:
    """The part of the user's folder that is h5feed's own."""
    if not isinstance(stage, str | os.PathLike):
        raise TypeError(f"`stage` is the path of a folder to copy the files to, not {stage!r}.")
    if not os.fspath(stage).strip():
        raise ValueError("`stage` is blank. Give the path of a folder on a fast local disk.")
    if os.path.lexists(folder := local_path(stage, "`stage`")) and not os.path.isdir(folder):
        message = f"{where(folder)} is not a folder. Give `stage` a folder on a fast local disk."
        raise NotADirectoryError(errno.ENOTDIR, message)
    own = os.path.join(folder, SUBFOLDER)
    is_closed = (
        os.path.isdir(own) and os.stat(own).st_uid != os.getuid() and not os.access(own, os.W_OK)
    )
    return f"{own}-{os.getuid()}" if is_closed else own


def _make_folder(folder: str) -> None:
    """In a folder that every user may write to, as a node's scratch is, so may they to this one."""
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
        if os.stat(os.path.dirname(folder)).st_mode & stat.S_IWOTH:
            os.chmod(folder, 0o1777)


def _room(folder: str) -> int:
    """The bytes that copies may take. A little is spared for the other users of the disk."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    usage = shutil.disk_usage(folder)
    return usage.free - min(usage.total // 100, _MOST_SPARED)


def _last_change(path: str) -> int:
    """A file server's clock may be ahead of this machine's, so the time is never later than now."""
    try:
        return min(os.stat(path).st_ctime_ns, time.time_ns())
    except OSError:
        return 0


def download_first(paths: list[str], folder: str) -> None:
    """Copies the files whose servers know no ranges, since they cannot even be indexed in place."""
    urls = {id(x): x for x in paths if isinstance(x, Url) and not remote_of(x).has_ranges}
    copies = {key: Copy.of(remote_of(url).pin(), folder, True, 0) for key, url in urls.items()}

    def download(copy: Copy) -> None:
        url = copy.source.path
        try:
            _make_folder(folder)
            while not (copy.whole() or copy.make(copy.leftovers(own_files(folder)))):
                time.sleep(_PAUSE)  # another process is at it
        except OSError as error:
            if where(url) in str(error):
                raise
            raise OSError(
                error.errno,
                f"{where(url)} could not be downloaded to {where(os.path.dirname(folder))} "
                f"({error.strerror or error}). Give `stage` another folder.",
            ) from None

    if copies:  # no two threads may make one copy
        on_threads(download, list({x.path: x for x in copies.values()}.values()), _FILES_AT_A_TIME)
    for key, url in urls.items():
        remote_of(url).copy = copies[key].path


class Staging:
    def __init__(self, files: Store, folder: str, first_job: Callable[[], Any] | None) -> None:
        """Takes up the copies that exist, and chooses which others to make. It writes nothing.
        `first_job` is done in the folder before any copying, if it can be."""
        self._files, self._folder, self._first_job = files, folder, first_job
        self._started: int | None = None  # in which process
        self._problem, self._warned, self._retries = "", False, 0
        self._wanted: list[int] = []
        self._keeps_inodes = {
            each: keeps_inodes(each) for each in {*map(os.path.dirname, files.paths)}
        }
        self._changed = np.array(map_requests(_last_change, files.paths), np.int64)
        own, room, left_out = own_files(folder), _room(folder), []
        for number in range(len(files)):
            copy = self._copy(number)
            if copy.stem in own and (whole := copy.whole()):
                files.redirect(number, whole)
                continue
            held = sum(size_of(os.path.join(folder, name)) for name in own.get(copy.stem, ()))
            if copy.source.size - held <= room:
                room -= copy.source.size - held
                self._wanted.append(number)
            else:
                left_out.append(copy.source)
        if left_out:
            size = amount(sum(each.size for each in left_out))
            others = f" and {len(left_out) - 1:,} more" * (len(left_out) > 1)
            self._warn(f"{where(left_out[0].path)}{others}, of {size}, would not fit", 7)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_started": None, "_first_job": None}

    def _copy(self, number: int) -> Copy:
        source = self._files[number]
        with_inode = number in self._files.urls or self._keeps_inodes[os.path.dirname(source.path)]
        return Copy.of(source, self._folder, with_inode, int(self._changed[number]))

    def _warn(self, cause: str, depth: int) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Not every file is staged in {where(os.path.dirname(self._folder))}: {cause}. "
                "Such files are read in place. Free some space there, or give `stage` another "
                "folder.",
                stacklevel=depth + 1,
            )

    def tend(self) -> None:
        """Every read calls this. The first in each process starts the copying."""
        if self._started != generation():
            self._started = generation()
            with contextlib.suppress(RuntimeError):  # the process may have no more threads
                threading.Thread(target=self._run, name="h5feed-stage", daemon=True).start()
        if self._problem:
            self._warn(self._problem, 4)

    def _run(self) -> None:
        waiting = [number for number in self._wanted if number not in self._files.copies]
        job, self._first_job = self._first_job, None
        with contextlib.suppress(OSError):  # the first copy will report it
            if waiting or job:
                _make_folder(self._folder)
            if job:
                job()
        while waiting:
            attempt = functools.partial(self._attempt, own_files(self._folder))
            settled = on_threads(attempt, waiting, _FILES_AT_A_TIME)
            if waiting := [n for n, done in zip(waiting, settled, strict=True) if not done]:
                time.sleep(_PAUSE)

    def _attempt(self, own: dict[str, list[str]], number: int) -> bool:
        """Returns whether the file is settled, which it is not while somebody else copies it."""
        copy, claimed, claim = self._copy(number), _CLAIMED.get(), object()
        if claimed.setdefault(copy.path, claim) is not claim:
            return False
        try:
            whole: File | None = copy.whole() or copy.make(copy.leftovers(own))
        except OSError as error:
            if isinstance(error, UrlUnreachable) and self._retries < _MOST_RETRIES:
                self._retries += 1
                return False
            self._problem = f"copying {where(copy.source.path)} failed ({error.strerror or error})"
            return True
        finally:
            del claimed[copy.path]
        if whole:
            self._files.redirect(number, whole)
        return whole is not None

    def progress(self) -> tuple[int, int]:
        """The bytes that have been copied, by any process, and the bytes of all the files."""
        sizes, own, done = self._files.identities[:, 1], own_files(self._folder), 0
        for number in range(len(sizes)):
            if number in self._files.copies:
                done += int(sizes[number])
            elif (copy := self._copy(number)).stem in own:
                done += max(size_of(copy.partial), size_of(copy.path))
        return done, int(sizes.sum())
