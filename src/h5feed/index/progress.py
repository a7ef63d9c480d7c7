"""A progress bar that appears only on a terminal, and only once the work has taken a moment."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE = 1.0
_INTERVAL = 0.1


class LateProgress:
    def __init__(self, title: str) -> None:
        self._title = title
        self._bar: Progress | None = None
        terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        self._due = time.monotonic() + _PATIENCE if terminal else None

    def __enter__(self) -> LateProgress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, share: float) -> None:
        if self._due is None or time.monotonic() < self._due:
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True)
            self._bar.add_task(self._title, total=1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=share, refresh=True)
        self._due = time.monotonic() + _INTERVAL
