"""Makes each axis of a field mean the same in all its files, or says where it does not.

Arrays are aligned to the first that says anything about the matter. Dimensions and genes in another
order are read in that array's order. Other differences cannot be mended by reading.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import quoted, some
from ..layout.decoding import Decoding, Dimension
from ..layout.layout import Encoding
from ..layout.selection import distinct
from ..layout.times import is_time
from ..read.table import Table

_STORED = "`decode=False` joins the stored values as they are."
# Other spellings of common units, once `_plain_unit` has taken signs and spaces out.
_SYNONYMS = {
    "K": "kelvin degk degreek degreesk",
    "degC": "degc degreec degreesc celsius degreecelsius degreescelsius °c",
    "m": "meter meters metre metres",
    "s": "sec second seconds",
    "h": "hr hour hours",
    "d": "day days",
    "V": "volt volts",
    "hPa": "mbar millibar millibars mb",
    "%": "percent",
    "degrees": "deg degree degrees",
    "degrees_north": "degreen degreesn degreenorth degreesnorth",
    "degrees_east": "degreee degreese degreeeast degreeseast",
}
_UNITS = {word: unit for unit, words in _SYNONYMS.items() for word in words.split()}


class Needs(NamedTuple):
    """What a field needs of its axes, which are counted as a user sees them."""

    sampled: Collection[int] = ()  # those that samples lie along
    # Those of them on which each sample has one position, so that their order does not matter.
    free: Collection[int] = ()
    genes: Sequence[str] | None = None  # in place of those of the first array
    fills: bool = False  # whether an array may lack some of those


def _plain_unit(units: str) -> str:
    """Equal for usual spellings of one unit, such as "m s-1", "m s**-1" and "m/s"."""
    text = re.sub(
        r"/ *([^\W\d]+)(\d*)", lambda m: f" {m[1]}-{m[2] or 1}", re.sub(r"\*\*|\^", "", units)
    )
    text = re.sub(r"[ _.*]", "", text)
    return _UNITS.get(text.lower(), text)


class _Reference:
    """What the arrays so far have said, and which of them said it."""

    def __init__(self, table: Table, needs: Needs) -> None:
        self._table, self._needs = table, needs
        self._said: dict[Hashable, tuple[Any, int]] = {}

    def _first(self, matter: Hashable, value: Any, entry: int) -> tuple[Any, str]:
        first, where = self._said.setdefault(matter, (value, entry))
        return first, self._table.place(where)

    def _units(self, encoding: Encoding, entry: int) -> None:
        units = encoding.decoding.units
        if not units or is_time(encoding.decoded_dtype, encoding.decoding):  # see times.py
            return
        first, place = self._first("units", units, entry)
        if _plain_unit(first) != _plain_unit(units):
            raise ValueError(
                f"{self._table.place(entry)} is in {quoted(units)}, but {place} is in "
                f"{quoted(first)}. Build a dataset for each unit, convert with a `transform` such "
                f"as `Normalize`, and join them in a `ConcatDataset`. {_STORED}"
            )

    def _axes(self, encoding: Encoding, entry: int) -> tuple[int, ...]:
        """The stored axes, in the order of the first array's dimensions."""
        axes = encoding.axes
        names = [encoding.decoding.dimensions[axis].name for axis in axes]
        first, place = self._first(("dimensions", len(names)), names, entry)
        shared = set(first) & set(names) - {""}
        if all(a == b for a, b in zip(first, names, strict=True) if {a, b} & shared):
            return axes
        if sorted(first) == sorted(names) and len(set(names)) == len(names):
            return tuple(axes[names.index(name)] for name in first)
        raise ValueError(
            f"{self._table.place(entry)} has the dimensions ({some(names)}), but {place} has "
            f"({some(first)}). Give them the same names in both files, which lets h5feed reorder "
            f"them. {_STORED}"
        )

    def _coordinate(self, dimension: Dimension, axis: int, entry: int) -> None:
        direction, labels = dimension.direction, dimension.labels
        first, place = self._first(("direction", axis), direction, entry) if direction else (0, "")
        difference = "runs the other way from" if first != direction else ""
        if labels and not difference:
            first, place = self._first((axis, hash(frozenset(labels)), len(labels)), labels, entry)
            difference = "is in another order than" if first != labels else ""
        if difference:
            raise ValueError(
                f"{self._table.place(entry)} has a coordinate {quoted(dimension.name)} that "
                f"{difference} that of {place}. Sort the files alike, as xarray's `sortby` does. "
                "Or build a dataset for each order, reorder one with `Field(key, select=...)`, and "
                f"join them in a `ConcatDataset`. {_STORED}"
            )

    def _gene_order(self, genes: Dimension, entry: int, can_reorder: bool) -> bytes:
        own, place = genes.labels, self._table.place(entry)
        wanted, other = self._first("genes", self._needs.genes or own, entry)
        if list(wanted) == own:
            return b""
        chosen, names = self._needs.genes is not None, list(enumerate(own))
        if chosen and genes.aliases:
            known = set(own)
            names += [each for each in enumerate(genes.aliases.split("\0")) if each[1] not in known]
        counts = Counter(name for _, name in names)
        absent = [name for name in wanted if name not in counts]
        if chosen and absent and not self._needs.fills:
            raise KeyError(
                f"{place} has no gene {some(absent)}. Name only genes that every file has in "
                "`columns`, or fill the others in with `default=0`."
            )
        if not chosen and (absent or len(own) != len(wanted)):
            known = set(wanted)
            spare = [name for name in own if name not in known]
            clauses = [f"{verb} {some(x)}" for verb, x in (("lacks", absent), ("has", spare)) if x]
            difference = " and ".join(clauses) or "repeats some"
            raise ValueError(
                f"{place} has other genes than {other}: it {difference}. "
                f"Name the genes to read, as in `Field(key, columns=names)`. {_STORED}"
            )
        if repeated := [name for name in dict.fromkeys(wanted) if counts[name] > 1]:
            raise ValueError(
                f"{place} has several genes named {some(repeated)}, so they cannot be put in "
                "another order. Leave them out of `Field(key, columns=names)`, or write the file "
                "again after `var_names_make_unique`."
            )
        if len(set(wanted)) < len(wanted):
            raise ValueError(f"{place}: `columns` names a gene more than once. Name each once.")
        if not can_reorder:
            raise ValueError(
                f"{place} needs its genes reordered, which cannot be done on an axis that samples "
                f"lie along. Take samples along the cells. {_STORED}"
            )
        positions = {name: position for position, name in names}
        return np.array([positions.get(name, -1) for name in wanted], np.int64).tobytes()

    def aligned(self, encoding: Encoding, entry: int) -> Encoding:
        """The result has no labels of its own, so that arrays which agree share one encoding."""
        self._units(encoding, entry)
        decoding, needs = encoding.decoding, self._needs
        if not decoding.dimensions:
            return encoding
        axes, order = self._axes(encoding, entry), b""
        sampled, free = ({each % len(axes) for each in some} for some in needs[:2])
        dimensions = [Dimension(each.name) for each in decoding.dimensions]
        for number, axis in enumerate(axes):
            own = decoding.dimensions[axis]
            if own.genes and (number not in free or needs.genes):
                order = self._gene_order(own, entry, number not in sampled)
                dimensions[axis] = Dimension(ticks="\0".join(self._said["genes"][0]), genes=True)
            elif number not in free:
                self._coordinate(own, number, entry)
                dimensions[axis] = Dimension(own.name, own.direction)
        moved = None if axes == tuple(range(encoding.ndim)) else axes
        return encoding.decoded(axes=moved, dimensions=tuple(dimensions), gene_order=order)


def _families(table: Table) -> list[int]:
    """A number for each array. Items such as "t2m" and "u10" of one file need not agree, while
    "run_1" and "run_2" must, unless each is a coordinate of its own."""
    coordinates = {
        each.name for encoding in table.encodings for each in encoding.decoding.dimensions
    }
    known: dict[str, int] = {}
    names = map(posixpath.basename, table.keys)
    plain = (name if name in coordinates else re.sub("[0-9]+", "0", name) for name in names)
    return [known.setdefault(name, len(known)) for name in plain]


def _says_something(decoding: Decoding) -> bool:
    return bool(decoding.dimensions or decoding.units)


def aligned(table: Table, needs: Needs) -> Table:
    if not any(_says_something(each.decoding) for each in table.encodings):
        return table
    is_uniform = len(table.encodings) == 1
    families = np.zeros(len(table), np.int64) if is_uniform else np.array(_families(table))
    firsts, kinds = distinct(np.column_stack([families, table.encoding_numbers]))
    references = [_Reference(table, needs) for _ in range(families.max() + 1)]
    encodings = list(map(table.encoding, firsts.tolist()))
    for kind in np.argsort(firsts).tolist():
        entry = int(firsts[kind])
        encodings[kind] = references[families[entry]].aligned(encodings[kind], entry)
    return table.with_encodings(encodings, kinds)
