"""PyTables, which stores booleans as bit fields, and Python objects as pickles."""

from __future__ import annotations

import numpy as np

from ...layout import dtypes
from ...layout.layout import Layout, in_memory
from ..source import Source
from .common import Convention, plain_array, text_attribute, unsupported

_NAME = "PyTables"
_CLASSES = ("ARRAY", "CARRAY", "EARRAY", "VLARRAY", "TABLE")
_CODECS = {"vlstring": None, "vlunicode": "utf-32-le"}


def _text(source: Source, path: str, codec: str | None) -> Layout:
    rows = [row.tobytes() for row in source.values(path)]
    texts = [row.decode(codec, "surrogatepass") if codec else row for row in rows]
    return in_memory(plain_array(np.array(texts, object)), source.file)


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if (
        not stored
        or "CLASS" not in stored.convention_attributes
        or text_attribute(source, path, "CLASS") not in _CLASSES
    ):
        return None
    atom = text_attribute(source, path, "PSEUDOATOM")
    if atom == "object":
        remedy = 'It never unpickles. For text in a pandas frame, save with `format="table"`'
        return unsupported(source, path, _NAME, "pickled objects", remedy)
    if atom in _CODECS and len(stored.shape) == 1 and stored.encoding.dtype.kind == "O":
        effect = "the reading of its numbers as text"
        return Convention(_NAME, effect, lambda: _text(source, path, _CODECS[atom]))
    view = np.empty(0, source.dtype_with_booleans(path)).dtype
    if dtypes.to_json(view) == dtypes.to_json(stored.encoding.dtype):
        return None
    return Convention(
        _NAME, "the reading of its bit fields as booleans", lambda: stored.decoded(view=view)
    )
