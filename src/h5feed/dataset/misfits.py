"""Finds the value that did not fit its field's dtype. The core only says that there was one."""

from __future__ import annotations

import bisect
from dataclasses import replace

import numpy as np

from ..batch.memory import private
from ..errors import CastError
from ..fields.options import Field
from ..read.reads import Reads
from ..samples.index import Samples, describe_position
from ..transforms.draws import NO_DRAWS
from .array_field import ArrayField
from .build import Contents
from .cuts import make_cut
from .joint_read import read_jointly


def _fails(field: ArrayField, samples: Samples) -> bool:
    reads = Reads()
    try:
        assemble = read_jointly([(field, samples, None)], NO_DRAWS, True, reads, private)
        reads.finish()
        assemble()
    except CastError:
        return True
    return False


def _first_failing(field: ArrayField, samples: Samples) -> Samples | None:
    if (absent := field.stored.absent) is not None:
        samples = samples.take(np.flatnonzero(~absent[samples.each_entry()]))
    counts = range(1, samples.size + 1)
    slot = bisect.bisect(counts, False, key=lambda n: _fails(field, samples.take(np.arange(n))))
    return samples.take(np.array([slot])) if slot < samples.size else None


def _message(contents: Contents, field: Field, bound: ArrayField, sample: Samples) -> str:
    index, entry, (position,) = contents.index, int(sample.each_entry()[0]), sample.positions()

    def at_step(step: int) -> bool:
        single = replace(field, window=None, shift=step)
        cut = make_cut(single, bound.cut.axes, index)
        return _fails(ArrayField(single, bound.stored, cut, index), sample)

    if field.moves and position is not None and not bound.cut.size:
        *outer, row = np.atleast_1d(position).tolist()
        row += next(filter(at_step, (field.shift + each for each in field.window or [0])), 0)
        if bound.cut.across and (starts := bound.cut.across.starts) is not None:
            row = min(max(row + int(starts[entry]), 0), int(starts[-1]) - 1)
            entry = int(starts.searchsorted(row, "right")) - 1
            row -= int(starts[entry])
        position = (*outer, max(row, 0)) if outer else max(row, 0)
    at = "" if field.whole else f" in {describe_position(entry, position)}"
    dtype = str(getattr(bound.outcome, "dtype", field.dtype or "its dtype")).removeprefix("torch.")
    return (
        f"{bound.stored.place(entry)} has a value{at} that does not fit {dtype}, because it is out "
        "of range or missing. Give the field a `dtype` that holds it, such as "
        '`Field(key, dtype="f8")`, in which a missing value is NaN.'
    )


def explain_misfit(contents: Contents, samples: Samples) -> CastError | None:
    """It reads the samples again, field by field and without transforms."""
    for number, array in contents.arrays.items():
        bound = contents.fields[number]
        assert isinstance(bound, ArrayField)
        field = replace(array.field, transform=None)
        plain = ArrayField(field, bound.stored, bound.cut, contents.index)
        if sample := _first_failing(plain, samples):
            return CastError(_message(contents, field, plain, sample))
    return None
