"""Groups a field's arrays into variants by how they are read, and checks that they can share a
batch."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ..errors import quoted, unreadable
from ..layout.layout import Encoding, Recipe
from ..layout.selection import AxisSelection, Integers, Selected, Selection, distinct, select
from ..read.table import Table
from ..samples.index import AxisPlan, Footprint
from ..transforms.passes import Pass
from ..transforms.steps import Step
from .options import Field
from .types import (
    FieldType,
    Members,
    Sequences,
    Target,
    Text,
    chosen_members,
    common_dtype,
    numbers_of,
    stacked_columns,
    type_for,
)

_ANY_LENGTH = 1 << 60  # stands for the length of a ragged row


class ArrayAxes(NamedTuple):
    """The roles of an array's stored axes."""

    along: tuple[int, ...]  # those that a sample's position is on
    rest: tuple[int, ...]  # those of a row, item or patch, in order; `Field.select` indexes them


class Variant(NamedTuple):
    """How a field reads a sample from those of its arrays that are alike."""

    dtype: np.dtype[Any]  # as stored
    roles: ArrayAxes
    type: FieldType
    targets: list[Target]
    selection: Selection  # what `Field.select` picks, on the array's axes
    shape: tuple[int, ...] | None  # of that; None where each array's own shape applies
    row_shape: tuple[int, ...] = (-1,)  # as in `Decoding`
    columns: Integers | None = None  # of a sparse matrix, if they are not all of them, in order

    # fields/compile.py adds these, which are what the core goes by.
    axes: Sequence[AxisPlan] = ()
    hidden: int = 0  # so many of the first have one element, and are not among the sample's
    steps: Sequence[Step] = ()
    lengths: Sequence[int] = ()  # the sample's; a negative `n` stands for that of the axis `-1 - n`
    passes: Sequence[Pass] = ()  # what is done to each sample after the read
    first_target: Target | None = None  # if there are any, what the read gives them
    # If the field joins several arrays: the sample's axis, and where on it this one starts.
    join_axis: int = -1
    join_start: int = 0

    def geometry(self) -> Hashable:
        """Equal for variants that take the same elements, however those are stored."""
        axes = [
            (
                len(a.axes),
                a.length,
                a.start,
                a.step,
                None if a.points is None else a.points.tobytes(),
            )
            for a in self.selection
        ]
        return tuple(axes), self.shape

    def identity(self) -> Hashable:
        # NumPy compares dtypes without their metadata, which says what a sequence is made of.
        casts = (cast for target in self.targets for cast in target.casts)
        sources = tuple((str(cast.dtype), cast.offset, str(cast.unpacked_in)) for cast in casts)
        stored = self.dtype, h5py.check_vlen_dtype(self.dtype), sources
        axes = self.roles, tuple(axis.axes for axis in self.selection)
        columns = None if self.columns is None else self.columns.tobytes()
        return stored, self.type, axes, self.geometry(), columns


@contextlib.contextmanager
def error_context(table: Table, entry: int) -> Iterator[None]:
    """Puts the file and the key before the message of an error."""
    try:
        yield
    except (TypeError, ValueError, LookupError) as error:
        kinds = (KeyError, IndexError, TypeError, ValueError)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"{table.place(entry)}: {error.args[0]}.") from None


def _names_members(index: Any) -> bool:
    names = index if isinstance(index, list) else [index]
    return bool(names) and all(isinstance(name, str) for name in names)


def _type(field: Field, stored: np.dtype[Any]) -> FieldType:
    element = h5py.check_vlen_dtype(stored)
    if isinstance(element, np.dtype) and element.names:
        return Sequences(_type(field, element))
    if field.columns:
        return stacked_columns(stored, field.columns, field.dtype)
    if _names_members(field.select):
        return chosen_members(stored, field.select, field.dtype)
    return type_for(stored, field.dtype)


def _decoded_type(field: Field, table: Table, entry: int) -> FieldType:
    encoding = table.encoding(entry)
    names = field._members
    for name, problem in encoding.decoding.refused:
        if names is None or name in names:
            others = "" if names else ", or name the other columns with `columns` or `select`"
            raise unreadable(table.place(entry), f"its column {quoted(name)} {problem}{others}")
    with error_context(table, entry):
        if encoding.decoding.member is not None and names is None:
            return chosen_members(encoding.decoded_dtype, encoding.decoding.member, field.dtype)
        return _type(field, encoding.decoded_dtype)


def _targets(kind: FieldType, encoding: Encoding, fill: Any) -> list[Target]:
    targets = kind.targets(encoding.viewed_dtype, fill)
    if not encoding.decoding.packing:
        return targets
    cast = targets[0].casts[0]._replace(unpacked_in=encoding.decoding.unpacked_in)
    return [targets[0]._replace(casts=(cast,))]


def _how_to_agree(kind: FieldType, other: FieldType) -> str:
    (numbers, is_ragged), (others, are_ragged) = numbers_of(kind), numbers_of(other)
    if numbers and others and is_ragged == are_ragged:
        both = [numbers.numpy_dtype, others.numpy_dtype]
        common = common_dtype(both)
        name = "i8" if common is None else common.str[1:]
        return f"Cast them to one, as in `Field(key, dtype={name!r})`."
    if isinstance(kind, Members) and isinstance(other, Members) and not kind.single:
        return "Name the members that both have in `select` or `columns`, with a `dtype` for them."
    if isinstance(kind, Text) and isinstance(other, Text):
        return "Read both as `Field(key, dtype=bytes)`."
    return (
        "No `dtype` holds both. Build a dataset for each kind, from a list of its own files, "
        "`groups` or `keys`, or else leave this field out."
    )


def _types(field: Field, fill: Any, table: Table, examples: list[int]) -> dict[int, FieldType]:
    """The type for each encoding. `examples` has an entry with each."""
    types: dict[int, FieldType] = {}
    for entry in examples:
        stored, kind = table.encoding(entry).decoded_dtype, _decoded_type(field, table, entry)
        wanted = stored if field.dtype is None else getattr(field.dtype, "__name__", field.dtype)
        with error_context(table, entry):
            if fill is not None and not kind.holds(fill):
                raise ValueError(
                    f"{wanted} cannot hold "
                    f"`{'default' if field.pad != fill and field.has_default else 'pad'}={fill}`. "
                    'Choose another number or `dtype`, or pad with "edge"'
                )
        if kind.value_type != next(iter(types.values()), kind).value_type:
            raise ValueError(
                f"{table.place(entry)} has dtype {stored}, but {table.place(examples[0])} has "
                f"{table.encoding(examples[0]).decoded_dtype}. "
                + _how_to_agree(kind, next(iter(types.values())))
            )
        types[int(table.encoding_numbers[entry])] = kind
    return types


def _select(
    field: Field, footprint: Footprint, axes: ArrayAxes, shape: tuple[int, ...]
) -> Selected:
    """What `Field.select` picks from a row, item or patch of this shape, on the array's axes."""
    index = ... if field.select is None or _names_members(field.select) else field.select
    stored = axes.rest
    if footprint.window == (-1,):
        whole = AxisSelection((0,), _ANY_LENGTH)
        selected = select(index, (_ANY_LENGTH, *shape))
        first = selected.selection[0]
        if first.points is not None or first != whole or selected.shape[0] != _ANY_LENGTH:
            raise IndexError(
                "the rows differ in length, so `select` must take the whole of their first axis, "
                "as `np.s_[:, 0]` does. To shorten them, use `Pad` or a crop"
            )
        selected, stored = Selected(selected.selection[1:], selected.shape[1:]), (0, *stored)
    else:
        selected = select(index, shape)
    selection = tuple(a._replace(axes=tuple(stored[n] for n in a.axes)) for a in selected.selection)
    if any(len(a.axes) > 1 and set(a.axes) & set(axes.along) for a in selection):
        raise IndexError("`select` cannot pair index lists on an axis of the patch. Use slices")
    return selected._replace(selection=selection)


def _gene_orders(encodings: Iterable[tuple[int, Encoding]]) -> dict[int, Integers]:
    """For each encoding whose genes are read in another order, their stored positions."""
    orders = {
        number: np.frombuffer(each.decoding.gene_order, np.int64) for number, each in encodings
    }
    return {number: order for number, order in orders.items() if len(order)}


def lacks_genes(table: Table) -> bool:
    return any(order.min() < 0 for order in _gene_orders(enumerate(table.encodings)).values())


def _sparse_columns(
    selection: Selection, roles: ArrayAxes, fill: Any
) -> tuple[Selection, Integers | None]:
    """Leaves the choice of columns to the core as it makes a row dense, which costs it one look-up
    for each stored value. It can do so if none is taken twice, and any that is absent is zero."""
    for number, axis in enumerate(selection):
        if axis.axes != (1,) or 1 in roles.along or (axis.points is None and axis.step == 1):
            continue
        columns = np.ascontiguousarray(axis.positions().ravel())
        stored = np.sort(columns[columns >= 0])
        if np.diff(stored).all() and (len(stored) == len(columns) or fill == 0):
            whole = AxisSelection((1,), len(columns))
            return (*selection[:number], whole, *selection[number + 1 :]), columns
    return selection, None


def _roles(footprint: Footprint, encoding: Encoding, entry: int) -> ArrayAxes:
    order, along = encoding.axes, footprint.use.axes.along_in(entry) if footprint.use else ()
    return ArrayAxes(along, order if footprint.box else tuple(n for n in order if n not in along))


def _in_gene_order(axis: AxisSelection, gene_axis: Any, order: Integers) -> AxisSelection:
    if gene_axis not in axis.axes:
        return axis
    points = axis.positions().reshape(-1, 1) if axis.points is None else axis.points.copy()
    column = axis.axes.index(gene_axis)
    points[:, column] = order[points[:, column]]
    return axis._replace(start=0, step=1, points=points)


def _sample_shapes(
    table: Table, entries: Integers, footprint: Footprint, roles: dict[int, ArrayAxes]
) -> Integers:
    """The arrays' shapes, with the patch's size or else 0 on the axes that samples lie along."""
    fixed = np.full((len(table.encodings), table.shapes.shape[1]), -1)
    for number, axes in roles.items():
        fixed[number, list(axes.along)] = footprint.box or 0
    fixed = fixed[table.encoding_numbers[entries]]
    return np.where(fixed < 0, table.shapes[entries], fixed)


def make_variants(
    field: Field, table: Table, entries: Integers, footprint: Footprint
) -> tuple[list[Variant], NDArray[np.int32] | None]:
    """The variants that `entries` need and, if there are several, the number of each one's."""
    encodings = table.encoding_numbers[entries]
    examples = np.sort(entries[np.unique(encodings, return_index=True)[1]]).tolist()
    types = _types(field, footprint.fill, table, examples)
    roles = {
        n: _roles(footprint, table.encodings[n], entry)
        for n, entry in zip(types, examples, strict=True)
    }
    shapes = _sample_shapes(table, entries, footprint, roles)
    # Otherwise the selection is left empty, which takes the other axes whole and as they are
    # stored.
    selects = bool(footprint.box) or (field.select is not None and not _names_members(field.select))
    selects |= any(list(axes.rest) != sorted(axes.rest) for axes in roles.values())
    selects |= len({axes.along for axes in roles.values()}) > 1
    orders = _gene_orders((n, table.encodings[n]) for n in types)
    for number, order in orders.items():
        shapes[encodings == number, table.encodings[number].decoding.gene_axis] = len(order)
    selects |= bool(orders)
    differ = not selects and (len(set(roles.values())) > 1 or bool((shapes != shapes[0]).any()))
    firsts, kinds = distinct(encodings[:, None] if differ else np.column_stack([encodings, shapes]))

    variants: dict[Hashable, tuple[int, Variant]] = {}
    numbers, fill = [], footprint.fill
    targets = {n: _targets(kind, table.encodings[n], fill) for n, kind in types.items()}
    for first in firsts.tolist():
        number = int(encodings[first])
        selected = Selected((), tuple(shapes[first, list(roles[number].rest)].tolist()))
        if selects:
            with error_context(table, entries[first]):
                selected = _select(field, footprint, roles[number], selected.shape)
        if number in orders:
            genes = table.encodings[number].decoding.gene_axis, orders[number]
            reordered = tuple(_in_gene_order(axis, *genes) for axis in selected.selection)
            selected = selected._replace(selection=reordered)
        columns = None
        if table.encodings[number].recipe == Recipe.SPARSE:
            selection, columns = _sparse_columns(selected.selection, roles[number], fill)
            selected = selected._replace(selection=selection)
        dtype, shape = table.encodings[number].dtype, None if differ else selected.shape
        variant = Variant(
            dtype,
            roles[number],
            types[number],
            targets[number],
            selected.selection,
            shape,
            table.encodings[number].decoding.row_shape,
            columns,
        )
        numbers.append(variants.setdefault(variant.identity(), (len(variants), variant))[0])
    different = [variant for _, variant in variants.values()]
    if len(different) == 1:
        return different, None
    of_entry = np.zeros(len(table), np.int32)
    of_entry[entries] = np.array(numbers)[kinds]
    return different, of_entry
