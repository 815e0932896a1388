import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import random_corpus


def source(token, num_rows, size=4):
    return ad.pad(ad.Corpus.from_tokens([[token] * size] * num_rows), 4)


def drawn(mixture):
    batch = ad.Batches(mixture, len(mixture), shuffle=False)[0]
    return batch["input_ids"][:, 0].tolist(), (batch["segment_ids"] > 0).sum(axis=1)


def test_a_length_and_a_phase_count_real_tokens():
    sources = {"full": source(1, 10), "thin": source(2, 10, size=1)}
    tokens, sizes = drawn(ad.mix(sources, {0: {"full": 1, "thin": 1}, 0.9: {"thin": 1}}, num_tokens=1e3))
    assert sizes.sum() == 1000 and tokens[:360].count(1) == 180 and tokens[360:] == [2] * 100


def test_a_capped_source_shrinks_in_every_phase_and_the_others_share_its_excess():
    sources = {"a": source(1, 1000), "b": source(2, 1000), "code": source(3, 50)}
    phases = {0: {"a": 3, "b": 1, "code": 4}, 0.5: {"a": 3, "b": 1, "code": 4}}
    tokens, _ = drawn(ad.mix(sources, phases, num_rows=900, max_epochs={"code": 2}))
    assert collections.Counter(tokens[:450]) == collections.Counter(tokens[450:]) == {1: 300, 2: 100, 3: 50}


@given(
    st.lists(st.tuples(st.integers(5, 40), st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=6),
    st.sampled_from([0.5, 1, 2.5]),
    st.floats(0.9, 1),
)
def test_no_cap_is_exceeded_and_the_run_keeps_its_length(given, cap, fill):
    sources = {str(at): source(at + 1, size) for at, (size, _, _) in enumerate(given)}
    phases = {key: {str(at): one[column] for at, one in enumerate(given)} for key, column in ((0, 1), (0.5, 2))}
    room = sum(int(size * cap) for size, _, _ in given)
    tokens, _ = drawn(ad.mix(sources, phases, num_rows=(num_rows := max(int(room * fill), 2)), max_epochs=cap))
    assert len(tokens) == num_rows and all(tokens.count(at + 1) <= one[0] * cap for at, one in enumerate(given))
    with pytest.raises(ad.DataError, match="can't fill"):
        ad.mix(sources, phases, num_rows=room + 1, max_epochs=cap)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": {0: {"a": 1}, 18_000_000: {"a": 2}}, "num_rows": 9760}, "18,000,000 gets no rows"),
        ({"weights": {0: {"a": 1}, 18_000_000: {"a": 2}}, "num_tokens": 2e7}, "18,000,000 gets no rows"),
        ({"weights": {0: {"a": 1}, 10: {"a": 2}}, "when_exhausted": "stop"}, "10 gets no rows"),
        ({"weights": {0: {"a": 1}, 0.9: {"a": 2}}}, "needs the run's length"),
        ({"weights": {0: {"a": 1}, 0.5: {"a": 2}, 7: {"a": 1}}, "num_rows": 9}, "both shares and rows"),
        ({"max_epochs": 2}, "needs the run's length"),
        ({"max_epochs": {"b": 2}, "num_rows": 5}, "no source 'b'"),
        ({"num_tokens": 5, "num_rows": 5}, "Pass one"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(options, cause):
    with pytest.raises(ad.DataError, match=cause):
        ad.mix({"a": source(1, 10)}, **options)


def test_a_capped_mixture_has_one_epoch():
    with pytest.raises(ad.DataError, match="past its max_epochs"):
        ad.Batches(ad.mix({"a": source(1, 10)}, num_rows=10, max_epochs=1), 2, epochs=2)


def test_no_rank_is_tied_to_a_source_and_each_step_keeps_its_rows():
    mixture = ad.mix({"a": source(1, 50), "b": source(2, 50)}, {"a": 1, "b": 7}, num_rows=8 * 400 + 3)
    batches = ad.Batches(mixture, 8)
    tokens = np.array([[batch["input_ids"][0, 0] for batch in batches.shard(rank, 8)] for rank in range(8)])
    assert ((tokens[:, :-1] == 1).sum(axis=0) == 1).all() and (abs((tokens == 1).sum(axis=1) - 50) < 25).all()
    assert (tokens[:, -1] > 0).tolist() == [True] * 3 + [False] * 5
    shard = batches.shard(3, 8)
    steps = sorted(step for document in range(50) for step in shard.steps_of(document, source="a"))
    assert steps == np.flatnonzero(tokens[3] == 1).tolist()


@given(st.sampled_from(["pad", "drop"]), st.sampled_from([None, 3]), st.integers(0, 20), st.integers(1, 14))
def test_usage_counts_the_rows_that_were_served(last, balance, start, count):
    mixture = ad.mix({"a": source(1, 5), "b": source(2, 9, size=2)}, {"a": 1, "b": 2}, num_rows=23)
    batches = ad.Batches(mixture, {0: 4, 9: 6}, epochs=12, last=last, balance=balance, skip=[(start, start + count)])
    served = collections.Counter()
    for step, batch in enumerate(batches):
        assert {name: used.rows for name, used in batches.usage(step).items()} == {"a": served[1], "b": served[2]}
        served.update(batch["input_ids"][:, 0].tolist())


def test_a_piece_that_is_only_eos_is_explained_as_the_place_after_the_last_token():
    batches = ad.Batches(ad.pad(ad.Corpus.from_tokens([[5, 6]], eos=2), 2), 2, shuffle=False)
    assert [trace.first_token for trace in batches.explain(0)] == [0, 2]


@given(st.sampled_from([1, 2, 4]), st.sampled_from([None, 1, 3]), st.booleans(), st.integers(0, 99))
def test_documents_start_at_multiples_and_keep_their_targets(multiple, most, pairs, seed):
    corpus = random_corpus(seed=seed, pairs=pairs, eos=2)

    def segments(rows):
        batch = ad.Batches(rows, len(rows))[0]
        for row, numbers in enumerate(batch["segment_ids"]):
            for columns in (np.flatnonzero(numbers == number) for number in range(1, numbers.max() + 1)):
                yield (
                    columns[0],
                    numbers.max(),
                    [batch[name][row, columns].tolist() for name in batch if "seg" not in name],
                )
            assert not batch["loss_weights"][row, numbers == 0].any()

    starts, counts, found = zip(
        *segments(ad.pack(corpus, 16, overflow="split", multiple_of=multiple, max_segments=most)), strict=True
    )
    assert not any(start % multiple for start in starts) and max(counts) <= (most or 16)
    assert sorted(found) == sorted(fields for _, _, fields in segments(ad.pad(corpus, 16, overflow="split")))


@pytest.mark.parametrize("cut", ["start", "end"])
def test_both_sides_of_a_preference_start_at_multiples(cut):
    records = [{"prompt": "p" * size, "chosen": "c" * (size % 5 + 1), "rejected": "rr"} for size in range(1, 9)]
    rows = ad.pack(ad.tokenize(records, "bytes"), 20, multiple_of=4, overflow="truncate", cut=cut, max_segments=3)
    batch = ad.Batches(rows, len(rows))[0]
    assert (batch["segment_ids"].max(axis=1) == 2).all() and not ((batch["segment_ids"] == 2).argmax(axis=1) % 4).any()
    assert cut == "end" or (batch["targets"] * batch["loss_weights"] == rows.corpus.special.eos).sum() == 16


def test_formats_count_padding_with_the_document_before_it():
    rows = ad.pack(ad.Corpus.from_tokens([[5, 6, 7, 8, 9], [3, 4]]), 16, multiple_of=4)
    positions = [[*range(8), *range(4), *range(4)]]
    batch = ad.Batches(rows, 1, format="megatron")[0]
    assert batch["position_ids"].tolist() == positions and batch["loss_mask"].sum() == 5
    assert batch["labels"][batch["loss_mask"] > 0].tolist() == [6, 7, 8, 9, 4]
    assert batch["cu_seqlens"].tolist() == batch["cu_seqlens_padded"].tolist() == [[0, 8, 12, 16]]
    assert batch["max_seqlen"].tolist() == [8] and batch["cu_seqlens"].dtype == batch["max_seqlen"].dtype == np.int32
    batch = ad.Batches(rows, 1, format="transformers")[0]
    assert batch["position_ids"].tolist() == positions and batch["cu_seq_lens_q"].tolist() == [0, 8, 12, 16]
    with pytest.raises(ad.DataError, match="multiple_of=4"):
        ad.Batches(rows, 1, length=2)


@pytest.mark.parametrize("kind", ["causal", "prefix", "condition", "bidirectional"])
@pytest.mark.parametrize("window", [None, 50, 10**6])
def test_a_long_mask_in_numpy_is_the_one_in_torch(kind, window):
    import torch

    rows = ad.pack(random_corpus(longest=300, pairs=True), 600, multiple_of=4)
    batch = ad.Batches(rows, 4, accumulate=2)[0]
    expected = ad.attention_mask({name: torch.from_numpy(one) for name, one in batch.items()}, kind, window=window)
    assert np.array_equal(ad.attention_mask(batch, kind, window=window), expected.numpy())
