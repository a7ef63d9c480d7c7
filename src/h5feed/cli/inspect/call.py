"""Writes a plan as Python that can be pasted."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...errors import some
from ..field_options import holds_binary, options_for
from ..paths import shorthand
from ..plan import Plan, Series

_MOST_FIELDS = 8
_MOST_LISTED = 24
_INDENT = "    "


class Brackets(NamedTuple):
    """A call, tuple or list, which may be broken between its items."""

    opening: str
    items: list[Brackets | str]
    closing: str


class Call(NamedTuple):
    imports: str
    expression: Brackets
    remarks: list[str]  # about what it leaves out


def _flat(code: Brackets | str) -> str:
    if isinstance(code, str):
        return code
    return code.opening + ", ".join(map(_flat, code.items)) + code.closing


def lines(code: Brackets | str, width: int) -> list[str]:
    """A string is never broken, so a line that holds a long one can exceed the width."""
    if isinstance(code, str) or len(_flat(code)) <= width:
        return [_flat(code)]
    inner = []
    for item in code.items:
        *before, last = lines(item, width - len(_INDENT) - 1)
        inner += [_INDENT + line for line in (*before, f"{last},")]
    return [code.opening, *inner, code.closing]


def _literal(value: Any, name: str = "") -> Brackets | str:
    start = f"{name}=" if name else ""
    if isinstance(value, list):
        return Brackets(f"{start}[", [_literal(each) for each in value], "]")
    if isinstance(value, str) and not {'"', "'"} & set(value):
        return f'{start}"{repr(value)[1:-1]}"'
    return start + ("bytes" if value is bytes else repr(value))


def _field(plan: Plan, series: Series) -> Brackets | str:
    options = options_for(plan.layouts(series)) or {}
    if holds_binary(*plan.example(series)):
        options["dtype"] = bytes
    key = _literal("./*" if series.key == "*" else series.key)  # "*" alone means every array
    if not options:
        return key
    return Brackets("Field(", [key, *(_literal(v, name) for name, v in options.items())], ")")


def _needs_decoding(plan: Plan, series: Series) -> bool:
    file, key, _ = plan.example(series)
    has_convention = any(each.encoding.decoding.convention for each in plan.layouts(series))
    return has_convention or key not in file.stored


def write(plan: Plan, files: str | None = None) -> Call:
    """`files` is how to name the plan's files, where that is known."""
    remarks = []

    def shortened(names: str | list[str], what: str) -> str | list[str]:
        if isinstance(names, str) or len(names) <= _MOST_LISTED:
            return names
        remarks.append(
            f"No glob matches just these {len(names):,} {what}, so the call lists the first "
            f"{_MOST_LISTED}."
        )
        return names[:_MOST_LISTED]

    chosen, rest = plan.series[:_MOST_FIELDS], plan.series[_MOST_FIELDS:]
    if rest:
        remarks.append(f"These could be fields too: {some([each.key for each in rest])}.")
    paths = [each.path for each in plan.used_files]
    if len(paths) < len(plan.files):
        remarks.append(f"Only {len(paths):,} of the files have the arrays that the call reads.")
        files = None
    fields = [_field(plan, each) for each in chosen]
    arguments = [_literal(files or shortened(shorthand(paths) or paths, "files"))]
    arguments.append(Brackets("(", fields, ")") if len(fields) > 1 else fields[0])
    if plan.keys is not None:
        name = "keys" if plan.items else "groups"
        arguments.append(_literal(shortened(plan.keys, name), name))
    if plan.axis:
        arguments.append(_literal(plan.axis, "axis"))
    if any(_needs_decoding(plan, each) for each in chosen):
        arguments.append("decode=True")
    dataset = "ItemDataset" if plan.items else "RowDataset"
    names = ["Field", dataset] if any(isinstance(each, Brackets) for each in fields) else [dataset]
    imports = f"from h5feed import {', '.join(names)}"
    return Call(imports, Brackets(f"{dataset}(", arguments, ")"), remarks)
