from typing import Any

import typer

from .output import MISTAKES, Files, Json, complain, message_of, print_json, print_table, say

_MOST_ROWS = 200


def _show(path: str, arrays: list[dict[str, Any]]) -> None:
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


def inspect(files: Files, json: Json = False) -> None:
    """Show each array's shape, layout and read path, what a row costs, and what would help."""
    from ..formats.detect import Container
    from ..layout.file import absolute
    from .survey import report, survey

    reports: list[dict[str, Any]] = []
    for path in files:
        container = Container(absolute(path))
        try:
            arrays = [report(key, layout) for key, layout in survey(container).items()]
        except MISTAKES as error:
            complain(error)
            reports.append({"file": path, "error": message_of(error)})
            continue
        reports.append({"file": path, "format": container.format, "arrays": arrays})
        if not json:
            _show(path, arrays)
    if json:
        print_json(reports)
    if any("error" in each for each in reports):
        raise typer.Exit(1)
