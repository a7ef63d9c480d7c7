"""Gives one file's values the dtype that all of a field's files share. That dtype also says which
unit its times have, and which code each of its classes has."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CastError, quoted, some
from ..layout import dtypes
from ..layout.decoding import Decoding
from ..layout.times import as_times
from ..storage.names import decode


def _as_codes(values: NDArray[Any], own: Any, codes: dict[Any, int], place: str) -> NDArray[Any]:
    """`own` is the dtype that says what the values stand for. A missing one becomes -1."""
    names = {code: name for name, code in (dtypes.enum_codes(own) or {}).items()}
    missing = dtypes.mark_of(own, dtypes.MISSING)
    distinct, places = np.unique(values, return_inverse=True)
    found = []
    for value in distinct.tolist():
        name = decode(value) if isinstance(value, bytes) else names.get(value, value)
        if name not in codes and name == name and name != missing:  # NaN is missing too
            raise ValueError(
                f"{place} holds {quoted(name)}, which is not among its categories "
                f"({some(list(codes))}). List every class in `Field(key, categories=...)`."
            )
        found.append(codes.get(name, -1))
    return np.array(found, np.int64)[places].reshape(values.shape)


def convert(
    values: NDArray[Any],
    own: np.dtype[Any],
    decoding: Decoding,
    target: np.dtype[Any],
    place: str,
) -> NDArray[Any]:
    """`own` is the values' dtype with its metadata, and `place` names their array."""
    own, target = own.base, target.base
    if target.names:  # NumPy would match members by their order
        result = np.empty(values.shape, target)
        for name in target.names:
            result[name] = convert(values[name], own[name], decoding, target[name], place)
        return result
    if (codes := dtypes.enum_codes(target)) is not None and codes != dtypes.enum_codes(own):
        return _as_codes(values, own, codes, place)
    if target.kind in "mM" and target != own:
        try:
            return as_times(values, decoding, target)
        except OverflowError:
            raise CastError(f"{place} holds a time that does not fit {target}.") from None
    return values
