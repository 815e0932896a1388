import itertools
import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import assert_same, numbered_rows, numbers, random_corpus


def test_each_epoch_and_each_seed_has_an_order_of_its_own():
    orders = [order for seed in (0, 1) for order in numbers(ad.Batches(numbered_rows(50), 50, seed=seed, epochs=3))]
    assert len(set(map(tuple, orders))) == 6
    assert all(sorted(order) == list(range(1, 51)) for order in orders)


def test_endless_batches_seek_anywhere_and_have_no_length():
    batches = ad.Batches(numbered_rows(10), {0: 2, 5: 5}, epochs=None)
    assert sorted(itertools.chain(*numbers([batches[10**12 + 1], batches[10**12 + 2]]))) == list(range(1, 11))
    with pytest.raises(TypeError, match="endless"):
        len(batches)
    with pytest.raises(IndexError, match="no step 2"):
        ad.Batches(numbered_rows(10), 5)[2]


def test_every_rank_takes_the_same_steps():
    for count, ranks, last, steps in [(9, 2, "pad", 3), (9, 2, "drop", 2), (1, 4, "pad", 1)]:
        shards = [ad.Batches(numbered_rows(count), 4, last=last).shard(rank, ranks) for rank in range(ranks)]
        assert [(len(shard), len(list(shard))) for shard in shards] == [(steps, steps)] * ranks
        seen = [row for shard in shards for batch in numbers(shard) for row in batch]
        assert len(seen) == len(set(seen)) == (count if last == "pad" else 8)


def test_dropping_every_row_is_refused():
    with pytest.raises(ad.DataError, match="3 rows, too few for a batch of 4"):
        ad.Batches(numbered_rows(3), 4, last="drop")


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_evaluation_counts_each_row_once(ranks):
    found = [batch for rank in range(ranks) for batch in ad.Batches(numbered_rows(7), 4).shard(rank, ranks)]
    assert sum((batch["input_ids"] * batch["loss_weights"]).sum() for batch in found) == 28
    assert sum(batch["loss_weights"].sum() for batch in found) == 7


def test_a_run_resumes_at_another_world_size():
    batches = ad.Batches(numbered_rows(64), 8)
    iterator = iter(batches.shard(2, 4))
    list(itertools.islice(iterator, 3))
    for ranks in (2, 8):
        shards = [iter(batches.shard(rank, ranks)) for rank in range(ranks)]
        for shard in shards:
            shard.set_state(iterator.get_state())
        assert [sum(step, []) for step in zip(*map(numbers, shards), strict=True)] == numbers(batches)[3:]  # noqa: RUF017
    with pytest.raises(ad.DataError, match="among 3 ranks.*batch_size of 6 or 9.*ranks: 1, 2, 4, 8"):
        batches.shard(0, 3)


@given(st.integers(5, 40), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=5))
def test_the_batch_size_may_change_at_every_resume(count, legs):
    rows, seen, state = numbered_rows(count), [], None
    for size, steps in [*legs, (3, None)]:
        iterator = iter(ad.Batches(rows, {0: size, 4: size + 2}, epochs=2))
        if state:
            iterator.set_state(state)
        seen += itertools.chain(*numbers(itertools.islice(iterator, steps)))
        state = iterator.get_state()
    assert seen == list(itertools.chain(*numbers(ad.Batches(rows, 1, epochs=2))))


def test_a_state_goes_on_past_steps_that_are_newly_skipped():
    plain = ad.Batches(numbered_rows(40), 4)
    iterator = iter(plain)
    list(itertools.islice(iterator, 3))
    resumed = iter(ad.Batches(plain.rows, 4, skip=[range(3, 5), (4, 6), (8, 9)]))
    resumed.set_state(iterator.get_state())
    assert numbers(resumed) == [numbers(plain)[step] for step in (6, 7, 9)]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: ad.Batches(ad.pack(random_corpus(seed=1), 16), 4), "the corpus has other tokens"),
        (lambda: ad.Batches(ad.pack(random_corpus(), 17), 4), "the layout's length was 16 and is 17"),
        (lambda: ad.Batches(ad.pack(random_corpus(), 16), 4, seed=5), "seed was 0 and is 5"),
        (lambda: ad.Batches(ad.pack(random_corpus(), 16), 4, shuffle=False), "shuffle was True and is False"),
    ],
)
def test_a_state_for_other_data_names_what_differs(other, named):
    state = iter(ad.Batches(ad.pack(random_corpus(), 16), 4)).get_state()
    assert len(json.dumps(state)) < 400
    with pytest.raises(ad.DataError, match=f"other data: {named}[^;]*$"):
        iter(other()).set_state(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "Upgrade"), ({"rows": 99}, "row 99"), ({"epoch": -1}, "epoch"), ({"epoch": 2}, "epochs is 1")],
)
def test_a_broken_state_is_refused(change, message):
    iterator = iter(ad.Batches(numbered_rows(8), 4))
    with pytest.raises(ad.DataError, match=message):
        iterator.set_state({**iterator.get_state(), **change})
    with pytest.raises(ad.DataError, match="no loader state"):
        iterator.set_state({"next_index": 3})


def test_shards_of_shards_and_joined_shards():
    batches = ad.Batches(numbered_rows(16), 16, shuffle=False)
    assert numbers(batches.shard(1, 2).shard(2, 4)) == numbers(batches.shard(6, 8)) == [[13, 14]]
    assert numbers(batches.shard([0, 3], 4)) == [[1, 2, 3, 4, 13, 14, 15, 16]]
    assert numbers(batches.shard([0, 3], 4).shard(1, 2)) == [[13, 14, 15, 16]]


@pytest.mark.parametrize("format", [None, "maxtext", "conditional", "transformers", "encoder_decoder"])
def test_arrays_are_contiguous_and_belong_to_the_caller(format):
    batches = ad.Batches(ad.pad(random_corpus(pairs=True), 48), 1, format=format)
    expected = [{name: array.copy() for name, array in batch.items()} for batch in batches]
    for batch, right in zip(batches, expected, strict=True):
        for name, array in batch.items():
            assert array.flags.c_contiguous and np.array_equal(array, right[name])
            array[...] = 0


def test_grouping_by_length_saves_padding_and_loses_no_row():
    rows = ad.pad(random_corpus(400, longest=100), 128)
    plain, grouped = (list(ad.Batches(rows, 8, width="longest", group_by_length=pool)) for pool in (None, 200))
    assert sum(batch["input_ids"].size for batch in grouped) < 0.65 * sum(batch["input_ids"].size for batch in plain)
    assert sum(batch["loss_weights"].sum() for batch in grouped) == rows.corpus.num_tokens


def test_explain_says_which_tokens_lie_where():
    corpus = random_corpus(longest=40)
    for rows in (ad.blocks(corpus, 16), ad.pack(corpus, 16), ad.pad(corpus, 16, side="left")):
        shard = ad.Batches(rows, 8).shard(1, 2)
        ids = np.full((4, 16), 2)
        for trace in shard.explain(2):
            tokens = [*corpus[trace.document][trace.first_token :], 2][: trace.stop - trace.start]
            ids[trace.row, trace.start : trace.stop] = (
                tokens if shard[2]["input_ids"][trace.row, trace.start] != 2 else 2
            )
        assert ids.tolist() == shard[2]["input_ids"].tolist()


def test_maxtext_and_encoder_decoder_formats():
    corpus = ad.Corpus.from_tokens([[7, 8]], conditions=[[5, 6]], bos=0, eos=2, pad=1)
    maxtext = ad.Batches(ad.pad(corpus, 7), 1, format="maxtext")[0]
    assert {name: array[0].tolist() for name, array in maxtext.items()} == {
        "inputs": [0, 5, 6, 7, 8, 2, 1],
        "targets": [5, 6, 7, 8, 2, 1, 1],
        "inputs_position": [0, 1, 2, 3, 4, 5, 0],
        "targets_position": [0, 1, 2, 3, 4, 5, 0],
        "inputs_segmentation": [1, 1, 1, 1, 1, 1, 0],
        "targets_segmentation": [0, 0, 1, 1, 1, 0, 0],
    }
    batches = ad.Batches(ad.pad(corpus, 6), 2, format="encoder_decoder")
    assert {name: array.tolist() for name, array in batches[0].items()} == {
        "input_ids": [[0, 5, 6, 2, 1, 1], [1] * 6],
        "attention_mask": [[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1]],
        "labels": [[0, 7, 8, 2, -100, -100], [-100] * 6],
    }
    assert batches.num_targets(0) == 4
    with pytest.raises(ad.DataError, match="Use ad.pad on pairs"):
        ad.Batches(ad.pack(corpus, 6), 2, format="encoder_decoder")


def test_packed_conditional_rows_keep_their_pairs_apart_and_no_query_lacks_a_key():
    corpus = ad.Corpus.from_tokens([[7, 8], [9]], conditions=[[5], [6]])
    batch = ad.Batches(ad.pack(corpus, 6), 2, format="conditional")[0]
    assert batch["document"][0].tolist() == [0, 0, 0, 1, 1, -1]
    assert ["".join(map(str, row)) for row in batch["encoder_attention_mask"][0].astype(int)] == [
        "100000",
        "111000",
        "111000",
        "000100",
        "000110",
        "111110",
    ]
    assert batch["encoder_attention_mask"].any(axis=-1).all()


@pytest.mark.parametrize("isolate", [False, True])
def test_a_block_whose_last_target_starts_a_document_leaves_the_next_sources_row_alone(isolate):
    def rows(*documents):
        return ad.blocks(ad.Corpus.from_tokens(documents), 2, isolate=isolate)

    mixture = ad.mix({"a": rows([1, 2, 3]), "b": rows([4, 5], [6])}, {"a": 1, "b": 1})
    batch = ad.Batches(mixture, 4, format="conditional_flat")[0]
    assert batch["input_ids"].tolist() == [[1, 2], [4, 5]] * 2
    assert batch["document"].tolist() == [[0, 0] if isolate else 0] * 4


def test_without_the_square_mask_memory_is_linear_in_the_length():
    batches = ad.Batches(ad.pad(random_corpus(pairs=True), 4096), 32, format="conditional_flat")
    tracemalloc.start()
    batches[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * 32 * 4096


def test_label_drop_flags_rows_at_its_rate_and_anew_each_epoch():
    first, second = ad.Batches(numbered_rows(4000), 4000, epochs=2, shuffle=False, transform=ad.LabelDrop(0.1))
    assert first["label_drop_mask"].dtype == bool and 340 < first["label_drop_mask"].sum() < 460
    assert (first.pop("label_drop_mask") != second["label_drop_mask"]).any()
    assert_same([first], ad.Batches(numbered_rows(4000), 4000, shuffle=False))
    assert not ad.Batches(numbered_rows(99), 99, transform=ad.LabelDrop(0))[0]["label_drop_mask"].any()


def test_masked_lm_noise_has_berts_shares_and_spares_what_it_should():
    rows = ad.pad(random_corpus(2000, longest=60, pairs=True), 128)
    batches = ad.Batches(rows, 2000, transform=ad.MaskedLM(9999, 9000, keep=[2]))
    noised, clean = batches[0], ad.Batches(rows, 2000)[0]
    chosen, eligible = noised["noise_mask"], (clean["input_ids"] != 2) & ~clean["condition_mask"]
    assert not (chosen & ~eligible).any() and chosen.sum() / eligible.sum() == pytest.approx(0.15, abs=0.01)
    assert (noised["input_ids"] == clean["input_ids"])[~chosen].all() and (
        noised["targets"] == clean["input_ids"]
    ).all()
    fates = Counter(np.where(noised["input_ids"] == 9999, 0, 1 + (noised["input_ids"] == clean["input_ids"]))[chosen])
    assert [fates[fate] / chosen.sum() for fate in range(3)] == pytest.approx([0.8, 0.1, 0.1], abs=0.015)
    assert batches.shard(0, 4).num_targets(0) == chosen.sum()


def test_a_transform_draws_the_same_at_any_batch_size_and_errors_do_not_end_an_iterator():
    def draw(batch, random):
        if failures and failures.pop():
            raise RuntimeError("once")
        return {**batch, "drawn": random.uniform("test", (len(batch["input_ids"]), 3))}

    failures = []
    expected = ad.Batches(numbered_rows(12), 12, transform=draw)[0]["drawn"]
    failures, iterator = [True, False], iter(ad.Batches(numbered_rows(12), 4, transform=draw))
    found = [next(iterator)]
    with pytest.raises(RuntimeError):
        next(iterator)
    np.testing.assert_array_equal(np.concatenate([batch["drawn"] for batch in [*found, *iterator]]), expected)


def test_summaries_give_the_sizes():
    batches = ad.Batches(ad.pack(ad.Corpus.from_tokens([[1, 2, 3], [4]]), 4), 2, seed=7)
    assert repr(batches.rows.corpus) == "Corpus(2 text documents, 4 tokens, from <tokens>)"
    assert repr(ad.Corpus.from_tokens([[5]])) == "Corpus(1 text document, 1 token, from <tokens>)"
    assert repr(batches.shard(1, 2)) == (
        "Batches(1 step, batch_size=2, seed=7, shard 1 of 2, of Rows(pack: 1 row of 4, 100.0% full; "
        "tokens: 4 kept, 0 cut, 0 dropped))"
    )
