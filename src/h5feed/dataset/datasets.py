"""The two map-style datasets."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, default_collate, get_worker_info

from ..index.patterns import Files, Keys, Path, tidy_keys
from ..read.reads import Integers, Reading
from . import memory
from .assembly import assemble, describe_files
from .collate import Demand, collate_ragged, offer
from .positions import as_indices, out_of_range
from .stacks import Stack
from .structure import batch_of, labels, sample_of, samples_of

Transform = Callable[[Any], Any]


def _is_batch(index: Any) -> bool:
    return isinstance(index, list | slice | range) or getattr(index, "ndim", 0) > 0


class FileDataset(Dataset[Any]):
    """What `RowDataset` and `ItemDataset` share."""

    def __init__(
        self,
        files: Files,
        fields: Any,
        keys: str | list[str] | None,
        stride: int | None,
        transform: Transform | None,
        index_cache: Path | None,
        native: bool,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function of one sample, not {transform!r}.")
        self.transform = transform
        self._parts = assemble(files, fields, keys, stride, index_cache, native)
        self._place = describe_files(self._parts.entries)
        self._demand = Demand()

    def __init_subclass__(cls, **options: Any) -> None:
        """Sends every sample through a `__getitem__` that has no `__getitems__` to match it."""
        super().__init_subclass__(**options)
        names = {"__getitem__", "__getitems__"}
        if "__getitems__" in vars(next(base for base in cls.__mro__ if names & vars(base).keys())):
            return
        override = cls.__getitem__

        @functools.wraps(override)
        def getitem(self: FileDataset, index: Any) -> Any:
            if not _is_batch(index):
                return override(self, index)
            indices = as_indices(index, len(self), self._place).tolist()
            return self._collate([override(self, each) for each in indices])

        cls.__getitem__ = getitem  # type: ignore[method-assign]
        cls.__getitems__ = cls._one_by_one  # type: ignore[method-assign]

    def _one_by_one(self, indices: Any) -> list[Any]:
        return [self[i] for i in (indices.tolist() if hasattr(indices, "tolist") else indices)]

    @property
    def files(self) -> Sequence[str]:
        """The absolute paths, in order."""
        return self._parts.entries.files

    @property
    def keys(self) -> Sequence[str]:
        """The groups or keys of each file in turn. Empty if none were given."""
        return self._parts.entries.keys

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The first sample of each file or group, and then the length."""
        return self._parts.positions.offsets

    def locate(self, index: int) -> tuple[str, str | None, int | None]:
        """A sample's file, key and unshifted source row. What does not apply is None."""
        entry, row = self._parts.positions.one(self._checked(index))
        return self._parts.entries.file(entry), self._parts.entries.key(entry), row

    def explain(self) -> str:
        """Each field's layout and read path, with the remedy for any that is slow."""
        fields = zip(labels(self._parts.structure), self._parts.feeds, strict=True)
        return "\n".join([repr(self), *(f"  {label}: {feed.explain()}" for label, feed in fields)])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._parts.positions.length:,} samples: {self._place}>"

    def __len__(self) -> int:
        return self._parts.positions.length

    def _checked(self, index: Any) -> int:
        index, length = operator.index(index), self._parts.positions.length
        if not -length <= index < length:
            raise out_of_range(index, length, self._place)
        return int(index % length)

    def _indices(self, indices: Any) -> Integers:
        return as_indices(indices, self._parts.positions.length, self._place)

    def __getitem__(self, index: Any) -> Any:
        """A sample or, for a slice, mask or sequence of indices, a stacked batch."""
        if type(index) is int or (hasattr(index, "__index__") and not _is_batch(index)):
            _, positions, structure, feeds = self._parts
            entry, row = positions.one(self._checked(index))
            sample = sample_of(structure, [feed.one(entry, row) for feed in feeds])
            return sample if self.transform is None else self.transform(sample)
        if self.transform is not None:
            return self._collate(self._samples(index))
        allocate = memory.shared if get_worker_info() else memory.private
        return batch_of(self._parts.structure, self._read(index, allocate))

    def __getitems__(self, indices: Any) -> list[Any]:
        """The samples, read in one go."""
        kind = type(self)
        if (
            kind.__getitem__ is not FileDataset.__getitem__
            and kind.__getitems__ is FileDataset.__getitems__
        ):
            return self._one_by_one(indices)  # an override that came after the class was made
        return self._samples(indices)

    def _samples(self, indices: Any) -> list[Any]:
        structure, demand = self._parts.structure, self._demand
        if self.transform is not None:
            stacks = self._read(indices, memory.private)
            return list(map(self.transform, samples_of(structure, stacks, torch.unbind)))
        # Shared memory is slow to get, and is worth it only if it goes to the main process.
        allocate = memory.shared if demand.taken and get_worker_info() else memory.private
        demand.taken = False
        split = functools.partial(offer, demand=demand)
        return samples_of(structure, self._read(indices, allocate), split)

    def _read(self, indices: Any, allocate: memory.Allocate) -> list[Stack]:
        at, reading = self._parts.positions.at(self._indices(indices)), Reading()
        finishes = [feed.request(at, reading, allocate) for feed in self._parts.feeds]
        reading.finish()
        return [finish() for finish in finishes]

    def _collate(self, samples: list[Any]) -> Any:
        ragged = any(feed.ragged for feed in self._parts.feeds)
        return (collate_ragged if ragged else default_collate)(samples) if samples else []


class RowDataset(FileDataset):
    """Each sample is one row of the fields. The rows of all files and groups run end to end.

    Args:
        files: A path, directory, glob or list of paths.
        fields: A key or `Field`, or tuples and dicts of them. None is the only array, and "*" a
            dict of all.
        groups: A glob or list of groups in each file, which the fields' keys are relative to.
        stride: The rows between one sample's position and the next.
        transform: Called on each sample; its result is the sample.
        index_cache: A path at which to keep the index, so that the next start skips the scan.
        native: False sends every read through h5py or NumPy.
    """

    def __init__(
        self,
        files: Files,
        fields: Any = None,
        *,
        groups: Keys | None = None,
        stride: int = 1,
        transform: Transform | None = None,
        index_cache: Path | None = None,
        native: bool = True,
    ) -> None:
        if not hasattr(stride, "__index__"):
            raise TypeError(f"`stride` is a whole number of rows, not {stride!r}.")
        if not 1 <= stride <= 2**60:
            raise ValueError(f"`stride` must be from 1 to 2**60, not {stride}.")
        keys = tidy_keys(groups, "groups")
        super().__init__(files, fields, keys, int(stride), transform, index_cache, native)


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
        transform: Transform | None = None,
        index_cache: Path | None = None,
        native: bool = True,
    ) -> None:
        tidy = tidy_keys(keys, "keys")
        super().__init__(files, fields, tidy, None, transform, index_cache, native)
