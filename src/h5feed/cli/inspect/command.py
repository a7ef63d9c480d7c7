from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import typer

from ...errors import some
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
from ..paths import expand, shorthand, tidy

if TYPE_CHECKING:
    from ..catalog import Catalog
    from .call import Call

_SECONDS = 4.0  # for each directory, after which the summary rests on the files seen so far
_MOST_KINDS = 12


def _call(files: list[Catalog], name: str | None = None) -> Call | None:
    from ..plan import choose
    from .call import write

    plan = choose(files, lambda file: file.decoded)
    return plan and write(plan, name)


def _report(file: Catalog) -> dict[str, Any]:
    from ..survey import report
    from .attributes import read_attributes, with_groups
    from .call import lines

    call = _call([file])
    return {
        "file": file.path,
        "format": file.container.format,
        "arrays": [report(key, layout) for key, layout in file.stored.items()],
        "conventions": file.conventions,
        "attributes": read_attributes(file.container, with_groups(file.stored)),
        "call": call and "\n".join(lines(call.expression, 1 << 30)),
    }


def _show(files: list[Catalog], name: str | None) -> None:
    """`name` stands for these files and for any that there was no time to look at."""
    from .call import lines
    from .overview import print_overview

    paths = [file.path for file in files]
    title = name or shorthand(paths) or some(paths, 3)
    say_wrapped(title if len(files) == 1 else f"{title}: {len(files):,} alike files")
    print_overview(files)
    for key, error in files[0].decoded.items():
        if isinstance(error, Exception) and error is not files[0].stored.get(key):
            say_wrapped(message_of(error))
    if (call := _call(files, name)) is None:
        say_wrapped("No array here can give a sample.")
        return
    for remark in call.remarks:
        say_wrapped(remark)
    for line in ("", call.imports, *lines(call.expression, min(width(), 100))):
        say(line)


def _look(argument: str, seconds: float) -> tuple[list[Catalog | dict[str, str]], int]:
    """Each file's catalog or error, and how many files there was no time for."""
    from ...formats.lookahead import FILES_AT_A_TIME, look_ahead
    from ..catalog import catalog

    def failure(path: str, error: Exception) -> dict[str, str]:
        complain(error)
        return {"file": path, "error": message_of(error)}

    try:
        paths = expand(argument)
        look_ahead(paths if len(paths) <= FILES_AT_A_TIME else [])
    except MISTAKES as error:
        return [failure(argument, error)], 0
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
    return [found[number] for number in sorted(found)], len(paths) - len(found)


def _summarise(arguments: list[str]) -> bool:
    """Returns whether every file could be read."""
    from ..catalog import sort_alike

    results, name = [], None
    for argument in arguments:
        found, unseen = _look(argument, _SECONDS)
        results += found
        if unseen:
            name = argument
            say_wrapped(
                f"{argument}: this summary rests on {len(found):,} of its {len(found) + unseen:,} "
                "files. --json lists them all."
            )
    files = [each for each in results if not isinstance(each, dict)]
    kinds = sort_alike(files)
    if len(arguments) > 1 or len(kinds) > 1 or len(files) < len(results):
        name = None
    if len(kinds) > (most := max(_MOST_KINDS, len(arguments))):
        kinds.sort(key=len, reverse=True)
        left = [file.path for alike in kinds[most:] for file in alike]
        say_wrapped(f"These files are of further kinds, which --json lists: {some(left)}.")
    for number, alike in enumerate(kinds[:most]):
        if number:
            say("")
        _show(alike, name)
    return len(files) == len(results)


def inspect(files: Files, json: Json = False) -> None:
    """Show the arrays and attributes, what would read them faster, and a dataset to start from."""
    files = tidy(files)
    if json:
        results = [each for argument in files for each in _look(argument, float("inf"))[0]]
        print_json([each if isinstance(each, dict) else _report(each) for each in results])
        complete = not any(isinstance(each, dict) for each in results)
    else:
        complete = _summarise(files)
    if not complete:
        raise typer.Exit(1)
