"""Turns the paths on a command line into files, and files back into a short way to name them."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Sequence

import typer

from ..layout.url import Url, without_secrets
from .output import complain


def tidy(arguments: Sequence[str]) -> list[str]:
    """Makes URLs safe to show, and refuses a blank. That usually comes from an unset shell
    variable, and would mean the working directory."""
    for position, argument in enumerate(arguments, 1):
        if not argument.strip():
            complain(f"Path {position} is blank. Give a path, or `.` for the working directory.")
            raise typer.Exit(2)
    return list(map(without_secrets, arguments))


def expand(argument: str) -> list[str]:
    """The files that a path, directory or glob stands for, spelled as the user began them."""
    from ..layout.file import absolute
    from ..scan.patterns import find_files

    found, path = find_files(argument), absolute(argument)
    if isinstance(path, Url):
        return found
    if os.path.isdir(path):
        return [os.path.join(argument, os.path.basename(each)) for each in found]
    return [argument] if found == [path] else found


def expand_deeply(argument: str) -> list[str]:
    """Like `expand`, but a directory also stands for the files in the folders below it."""
    from ..layout.file import absolute

    found = []
    for folder, inner, names in os.walk(root := absolute(argument)):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        with contextlib.suppress(FileNotFoundError):  # it has no data file
            found += (
                expand(argument.rstrip("/") + folder.removeprefix(root) or "/") if names else []
            )
    return found or expand(argument)


def _shared_start(names: Sequence[str]) -> str:
    first, last = min(names), max(names)
    return next((first[:at] for at in range(len(first)) if first[at] != last[at]), first)


def wildcard(names: Sequence[str]) -> str:
    """A glob that keeps the start and the end that the names share, without their digits."""
    if len(names) == 1:
        return glob.escape(names[0])
    start = _shared_start(names)
    end = _shared_start([name[len(start) :][::-1] for name in names])[::-1]
    digits = "0123456789"
    return f"{glob.escape(start.rstrip(digits))}*{glob.escape(end.lstrip(digits))}"


def shorthand(paths: Sequence[str]) -> str | None:
    """A path, directory or glob that stands for these files and no others."""
    from ..layout.file import absolute
    from ..scan.patterns import find_files

    if len(paths) == 1:
        return paths[0]
    wanted = sorted(map(absolute, paths))
    levels = zip(*(path.split("/") for path in paths), strict=False)
    start, end = os.path.dirname(_shared_start(paths)), wildcard([*{*map(os.path.basename, paths)}])
    globs = (
        "/".join(wildcard([*{*each}]) for each in levels),
        os.path.join(glob.escape(start), "**", end),
    )
    for candidate in (os.path.dirname(paths[0]) or ".", *globs):
        with contextlib.suppress(OSError, ValueError):
            if sorted(map(str, find_files(candidate))) == wanted:
                return candidate
    return None
