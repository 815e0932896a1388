"""`format="megatron"` on rows that can be checked by eye. `.ci/trainers` holds it to Megatron's own code."""

import numpy as np
import pytest

import agnostic_data as ad

ROWS = ad.pack(ad.Corpus.from_tokens([[1] * 12, [2] * 5, [3] * 3, [4] * 11]), 12, multiple_of=4, window=2)


def test_each_row_has_its_own_edges_filled_up_with_its_length():
    batch = ad.Batches(ROWS, 4, shuffle=False, format="megatron")[0]
    by_first_id = np.argsort(batch["tokens"][:, 0])
    edges = [[0, 12, 12], [0, 8, 12], [0, 4, 12], [0, 12, 12]]
    assert batch["cu_seqlens"][by_first_id].tolist() == batch["cu_seqlens_padded"][by_first_id].tolist() == edges
    assert batch["max_seqlen"][by_first_id].tolist() == [12, 8, 8, 12]
    assert batch["cu_seqlens"].dtype == batch["max_seqlen"].dtype == np.int32


def test_a_micro_batch_of_one_row_repeats_no_edge():
    batch = ad.Batches(ROWS, 4, accumulate=4, shuffle=False, format="megatron")[0]
    edges = {int(tokens[0, 0]): one.tolist() for tokens, one in zip(batch["tokens"], batch["cu_seqlens"], strict=True)}
    assert edges == {1: [[0, 12]], 2: [[0, 8, 12]], 3: [[0, 4, 12]], 4: [[0, 12]]}


def test_jax_refuses_packed_rows_whose_shapes_vary():
    import agnostic_jax

    batches = ad.Batches(ad.pack(ad.Corpus.from_tokens([[5, 6], [7]]), 4), 1, format="megatron")
    with pytest.raises(ad.DataError, match="varying shape"):
        agnostic_jax.dataset(batches)
