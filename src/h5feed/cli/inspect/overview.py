"""Prints one summary of alike files, with a row for each array and its repetitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import h5py

from ...errors import FormatError, some
from ...layout.layout import Layout
from ..catalog import Catalog, likeness
from ..field_options import is_text
from ..folding import Folded, fold
from ..output import fits, print_table, say_wrapped
from ..survey import report
from .attributes import brief, read_attributes

_MOST_ROWS = 200
_MOST_NOTES = 40
_MOST_ATTRIBUTED = 16


def _span(numbers: Iterable[Any], form: str = "") -> str:
    low, *_, high = sorted([*numbers] * 2)
    return format(low, form) if low == high else f"{low:{form}}..{high:{form}}"


def _shape(shapes: list[list[int] | None]) -> str:
    known = [each for each in shapes if each is not None]
    axes = [_span(lengths) for lengths in zip(*known, strict=True)]
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})" if known else "-"


def _dtype(layout: Layout | FormatError) -> str:
    if isinstance(layout, FormatError):
        return "-"
    dtype = layout.encoding.dtype
    if dtype.kind == "O" and is_text(dtype):
        return "text"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"sequences of {'compounds' if element.names else element}"
    return "compound" if dtype.names else str(dtype)


def _one_of(texts: Iterable[str]) -> str:
    first, *others = dict.fromkeys(texts)
    return f"{first} or {others[0] if len(others) == 1 else 'others'}" if others else first


def _print_rows(rows: list[list[str]]) -> None:
    columns = ["array", ">count", "shape", "dtype", "layout", "read path", ">read per byte"]
    counts, _, _, *details = [{row[at] for row in rows} for at in range(1, len(columns))]
    every = [at for at in range(len(columns)) if at != 1 or counts != {"1"}]
    uniform = [at for at, values in enumerate(details, 4) if len(values) == 1]
    # In a narrow terminal, the columns that say the same of every array move below the table.
    for moved in ([], uniform):
        kept = [at for at in every if at not in moved]
        titles, table = [columns[at] for at in kept], [[row[at] for at in kept] for row in rows]
        if fits(titles, table):
            print_table(titles, table)
            if moved:
                facts = (f"{columns[at].lstrip('>')} is {rows[0][at]}" for at in moved)
                say_wrapped(f"For every array, {', '.join(facts)}.")
            return
    for name, count, shape, dtype, layout, path, cost in rows:
        say_wrapped(f"{name}  {shape}  {dtype}" + (f"  {count} arrays" if count != "1" else ""))
        rest = [layout, path, "-" if cost in ("-", "1.0") else f"{cost} read per byte"]
        say_wrapped("; ".join(each for each in rest if each != "-"), indent=4)


def _print_notes(notes: dict[str, dict[str, None]]) -> None:
    """Each note is printed once, after the names that it applies to."""
    for note, names in list(notes.items())[:_MOST_NOTES]:
        say_wrapped(f"{some(list(names), 4)}: {note}")
    if len(notes) > _MOST_NOTES:
        say_wrapped(f"... and {len(notes) - _MOST_NOTES:,} more notes, which --json lists.")


def _names(places: dict[str, Folded]) -> dict[str, str]:
    """What each array and group is called in the summary."""
    members = defaultdict(set)
    for key, place in places.items():
        parts = key.split("/")
        for depth in range(1, len(parts) + 1):
            members["/".join(place.parts[:depth])].add("/".join(parts[:depth]))
    return {key: name if len(keys) > 1 else key for name, keys in members.items() for key in keys}


def _print_attributes(file: Catalog, names: dict[str, str], several: bool) -> None:
    examples = {".": "."}
    for key in file.data:
        for path in (key[:at] for at, char in enumerate(f"{key}/") if char == "/"):
            examples.setdefault(names[path], path)
    found = read_attributes(file.container, list(examples.values())[:_MOST_ROWS])
    texts = [(path, text) for path, values in found.items() if (text := brief(values))]
    if texts:
        say_wrapped(f"Attributes, in {file.path}:" if several else "Attributes:")
    for path, text in texts[:_MOST_ATTRIBUTED]:
        say_wrapped(f"{'/' if path == '.' else path}: {text}", indent=2)
    if len(texts) > _MOST_ATTRIBUTED:
        say_wrapped("... and more, which --json lists.", indent=2)


def print_overview(files: Sequence[Catalog]) -> None:
    arrays = [(key, layout) for file in files for key, layout in file.data.items()]
    names = _names(fold({key: likeness(layout) for key, layout in arrays}))
    alike: dict[tuple[str, Hashable], list[tuple[str, Layout | FormatError]]] = defaultdict(list)
    for key, layout in arrays:
        alike[names[key], likeness(layout)].append((key, layout))
    rows = []
    notes: dict[str, dict[str, None]] = defaultdict(dict)
    for (name, _), members in list(alike.items())[:_MOST_ROWS]:
        reports = [report(key, layout) for key, layout in members]
        costs = [each["read_per_byte"] for each in reports if each["read_per_byte"]]
        rows.append(
            [
                name,
                f"{len(members):,}",
                _shape([each["shape"] for each in reports]),
                _one_of(_dtype(layout) for _, layout in members),
                _one_of(each["layout"] or "-" for each in reports),
                _one_of(each["path"].partition(":")[0] for each in reports),
                _span(costs, ",.1f") if costs else "-",
            ]
        )
        first = members[0][1]
        if isinstance(first, Layout) and first.encoding.dtype.names:
            notes[f"Its members are {some(first.encoding.dtype.names, 24)}."][name] = None
        reasons = (f"{each['path']}." for each in reports if ":" in each["path"])
        for texts in (reasons, (each["advice"] for each in reports if each["advice"])):
            if text := next(texts, ""):
                notes[text][name] = None
    for file in files:
        for key, note in file.conventions.items():
            notes[note][names.get(key, key)] = None
    if rows:
        _print_rows(rows)
    if len(alike) > _MOST_ROWS:
        left = sum(map(len, list(alike.values())[_MOST_ROWS:]))
        say_wrapped(f"... and {left:,} more arrays, which --json lists.")
    if hidden := sum(len(file.stored) for file in files) - len(arrays):
        say_wrapped(f"... and {hidden:,} arrays of PyTables indexes, which --json lists.")
    _print_notes(notes)
    _print_attributes(files[0], names, len(files) > 1)
