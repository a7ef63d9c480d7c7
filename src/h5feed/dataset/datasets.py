"""The map-style datasets."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, default_collate, get_worker_info

from .. import _core
from ..arguments import tidy_axes, whole_numbers
from ..batch import memory
from ..batch.batch import Batch, transform_note
from ..batch.collate import LastCollate, collate_ragged
from ..batch.program import Program
from ..batch.shared import shared
from ..batch.structure import as_sample, build, labels
from ..errors import add_note, call_user, name_of
from ..layout.url import Options
from ..read.reads import explain
from ..samples.episodes import Episodes
from ..samples.index import Sampling
from ..samples.items import Items
from ..samples.numbers import Chosen, as_indices, is_batch, out_of_range
from ..samples.patches import Patches
from ..samples.rows import Rows
from ..scan.naming import EntryNames
from ..scan.patterns import Files, Keys, Path, tidy_keys
from ..storage import handles, limits
from ..storage.fork import Lazy, lazy
from ..tensors import as_numpy
from .build import Access, build_plan
from .parts import IndexMap, Part
from .subsets import SampleSet

_MOST_DESCRIBED = 20
_Self = TypeVar("_Self", bound="FileDataset")
SampleTransform = Callable[[Any], Any]
Lengths = Literal["equal", "shortest"]


def _direct_note() -> str:
    cause = (
        "H5FEED_DIRECT is 1"
        if limits.forced_direct()
        else "The data is larger than the memory that could cache it"
    )
    return f"{cause}, so what is not cached is read directly, past the page cache."


def _is_shortest(lengths: Lengths) -> bool:
    if not isinstance(lengths, str) or lengths not in ("equal", "shortest"):
        raise ValueError(f'`lengths` is "equal" or "shortest", not {lengths!r}.')
    return lengths == "shortest"


class FileDataset(SampleSet, Lazy, Dataset[Any]):
    """What all the datasets share."""

    def __init__(
        self,
        files: Files,
        fields: Any,
        keys: str | list[str] | None,
        sampling: Sampling,
        transform: SampleTransform | None,
        access: Access,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function of one sample, not {transform!r}.")
        self.transform = transform
        self._built = build_plan(files, fields, keys, sampling, access)
        self._plan = self._built.plan
        self._last_collate = LastCollate()

    def __init_subclass__(cls, **options: Any) -> None:
        """If a subclass overrides `__getitem__` alone, every sample must go through that method."""
        super().__init_subclass__(**options)
        names = {"__getitem__", "__getitems__"}
        if "__getitems__" in vars(next(base for base in cls.__mro__ if names & vars(base).keys())):
            return
        override = cls.__getitem__

        @functools.wraps(override)
        def getitem(self: FileDataset, index: Any) -> Any:
            if not is_batch(index):
                return override(self, index)
            indices = as_indices(index, len(self), self._plan.place).tolist()
            return self._collate([override(self, each) for each in indices])

        cls.__getitem__ = getitem  # type: ignore[method-assign]
        cls.__getitems__ = cls._one_by_one  # type: ignore[method-assign]

    def _one_by_one(self, indices: Any) -> list[Any]:
        return [self[i] for i in (indices.tolist() if hasattr(indices, "tolist") else indices)]

    @property
    def files(self) -> Sequence[str]:
        """The absolute paths, in order. A URL comes without its password and its query."""
        return self._plan.entries.files

    @property
    def keys(self) -> Sequence[str]:
        """The groups or keys of each file in turn. Empty if none were given."""
        return self._plan.entries.keys

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The first sample of each file or group, and then the length."""
        return self._plan.index.offsets

    @property
    def _whole(self) -> Any:
        return self

    @lazy
    def _names(self) -> EntryNames:
        return EntryNames(self._plan.entries)

    def _with_fields(self: _Self, fields: Any, part: Chosen | None) -> _Self:
        other = copy.copy(self)
        other._built = self._built.with_fields(fields, part)
        other._plan, other._last_collate = other._built.plan, LastCollate()
        return other

    def with_fields(self: _Self, fields: Any) -> _Self:
        """The same samples with other fields. All other arguments stay, also the `transform`."""
        return self._with_fields(fields, None)

    def close(self) -> None:
        """Releases this process's descriptors and locks. They reopen if anything is read again."""
        for store in self._built.scan.stores:
            handles.close(store)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def explain(self) -> str:
        """Each field's layout and read path, with the remedy for any that is slow."""
        lines = [f"<{self._title()}>"]
        for label, field in zip(labels(self._plan.structure), self._plan.fields, strict=True):
            lines.append(f"  {label}: {field.explain()}")
            if not self._program.direct.isdisjoint(field.readings):
                lines.append(f"    {_direct_note()}")
        if any(store.urls for store in self._built.scan.stores):
            lines.append("  The data is read from a server, in many requests for ranges at once.")
        return "\n".join(lines)

    def _title(self) -> str:
        length, files = self._plan.index.length, len(self.files)
        counts = f"{length:,} sample{'s' * (length != 1)} in {files:,} file{'s' * (files != 1)}"
        return f"{type(self).__name__} of {counts}: {self._plan.place}"

    def __repr__(self) -> str:
        fields = zip(labels(self._plan.structure), self._plan.fields, strict=True)
        lines = [f"{label}: {field.describe()}" for label, field in fields]
        if len(lines) > _MOST_DESCRIBED:
            lines[_MOST_DESCRIBED - 1 :] = [f"and {len(lines) - _MOST_DESCRIBED + 1:,} more fields"]
        if self.transform is not None:
            lines.append(f"Each sample then goes through {name_of(self.transform)}.")
        return "\n  ".join([f"<{self._title()}", *lines]) + ">"

    def __len__(self) -> int:
        return self._plan.index.length

    def _checked(self, index: Any) -> int:
        index, length = operator.index(index), self._plan.index.length
        if not -length <= index < length:
            raise out_of_range(index, length, self._plan.place)
        return int(index % length)

    def __getitem__(self, index: Any) -> Any:
        """A sample or, for a slice, mask or sequence of indices, a stacked batch."""
        if type(index) is int or (hasattr(index, "__index__") and not is_batch(index)):
            return self._sample(self._checked(index))
        in_worker = get_worker_info() and self.transform is None
        batch = self._batch(index, shared if in_worker else memory.private)
        return batch.stacked() if self.transform is None else self._collate(batch.samples())

    def __getitems__(self, indices: Any) -> list[Any]:
        """The samples, read in one go."""
        kind, last = type(self), self._last_collate
        if (
            kind.__getitem__ is not FileDataset.__getitem__
            and kind.__getitems__ is FileDataset.__getitems__
        ):
            return self._one_by_one(indices)  # an override that came after the class was made
        # Shared memory is slow to get, and is worth it only if it goes to the main process.
        is_shared = last.without_copy and get_worker_info() and self.transform is None
        last.without_copy = False
        return self._batch(indices, shared if is_shared else memory.private).samples(last)

    @lazy
    def _program(self) -> Program:
        return Program([self._plan])

    @lazy
    def _map(self) -> IndexMap:
        return Part.whole(self).map

    def _batch(self, indices: Any, allocate: memory.Allocate) -> Batch:
        transforms = None if self.transform is None else [self.transform]
        return Batch(self._program, self._map.numbers(indices), allocate, transforms)

    def _sample(self, number: int) -> Any:
        plan, readers = self._plan, self._program.row_readers
        if readers is None:
            return self._batch([number], memory.private).only_sample()
        for staging in plan.stagings:
            staging.tend()
        entry, row = plan.index.locate(number)
        try:
            values = [
                torch.from_numpy(read(entry, row if by_row else 0)) for read, by_row in readers
            ]
        except _core.Fault as fault:
            raise explain(fault) from None
        sample = build(plan.structure, values, as_sample)
        sample = as_numpy(sample) if plan.numpy else sample
        try:
            return sample if self.transform is None else call_user(self.transform, sample)
        except Exception as error:
            add_note(error, transform_note(plan.describe(entry, row)))
            raise

    def _collate(self, samples: list[Any]) -> Any:
        ragged = self._program.ragged
        return (collate_ragged if ragged else default_collate)(samples) if samples else []


class RowDataset(FileDataset):
    """Each sample is one row of the fields. The rows of all files and groups run end to end.

    Args:
        files: A path, directory, glob or URL, or a list of paths or URLs.
        fields: A key or `Field`, or tuples and dicts of them. None is the only array, and "*" a
            dict of all.
        groups: A glob or list of groups in each file, which the fields' keys are relative to.
        stride: The rows between one sample's position and the next.
        transform: Called on each sample; its result is the sample.
        index_cache: A path at which to keep the index, so that the next start skips the scan.
        native: False sends every read through h5py or NumPy.
        axis: The axis along which samples lie, or several, such as (0, 1) for trajectory and time.
            Windows, shifts and `stride` follow the last one. By default it is the first axis.
        across_files: Lets windows and shifts continue into the next file or group.
        lengths: "shortest" allows fields of different lengths. A position is then a sample where
            every unpadded field fits in its own array.
        decode: By default, values are those that the format's own library would give, such as
            xarray for a netCDF file. False gives the stored ones.
        stage: A folder on a fast local disk. The files are copied there in the background, from
            the first read on, and each copy is read once it is whole.
        numpy: Samples hold NumPy arrays, for transforms written for h5py. Batches stay tensors.
        storage_options: For URLs. It goes to fsspec, and for HTTP it takes "headers".
        episodes: For episodes that lie end to end: the key or keys of flags that are set on the
            last row of each, or an array with an ID for each row. Windows and shifts stay within
            an episode.
    """

    def __init__(
        self,
        files: Files,
        fields: Any = None,
        *,
        groups: Keys | None = None,
        stride: int = 1,
        transform: SampleTransform | None = None,
        index_cache: Path | None = None,
        native: bool = True,
        axis: int | Sequence[int] | None = None,
        across_files: bool = False,
        lengths: Lengths = "equal",
        decode: bool | None = None,
        stage: Path | None = None,
        numpy: bool = False,
        storage_options: Options = None,
        episodes: Any = None,
    ) -> None:
        if not hasattr(stride, "__index__"):
            raise TypeError(f"`stride` is a whole number of rows, not {stride!r}.")
        if not 1 <= stride <= 2**60:
            raise ValueError(f"`stride` must be from 1 to 2**60, not {stride}.")
        keys = tidy_keys(groups, "groups")
        axes, shortest = (0,) if axis is None else tidy_axes(axis, "axis"), _is_shortest(lengths)
        options = Rows(axes, int(stride), bool(across_files), shortest, axis is not None)
        if options.across_files and options.shortest:
            raise ValueError(
                'With `lengths="shortest"`, the fields would drift apart at the end of each file, '
                "so `across_files` cannot join them. Drop one of the two options."
            )
        super().__init__(
            files,
            fields,
            keys,
            options if episodes is None else Episodes.of(options, episodes),
            transform,
            Access(index_cache, native, decode, stage, numpy, storage_options),
        )


def _patch_lengths(value: Any, argument: str, rank: int | None) -> tuple[int, ...]:
    """A single number stands for each of `rank` axes."""
    lengths = whole_numbers(value, argument)
    if rank and not np.ndim(value):
        lengths *= rank
    if not lengths or not all(1 <= each <= 2**40 for each in lengths):
        raise ValueError(f"`{argument}` must hold numbers from 1 to 2**40, and is {value!r}.")
    if len(lengths) != (rank or len(lengths)):
        raise ValueError(f"`{argument}` is {value!r}, but needs a number for each of {rank} axes.")
    return lengths


class PatchDataset(FileDataset):
    """Each sample is a box of the fields. They come in C order, file by file and group by group.

    The last box on an axis is moved back, so that it ends where the axis does. An axis that is
    shorter than the box is filled at its end, with the field's `pad` or else 0. The arguments that
    are not listed here are as in `RowDataset`.

    Args:
        size: The box's length on each axis. An int is for one axis, or for each of `axes`.
        stride: The distance between boxes, as an int or for each axis. By default it is `size`.
        axes: The axes that the box lies on. By default they are the last ones of each field.
        centers: In place of a grid, an array of shape (n, len(size)) for each file or group. A box
            starts at `center - size // 2`, and is moved to lie inside the array.
    """

    def __init__(
        self,
        files: Files,
        fields: Any,
        size: int | Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        axes: int | Sequence[int] | None = None,
        centers: Any = None,
        groups: Keys | None = None,
        transform: SampleTransform | None = None,
        index_cache: Path | None = None,
        native: bool = True,
        lengths: Lengths = "equal",
        decode: bool | None = None,
        stage: Path | None = None,
        numpy: bool = False,
        storage_options: Options = None,
    ) -> None:
        if centers is not None and stride is not None:
            raise ValueError(
                "`centers` replaces the grid, so there is no `stride`. Drop one of them."
            )
        on = None if axes is None else tidy_axes(axes, "axes")
        box = _patch_lengths(size, "size", len(on) if on else None)
        steps = box if stride is None else _patch_lengths(stride, "stride", len(box))
        last = tuple(range(-len(box), 0))
        options = Patches(on or last, box, steps, centers, _is_shortest(lengths), bool(on))
        super().__init__(
            files,
            fields,
            tidy_keys(groups, "groups"),
            options,
            transform,
            Access(index_cache, native, decode, stage, numpy, storage_options),
        )


class ItemDataset(FileDataset):
    """Each sample is one file or, with `keys`, one group or array in a file.

    `keys` is a glob or list of paths in each file. The other arguments are as in `RowDataset`, and
    the field "." is the item itself.
    """

    def __init__(
        self,
        files: Files,
        fields: Any = None,
        *,
        keys: Keys | None = None,
        transform: SampleTransform | None = None,
        index_cache: Path | None = None,
        native: bool = True,
        decode: bool | None = None,
        stage: Path | None = None,
        numpy: bool = False,
        storage_options: Options = None,
    ) -> None:
        tidy = tidy_keys(keys, "keys")
        super().__init__(
            files,
            fields,
            tidy,
            Items(),
            transform,
            Access(index_cache, native, decode, stage, numpy, storage_options),
        )
