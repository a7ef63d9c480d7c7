"""AnnData's categorical and nullable columns, in the encodings since anndata 0.7."""

from __future__ import annotations

import posixpath

import h5py
import numpy as np

from ...layout.layout import Layout, Recipe, derived, in_memory
from ...storage.names import encode
from ..source import Kind, Source, join
from .common import (
    Convention,
    Named,
    attribute,
    member,
    refusal,
    require_integers,
    standing_in,
    text_attribute,
    texts_of,
    unsupported,
)

_NAME = "AnnData"
HIDDEN = ("__categories",)


def _categories(source: Source, path: str, whole: str) -> Named:
    if source.kind(path) is Kind.GROUP:  # nullable text, of which none is missing
        path = join(path, "values")
    member(source, path, whole)
    values = np.asarray(source.values(path))
    if values.ndim == 1 and all(isinstance(each, str | bytes) for each in values.tolist()):
        # With a fixed width, each name would take as much memory as the longest.
        text = b"".join(encode(each) + b"\0" for each in texts_of(values))
        return path, in_memory(np.frombuffer(text, "V1"), source.file)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise refusal(source, path, "it is not a list of text or numbers. Write the file again")
    return path, in_memory(values, source.file)


def _categorical(source: Source, whole: str, codes: str, categories: str) -> Convention:
    def decode() -> Layout:
        parts = [member(source, codes, whole), _categories(source, categories, whole)]
        rows = require_integers(source, parts[0], "the codes of a categorical")
        ordered = any(np.any(attribute(source, each, "ordered", 0)) for each in (whole, categories))
        layout = derived(Recipe.CATEGORICAL, np.dtype(np.int64), (rows,), parts)
        return layout.decoded(ordered=ordered)

    return Convention(_NAME, "its categories", decode)


def _codes(source: Source, path: str) -> Convention | None:
    """A categorical's own array of codes, which is renumbered as the categorical is."""
    group, name = posixpath.split(path)
    if name != "codes" or text_attribute(source, group, "encoding-type") != "categorical":
        return None
    return _categorical(source, group, path, join(group, "categories"))


def _nullable(source: Source, path: str) -> Layout:
    values, mask = (member(source, join(path, name), path) for name in ("values", "mask"))
    shape, is_text = values[1].shape, values[1].encoding.dtype.kind not in "biuf"
    if not shape or mask[1].shape != shape or mask[1].encoding.dtype.kind not in "biu":
        raise refusal(source, path, "its mask does not fit its values. Write the file again")
    if not is_text:
        return derived(Recipe.NULLABLE, np.dtype(np.float64), shape, [values, mask])
    if source.values(mask[0]).any():
        raise refusal(
            source,
            path,
            "some of its text is missing, and text has no NaN. Read its `values` and its `mask` as "
            "two fields, or store it as a categorical",
        )
    return standing_in(values)


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    if stored:
        reference = "categories" in stored.convention_attributes and attribute(
            source, path, "categories"
        )
        if not isinstance(reference, h5py.Reference) or not reference:
            return _codes(source, path)
        return Convention(  # as anndata 0.7 wrote it
            _NAME,
            "its categories",
            lambda: _categorical(source, path, path, *source.follow([reference], path)).decode(),
        )
    kind = text_attribute(source, path, "encoding-type")
    if kind == "categorical":
        return _categorical(source, path, join(path, "codes"), join(path, "categories"))
    if kind.startswith("nullable-"):
        return Convention(_NAME, "its mask of missing values", lambda: _nullable(source, path))
    if kind == "awkward-array":
        remedy = "Name its flat array and its offsets, as in `Field(key, offsets=...)`"
        return unsupported(source, path, _NAME, "awkward array", remedy)
    return None
