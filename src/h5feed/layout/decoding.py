"""A decoding says how an array's stored values become those that its own library would give."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from . import dtypes


class Packing(NamedTuple):
    """A number stands for `value * scale + offset`, or for NaN if the other members rule it out."""

    scale: float = 1.0
    offset: float = -0.0  # unlike zero, this keeps the sign of a zero
    # These three are compared with a value once it has the type that it is unpacked in.
    missing: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    # For a stored type that this conversion would round: the least and the greatest valid value,
    # and then any missing ones, as native elements of that type.
    stored_limits: bytes = b""
    whole: bool = False  # whether a result with a fraction does not fit an integer type


class Dimension(NamedTuple):
    """What a file says about one axis of an array."""

    name: str = ""
    direction: int = 0  # 1 if its coordinate rises, -1 if it falls, and otherwise 0
    ticks: str = ""  # the label of each position, if those are known, with NUL between them
    genes: bool = False  # whether positions mean nothing but their labels
    aliases: str = ""  # a second name for each gene, such as its symbol beside its ID

    @property
    def labels(self) -> list[str]:
        return self.ticks.split("\0") if self.ticks else []


class Decoding(NamedTuple):
    convention: str = ""  # the name of the format, such as "netCDF"
    effect: str = ""  # what the convention adds to the stored values, as the object of a sentence
    # The stored axis behind each axis that a user sees. Any that are left out have length 1.
    axes: tuple[int, ...] | None = None
    view: np.dtype[Any] | None = None  # what the bytes of an element are taken for
    member: str | None = None  # the one member of the view that holds the values
    # The members that are missing from the view because they cannot be read, and the reasons.
    refused: tuple[tuple[str, str], ...] = ()
    row_shape: tuple[int, ...] = (-1,)  # of a ragged row, with -1 for each length that varies
    packing: Packing | None = None
    unpacked: str = ""  # the dtype of the result, if there is a packing
    ordered: bool = False  # whether the order of a categorical's categories has a meaning
    overlaps: bool = False  # whether some ragged rows share values
    # These say what the values mean. scan/agreement.py compares them between files.
    dimensions: tuple[Dimension, ...] = ()  # for each stored axis, or for none
    units: str = ""
    calendar: str = ""
    # If its genes are to be read in another order: the stored position of each, as int64, with -1
    # for one that the array lacks.
    gene_order: bytes = b""

    @property
    def unpacked_in(self) -> np.dtype[Any] | None:
        """The type that the core computes in."""
        if not self.packing:
            return None
        return np.dtype("f4" if np.dtype(self.unpacked).char in "ef" else "f8")

    @property
    def gene_axis(self) -> int | None:
        """The stored axis that has a position for each gene."""
        return next((axis for axis, each in enumerate(self.dimensions) if each.genes), None)

    def applied(self) -> Decoding:
        """What is left of it for an array that is made of this one's decoded elements."""
        return self._replace(view=None, packing=None, unpacked="")

    def describe(self) -> str:
        return f"It is {self.convention} data, and a dataset reads it with {self.effect}."

    def to_json(self) -> dict[str, Any]:
        """The order of genes is left out, because it is chosen after any index cache is read."""
        packing = self.packing and [*self.packing[:-2], self.packing[-2].hex(), self.packing[-1]]
        view = None if self.view is None else dtypes.to_json(self.view)
        return {**self._asdict(), "view": view, "packing": packing, "gene_order": None}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Decoding:
        packing: Any = data["packing"] and Packing(*data["packing"])
        rich = {
            "axes": None if data["axes"] is None else tuple(data["axes"]),
            "view": data["view"] and dtypes.from_json(data["view"]),
            "refused": tuple(map(tuple, data["refused"])),
            "row_shape": tuple(data["row_shape"]),
            "packing": packing
            and packing._replace(
                missing=tuple(packing.missing), stored_limits=bytes.fromhex(packing.stored_limits)
            ),
            "dimensions": tuple(Dimension(*each) for each in data["dimensions"]),
            "gene_order": b"",
        }
        return cls(**{**data, **rich})


AS_STORED = Decoding()
