"""Checks that the datasets of a `ConcatDataset` mean the same by the same numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..batch.program import DatasetPlan
from ..errors import quoted
from ..fields.meaning import ArrayOfField, category_key
from ..scan.times import clocks_of

_CATEGORIES = "Give the field the same `categories=names` in each dataset, or build one dataset"
_TIMES = 'Give the field `dtype="datetime64[s]"` in each dataset, or "timedelta64[s]" for durations'
_ALIGN = "Build one dataset of all the files, which aligns them or says how to"

# What is the matter, how this dataset has it, and the remedy if another has it otherwise.
_Claim = tuple[str, Any, str]


def _claims(array: ArrayOfField, is_transformed: bool) -> Iterator[_Claim]:
    field, encoding = array.field, array.table.encoding(0)
    for path, codes in array.codes.items():
        member = f" of {quoted(path[-1])}" if path and len(array.codes) > 1 else ""
        for name, code in codes.items():
            yield f"the code for the class {quoted(name)}{member}", code, _CATEGORIES
            yield f"the class with the code {code}{member}", name, _CATEGORIES
    # The user's own code may be what brings the datasets into line.
    if is_transformed or field._transforms or not array.source.decode:
        return
    clocks = clocks_of(encoding, field._members)
    for name, (clock, _) in clocks.items():
        column = f" in {quoted(name)}" * (len(clocks) > 1)
        yield f"the unit or origin of its times{column}", clock, _TIMES
    if field.select is not None or not encoding.decoding.dimensions:
        return
    dimensions = [encoding.decoding.dimensions[axis] for axis in encoding.axes]
    for axis, (name, direction, ticks, genes, _) in enumerate(dimensions):
        if genes and ticks:
            yield "its genes or their order", ticks, f"{_ALIGN}, or give each the same `columns`"
        if name and field.axis is None and [each.name for each in dimensions].count(name) == 1:
            yield f"the place of the dimension {quoted(name)}", (len(dimensions), axis), _ALIGN
        if direction:
            yield f"the direction of the coordinate {quoted(name)}", direction, _ALIGN


def require_one_meaning(datasets: Sequence[tuple[DatasetPlan, bool]]) -> None:
    """Each dataset comes with whether it has a `transform`. Fields are matched by their place in
    a sample or, if samples differ in their structure, by their key."""
    first: dict[Any, tuple[Any, ArrayOfField]] = {}
    alike = all(plan.structure == datasets[0][0].structure for plan, _ in datasets)
    for plan, is_transformed in datasets if len(datasets) > 1 else ():
        own: dict[Any, tuple[Any, ArrayOfField]] = {}
        arrays = (
            ((n, i), x.array)
            for n, field in enumerate(plan.fields)
            for i, x in enumerate(field.readings)
        )
        for number, array in arrays:
            for matter, value, remedy in _claims(array, is_transformed):
                name = number if alike else category_key(array.key), matter
                own[name] = value, array
                theirs, other = first.get(name, own[name])
                if theirs != value:
                    raise ValueError(
                        f"The parts of a `ConcatDataset` disagree: {array.table.place(0)} differs "
                        f"from {other.table.place(0)} in {matter}. {remedy}."
                    )
        first.update(own)
