"""The exceptions, and the pieces that their messages are made of."""

from __future__ import annotations

import functools
import itertools
import re
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any

_SECRETS = re.compile(r"""\?[\w-]+=[^\s'"]*|(?:(?<=://)|(?<=:/))[^/\s:]*:[^/\s]*@""")


class H5FeedError(Exception):
    """The base of the errors for which Python has no built-in type."""


class FormatError(H5FeedError, OSError):
    """A file is damaged, or is not of a kind that h5feed reads."""


class FileChangedError(H5FeedError, OSError):
    """A file changed after it was indexed."""


class UrlNotFound(H5FeedError, FileNotFoundError):
    """A server has no such file."""


class UrlRefused(H5FeedError, PermissionError):
    """A server does not accept the credentials."""


class UrlUnreachable(H5FeedError, ConnectionError):
    """A server gives no usable answer."""


class TextError(UnicodeDecodeError):
    """Unlike its base, it is made from a message alone, as a DataLoader does for a worker's."""

    def __init__(self, message: str) -> None:
        super().__init__("utf-8", b"", 0, 0, message)
        self.args = (message,)

    def __str__(self) -> str:
        return self.reason


class CastError(ValueError):
    """A value does not fit the type that it is cast to. dataset/misfits.py finds out which."""


class FallbackWarning(UserWarning):
    """A dataset reads through h5py or NumPy: the values are the same, but come more slowly."""


def printable(text: object) -> str:
    """Escapes control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def scrubbed(text: object) -> str:
    """Like `printable`. It also drops the password and the query of a URL that is not where one
    was expected, or is mistyped."""
    text = printable(text)
    return _SECRETS.sub("", text) if "?" in text or "@" in text else text


def quoted(name: object) -> str:
    return f'"{scrubbed(name)}"'


def where(path: str, key: str | None = None) -> str:
    """How a message starts."""
    return scrubbed(path) if key is None else f"{scrubbed(path)}: {quoted(key)}"


def some(names: Sequence[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    listed = ", ".join(scrubbed(name) for name in names[:most]) or "nothing"
    return listed if len(names) <= most else f"{listed} and {len(names) - most:,} more"


def amount(size: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def changed(place: str, cause: str) -> FileChangedError:
    return FileChangedError(
        f"{place} changed after it was indexed: {cause}. "
        "Let the writer finish, then open the file or build the dataset again."
    )


def damaged(place: str, cause: object) -> FormatError:
    return FormatError(
        f"{place} is damaged: {printable(cause)}. Download it again, or restore it from a copy."
    )


def unreadable(place: str, problem: str) -> FormatError:
    return FormatError(f"{place} cannot be read: {problem}.")


def name_of(function: object) -> str:
    """One of the user's callables, for a message."""
    return printable(getattr(function, "__qualname__", None) or " ".join(repr(function).split()))


def add_note(error: BaseException, note: str) -> None:
    """Like the method of that name, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception came from outside the work that it ended, as Ctrl-C does.

    A signal handler can raise any type, so the traceback is searched for one. A handler that is no
    longer installed is recognised by its argument, which is the frame that it interrupted.
    """
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        values = [v[-1] if type(v) is tuple and v else v for v in frame.f_locals.values()]
        if frame.f_code in handlers or any(value is caller for value in values):
            return True
    return not isinstance(error, Exception)


def call_user(function: Callable[..., Any], value: Any, **options: Any) -> Any:
    """Calls a transform or a `collate_fn`."""
    try:
        return function(value, **options)
    except StopIteration as error:  # a loop over batches would take it for the end of the epoch
        raise RuntimeError(
            f"{name_of(function)} raised StopIteration. An iterator that it uses has probably run "
            "out."
        ) from error
