"""A field's type says which buffers its stored elements go to, and what they become in a sample."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from .. import _core
from ..errors import CastError, quoted, some
from ..layout.dtypes import COUNTS, MISSING, mark_of
from ..read.read import Cast, Output, Read
from ..tensors import NUMPY_DTYPES, TORCH_DTYPES, holds, tensor_of
from .stacks import Ragged, Stack, unstack


class Target(NamedTuple):
    """One buffer of a field, and the casts that fill it."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # the axes that each element adds
    casts: tuple[Cast, ...]
    columns: bool = False  # whether the last axis has a position for each cast

    def outputs(self, buffer: NDArray[Any]) -> list[Output]:
        """The buffer's first axis counts elements."""
        if self.columns:
            return [(buffer[..., i], cast) for i, cast in enumerate(self.casts)]
        return [(buffer, self.casts[0])]


def _member(stored: np.dtype[Any], names: tuple[str, ...]) -> tuple[Cast, tuple[int, ...]]:
    """The cast that picks a member out of a stored element, and the member's shape."""
    offset, axes = 0, list[tuple[int, int]]()  # each axis has a length and a stride
    for name in names:
        stored, start = stored.fields[name][:2]  # type: ignore[index]
        offset += start
        while stored.subdtype:
            for i, length in enumerate(stored.shape):
                axes.append((length, math.prod(stored.shape[i + 1 :]) * stored.base.itemsize))
            stored = stored.base
    shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
    return Cast(stored, offset if all(shape) else 0, strides, names=names), shape


class FieldType(abc.ABC):
    def targets(
        self, stored: np.dtype[Any], fill: Any, names: tuple[str, ...] = ()
    ) -> list[Target]:
        """`names` lead to the member that has this type. By default it is copied as it is."""
        cast, shape = _member(stored, names)
        return [Target(np.dtype(cast.dtype), shape, (cast,))]

    @abc.abstractmethod
    def assemble(self, buffers: Iterator[NDArray[Any]]) -> Stack:
        """Takes a filled buffer for each of its targets, with the samples on the first axis."""

    @abc.abstractmethod
    def convert(self, values: NDArray[Any]) -> Stack:
        """The same result, from stored values that are in memory. It may keep them."""

    @property
    def value_type(self) -> Hashable:
        """Equal for types whose results can share a batch."""
        return self

    @property
    def ragged(self) -> bool:
        return False

    def holds(self, number: Any) -> bool:
        return False


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The core does it, so that the same values fit here as in any read."""
    source, result = np.ascontiguousarray(values).ravel(), np.empty(values.shape, dtype)
    read = Read(None, source.dtype, 1, 0, (), ((result.reshape(-1), Cast()),))  # type: ignore[arg-type]
    try:
        _core.plan_reads([read], [_core.Table(source, None)]).wait()
    except _core.Misfit:
        raise CastError(f"a value does not fit {dtype}") from None
    return result


@dataclass(frozen=True)
class Numbers(FieldType):
    dtype: torch.dtype
    columns: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()  # of each column

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The nearest dtype in NumPy. torch converts from it to those that only torch has."""
        return NUMPY_DTYPES.get(self.dtype) or np.dtype("c8" if self.dtype.is_complex else "f4")

    @property
    def buffer_dtype(self) -> np.dtype[Any]:
        return np.dtype("i2") if self.dtype == torch.bfloat16 else self.numpy_dtype

    def for_buffer(self, values: Any) -> NDArray[Any]:
        """Numbers as they are held in this type's buffer."""
        array = np.array(
            values if self.dtype.is_complex else values.real, self.numpy_dtype, ndmin=1
        )
        if self.dtype == torch.bfloat16:
            return torch.from_numpy(array).to(self.dtype).view(torch.int16).numpy()
        return array

    def targets(
        self, stored: np.dtype[Any], fill: Any, names: tuple[str, ...] = ()
    ) -> list[Target]:
        paths = [(*names, name) for name in self.columns] or [names]
        members = [_member(stored, path) for path in paths]
        bfloat16 = self.dtype == torch.bfloat16
        fill = None if fill is None else self.for_buffer(fill)
        casts = tuple(cast._replace(bfloat16=bfloat16, fill=fill) for cast, _ in members)
        shape = members[0][1] + ((len(casts),) if self.columns else ())
        return [Target(self.buffer_dtype, shape, casts, bool(self.columns))]

    def assemble(self, buffers: Iterator[NDArray[Any]]) -> torch.Tensor:
        tensor = tensor_of(next(buffers))
        if tensor.dtype == self.dtype:
            return tensor
        return tensor.view(self.dtype) if self.dtype == torch.bfloat16 else self._narrowed(tensor)

    def _narrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Converts to a dtype that only torch has, which would hide an overflow."""
        limits = torch.finfo(self.dtype)
        parts = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().abs()
        half_step = limits.eps * 2.0 ** (math.frexp(limits.max)[1] - 2)
        if ((parts >= limits.max + half_step) & ~(parts.isinf() & self.holds(math.inf))).any():
            raise CastError(f"a value does not fit {self.dtype}")
        return tensor.to(self.dtype)

    def convert(self, values: NDArray[Any]) -> torch.Tensor:
        if values.dtype != self.numpy_dtype:
            values = _cast(values, self.numpy_dtype)
        # The view turns C's `long long` into `long`, which torch insists on.
        tensor = torch.from_numpy(
            values.astype(self.numpy_dtype, "C", copy=False).view(self.numpy_dtype)
        )
        return tensor if tensor.dtype == self.dtype else self._narrowed(tensor)

    def holds(self, number: Any) -> bool:
        return holds(self.dtype, number)


def _deeply(function: Callable[[Any], Any], values: list[Any], depth: int) -> list[Any]:
    if depth == 1:
        return list(map(function, values))
    return [_deeply(function, inner, depth - 1) for inner in values]


def _as_str(text: str | bytes) -> str:
    return text.decode() if isinstance(text, bytes) else text


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


class _Copied(FieldType):
    """The core copies these as they are stored, and Python converts them."""

    def assemble(self, buffers: Iterator[NDArray[Any]]) -> Stack:
        return self.convert(next(buffers))


@dataclass(frozen=True)
class Text(_Copied):
    """Text, or opaque data."""

    decoded: bool
    missing: bytes | None = None  # the stored text that stands for None

    @property
    def value_type(self) -> Hashable:
        return Text(self.decoded)

    @property
    def ragged(self) -> bool:
        return self.missing is not None

    def convert(self, values: NDArray[Any]) -> Stack:
        as_text = _as_str if self.decoded else _as_bytes

        def or_none(text: bytes) -> Any:
            return None if text == self.missing else as_text(text)

        return _deeply(as_text if self.missing is None else or_none, values.tolist(), values.ndim)


@dataclass(frozen=True)
class Sequences(_Copied):
    """Values of variable length."""

    element: FieldType

    @property
    def ragged(self) -> bool:
        return True

    def convert(self, values: NDArray[Any]) -> Stack:
        def one(sequence: NDArray[Any]) -> Any:
            # This copies, because a row that is read twice is a single object.
            return unstack(self.element.convert(sequence[None].copy()))[0]

        return Ragged(_deeply(one, values.tolist(), values.ndim))


@dataclass(frozen=True)
class Blobs(_Copied):
    """Rows of uint8 that vary in length, such as JPEG files, as `bytes`."""

    @property
    def value_type(self) -> Hashable:
        return Text(False)

    def convert(self, values: NDArray[Any]) -> Stack:
        return _deeply(np.ndarray.tobytes, values.tolist(), values.ndim)


@dataclass(frozen=True)
class Members(FieldType):
    """A compound, as a dict. With `single`, its one member alone."""

    members: tuple[tuple[str, FieldType], ...]
    shapes: tuple[tuple[int, ...], ...]
    single: bool

    @property
    def value_type(self) -> Hashable:
        if self.single and not self.shapes[0]:
            return self.members[0][1].value_type
        outcomes = ((name, member.value_type) for name, member in self.members)
        return frozenset(zip(outcomes, self.shapes, strict=True))

    @property
    def ragged(self) -> bool:
        return any(member.ragged for _, member in self.members)

    def holds(self, number: Any) -> bool:
        return all(member.holds(number) for _, member in self.members)

    def targets(
        self, stored: np.dtype[Any], fill: Any, names: tuple[str, ...] = ()
    ) -> list[Target]:
        nested = (member.targets(stored, fill, (*names, name)) for name, member in self.members)
        return [target for targets in nested for target in targets]

    def assemble(self, buffers: Iterator[NDArray[Any]]) -> Stack:
        stacks = {name: member.assemble(buffers) for name, member in self.members}
        return stacks[self.members[0][0]] if self.single else stacks

    def convert(self, values: NDArray[Any]) -> Stack:
        return {name: member.convert(values[name].copy()) for name, member in self.members}


def time_dtype(dtype: Any) -> np.dtype[Any] | None:
    """A field's `dtype`, if that asks for times or durations."""
    try:
        wanted: np.dtype[Any] = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        return None
    if wanted.kind in "mM" and np.datetime_data(wanted)[0] == "generic":
        raise ValueError(f'`dtype` needs a unit to count in, as in "{wanted.name}[s]".')
    return wanted if wanted.kind in "mM" else None


def _target(dtype: Any) -> torch.dtype:
    if time_dtype(dtype) is not None:
        return torch.int64
    if isinstance(dtype, torch.dtype):
        if dtype in NUMPY_DTYPES or dtype.is_floating_point or dtype.is_complex:
            return dtype
    elif (wanted := np.dtype(dtype).newbyteorder("=")) in TORCH_DTYPES:
        return TORCH_DTYPES[wanted]
    raise TypeError(f"no tensor can be cast to {dtype}. Choose another `dtype`, such as 'f4'")


def _numbers(stored: np.dtype[Any], dtype: Any) -> torch.dtype:
    if dtype is bytes or dtype is str:
        raise TypeError(f"it holds numbers, so `dtype={dtype.__name__}` does not apply")
    if (times := time_dtype(dtype)) is not None and times != stored.newbyteorder("="):
        raise TypeError(
            f"it holds {stored} beside its times, so `dtype={times.name}` does not apply. Give "
            f"the times a field of their own"
        )
    if dtype is None and mark_of(stored, COUNTS):
        return torch.int64
    if dtype is None and stored.newbyteorder("=") not in TORCH_DTYPES:
        example = {"c": "c16", "f": "f8"}.get(stored.kind, f"{stored.name.partition('[')[0]}[s]")
        raise TypeError(f"torch has no {stored}. Cast it, as in `Field(key, dtype={example!r})`")
    target = _target(stored if dtype is None else dtype)
    if stored.kind == "c" and not target.is_complex:
        raise TypeError(
            f"it holds complex numbers, and {target} would drop their imaginary parts. Use a "
            "complex `dtype`, or drop `dtype` and give a `transform` such as `abs`"
        )
    return target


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
        if name not in (stored.fields or ()):
            raise KeyError(f"it has no member {quoted(name)} (it has {some(stored.names, 40)})")


def stacked_columns(stored: np.dtype[Any], columns: Sequence[str], dtype: Any) -> FieldType:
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


def chosen_members(stored: np.dtype[Any], names: str | Sequence[str], dtype: Any) -> FieldType:
    single = isinstance(names, str)
    names = [names] if isinstance(names, str) else names
    _require_members(stored, names)
    members = []
    for name in names:
        member = _element(stored[name])
        # A numeric dtype is for the numbers among them, `bytes` for the text, and so on.
        text = member.kind in "SU" or bool(h5py.check_string_dtype(member)) or _is_opaque(member)
        applies = text == (dtype is bytes or dtype is str)
        if (times := time_dtype(dtype)) is not None:
            applies = member.kind == times.kind
        applies |= _may_be_bfloat16(member) and dtype is torch.bfloat16
        applies = applies or single or bool(member.names)
        members.append((name, type_for(member, dtype if applies else None)))
    return Members(tuple(members), tuple(_axes(stored[name]) for name in names), single)


def _is_opaque(stored: np.dtype[Any]) -> bool:
    return stored.kind == "V" and not stored.names


def _may_be_bfloat16(stored: np.dtype[Any]) -> bool:
    """NumPy lacks that type, and saves it as two opaque bytes."""
    return _is_opaque(stored) and stored.itemsize == 2


def type_for(stored: np.dtype[Any], dtype: Any = None) -> FieldType:
    """An error's message is a clause, for the caller to put after the array's name."""
    if stored.names:
        return chosen_members(stored, stored.names, dtype)
    if _may_be_bfloat16(stored) and dtype is torch.bfloat16:
        return Numbers(torch.bfloat16)
    if stored.kind in "SUV" or h5py.check_string_dtype(stored):
        if dtype is not None and dtype is not bytes and dtype is not str:
            remedy = "Leave out `dtype`, and convert it in a `transform`"
            if _may_be_bfloat16(stored):
                remedy = "If it is bfloat16, pass `dtype=torch.bfloat16`"
            raise TypeError(
                f"it holds text or opaque data, which cannot be cast to {dtype}. {remedy}"
            )
        missing = mark_of(stored, MISSING)
        decoded = dtype is str or (dtype is None and not _is_opaque(stored))
        return Text(decoded, None if missing is None else missing.encode())
    if not stored.hasobject:
        return Numbers(_numbers(stored, dtype))
    element = h5py.check_vlen_dtype(stored)
    if element is None:
        raise TypeError("it holds HDF5 references, which no sample can. Read it with h5feed.open")
    if dtype is bytes and element in (np.uint8, np.int8):
        return Blobs()
    return Sequences(type_for(_element(element), dtype))


def numbers_of(kind: FieldType) -> tuple[Numbers | None, bool]:
    """The type of a field's tensors, if it gives any, and whether they have variable length."""
    if isinstance(kind, Members) and kind.single:
        kind = kind.members[0][1]
    sequences = isinstance(kind, Sequences)
    kind = kind.element if isinstance(kind, Sequences) else kind
    return kind if isinstance(kind, Numbers) else None, sequences


def describe_type(kind: FieldType) -> tuple[str, tuple[int, ...] | None]:
    """Its name for people, and the axes that it adds to a sample. Those are None if they vary."""
    if isinstance(kind, Numbers):
        added = (*kind.axes, len(kind.columns)) if kind.columns else ()
        return str(kind.dtype).removeprefix("torch."), added
    if isinstance(kind, Sequences):
        return describe_type(kind.element)[0], None
    if not isinstance(kind, Members):
        return "str" if isinstance(kind, Text) and kind.decoded else "bytes", ()
    described = [(name, *describe_type(member)) for name, member in kind.members]
    if kind.single:
        return described[0][1], None if described[0][2] is None else kind.shapes[0]
    return f"dict of {some([f'{name}: {text}' for name, text, _ in described])}, each", ()
