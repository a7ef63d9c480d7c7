"""What a user can ask to have in a sample."""

from __future__ import annotations

import enum
import itertools
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, cast

import numpy as np
from torch.nn import ModuleList

from ..arguments import tidy_axes, whole_number
from ..errors import some
from ..layout.selection import Integers
from ..layout.url import without_secrets
from ..scan.patterns import Files
from ..storage.names import decode as decode_name
from ..transforms.base import Transform
from .types import time_dtype

_MOST_OFFSET = 1 << 60  # so that sums of positions and offsets cannot overflow
_MOST_STEPS = 10_000_000
_MOST_RESOLUTION = 65_536


class Required(enum.Enum):
    """The default of a field that has none, since None is a default like any other."""

    REQUIRED = "required"


def _offset(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{argument}` counts rows, and {value!r} is not a whole number.")
    if abs(offset := operator.index(value)) > _MOST_OFFSET:
        raise ValueError(f"`{argument}` holds {offset}, which is more rows than any array has.")
    return offset


def _ordered(values: Any, argument: str) -> tuple[Any, ...]:
    if isinstance(values, set | frozenset):
        raise TypeError(f"`{argument}` is a set, which has no order. Use a list.")
    return tuple(values)


def tidy_decode(decode: Any) -> bool | None:
    if decode is not None and not isinstance(decode, int | np.bool_):
        raise TypeError(f"`decode` is True or False, not {decode!r}.")
    return None if decode is None else bool(decode)


def _offsets(window: Any) -> Sequence[int]:
    if not isinstance(window, Iterable) or getattr(window, "ndim", 1) == 0:
        raise TypeError(
            f"`window` lists row offsets, such as range(10) or [-2, -1, 0], and is not {window!r}."
        )
    is_sliced = isinstance(window, Sequence | set | frozenset) or hasattr(window, "ndim")
    listed: Any = window if is_sliced else list(itertools.islice(window, _MOST_STEPS + 1))
    if len(listed[: _MOST_STEPS + 1] if isinstance(listed, range) else listed) > _MOST_STEPS:
        raise ValueError(
            f"`window` has more than {_MOST_STEPS:,} steps, which is past what h5feed reads as one "
            "sample. Shorten it, or take whole arrays with `ItemDataset`."
        )
    if not len(listed):
        raise ValueError("`window` is empty. List at least one row offset, such as range(10).")
    if not isinstance(listed, range):
        return tuple(_offset(offset, "window") for offset in _ordered(listed, "window"))
    first, last = (_offset(listed[end], "window") for end in (0, -1))
    return listed if first != last else range(first, first + 1)


def _steps(window: Sequence[int]) -> Integers:
    if isinstance(window, range):
        return window.start + window.step * np.arange(len(window))
    return np.array(window, np.int64)


def _tidy_offsets(offsets: Any, counts: Any) -> Any:
    if counts is not None and offsets is not None:
        raise ValueError("`counts` and `offsets` both say where the rows lie. Give one of them.")
    for name, value in (("offsets", offsets), ("counts", counts)):
        if value is not None and (
            not isinstance(value, Iterable)
            or isinstance(value, Mapping | set)
            or getattr(value, "ndim", 1) == 0
        ):
            raise TypeError(
                f"`{name}` is the key of an array in the file, or an array of your own, not "
                f"{value!r:.100}."
            )
    if not isinstance(offsets, tuple | list) or not any(isinstance(x, str | None) for x in offsets):
        return offsets
    given = [each for each in offsets if each is not None]
    if len(offsets) != 2 or len({isinstance(each, str) for each in given}) != 1:
        raise TypeError(
            "A pair in `offsets` has the starts and the stops, either as two keys or as two "
            "arrays of your own. One of the two may be None."
        )
    return tuple(offsets)


def _categories(names: Any) -> tuple[Any, ...]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"`categories` is a list of the classes' names, not {names!r}.")
    if isinstance(names, Mapping):
        raise TypeError(
            "`categories` lists the classes in the order of their codes, and is no dict."
        )
    plain = (
        each.item() if hasattr(each, "item") else each for each in _ordered(names, "categories")
    )
    listed = tuple(decode_name(each) if isinstance(each, bytes) else each for each in plain)
    if not listed or not all(isinstance(x, str | numbers.Real) and x == x for x in listed):
        raise ValueError(
            f"`categories` must list text or numbers, none missing, and is {listed!r:.200}."
        )
    if repeated := [name for name, count in Counter(listed).items() if count > 1]:
        raise ValueError(f"`categories` has {some(repeated)} more than once. List each class once.")
    return listed


def _tidy_transform(transform: Any) -> Any:
    is_list = isinstance(transform, ModuleList) or not callable(transform)
    if is_list and isinstance(transform, Iterable):
        transform = _ordered((transform,) if isinstance(transform, str) else transform, "transform")
    for step in transform if type(transform) is tuple else [transform] * (transform is not None):
        if not callable(step):
            raise TypeError(f"`transform` takes callables, and {step!r} is not one.")
        if isinstance(step, type) and issubclass(step, Transform):
            raise TypeError(f"`transform` holds a class. Call it: {step.__name__}(...).")
    return transform


class _Transformed:
    transform: Any

    @property
    def _transforms(self) -> tuple[Callable[[Any], Any], ...]:
        steps: Any = () if self.transform is None else self.transform
        return steps if type(steps) is tuple else (steps,)


@dataclass(frozen=True, eq=False)
class Field(_Transformed):
    """An array, with options for how each sample takes from it.

    Args:
        key: The array's path, relative to the group or item. None is the only array there, and a
            glob gives a dict of the arrays that match.
        select: An index into one row or item, applied before reading.
        dtype: A NumPy or torch dtype to cast to. A value that does not fit it is an error. `bytes`
            keeps text raw, and "datetime64[s]" gives times as seconds since 1970.
        window: Row offsets from the sample's position, which become a new leading axis.
        shift: Reads the row at the position plus this, with no new axis.
        pad: "edge" or a number, for steps outside the array. Without it, only positions where
            every step fits are samples.
        whole: In a `RowDataset`, gives every sample the entire array.
        file: Takes the array from other files, matched one to one with the dataset's.
        columns: Members of a compound dtype, stacked on a new last axis, or the names of genes.
        cache: Reads the array once, into memory that all workers share.
        transform: A callable or a list of them, applied in order to this field of each sample.
            Those of `h5feed.transforms` are compiled into the read, up to the first other one.
        axis: The axis or axes along which its samples or patches lie, in place of the dataset's.
        offsets: The key of an array that cuts this one into ragged rows. Row `i` is the part from
            `offsets[i]` up to `offsets[i + 1]`. A pair of keys gives the starts and the stops,
            and one of the two may be None.
        counts: The key of an array with the length of each ragged row. In place of any of these
        keys,
            you may give an array of your own, or a list with one for each file or group.
        categories: The classes of a categorical, an enum or a column of labels, in the order in
            which to number them.
        decode: Whether to apply the conventions of the file's format, in place of the dataset's.
        default: The value where a file or group has no such array, which is not transformed, or
            where it lacks one of the genes in `columns`.
        interpolation: How transforms resample it. It must be given unless they include `Normalize`,
            which implies "linear".
        resolution: How many times as fine its grid is as the one that crops and patches count in.
    """

    key: str | None
    _: KW_ONLY
    select: Any = None
    dtype: Any = None
    window: Sequence[int] | None = None
    shift: int = 0
    pad: Literal["edge"] | complex | None = None
    whole: bool = False
    file: Files | None = None
    columns: Sequence[str] | None = None
    cache: bool = False
    transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None
    axis: int | Sequence[int] | None = None
    offsets: Any = None
    counts: Any = None
    categories: Sequence[Any] | None = None
    decode: bool | None = None
    default: Any = Required.REQUIRED
    interpolation: Literal["linear", "nearest"] | None = None
    resolution: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | None):
            is_own = hasattr(self.key, "__len__") and not isinstance(self.key, bytes)
            raise TypeError(
                f"A field's key is a path inside the file, not a {type(self.key).__name__}."
                + " Put values of your own into `fields` as they are, or in a `Column`." * is_own
            )
        object.__setattr__(self, "shift", _offset(self.shift, "shift"))
        object.__setattr__(self, "decode", tidy_decode(self.decode))
        if self.window is not None:
            object.__setattr__(self, "window", _offsets(self.window))
        if isinstance(self.pad, np.generic):
            object.__setattr__(self, "pad", self.pad.item())
        if not isinstance(self.pad, numbers.Number | None) and str(self.pad) != "edge":
            raise ValueError(f'`pad` is "edge" or a number, not {self.pad!r}.')
        if self.whole and self.moves:
            raise ValueError("A `whole` field has no rows, so takes no `window`, `shift` or `pad`.")
        if self.axis is not None:
            object.__setattr__(self, "axis", tidy_axes(self.axis, "axis"))
            if self.whole:
                raise ValueError("A `whole` field has no rows, so it takes no `axis`.")
        object.__setattr__(self, "offsets", _tidy_offsets(self.offsets, self.counts))
        if self.categories is not None:
            object.__setattr__(self, "categories", _categories(self.categories))
        # A URL's secrets stay out of the field's `repr`.
        if isinstance(self.file, Iterator | list | tuple | np.ndarray) or hasattr(
            self.file, "iloc"
        ):
            object.__setattr__(self, "file", list(map(without_secrets, cast(Any, self.file))))
        else:
            object.__setattr__(self, "file", without_secrets(self.file))
        if self.columns is not None:
            if isinstance(self.columns, str):
                raise TypeError(f"`columns` is a list of names, such as [{self.columns!r}].")
            # pandas gives a name of several levels as a tuple.
            names = _ordered(self.columns, "columns")
            joined = ("/".join(map(str, x)) if isinstance(x, tuple) else x for x in names)
            object.__setattr__(self, "columns", tuple(joined))
            if not self.columns:
                raise ValueError("`columns` is empty. Name at least one member.")
        object.__setattr__(self, "transform", _tidy_transform(self.transform))
        if self.interpolation not in (None, "linear", "nearest"):
            raise ValueError(
                f'`interpolation` is "linear" or "nearest", not {self.interpolation!r}.'
            )
        object.__setattr__(self, "resolution", whole_number(self.resolution, "resolution"))
        if not 1 <= self.resolution <= _MOST_RESOLUTION:
            raise ValueError(
                f"`resolution` must be from 1 to {_MOST_RESOLUTION:,}, not {self.resolution}."
            )

    @property
    def _members(self) -> tuple[str, ...] | None:
        """The members of a compound that it names, if any."""
        names = self.select if isinstance(self.select, list) else [self.select]
        are_names = bool(names) and all(isinstance(name, str) for name in names)
        return tuple(self.columns) if self.columns else tuple(names) if are_names else None

    @property
    def _has_own_rows(self) -> bool:
        """Whether its ragged rows are given by arrays of the user's, and not by keys."""
        given = self.offsets if isinstance(self.offsets, tuple) else (self.offsets,)
        return not all(isinstance(each, str | None) for each in (*given, self.counts))

    @property
    def _time_dtype(self) -> np.dtype[Any] | None:
        return time_dtype(self.dtype)

    def _without_columns(self) -> Field:
        return replace(self, columns=None) if self.columns else self

    @property
    def has_default(self) -> bool:
        return self.default is not Required.REQUIRED

    @property
    def steps(self) -> Integers:
        """The rows that a sample reads, counted from its own."""
        return _steps(self.window or [0]) + self.shift

    @property
    def moves(self) -> bool:
        """Whether it has any option that concerns rows other than the sample's own."""
        return self.window is not None or self.shift != 0 or self.pad is not None


@dataclass(frozen=True)
class Attr:
    """The HDF5 attribute `name` of the object `of`, a path relative to the file, group or item."""

    name: str
    of: str = "."
    _: KW_ONLY
    default: Any = Required.REQUIRED

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.of, str):
            raise TypeError(f"`Attr` takes a name and a path, not {self.name!r} and {self.of!r}.")


@dataclass(frozen=True)
class Origin:
    """The sample's file, key or row, the corner of its patch, or its index in the dataset."""

    kind: Literal["file", "key", "row", "corner", "index"]

    def __post_init__(self) -> None:
        if self.kind not in ("file", "key", "row", "corner", "index"):
            raise ValueError(
                f'`Origin` takes "file", "key", "row", "corner" or "index", not {self.kind!r}.'
            )


@dataclass(frozen=True)
class Mask:
    """True at the steps of a window that are not padding. It never removes a position."""

    window: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", _offsets(self.window))


@dataclass(frozen=True, eq=False)
class Column:
    """Values of your own, with one for each "file", "group" or "sample".

    For files and groups, `values` may be a mapping from their base names or keys.
    """

    values: Any
    per: Literal["file", "group", "sample"]

    def __post_init__(self) -> None:
        if not isinstance(self.per, str) or self.per not in ("file", "group", "sample"):
            raise ValueError(f'`per` is "file", "group" or "sample", not {self.per!r}.')
        values = self.values
        if isinstance(values, dict):  # a URL's secrets stay out of the column's `repr`
            object.__setattr__(self, "values", {without_secrets(k): v for k, v in values.items()})
        if (
            isinstance(values, str | bytes | set | frozenset)
            or not isinstance(values, Iterable)
            or getattr(values, "ndim", 1) == 0
        ):
            raise TypeError(
                f"`Column` takes a list, array or mapping, not a {type(values).__name__}."
            )
        if isinstance(values, Mapping) and self.per == "sample":
            raise TypeError("Samples have no names, so give `Column` a list or array for them.")
        if not isinstance(values, Mapping | range) and not hasattr(values, "__array__"):
            object.__setattr__(self, "values", list(values))


@dataclass(frozen=True, eq=False)
class Joined(_Transformed):
    fields: Any
    axis: int = 0
    _: KW_ONLY
    transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None

    def __post_init__(self) -> None:
        name, fields = (
            type(self).__name__,
            [self.fields] if isinstance(self.fields, str) else self.fields,
        )
        if isinstance(fields, Mapping) or not isinstance(fields, Iterable):
            raise TypeError(
                f"`{name}` takes a list of keys or fields, not a {type(fields).__name__}."
            )
        object.__setattr__(self, "fields", _ordered(fields, "fields"))
        if not self.fields:
            raise ValueError(f"`{name}` has no fields. Name at least one array.")
        object.__setattr__(self, "axis", whole_number(self.axis, "axis"))
        object.__setattr__(self, "transform", _tidy_transform(self.transform))


class Stack(Joined):
    """One tensor from several keys or fields, on a new `axis`. `transform` is applied to the
    whole."""


class Concat(Joined):
    """One tensor from several keys or fields, on an `axis` that they have. `transform` is
    applied to the whole."""
