from collections.abc import Iterator
from typing import Any

import typer

from .output import MISTAKES, Files, Json, complain, counter, message_of, print_json, progress, say
from .paths import expand, tidy


def _verify_one(path: str) -> list[dict[str, Any]]:
    from ..formats.detect import Container
    from ..layout.file import absolute
    from . import compare as verify
    from . import survey

    container = Container(absolute(path))
    arrays = survey.survey(container)
    total = sum(getattr(layout, "nbytes", 0) for layout in arrays.values())
    with progress() as show:
        verdicts = verify.verify(container, arrays, counter(show, path, total))
    return [verdict._asdict() for verdict in verdicts]


def _outcomes(arguments: list[str]) -> Iterator[tuple[str, list[dict[str, Any]] | Exception]]:
    """Each file with its verdicts, or with what kept it from being read."""
    for argument in arguments:
        try:
            paths = expand(argument)
        except MISTAKES as error:
            yield argument, error
            continue
        for path in paths:
            try:
                yield path, _verify_one(path)
            except MISTAKES as error:
                yield path, error


def verify(files: Files, json: Json = False) -> None:
    """Read every array with h5feed and with h5py or NumPy, and compare, checksums included."""
    files = tidy(files)
    reports: list[dict[str, Any]] = []
    for path, arrays in _outcomes(files):
        if isinstance(arrays, Exception):
            complain(arrays)
            reports.append({"file": path, "ok": False, "error": message_of(arrays)})
            continue
        compared = [each["ok"] for each in arrays if each["ok"] is not None]
        reports.append({"file": path, "ok": all(compared), "arrays": arrays})
        if not json:
            verdict = "OK" if all(compared) else "FAILED"
            say(f"{path}: {verdict}, {sum(compared):,} of {len(compared):,} arrays match")
            for each in arrays:
                if detail := each["detail"]:
                    say(f"  {each['key']}: {detail}" if each["ok"] else f"  {detail}")
    if json:
        print_json(reports)
    elif len(reports) > 1:
        say(f"{sum(each['ok'] for each in reports):,} of {len(reports):,} files are OK.")
    if not all(each["ok"] for each in reports):
        raise typer.Exit(1)
