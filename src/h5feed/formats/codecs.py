"""The filters that the core decodes, and the wheels that it takes the decoders from."""

from __future__ import annotations

import functools
from pathlib import Path

from deflate import _deflate

from .. import _core
from ..layout.layout import ZIP_DEFLATE, filter_name
from ..storage.fork import import_late

# The shared library for each filter number. It is empty where the decoder is the core's own.
_LIBRARIES = {ZIP_DEFLATE: _deflate.__file__, 1: _deflate.__file__, 2: "", 3: "", 32000: ""}
# These are in hdf5plugin's folder. Their suffix depends on the system.
_PLUGINS = {32001: "libh5blosc", 32004: "libh5lz4", 32008: "libh5bshuf", 32015: "libh5zstd"}


@functools.cache
def load_codec(number: int) -> str:
    """Makes a filter's decoder ready in this process. Returns why it cannot be, if it cannot."""
    name, library = filter_name(number), _LIBRARIES.get(number)
    if number in _PLUGINS:
        try:
            folder = Path(import_late("hdf5plugin").PLUGIN_PATH)
        except ImportError:
            return f"the decoder for {name} ({number}) is missing. Run `pip install hdf5plugin`"
        library = str(next(folder.glob(f"{_PLUGINS[number]}.*"), folder / _PLUGINS[number]))
    if library is None:
        return f"h5feed has no decoder for the filter {name}"
    problem = _core.load_codec(number, library)
    return problem and f"the decoder for {name} did not load: {problem}"
