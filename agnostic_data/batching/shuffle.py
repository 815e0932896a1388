"""Permutations that can be read at any place without being built. Any change here needs a new ORDER_VERSION."""

import functools
import math

import numpy as np

from agnostic_data.hashing import random_bits, random_key, random_order
from agnostic_data.ragged import groups, offsets_of

ORDER_VERSION = 1
_SORTED_UP_TO = 4096
_ROUNDS = 8  # Four are measurably biased.

_small_order = functools.lru_cache(64)(random_order)


def permute(places: np.ndarray, count: int, key: int) -> np.ndarray:
    """What stands at `places` in a random order of ``range(count)``.

    >>> sorted(permute(np.arange(5000), 5000, key=1).tolist()) == list(range(5000))
    True
    """
    if count <= _SORTED_UP_TO:
        return _small_order(key, count)[places]
    values = _feistel(places, count, key)
    while len(outside := np.flatnonzero(values >= count)):
        values[outside] = _feistel(values[outside], count, key)
    return values


def _feistel(values: np.ndarray, count: int, key: int) -> np.ndarray:
    """A permutation of a rectangle barely larger than `count`, so that few values need a second pass."""
    wide = math.isqrt(count - 1) + 1
    sides = np.uint64(-(-count // wide)), np.uint64(wide)
    halves = list(np.divmod(values.astype(np.uint64), sides[1]))
    for turn, round_key in enumerate(random_bits(key, np.arange(_ROUNDS))):
        changed = turn % 2
        # The top 32 bits, scaled to the side: a multiplication is much quicker than a remainder.
        step = (random_bits(round_key, halves[1 - changed]) >> np.uint64(32)) * sides[changed] >> np.uint64(32)
        step += halves[changed]
        halves[changed] = np.minimum(step, step - sides[changed])  # Below zero, the second wraps to a huge number.
    return (halves[0] * sides[1] + halves[1]).astype(np.int64)


def permute_locally(places: np.ndarray, edges: np.ndarray, together: int, key: int) -> np.ndarray:
    """Visit the runs of rows between `edges` in a random order, and shuffle `together` of them at a time."""
    runs = random_order(key, len(edges) - 1)
    starts = offsets_of(np.diff(edges)[runs])
    group_starts = np.append(starts[:-1:together], starts[-1])
    mixed = np.empty_like(places)
    for group, own in groups(group_starts.searchsorted(places, "right") - 1):
        first, stop = group_starts[group : group + 2].tolist()
        mixed[own] = first + permute(places[own] - first, stop - first, random_key(key, group))
    visited = starts.searchsorted(mixed, "right") - 1
    return edges[runs[visited]] + mixed - starts[visited]
