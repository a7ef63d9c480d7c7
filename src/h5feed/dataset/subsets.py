"""What a dataset and its parts both offer, and the class of those parts."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import Subset

from ..arguments import whole_numbers
from ..batch.program import DatasetPlan
from ..batch.structure import labels
from ..errors import quoted, some
from ..fields.meaning import category_key
from ..layout.selection import Integers
from ..samples.index import Use
from ..samples.numbers import Chosen, as_indices, is_batch, listed, narrowed, out_of_range, take
from ..scan.naming import EntryNames
from .build import Built
from .finding import find_samples
from .further_field import with_only
from .pictures import draw_samples
from .split import split_indices
from .statistics import Statistics, find_statistics

_MOST_SHOWN = 64


class Whole(Protocol):
    """What a part needs of its dataset."""

    _plan: DatasetPlan
    _built: Built
    transform: Any

    @property
    def _names(self) -> EntryNames: ...
    def _with_fields(self, fields: Any, part: Chosen | None) -> Whole: ...
    def __getitem__(self, index: Any) -> Any: ...
    def __getitems__(self, indices: Any) -> list[Any]: ...


class _Reached(NamedTuple):
    """The data that a split gave to a part, which is what these fields read at these samples."""

    numbers: Integers
    uses: Sequence[Use]


class SampleSet:
    """Some or all of a dataset's samples."""

    _reached: _Reached | None = None

    @property
    def _whole(self) -> Whole:
        raise NotImplementedError

    @property
    def _chosen(self) -> Chosen:
        return range(self._whole._plan.index.length)

    def _numbers(self, indices: Any) -> Integers:
        chosen = self._chosen
        return take(chosen, as_indices(indices, len(chosen), self._whole._plan.place))

    def _number(self, index: Any) -> int:
        index, chosen = operator.index(index), self._chosen
        if not -len(chosen) <= index < len(chosen):
            raise out_of_range(index, len(chosen), self._whole._plan.place)
        return int(chosen[index])

    def locate(self, index: Any) -> Any:
        """A sample's file, key, and unshifted row or corner. What does not apply is None. For a
        slice, mask or sequence of indices, it is a list of those."""
        plan = self._whole._plan
        if not is_batch(index) and not isinstance(index, tuple):
            entry, row = plan.index.locate(self._number(index))
            return plan.entries.file(entry), plan.entries.key(entry), row
        samples = plan.index.samples(self._numbers(index))
        entries, keys = samples.entries, plan.entries.keys
        files = plan.entries.files.take(plan.entries.file_numbers(entries))
        names: Any = keys.take(entries) if len(keys) else [None] * samples.size
        return list(zip(files, names, plan.index.positions(samples), strict=True))

    def find(self, file: Any = None, key: Any = None, row: Any = None) -> Any:
        """The inverse of `locate`: an index or, for columns of a table, an array of them.

        A file may be named by any end of its path. Without the `row`, or for items without the
        `key`, it gives all the samples of those groups or files.
        """
        return find_samples(self._whole._plan, self._whole._names, self._chosen, file, key, row)

    def subset(self, which: Any) -> PartDataset:
        """The samples at some indices, or those that a slice, range or boolean mask picks."""
        return PartDataset(
            self._whole, narrowed(self._chosen, which, self._whole._plan.place), self._reached
        )

    def split(
        self, fractions: Sequence[float], *, by: Any = None, stratify: Any = None, seed: int = 0
    ) -> list[PartDataset]:
        """Parts with about these shares of the data, of which no two share an element.

        By default the samples are dealt out at random, unless some of them share elements, as
        overlapping windows do. `by="order"` then gives consecutive stretches, and `by="episode"`,
        `"group"` or `"file"` divides none of those. With a label for each sample, such as its
        patient, `by` divides no label. Samples that straddle two parts are left out.
        `by="sample"` deals out the samples whatever they share.

        `stratify` has a class for each sample, and each class is divided in the given shares.
        """
        plan = self._whole._plan
        parts = split_indices(plan, self._chosen, fractions, by, stratify, operator.index(seed))
        # Unless windows continue across files, none can leave its episode, group or file.
        is_safe = isinstance(by, str) and (
            by == "sample" or (by != "order" and not plan.index.joins_entries)
        )
        return [
            PartDataset(self._whole, each, self._reached if is_safe else _Reached(each, plan.uses))
            for each in parts
        ]

    def statistics(self, field: Any, *, keep_axes: int | Sequence[int] = ()) -> Statistics:
        """The count, mean, standard deviation and range of a key or `Field` over these samples.

        NaN and padding are skipped. `keep_axes` are the axes of a sample that get figures of their
        own, such as the channels. The figures broadcast against a sample, as `Normalize` needs.
        """
        kept = whole_numbers(keep_axes, "keep_axes")
        return find_statistics(with_only(self._whole._built, field), self._chosen, kept)

    def show(self, indices: Any = None) -> Any:
        """A matplotlib figure of these samples, after their transforms. By default they are four
        that are spread over the dataset."""
        plan = self._whole._plan
        length, place = len(self._chosen), plan.place
        if indices is None:
            indices = sorted({(length - 1) * step // 3 for step in range(4)}) if length else []
        wanted = as_indices(
            indices if is_batch(indices) or isinstance(indices, tuple) else [indices], length, place
        ).tolist()
        if not 0 < len(wanted) <= _MOST_SHOWN:
            raise ValueError(
                f"{place}: `show` draws from 1 to {_MOST_SHOWN} samples, and not {len(wanted):,}."
            )
        fields = zip(labels(plan.structure), plan.fields, strict=True)
        keys = {name.removeprefix("sample"): x.reading.array.key for name, x in fields if x.reading}
        samples = {each: self._whole[self._number(each)] for each in wanted}
        return draw_samples(samples, {} if self._whole.transform else keys, place)

    def categories(self, key: str) -> list[Any]:
        """The classes that the codes of a categorical or an enum stand for, in their order."""
        known: dict[str, dict[Any, int]] = {}
        for array in (each.array for each in self._whole._plan.readings):
            for path, codes in array.codes.items():
                known.setdefault(category_key("/".join((array.key, *path))), codes)
                if len(array.codes) == 1:
                    known.setdefault(category_key(array.key), codes)
        if (found := known.get(category_key(key))) is None:
            raise KeyError(
                f"{self._whole._plan.place}: no field with the key {quoted(key)} is a categorical "
                f"(the dataset has {some(list(known))}). It has to be among `fields`, and a file "
                "has to store it as a categorical or an enum, unless the field has `categories`."
            )
        if sorted(found.values()) != list(range(len(found))):
            raise ValueError(
                f"{self._whole._plan.place}: the codes of {quoted(key)} do not count from 0, so no "
                f"list gives them ({some([f'{name} is {code}' for name, code in found.items()])})."
                " Number the classes yourself, with `Field(key, categories=names)`."
            )
        return sorted(found, key=found.__getitem__)


class PartDataset(SampleSet, Subset[Any]):
    """A dataset and the numbers of some of its samples. A part of a part has the same dataset."""

    dataset: Any

    def __init__(self, dataset: Any, indices: Any, reached: _Reached | None = None) -> None:
        super().__init__(dataset, indices)
        self._reached = reached

    @property
    def _whole(self) -> Whole:
        return self.dataset  # type: ignore[no-any-return]

    @property
    def _chosen(self) -> Chosen:
        return (
            self.indices if isinstance(self.indices, range) else np.asarray(self.indices, np.int64)
        )

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self._numbers(index) if is_batch(index) else self._number(index)]

    def __getitems__(self, indices: Any) -> list[Any]:
        return self._whole.__getitems__(self._numbers(indices).tolist())

    def with_fields(self, fields: Any) -> PartDataset:
        """The same samples with other fields."""
        dataset = self.dataset._with_fields(fields, self._chosen)
        index, uses, reached = dataset._plan.index, dataset._plan.uses, self._reached
        if reached and len(self) and any(use.field.moves for use in uses):
            own, earlier = index.samples(listed(self._chosen)), index.samples(reached.numbers)
            if index.reads_beyond(own, uses, earlier, reached.uses):
                raise ValueError(
                    f"{dataset._plan.place}: these windows or shifts reach rows that the split "
                    "did not give to this part, so they could read another part's data. Call "
                    "`with_fields` on the whole dataset, and split that."
                )
        return PartDataset(dataset, self.indices, reached)

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {repr(self.dataset).removeprefix('<')}"
