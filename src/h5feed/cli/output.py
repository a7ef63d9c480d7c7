"""Results go to standard output; progress and errors to standard error."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ..errors import H5FeedError, printable

MISTAKES = (H5FeedError, OSError, ValueError, TypeError, LookupError, MemoryError, ImportError)

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Files = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="HDF5, npz or npy files, or directories of them."),
]


def _console(stderr: bool = False) -> Console:
    # Names come from files, so nothing is taken for markup.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal and not os.environ.get("COLUMNS", "").isdigit():
        console.width = 1000
    return console


def message_of(error: object) -> str:
    if isinstance(error, OSError) and error.strerror and not error.filename:
        return error.strerror
    return str(error.args[0] if isinstance(error, KeyError) else error)


def complain(error: object, title: str = "Error") -> None:
    _console(stderr=True).print(f"{title}: {printable(message_of(error))}", soft_wrap=True)


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def width() -> int:
    return _console().width


def say_wrapped(text: str, indent: int = 0) -> None:
    """Breaks the text to fit the terminal, and indents the lines that continue it."""
    console = _console()
    room = max(console.width - indent - 2, 1)
    for number, line in enumerate(Text(printable(text)).wrap(console, room, overflow="fold")):
        margin = " " * (indent + 2 * bool(number))
        console.print(margin + line.plain.rstrip(), soft_wrap=True)


def fits(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> bool:
    """Whether a table fits the terminal without breaking a cell."""
    cells = zip([name.lstrip(">") for name in columns], *rows, strict=True)
    widths = [max(cell_len(printable(cell)) for cell in column) for column in cells]
    return sum(widths) + 3 * (len(widths) - 1) <= width()


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with ">" is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        justify: Any = "right" if name.startswith(">") else "left"
        table.add_column(name.lstrip(">"), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    _console().print(table)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Gives a function to call with what is being done, and the share that is finished."""
    console = _console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # The bar gets no refresh thread, which would disturb timings and be forked into workers.
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task, shown = bar.add_task("", total=1), ("", -1)

    def show(title: str, share: float) -> None:
        nonlocal shown
        if shown != (shown := (title, int(share * 500))):
            bar.update(task, description=printable(title), completed=share, refresh=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield show


def counter(show: Callable[[str, float], None], title: str, total: int) -> Callable[[int], None]:
    """Turns `show` into a function that is told of each further amount."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        show(title, done / max(total, 1))

    return advance
