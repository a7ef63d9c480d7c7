"""The warnings that building a dataset gives about its arrays. Each kind is given once."""

from __future__ import annotations

import warnings

from ..errors import ConventionWarning, FallbackWarning
from ..read.table import LayoutTable
from .array_field import ArrayField
from .bound_fields import BoundField

_MOST_NAMED = 3


def _warn(notes: list[str], kind: type[Warning], remedy: str = "") -> None:
    if notes := list(dict.fromkeys(notes)):
        more = " See `explain()` for the rest." if len(notes) > _MOST_NAMED else ""
        warnings.warn(" ".join(notes[:_MOST_NAMED]) + more + remedy, kind, stacklevel=6)


def warn_of_fallbacks(bound: list[BoundField], native: bool) -> None:
    found = []
    for field in (each for each in bound if isinstance(each, ArrayField)):
        found += [(t, n) for t, n in field.stored.stored_encodings() if t.encoding(n).caveat]
        if native:
            found += [(t, n) for t, n in field.table.stored_encodings() if not t.encoding(n).native]
    _warn([f"{table.place(n)}: {table.describe(n)}" for table, n in found], FallbackWarning)


def warn_of_conventions(tables: list[LayoutTable]) -> None:
    notes = []
    for field in tables:
        ignored = [
            (t, n, t.encoding(n).decoding)
            for t, n in field.stored_encodings()
            if t.encoding(n).decoding.ignored
        ]
        # The codes of a categorical are right as they are, if every file has the same categories.
        digests = {decoding.categories for _, _, decoding in ignored}
        if ignored and (len(digests) > 1 or "" in digests):
            table, number, decoding = ignored[0]
            notes.append(
                f"{table.place(number)} is {decoding.convention} data, but is read as it is "
                f"stored, without {decoding.effect}."
            )
    remedy = (
        " Pass `decode=True` for the values that the format's own library gives, or "
        "`decode=False` to keep the stored ones without this warning."
    )
    _warn(notes, ConventionWarning, remedy)
