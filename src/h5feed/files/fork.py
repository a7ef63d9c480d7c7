"""Attributes that are computed at first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from .. import _core

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without its lock, which before Python 3.12 a child inherits held
    if it is forked at the wrong moment. Threads that race all get the first result."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        return cast(T, vars(instance).setdefault(self._name, self._compute(instance)))


class PerProcess(Generic[T]):
    """A value that a forked child makes anew. `make` is given the parent's, if there was one."""

    def __init__(self, make: Callable[[T | None], T]) -> None:
        self._make = make
        self._held: tuple[int, T] | None = None

    def get(self) -> T:
        held = self._held
        if held is None or held[0] != _core.generation():
            held = self._held = (_core.generation(), self._make(held[1] if held else None))
        return held[1]
