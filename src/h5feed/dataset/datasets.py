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

from .. import _core
from ..errors import add_note, call_user
from ..index.patterns import Files, Keys, Path, tidy_keys
from ..index.samples import as_indices, out_of_range
from ..read.reads import explain
from . import memory
from .array_field import ArrayField
from .batch import Batch, FlatDataset, transform_note
from .collate import Handover, collate_ragged
from .contents import build_contents
from .structure import labels, sample_of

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
        self._contents = build_contents(files, fields, keys, stride, index_cache, native)
        self._handover = Handover()

    def __init_subclass__(cls, **options: Any) -> None:
        """If a subclass overrides `__getitem__` alone, every sample must go through that method."""
        super().__init_subclass__(**options)
        names = {"__getitem__", "__getitems__"}
        if "__getitems__" in vars(next(base for base in cls.__mro__ if names & vars(base).keys())):
            return
        override = cls.__getitem__

        @functools.wraps(override)
        def getitem(self: FileDataset, index: Any) -> Any:
            if not _is_batch(index):
                return override(self, index)
            indices = as_indices(index, len(self), self._contents.place).tolist()
            return self._collate([override(self, each) for each in indices])

        cls.__getitem__ = getitem  # type: ignore[method-assign]
        cls.__getitems__ = cls._one_by_one  # type: ignore[method-assign]

    def _one_by_one(self, indices: Any) -> list[Any]:
        return [self[i] for i in (indices.tolist() if hasattr(indices, "tolist") else indices)]

    @property
    def files(self) -> Sequence[str]:
        """The absolute paths, in order."""
        return self._contents.entries.files

    @property
    def keys(self) -> Sequence[str]:
        """The groups or keys of each file in turn. Empty if none were given."""
        return self._contents.entries.keys

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The first sample of each file or group, and then the length."""
        return self._contents.index.offsets

    def locate(self, index: int) -> tuple[str, str | None, int | None]:
        """A sample's file, key and unshifted source row. What does not apply is None."""
        entry, row = self._contents.index.locate(self._checked(index))
        return self._contents.entries.file(entry), self._contents.entries.key(entry), row

    def explain(self) -> str:
        """Each field's layout and read path, with the remedy for any that is slow."""
        fields = zip(labels(self._contents.structure), self._contents.fields, strict=True)
        return "\n".join(
            [repr(self), *(f"  {label}: {field.explain()}" for label, field in fields)]
        )

    def __repr__(self) -> str:
        length, place = self._contents.index.length, self._contents.place
        return f"<{type(self).__name__} of {length:,} samples: {place}>"

    def __len__(self) -> int:
        return self._contents.index.length

    def _checked(self, index: Any) -> int:
        index, length = operator.index(index), self._contents.index.length
        if not -length <= index < length:
            raise out_of_range(index, length, self._contents.place)
        return int(index % length)

    def __getitem__(self, index: Any) -> Any:
        """A sample or, for a slice, mask or sequence of indices, a stacked batch."""
        if type(index) is int or (hasattr(index, "__index__") and not _is_batch(index)):
            return self._sample(self._checked(index))
        in_worker = get_worker_info() and self.transform is None
        batch = Batch(FlatDataset([self]), index, memory.shared if in_worker else memory.private)
        return batch.stacked() if self.transform is None else self._collate(batch.samples())

    def __getitems__(self, indices: Any) -> list[Any]:
        """The samples, read in one go."""
        kind, handover = type(self), self._handover
        if (
            kind.__getitem__ is not FileDataset.__getitem__
            and kind.__getitems__ is FileDataset.__getitems__
        ):
            return self._one_by_one(indices)  # an override that came after the class was made
        # Shared memory is slow to get, and is worth it only if it goes to the main process.
        shared = handover.taken and get_worker_info() and self.transform is None
        handover.taken = False
        batch = Batch(FlatDataset([self]), indices, memory.shared if shared else memory.private)
        return batch.samples(handover)

    def _sample(self, index: int) -> Any:
        """For small contiguous rows, a bare pread for each field beats a batch of one sample."""
        entry, row = self._contents.index.locate(index)
        fields: list[Any] = self._contents.fields
        if not all(type(field) is ArrayField and field.row_reader for field in fields):
            return Batch(FlatDataset([self]), np.array([index]), memory.private).samples()[0]
        values = []
        for field in fields:
            try:
                values.append(torch.from_numpy(field.row_reader(entry, row if field.by_row else 0)))
            except _core.Fault as fault:
                raise explain(fault, field.table) from None
        sample = sample_of(self._contents.structure, values)
        try:
            return sample if self.transform is None else call_user(self.transform, sample)
        except Exception as error:
            add_note(error, transform_note(self._contents.describe(entry, row)))
            raise

    def _collate(self, samples: list[Any]) -> Any:
        ragged = any(field.ragged for field in self._contents.fields)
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
