from __future__ import annotations

import textwrap
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from ...errors import printable, some
from ..output import (
    MISTAKES,
    Files,
    Json,
    complain,
    message_of,
    print_json,
    progress,
    say,
    say_wrapped,
    width,
)
from ..paths import expand_deeply, shorthand, tidy

if TYPE_CHECKING:
    from ..catalog import Catalog
    from ..plan import Plan

_SECONDS = 4.0  # for each directory, after which the summary rests on the files seen so far
_MOST_KINDS = 12


def _plans(files: list[Catalog]) -> list[Plan]:
    from ..suggestions import suggest

    return suggest(files, lambda file: file.decoded)


def _reports(results: list[Catalog | dict[str, str]]) -> Iterator[dict[str, Any]]:
    """For the files of one path."""
    from ..survey import report
    from .attributes import read_attributes, with_groups
    from .call import flat, write

    plans = _plans([each for each in results if not isinstance(each, dict)])
    suggestions = [{"call": flat(write(x).expression), "samples": x.samples} for x in plans]
    for file in results:
        if isinstance(file, dict):
            yield file
            continue
        own = plans if len(results) == 1 else _plans([file])
        yield {
            "file": file.path,
            "format": file.container.format,
            "arrays": [report(key, layout) for key, layout in file.stored.items()],
            "conventions": file.conventions,
            "attributes": read_attributes(file.container, with_groups(file.stored)),
            "call": flat(write(own[0]).expression) if own else None,
            "suggestions": suggestions,
        }


def _show(files: list[Catalog]) -> None:
    from .overview import print_overview

    paths = [file.path for file in files]
    title = shorthand(paths) or some(paths, 3)
    say_wrapped(title if len(files) == 1 else f"{title}: {len(files):,} alike files")
    print_overview(files)
    for key, error in files[0].decoded.items():
        if isinstance(error, Exception) and error is not files[0].stored.get(key):
            say_wrapped(message_of(error))
    say("")


def _suggest(files: list[Catalog], unseen: list[str]) -> None:
    """The files that there was no time for are taken to be like the others."""
    from .call import lines, write

    if not (plans := _plans(files)):
        return say_wrapped("No array here can give a sample.")
    every = shorthand([*(each.path for each in files), *unseen]) if unseen else None
    are_all = [every and len(each.collection.used_files) == len(files) for each in plans]
    calls = [
        write(plan, every if is_all else None) for plan, is_all in zip(plans, are_all, strict=True)
    ]
    say(f"from h5feed import {', '.join(sorted(set().union(*(each.names for each in calls))))}")
    for plan, call, is_all in zip(plans, calls, are_all, strict=True):
        count = plan.samples * (len(files) + len(unseen)) // len(files) if is_all else plan.samples
        text = f"{'About ' * bool(is_all)}{count:,} sample{'s' * (count != 1)}. {call.about}"
        room = min(width(), 100)
        comment = textwrap.wrap(printable(text), room, initial_indent="# ", subsequent_indent="# ")
        for line in ("", *comment, *lines(call.expression, room)):
            say(line)


def _look(argument: str, seconds: float) -> tuple[list[Catalog | dict[str, str]], list[str]]:
    """Each file's catalog or error, and the files that there was no time for."""
    from ...formats.lookahead import FILES_AT_A_TIME, look_ahead
    from ..catalog import catalog

    def failure(path: str, error: Exception) -> dict[str, str]:
        complain(error)
        return {"file": path, "error": message_of(error)}

    try:
        paths = expand_deeply(argument)
        look_ahead(paths if len(paths) <= FILES_AT_A_TIME else [])
    except MISTAKES as error:
        return [failure(argument, error)], []
    found: dict[int, Catalog | dict[str, str]] = {}
    deadline = time.monotonic() + seconds
    with progress() as show:
        # In this order, the files that are seen in time are spread over the whole directory.
        for number in sorted(range(len(paths)), key=lambda number: f"{number:032b}"[::-1]):
            if found and time.monotonic() > deadline:
                break
            show(argument, len(found) / len(paths))
            try:
                found[number] = catalog(paths[number])
            except MISTAKES as error:
                found[number] = failure(paths[number], error)
    return [found[number] for number in sorted(found)], [
        path for number, path in enumerate(paths) if number not in found
    ]


def _summarise(arguments: list[str]) -> bool:
    """Returns whether every file could be read."""
    from ..catalog import sort_alike

    results: list[Catalog | dict[str, str]] = []
    unseen: list[str] = []
    for argument in arguments:
        found, rest = _look(argument, _SECONDS)
        results, unseen = results + found, unseen + rest
        if rest:
            say_wrapped(
                f"{argument}: this summary rests on {len(found):,} of its "
                f"{len(found) + len(rest):,} files. --json lists them all."
            )
    files = [each for each in results if not isinstance(each, dict)]
    kinds = sort_alike(files)
    if len(kinds) > (most := max(_MOST_KINDS, len(arguments))):
        kinds.sort(key=len, reverse=True)
        left = [file.path for alike in kinds[most:] for file in alike]
        say_wrapped(f"These files are of further kinds, which --json lists: {some(left)}.")
    for alike in kinds[:most]:
        _show(alike)
    if files:
        _suggest(files, unseen)
    return len(files) == len(results)


def inspect(files: Files, json: Json = False) -> None:
    """Show the arrays and attributes, what would read them faster, and datasets to start from."""
    files = tidy(files)
    if json:
        reports = [x for each in files for x in _reports(_look(each, float("inf"))[0])]
        print_json(reports)
        complete = not any("error" in each for each in reports)
    else:
        complete = _summarise(files)
    if not complete:
        raise typer.Exit(1)
