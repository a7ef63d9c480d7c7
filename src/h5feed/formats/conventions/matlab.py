"""MATLAB 7.3 files, with the values that hdf5storage gives."""

from __future__ import annotations

import math
import posixpath

import h5py
import numpy as np

from ...errors import damaged, printable, where
from ...layout.layout import Encoding, Layout, Recipe, derived, in_memory
from ..source import Source, join
from .common import Convention, Named, attribute, member, refusal, text_attribute, unsupported
from .sparse import sparse_rows

_NAME = "MATLAB"
HIDDEN = ("#refs#", "#subsystem#")
_NUMBERS = {
    "double": "f8",
    "single": "f4",
    "logical": "?",
    "canonical empty": "f8",
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}
_CODECS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_CONVERT = "Save its contents as plain arrays"


def _python_shape(source: Source, path: str) -> tuple[int, ...] | None:
    """MATLAB has no arrays of fewer than two axes, so hdf5storage notes the shape that it saved."""
    shape = np.asarray(attribute(source, path, "Python.Shape"))
    return tuple(shape.tolist()) if shape.ndim == 1 and shape.dtype.kind in "iu" else None


def _long_axis(stored: Layout) -> tuple[int]:
    return (stored.shape.index(math.prod(stored.shape)),)


def _reversed(stored: Layout) -> tuple[int, ...]:
    return tuple(range(len(stored.shape)))[::-1]


def _is_vector(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 2 and math.prod(shape) in shape


def has_two_readings(encoding: Encoding, shape: tuple[int, ...]) -> bool:
    """Whether MATLAB's order of the axes and the stored one give other rows of several values."""
    is_full = encoding.decoding.convention == _NAME and encoding.recipe == Recipe.NONE
    return is_full and encoding.decoding.axes is not None and sum(n > 1 for n in shape) > 1


def _viewed(stored: Layout, kind: str) -> Layout:
    dtype = stored.encoding.dtype
    if kind == "logical" and dtype.itemsize == 1:
        return stored.decoded(view=np.dtype(bool))
    if dtype.names and (part := dtype[0]).kind == "f" and dtype == [("real", part), ("imag", part)]:
        return stored.decoded(view=np.dtype(f"{part.str[0]}c{dtype.itemsize}"))
    return stored


def _numbers(source: Source, path: str, stored: Layout, kind: str) -> Layout:
    axes, saved = _reversed(stored), _python_shape(source, path)
    if saved is not None and len(saved) < 2 and math.prod(saved) == math.prod(stored.shape):
        axes = _long_axis(stored)[: len(saved)] if _is_vector(stored.shape) else axes
    return _viewed(stored, kind).decoded(axes=axes)


def _empty(source: Source, path: str, stored: Layout, kind: str) -> Layout:
    """An empty array is stored as its own shape."""
    shape = source.values(path) if stored.nbytes <= 256 else np.ones(1)
    if shape.ndim != 1 or shape.dtype.kind not in "iu" or shape.all() or shape.max() > 2**31:
        raise damaged(
            where(source.file.path, path), "it is marked as empty, and has no empty shape"
        )
    saved = _python_shape(source, path)
    if kind == "char":  # `''` has no rows in MATLAB, and is still one text
        rows = np.maximum(shape[:-1], 1) if saved is None else saved
        return in_memory(np.zeros(rows if math.prod(rows) < 1 << 24 else 0, "S1"), source.file)
    shape = saved if saved and not all(saved) else tuple(shape.tolist())
    return in_memory(np.zeros(shape, _NUMBERS.get(kind, "f8")), source.file)


def _text(source: Source, path: str) -> Layout:
    """MATLAB's second axis runs along each text. In what hdf5storage saves, the last one does."""
    codes, shape = np.atleast_2d(source.values(path).T), _python_shape(source, path)
    codes = codes if shape else np.moveaxis(codes, 1, -1)
    if codes.dtype.kind not in "iuS" or codes.itemsize not in _CODECS:
        raise refusal(source, path, f"its characters are stored as {codes.dtype}. {_CONVERT}")
    if shape is None or not all(shape) or codes.size % math.prod(shape):
        shape = codes.shape[:-1]
    rows = codes.astype(codes.dtype.newbyteorder("<")).reshape(math.prod(shape), -1)
    # Half of a surrogate pair is kept, so that only the sample which holds it fails.
    texts = (row.tobytes().decode(_CODECS[codes.itemsize], "surrogatepass") for row in rows)
    encoded = np.array([text.encode("utf-8", "surrogatepass") for text in texts], "S")
    return in_memory(encoded.reshape(shape), source.file)


def _element(source: Source, path: str, cell: str) -> Named:
    stored = source.layout(path)
    kind = text_attribute(source, path, "MATLAB_class")
    if stored is None or (kind not in _NUMBERS and kind != "char"):
        problem = f"h5feed does not decode a MATLAB cell that holds a {printable(kind) or 'group'}"
        raise refusal(source, cell, f"{problem}, unless that is a full array. {_CONVERT}")
    convention = find(source, path, stored)
    return path, convention.decode() if convention else stored


def _cells(source: Source, path: str, stored: Layout) -> Layout:
    if not _is_vector(stored.shape):
        problem = f"it is a MATLAB cell of shape {stored.shape[::-1]}, and only a vector gives rows"
        raise refusal(source, path, f"{problem}. Save it as a column, with `c = c(:)`")
    paths = source.follow(source.values(path).flat, path)
    elements = [_element(source, each, path) for each in paths]
    filled = [each for _, each in elements if each.nbytes] or [each for _, each in elements]
    dtypes = {each.encoding.decoded_dtype for each in filled}
    if all(dtype.kind == "S" for dtype in dtypes) and all(math.prod(x.shape) < 2 for x in filled):
        return in_memory(np.array([each.data for _, each in elements], "S"), source.file)
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        problem = "it is a MATLAB cell that mixes kinds of values, and a field has one kind"
        raise refusal(source, path, f"{problem}. Save each kind in a cell of its own")
    dtype = np.result_type(*dtypes).newbyteorder("=")
    # Each element gets MATLAB's axes here. scan/cells.py may flatten them, as it sees all files.
    nothing = in_memory(np.zeros(0, dtype), source.file)
    rows = [
        (name, each.decoded(axes=_reversed(each)) if each.nbytes else nothing)
        for name, each in elements
    ]
    return derived(Recipe.CELLS, h5py.vlen_dtype(dtype), (len(rows),), rows)


def _sparse(source: Source, path: str, kind: str) -> Layout:
    """MATLAB stores the columns, so this is the CSR matrix of the transpose."""
    offsets = member(source, join(path, "jc"), path)
    values, rows = (
        source.layout(join(path, name)) or in_memory(np.zeros(0, dtype), source.file)
        for name, dtype in (("data", _NUMBERS[kind]), ("ir", "i8"))  # zeros alone store neither
    )
    height = np.ravel(attribute(source, path, "MATLAB_sparse")).astype(np.int64)
    shape = [math.prod(offsets[1].shape) - 1, *height]
    parts = (join(path, "data"), _viewed(values, kind)), offsets, (join(path, "ir"), rows)
    return sparse_rows(source, path, shape, *parts).decoded(axes=(1, 0))


def find(source: Source, path: str, stored: Layout | None) -> Convention | None:
    references = stored and h5py.check_ref_dtype(stored.encoding.dtype) is h5py.Reference
    if stored and "MATLAB_class" not in stored.convention_attributes:
        # Each field of an array of structs is a cell in all but name.
        parent = references and text_attribute(source, posixpath.dirname(path), "MATLAB_class")
        kind = "cell" if parent == "struct" else ""
    else:
        kind = text_attribute(source, path, "MATLAB_class")
    if stored is None:
        if kind in _NUMBERS and attribute(source, path, "MATLAB_sparse") is not None:
            return Convention(_NAME, "its sparse columns", lambda: _sparse(source, path, kind))
        return None
    if not kind:
        return None
    if np.any(attribute(source, path, "MATLAB_empty", 0)):
        return Convention(_NAME, "its mark as empty", lambda: _empty(source, path, stored, kind))
    if kind == "char" or (
        kind == "uint32" and np.all(attribute(source, path, "MATLAB_int_decode") == 4)
    ):
        return Convention(_NAME, "the reading of its numbers as text", lambda: _text(source, path))
    if kind == "cell" and references:
        return Convention(_NAME, "its cells as rows", lambda: _cells(source, path, stored))
    if kind not in _NUMBERS:
        return unsupported(source, path, _NAME, f"class {printable(kind)}", _CONVERT)
    layout = _numbers(source, path, stored, kind)
    view = layout.encoding.decoding.view
    same_shape = len(layout.encoding.axes) == len(stored.shape) and math.prod(stored.shape) == 1
    effects = ["its axis order"] * (not same_shape)
    effects += [] if view is None else [f"its {'logical' if kind == 'logical' else 'complex'} type"]
    return Convention(_NAME, " and ".join(effects), lambda: layout) if effects else None
