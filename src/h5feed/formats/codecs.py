"""The filters that the core decodes, and the wheels that it takes the decoders from."""

import functools

from deflate import _deflate

from .. import _core
from ..layout.layout import ZIP_DEFLATE, filter_name

# The shared library for each filter number. It is empty where the decoder is the core's own.
_LIBRARIES = {ZIP_DEFLATE: _deflate.__file__, 1: _deflate.__file__, 2: "", 3: "", 32000: ""}


@functools.cache
def load_codec(number: int) -> str:
    """Makes a filter's decoder ready in this process. Returns why it cannot be, if it cannot."""
    if number not in _LIBRARIES:
        return f"h5feed has no decoder for the filter {filter_name(number)}"
    problem = _core.load_codec(number, _LIBRARIES[number])
    return problem and f"the decoder for {filter_name(number)} did not load: {problem}"
