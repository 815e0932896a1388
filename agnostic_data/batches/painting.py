"""Fill the cells of a field from intervals that each have one value."""

from typing import Any

import numpy as np


class Painting:
    """A field over `size` cells, held as intervals. They are sorted and disjoint, with `background` between them."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray, size: int, values: Any, background: np.generic) -> None:
        # Gaps and intervals alternate, starting and ending with a gap. Value i lies between edges i and i + 1.
        self._edges = np.empty(2 * len(starts) + 2, np.int64)
        self._edges[0] = 0
        self._edges[1:-1:2] = starts
        self._edges[2:-1:2] = stops
        self._edges[-1] = size
        self._values = np.full(2 * len(starts) + 1, background)
        self._values[1::2] = values

    def at(self, cells: np.ndarray) -> np.ndarray:
        """The value at each of these cells."""
        return self._values[self._edges.searchsorted(cells, "right") - 1]

    def paint(self, start: int, stop: int) -> np.ndarray:
        """The values of the cells from `start` to `stop`, as a new array ``[stop - start]``."""
        first, last = self._edges.searchsorted((start + 1, stop)).tolist()
        edges = self._edges[first - 1 : last + 1].copy()
        edges[0] = start
        edges[-1] = stop
        return self._values[first - 1 : last].repeat(edges[1:] - edges[:-1])
