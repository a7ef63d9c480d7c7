"""The other files behind a virtual dataset or external storage.

HDF5 gives fill values or zeros when one is missing or short, so h5feed has to watch them itself.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import h5py

from ...errors import printable, quoted, some
from ...layout.file import File, absolute
from ...layout.layout import MOST_BYTES, OtherFile
from ...storage.handles import open_hdf5, open_stream, require_spare_descriptor
from ...storage.remote.stream import RemoteStream
from .chunks import is_unlimited
from .hints import Hints

# The environment variables that tell HDF5 where to look.
SEARCH_PATHS = ("HDF5_EXTFILE_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX")
_SOURCE_PATH, LINK_PATH = SEARCH_PATHS[1:]
_MOST_NESTING = 8

ONLY_BESIDE = (
    "a remote file may refer only to files beside or below it, by relative names. Download the "
    "files, and read them from a disk"
)

_Rows = tuple[int, int]


def is_elsewhere(creation: Any) -> bool:
    """Whether HDF5 would open other files to read a dataset's values."""
    return bool(creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count())


@contextlib.contextmanager
def opened_stream(stream: RemoteStream) -> Iterator[h5py.File]:
    """Opens a remote file for indexing."""
    stream.find_hints = Hints()
    try:
        with open_stream(stream) as root:
            yield root
    finally:
        stream.check()


def source_names(creation: Any, mapping: int, block: int = 0) -> tuple[str, str]:
    """A mapping's file name and key. In these, "%b" stands for the number of a block."""
    names = (creation.get_virtual_filename(mapping), creation.get_virtual_dsetname(mapping))
    name, key = (re.sub("%[%b]", lambda m: str(block) if m[0] == "%b" else "%", n) for n in names)
    return name, key


def source_prefix(dataset: h5py.Dataset) -> str:
    """HDF5 tries each folder in HDF5_VDS_PREFIX as it stands. It then tries this one, which is the
    whole variable as it was when HDF5 started, with a leading ${ORIGIN} expanded."""
    return os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())


def _is_short(shape: tuple[int, ...], creation: Any, mapping: int) -> bool:
    """Whether a source of this shape lacks elements that a mapping takes from it."""
    target = creation.get_virtual_vspace(mapping)
    if target.get_select_type() == h5py.h5s.SEL_NONE or is_unlimited(target):
        return False
    space = creation.get_virtual_srcspace(mapping)
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return bool(math.prod(shape) < target.get_select_npoints())
    return any(last >= n for last, n in zip(space.get_select_bounds()[1], shape, strict=False))


def _rows(space: Any) -> _Rows:
    """The first row that a selection reaches, and the one past its last."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return 0, MOST_BYTES
    if not space.is_regular_hyperslab():
        first, last = space.get_select_bounds()
        return first[0], last[0] + 1
    start, stride, count, block = (each[0] for each in space.get_regular_hyperslab())
    return min(start, MOST_BYTES), min(start + stride * (count - 1) + block, MOST_BYTES)


@dataclass
class Outside:
    files: dict[OtherFile, None] = field(default_factory=dict)
    missing: dict[str, None] = field(default_factory=dict)
    problem: str = ""  # it is set if one of them is too short
    folder: str = ""  # the working directory, if a file was found by way of it
    written: bool = False  # whether this process has a source open for writing
    # For each source, the files that it needs, with None for one that is missing.
    _needs: dict[tuple[str, str], set[tuple[File | None, bool]]] = field(default_factory=dict)
    _shapes: dict[tuple[str, str], tuple[int, ...]] = field(default_factory=dict)

    @property
    def caveat(self) -> str:
        if not self.missing:
            return ""
        return (
            f"its source {some([*self.missing])} is missing, so the rows that need it cannot be "
            "read. Put the source beside the file"
        )

    def add(self, dataset: h5py.Dataset) -> None:
        for rows, (file, is_source) in self._find(dataset, 0):
            self.files[OtherFile(file, *rows, is_source)] = None

    def _find(self, dataset: h5py.Dataset, depth: int) -> Iterator[tuple[_Rows, Any]]:
        path = absolute(dataset.file.filename)
        if dataset.external:
            yield from (((0, MOST_BYTES), (file, False)) for file in self._external(dataset))
        if not dataset.is_virtual or depth > _MOST_NESTING:
            return
        # To find the extent of an unlimited dataset, HDF5 has opened as many sources as it could.
        require_spare_descriptor()
        creation, prefix = dataset.id.get_create_plist(), source_prefix(dataset)
        for mapping in range(creation.get_virtual_count()):
            rows = _rows(creation.get_virtual_vspace(mapping))
            series = source_names(creation, mapping, 0) != source_names(creation, mapping, 1)
            for block in itertools.count() if series else [0]:
                name, key = source_names(creation, mapping, block)
                found = self.find_source(path, name, prefix)
                needs = None if found is None else self._source(found, key, depth)
                if needs is None and series:  # a series ends at the first that is missing
                    break
                if found is None or needs is None:
                    self.missing[name if found is None else f"{name}:{key}"] = None
                elif _is_short(shape := self._shapes[found, key], creation, mapping):
                    self.problem = (
                        f"its source {quoted(key)} in {printable(found)} has the shape {shape}, "
                        "which is less than is mapped from it. Let its writer finish, or make the "
                        "virtual dataset again"
                    )
                yield from ((rows, each) for each in needs or [(None, True)])

    def _external(self, dataset: h5py.Dataset) -> Iterator[File]:
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        left = (dataset.size or 0) * dataset.id.get_type().get_size()
        for name, offset, size in dataset.external:
            needed, left = min(size, left), max(left - size, 0)
            if found := self._first([os.path.join(prefix, name)]):
                yield (file := File.of(found))
                if needed and file.size < offset + needed:
                    self.problem = (
                        f"its data should reach to byte {offset + needed:,} of {printable(found)}, "
                        f"which has only {file.size:,}. Download that file again, or let its "
                        "writer finish"
                    )

    def _first(self, candidates: list[str]) -> str | None:
        found = next((path for path in candidates if os.path.isfile(path)), None)
        if found and not os.path.isabs(found):
            self.folder = os.getcwd()
        return found and absolute(found)

    def find_source(
        self, parent: str, name: str, prefix: str, variable: str = _SOURCE_PATH
    ) -> str | None:
        """Searches in the order that HDF5 does. `parent` is the file that names the other."""
        if name == ".":
            return parent
        short = os.path.basename(name) if os.path.isabs(name) else name
        prefixes = filter(None, [*os.environ.get(variable, "").split(":"), prefix])
        folders = [*prefixes, os.path.dirname(parent), ""]
        candidates = [name] * os.path.isabs(name) + [os.path.join(f, short) for f in folders]
        return self._first(candidates) or self._first(
            [os.path.join(os.path.dirname(os.path.realpath(parent)), short)]
        )

    def _source(self, path: str, key: str, depth: int) -> set[Any] | None:
        """What a source needs, itself included. None if it is missing."""
        if (path, key) in self._needs:
            return self._needs[path, key]
        try:
            source = open_hdf5(path)[key]
        except KeyError:
            return None
        if not isinstance(source, h5py.Dataset):
            return None
        self._shapes[path, key] = source.shape or (0,) * (source.shape is None)
        self.written |= source.file.mode != "r"
        holders = (path, absolute(source.file.filename))
        needs = self._needs[path, key] = {(File.of(each), True) for each in holders}
        needs.update([each for _, each in self._find(source, depth + 1)])
        return needs
