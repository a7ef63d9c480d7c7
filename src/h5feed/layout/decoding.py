"""A decoding says how an array's stored values become those that its own library would give."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from . import dtypes


class Decoding(NamedTuple):
    convention: str = ""  # the name of the format, such as "netCDF"
    effect: str = ""  # what the convention adds to the stored values, as the object of a sentence
    ignored: bool = False  # if so, the values are given as they are stored, with a warning
    # For the codes of a categorical that is ignored: a digest of its categories.
    categories: str = ""

    # The stored axis behind each axis that a user sees. Any that are left out have length 1.
    axes: tuple[int, ...] | None = None
    view: np.dtype[Any] | None = None  # what the bytes of an element are taken for
    member: str | None = None  # the one member of the view that holds the values
    # The members that are missing from the view because they cannot be read, and the reasons.
    refused: tuple[tuple[str, str], ...] = ()
    row_shape: tuple[int, ...] = (-1,)  # of a ragged row, with -1 for each length that varies

    # A number stands for `value * scale + offset`, or for NaN if it is one of the missing values.
    packing: tuple[float, ...] = ()  # the scale, the offset, and any missing values
    unpacked: str = ""  # the dtype of the result

    @property
    def unpacked_in(self) -> np.dtype[Any] | None:
        """The type that the core computes in."""
        if not self.packing:
            return None
        return np.dtype("f4" if np.dtype(self.unpacked).char in "ef" else "f8")

    def describe(self) -> str:
        if not self.ignored:
            return f"It is {self.convention} data, and a dataset reads it with {self.effect}."
        return f"It is {self.convention} data, and only `decode=True` applies {self.effect}."

    def to_json(self) -> list[Any]:
        view = None if self.view is None else dtypes.to_json(self.view)
        return list(self._replace(view=view))  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, items: list[Any]) -> Decoding:
        flat: Any = cls(*items)
        return flat._replace(  # type: ignore[no-any-return]
            axes=None if flat.axes is None else tuple(flat.axes),
            view=flat.view and dtypes.from_json(flat.view),
            refused=tuple(map(tuple, flat.refused)),
            row_shape=tuple(flat.row_shape),
            packing=tuple(flat.packing),
        )


AS_STORED = Decoding()
