"""Permutations that can be read at any place without being built. Any change here needs a new ORDER_VERSION."""

import functools
import math
from collections.abc import Callable

import numpy as np

from agnostic_data.hashing import random_bits, random_key, random_order
from agnostic_data.ragged import groups, offsets_of

ORDER_VERSION = 1
_SORTED_UP_TO = 4096  # A permutation up to this size is simply built, by sorting hashes.
_ROUNDS = 8  # Of the Feistel network. With only four, the order is measurably biased.

_small_order = functools.lru_cache(1024)(random_order)


def permute(places: np.ndarray, count: int, key: int) -> np.ndarray:
    """What stands at `places` in a random order of ``range(count)``.

    >>> sorted(permute(np.arange(5000), 5000, key=1).tolist()) == list(range(5000))
    True
    """
    if count <= _SORTED_UP_TO:
        return _small_order(key, count)[places]
    return _walked(places, count, key, backwards=False)


def unpermute(values: np.ndarray, count: int, key: int) -> np.ndarray:
    """The inverse of `permute`: the places at which `values` stand.

    >>> unpermute(permute(np.array([7, 4999]), 5000, key=1), 5000, key=1).tolist()
    [7, 4999]
    """
    if count <= _SORTED_UP_TO:
        return np.argsort(_small_order(key, count))[values]
    return _walked(values, count, key, backwards=True)


def _walked(values: np.ndarray, count: int, key: int, backwards: bool) -> np.ndarray:
    """A value beyond `count` is permuted again until it falls inside. The result is still a permutation."""
    values = _feistel(values, count, key, backwards)
    while len(outside := np.flatnonzero(values >= count)):
        values[outside] = _feistel(values[outside], count, key, backwards)
    return values


def _feistel(values: np.ndarray, count: int, key: int, backwards: bool) -> np.ndarray:
    """Permute a range that is barely larger than `count`, so that few values fall outside it.

    A value is read as two coordinates in a near-square rectangle. Each round adds a hash of one coordinate to the
    other, modulo that side's length. A round can be undone, so no two values ever meet.
    """
    width = math.isqrt(count - 1) + 1
    height = -(-count // width)  # Rounded up.
    sides = np.uint64(height), np.uint64(width)
    coordinates = list(np.divmod(values.astype(np.uint64), sides[1]))
    rounds = list(enumerate(random_bits(key, np.arange(_ROUNDS))))
    for turn, round_key in reversed(rounds) if backwards else rounds:
        axis = turn % 2
        # Scale the hash's top 32 bits to the side's length. A multiplication is much quicker than a remainder.
        moved = (random_bits(round_key, coordinates[1 - axis]) >> np.uint64(32)) * sides[axis] >> np.uint64(32)
        if backwards:
            moved = sides[axis] - moved
        moved += coordinates[axis]
        # This is `moved % side`. Where the subtraction would go below 0, it wraps around to a huge number.
        coordinates[axis] = np.minimum(moved, moved - sides[axis])
    return (coordinates[0] * sides[1] + coordinates[1]).astype(np.int64)


def permute_locally(places: np.ndarray, edges: np.ndarray, together: int, key: int) -> np.ndarray:
    """The row at each of `places`, in an order that reads only a few neighbourhoods of rows at any time.

    `edges` has each neighbourhood's first row, and then the number of rows. The neighbourhoods are visited in a
    random order, in groups of `together`, and the rows of each group are shuffled among themselves.
    """
    visit_order, visit_starts, group_starts = _visits(edges, together, key)
    shuffled = within_edges(permute, places, group_starts, key)
    visits = visit_starts.searchsorted(shuffled, "right") - 1
    return edges[visit_order[visits]] + shuffled - visit_starts[visits]


def unpermute_locally(rows: np.ndarray, edges: np.ndarray, together: int, key: int) -> np.ndarray:
    """The inverse of `permute_locally`: the place of each of `rows`."""
    visit_order, visit_starts, group_starts = _visits(edges, together, key)
    neighbourhoods = edges.searchsorted(rows, "right") - 1
    shuffled = visit_starts[np.argsort(visit_order)[neighbourhoods]] + rows - edges[neighbourhoods]
    return within_edges(unpermute, shuffled, group_starts, key)


def _visits(edges: np.ndarray, together: int, key: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The neighbourhoods in the order of their visits, and the unshuffled starts of the visits and their groups."""
    visit_order = random_order(key, len(edges) - 1)
    visit_starts = offsets_of(np.diff(edges)[visit_order])
    return visit_order, visit_starts, np.append(visit_starts[:-1:together], visit_starts[-1])


def within_edges(
    move: Callable[[np.ndarray, int, int], np.ndarray], numbers: np.ndarray, edges: np.ndarray, key: int
) -> np.ndarray:
    """Apply `permute` or `unpermute` to each range between two edges, so that no number crosses one."""
    moved = np.empty_like(numbers)
    for group, inside in groups(edges.searchsorted(numbers, "right") - 1):
        start, stop = edges[group : group + 2].tolist()
        moved[inside] = start + move(numbers[inside] - start, stop - start, random_key(key, group))
    return moved
