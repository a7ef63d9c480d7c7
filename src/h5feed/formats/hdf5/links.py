"""Finds the files that a path leads through by external links. HDF5 names only the last of them."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Iterable
from typing import Any

from h5py import h5g, h5i, h5l, h5o

from ...layout.file import File, absolute
from ...storage.handles import H5PY_ERRORS, open_hdf5
from .outside import LINK_PATH, Outside

MOST_LINKS = 16  # as many as HDF5 follows


def _walk(start: Any, path: bytes, files: dict[File, None], depth: int = 0) -> Any:
    """Opens what is at the path, one link at a time."""
    here = h5g.open(start, b"/") if path.startswith(b"/") else start
    for name in (part for part in path.split(b"/") if part not in (b"", b".")):
        kind = here.links.get_info(name).type
        if kind == h5l.TYPE_HARD or depth > MOST_LINKS:
            here = h5o.open(here, name)
        elif kind == h5l.TYPE_SOFT:
            here = _walk(here, here.links.get_val(name), files, depth + 1)
        else:
            file, inside = here.links.get_val(name)
            parent = absolute(h5i.get_file_id(here).name)
            if (found := Outside().find_source(parent, os.fsdecode(file), "", LINK_PATH)) is None:
                raise KeyError(file)
            files[File.of(found)] = None
            here = _walk(open_hdf5(found)["/"].id, inside, files, depth + 1)
    return here


def files_on_the_way(root: Any, paths: Iterable[bytes]) -> list[File]:
    files: dict[File, None] = {}
    known: tuple[bytes | None, Any] = (None, None)  # neighbouring paths are mostly in one group
    for parent, name in map(posixpath.split, paths):
        with contextlib.suppress(*H5PY_ERRORS, AttributeError):  # the path ends early
            if parent != known[0]:
                known = parent, _walk(h5g.open(root, b"/"), parent, files)
            _walk(known[1], name, files)
    return list(files)
