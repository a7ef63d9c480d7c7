"""Describes a layout to people: how it is read, what a row costs, and what would be faster."""

import math

from .layout import Form, Storage, filter_name

# Past this many bytes decoded for each byte returned, decoding dominates an epoch.
_WASTEFUL = 4
# Past this many pieces, finding a row costs more than copying it.
_SCATTERED = 16
_PAGE = 4096


def describe_storage(form: Form) -> str:
    filters = ", ".join(filter_name(number) for number, _ in form.filters)
    if form.chunks:
        return f"chunks of {form.chunks}" + (f", {filters}" if filters else "")
    order = ", Fortran order" if form.fortran else ""
    if form.zipped:
        return f"compressed with {filters}{order}"
    if form.storage == Storage.H5PY:
        return "not chunked"
    return ("in memory" if form.storage == Storage.MEMORY else "contiguous") + order


def describe_path(form: Form) -> str:
    if form.problem:
        return f"unreadable: {form.problem}"
    if form.native:
        return "native"
    return f"fallback to {'h5py' if form.storage == Storage.H5PY else 'NumPy'}: {form.reason}"


def _chunks_in_a_row(form: Form, shape: tuple[int, ...]) -> int:
    return math.prod(
        -(-extent // size) for extent, size in zip(shape[1:], form.chunks[1:], strict=True)
    )


def amplification(form: Form, shape: tuple[int, ...]) -> float:
    """The bytes read or decoded for each byte of one row, with nothing cached."""
    if not shape or not all(shape):
        return 1.0
    if form.all_or_nothing:
        return float(shape[0])
    if form.chunks and form.filters:
        return _chunks_in_a_row(form, shape) * math.prod(form.chunks) / math.prod(shape[1:])
    if form.fortran and math.prod(shape[1:]) > 1:  # each element lies in a page of its own
        return float(min(shape[0], max(_PAGE // max(form.dtype.itemsize, 1), 1)))
    return 1.0


def remedy(form: Form, shape: tuple[int, ...]) -> str:
    """What to do about shuffled rows that are slow. Empty where they are not."""
    if form.problem or not shape or not all(shape):
        return ""
    if form.zipped:
        return "Rows need the whole member in memory; `h5feed repack` makes a copy that does not."
    if amplification(form, shape) > _WASTEFUL:
        if form.chunks:
            return "Use `BlockShuffleSampler` or `Field(cache=True)`, or run `h5feed repack`."
        return "Rows are strided. Run `h5feed repack` for a copy in C order."
    if form.chunks and _chunks_in_a_row(form, shape) > _SCATTERED:
        count = _chunks_in_a_row(form, shape)
        return f"Each row lies in {count:,} chunks. Run `h5feed repack` for a contiguous copy."
    if not form.native and form.filters and not form.dtype.hasobject:
        return "Run `h5feed repack` for a copy that is read natively."
    return ""


def describe(form: Form, shape: tuple[int, ...], rows: bool = True) -> str:
    """With `rows`, also says what reading a single row costs."""
    sentences = [f"{form.dtype} {shape}, {describe_storage(form)}; {describe_path(form)}."]
    if form.caveat:
        sentences.append(f"Warning: {form.caveat}.")
    if rows and shape and (form.filters or form.fortran):
        verb = "decodes" if form.filters else "reads"
        sentences.append(f"A row {verb} {amplification(form, shape):,.1f} bytes per byte returned.")
    if rows and (advice := remedy(form, shape)):
        sentences.append(advice)
    return " ".join(sentences)
