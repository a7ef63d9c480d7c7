"""Draws a few samples, with a row for each sample and a column for each of its arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import printable
from ..storage.fork import import_late

_INCHES = 2.6
_MOST_COLUMNS = 8
_MOST_LINES = 12
_MOST_CLASSES = 15  # more are likelier to be levels of grey
_MOST_PIXELS = 1024  # on each side
_MOST_IN_TITLE = 4  # numbers of one field


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each array or other value in a sample, with how to reach it."""
    if isinstance(value, Mapping) or hasattr(value, "_fields"):
        items = value.items() if isinstance(value, Mapping) else value._asdict().items()
        for key, each in items:
            yield from _leaves(each, f"{name}/{key}".lstrip("/"))
    elif isinstance(value, tuple | list):
        for number, each in enumerate(value):
            yield from _leaves(each, f"{name}[{number}]")
    elif isinstance(value, torch.Tensor):
        is_wide = value.dtype == torch.float64 or not value.is_floating_point()
        yield name, (value if is_wide else value.float()).numpy(force=True)
    else:
        yield name, np.asarray(value) if hasattr(value, "__array_interface__") else value


def _is_drawn(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "biufc"
        and value.size > _MOST_IN_TITLE
    )


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, np.ndarray):
        return ", ".join(
            f"{x:.4g}" if isinstance(x, float) else str(x)
            for x in value.ravel().tolist()[:_MOST_IN_TITLE]
        )
    text = printable(value)
    return text if len(text) <= 30 else f"...{text[-27:]}"


def _flattened(values: NDArray[Any]) -> tuple[NDArray[Any], list[str]]:
    """A line, several lines, or an image with any colours last. Also says which part that is."""
    values, notes = np.squeeze(values), []
    if values.dtype.kind == "c":
        values, notes = np.abs(values), ["magnitude"]
    while values.ndim > 2:
        if values.ndim == 3 and values.shape[-1] in (3, 4) and values.shape[0] > 4:
            return values[..., :3], notes
        if values.ndim == 3 and values.shape[0] == 3:
            return np.moveaxis(values, 0, -1), notes
        if values.ndim == 3 and values.shape[-1] == 2:
            values, notes = values[..., 0], [*notes, "channel 0"]
        elif len(values) <= 4:
            values, notes = values[0], [*notes, "channel 0"]
        else:
            values, notes = values[len(values) // 2], [*notes, f"slice {len(values) // 2}"]
    return values, notes


def _draw(axes: Any, values: NDArray[Any], classes: NDArray[Any] | None) -> None:
    """`classes` are the values of a mask, each of which keeps its colour in all samples."""
    if values.ndim < 2 or (
        values.ndim == 2
        and min(values.shape) <= _MOST_LINES
        and max(values.shape) >= 4 * min(values.shape)
    ):
        lines = values.T if values.ndim == 2 and values.shape[1] > len(values) else values
        axes.plot(np.atleast_1d(lines).astype(float), linewidth=0.8)
        axes.tick_params(labelsize=7)
        return
    step = -(-max(values.shape) // _MOST_PIXELS)
    values = values[::step, ::step]
    aspect = "equal" if max(values.shape[:2]) <= 4 * min(values.shape[:2]) else "auto"
    options = {"interpolation": "nearest", "aspect": aspect}
    axes.set(xticks=[], yticks=[])
    if classes is not None and values.ndim == 2:
        colours = np.array([(0, 0, 0), *import_late("matplotlib").colormaps["tab20"].colors])
        order = [0, *range(1, 21, 2), *range(2, 21, 2)]  # the strong colours come first
        axes.imshow(colours[order][classes.searchsorted(values)], **options)
    elif values.ndim == 3 and values.dtype == np.uint8:
        axes.imshow(values, **options)
    else:
        finite = values[np.isfinite(values)].astype(float)
        low, high = np.percentile(finite, [0.2, 99.8]) if finite.size else (0, 1)
        low, high = (low, high) if low < high or not finite.size else (finite.min(), finite.max())
        if values.ndim == 3 and 0 <= low <= high <= 1:
            low, high = 0, 1
        scaled = ((values.astype(float) - low) / (high - low or 1)).clip(0, 1)
        shown = np.nan_to_num(scaled) if values.ndim == 3 else scaled
        axes.imshow(shown, cmap="gray", vmin=0, vmax=1, **options)


def _classes(arrays: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
    """An array of a few whole numbers is taken for a mask."""
    if any(each.dtype.kind not in "biu" for each in arrays):
        return None
    found: NDArray[Any] = np.unique(np.concatenate([np.unique(each) for each in arrays]))
    return found if len(found) <= _MOST_CLASSES else None


def draw_samples(samples: Mapping[int, Any], keys: Mapping[str, str], place: str) -> Any:
    """`samples` has each one under its index. `keys` has better names for places such as "[0]"."""
    try:
        pyplot = import_late("matplotlib.pyplot")
    except ImportError:
        raise ImportError(
            f'{place}: `show` needs matplotlib. Run `pip install "h5feed[plot]"`.'
        ) from None
    rows = {index: dict(_leaves(sample)) for index, sample in samples.items()}
    drawn = (name for row in rows.values() for name, value in row.items() if _is_drawn(value))
    names = list(dict.fromkeys(drawn))[:_MOST_COLUMNS]
    # Samples of one array lie side by side.
    shape = (len(rows), len(names)) if len(names) > 1 else (-(-len(rows) // 4), min(len(rows), 4))
    size = (_INCHES * shape[1], (_INCHES + 0.4) * shape[0])
    figure, grid = pyplot.subplots(*shape, figsize=size, squeeze=False, layout="tight")
    places = iter(grid.flat)
    classes = {
        name: _classes([row[name] for row in rows.values() if _is_drawn(row.get(name))])
        for name in names
    }
    for index, row in rows.items():
        facts = [
            f"{keys.get(name, name or 'value')} = {_text(x)}"
            for name, x in row.items()
            if not _is_drawn(x)
        ]
        title = "\n".join([f"sample {index}", *map(printable, facts[:_MOST_COLUMNS])])
        for name, axes in zip(names or [""], places, strict=False):
            axes.set_title(title, fontsize=8, parse_math=False)
            title = ""
            if not _is_drawn(whole := row.get(name)):
                axes.set_axis_off()
                continue
            assert whole is not None
            values, notes = _flattened(whole)
            _draw(axes, values, classes[name])
            finite = values[np.isfinite(values)]
            span = (
                [f"{finite.min():.3g} to {finite.max():.3g}"]
                if finite.size
                else ["no finite value"]
            )
            label = f"{printable(keys.get(name, name))} {whole.shape}\n".lstrip()
            label += ", ".join([*notes, *span])
            axes.set_xlabel(label, fontsize=8, parse_math=False)
    for axes in places:
        axes.remove()
    if "inline" in pyplot.get_backend():  # a notebook would show it twice
        pyplot.close(figure)
    return figure
