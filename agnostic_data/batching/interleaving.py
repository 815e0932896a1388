"""Which source each row of a mixture comes from, in exact shares and with no state."""

import bisect
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.ragged import groups

_MOST_WEIGHT = 1 << 30  # The product of two weights must fit in 64 bits.
Weights = list[tuple[int, int]]  # A source's number and its weight, which is above zero.


def whole_weights(weights: list[float]) -> list[int]:
    """Whole numbers in the same proportions: exactly, if the weights are short decimals.

    >>> whole_weights([0.7, 0.3, 0])
    [7, 3, 0]
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    total = min(math.lcm(*(share.denominator for share in shares)), _MOST_WEIGHT)
    return [max(round(share * total), share > 0) for share in shares]


def _to_left(slots: Any, weights: Weights) -> Any:
    """How many of a node's first `slots` slots go to the first half of its sources."""
    left, total = sum(weight for _, weight in weights[: len(weights) // 2]), sum(weight for _, weight in weights)
    return slots // total * left + (slots % total * left + total // 2) // total


def _counts(slots: int, weights: Weights) -> Iterator[tuple[int, int]]:
    if len(weights) == 1:
        yield weights[0][0], slots
        return
    left = _to_left(slots, weights)
    yield from _counts(left, weights[: len(weights) // 2])
    yield from _counts(slots - left, weights[len(weights) // 2 :])


def _route(places: np.ndarray, slots: np.ndarray, weights: Weights) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    if len(weights) == 1:
        yield weights[0][0], places, slots
    elif len(places):
        before = _to_left(slots, weights)
        left = _to_left(slots + 1, weights) > before
        yield from _route(places[left], before[left], weights[: len(weights) // 2])
        yield from _route(places[~left], (slots - before)[~left], weights[len(weights) // 2 :])


class Phase(NamedTuple):
    first_row: int
    weights: Weights
    earlier: list[int]  # How many rows each source gave before this phase.


class Interleaving:
    """A balanced tree over the sources, in which each node deals its slots to its two halves as evenly as it can."""

    def __init__(self, weights: dict[int, list[float]]) -> None:
        """`weights` holds a weight for each source, by the first row that they apply to."""
        self.phases: list[Phase] = []
        for first_row, given in sorted(weights.items()):
            earlier = self.counts(first_row) if self.phases else [0] * len(given)
            active = [(source, weight) for source, weight in enumerate(whole_weights(given)) if weight]
            self.phases.append(Phase(first_row, active, earlier))

    def counts(self, num_rows: int) -> list[int]:
        """How many of the first `num_rows` rows each source gives."""
        phase = self.phases[bisect.bisect_right(self.phases, num_rows, key=lambda phase: phase.first_row) - 1]
        added = dict(_counts(num_rows - phase.first_row, phase.weights))
        return [count + added.get(source, 0) for source, count in enumerate(phase.earlier)]

    def at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source of each row, and how many rows that source gave before it."""
        sources, draws = np.empty((2, len(rows)), np.int64)
        for number, own in groups(np.searchsorted([phase.first_row for phase in self.phases], rows, "right") - 1):
            phase = self.phases[number]
            for source, places, slots in _route(own, rows[own] - phase.first_row, phase.weights):
                sources[places], draws[places] = source, slots + phase.earlier[source]
        return sources, draws
