from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import GPT2, hub, random_corpus, shared


def whole(rows, **options):
    return ad.Batches(rows, len(rows), shuffle=False, **options)[0]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9), st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_blocks_counts_exactly_the_tokens_that_no_row_holds(lengths, length, stride, padded):
    assume(sum(lengths) > length + 1)
    ids = np.split(np.arange(sum(lengths)) + 3, np.cumsum(lengths)[:-1])
    rows = ad.blocks(ad.Corpus.from_tokens(ids, bos=1, eos=2), length, stride=stride, tail="pad" if padded else "drop")
    batch = whole(rows)
    assert rows.stats.tokens_kept == len({*batch["input_ids"].flat, *batch["targets"].flat} - {1, 2})


def test_an_epoch_of_pack_teaches_every_next_token_exactly_once():
    corpus = ad.tokenize(shared("data/c4_sample.jsonl"), hub(GPT2))
    taught = Counter()
    for batch in ad.Batches(ad.pack(corpus, 256), 32):
        chosen = batch["loss_weights"] > 0
        taught.update(zip(batch["input_ids"][chosen].tolist(), batch["targets"][chosen].tolist(), strict=True))
    assert taught == Counter(pair for ids in corpus for pair in pairwise([*ids.tolist(), 50256]))


def test_eos_is_learned_even_when_it_is_also_the_padding_id():
    batch = whole(ad.pad(ad.Corpus.from_tokens([[5, 6], [7]], eos=2, pad=2), 4))
    assert batch["input_ids"].tolist() == [[5, 6, 2, 2], [7, 2, 2, 2]]
    assert batch["targets"][batch["loss_weights"] > 0].tolist() == [6, 2, 2]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]


def test_a_pair_with_nothing_left_to_learn_is_dropped_and_counted():
    both = ad.Corpus.from_tokens([[7, 8, 9], [7]], conditions=[[5] * 20, [5]], eos=2)
    for layout in (ad.pad, ad.pack):
        with pytest.warns(ad.DataWarning, match="dropped 1 document with 23 tokens") as said:
            rows = layout(both, 8)
        assert (len(rows), rows.stats.documents_dropped, len(said), said[0].filename) == (1, 1, 1, __file__)
        with pytest.raises(ad.DataError, match="length=8.*nothing to learn.*raise length"):
            layout(ad.Corpus.from_tokens([[7, 8, 9]], conditions=[[5] * 20]), 8)
    assert whole(ad.pad(both, 8, max_prompt=4))["input_ids"][0].tolist() == [5, 5, 5, 5, 7, 8, 9, 2]


def test_packed_documents_share_no_position_target_or_attention():
    batch = whole(ad.pack(ad.Corpus.from_tokens([[11, 12, 13], [21, 22]]), 6))
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 1, 0]]
    assert batch["targets"][batch["loss_weights"] > 0].tolist() == [12, 13, 22]
    for kind in ("causal", "prefix", "condition", "bidirectional"):
        assert not ad.attention_mask(batch, kind)[0, 3:5, :3].any()


def test_a_cut_document_gets_no_eos_and_an_overlong_one_can_be_an_error():
    corpus = ad.tokenize([{"text": "a"}, {"text": "abcdef"}], "bytes")
    assert corpus.decode(whole(ad.pad(corpus, 4, overflow="truncate"))["input_ids"][1]) == "abcd"
    with pytest.raises(ad.DataError, match="<records>:2: this document needs 7 slots, but length is 4. Raise length"):
        ad.pack(corpus, 4, overflow="error")


def test_a_corpus_shorter_than_a_row_gives_the_numbers():
    with pytest.raises(ad.DataError, match="has 4 tokens.*length 64 needs 65.*tail="):
        ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]], eos=9), 64)


def test_empty_documents_get_no_eos_and_are_counted():
    rows = ad.blocks(ad.Corpus.from_tokens([[], [5], [], [6]], eos=1), 3)
    assert (whole(rows)["input_ids"].tolist(), rows.stats.documents_empty) == ([[5, 1, 6]], 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda corpus: ad.pad(corpus, 4, bos=True), "no BOS id. Pass bos=False"),
        (lambda corpus: ad.pack(corpus, 4, eos=True), "no EOS id"),
        (lambda corpus: ad.blocks(corpus, 2, stride=0), "stride is 0"),
        (lambda corpus: ad.blocks(corpus, 2, stride=-1), "stride is -1"),
        (lambda corpus: ad.pad(corpus, 4, pad_id="EOS"), "pad_id is 'EOS'"),
        (lambda corpus: ad.pad(corpus, 4, overflow="trunc"), "Did you mean 'truncate'"),
        (lambda corpus: ad.pad(corpus, 4.0), "length is 4.0"),
        (lambda corpus: ad.pad(corpus, 4, max_prompt=2), "nothing to plain text"),
        (lambda corpus: ad.pack([[1]], 4), "corpus is a list"),
    ],
)
def test_a_bad_argument_fails_at_set_up(make, message):
    with pytest.raises(ad.DataError, match=message):
        make(ad.Corpus.from_tokens([[1, 2, 3]]))


def test_windows_of_length_one_work():
    assert whole(ad.blocks(ad.Corpus.from_tokens([[1, 2, 3]]), 1))["targets"].tolist() == [[2], [3]]


def test_packing_in_windows_keeps_every_document_near_its_neighbours():
    corpus = random_corpus(500)
    batches = ad.Batches(ad.pack(corpus, 32, window=64), 1000)
    traces = batches.explain(0)
    assert sorted(trace.document for trace in traces) == list(range(500))
    assert len({(trace.row, trace.document // 64) for trace in traces}) == len(batches.rows)


PREFERENCES = [
    {"prompt": "p" * (at % 5 + 1), "chosen": "c" * (at % 7 + 1), "rejected": "r" * (at % 3 + 1)} for at in range(40)
]


def test_padded_preferences_have_a_set_of_fields_for_each_side():
    corpus = ad.tokenize(PREFERENCES[:3], "bytes")
    batches = ad.Batches(ad.pad(corpus, 8), 4, shuffle=False)
    batch = batches[0]
    assert (len(batches.rows), batch["chosen_input_ids"].shape) == (3, (4, 8))
    assert corpus.decode(batch["chosen_input_ids"][1, :5]) == corpus.decode(corpus[2]) + "<eos>" == "ppcc<eos>"
    assert corpus.decode(batch["rejected_targets"][1][batch["rejected_loss_weights"][1] > 0]) == "rr<eos>"
    assert batches.num_targets(0) == batch["chosen_loss_weights"].sum() + batch["rejected_loss_weights"].sum() == 18


@pytest.mark.parametrize("length", [9, 14, 64])
def test_the_sides_of_a_packed_preference_are_neighbours_and_never_parted(length):
    rows = ad.pack(ad.tokenize(PREFERENCES, "bytes"), length, overflow="truncate", window=15)
    batches = ad.Batches(rows, 64)
    traces = batches.explain(0)
    assert len(traces) == rows.stats.documents_kept == 80 - rows.stats.documents_dropped
    for chosen, rejected in zip(traces[::2], traces[1::2], strict=True):
        assert (chosen.document % 2, chosen.document + 1, chosen.row, chosen.stop) == (
            0,
            rejected.document,
            rejected.row,
            rejected.start,
        )
    assert np.count_nonzero(ad.segment_sums(batches[0]["loss_weights"], batches[0])) == len(traces)
