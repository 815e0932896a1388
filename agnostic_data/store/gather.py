"""Copy many runs of tokens, with no Python loop over them unless they are long.

numpy's indexing copies one element at a time, which is slow if each element is one token. So we view a buffer as an
array of overlapping *tiles*: element i is the 128 tokens, say, that start at token i. Indexing that array copies a
whole tile at once.

Each run is covered with tiles of the largest size that fits in it. Its last tile is moved back to end where the run
ends, so a few tokens may be copied twice, but none outside the run is touched. That is `copy_runs`.
`spill_runs` is quicker, for a caller who doesn't mind what lands just behind each run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agnostic_data.ragged import groups, offsets_of, owners, stable_order

_TILE_SIZES = np.array([1, 16, 128])
# For a run of n tokens, the index of the largest tile size that is at most n.
_SIZE_INDEX_FOR_COUNT = _TILE_SIZES.searchsorted(np.arange(_TILE_SIZES[-1] + 1), "right") - 1
_LONG_RUN_BYTES = 1 << 13  # Runs that are longer on average are quicker to copy one by one, which takes one pass.
_BYTES_IN_CACHE = 1 << 18  # Tiles pass through a temporary array, which at this size stays in the processor's cache.
SPILL = 128  # The size of the tiles of `spill_runs`, which writes fewer than this many tokens beyond a run.


def copy_runs(
    buffer_of: Callable[[int], tuple[Any, int]],
    parts: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
    part_types: Sequence[np.dtype] | None = None,
) -> None:
    """For each run, ``target[place : place + count] = part[start : start + count]``.

    Args:
        buffer_of: Gives a part's buffer of bytes, and the byte at which its tokens start.
        parts: ``[runs]``, the part that each run lies in.
        starts: ``[runs]``, where each run starts among its part's tokens.
        counts: ``[runs]``, each run's number of tokens. None may be 0.
        target: The array to write to. If it has two axes, a token is a row, as it is in the parts.
        places: ``[runs]``, where each run starts in `target`.
        part_types: The type of each part's tokens. It is needed only if some differ from the type of `target`.

    >>> tokens, target = np.arange(9, dtype=np.uint16), np.zeros(7, np.uint16)
    >>> parts, starts, counts, places = np.array([[0, 0], [3, 1], [5, 1], [0, 6]])
    >>> copy_runs(lambda part: (tokens.tobytes(), 0), parts, starts, counts, target, places)
    >>> target.tolist()
    [3, 4, 5, 6, 7, 0, 1]
    """
    width = target[0].size
    token_bytes = width * target.itemsize
    is_one_type = part_types is None or all(part_types[part] == target.dtype for part in set(parts.tolist()))
    if is_one_type and counts.sum() * token_bytes > _LONG_RUN_BYTES * len(counts):
        return _copy_long_runs(buffer_of, parts, np.stack([starts, counts, places], axis=1) * token_bytes, target)

    # Sort the runs into groups that share a part and a tile size. A group takes few numpy calls.
    size_indices = _SIZE_INDEX_FOR_COUNT.take(counts, mode="clip")
    group_keys = parts * len(_TILE_SIZES) + size_indices
    order = stable_order(group_keys)
    group_keys = group_keys[order]
    starts = starts[order]
    counts = counts[order]
    places = places[order]
    tile_sizes = _TILE_SIZES[size_indices[order]]

    # Find the token at which each tile starts, in its part and in the target.
    tiles_per_run = (counts - 1) // tile_sizes + 1
    first_tiles = offsets_of(tiles_per_run)
    run_of_tile = owners(tiles_per_run)
    # Tile t starts at start + (t - first_tile) * size. The terms without t are worked out once for each run.
    bases = starts - first_tiles[:-1] * tile_sizes
    sources = np.arange(first_tiles[-1]) * tile_sizes[run_of_tile] + bases[run_of_tile]
    last_tiles = first_tiles[1:] - 1
    sources[last_tiles] = starts + counts - tile_sizes
    destinations = sources + (places - starts)[run_of_tile]

    first_runs = np.flatnonzero(np.diff(group_keys, prepend=-1))
    group_edges = [*first_tiles[first_runs].tolist(), len(sources)]
    tile_types = [np.dtype((np.void, size * token_bytes)) for size in _TILE_SIZES.tolist()]
    target_tiles = [_as_tiles(target.reshape(-1).view(np.uint8), 0, tile_type, token_bytes) for tile_type in tile_types]
    open_part = -1
    for key, start, stop in zip(group_keys[first_runs].tolist(), group_edges, group_edges[1:], strict=False):
        part, size_index = divmod(key, len(tile_types))
        if part != open_part:  # A part's groups are adjacent, so only one part needs to be mapped at a time.
            buffer, first_byte = buffer_of(part)
            open_part = part
        tile_type = tile_types[size_index]
        own_type = target.dtype if part_types is None else part_types[part]
        own_tile_type = np.dtype((np.void, int(_TILE_SIZES[size_index]) * width * own_type.itemsize))
        own_tiles = _as_tiles(buffer, first_byte, own_tile_type, width * own_type.itemsize)
        for first in range(start, stop, count := _BYTES_IN_CACHE // tile_type.itemsize + 1):
            some = slice(first, min(first + count, stop))
            tiles = own_tiles[sources[some]].view(own_type).astype(target.dtype, copy=False)
            target_tiles[size_index][destinations[some]] = tiles.view(tile_type)


def _copy_long_runs(
    buffer_of: Callable[[int], tuple[Any, int]], parts: np.ndarray, runs: np.ndarray, target: np.ndarray
) -> None:
    """Each of `runs` has its start, its size and its place, in bytes."""
    into = target.reshape(-1).view(np.uint8).data
    for part, own in groups(parts):
        buffer, first_byte = buffer_of(part)
        source = memoryview(buffer)[first_byte:]
        if runs[own].min() < 0 or (runs[own, 0] + runs[own, 1]).max() > len(source):
            raise IndexError(part)
        for start, size, place in runs[own].tolist():
            into[place : place + size] = source[start : start + size]


def spill_runs(
    buffer_of: Callable[[int], tuple[Any, int]],
    parts: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
) -> None:
    """Like `copy_runs`, but with tiles of one size, so a run's last tile may spill over what follows it in `target`.

    Parts are copied in rising order, and a part's runs in the order given. So a run that comes later in that order
    mends what was spilled on it. Neighbouring runs are read in one sweep, which suits the processor's caches.

    >>> tokens, target = np.arange(999, dtype=np.uint16), np.zeros(4 + SPILL, np.uint16)
    >>> parts, starts, counts, places = np.array([[0, 0], [7, 998], [3, 1], [0, 3]])
    >>> spill_runs(lambda part: (tokens.tobytes(), 0), parts, starts, counts, target, places)
    >>> target[:4].tolist()
    [7, 8, 9, 998]
    """
    order = stable_order(parts)
    parts, starts, counts, places = parts[order], starts[order], counts[order], places[order]
    tiles_per_run = (counts + (SPILL - 1)) // SPILL
    first_tiles = offsets_of(tiles_per_run)
    passed = first_tiles[:-1] * SPILL
    steps = np.arange(0, first_tiles[-1] * SPILL, SPILL)
    sources = (starts - passed).repeat(tiles_per_run) + steps
    destinations = (places - passed).repeat(tiles_per_run) + steps

    first_runs = np.flatnonzero(np.diff(parts, prepend=-1))
    edges = [*first_tiles[first_runs].tolist(), len(sources)]
    furthest = np.maximum.reduceat(starts + counts, first_runs).tolist()
    token_bytes = target.itemsize
    tile_type = np.dtype((np.void, SPILL * token_bytes))
    target_tiles = _as_tiles(target.view(np.uint8), 0, tile_type, token_bytes)
    for part, reach, start, stop in zip(parts[first_runs].tolist(), furthest, edges, edges[1:], strict=False):
        buffer, first_byte = buffer_of(part)
        tiles = _as_tiles(buffer, first_byte, tile_type, token_bytes)
        own = sources[start:stop]
        copied = tiles[own] if reach <= len(tiles) else _tiles_near_end(buffer, first_byte, tiles, own, reach)
        target_tiles[destinations[start:stop]] = copied


def _tiles_near_end(buffer: Any, first_byte: int, tiles: np.ndarray, sources: np.ndarray, reach: int) -> np.ndarray:
    """``tiles[sources]``, where a tile may stick out of the buffer. The tokens before `reach` must all exist."""
    token_bytes = tiles.itemsize // SPILL
    if first_byte + reach * token_bytes > len(buffer):
        raise IndexError(reach)
    end = bytes(buffer[first_byte + len(tiles) * token_bytes :]) + bytes(tiles.itemsize)
    outside = np.flatnonzero(sources >= len(tiles))
    copied = tiles[np.minimum(sources, len(tiles) - 1)] if len(tiles) else np.empty(len(sources), tiles.dtype)
    copied[outside] = _as_tiles(end, 0, tiles.dtype, token_bytes)[sources[outside] - len(tiles)]
    return copied


def _as_tiles(buffer: Any, first_byte: int, tile_type: np.dtype, token_bytes: int) -> np.ndarray:
    """View a buffer as an array whose element i is the tile that starts at token i."""
    num_tiles = (len(buffer) - first_byte - tile_type.itemsize) // token_bytes + 1
    strides = (token_bytes,)
    return np.ndarray(num_tiles if num_tiles > 0 else 0, tile_type, buffer, first_byte, strides)
