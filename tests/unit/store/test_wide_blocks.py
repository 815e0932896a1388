"""Wide blocks are copied with tiles that spill over their neighbours. None of that may reach a batch."""

import numpy as np
import pytest

import agnostic_data as ad
from agnostic_data.store.gather import SPILL, spill_runs


@pytest.mark.parametrize("seed", range(24))
def test_wide_blocks_are_stretches_of_the_stream(seed):
    random = np.random.default_rng(seed)
    lengths = random.choice([0, 1, 2, SPILL - 1, SPILL, SPILL + 1, 40, 700], (5, 20))
    parts = [[random.integers(3, 60_000, length).tolist() for length in [*part, 1]] for part in lengths]
    corpus = ad.concat([ad.Corpus.from_tokens(part, bos=1, eos=2) for part in parts])
    documents = [ids for part in parts for ids in part]
    if seed % 7 == 0:  # A row of this view goes back and forth among the parts.
        order = random.permutation(len(documents))
        corpus, documents = corpus.select(order), [documents[number] for number in order]
    bos, eos, length = seed % 2, seed // 2 % 2, 2 * SPILL + seed
    stride = [length, 100, 3 * SPILL][seed % 3]
    stream = [token for ids in documents if ids for token in [1] * bos + ids + [2] * eos]
    rows = ad.blocks(
        corpus, length, stride=stride, tail="drop", bos=bool(bos), eos=bool(eos), pad_id=70_000 * (seed % 5 == 0)
    )
    expected = [stream[start : start + length + 1] for start in range(0, len(stream) - length, stride)]

    found = [
        (x, y)
        for batch in ad.Batches(rows, 3, seed=seed)
        for x, y, weights in zip(
            *(batch[name].tolist() for name in ("input_ids", "targets", "loss_weights")), strict=True
        )
        if any(weights)
    ]
    assert sorted(found) == sorted((row[:-1], row[1:]) for row in expected)


def test_a_run_that_ends_beyond_its_part_is_refused():
    parts, starts, counts, places = np.array([[0], [295], [6], [0]])
    with pytest.raises(IndexError):
        spill_runs(lambda part: (bytes(600), 0), parts, starts, counts, np.zeros(6 + SPILL, np.uint16), places)
