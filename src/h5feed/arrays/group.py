"""`h5feed.open`, and the groups of a file."""

from __future__ import annotations

import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py

from ..errors import some, where
from ..formats.detect import Container
from ..formats.source import Kind, Source, join, parts
from ..layout.file import named
from ..layout.layout import Layout
from ..layout.url import Options, Url
from ..read.table import table_of
from ..storage import handles
from ..storage.fork import lazy
from ..storage.store import Store
from .array import Array
from .attributes import Attributes
from .known import Known, recall

_MOST_ARRAYS = 4096


class _Index:
    """What the groups of one file share: its descriptor, and what has been looked up."""

    def __init__(self, container: Container, files: Store, known: Known | None = None) -> None:
        self.container = container
        self.known = known  # it is shared with the other times that the file is opened
        self.files = files
        self.other_files: weakref.WeakSet[Store] = weakref.WeakSet()
        self.arrays: OrderedDict[str, Array] = OrderedDict()  # the most recently used
        self.listings: dict[str, dict[str, None]] = {}  # each group's keys

    def __reduce__(self) -> tuple[Any, ...]:
        return _Index, (self.container, self.files)

    def at_hand(self, path: str) -> Array | None:
        if array := self.arrays.pop(path, None):
            self.arrays[path] = array
        elif self.known and (layout := self.known.layouts.get(path)):
            self.files.first.check()
            return self._array(path, layout)
        return array

    def add(self, source: Source, path: str) -> Array | None:
        layout = source.layout(path)
        if layout and source.kept and (layout.file != source.file or layout.others):
            # A kept handle does not notice that a linked file is being written.
            with self.container.open(afresh=True) as fresh:
                layout = fresh.layout(path)
        if layout is None:
            return None
        if self.known:
            self.known.add(path, layout)
        return self._array(path, layout)

    def _array(self, path: str, layout: Layout) -> Array:
        table = table_of(layout, path, self.files)
        if table.files is not self.files:
            self.other_files.add(table.files)
        if len(self.arrays) >= _MOST_ARRAYS:
            self.arrays.popitem(last=False)
        return self.arrays.setdefault(path, Array(self.container, path, layout, table))


class Group(Mapping[str, Any]):
    """A read-only mapping from keys to arrays and groups. A key may be a path, such as "a/b",
    or an object reference."""

    def __init__(self, index: _Index, path: str) -> None:
        self._index = index
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self._index, self._path)

    def __getitem__(self, key: str | h5py.Reference) -> Any:
        """An `Array` or a `Group`."""
        index = self._index
        if isinstance(key, h5py.Reference):
            with index.container.open() as source:
                return Group(index, "")[source.follow([key], self._path)[0] or "/"]
        if not isinstance(key, str):
            raise TypeError(
                f"{where(index.container.path)}: a key is a string or a reference, not {key!r}."
            )
        path = join(self._path, key)
        if array := index.at_hand(path):
            return array
        if path in index.listings or (index.known and path in index.known.layouts):
            return Group(index, path)
        with index.container.open() as source:
            if array := index.add(source, path):
                return array
            if key and source.kind(path) is Kind.GROUP:
                if index.known:
                    index.known.add(path, None)
                return Group(index, path)
            raise KeyError(f"{where(index.container.path)}: {source.why_missing(path)}.")

    @lazy
    def _keys(self) -> list[str]:
        index = self._index
        if self._path not in index.listings:
            with index.container.open() as source:
                names = source.members(self._path)
            index.listings[self._path] = dict.fromkeys(names)
        return list(index.listings[self._path])

    def __contains__(self, key: object) -> bool:
        if isinstance(key, h5py.Reference):
            return bool(key) and self.get(key) is not None
        if not isinstance(key, str) or not key:
            return False
        path = join(self._path, key)
        if path in self._index.arrays or key in self._index.listings.get(self._path, ()):
            return True
        with self._index.container.open() as source:
            return source.kind(path) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    __eq__ = object.__eq__  # a mapping's own would compare every array
    __hash__ = object.__hash__

    @lazy
    def attrs(self) -> Mapping[str, Any]:
        container, known = self._index.container, self._index.known
        if not known or self._path:  # any other group may lie in a linked file
            return Attributes(container, self._path)
        if (found := known.attributes) is None:
            found = known.attributes = Attributes(container, "")
            known.grow(
                sum(
                    getattr(each, "nbytes", 0) or sys.getsizeof(each)
                    for each in found._values.values()
                )
            )
        return found

    @property
    def name(self) -> str:
        return "/" + "/".join(parts(self._path))

    def visit(self, func: Callable[[str], Any]) -> Any:
        """Calls a function on the path of each group and array below, until it returns something
        other than None. As in h5py, soft and external links are not followed."""
        with self._index.container.open() as source:
            names = source.objects(self._path)
        return next((result for result in map(func, names) if result is not None), None)

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        """Like `visit`, but the function also gets the group or array."""
        return self.visit(lambda name: func(name, self[name]))

    def close(self) -> None:
        """Releases the file's descriptors and locks. They reopen if anything is read again."""
        for files in [self._index.files, *self._index.other_files]:
            handles.close(files)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _first_keys(self) -> list[str]:
        """All the names, but without a look at what each leads to, which takes long for many."""
        with self._index.container.open() as source:
            names = source.children(self._path)
        return self._keys if len(names) < 100 else names

    def __repr__(self) -> str:
        place = where(self._index.container.path, self._path or "/")
        try:
            return f"<h5feed.Group {place}, with {some(self._first_keys())}>"
        except OSError:  # the file has changed or gone
            return f"<h5feed.Group {place}>"


def open(
    path: str | os.PathLike[str],
    mode: str = "r",
    *,
    native: bool = True,
    storage_options: Options = None,
) -> Group:
    """Opens an HDF5, npz or npy file for reading, by its path or URL. `native=False` reads through
    h5py or NumPy."""
    name = named(path, storage_options)
    if mode != "r":
        raise ValueError(
            f"{where(name)} cannot be opened in the mode "
            f"{mode if isinstance(mode, str) else type(mode)!r}, because h5feed "
            'only reads. Pass "r", or write with h5py.'
        )
    container = Container(name, native)
    if not isinstance(name, Url) and (known := recall(name, native)):
        container.keep_open(files := Store.of([known.file]))
        files.hold()
        known.is_sound = known.is_sound or handles.handle_for(files, 0, None).apart
        return Group(_Index(container, files, known), "")
    with container.open() as source:
        files = Store.of([source.file])
        files.hold()
        container.files = None if source.written else files
    return Group(_Index(container, files), "")
