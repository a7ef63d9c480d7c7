"""A remote HDF5 file, whose external links h5feed follows itself.

Given a file object, HDF5 looks for the target of an external link in that same object, and so
gives the wrong array or none. It must therefore never see a path that crosses such a link.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...errors import printable, quoted, unreadable, where
from ...layout.file import File
from ...layout.layout import Layout, Storage
from ...layout.url import Url
from ...storage.remote.objects import remote_of
from ...storage.remote.stream import RemoteStream
from ..source import Kind, Source, first_of_each, join, parts
from .links import MOST_LINKS
from .outside import ONLY_BESIDE, opened_stream
from .references import Addresses
from .source import Hdf5


class _Place(NamedTuple):
    source: Hdf5
    path: str
    crossed: bool = False  # whether an external link led there
    lost: str = ""  # why one could not be followed


class RemoteHdf5(Source):
    def __init__(self, own: Hdf5, open_linked: Callable[[Url], Hdf5]) -> None:
        self.file, self._own, self._open_linked = own.file, own, open_linked
        self._sources: dict[str, Hdf5 | None] = {own.file.path: own}
        self._groups: dict[str, _Place] = {}

    def _linked(self, source: Hdf5, name: str, inside: str) -> Hdf5 | str:
        """The file that a link names, or else why it cannot be had."""
        assert isinstance(source.file.path, Url)
        link = f"links to {quoted(inside)} in {printable(name)}"
        if (url := source.file.path.beside(name)) is None:
            return f"{link}, but {ONLY_BESIDE}"
        if url not in self._sources:
            try:
                self._sources[url] = self._open_linked(url)
            except FileNotFoundError:
                self._sources[url] = None
        return self._sources[url] or f"{link}, which is missing. Restore that file"

    def _walk(self, place: _Place, path: str, links: Iterator[int]) -> _Place:
        """`links` counts the links that have been followed."""
        place = place._replace(path="") if path.startswith("/") else place
        for name in parts(path):
            if place.lost:
                break
            target = place.source.link_target(join(place.path, name))
            if target is None:
                place = place._replace(path=join(place.path, name))
            elif next(links) >= MOST_LINKS:
                place = place._replace(lost="is a link that leads in a circle")
            elif isinstance(target, str):
                place = self._walk(place, target, links)
            elif isinstance(other := self._linked(place.source, *target), str):
                place = place._replace(lost=other)
            else:
                place = self._walk(_Place(other, "", True), target[1], links)
                if not place.lost and not place.source.kind(place.path):
                    missing = f"links to {quoted(target[1])} in {printable(target[0])}"
                    place = place._replace(lost=f"{missing}, which is missing. Restore that file")
        return place

    def _group(self, steps: list[str]) -> _Place:
        if (path := "/".join(steps)) not in self._groups:
            self._groups[path] = self._find(path)
        return self._groups[path]

    def _find(self, path: str) -> _Place:
        if "\0" in path or not (steps := parts(path)):
            return _Place(self._own, path)
        place = self._walk(self._group(steps[:-1]), steps[-1], itertools.count())
        return place if place.crossed or place.lost else _Place(self._own, path)

    def _ask(self, method: Callable[..., Any], path: str, *more: Any) -> Any:
        if (place := self._find(path)).lost:
            raise unreadable(where(self.file.path, path), f"it {place.lost}")
        return method(place.source, place.path, *more)

    def kind(self, path: str) -> Kind | None:
        return None if (place := self._find(path)).lost else place.source.kind(place.path)

    def lost(self, path: str) -> str:
        return self._find(path).lost

    def is_link(self, path: str) -> bool:
        *above, name = parts(path)
        place = self._group(above)
        return bool(place.lost or place.source.link_target(join(place.path, name)))

    def layout(self, path: str) -> Layout | None:
        if (place := self._find(path)).lost:
            return None
        layout = place.source.layout(place.path)
        if layout and place.crossed and layout.encoding.storage == Storage.H5PY:
            return layout._replace(encoding=dataclasses.replace(layout.encoding, path=place.path))
        return layout

    def stored(self, path: str) -> Any:
        """The h5py dataset. It is None if its values are in other files."""
        return self._ask(Hdf5.dataset, path)

    def linked_files(self) -> list[File]:
        return [each.file for each in self._sources.values() if each and each is not self._own]

    def identity(self, path: str) -> Hashable:
        return self._find(path).source.file, self._ask(Hdf5.identity, path)[1]

    def distinct(self, paths: list[str]) -> list[str]:
        if all(self._find(path) == (self._own, path, False, "") for path in paths):
            return self._own.distinct(paths)
        found = [self.identity(path) if self.kind(path) else path for path in paths]
        return first_of_each(paths, found, lambda number: self.is_link(paths[number]))

    def follow(self, references: Iterable[Any], holder: str) -> list[str]:
        if self._find(holder).crossed:
            problem = (
                "its references are into a file behind an external link. Open that file itself"
            )
            raise unreadable(where(self.file.path, holder), problem)
        return self._own.follow(references, holder)

    def children(self, path: str) -> list[str]:
        return list(self._ask(Hdf5.children, path))

    def objects(self, path: str) -> list[str]:
        return list(self._ask(Hdf5.objects, path))

    def values(self, path: str, index: Any = ()) -> Any:
        return self._ask(Hdf5.values, path, index)

    def extents(self, path: str) -> list[tuple[int, bool]]:
        return list(self._ask(Hdf5.extents, path))

    def dtype_with_booleans(self, path: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._ask(Hdf5.dtype_with_booleans, path)
        return dtype

    def has_attribute(self, path: str, name: str) -> bool:
        return bool(self._ask(Hdf5.has_attribute, path, name))

    def has_any_attribute(self, path: str, names: Collection[bytes]) -> bool:
        return bool(self._ask(Hdf5.has_any_attribute, path, names))

    def attribute_names(self, path: str) -> list[str]:
        return list(self._ask(Hdf5.attribute_names, path))

    def attribute_dtype(self, path: str, name: str) -> np.dtype[Any] | None:
        dtype: np.dtype[Any] | None = self._ask(Hdf5.attribute_dtype, path, name)
        return dtype

    def attribute(self, path: str, name: str) -> Any:
        return self._ask(Hdf5.attribute, path, name)


@contextlib.contextmanager
def open_remote(stream: RemoteStream, native: bool, addresses: Addresses) -> Iterator[RemoteHdf5]:
    with contextlib.ExitStack() as stack:

        def open_one(each: RemoteStream, own: Addresses) -> Hdf5:
            return Hdf5(stack.enter_context(opened_stream(each)), each.file, native, own, None)

        def open_linked(url: Url) -> Hdf5:
            return open_one(RemoteStream(remote_of(url)), Addresses())

        yield RemoteHdf5(open_one(stream, addresses), open_linked)
