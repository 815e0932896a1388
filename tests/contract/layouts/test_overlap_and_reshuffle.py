import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import assert_same, write_jsonl


def counting(sizes, first=1):
    """Documents in which no id occurs twice."""
    return [ids.tolist() for ids in np.split(np.arange(sum(sizes)) + first, np.cumsum(sizes)[:-1])]


DOCUMENTS = counting([3, 9, 0, 1, 14, 5, 2, 7, 0, 4, 11, 6] * 2)
NUM_TOKENS = sum(map(len, DOCUMENTS))


def scored(batches):
    return [token for batch in batches for token in batch["targets"][batch["loss_weights"] > 0].tolist()]


def joined(batches):
    """The stream that rows without overlap were cut from, if they come in order."""
    return [int(batches[0]["input_ids"][0, 0]), *scored(batches)]


def order_in(stream, documents=DOCUMENTS):
    """The order of the documents in a stream, which must hold each of them once and whole."""
    by_first = {ids[0]: number for number, ids in enumerate(documents) if ids}
    order = [by_first[token] for token in stream if token in by_first]
    assert sorted(order) == sorted(by_first.values())
    assert stream == [token for number in order for token in documents[number]]
    return order


def reshuffled_rows(corpus=None, **options):
    corpus = ad.Corpus.from_tokens(DOCUMENTS) if corpus is None else corpus
    return ad.blocks(corpus, 8, reshuffle=True, tail="pad", **options)


def epochs_of(batches, count):
    batches = list(batches)
    size = len(batches) // count
    return [batches[epoch * size : (epoch + 1) * size] for epoch in range(count)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 12), max_size=6), st.integers(1, 9), st.data(), st.booleans(), st.booleans())
def test_each_target_is_scored_once(sizes, length, data, isolate, reshuffle):
    documents = counting([2, *sizes])
    options = {"stride": data.draw(st.integers(1, length)), "isolate": isolate, "reshuffle": reshuffle, "tail": "pad"}
    corpus = ad.Corpus.from_tokens(documents)
    batches = ad.Batches(ad.blocks(corpus, length, overlap="context", **options), 3, shuffle=False)
    first = batches[0]["input_ids"][0, 0]
    unscored = {ids[0] for ids in documents if ids} if isolate else {first}
    assert sorted(scored(batches)) == [token for ids in documents for token in ids if token not in unscored]
    for step, plain in enumerate(ad.Batches(ad.blocks(corpus, length, **options), 3, shuffle=False)):
        assert batches.num_targets(step) == batches[step]["loss_weights"].sum()
        assert_same([{**batches[step], "loss_weights": 0}], [{**plain, "loss_weights": 0}])


def test_formats_and_datasets_score_each_target_once():
    rows = ad.blocks(ad.Corpus.from_tokens(DOCUMENTS), 8, stride=3, overlap="context", tail="pad")
    labels = [batch["shift_labels"] for batch in ad.Batches(rows, 4, format="transformers")]
    maxtext = [batch["targets"][batch["targets_segmentation"] > 0] for batch in ad.Batches(rows, 4, format="maxtext")]
    for found in (labels, maxtext, rows.to_dataset()["labels"]):
        ids = np.concatenate([np.ravel(one) for one in found])
        assert sorted(ids[ids != -100]) == list(range(2, NUM_TOKENS + 1))
    for format in ("xy", "conditional", "conditional_flat"):
        with pytest.raises(ad.DataError, match="can't say which targets are learned"):
            ad.Batches(rows, 4, format=format)


def test_noise_scores_each_token_once_where_rows_share_none():
    corpus, noise = ad.Corpus.from_tokens(DOCUMENTS), ad.MaskedLM(200, 201, probability=1.0)
    found = scored(ad.Batches(ad.blocks(corpus, 8, overlap="context", tail="pad"), 4, transform=noise))
    assert sorted(found) == list(range(1, NUM_TOKENS + 1))


def test_the_documents_are_joined_anew_for_each_epoch_and_seed():
    def orders(seed):
        batches = ad.Batches(reshuffled_rows(), 4, shuffle=False, epochs=5, seed=seed)
        return [tuple(order_in(joined(epoch))) for epoch in epochs_of(batches, 5)]

    assert orders(0) == orders(0) and len({*orders(0), *orders(1)}) == 10
    assert orders(0)[1][:6] == (16, 3, 10, 0, 17, 7)  # Saved runs rely on this order.


def test_each_source_of_a_mixture_is_reshuffled_in_its_own_epochs():
    documents = {"a": DOCUMENTS, "b": counting([3, 4, 5, 6, 2, 3, 4, 6], first=1000)}
    sources = {name: reshuffled_rows(ad.Corpus.from_tokens(own)) for name, own in documents.items()}
    batches = ad.Batches(ad.mix(sources, {"a": 1, "b": 1}, num_rows=50), 25, shuffle=False, epochs=2)
    rows = [{name: field[[row]] for name, field in batch.items()} for batch in batches for row in range(25)]
    for name, own in documents.items():
        drawn = [row for row in rows if (row["input_ids"][0, 0] >= 1000) == (name == "b")]
        count = len(drawn) // len(sources[name])
        epochs = epochs_of(drawn[: count * len(sources[name])], count)
        assert len({tuple(order_in(joined(epoch), own)) for epoch in epochs}) == count > 2


@pytest.mark.parametrize("mixed", [False, True])
def test_shards_resumes_copies_and_extras_agree(mixed):
    rows = reshuffled_rows(isolate=True)
    rows = ad.mix({"a": rows, "b": ad.pack(rows.corpus, 8)}, num_rows=30) if mixed else rows
    batches = ad.Batches(rows, 4, epochs=3, seed=7, extras=["document"], group_by_length=8)
    expected = list(batches)
    assert_same(pickle.loads(pickle.dumps(batches)), expected)
    owners = np.array([-1, *(number for number, ids in enumerate(DOCUMENTS) for _ in ids)])
    for step, batch in reversed(list(enumerate(expected))):
        halves = [batches.shard(index, 2)[step] for index in range(2)]
        assert_same([{name: np.concatenate([half[name] for half in halves]) for name in batch}], [batch])
        np.testing.assert_array_equal(batch["document"], owners[batch["input_ids"]])
        assert batches.num_targets(step) == batch["loss_weights"].sum()
        for trace in batches.explain(step):
            tokens = DOCUMENTS[trace.document][trace.first_token :][: trace.stop - trace.start]
            assert batch["input_ids"][trace.row, trace.start : trace.stop].tolist() == tokens
    run = iter(batches)
    run.set_state(batches.state_at(6))
    assert_same(run, expected[6:])


def test_a_far_step_plans_only_its_own_epoch():
    batches = ad.Batches(reshuffled_rows(), 16, shuffle=False, epochs=None)
    assert order_in(joined([batches[10**12]])) != order_in(joined([batches[10**12 + 1]]))


def test_a_state_names_the_options_only_if_they_are_set():
    corpus = ad.Corpus.from_tokens(DOCUMENTS)
    state = ad.Batches(ad.blocks(corpus, 8, tail="drop", stride=4), 4).state_at(1)
    assert state["layout"] == [["layout=blocks", "length=8", "stride=4", "isolate=False", "tail=drop", "pad=0"]]
    for options in ({"overlap": "context"}, {"reshuffle": True}):
        with pytest.raises(ad.DataError, match=f"the layout's {next(iter(options))} was unset"):
            iter(ad.Batches(ad.blocks(corpus, 8, tail="drop", stride=4, **options), 4)).set_state(state)


@pytest.fixture
def files(tmp_path):
    """Two files, which hold the first and the second half of the documents."""
    records = [{"input_ids": ids} for ids in DOCUMENTS if ids]
    return [write_jsonl(tmp_path / f"{half}.jsonl", records[half * 10 : half * 10 + 10]) for half in range(2)]


def test_a_stream_is_reshuffled_too(files, tmp_path):
    def batches():
        stream = ad.stream(files, None, era_bytes=files[1].stat().st_size, cache_dir=tmp_path / "cache")
        return ad.Batches(reshuffled_rows(stream, isolate=True), 1, shuffle=False, epochs=2)

    found = list(batches())
    assert "2 eras" in repr(batches().rows)
    first, second = map(scored, epochs_of(found, 2))
    assert first != second and sorted(first) == sorted(second) == [token for ids in DOCUMENTS for token in ids[1:]]
    run = iter(batches())
    run.set_state(batches().state_at(20))
    assert_same(run, found[20:])


def test_a_dataset_is_reshuffled_once():
    rows = list(reshuffled_rows().to_dataset()["input_ids"])
    order = order_in(rows[0][:1] + [token for row in rows for token in row[1:]])
    assert order != sorted(order)


@pytest.mark.parametrize("options", [{"overlap": "once"}, {"overlap": True}, {"reshuffle": "yes"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ad.DataError, match=next(iter(options))):
        ad.blocks(ad.Corpus.from_tokens(DOCUMENTS), 8, **options)
