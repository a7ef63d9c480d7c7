"""Resolves the paths, directories, globs and lists that name files, and keys within them."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import functools
import io
import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from ..errors import scrubbed, some, where
from ..formats.detect import Content, content_of
from ..formats.source import Hierarchy, Kind, first_of_each, join, parts
from ..layout.file import named
from ..layout.url import Options, Url, told_apart
from ..storage.names import decode
from ..storage.waiting import map_requests
from .urls import Listing, may_be_folder

Path = str | os.PathLike[str]
Files = Path | Iterable[Path]
Keys = str | Iterable[str]

_MANY_NAMES = 128
# How the names of backups and of unfinished downloads end.
_LEFTOVER = re.compile(
    r"(~|\.(bak|backup|bk|old|orig|save|te?mp)[0-9]*|\.(part|partial|crdownload))$", re.I
)
_DIGITS = re.compile("[0-9]+")
_MAGIC = re.compile(r"[*?\[]")


def naturally(names: Iterable[str]) -> list[str]:
    """Sorts `ep_2` before `ep_10`, and the contents of a folder together."""

    def widen(digits: re.Match[str]) -> str:
        return digits[0].zfill(40)

    return sorted(sorted(names), key=lambda name: _DIGITS.sub(widen, name).replace("/", "\0"))


def _match(tree: Hierarchy, base: str, segments: list[str]) -> Iterator[str]:
    """`base` is a group."""
    head, *rest = segments
    if head == "**":
        below = [(join(base, name), kind) for name, kind in tree.walk(base, hidden=False)]
        everything = rest in ([], ["*"])
        yield from (path for path, kind in below if everything or kind is None)
        for path, kind in () if everything else [(base, Kind.GROUP), *below]:
            if kind is Kind.GROUP:
                yield from _match(tree, path, rest)
        return
    if tree.kind(join(base, head)) or tree.lost(join(base, head)):
        names = [head]
    elif "**" in head:
        before, after = re.split(r"\*\*+", head, maxsplit=1)
        yield from _match(tree, base, [f"{before}*{after}", *rest])
        yield from _match(tree, base, [f"{before}*", "**", f"*{after}", *rest])
        return
    else:
        fits = re.compile(fnmatch.translate(head)).match
        listed = tree.children(base) if is_glob(head) else []
        names = [name for name in listed if fits(name) and (head[0] == "." or name[0] != ".")]
    for path in (join(base, name) for name in names):
        if not rest:
            yield path
        elif tree.kind(path) is Kind.GROUP:
            yield from _match(tree, path, rest)
        elif tree.lost(path):  # it may have held a match
            yield path


def is_glob(pattern: str) -> bool:
    return bool(_MAGIC.search(pattern))


def match(tree: Hierarchy, pattern: str, base: str = "") -> list[str]:
    """The paths that fit a glob, whatever they lead to. A part that exists is taken literally."""
    return naturally(set(_match(tree, base, parts(pattern))))


class _Disk(Hierarchy):
    """The file system, from its root."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.closed: dict[str, None] = {}  # the folders that could not be looked into

    def place(self) -> str:
        return where(self._pattern)

    def _note_closed(self, folder: str) -> None:
        if os.path.basename(folder) != "lost+found":  # which only root may read, on any disk
            self.closed[f"/{folder}"] = None

    def kind(self, path: str) -> Kind | None:
        if os.path.isdir(f"/{path}"):
            return Kind.GROUP
        try:
            os.lstat(f"/{path}")
        except PermissionError:
            self._note_closed(os.path.dirname(path))
            return None
        except (OSError, ValueError):
            return None
        return Kind.ARRAY  # a broken link counts, so that opening it says what is missing

    def children(self, path: str) -> list[str]:
        try:
            return os.listdir(f"/{path}")
        except PermissionError:
            self._note_closed(path)
            return []

    def is_link(self, path: str) -> bool:
        return os.path.islink(f"/{path}")

    def identity(self, path: str) -> Hashable:
        return os.path.realpath(f"/{path}")


def _closed(pattern: str, folders: list[str]) -> PermissionError:
    return PermissionError(
        errno.EACCES,
        f"{where(pattern)} may have data in {some(naturally(folders), len(folders))}, which you "
        "may not read. Ask the owner for access, or name the other folders in a list.",
    )


def _no_files(path: str, cause: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{where(path)} {cause}. Check the path.")


def _folders_among(paths: list[str]) -> set[str]:
    """On a cluster, listing a folder once is much quicker than asking about many names in it."""
    asks: dict[str, Callable[[], bool]] = {path: partial(os.path.isdir, path) for path in paths}
    for parent, count in Counter(map(os.path.dirname, asks)).items():
        if count >= _MANY_NAMES:
            with contextlib.suppress(OSError), os.scandir(parent) as entries:
                plain = (each for each in entries if each.path in asks and not each.is_symlink())
                asks.update((each.path, each.is_dir) for each in plain)
    return set(itertools.compress(asks, map_requests(lambda ask: ask(), list(asks.values()))))


def _without_folders(paths: list[str]) -> list[str]:
    folders = _folders_among(paths)
    return [path for path in paths if path not in folders]


def _each_once(paths: list[str]) -> list[str]:
    """One name for each file, however many symbolic or hard links lead to it."""
    real_folder = functools.cache(os.path.realpath)

    def identify(path: str) -> tuple[Hashable, bool]:
        folder, name = os.path.split(path)
        real = os.path.join(real_folder(folder), name)
        with contextlib.suppress(OSError):  # opening it will say what is wrong
            if stat.S_ISLNK((status := os.lstat(path)).st_mode):
                status, real = os.stat(path), os.path.realpath(path)
            if status.st_nlink > 1:  # some mounts give inode numbers that mean nothing otherwise
                return (status.st_dev, status.st_ino), real != path
        return real, real != path

    found = map_requests(identify, paths) if len(paths) > 1 else [("", False)] * len(paths)
    return first_of_each(paths, [each for each, _ in found], lambda n: found[n][1])


def _family(path: str) -> str:
    """Equal for files that are probably of one kind."""
    return os.path.splitext(path)[1].lower() or _DIGITS.sub("0", path)


def _in_folder(path: str) -> list[str]:
    try:
        names = naturally(name for name in os.listdir(path) if not name.startswith("."))
    except PermissionError:
        raise _closed(path, [path]) from None
    return _data_among(path, _without_folders([os.path.join(path, name) for name in names]))


def _data_among(folder: str, paths: list[str]) -> list[str]:
    """A file that should be data and cannot be read is kept, so that opening it says why."""
    paths = [path for path in paths if not _LEFTOVER.search(path)]
    contents = dict(zip(paths, map_requests(content_of, paths), strict=True))
    families = {_family(each) for each in paths if contents[each] is Content.DATA}

    def is_wanted(path: str) -> bool:
        if contents[path] is Content.COMPRESSED:  # unless it is kept beside what it unpacks to
            return os.path.splitext(path)[0] not in contents
        is_sibling = contents[path] is Content.UNKNOWN and _family(path) in families
        return contents[path] is Content.DATA or is_sibling

    if not (found := list(filter(is_wanted, paths))):
        raise _no_files(folder, "is a directory with no HDF5, npz or npy file directly in it")
    return found


def _in_remote_folder(url: Url) -> list[str]:
    """The URL itself, if it is no folder."""
    if not may_be_folder(url):
        return [url]
    listing = Listing(url, url.whole.rstrip("/"))
    names = naturally(name for name in listing.children("") if not name.startswith("."))
    return _data_among(url, listing.urls(names)) if names or url.endswith("/") else [url]


def _match_remote(url: Url) -> list[str]:
    may_be_folder(url)  # which refuses a scheme that cannot list
    steps = url.whole.split("/")
    if (fixed := [*map(is_glob, steps)].index(True)) < 3:
        raise ValueError(f"{where(url)} has a glob in the name of its bucket. Name one bucket.")
    listing = Listing(url, "/".join(steps[:fixed]))
    if not (found := listing.urls(match(listing, "/".join(steps[fixed:])))):
        raise _no_files(url, "matches no file")
    return found


def _literally(paths: list[str], thin: Callable[[list[str]], list[str]]) -> list[str]:
    folders, found = _folders_among([x for x in paths if not isinstance(x, Url)]), []
    for path in paths:
        if isinstance(path, Url):
            found += _in_remote_folder(path)
        else:
            found += thin(_in_folder(path)) if path in folders else [path]
    return told_apart(found)


def _listed(entries: Any, argument: str, kinds: Any) -> list[Any]:
    opened = isinstance(entries, io.IOBase | Mapping) and argument.startswith("file")
    if opened or not isinstance(entries, Iterable):
        kind = type(entries).__name__
        raise TypeError(f"`{argument}` takes a path, a glob or a list of paths, not a {kind}.")
    listed = list(entries)
    for position, entry in enumerate(listed):
        if not isinstance(entry, kinds):
            raise TypeError(
                f"`{argument}` must list paths, and {scrubbed(repr(entry))} is not one."
            )
        if not os.fsdecode(entry).strip():
            raise ValueError(
                f"`{argument}[{position}]` is blank, which is no path. Remove it. To read a list "
                "from a file, `text.splitlines()` leaves out the blank after the last line."
            )
    if not listed:
        raise ValueError(f"`{argument}` is empty. List at least one path.")
    return listed


def find_files(
    files: Files, argument: str = "files", links: bool = False, options: Options = None
) -> list[str]:
    """Absolute paths and URLs. With `links`, a directory or glob gives every name that a file has.
    `options` is the user's `storage_options`."""
    thin: Callable[[list[str]], list[str]] = list if links else _each_once
    if not isinstance(files, str | bytes | os.PathLike):
        paths = [
            named(entry, options) for entry in _listed(files, argument, str | bytes | os.PathLike)
        ]
        paths = naturally(paths) if isinstance(files, set | frozenset) else paths
        return _literally(paths, thin)
    if not os.fspath(files):
        raise FileNotFoundError(errno.ENOENT, f"`{argument}` is an empty string. Give a path.")
    path = named(files, options)
    if isinstance(path, Url):
        is_pattern = is_glob(path) and not path.is_http
        return told_apart(_match_remote(path) if is_pattern else _in_remote_folder(path))
    if os.path.lexists(path) or not is_glob(os.fsdecode(files)):
        return _literally([path], thin)
    disk = _Disk(path)
    found = _without_folders([f"/{each}" for each in match(disk, path)])
    if disk.closed:
        raise _closed(path, list(disk.closed))
    if not found:
        raise _no_files(path, "matches no file")
    return thin(found)


def tidy_keys(keys: Keys | None, argument: str) -> str | list[str] | None:
    """A glob or key as it is, and anything else as a list of strings."""
    if keys is None or isinstance(keys, str):
        return keys
    listed = [
        decode(key) if isinstance(key, bytes) else str(key)
        for key in _listed(keys, argument, (str, bytes, os.PathLike))
    ]
    return naturally(listed) if isinstance(keys, set | frozenset) else listed
