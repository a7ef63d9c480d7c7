"""Resolves a virtual dataset into the layouts of its sources, if each mapping is a plain box.

The core gets one flat list of numbers:

- the most axes that a source has;
- for each axis, how many borders it has, and then those borders, which cut the array into cells;
- for each cell, in C order, its mapping, or -1 for a gap;
- for each mapping, its source's number, and then two numbers for each axis of the source. They are
  the virtual axis that it follows and what is added to a position, or else -1 and a fixed position.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from ...errors import printable
from ...layout.file import File
from ...layout.layout import Encoding, Layout, OtherFile, Storage
from ...layout.url import Url
from ...storage.handles import descriptor_of, open_hdf5
from ...storage.names import encode
from ...storage.remote.objects import remote_of
from ...storage.remote.stream import RemoteStream
from ..lookahead import forget, look_ahead
from ..source import join, parts
from .chunks import NotNative, fill_at, reach_of, sets_fill
from .outside import ONLY_BESIDE, Outside, opened_stream, source_names, source_prefix
from .types import Meaning

_MOST_CELLS = 1 << 16
_MOST_CELLS_PER_MAPPING = 64

# Given an open file, it returns the function that makes a layout from a dataset and its key.
Admit = Callable[[Any, File], Callable[[Any, str], Layout]]
_Box = list[range]


class Unreadable(NotNative):
    """h5py cannot read a source either. The argument is the problem."""


class _Mapping(NamedTuple):
    path: str
    key: str
    box: _Box
    source_space: Any


def _refusal(cause: str) -> NotNative:
    return NotNative(f"it is a virtual dataset, and {cause}")


def _box(space: Any, shape: tuple[int, ...], added: int) -> _Box:
    """`added` counts the axes that an array type adds at the end, which no dataspace has."""
    whole = [range(extent) for extent in shape]
    if space.get_select_type() == h5s.SEL_ALL:
        return whole
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise _refusal("a mapping is not a plain box")
    box = []
    for start, stride, count, block in zip(*space.get_regular_hyperslab(), strict=True):
        if h5s.UNLIMITED in (count, block) or (count > 1 and stride != block):
            raise _refusal("a mapping is strided or unlimited")
        box.append(range(start, start + count * block))
    box += whole[len(box) :]
    if len(space.shape) + added != len(shape) or any(
        axis.stop > extent for axis, extent in zip(box, shape, strict=True)
    ):
        raise _refusal("a mapping does not fit its array")
    return box


def _source_axes(box: _Box, source: _Box) -> list[int]:
    """Axes of length 1 may be added or dropped. The others must match, in order."""
    long = [axis for axis, span in enumerate(box) if len(span) != 1]
    if [len(box[axis]) for axis in long] != [len(span) for span in source if len(span) != 1]:
        raise _refusal("a mapping changes the shape of its source")
    numbers = []
    for span in source:
        along = -1 if len(span) == 1 else long.pop(0)
        numbers += [along, span.start - (box[along].start if along >= 0 else 0)]
    return numbers


def _cells(boxes: list[_Box], shape: tuple[int, ...]) -> tuple[list[list[int]], NDArray[np.int64]]:
    borders = [
        sorted({0, extent}.union(*((box[axis].start, box[axis].stop) for box in boxes)))
        for axis, extent in enumerate(shape)
    ]
    grid = [len(each) - 1 for each in borders]
    if math.prod(grid) > max(_MOST_CELLS, _MOST_CELLS_PER_MAPPING * len(boxes)):
        raise _refusal("its mappings are too irregular")
    cells = np.full(grid, -1, np.int64)
    places = [{border: i for i, border in enumerate(each)} for each in borders]
    for number, box in enumerate(boxes):
        pairs = zip(places, box, strict=True)
        index: Any = (*(slice(at[span.start], at[span.stop]) for at, span in pairs), ...)
        covered = cells[index]
        if (covered >= 0).any():
            raise _refusal("its mappings overlap")
        covered[...] = number
    return borders, cells


def _beside(url: Url, name: str) -> Url:
    if (found := url.beside(name)) is None:
        raise Unreadable(f"its values are in {printable(name)}, but {ONLY_BESIDE}")
    return found


def _pinned(url: Url) -> File:
    try:
        return remote_of(url).pin()
    except FileNotFoundError:
        raise Unreadable(f"its source {printable(url)} is missing. Restore that file") from None


def remote_file(url: Url, name: str) -> File:
    """The file that a remote one keeps some of its values in."""
    return _pinned(_beside(url, name))


@contextlib.contextmanager
def _open_source(path: str) -> Iterator[tuple[h5py.File, File]]:
    if isinstance(path, Url):
        file = _pinned(path)
        with opened_stream(RemoteStream(remote_of(path))) as root:
            yield root, file
        forget([path])
    else:
        with open_hdf5(path) as root:
            yield root, File.of(path, descriptor_of(root.id))


def _require_hard_links(root: h5py.File, key: str) -> None:
    """In a remote file, HDF5 would follow an external link to the wrong place."""
    for path in itertools.accumulate(parts(key), join):
        if not root.id.links.exists(encode(path)):
            raise _refusal("a source is missing")
        if root.id.links.get_info(encode(path)).type != h5py.h5l.TYPE_HARD:
            raise _refusal("a source is behind a link")


def _mappings(
    dataset: h5py.Dataset, shape: tuple[int, ...], home: File, outside: Outside
) -> list[_Mapping]:
    creation, mappings = dataset.id.get_create_plist(), []
    prefix = source_prefix(dataset)
    for number in range(creation.get_virtual_count()):
        space = creation.get_virtual_vspace(number)
        if space.get_select_type() == h5s.SEL_NONE:
            continue
        box = _box(space, shape, len(shape) - dataset.ndim)
        name, key = source_names(creation, number)
        if isinstance(home.path, Url):
            path: str | None = home.path if name == "." else _beside(home.path, name)
        else:
            path = outside.find_source(home.path, name, prefix)
        if path is None:
            raise _refusal("a source is missing")
        mappings.append(_Mapping(path, key, box, creation.get_virtual_srcspace(number)))
    if not mappings:
        raise _refusal("it has no source")
    return mappings


def _source(root: h5py.File, key: str, stored: Any, admit: Callable[[Any, str], Layout]) -> Layout:
    source = root.get(key)
    if not isinstance(source, h5py.Dataset):
        raise _refusal("a source is missing")
    if source.is_virtual:
        raise _refusal("so is one of its sources")
    layout = admit(source.id, key)
    if layout.encoding.problem:
        raise Unreadable(layout.encoding.problem)
    if not layout.encoding.native:
        raise _refusal(f"a source falls back because {layout.encoding.reason}")
    if source.id.get_type() != stored:
        raise _refusal("a source has another type")
    return layout


def resolve(
    dataset: h5py.Dataset, shape: tuple[int, ...], home: File, meaning: Meaning, admit: Admit
) -> Layout:
    """Raises `NotNative` if h5py has to read it. Only one source is open at a time."""
    if meaning.dtype.hasobject:
        raise _refusal("its values have variable length")
    outside, stored = Outside(), dataset.id.get_type()
    mappings = _mappings(dataset, shape, home, outside)
    borders, cells = _cells([mapping.box for mapping in mappings], shape)

    sources: dict[tuple[str, str], tuple[int, Layout]] = {}
    files = []
    wanted = sorted({mapping[:2] for mapping in mappings})
    look_ahead(path for path, _ in wanted)
    for path, keys in itertools.groupby(wanted, key=lambda each: each[0]):
        with _open_source(path) as (root, file):
            files.append(file)
            admit_here = admit(root.id, file)
            for _, key in keys:
                if isinstance(path, Url):
                    _require_hard_links(root, key)
                sources[path, key] = len(sources), _source(root, key, stored, admit_here)
    files += [layout.file for _, layout in sources.values()]

    most = max(layout.encoding.ndim for _, layout in sources.values())
    numbers = [most, *(number for each in borders for number in (len(each), *each))]
    numbers += cells.ravel().tolist()
    for mapping in mappings:
        number, layout = sources[mapping[:2]]
        source_box = _box(mapping.source_space, layout.shape, len(meaning.axes))
        numbers += [number, *_source_axes(mapping.box, source_box)]
        numbers += [-1, 0] * (most - len(source_box))
    fill = b""
    for gap in np.argwhere(cells < 0)[:1].tolist():
        corner = [each[cell] for each, cell in zip(borders, gap, strict=True)]
        fill = fill_at(dataset, corner[: dataset.ndim])
    written = reach_of([[span.stop for span in mapping.box] for mapping in mappings], shape)
    encoding = Encoding(
        Storage.VIRTUAL,
        meaning.dtype,
        len(shape),
        fill=fill,
        written=written,
        fill_is_set=bool(written) and sets_fill(dataset.id.get_create_plist()),
        folder=outside.folder,
        terminated=meaning.terminated,
    )
    return Layout(
        encoding,
        shape,
        home,
        others=tuple(map(OtherFile, dict.fromkeys(files))),
        virtual=np.array(numbers, np.int64),
        sources=tuple((key, layout) for (_, key), (_, layout) in sources.items()),
    )
