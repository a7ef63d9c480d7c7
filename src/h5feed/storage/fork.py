"""State that belongs to one process. This is the only Python module that knows about fork.

A child has only the thread that forked, so a lock that another thread held stays locked for good.
Each process therefore has its own locks, and a fork waits for an import that is in progress.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

from .. import _core

T = TypeVar("T")

generation = _core.generation

_IMPORTING = threading.RLock()


def _wait_for_import() -> None:
    """h5py's own hook may have taken its lock already, and the import may need that lock."""
    if _IMPORTING.acquire(blocking=False):
        return
    h5py_lock: Any = getattr(sys.modules.get("h5py._objects"), "phil", None)
    if held := h5py_lock is not None and h5py_lock._is_owned():
        h5py_lock.release()
    _IMPORTING.acquire()
    if held:
        h5py_lock.acquire()


# These modules take locks before a fork too. Hooks that are registered later run earlier.
importlib.import_module("concurrent.futures.thread")
importlib.import_module("logging")
os.register_at_fork(
    before=_wait_for_import, after_in_parent=_IMPORTING.release, after_in_child=_IMPORTING.release
)


def forks() -> tuple[int, int]:
    """Changes with every fork, in the parent as well as in the child."""
    return generation(), _core.children()


def import_late(name: str) -> ModuleType:
    """Imports a module at first use. Every import that is not at the top of a file goes here."""
    with _IMPORTING:
        return importlib.import_module(name)


class PerProcess(Generic[T]):
    """A value that a forked child makes anew. `make` is given the parent's, if there was one."""

    def __init__(self, make: Callable[[T | None], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        now = generation()
        if now not in self._values:
            inherited = self._values[max(self._values)] if self._values else None
            self._values.setdefault(now, self._make(inherited))
        return self._values[now]


_LOCKS: PerProcess[dict[tuple[int, str], Any]] = PerProcess(lambda _: {})


class lazy(Generic[T]):
    """Like `functools.cached_property`, but of several threads only one computes the value."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        values, locks, key = vars(instance), _LOCKS.get(), (id(instance), self._name)
        with locks.setdefault(key, threading.RLock()):
            if self._name not in values:
                values[self._name] = self._compute(instance)
        locks.pop(key, None)
        return cast(T, values[self._name])


class Lazy:
    """A base class that leaves `lazy` attributes out of pickles."""

    def __getstate__(self) -> dict[str, Any]:
        kind = type(self)
        return {k: v for k, v in vars(self).items() if not isinstance(getattr(kind, k, None), lazy)}
