"""Finds the value that did not fit its field's dtype. The core only says that there was one."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import CastError
from ..fields.compile import compile_field
from ..fields.plan import Reading
from ..layout.selection import Integers
from ..samples.index import describe_position
from ..transforms.draws import DrawColumns
from .program import DatasetPlan

# Whether reading these samples of a plan raises a `CastError`.
Fails = Callable[[DatasetPlan, Integers], bool]


def _alone(plan: DatasetPlan, reading: Reading, **changes: Any) -> DatasetPlan:
    """The dataset with only this field, without its transforms."""
    field, use = replace(reading.array.field, transform=None, **changes), reading.footprint.use
    array = reading.array._replace(field=field)
    compiled = compile_field(
        array, use and use._replace(field=field), plan.index, [], DrawColumns()
    )
    return replace(
        plan,
        structure=0,
        fields=[compiled.keeping({reading.stored: reading.kept} if reading.kept else {})],
        draws=0,
    )


def _message(plan: DatasetPlan, reading: Reading, number: Integers, fails: Fails) -> str:
    field, footprint = reading.array.field, reading.footprint
    entry, position = plan.index.locate(int(number[0]))
    if field.moves and not footprint.box:
        steps = field.steps.tolist()
        step = next(
            (n for n in steps if fails(_alone(plan, reading, window=None, shift=n), number)), 0
        )
        entry, position = plan.index.stored_position(footprint, entry, position, step)
    at = "" if field.whole else f" in {describe_position(entry, position)}"
    kind = _alone(plan, reading).fields[0].value_type
    dtype = str(getattr(kind, "dtype", field.dtype or "its dtype")).removeprefix("torch.")
    return (
        f"{reading.stored.place(entry)} has a value{at} that does not fit {dtype}, because it is "
        "out of range or missing. Give the field a `dtype` that holds it, such as "
        '`Field(key, dtype="f8")`, in which a missing number is NaN.'
    )


def explain_misfit(plan: DatasetPlan, numbers: Integers, fails: Fails) -> CastError | None:
    """It reads the samples again, field by field and without transforms."""
    for reading in plan.readings:
        fails_alone = functools.partial(fails, _alone(plan, reading))
        firsts = [numbers[: count + 1] for count in range(len(numbers))]
        if (slot := bisect.bisect(firsts, False, key=fails_alone)) < len(numbers):
            return CastError(_message(plan, reading, numbers[slot : slot + 1], fails))
    return None
