"""The shuffle, the mixture and the schedule, in Python's own integers, one row at a time."""

import math
from collections.abc import Iterator, Mapping

from agnostic_data.hashing import random_key

_MASK = 2**64 - 1


def splitmix(key: int, counter: int) -> int:
    bits = (key + counter * 0x9E3779B97F4A7C15) & _MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _MASK
    return bits ^ bits >> 31


def shuffled(count: int, seed: int, epoch: int, source: str = "") -> list[int]:
    key = random_key(seed, "shuffle", source, epoch)
    if count <= 4096:
        return sorted(range(count), key=lambda row: splitmix(key, row))
    wide = math.isqrt(count - 1) + 1
    sides = [math.ceil(count / wide), wide]

    def feistel(value: int) -> int:
        halves = list(divmod(value, wide))
        for turn in range(8):
            own = turn % 2
            step = (splitmix(splitmix(key, turn), halves[1 - own]) >> 32) * sides[own] >> 32
            halves[own] = (halves[own] + step) % sides[own]
        value = halves[0] * wide + halves[1]
        return value if value < count else feistel(value)

    return [feistel(place) for place in range(count)]


def interleaved(phases: Mapping[int, Mapping[str, int]], num_rows: int) -> list[str]:
    """The source of each row. Weights must be whole numbers with no common factor."""
    names = []
    for row in range(num_rows):
        first = max(start for start in phases if start <= row)
        slot, sources = row - first, sorted((name, weight) for name, weight in phases[first].items() if weight)
        while len(sources) > 1:
            left, right = sources[: len(sources) // 2], sources[len(sources) // 2 :]
            share, total = sum(weight for _, weight in left), sum(weight for _, weight in sources)
            before, after = ((slots * share + total // 2) // total for slots in (slot, slot + 1))
            slot, sources = (before, left) if after > before else (slot - before, right)
        names.append(sources[0][0])
    return names


def steps(num_rows: int, sizes: Mapping[int, int], epochs: int, last: str) -> Iterator[tuple[int, list[int | None]]]:
    """Each step's epoch, and its places in that epoch. None stands for a row of filler."""
    step = 0
    for epoch in range(epochs):
        start = 0
        while start < num_rows:
            size = sizes[max(first for first in sizes if first <= step)]
            if last == "drop" and start + size > num_rows:
                break
            yield epoch, [place if place < num_rows else None for place in range(start, start + size)]
            step, start = step + 1, start + size
