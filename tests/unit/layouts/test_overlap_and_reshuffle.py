"""What contract/layouts/test_overlap_and_reshuffle.py leaves out, because it takes private names."""

import numpy as np

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from agnostic_data.layouts import cache as plans
from agnostic_data.order import reshuffling
from contract.layouts import test_overlap_and_reshuffle as public
from contract.layouts.test_overlap_and_reshuffle import order_in, reshuffled_rows
from helpers import assert_same

files = public.files


def test_a_large_corpus_keeps_each_epochs_plan_in_the_cache(files, tmp_path, monkeypatch):
    corpus = ad.tokenize(files, None, cache_dir=tmp_path / "cache")
    expected = list(ad.Batches(reshuffled_rows(corpus), 4, epochs=2))
    monkeypatch.setattr(plans, "SMALL", 4)
    monkeypatch.setattr(reshuffling, "WINDOW", 6)
    for _ in range(2):
        assert_same(ad.Batches(reshuffled_rows(corpus), 4, epochs=2), expected)
    assert len(list(tmp_path.rglob("*.plan"))) == 3


def test_a_local_shuffle_keeps_documents_within_their_part(files, tmp_path, monkeypatch):
    corpus = ad.tokenize(files, None, cache_dir=tmp_path / "cache")
    monkeypatch.setattr(type(documents_of(corpus)), "part_starts", lambda _: np.array([0, 10, 20]))
    orders = []
    for batch in ad.Batches(reshuffled_rows(corpus), 16, shuffle="local", epochs=3):
        following = dict(zip(*(batch[key][batch["loss_weights"] > 0] for key in ("input_ids", "targets")), strict=True))
        stream = list(following.keys() - following.values())
        while stream[-1] in following:
            stream.append(following[stream[-1]])
        orders.append(tuple(order_in(stream)))
        assert max(orders[-1][:10]) < min(orders[-1][10:])
    assert len(set(orders)) == 3
