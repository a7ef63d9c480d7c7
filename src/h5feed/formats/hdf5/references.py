"""Finds the paths of the objects that references point to.

HDF5 searches the whole file for each one, so this lists all its links once instead.
"""

from __future__ import annotations

from typing import Any

import h5py
from h5py import h5g, h5l, h5o, h5r

from ...storage.names import decode


class Addresses:
    """The path of each object in a file. It holds no handle, so it outlives the open file."""

    def __init__(self) -> None:
        self._paths: dict[int, bytes] = {}

    def path(self, root: Any, reference: h5py.Reference) -> str | None:
        """None if no link leads to the object."""
        if not self._paths:
            paths = {h5o.get_info(h5g.open(root, b"/")).addr: b""}

            def note(name: bytes, link: Any) -> None:
                if link.type == h5l.TYPE_HARD:
                    paths.setdefault(link.u, name)

            root.links.visit(note, info=True)
            self._paths = paths
        path = self._paths.get(h5o.get_info(h5r.dereference(reference, root)).addr)
        return None if path is None else decode(path)
