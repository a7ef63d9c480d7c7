"""Arrays decoded once, into memory that every worker shares.

The memory is a file with no name, so nothing is left behind however the process ends.
"""

from __future__ import annotations

import dataclasses
import mmap
import os
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import amount, unreadable
from ..files import limits
from ..layout.layout import Encoding, Storage
from ..layout.selection import AxisSelection
from .buffers import nameless_file
from .member import Member
from .reads import read_into
from .table import COUNT, ENCODING, FILE, OFFSET, LayoutTable

# The core inflates a zip member in one piece, which briefly takes three times its size. Larger
# ones are streamed.
_MOST_INFLATED = 128 << 20
_BLOCK_BYTES = 32 << 20


def require_memory(size: int, place: str) -> None:
    available = limits.available_memory()
    if size > available:
        raise MemoryError(
            f"{place} needs {amount(size)} to be decoded into memory, and {amount(available)} is "
            "available. Run `h5feed repack` for an uncompressed copy that is read from disk."
        )


def _decode(table: LayoutTable, number: int, memory: NDArray[np.uint8]) -> None:
    encoding, shape = table.encoding(number), table.shape(number)
    if encoding.all_or_nothing and (
        encoding.fortran or not encoding.native or len(memory) > _MOST_INFLATED
    ):
        with table.files.descriptor(int(table.arrays[number, FILE]), table.keys[number]) as fd:
            return Member(table, number, fd).read_into(memory)
    out = np.ndarray(shape, encoding.dtype, memory)
    if encoding.zipped or not shape:
        return read_into(table, number, (), out)
    chunk = encoding.chunks[0] if encoding.chunks else 1
    step = max(_BLOCK_BYTES * len(out) // out.nbytes // chunk, 1) * chunk
    for start in range(0, len(out), step):
        block = out[start : start + step]
        read_into(table, number, (AxisSelection((0,), len(block), start),), block)


class Decoded:
    """`source`, with the arrays of the `chosen` encodings moved to shared memory, as `table`.

    A forked worker inherits the memory, and a spawned one is handed its descriptor. Any other
    pickle holds no data, and decodes again when loaded.
    """

    def __init__(self, source: LayoutTable, chosen: list[int], handed: Any = None) -> None:
        self._source, self._chosen = source, chosen
        numbers = np.flatnonzero(np.isin(source.arrays[:, ENCODING], chosen)).tolist()
        sizes = [source.nbytes(number) for number in numbers]
        # Compact arrays that are not chosen keep their offsets, at the start.
        total = max(len(source.memory) + sum(sizes), 1)
        if handed is None:
            for encoding in chosen:
                if problem := source.encodings[encoding].problem:
                    raise unreadable(source.place(source.first_with(encoding)), problem)
            require_memory(total, source.place(numbers[0]))
        self._descriptor = nameless_file(total) if handed is None else handed.detach()
        weakref.finalize(self, os.close, self._descriptor)
        memory = np.frombuffer(mmap.mmap(self._descriptor, total), np.uint8)

        arrays = source.arrays.copy()
        arrays[numbers, OFFSET] = len(source.memory) + np.cumsum([0, *sizes[:-1]])
        arrays[numbers, COUNT] = 0
        if handed is None:
            memory[: len(source.memory)] = source.memory
            for number, size in zip(numbers, sizes, strict=True):
                if size:
                    _decode(source, number, memory[arrays[number, OFFSET] :][:size])
                    source.files.core.forget_chunks()
        encodings = tuple(
            Encoding(
                Storage.MEMORY,
                encoding.dtype,
                encoding.ndim,
                encoding.fortran and encoding.all_or_nothing,
            )
            if i in chosen
            else encoding
            for i, encoding in enumerate(source.encodings)
        )
        self.table = dataclasses.replace(source, encodings=encodings, arrays=arrays, memory=memory)

    def __reduce__(self) -> tuple[Any, ...]:
        spawning = context.get_spawning_popen() is not None
        handed = reduction.DupFd(self._descriptor) if spawning else None
        return Decoded, (self._source, self._chosen, handed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Decoded:
        return self
