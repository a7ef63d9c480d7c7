"""Describes a layout to people: how it is read, what a row costs, and what would be faster."""

from __future__ import annotations

import math

from .layout import Encoding, Storage, filter_name

# Past this many bytes decoded for each byte returned, decoding dominates an epoch.
_WASTEFUL = 4
# Past this many pieces, finding a row costs more than copying it.
_SCATTERED = 16
_PAGE = 4096


def describe_storage(encoding: Encoding) -> str:
    filters = ", ".join(filter_name(number) for number, _ in encoding.filters)
    if encoding.chunks:
        return f"chunks of {encoding.chunks}" + (f", {filters}" if filters else "")
    order = ", Fortran order" if encoding.fortran else ""
    if encoding.zipped:
        return f"compressed with {filters}{order}"
    if encoding.storage == Storage.DERIVED:
        return encoding.recipe.value
    if encoding.storage == Storage.VIRTUAL:
        return "virtual"
    if encoding.storage == Storage.H5PY:
        return "not chunked"
    return ("in memory" if encoding.storage == Storage.MEMORY else "contiguous") + order


def describe_path(encoding: Encoding) -> str:
    if encoding.problem:
        return f"unreadable: {encoding.problem}"
    if encoding.native:
        return "native"
    if encoding.storage == Storage.DERIVED:
        return "put together from other arrays"
    return (
        f"fallback to {'h5py' if encoding.storage == Storage.H5PY else 'NumPy'}: {encoding.reason}"
    )


def _chunks_in_a_row(encoding: Encoding, shape: tuple[int, ...]) -> int:
    return math.prod(
        -(-extent // size) for extent, size in zip(shape[1:], encoding.chunks[1:], strict=True)
    )


def amplification(encoding: Encoding, shape: tuple[int, ...]) -> float:
    """The bytes read or decoded for each byte of one row, with nothing cached."""
    if not shape or not all(shape):
        return 1.0
    if encoding.all_or_nothing:
        return float(shape[0])
    if encoding.chunks and encoding.filters:
        return _chunks_in_a_row(encoding, shape) * math.prod(encoding.chunks) / math.prod(shape[1:])
    if encoding.fortran and math.prod(shape[1:]) > 1:  # each element lies in a page of its own
        return float(min(shape[0], max(_PAGE // max(encoding.dtype.itemsize, 1), 1)))
    return 1.0


def remedy(encoding: Encoding, shape: tuple[int, ...]) -> str:
    """What to do about shuffled rows that are slow. Empty where they are not."""
    if encoding.problem or not shape or not all(shape):
        return ""
    if encoding.zipped:
        return (
            "A row needs the whole member decoded. If the members exceed H5FEED_CACHE_BYTES, use "
            "`Field(cache=True)` or a `BlockShuffleSampler` whose `block_size` is a file's rows, "
            "or run `h5feed repack`."
        )
    if amplification(encoding, shape) > _WASTEFUL:
        if encoding.chunks:
            return "Use `BlockShuffleSampler` or `Field(cache=True)`, or run `h5feed repack`."
        return "Rows are strided. Run `h5feed repack` for a copy in C order."
    if encoding.chunks and _chunks_in_a_row(encoding, shape) > _SCATTERED:
        count = _chunks_in_a_row(encoding, shape)
        return f"Each row lies in {count:,} chunks. Run `h5feed repack` for a contiguous copy."
    # A copy keeps the type, so it does not help where that is the reason.
    if (
        not encoding.native
        and encoding.filters
        and "its type" not in encoding.reason
        and not encoding.dtype.hasobject
    ):
        return "Run `h5feed repack` for a copy that is read natively."
    return ""


def describe(encoding: Encoding, shape: tuple[int, ...], rows: bool = True) -> str:
    """With `rows`, also says what reading a single row costs."""
    sentences = [
        f"{encoding.dtype} {shape}, {describe_storage(encoding)}; {describe_path(encoding)}."
    ]
    if encoding.caveat:
        sentences.append(f"Warning: {encoding.caveat}.")
    if encoding.decoding.convention:
        sentences.append(encoding.decoding.describe())
    if rows and shape and (encoding.filters or encoding.fortran):
        verb = "decodes" if encoding.filters else "reads"
        sentences.append(
            f"A row {verb} {amplification(encoding, shape):,.1f} bytes per byte returned."
        )
    if rows and (advice := remedy(encoding, shape)):
        sentences.append(advice)
    return " ".join(sentences)
