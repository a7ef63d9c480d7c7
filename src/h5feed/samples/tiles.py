"""Orders the samples of a grid tile by tile, without a number for each sample."""

from __future__ import annotations

import numpy as np

from ..layout.selection import Integers, counting
from .numbers import ravel, unravel


class Tiles:
    """Tiles follow one another in C order, and so do the samples in each. A sample's place is its
    number in that order. The last tile on an axis may be shorter than the others."""

    def __init__(self, offsets: Integers, counts: Integers, sizes: Integers) -> None:
        """`counts` and `sizes` have a row for each entry: the shape of its grid, and of a tile."""
        self._offsets, self._counts = offsets, counts
        self._sizes = np.clip(sizes, 1, np.maximum(counts, 1))

    def _entries(self, numbers: Integers) -> tuple[Integers, Integers, Integers]:
        """The offset, counts and sizes of each one's entry."""
        entries = self._offsets.searchsorted(numbers, "right") - 1
        return self._offsets[entries], self._counts[entries], self._sizes[entries]

    def bounds(self) -> Integers:
        """The place at which each tile starts, and then the number of samples."""
        tiles = -(-self._counts // self._sizes)
        entries = np.arange(len(tiles)).repeat(tiles.prod(axis=1))
        sizes = self._sizes[entries]
        corners = unravel(counting(tiles.prod(axis=1)), tiles[entries]).T * sizes
        shapes = np.minimum(sizes, self._counts[entries] - corners)
        return np.concatenate([[0], np.cumsum(shapes.prod(axis=1))])

    def __call__(self, places: Integers) -> Integers:
        """The samples at these places."""
        offsets, counts, sizes = self._entries(places)
        rest, shapes, corners = places - offsets, counts.copy(), np.empty_like(counts)
        for axis in range(counts.shape[1]):  # each step narrows the grid to one tile on that axis
            layer = shapes.prod(axis=1) // counts[:, axis]
            tiles, rest = np.divmod(rest, layer * sizes[:, axis])
            corners[:, axis] = tiles * sizes[:, axis]
            shapes[:, axis] = np.minimum(sizes[:, axis], counts[:, axis] - corners[:, axis])
        return offsets + ravel(corners.T + unravel(rest, shapes), counts)

    def places(self, samples: Integers) -> Integers:
        offsets, counts, sizes = self._entries(samples)
        cells = unravel(samples - offsets, counts).T
        places, shapes, corners = offsets, counts.copy(), cells // sizes * sizes
        for axis in range(counts.shape[1]):
            places = places + shapes.prod(axis=1) // counts[:, axis] * corners[:, axis]
            shapes[:, axis] = np.minimum(sizes[:, axis], counts[:, axis] - corners[:, axis])
        return places + ravel((cells - corners).T, shapes)
