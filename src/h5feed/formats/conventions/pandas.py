"""Frames and series that pandas saved with `to_hdf`, in the fixed and the table format.

Both store columns of one dtype together, as a block. A view gives each column its own name, and
says which integers are times and which text stands for a missing one.
"""

from __future__ import annotations

import pickletools
import re
from collections.abc import Callable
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
_PICKLED = (
    'is pickled, and h5feed never unpickles. If it is text, save the frame with `format="table"`. '
    "Otherwise convert it to numbers, times or text first"
)
_CATEGORICAL = "is categorical, which h5feed does not decode in a pandas file. Save its `cat.codes`"
_NOT_UTF_8 = 'holds text that is not UTF-8. Save the frame with `encoding="utf-8"`'
_LITERALS = ("UNICODE", "STRING", "INT", "LONG", "FLOAT")


class _Block(NamedTuple):
    columns: list[str]
    dtype: Any = None  # of one column
    offset: int = 0  # of the first column, within a row
    problem: str = ""  # why its columns cannot be read


def _unpickled(data: bytes) -> Any:
    """Lists and tuples of text and numbers. This only reads the opcodes, and runs none."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name, count = opcode.name, len(opcode.stack_before)
        if name.endswith(("PUT", "MEMOIZE")):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif any(word in name for word in _LITERALS):
            stack.append(argument)
        elif name == "MARK":
            marks.append(len(stack))
        elif any(word in name for word in ("LIST", "TUPLE", "APPEND")):
            is_marked = pickletools.markobject in opcode.stack_before
            start = marks.pop() if is_marked else len(stack) - count + (name == "APPEND")
            items, stack = stack[start:], stack[:start]
            if "APPEND" in name:
                stack[-1].extend(items)
            else:
                stack.append(tuple(items) if "TUPLE" in name else items)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(name)
    return stack.pop()


def _name(label: Any) -> str:
    """A name of several levels is joined with slashes."""
    levels = label if isinstance(label, tuple) else (label,)
    if any(isinstance(each, list | tuple) for each in levels):
        raise ValueError("nested")
    return "/".join(map(str, levels))


def _listed(source: Source, path: str, name: str, pick: Callable[[Any], Any] = list) -> list[str]:
    """The names in an attribute that is a pickled list, or in the part of it that `pick` gives."""
    try:
        return list(map(_name, pick(_unpickled(bytes(attribute(source, path, name))))))
    except (ValueError, TypeError, LookupError, AttributeError):
        problem = (
            f"its `{printable(name)}` is not a list of text or numbers, and h5feed never unpickles"
        )
        raise refusal(source, path, f"{problem}. Give the columns plain names") from None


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
        problem = "its columns have repeated names, or names that its blocks lack"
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
    axis, *labels = _listed(
        source, path, "non_index_axes", lambda x: [x[0][0], *x[0][1]] if x else [1]
    )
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
    if text_attribute(source, path, f"{name}_variety") == "multi":
        levels = range(int(attribute(source, path, f"{name}_nlevels")))
        names = [[*_labels(source, path, f"{name}_level{n}"), "nan"] for n in levels]  # code -1
        codes = [source.values(member(source, f"{key}_label{n}", path)[0]).tolist() for n in levels]
        if any(not -1 <= code < len(names[n]) for n in levels for code in codes[n]):
            raise refusal(source, path, "its column names are damaged. Save the frame again")
        return ["/".join(names[n][each[n]] for n in levels) for each in zip(*codes, strict=False)]
    kind = text_attribute(source, key, "kind") if source.layout(key) else ""
    if kind not in ("string", "integer", "float"):
        problem = "its column names are pickled, or are times"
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
