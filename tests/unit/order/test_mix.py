"""What contract/batches/test_mix.py leaves out, because it takes private names."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from agnostic_data.order.interleaving import Interleaving


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any), st.integers(0, 10**15))
def test_shares_are_exact_and_each_source_is_drawn_in_turn_however_far_in(weights, start):
    interleaving, total = Interleaving({0: weights}), sum(weights)
    sources, draws = interleaving.at(np.arange(start, start + total))
    assert np.bincount(sources, minlength=len(weights)).tolist() == weights
    for number, before in enumerate(interleaving.counts(start)):
        assert draws[sources == number].tolist() == list(range(before, before + weights[number]))
        assert abs(before * total - start * weights[number]) <= 2 * total
