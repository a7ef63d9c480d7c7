"""Copies an HDF5 file. Types stay as they are on disk, so no value is converted."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5p, h5r, h5s, h5t
from numpy.typing import NDArray

from ...errors import where
from ...layout.dtypes import same_values
from ...storage import handles
from ...storage.bit_fields import has_one_bit
from ...storage.names import decode
from ..compare import named
from ..survey import Advance, blocks


class Refusal(ValueError):
    """Something that a copy could not keep."""


def _address(opened: Any) -> Any:
    return h5g.get_objinfo(opened).objno


def _raw(stored: Any) -> tuple[np.dtype[Any], Any]:
    return np.dtype(f"V{stored.get_size()}"), stored


def _carrier(stored: Any) -> tuple[np.dtype[Any], Any]:
    """A dtype to hold values in transit, and its HDF5 type: raw bytes, wherever those will do."""
    try:
        if stored.dtype.hasobject and not has_one_bit(stored):
            return stored.dtype, h5t.py_create(stored.dtype)
    except handles.H5PY_ERRORS:
        if any(stored.detect_class(kind) for kind in (h5t.VLEN, h5t.REFERENCE, h5t.STRING)):
            raise Refusal("h5py cannot read its type") from None
    return _raw(stored)


def _fixed(space: Any) -> Any:
    simple = space.get_simple_extent_type() == h5s.SIMPLE
    return h5s.create_simple(space.shape) if simple else space


def _ordered(kind: Any, like: Any) -> Any:
    """A creation property list that keeps the order of links and attributes as `like` does."""
    creation = h5p.create(kind)
    creation.set_attr_creation_order(like.get_attr_creation_order())
    creation.set_obj_track_times(False)
    if kind is not h5p.DATASET_CREATE:
        creation.set_link_creation_order(like.get_link_creation_order())
    return creation


class _Copy:
    def __init__(self, source: h5py.File, target: h5py.File) -> None:
        self._source, self._target = source, target
        self.paths = {_address(source["/"].id): b"/"}  # of each object, by its address
        self.size = 0

    @contextlib.contextmanager
    def _at(self, path: bytes) -> Iterator[None]:
        place = where(self._source.filename, decode(path))
        try:
            yield
        except Refusal as cause:
            raise ValueError(f"{place} cannot be copied: {cause}. Copy it with h5repack.") from None
        except handles.H5PY_ERRORS as error:
            raise named(error, f"{place}, or its copy,") from error

    def lay_out(self) -> None:
        """Makes every link and object, so that references have something to point at."""
        groups = [b"/"]
        for path in groups:
            names: list[bytes] = []
            with self._at(path):
                old, new = h5g.open(self._source.id, path), h5g.open(self._target.id, path)
                tracked = old.get_create_plist().get_link_creation_order()
                order = h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME
                old.links.iterate(names.append, idx_type=order)
            for name in names:
                child = path.rstrip(b"/") + b"/" + name
                with self._at(child):
                    if self._link(old, new, name, child):
                        groups.append(child)

    def _link(self, old: Any, new: Any, name: bytes, path: bytes) -> bool:
        """Returns whether it made a group."""
        info, linking = old.links.get_info(name), h5p.create(h5p.LINK_CREATE)
        linking.set_char_encoding(info.cset)
        if info.type == h5l.TYPE_SOFT:
            new.links.create_soft(name, old.links.get_val(name), linking)
            return False
        if info.type == h5l.TYPE_EXTERNAL:
            file, inside = old.links.get_val(name)
            new.links.create_external(name, self._relocated(file), inside, linking)
            return False
        if info.type != h5l.TYPE_HARD:
            raise Refusal("it is a link of a user-defined kind")
        opened = h5o.open(old, name)
        first = self.paths.setdefault(_address(opened), path)
        if first != path:
            new.links.create_hard(name, self._target.id, first, linking)
        elif isinstance(opened, h5g.GroupID):
            h5g.create(new, name, linking, _ordered(h5p.GROUP_CREATE, opened.get_create_plist()))
            return True
        elif isinstance(opened, h5d.DatasetID):
            self._create(opened, new, name, linking)
        else:
            opened.copy().commit(new, name, linking)
        return False

    def _relocated(self, file: bytes) -> bytes:
        """An external link's file, named so that it is found from the copy too."""
        old, new = (os.path.dirname(os.fsencode(f.filename)) for f in (self._source, self._target))
        found = os.path.join(old, file)
        if os.path.isabs(file) or not os.path.exists(found) or os.path.samefile(old, new):
            return file
        return os.path.relpath(os.path.realpath(found), os.path.realpath(new))

    def _create(self, opened: Any, group: Any, name: bytes, linking: Any) -> None:
        stored, space, old = opened.get_type().copy(), opened.get_space(), opened.get_create_plist()
        creation = _ordered(h5p.DATASET_CREATE, old)
        if old.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
            with contextlib.suppress(*handles.H5PY_ERRORS):  # every element is written anyway
                if stored.dtype.kind in "biufc":
                    fill = np.zeros(1, stored.dtype)
                    old.get_fill_value(fill)
                    creation.set_fill_value(fill)
        h5d.create(group, name, stored, _fixed(space), dcpl=creation, lcpl=linking)
        self.size += space.get_simple_extent_npoints() * stored.get_size()

    def _repoint(self, values: NDArray[Any]) -> None:
        """Makes references refer to the copy."""
        for name in values.dtype.names or ():
            self._repoint(values[name])
        if values.dtype.kind != "O" or h5py.check_string_dtype(values.dtype):
            return
        for index, value in np.ndenumerate(values):
            if isinstance(value, np.ndarray):
                self._repoint(value)
            elif isinstance(value, h5py.Reference) and value:
                path = self.paths.get(_address(h5r.dereference(value, self._source.id)))
                if path is None:
                    raise Refusal("it refers to an object that no link leads to")
                regional = isinstance(value, h5py.RegionReference)
                region = h5r.get_region(value, self._source.id) if regional else None
                kind = h5r.DATASET_REGION if regional else h5r.OBJECT
                values[index] = h5r.create(self._target.id, path, kind, region)

    def _attributes(self, old: Any, new: Any, names: list[Any]) -> None:
        for name in names:
            attribute = h5a.open(old, name if isinstance(name, bytes) else name.encode())
            stored = attribute.get_type().copy()
            copied = h5a.create(new, attribute.name, stored, _fixed(attribute.get_space()))
            if attribute.shape is not None and all(attribute.shape):
                # h5py's conversions can lose bytes, so only references go through them. HDF5's
                # buffers for sequences are then never freed, which attributes can afford.
                raw = not stored.detect_class(h5t.REFERENCE)
                dtype, carried = _raw(stored) if raw else _carrier(stored)
                values = np.zeros(attribute.shape, dtype)
                attribute.read(values, carried)
                self._repoint(values)
                copied.write(values, carried)

    def _elements(self, old: Any, new: Any, advance: Advance) -> None:
        stored, creation = old.get_type().copy(), old.get_create_plist()
        dtype, carried = _carrier(stored)
        chunks = creation.get_chunk() if creation.get_layout() == h5d.CHUNKED else ()
        for index in blocks(old.shape, dtype, chunks):
            shape = tuple(each.stop - each.start for each in index)
            spaces = old.get_space(), new.get_space()
            for space in spaces if shape else ():
                space.select_hyperslab(tuple(each.start for each in index), shape)
            values, memory = np.zeros(shape, dtype), h5s.create_simple(shape)
            old.read(memory, spaces[0], values, carried)
            self._repoint(values)
            new.write(memory, spaces[1], values, carried)
            if dtype.hasobject:
                written = np.zeros(shape, dtype)
                new.read(memory, spaces[1], written, carried)
                if not same_values(written, values):
                    raise Refusal("h5py alters its values of variable length in writing them")
            advance(math.prod(shape) * stored.get_size())

    def fill(self, advance: Advance) -> None:
        for path in self.paths.values():
            with self._at(path):
                old, new = h5o.open(self._source.id, path), h5o.open(self._target.id, path)
                self._attributes(old, new, list(self._source[path].attrs))
                if isinstance(old, h5d.DatasetID) and old.shape is not None:
                    self._elements(old, new, advance)


def copy(source: str, target: str, start: Callable[[int], Advance]) -> None:
    handles.load_plugins()
    with handles.open_hdf5(source) as old:
        user_block = old.userblock_size
        creation = _ordered(h5p.FILE_CREATE, old["/"].id.get_create_plist())
        creation.set_userblock(user_block)
        access = h5p.create(h5p.FILE_ACCESS)
        # The oldest format that holds attributes of any size.
        access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_LATEST)
        access.set_fclose_degree(h5py.h5f.CLOSE_STRONG)
        access.set_file_locking(False, True)
        made = h5py.h5f.create(os.fsencode(target), h5py.h5f.ACC_EXCL, creation, access)
        with h5py.File(made) as new:
            work = _Copy(old, new)
            work.lay_out()
            work.fill(start(work.size))
    with open(source, "rb") as reader, open(target, "r+b") as writer:
        writer.write(reader.read(user_block))
