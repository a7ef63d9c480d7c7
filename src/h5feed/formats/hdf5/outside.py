"""The other files behind a virtual dataset or external storage.

HDF5 gives fill values or zeros when one is missing or short, so h5feed has to watch them itself.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import h5py

from ...errors import some
from ...files.handles import open_hdf5, require_spare_descriptor
from ...layout.file import File, absolute
from ...layout.layout import MOST_BYTES, OtherFile

# The environment variables that tell HDF5 where to look.
SEARCH_PATHS = ("HDF5_EXTFILE_PREFIX", "HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX")
_EXTERNAL_PATH, _SOURCE_PATH, LINK_PATH = SEARCH_PATHS
_MOST_NESTING = 8

_Rows = tuple[int, int]


def source_names(creation: Any, mapping: int, block: int = 0) -> tuple[str, str]:
    """A mapping's file name and key. In these, "%b" stands for the number of a block."""
    names = (creation.get_virtual_filename(mapping), creation.get_virtual_dsetname(mapping))
    name, key = (re.sub("%[%b]", lambda m: str(block) if m[0] == "%b" else "%", n) for n in names)
    return name, key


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
    folder: str = ""  # the working directory, if a file was found by way of it
    written: bool = False  # whether this process has a source open for writing
    # For each source, the files that it needs, with None for one that is missing.
    _needs: dict[tuple[str, str], set[tuple[File | None, bool]]] = field(default_factory=dict)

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
        for name, _, _ in dataset.external or ():
            prefix = _prefixes(_EXTERNAL_PATH, path)[:1] or [""]
            if found := self._first([os.path.join(prefix[0], name)]):
                yield (0, MOST_BYTES), (File.of(found), False)
        if not dataset.is_virtual or depth > _MOST_NESTING:
            return
        # To find the extent of an unlimited dataset, HDF5 has opened as many sources as it could.
        require_spare_descriptor()
        creation = dataset.id.get_create_plist()
        for mapping in range(creation.get_virtual_count()):
            rows = _rows(creation.get_virtual_vspace(mapping))
            series = source_names(creation, mapping, 0) != source_names(creation, mapping, 1)
            for block in itertools.count() if series else [0]:
                name, key = source_names(creation, mapping, block)
                needs = self._source(path, name, key, depth)
                if needs is None and series:  # a series ends at the first that is missing
                    break
                if needs is None:
                    self.missing[
                        name if self.find_source(path, name) is None else f"{name}:{key}"
                    ] = None
                yield from ((rows, each) for each in needs or [(None, True)])

    def _first(self, candidates: list[str]) -> str | None:
        found = next((path for path in candidates if os.path.isfile(path)), None)
        if found and not os.path.isabs(found):
            self.folder = os.getcwd()
        return found and absolute(found)

    def find_source(self, parent: str, name: str, variable: str = _SOURCE_PATH) -> str | None:
        """Searches in the order that HDF5 does. `parent` is the file that names the other."""
        if name == ".":
            return parent
        short = os.path.basename(name) if os.path.isabs(name) else name
        folders = [*_prefixes(variable, parent), os.path.dirname(parent), ""]
        candidates = [name] * os.path.isabs(name) + [os.path.join(f, short) for f in folders]
        return self._first(candidates) or self._first(
            [os.path.join(os.path.dirname(os.path.realpath(parent)), short)]
        )

    def _source(self, parent: str, name: str, key: str, depth: int) -> set[Any] | None:
        """What a source needs, itself included. None if it is missing."""
        path = self.find_source(parent, name)
        if path is None or (path, key) in self._needs:
            return None if path is None else self._needs[path, key]
        try:
            source = open_hdf5(path)[key]
        except KeyError:
            return None
        if not isinstance(source, h5py.Dataset):
            return None
        self.written |= source.file.mode != "r"
        holders = (path, absolute(source.file.filename))
        needs = self._needs[path, key] = {(File.of(each), True) for each in holders}
        needs.update([each for _, each in self._find(source, depth + 1)])
        return needs


def _prefixes(variable: str, path: str) -> list[str]:
    value = os.environ.get(variable, "").replace("${ORIGIN}", os.path.dirname(path))
    return [prefix for prefix in value.split(":") if prefix]
