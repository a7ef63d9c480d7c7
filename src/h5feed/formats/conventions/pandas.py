"""Frames and series that pandas saved with `to_hdf`, in the fixed and the table format.

Both store columns of one dtype together, as a block. A view gives each column its own name, and
says which integers are times and which text stands for a missing one.
"""

from __future__ import annotations

import pickletools
import re
from typing import Any, NamedTuple

import numpy as np

from ...errors import printable
from ...layout import dtypes
from ...layout.layout import Layout, Recipe, derived, in_memory
from ...storage.names import decode
from ..source import Source, join
from .common import (
    Convention,
    Named,
    attribute,
    member,
    refusal,
    standing_in,
    text_attribute,
    unsupported,
)

_NAME = "pandas"
_PICKLED = 'is pickled, and h5feed never unpickles. Save the frame with `format="table"`'
_CATEGORICAL = "is categorical, which h5feed does not decode in a pandas file. Save its `cat.codes`"
_NOT_UTF_8 = 'holds text that is not UTF-8. Save the frame with `encoding="utf-8"`'
# The opcodes that only build lists and tuples, or that start or end a pickle.
_STRUCTURE = ("MARK", "LIST", "TUPLE", "APPEND", "PROTO", "FRAME", "STOP")
_LITERALS = ("UNICODE", "STRING", "INT", "LONG", "FLOAT")


class _Block(NamedTuple):
    columns: list[str]
    dtype: Any = None  # of one column
    offset: int = 0  # of the first column, within a row
    problem: str = ""  # why its columns cannot be read


def _listed(source: Source, path: str, name: str) -> list[str]:
    """The text and numbers in an attribute that is a pickled list. This only reads the opcodes."""
    values: list[Any] = []
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(bytes(attribute(source, path, name))):
            if opcode.name.endswith(("PUT", "MEMOIZE")):
                memo[len(memo) if argument is None else argument] = values[-1:]
            elif opcode.name.endswith("GET"):
                values += memo[argument]
            elif any(word in opcode.name for word in _LITERALS):
                values.append(argument)
            elif not any(word in opcode.name for word in _STRUCTURE):
                raise ValueError(opcode.name)
    except (ValueError, TypeError, KeyError):
        problem = (
            f"its `{printable(name)}` is not a list of text or numbers, and h5feed never unpickles"
        )
        raise refusal(source, path, f"{problem}. Give the columns plain names") from None
    return list(map(str, values))


def _with_columns(
    source: Source, path: str, layout: Layout, blocks: list[_Block], order: list[str]
) -> Layout:
    members, refused = {}, {}
    for columns, dtype, offset, problem in blocks:
        for i, name in enumerate(columns):
            if problem:
                refused[name] = problem
            else:
                members[name] = (name, dtype, offset + i * dtype.itemsize)
    if len(set(order)) < len(order) or set(order) - members.keys() - refused.keys():
        problem = "its columns have repeated names, or names of several levels"
        raise refusal(source, path, f"{problem}. Give each a plain name of its own")
    view = [members[name] for name in order if name in members]
    return layout.decoded(
        view=dtypes.compound(view, layout.encoding.itemsize),
        refused=tuple((name, refused[name]) for name in order if name in refused),
    )


def _as_times(dtype: np.dtype[Any], kind: str) -> np.dtype[Any]:
    """`kind` is pandas' name for the dtype, which has no unit in files that counted nanoseconds."""
    found = re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", kind)
    if not found or dtype.str[1:] != "i8":
        return dtype
    times = np.dtype(f"{found[1]}[{found[2] or 'ns'}]").newbyteorder(dtype.byteorder)
    return np.dtype(times, metadata={dtypes.COUNTS: True})


def _require_columns(source: Source, path: str, columns: list[str], dtype: Any) -> None:
    if dtype.hasobject or dtype.itemsize != len(columns) * dtype.base.itemsize:
        raise refusal(
            source, path, "a block does not fit its list of columns. Save the frame again"
        )


def _table(source: Source, path: str, is_series: bool) -> Layout:
    key, table = member(source, join(path, "table"), path)
    row, blocks = source.dtype_with_booleans(key), []
    encoding = text_attribute(source, path, "encoding").lower().replace("-", "")
    missing = text_attribute(source, path, "nan_rep") or "nan"
    # An axis that was not the index is listed by its number, and then its labels.
    axis, *labels = _listed(source, path, "non_index_axes") or ["1"]
    if axis != "1":
        problem = "it was stored by columns, with `axes=[1]`. Save the frame again without `axes`"
        raise refusal(source, path, problem)
    for name in _listed(source, path, "values_cols"):
        if not row.fields or name not in row.fields:
            raise refusal(source, path, "its table lacks a block of columns. Save the frame again")
        columns, (dtype, offset, *_) = _listed(source, key, f"{name}_kind"), row.fields[name]
        _require_columns(source, path, columns, dtype)
        problem = _CATEGORICAL if text_attribute(source, key, f"{name}_meta") == "category" else ""
        if dtype.base.kind == "S" and encoding not in ("utf8", "ascii", "n."):  # a pickled None
            problem = _NOT_UTF_8
        element = _as_times(dtype.base, text_attribute(source, key, f"{name}_dtype"))
        if element.kind == "S":
            element = np.dtype(element.str, metadata={dtypes.MISSING: missing})
        blocks.append(_Block(columns, element, offset, problem))
    # The levels of an index are stored as columns too.
    has_levels = isinstance(attribute(source, path, "levels"), bytes)
    levels = _listed(source, path, "levels") if has_levels else []
    order = [name for name in labels if name not in levels]
    layout = _with_columns(source, path, standing_in((key, table)), blocks, order)
    return layout.decoded(member=order[0]) if is_series and order else layout


def _labels(source: Source, path: str, name: str) -> list[str]:
    key = join(path, name)
    kind = text_attribute(source, key, "kind") if source.layout(key) else ""
    if kind not in ("string", "integer", "float"):
        problem = "its column names are pickled, are times, or have several levels"
        raise refusal(source, path, f"{problem}. Give the columns plain names")
    return [decode(x) if isinstance(x, bytes) else str(x) for x in source.values(key).tolist()]


def _values(source: Source, key: str, path: str) -> Named | None:
    """An array of the fixed format, with a row for each row. None if it is a pickle."""
    layout = member(source, key, path)[1]
    if layout.encoding.dtype.hasobject:
        return None
    kind = text_attribute(source, key, "value_type")
    if attribute(source, key, "shape") is not None:  # PyTables cannot store an empty array
        dtype = kind if kind in np.sctypeDict and np.dtype(kind).kind in "biufc" else "i8"
        widths = [int(each) for each in _listed(source, key, "shape")[:-1]]
        empty = in_memory(np.zeros([0, *widths], dtype), source.file)
        view = _as_times(np.dtype(dtype), kind)
        return None if kind in ("object", "str") else (key, empty.decoded(view=view))
    if len(layout.shape) > 1 and not attribute(source, key, "transposed", False):
        raise refusal(source, path, "a very old pandas stored it by columns. Save the frame again")
    return key, layout.decoded(view=_as_times(source.dtype_with_booleans(key), kind))


def _fixed_frame(source: Source, path: str) -> Layout:
    blocks: list[_Block] = []
    parts: list[Named] = []
    row: list[tuple[str, Any]] = []
    while source.kind(key := join(path, f"block{len(blocks)}_values")):
        columns = _labels(source, path, f"block{len(blocks)}_items")
        if (part := _values(source, key, path)) is None:
            blocks.append(_Block(columns, problem=_PICKLED))
            continue
        dtype = np.dtype((part[1].encoding.decoded_dtype, part[1].shape[1:]))
        _require_columns(source, path, columns, dtype)
        blocks.append(_Block(columns, dtype.base, np.dtype(row).itemsize))
        parts.append(part)
        row.append((str(len(row)), dtype))
    if blocks and not parts:
        raise refusal(source, path, f"each of its columns {_PICKLED}")
    lengths = {part.shape[:1] for _, part in parts} - {()}
    if len(lengths) != 1:
        raise refusal(source, path, "it has no columns of one length. Save the frame again")
    layout = derived(Recipe.SIDE_BY_SIDE, np.dtype(row), lengths.pop(), parts)
    return _with_columns(source, path, layout, blocks, _labels(source, path, "axis0"))


def _fixed_series(source: Source, path: str) -> Layout:
    if (part := _values(source, join(path, "values"), path)) is None:
        raise refusal(source, path, f"it {_PICKLED}")
    return standing_in(part)


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    kind = "" if stored else text_attribute(source, path, "pandas_type")
    if kind == "frame":
        return Convention(_NAME, "the names of its columns", lambda: _fixed_frame(source, path))
    if kind == "series":
        return Convention(_NAME, "the values of the series", lambda: _fixed_series(source, path))
    if kind in ("frame_table", "series_table"):
        is_series = kind == "series_table"
        return Convention(
            _NAME, "the names of its columns", lambda: _table(source, path, is_series)
        )
    remedy = "Save it as a DataFrame"
    return unsupported(source, path, _NAME, f"type {printable(kind)}", remedy) if kind else None
