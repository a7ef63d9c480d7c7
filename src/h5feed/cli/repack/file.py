"""Writes a contiguous, uncompressed copy of a file: the checks, and putting it in place."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable

from ...errors import FormatError, amount, unreadable, where
from ...formats.detect import Container
from ...layout.file import local_path
from ...layout.layout import Layout
from ..survey import Advance, LostLink, survey
from . import hdf5 as repack_hdf5
from . import numpy_files as repack_numpy

_FORMATS = {".npz": "npz", ".npy": "npy", ".h5": "hdf5", ".hdf5": "hdf5", ".hdf": "hdf5"}
_SPARE_BYTES = 1 << 20


def _layouts(container: Container) -> dict[str, Layout]:
    layouts = {}
    for key, layout in survey(container).items():
        if isinstance(layout, LostLink):  # it is copied as the link that it is
            continue
        if isinstance(layout, FormatError):
            raise layout
        if layout.encoding.caveat or (layout.encoding.problem and layout.encoding.filters):
            cause = layout.encoding.caveat or layout.encoding.problem
            raise unreadable(where(container.path, key), cause)
        layouts[key] = layout
    return layouts


def _check_target(target: str, sources: set[str], force: bool) -> None:
    if os.path.exists(target) and any(os.path.samefile(target, each) for each in sources):
        raise ValueError(f"{where(target)} is the source, or holds its data. Choose another path.")
    if os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, f"{where(target)} is a directory. Name a new file.")
    if os.path.lexists(target) and not (force and os.path.isfile(target)):
        remedy = "Choose another path" + ("" if force else ", or pass --force to replace it")
        raise FileExistsError(errno.EEXIST, f"{where(target)} exists. {remedy}.")
    if not os.access(os.path.dirname(target), os.W_OK):
        message = f"{where(target)} is not in a folder that exists and is writable. Check the path."
        raise OSError(errno.EACCES, message)


def _check_space(target: str, needed: int) -> None:
    free = shutil.disk_usage(os.path.dirname(target)).free
    if needed + _SPARE_BYTES > free:
        raise OSError(
            errno.ENOSPC,
            f"{where(target)} needs {amount(needed)} of space, and {amount(free)} is free. "
            "Make room, or write to another disk.",
        )


def _publish(temporary: str, target: str, force: bool) -> None:
    with open(temporary, "rb") as file:
        os.fsync(file.fileno())
    if not force:
        _check_target(target, set(), force)  # it may have appeared in the meantime
    os.replace(temporary, target)


def repack(source: str, target: str, force: bool, begin: Callable[[int], Advance]) -> None:
    """`begin` is told the bytes to copy. The target's suffix may choose another format."""
    container, target = (
        Container(local_path(source, "The file to repack")),
        local_path(target, "The copy"),
    )
    layouts = _layouts(container)
    behind = {layout.file.path for layout in layouts.values()}
    behind |= {other.file.path for each in layouts.values() for other in each.others if other.file}
    _check_target(target, {container.path, *behind}, force)
    written = _FORMATS.get(os.path.splitext(target)[1].lower(), container.format)
    if written not in ("hdf5", container.format) and (container.format, written) != ("npy", "npz"):
        raise ValueError(
            f"{where(container.path)} has parts that an {written} file cannot keep. "
            f"Name a target that ends in {'.h5' if container.format == 'hdf5' else '.npz'}."
        )
    temporary = os.path.join(os.path.dirname(target), f".h5feed-{uuid.uuid4().hex}.tmp")

    def start(size: int, scratch: int = 0) -> Advance:
        _check_space(target, size + scratch)
        return begin(size)

    try:
        with container.open() as opened:  # on leaving, it checks that nothing changed
            if container.format == "hdf5":
                repack_hdf5.copy(container.path, temporary, start)
            else:
                repack_numpy.copy(opened, container.format, temporary, written, start)
        _publish(temporary, target, force)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
