"""An HDF5 file's groups, links and attributes, through h5py."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o

from ...errors import H5FeedError, printable, quoted, unreadable, where
from ...layout.file import File
from ...layout.layout import Layout
from ...layout.url import Url
from ...storage.bit_fields import read_attribute, readable
from ...storage.fork import lazy
from ...storage.handles import (
    H5PY_ERRORS,
    Handle,
    descriptor_of,
    explain_failure,
    make_room,
    open_hdf5,
)
from ...storage.names import decode, encode
from ..source import Kind, Source, first_of_each, join, parts
from .layouts import Admission
from .like_headers import LikeHeaders
from .links import MOST_LINKS, files_on_the_way
from .outside import is_elsewhere
from .references import Addresses
from .types import with_booleans

_FEW_DATASETS = 8
_KINDS = {h5g.GROUP: Kind.GROUP, h5g.DATASET: Kind.ARRAY}
# How HDF5 words a path that leads nowhere. Any other failure is damage, a lock or the system's.
_ABSENT = (
    "doesn't exist",
    "not found",
    "too many links",
    "not a dataset",
    "can't open file",
    "unable to open external file",
    "No such file",
)


def _name(path: str) -> bytes:
    return encode(path or "/")


class Hdf5(Source):
    def __init__(
        self,
        root: h5py.File,
        file: File,
        native: bool,
        addresses: Addresses,
        descriptor: int | None,
    ) -> None:
        self.file = file
        self._addresses = addresses
        self._root = root
        self._id = root.id
        self._admission = Admission(root.id, file, native, descriptor)
        self._lookups, self._number = 0, self._id.fileno
        # For each group that was listed: the address that each of its hard links leads to.
        self._listed: dict[str, dict[str, int | None]] = {}
        self._linked: dict[str, None] = {}  # the paths that have led to other files

    @property
    def written(self) -> bool:
        return bool(self._root.mode != "r")

    def _failure(self, error: Exception, path: str) -> Exception:
        if isinstance(error, H5FeedError | BlockingIOError):
            return error
        return explain_failure(error, where(self.file.path, path or "/"))

    def _raise_unless_absent(self, error: Exception, path: str) -> None:
        if not any(words in str(error) for words in _ABSENT):
            raise self._failure(error, path) from error

    def _note_file(self, path: str, number: Any) -> None:
        if number != self._number and not self.kept:
            self._linked[path] = None

    def linked_files(self) -> list[File]:
        return files_on_the_way(self._id, map(_name, self._linked))

    def is_link(self, path: str) -> bool:
        with self._explaining(path):
            return bool(self._id.links.get_info(_name(path)).type != h5l.TYPE_HARD)

    def objects(self, path: str) -> list[str]:
        names: list[bytes] = []
        with self._explaining(path):
            h5o.visit(h5g.open(self._id, _name(path)), names.append)
        return [name for name in map(decode, names) if self.kind(join(path, name))]

    def kind(self, path: str) -> Kind | None:
        try:
            if "\0" in path:
                return None
            status = h5g.get_objinfo(self._id, _name(path))
            self._note_file(path, status.fileno)
            return _KINDS.get(status.type)
        except H5PY_ERRORS as error:
            if make_room(error):
                return self.kind(path)
            self._raise_unless_absent(error, path)
            return None

    def lost(self, path: str) -> str:
        name = _name(path)
        if "\0" in path or self.kind(path):
            return ""
        with contextlib.suppress(*H5PY_ERRORS):
            for _ in range(MOST_LINKS):
                kind = self._id.links.get_info(name).type
                if kind == h5l.TYPE_EXTERNAL:
                    file, inside = map(decode, self._id.links.get_val(name))
                    return (
                        f"links to {quoted(inside)} in {printable(file)}, which is missing or "
                        "cannot be opened. Restore that file"
                    )
                name = posixpath.join(posixpath.dirname(name), self._id.links.get_val(name))
        return ""

    def layout(self, path: str) -> Layout | None:
        if "\0" in path:  # HDF5 would stop reading the name there
            return None
        self._lookups += 1
        header = self._like_headers.header(_name(path)) if self._lookups > _FEW_DATASETS else None
        if not header:
            return self._open(path)
        layout = self._like_headers.find(header)
        if layout is None and (layout := self._open(path, is_plain=True)):
            self._like_headers.learn(header, layout)
        return layout

    @lazy
    def _like_headers(self) -> LikeHeaders:
        return LikeHeaders(self._id, self.file, self._admission.headers)

    def _open(self, path: str, is_plain: bool = False) -> Layout | None:
        try:
            dataset = h5d.open(self._id, _name(path))
        except H5PY_ERRORS as error:
            if make_room(error):
                return self._open(path)
            if self.kind(path) is not Kind.ARRAY:
                return None
            raise self._failure(error, path) from error
        try:
            layout = self._admission.layout(dataset, path)
            if layout.file is not self.file or layout.others:
                self._note_file(path, dataset.fileno)
            names = () if is_plain else self._admission.headers.convention_attributes(dataset)
            return layout._replace(convention_attributes=names) if names else layout
        except H5PY_ERRORS as error:
            raise self._failure(error, path) from error

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except H5PY_ERRORS as error:
            raise self._failure(error, path) from error

    def children(self, path: str) -> list[str]:
        targets: dict[bytes, int | None] = {}

        def note(name: bytes, link: Any) -> None:
            targets[name] = link.u if link.type == h5l.TYPE_HARD else None

        with self._explaining(path):
            group = h5g.open(self._id, _name(path))
            # The order in which h5py lists them.
            tracked = (
                group.get_create_plist().get_link_creation_order() & h5py.h5p.CRT_ORDER_TRACKED
            )
            order = h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME
            group.links.iterate(note, info=True, idx_type=order)
            is_here = group.fileno == self._number
        names = [decode(name) for name in targets]
        if is_here and not self.kept:
            self._listed[path] = dict(zip(names, targets.values(), strict=True))
        return names

    def identity(self, path: str) -> tuple[File | None, tuple[int, int]]:
        with self._explaining(path):
            group = h5o.open(self._id, _name(path))
            # A linked file gets a new number each time that it is opened, so its inode stands in.
            descriptor = descriptor_of(h5py.h5i.get_file_id(group))
            home = None if descriptor is None else File.of("", descriptor)
            return home, h5g.get_objinfo(group).objno

    def distinct(self, paths: list[str]) -> list[str]:
        """Listing a group gives the addresses far more quickly than opening each object does."""
        if len(paths) < 2:
            return paths
        places = [path.rpartition("/") for path in paths]
        for group in {group for group, _, _ in places} - self._listed.keys():
            if self.kind(group) is Kind.GROUP:
                self.children(group)
        listed, nothing = self._listed, dict[str, None]()
        found: list[Any] = [listed.get(group, nothing).get(name) for group, _, name in places]
        for number in [number for number, each in enumerate(found) if each is None]:
            path = found[number] = paths[number]
            if self.kind(path):
                home, (address, _) = self.identity(path)
                is_here = home is None or home[1:] == self.file[1:]
                found[number] = address if is_here else (home, address)

        def is_link(number: int) -> bool:
            steps = itertools.accumulate(parts(paths[number]), join)
            return not self.kind(paths[number]) or any(map(self.is_link, steps))

        return first_of_each(paths, found, is_link)

    def link_target(self, path: str) -> str | tuple[str, str] | None:
        """The path that a soft link leads to, or the file and the path of an external one."""
        try:
            if self._id.links.get_info(_name(path)).type == h5l.TYPE_HARD:
                return None
            target = self._id.links.get_val(_name(path))
        except H5PY_ERRORS:  # opening the path will say what is wrong
            return None
        return (
            decode(target) if isinstance(target, bytes) else (decode(target[0]), decode(target[1]))
        )

    def dataset(self, path: str) -> h5py.Dataset | None:
        """None if the file is remote, and the values are in other files."""
        with self._explaining(path):
            opened = h5d.open(self._id, _name(path))
            is_cut_off = isinstance(self.file.path, Url) and is_elsewhere(opened.get_create_plist())
            return None if is_cut_off else readable(h5py.Dataset(opened))

    def values(self, path: str, index: Any = ()) -> Any:
        if (dataset := self.dataset(path)) is None:
            problem = "h5py cannot reach its values from a URL. Download the files first"
            raise unreadable(where(self.file.path, path), problem)
        with self._explaining(path):
            return dataset[index]

    def extents(self, path: str) -> list[tuple[int, bool]]:
        with self._explaining(path):
            space = h5d.open(self._id, _name(path)).get_space()
            shape, limits = (space.get_simple_extent_dims(most) or () for most in (False, True))
        return [(n, most == h5py.h5s.UNLIMITED) for n, most in zip(shape, limits, strict=True)]

    def has(self, path: str) -> bool:
        try:
            return bool(self._id.links.exists(_name(path))) and self.kind(path) is not None
        except H5PY_ERRORS:
            return self.kind(path) is not None

    def has_attribute(self, path: str, name: str) -> bool:
        try:
            return bool(name and h5a.exists(self._id, encode(name), obj_name=_name(path)))
        except H5PY_ERRORS as error:
            raise self._failure(error, path) from error

    def has_any_attribute(self, path: str, names: Collection[bytes]) -> bool:
        try:
            opened = h5o.open(self._id, _name(path))
            return bool(h5a.iterate(opened, lambda name: name in names or None))
        except H5PY_ERRORS as error:
            raise self._failure(error, path) from error

    def follow(self, references: Iterable[Any], holder: str) -> list[str]:
        place = where(self.file.path, holder or None)
        with self._explaining(holder):
            linked = h5o.open(self._id, _name(holder)).fileno != self._id.fileno
        if linked:
            problem = (
                "its references are into a file behind an external link. Open that file itself"
            )
            raise unreadable(place, problem)
        paths = []
        for reference in references:
            if not reference:
                raise ValueError(f"{place}: a null reference points to no object. Skip it.")
            try:
                path = self._addresses.path(self._id, reference)
            except H5PY_ERRORS:
                path = None
            if path is None:
                raise KeyError(
                    f"{place}: a reference points to no object of this file. It may come from "
                    "another file, or its object may have been deleted."
                )
            paths.append(path)
        return paths

    def dtype_with_booleans(self, path: str) -> np.dtype[Any]:
        with self._explaining(path):
            return with_booleans(h5d.open(self._id, _name(path)).get_type())

    def attribute_names(self, path: str) -> list[str]:
        with self._explaining(path):
            names = list(self._root[_name(path)].attrs)
        return [decode(name) if isinstance(name, bytes) else name for name in names]

    def attribute_dtype(self, path: str, name: str) -> np.dtype[Any] | None:
        with self._explaining(path):
            dtype: np.dtype[Any] = h5a.open(self._id, encode(name), obj_name=_name(path)).dtype
        return dtype.base

    def attribute(self, path: str, name: str) -> Any:
        if not self.has_attribute(path, name):
            raise KeyError(name)
        with self._explaining(path):
            owner = h5py.HLObject(h5o.open(self._id, _name(path)))
        try:
            return read_attribute(owner, encode(name))
        except H5PY_ERRORS as error:
            problem = f"h5py cannot read its attribute {name!r} ({error}). Use a standard type"
            raise unreadable(where(self.file.path, path or "/"), problem) from error


@contextlib.contextmanager
def open_source(file: File, native: bool, addresses: Addresses) -> Iterator[Hdf5]:
    with open_hdf5(file.path) as root:
        file.check(descriptor := descriptor_of(root.id))  # in case it was replaced in between
        yield Hdf5(root, file, native, addresses, descriptor)


class KeptSource(contextlib.AbstractContextManager[Hdf5]):
    """Lends the source of a handle that stays open, and then checks that the file is unchanged."""

    def __init__(self, handle: Handle, native: bool, addresses: Addresses) -> None:
        self._handle = handle
        self._source: Hdf5 = handle.lookups or Hdf5(
            handle.root, handle.file, native, addresses, handle.descriptor
        )
        handle.lookups, self._source.kept = self._source, True

    def __enter__(self) -> Hdf5:
        return self._source

    def __exit__(self, *_: object) -> None:
        self._handle.check(None)
