"""What contract/objectives/test_masked_diffusion.py leaves out, because it takes private names."""

import agnostic_data as ad
from agnostic_data.batches import fields
from contract.objectives.test_masked_diffusion import noised
from helpers import random_corpus


def test_a_rank_counts_the_targets_of_pairs_without_reading_tokens(monkeypatch):
    rows = ad.pack(random_corpus(pairs=True, bos=1), 64)
    expected = ad.Batches(rows, 4)[0]["loss_weights"].sum()
    monkeypatch.delattr(fields, "_read_tokens")
    assert noised(rows).shard(1, 2).num_targets(0) == expected
