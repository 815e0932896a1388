"""The shuffles, the mixture and the schedule, in Python's own integers, one row at a time."""

import math
from collections.abc import Iterator, Mapping

from agnostic_data.hashing import random_key

_MASK = 2**64 - 1
_SORTED_UP_TO = 4096
_FEISTEL_ROUNDS = 8


def splitmix(key: int, counter: int) -> int:
    """Output number `counter` of the splitmix64 generator that starts at `key`."""
    bits = (key + counter * 0x9E3779B97F4A7C15) & _MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _MASK
    return bits ^ bits >> 31


def shuffled(count: int, seed: int, epoch: int, source: str = "") -> list[int]:
    """The row at each place of an epoch."""
    return _permutation(count, random_key(seed, "shuffle", source, epoch))


def shuffled_locally(runs: list[list[int]], together: int, seed: int, epoch: int, source: str) -> list[int]:
    """The same for a local shuffle, which takes the runs of rows in a random order and mixes `together` at a time."""
    key = random_key(seed, "shuffle", source, epoch)
    visited = [runs[number] for number in _sorted_by_hash(len(runs), key)]
    order = []
    for group, first in enumerate(range(0, len(visited), together)):
        rows = [row for run in visited[first : first + together] for row in run]
        order += [rows[index] for index in _permutation(len(rows), random_key(key, group))]
    return order


def reshuffled(count: int, seed: int, epoch: int, source: str) -> list[int]:
    """The order in which `blocks` joins a stored corpus's documents under `reshuffle`, unless the shuffle is local."""
    return _permutation(count, random_key(random_key(seed, "reshuffle", source, epoch, 0), 0))


def shuffled_slices(count: int, seed: int) -> list[int]:
    """The order in which a stream takes its slices."""
    return _sorted_by_hash(count, random_key(seed, "slices"))


def shuffled_by_era(sizes: list[int], seed: int, epoch: int, source: str) -> list[int]:
    """A stream's epoch: era after era, each shuffled within itself. After the first, the eras are shuffled too."""
    eras = _permutation(len(sizes), random_key(seed, "eras", source, epoch)) if epoch else range(len(sizes))
    order = []
    for era in eras:
        first = sum(sizes[:era])
        order += [first + row for row in _permutation(sizes[era], random_key(seed, "shuffle", source, epoch, era))]
    return order


def _sorted_by_hash(count: int, key: int) -> list[int]:
    return sorted(range(count), key=lambda number: splitmix(key, number))


def _permutation(count: int, key: int) -> list[int]:
    """A few numbers are sorted by a hash. Many go through a Feistel network, on a grid that has room for them all."""
    if count <= _SORTED_UP_TO:
        return _sorted_by_hash(count, key)
    width = math.isqrt(count - 1) + 1
    sides = [math.ceil(count / width), width]

    def feistel(value: int) -> int:
        halves = list(divmod(value, width))
        for turn in range(_FEISTEL_ROUNDS):
            changed = turn % 2
            top_bits = splitmix(splitmix(key, turn), halves[1 - changed]) >> 32
            step = (top_bits * sides[changed]) >> 32
            halves[changed] = (halves[changed] + step) % sides[changed]
        value = halves[0] * width + halves[1]
        return value if value < count else feistel(value)

    return [feistel(place) for place in range(count)]


def interleaved(phases: Mapping[int, Mapping[str, int]], num_rows: int) -> list[str]:
    """The source of each row of a mixture. Weights must be whole numbers with no common factor."""
    names = []
    for row in range(num_rows):
        phase_start = max(start for start in phases if start <= row)
        weights = {name: weight for name, weight in phases[phase_start].items() if weight}
        names.append(_source_of(row - phase_start, sorted(weights), weights))
    return names


def _source_of(turn: int, names: list[str], weights: Mapping[str, int]) -> str:
    """Halve the sources. A turn goes to the first half if that half's rounded share of the turns grows with it."""
    if len(names) == 1:
        return names[0]
    middle = len(names) // 2
    share = sum(weights[name] for name in names[:middle])
    total = sum(weights[name] for name in names)
    before = (turn * share + total // 2) // total
    after = ((turn + 1) * share + total // 2) // total
    if after > before:
        return _source_of(before, names[:middle], weights)
    return _source_of(turn - before, names[middle:], weights)


def rotated(places: range, num_rows: int, seed: int, epoch: int) -> list[int]:
    """A shuffled mixture's step starts at a random one of its real rows. Its filler stays at the end."""
    real = [place for place in places if place < num_rows]
    turn = random_key(seed, "rotation", epoch, places.start) % len(real)
    return [*real[turn:], *real[:turn], *places[len(real) :]]


def steps(num_rows: int, sizes: Mapping[int, int], epochs: int, last: str) -> Iterator[tuple[int, range]]:
    """Each step's epoch, and its places in that epoch. Places from `num_rows` on are filler."""
    step = 0
    for epoch in range(epochs):
        start = 0
        while start < num_rows:
            size = sizes[max(first for first in sizes if first <= step)]
            if last == "drop" and start + size > num_rows:
                break
            yield epoch, range(start, start + size)
            step += 1
            start += size
