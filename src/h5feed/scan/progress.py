"""A progress bar that appears only on a terminal, and only once the work has taken a moment."""

from __future__ import annotations

import sys
import time
from typing import Any

from ..storage.fork import import_late

_PATIENCE = 1.0  # seconds before the bar appears
_INTERVAL = 0.1


class LateProgress:
    def __init__(self, title: str) -> None:
        self._title = title
        self._bar: Any = None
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
            console = import_late("rich.console").Console(stderr=True)
            bars = import_late("rich.progress")
            self._bar = bars.Progress(console=console, auto_refresh=False, transient=True)
            self._bar.add_task(self._title, total=1)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=share, refresh=True)
        self._due = time.monotonic() + _INTERVAL
