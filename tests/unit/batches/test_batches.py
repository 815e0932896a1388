"""What contract/batches/test_batches.py leaves out, because it takes private names."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.conformance import reference_order
from agnostic_data.formats.builtin import FORMATS
from agnostic_data.formats.format import Format
from agnostic_data.hashing import random_key
from agnostic_data.order.shuffle import permute, permute_locally
from agnostic_data.store.documents import Parts
from helpers import assert_same, random_corpus
from strategies import scenarios


@pytest.mark.parametrize("count", [1, 2, 4096, 4097, 5000, 6561])
def test_the_shuffle_is_the_references_and_a_permutation(count):
    order = permute(np.arange(count), count, random_key(7, "shuffle", "", 2)).tolist()
    assert order == reference_order.shuffled(count, 7, 2)
    assert sorted(order) == list(range(count))


def test_the_shuffle_is_even_and_works_at_any_size():
    firsts = np.array([permute(np.arange(2), 5000, random_key(seed)) for seed in range(3000)])
    for values in (firsts[:, 0], (firsts[:, 1] - firsts[:, 0]) % 5000):
        assert ((np.bincount(values // 250) - 150) ** 2 / 150).sum() < 44  # Chi-squared at 0.001.
    far = permute(np.arange(10**15 - 1000, 10**15), 10**15, 1)
    assert len(set(far.tolist())) == 1000 and 0 <= far.min() < 10**13 and 0.99e15 < far.max() < 10**15


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 4), st.integers(0, 99))
def test_a_local_shuffle_is_a_permutation_that_is_in_few_runs_at_once(sizes, together, key):
    edges = np.cumsum([0, *sizes])
    order = permute_locally(np.arange(edges[-1]), edges, together, key)
    assert sorted(order.tolist()) == list(range(edges[-1]))
    runs = edges.searchsorted(order, "right").tolist()
    assert all(len(set(runs[: at + 1]) & set(runs[at:])) <= together for at in range(len(runs)))


@given(scenarios(), st.randoms())
def test_a_step_is_the_same_however_it_is_reached(scenario, random):
    batches, expected = scenario.batches(), scenario.expected()
    steps = [random.randrange(-len(expected), len(expected)) for _ in range(6)] + list(range(len(expected)))
    assert_same([batches[step] for step in steps], [expected[step] for step in steps])
    assert_same(pickle.loads(pickle.dumps(batches)), expected)
    assert [batches.shard(1, 2).num_targets(step) for step in steps] == [
        expected[step]["loss_weights"].sum() for step in steps
    ]


def test_only_what_is_asked_for_is_built(monkeypatch):
    batches = ad.Batches(ad.pack(random_corpus(), 16), 4, format=lambda batch: {"only": batch["positions"]})
    expected = ad.Batches(batches.rows, 4)[1]
    monkeypatch.setattr(Parts, "gather", None)
    assert batches[1]["only"].tolist() == expected["positions"].tolist()
    assert batches.num_targets(1) == expected["loss_weights"].sum()
    assert batches.explain(1)[0].row == 0


@given(scenarios())
def test_the_hosts_square_mask_is_the_one_that_a_device_would_build(scenario):
    for batch in scenario.batches(format="conditional"):
        built = ad.attention_mask(batch, "condition", padding_sees_tokens=True)
        np.testing.assert_array_equal(batch["encoder_attention_mask"], built)


@given(scenarios())
def test_the_document_field_names_the_document_that_explain_does(scenario):
    batches = scenario.batches(format="conditional_flat")
    for step, batch in enumerate(batches):
        expected = np.full(batch["input_ids"].shape, -1).reshape(-1, batch["input_ids"].shape[-1])
        for trace in batches.explain(step):
            expected[trace.row, trace.start : trace.stop] = trace.document
        if "segment_ids" not in batch:
            expected = expected[np.arange(len(expected)), (expected >= 0).argmax(axis=1)]
        assert batch["document"].ravel().tolist() == expected.ravel().tolist()


def test_a_new_format_is_one_class_that_the_rest_obeys(monkeypatch):
    class FirstTokens(Format):
        changes_targets = True

        def check_layout(self, layout):
            if layout.packed:
                raise ad.DataError("It needs padded rows.")

        def make(self, batch, documents):
            return {"first": batch["input_ids"][:, 0], "document": documents(False)}

        def complete(self, formatted, in_micro_batches):
            return {**formatted, "split": in_micro_batches}

        def count_targets(self, batch, documents):
            return len(batch["input_ids"])

    monkeypatch.setitem(FORMATS, "first", FirstTokens)
    corpus = ad.Corpus.from_tokens([[5, 6, 7], [8, 9]])
    batches = ad.Batches(ad.pad(corpus, 4), 2, shuffle=False, accumulate=2, format="first")
    batch = batches[0]
    assert (batch["first"].tolist(), batch["document"].tolist(), batch["split"]) == ([[5], [8]], [[0], [1]], True)
    assert batches.num_targets(0) == 2
    with pytest.raises(ad.DataError, match="padded rows"):
        ad.Batches(ad.pack(corpus, 4), 2, format="first")
