"""Copy many short runs of tokens with no Python loop over them.

A buffer is viewed as overlapping *records* of, say, 128 tokens, one starting at every token, so that numpy's indexing
copies a record at a time. A run is covered by records of the largest size that fits, the last of which ends with it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from agnostic_data.ragged import offsets_of, owners, stable_order

_SIZES = np.array([1, 16, 128])
_KIND_FOR_COUNT = _SIZES.searchsorted(np.arange(_SIZES[-1] + 1), "right") - 1


def copy_runs(
    buffer_of: Callable[[int], tuple[Any, int]],
    parts: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
) -> None:
    """For each run, ``target[place : place + count] = part[start : start + count]``. No count may be 0.

    >>> tokens, target = np.arange(9, dtype=np.uint16), np.zeros(7, np.uint16)
    >>> parts, starts, counts, places = np.array([[0, 0], [3, 1], [5, 1], [0, 6]])
    >>> copy_runs(lambda part: (tokens.tobytes(), 0), parts, starts, counts, target, places)
    >>> target.tolist()
    [3, 4, 5, 6, 7, 0, 1]
    """
    kinds = _KIND_FOR_COUNT.take(counts, mode="clip")
    keys = parts * len(_SIZES) + kinds
    order = stable_order(keys)
    keys, counts, sizes = keys[order], counts[order], _SIZES[kinds[order]]
    num_records = (counts - 1) // sizes + 1
    firsts, own = offsets_of(num_records), owners(num_records)
    starts = starts[order]
    sources = np.arange(firsts[-1]) * sizes[own] + (starts - firsts[:-1] * sizes)[own]
    sources[firsts[1:] - 1] = starts + counts - sizes
    destinations = sources + (places[order] - starts)[own]
    group_starts = np.flatnonzero(np.diff(keys, prepend=-1))
    edges, width = [*firsts[group_starts].tolist(), len(sources)], target.itemsize
    types = [np.dtype((np.void, size * width)) for size in _SIZES.tolist()]
    targets = [_records(target.view(np.uint8), 0, kind, width) for kind in types]
    current = -1
    for key, start, stop in zip(keys[group_starts].tolist(), edges, edges[1:], strict=False):
        part, kind = divmod(key, len(types))
        if part != current:  # Part by part, so that few need to be mapped at once.
            current, (buffer, first_byte) = part, buffer_of(part)
        targets[kind][destinations[start:stop]] = _records(buffer, first_byte, types[kind], width)[sources[start:stop]]


def _records(buffer: Any, first_byte: int, kind: np.dtype, width: int) -> np.ndarray:
    count = (len(buffer) - first_byte - kind.itemsize) // width + 1
    return np.ndarray(count if count > 0 else 0, kind, buffer, first_byte, (width,))
