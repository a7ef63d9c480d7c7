from typing import Any

import typer

from .output import MISTAKES, Files, Json, complain, message_of, print_json, print_table, say

_MOST_ROWS = 200


def _show(path: str, arrays: list[dict[str, Any]], notes: dict[str, str]) -> None:
    say(path)
    print_table(
        ("array", "shape", "dtype", "layout", "read path", ">read per byte"),
        (
            (
                each["key"],
                "-" if each["shape"] is None else tuple(each["shape"]),
                each["dtype"] or "-",
                each["layout"] or "-",
                each["path"],
                f"{each['read_per_byte']:,.1f}" if each["read_per_byte"] else "-",
            )
            for each in arrays[:_MOST_ROWS]
        ),
    )
    if len(arrays) > _MOST_ROWS:
        say(f"... and {len(arrays) - _MOST_ROWS:,} more arrays, which --json lists.")
    for each in arrays[:_MOST_ROWS]:
        if each["advice"]:
            say(f"{each['key']}: {each['advice']}")
    for key in list(notes)[:_MOST_ROWS]:
        say(f"{key}: {notes[key]}")


def inspect(files: Files, json: Json = False) -> None:
    """Show each array's shape, layout, read path and convention, and what would read it faster."""
    from ..formats.detect import Container
    from ..layout.file import absolute
    from .survey import conventions, report, survey

    reports: list[dict[str, Any]] = []
    for path in files:
        container = Container(absolute(path))
        try:
            found = survey(container)
            notes = conventions(container, found)
        except MISTAKES as error:
            complain(error)
            reports.append({"file": path, "error": message_of(error)})
            continue
        arrays = [report(key, layout) for key, layout in found.items()]
        reports.append(
            {"file": path, "format": container.format, "arrays": arrays, "conventions": notes}
        )
        if not json:
            _show(path, arrays, notes)
    if json:
        print_json(reports)
    if any("error" in each for each in reports):
        raise typer.Exit(1)
