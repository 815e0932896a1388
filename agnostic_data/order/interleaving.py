"""Which source each row of a mixture comes from, in exact shares and with no state."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from agnostic_data.ragged import groups

_MOST_WEIGHT = 1 << 30  # The product of two weights must fit in 64 bits.
Weights = list[tuple[int, int]]  # Pairs of a source's number and its weight, which is above zero.


def whole_weights(weights: Sequence[float | Fraction]) -> list[int]:
    """Whole numbers in the same proportions. They are exact if the weights are short decimals, and else very close.

    >>> whole_weights([0.7, 0.3, 0])
    [7, 3, 0]
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    total = min(math.lcm(*(share.denominator for share in shares)), _MOST_WEIGHT)
    return [max(round(share * total), share > 0) for share in shares]


def _halves(weights: Weights) -> tuple[Weights, Weights]:
    """The sources of a node's left and right children."""
    middle = len(weights) // 2
    return weights[:middle], weights[middle:]


def _to_left(num_rows: Any, weights: Weights) -> Any:
    """How many of a node's first `num_rows` rows go to its left child. `num_rows` is an int or an array."""
    left = sum(weight for _, weight in _halves(weights)[0])
    total = sum(weight for _, weight in weights)
    # This is `num_rows * left / total`, rounded. It is done in two terms so that it can't overflow 64 bits.
    return num_rows // total * left + (num_rows % total * left + total // 2) // total


def _counts(num_rows: int, weights: Weights) -> Iterator[tuple[int, int]]:
    """Each source under a node, with how many of the node's first `num_rows` rows it gives."""
    if len(weights) == 1:
        yield weights[0][0], num_rows
        return
    left_weights, right_weights = _halves(weights)
    num_left = _to_left(num_rows, weights)
    yield from _counts(num_left, left_weights)
    yield from _counts(num_rows - num_left, right_weights)


def _route(indices: np.ndarray, rows: np.ndarray, weights: Weights) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Send some of a node's `rows` down to their sources. `indices` tells the caller which rows went where.

    Yields each source, the indices of the rows that it gives, and those rows' numbers among all that it gives.
    """
    if len(weights) == 1:
        yield weights[0][0], indices, rows
    elif len(indices):
        left_weights, right_weights = _halves(weights)
        left, total = (sum(weight for _, weight in node) for node in (left_weights, weights))
        # This is `_to_left`, with the remainder kept, which says whether one more row would raise it.
        rounds, rest = np.divmod(rows, total)
        left_before, rest = np.divmod(rest * left + total // 2, total)
        left_before += rounds * left
        goes_left = rest + left >= total
        lefts, rights = np.flatnonzero(goes_left), np.flatnonzero(~goes_left)
        yield from _route(indices[lefts], left_before[lefts], left_weights)
        yield from _route(indices[rights], (rows - left_before)[rights], right_weights)


def _rows_of(source: int, draws: np.ndarray, weights: Weights) -> np.ndarray:
    """The inverse of `_route`: which of a node's rows are these draws from a source under it."""
    if len(weights) == 1:
        return draws
    left_weights, right_weights = _halves(weights)
    is_left = source in dict(left_weights)
    child = left_weights if is_left else right_weights
    rows = _rows_of(source, draws, child)
    own, total = (sum(weight for _, weight in node) for node in (child, weights))
    # This solves `_to_left` for the row at which the child's count goes up. It too is done in two terms.
    rounding = (total - 1) // 2 if is_left else total // 2
    return rows // own * total + (rows % own * total + rounding) // own


class Phase(NamedTuple):
    """A mixture's weights from `first_row` on."""

    first_row: int
    weights: Weights
    earlier: list[int]  # How many rows each source gave before this phase.


class Interleaving:
    """Says which source gives any row of a mixture, without going through the rows before it.

    The sources are the leaves of a balanced binary tree. Each node deals its rows to its two children in proportion to
    their weights, as evenly as it can.
    """

    def __init__(self, weights: Mapping[int, Sequence[float | Fraction]]) -> None:
        """`weights` maps the first row of each phase to a list with each source's weight."""
        self.phases: list[Phase] = []
        for first_row, phase_weights in sorted(weights.items()):
            earlier = self.counts(first_row) if self.phases else [0] * len(phase_weights)
            active = [(source, weight) for source, weight in enumerate(whole_weights(phase_weights)) if weight]
            self.phases.append(Phase(first_row, active, earlier))

    def counts(self, num_rows: int) -> list[int]:
        """How many of the first `num_rows` rows each source gives."""
        phases_begun = bisect.bisect_right(self.phases, num_rows, key=lambda phase: phase.first_row)
        phase = self.phases[phases_begun - 1]
        in_phase = dict(_counts(num_rows - phase.first_row, phase.weights))
        return [count + in_phase.get(source, 0) for source, count in enumerate(phase.earlier)]

    def at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The source of each row, and how many rows that source gave before it. Both are ``[rows]``."""
        sources, draws = np.empty((2, len(rows)), np.int64)
        phase_numbers = np.searchsorted([phase.first_row for phase in self.phases], rows, "right") - 1
        for number, in_phase in groups(phase_numbers):
            phase = self.phases[number]
            for source, indices, draws_in_phase in _route(in_phase, rows[in_phase] - phase.first_row, phase.weights):
                sources[indices] = source
                draws[indices] = draws_in_phase + phase.earlier[source]
        return sources, draws

    def rows_of(self, source: int, draws: np.ndarray) -> np.ndarray:
        """The inverse of `at`: the rows at which a source gives these draws. The weights must reach each draw."""
        rows = np.empty_like(draws)
        # A phase in which the source has no weight starts at the same count as the next, so the search passes over it.
        phase_numbers = np.searchsorted([phase.earlier[source] for phase in self.phases], draws, "right") - 1
        for number, in_phase in groups(phase_numbers):
            first_row, weights, earlier = self.phases[number]
            rows[in_phase] = first_row + _rows_of(source, draws[in_phase] - earlier[source], weights)
        return rows
