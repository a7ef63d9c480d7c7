"""The other files behind a virtual dataset or external storage.

HDF5 gives fill values or zeros when one is missing or short, so h5feed has to watch them itself.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field

import h5py

from ...errors import some
from ...files.handles import H5PY_ERRORS, open_hdf5
from ...layout.file import File, absolute

_MOST_NESTING = 8


@dataclass
class Outside:
    files: dict[File, None] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    folder: str = ""  # the working directory, if a file was found by way of it
    _seen: set[tuple[str, str]] = field(default_factory=set)

    @property
    def caveat(self) -> str:
        if not self.missing:
            return ""
        return (
            f"its source {some(self.missing)} is missing, and HDF5 reads fill values in its place. "
            "Put the source beside the file"
        )

    def add(self, dataset: h5py.Dataset, depth: int = 0) -> None:
        path = absolute(dataset.file.filename)
        for name, _, _ in dataset.external or ():
            prefix = _prefixes("HDF5_EXTFILE_PREFIX", path)[:1] or [""]
            if found := self._first([os.path.join(prefix[0], name)]):
                self.files[File.of(found)] = None
        if not dataset.is_virtual or depth > _MOST_NESTING:
            return
        creation = dataset.id.get_create_plist()
        for i in range(creation.get_virtual_count()):
            name, key = creation.get_virtual_filename(i), creation.get_virtual_dsetname(i)
            # "%b" stands for a series of sources that may end anywhere.
            if "%b" not in name + key:
                self._add_source(path, name.replace("%%", "%"), key.replace("%%", "%"), depth)

    def _first(self, candidates: list[str]) -> str | None:
        found = next((path for path in candidates if os.path.isfile(path)), None)
        if found and not os.path.isabs(found):
            self.folder = os.getcwd()
        return found and absolute(found)

    def _add_source(self, parent: str, name: str, key: str, depth: int) -> None:
        # The order in which HDF5 searches.
        short = os.path.basename(name) if os.path.isabs(name) else name
        folders = [
            *_prefixes("HDF5_VDS_PREFIX", parent),
            os.path.dirname(parent),
            "",
            os.path.dirname(os.path.realpath(parent)),
        ]
        candidates = [name] * os.path.isabs(name) + [os.path.join(f, short) for f in folders]
        path = parent if name == "." else self._first(candidates)
        if (path or name, key) in self._seen:
            return
        self._seen.add((path or name, key))
        if path is None:
            return self.missing.append(name)
        self.files[File.of(path)] = None
        root = open_hdf5(path)
        try:
            source = root[key]
            self.files[File.of(absolute(source.file.filename))] = None
            self.add(source, depth + 1)
        except (*H5PY_ERRORS, AttributeError):
            self.missing.append(f"{name}:{key}")


def _prefixes(variable: str, path: str) -> list[str]:
    value = os.environ.get(variable, "").replace("${ORIGIN}", os.path.dirname(path))
    return [prefix for prefix in value.split(":") if prefix]
