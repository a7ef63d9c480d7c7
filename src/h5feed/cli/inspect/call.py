"""Writes a plan as Python that can be pasted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import some
from ..catalog import Catalog
from ..field_options import holds_binary, options_for
from ..paths import shorthand
from ..plan import Chosen, Plan

_MOST_FIELDS = 24
_INDENT = "    "


class Brackets(NamedTuple):
    """A call, tuple or list, which may be broken between its items."""

    opening: str
    items: list[Brackets | str]
    closing: str


class Call(NamedTuple):
    names: set[str]  # what it needs from h5feed
    expression: Brackets
    about: str  # what a sample is


def flat(code: Brackets | str) -> str:
    if isinstance(code, str):
        return code
    return code.opening + ", ".join(map(flat, code.items)) + code.closing


def lines(code: Brackets | str, width: int) -> list[str]:
    """A string is never broken, so a line that holds a long one can exceed the width."""
    if isinstance(code, str) or len(flat(code)) <= width:
        return [flat(code)]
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
    if isinstance(value, range):
        return f"{start}range({len(value)})"
    return start + ("bytes" if value is bytes else repr(value))


def _files(files: Sequence[Catalog]) -> str | list[str]:
    paths = [each.path for each in files]
    return shorthand(paths) or paths


def _field(plan: Plan, field: Chosen) -> Brackets | str:
    series = field.series
    options = (options_for(series.layouts) or {}) | field.options
    if holds_binary(*plan.collection.example(series)):
        options["dtype"] = bytes
    if series.files:
        options["file"] = _files(series.files)
    key = _literal("./*" if series.key == "*" else series.key)  # "*" alone means every array
    if not options:
        return key
    return Brackets("Field(", [key, *(_literal(v, name) for name, v in options.items())], ")")


def write(plan: Plan, files: str | None = None) -> Call:
    """`files` is how to name the plan's files, where that is known."""
    collection, chosen, rest = (
        plan.collection,
        plan.fields[:_MOST_FIELDS],
        plan.fields[_MOST_FIELDS:],
    )
    fields = [_field(plan, each) for each in chosen]
    arguments = [_literal(files or _files(collection.used_files))]
    arguments.append(Brackets("(", fields, ")") if len(fields) > 1 else fields[0])
    if collection.keys is not None:
        arguments.append(
            _literal(collection.keys, "keys" if plan.dataset == "ItemDataset" else "groups")
        )
    arguments += [_literal(value, name) for name, value in plan.options.items()]
    shapes = [f"{each.series.key} {each.shape}".removeprefix(". ") for each in chosen]
    remarks = [f"Each is {plan.sample}: {', '.join(shapes)}."]
    if rest:
        remarks.append(f"These could be fields too: {some([each.series.key for each in rest])}.")
    names = {plan.dataset, *("Field" for each in fields if isinstance(each, Brackets))}
    return Call(names, Brackets(f"{plan.dataset}(", arguments, ")"), " ".join(remarks))
