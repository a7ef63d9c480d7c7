"""Turns what was read, with an axis for the samples, into tensors, text and dicts."""

from __future__ import annotations

import abc
import cmath
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import quoted, some
from .memory import NUMPY_DTYPES, TORCH_DTYPES, Allocate, private, tensor_of
from .stacks import Ragged, Stack, unstack

# A mask of the steps that lie outside the array, and the number to put there.
Padding = tuple[NDArray[np.bool_], Any] | None


class Conversion(abc.ABC):
    @abc.abstractmethod
    def __call__(self, raw: NDArray[Any], allocate: Allocate, padding: Padding = None) -> Stack:
        """It may keep `raw`, and write to it."""

    @property
    def outcome(self) -> Hashable:
        """Equal for conversions whose results can share a batch."""
        return self

    @property
    def ragged(self) -> bool:
        return False

    def keeps(self, dtype: np.dtype[Any]) -> bool:
        """Whether an array of this dtype becomes the result as it is."""
        return False

    def holds(self, number: Any) -> bool:
        return False


@dataclass(frozen=True)
class Numbers(Conversion):
    dtype: torch.dtype
    columns: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()  # of each column

    @property
    def stage(self) -> np.dtype[Any]:
        """The dtype that NumPy casts to. torch takes it from there to those that only it has."""
        return NUMPY_DTYPES.get(self.dtype, np.dtype("c8" if self.dtype.is_complex else "f4"))

    def keeps(self, dtype: np.dtype[Any]) -> bool:
        return TORCH_DTYPES.get(dtype) == self.dtype and dtype.char == self.stage.char

    def __call__(self, raw: NDArray[Any], allocate: Allocate, padding: Padding = None) -> Stack:
        if self.keeps(raw.dtype):
            out = raw
        elif self.columns:
            out = allocate((*raw[self.columns[0]].shape, len(self.columns)), self.stage)
            for i, name in enumerate(self.columns):
                np.copyto(out[..., i], raw[name], "unsafe")
        else:
            out = allocate(raw.shape, self.stage)
            np.copyto(out, raw, "unsafe")
        if padding:
            out[padding[0]] = padding[1] if self.dtype.is_complex else padding[1].real
        tensor = tensor_of(out)
        return tensor if self.dtype in NUMPY_DTYPES else tensor.to(self.dtype)

    def holds(self, number: Any) -> bool:
        if number.imag and not self.dtype.is_complex:
            return False
        if self.dtype.is_complex or self.dtype.is_floating_point:
            if isinstance(number, int) or cmath.isfinite(number):
                return bool(abs(number) <= torch.finfo(self.dtype).max)
            return not torch.tensor(abs(number)).to(self.dtype).to(torch.complex64).isfinite()
        limits = None if self.dtype == torch.bool else np.iinfo(self.stage)
        low, high = (limits.min, limits.max) if limits else (0, 1)
        return bool(low <= number.real <= high and number.real == int(number.real))


def _deeply(function: Callable[[Any], Any], values: list[Any], depth: int) -> list[Any]:
    if depth == 1:
        return list(map(function, values))
    return [_deeply(function, inner, depth - 1) for inner in values]


def _as_str(text: str | bytes) -> str:
    return text.decode() if isinstance(text, bytes) else text


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


@dataclass(frozen=True)
class Text(Conversion):
    """Also opaque data."""

    decoded: bool

    def __call__(self, raw: NDArray[Any], allocate: Allocate, padding: Padding = None) -> Stack:
        return _deeply(_as_str if self.decoded else _as_bytes, raw.tolist(), raw.ndim)


@dataclass(frozen=True)
class Sequences(Conversion):
    """Values of variable length."""

    element: Conversion

    @property
    def ragged(self) -> bool:
        return True

    def __call__(self, raw: NDArray[Any], allocate: Allocate, padding: Padding = None) -> Stack:
        def convert(sequence: NDArray[Any]) -> Any:
            # A copy, because a row that is read twice is one object.
            return unstack(self.element(sequence[None].copy(), private))[0]

        return Ragged(_deeply(convert, raw.tolist(), raw.ndim))


@dataclass(frozen=True)
class Members(Conversion):
    """A compound, as a dict. With `single`, its one member alone."""

    members: tuple[tuple[str, Conversion], ...]
    shapes: tuple[tuple[int, ...], ...]
    single: bool

    @property
    def outcome(self) -> Hashable:
        return frozenset(zip(self.members, self.shapes, strict=True))

    @property
    def ragged(self) -> bool:
        return any(member.ragged for _, member in self.members)

    def holds(self, number: Any) -> bool:
        return all(member.holds(number) for _, member in self.members)

    def __call__(self, raw: NDArray[Any], allocate: Allocate, padding: Padding = None) -> Stack:
        stacks = {}
        for name, member in self.members:
            values = raw[name]
            if member.keeps(values.dtype):
                values = allocate(values.shape, values.dtype)
                values[...] = raw[name]
            stacks[name] = member(values, allocate, padding)
        return stacks[self.members[0][0]] if self.single else stacks


def _target(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        if dtype in NUMPY_DTYPES or dtype.is_floating_point or dtype.is_complex:
            return dtype
    elif (wanted := np.dtype(dtype).newbyteorder("=")) in TORCH_DTYPES:
        return TORCH_DTYPES[wanted]
    raise TypeError(f"no tensor can be cast to {dtype}. Choose another `dtype`, such as 'f4'")


def _numbers(stored: np.dtype[Any], dtype: Any) -> torch.dtype:
    if dtype is bytes or dtype is str:
        raise TypeError(f"it holds numbers, so `dtype={dtype.__name__}` does not apply")
    if dtype is None and stored.newbyteorder("=") not in TORCH_DTYPES:
        example = {"c": "c16", "f": "f8"}.get(stored.kind, "i8")
        raise TypeError(f"torch has no {stored}. Cast it, as in `Field(key, dtype={example!r})`")
    return _target(stored if dtype is None else dtype)


def _element(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _element(dtype.base) if dtype.subdtype else dtype


def _axes(dtype: np.dtype[Any]) -> tuple[int, ...]:
    return dtype.shape + _axes(dtype.base) if dtype.subdtype else ()


def common_dtype(dtypes: Sequence[Any]) -> np.dtype[Any] | None:
    """None where NumPy would make floats of integers, and so round them."""
    common: np.dtype[Any] = np.result_type(*set(dtypes))
    whole = all(dtype.kind in "biu" for dtype in dtypes)
    return None if whole and common.kind == "f" else common


def _require_members(stored: np.dtype[Any], names: Sequence[str]) -> None:
    if not stored.names:
        raise TypeError(f"its dtype {stored} is not compound, so it has no columns to name")
    for name in names:
        if name not in stored.names:
            raise KeyError(f"it has no member {quoted(name)} (it has {some(stored.names, 40)})")


def stacked_columns(stored: np.dtype[Any], columns: Sequence[str], dtype: Any) -> Conversion:
    _require_members(stored, columns)
    members = [stored[name] for name in columns]
    if any(_element(member).kind not in "biufcmM" for member in members):
        raise TypeError(f"the columns {some(columns)} are not all numbers, so cannot be stacked")
    if len(set(map(_axes, members))) > 1:
        raise ValueError(f"the columns {some(columns)} differ in shape, so cannot be stacked")
    dtypes = [NUMPY_DTYPES.get(_numbers(_element(member), dtype)) for member in members]
    if dtype is None and (dtype := common_dtype(dtypes)) is None:
        raise TypeError(f"no integer type holds all of the columns {some(columns)}. Give a `dtype`")
    return Numbers(_target(dtype), tuple(columns), _axes(members[0]))


def chosen_members(stored: np.dtype[Any], names: str | Sequence[str], dtype: Any) -> Conversion:
    single = isinstance(names, str)
    names = [names] if isinstance(names, str) else names
    _require_members(stored, names)
    members = []
    for name in names:
        member = _element(stored[name])
        # A numeric dtype is for the numbers among them, and `bytes` for the text.
        text = member.kind in "SU" or bool(h5py.check_string_dtype(member)) or _is_opaque(member)
        applies = single or member.names or text == (dtype is bytes or dtype is str)
        members.append((name, conversion_for(member, dtype if applies else None)))
    return Members(tuple(members), tuple(_axes(stored[name]) for name in names), single)


def _is_opaque(stored: np.dtype[Any]) -> bool:
    return stored.kind == "V" and not stored.names


def conversion_for(stored: np.dtype[Any], dtype: Any = None) -> Conversion:
    """An error's message is a clause, for the caller to put after the array's name."""
    if stored.names:
        return chosen_members(stored, stored.names, dtype)
    if stored.kind in "SUV" or h5py.check_string_dtype(stored):
        if dtype is not None and dtype is not bytes and dtype is not str:
            raise TypeError(f"it holds text or opaque data, which cannot be cast to {dtype}")
        return Text(dtype is str or (dtype is None and not _is_opaque(stored)))
    if not stored.hasobject:
        return Numbers(_numbers(stored, dtype))
    element = h5py.check_vlen_dtype(stored)
    if element is None:
        raise TypeError("it holds HDF5 references, which no sample can. Read it with h5feed.open")
    return Sequences(conversion_for(_element(element), dtype))
