"""What contract/shaping/test_views.py leaves out, because it takes private names."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from contract.shaping.test_views import HALVES, firsts, lines, numbered
from helpers import assert_same, documents, write_jsonl


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    texts = ["abc"[number % 3] * (number % 7 + 1) + "z" * (number % 2) for number in range(60)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agnostic_data.build.recipe.BATCH_EXAMPLES", 6)
        patch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 6)
        path = write_jsonl(folder / "texts.jsonl", ({"text": text, "line": at} for at, text in enumerate(texts, 1)))
        return ad.tokenize(path, "bytes", columns=["line"], cache_dir=folder / "cache")


def one_step(corpus, model, data):
    """Take a view of a corpus, and do the same to its model: a list of each document's ids and line."""
    step = data.draw(st.sampled_from(["indices", "mask", "slice", "unique", "shuffle", "chunk", "record", "content"]))
    count = len(model)
    if step == "indices":
        indices = data.draw(st.lists(st.integers(-count, count - 1), min_size=1, max_size=40))
        return corpus.select(indices), [model[at] for at in indices]
    if step == "mask":
        mask = [True, *data.draw(st.lists(st.booleans(), min_size=count - 1, max_size=count - 1))]
        return corpus.select(mask), [item for item, kept in zip(model, mask, strict=True) if kept]
    if step == "slice":
        span = data.draw(st.slices(count))
        return (corpus[span], model[span]) if model[span] else (corpus, model)
    if step == "unique":
        all_ids = [ids for ids, _ in model]
        return corpus.unique(), [item for at, item in enumerate(model) if item[0] not in all_ids[:at]]
    if step == "shuffle":
        return corpus.shuffle(3), [model[at] for at in firsts(numbered(count).shuffle(3))]
    if step == "chunk":
        return corpus.chunk(3), [(ids[at : at + 3], line) for ids, line in model for at in range(0, len(ids), 3)]
    try:
        a, b = corpus.split(HALVES, by=step).values()
    except ad.DataError as error:
        assert "gets no tokens" in str(error)
        return corpus, model
    keys, column = (lines, 1) if step == "record" else (documents, 0)
    in_a, in_b = keys(a), keys(b)
    assert len(a) + len(b) == count and not any(key in in_b for key in in_a)
    return a, [item for item in model if item[column] in in_a]


@given(data=st.data(), layout=st.sampled_from([ad.pad, ad.pack, ad.blocks]), steps=st.integers(1, 4))
def test_a_chain_of_views_is_what_lists_give(stored, data, layout, steps):
    corpus, model = stored, list(zip(documents(stored), lines(stored), strict=True))
    for _ in range(steps):
        corpus, model = one_step(corpus, model, data)
    corpus = pickle.loads(pickle.dumps(corpus)) if steps % 2 else corpus
    assert list(zip(documents(corpus), lines(corpus), strict=True)) == model
    assert corpus.num_tokens == sum(len(ids) for ids, _ in model)
    assert corpus.record(len(corpus) - 1) == stored.record(model[-1][1] - 1)
    assert corpus.column("line").tolist() == [line for _, line in model]

    copy = ad.Corpus.from_tokens([ids for ids, _ in model], eos=stored.special.eos)
    options = {"bos": False, "pad_id": 0, **({"tail": "pad"} if layout is ad.blocks else {})}
    rows, expected = layout(corpus, 6, **options), layout(copy, 6, **options)
    assert_same(ad.Batches(rows, 4), ad.Batches(expected, 4))
    local, plain = (ad.Batches(rows, len(rows), shuffle=shuffle)[0]["input_ids"] for shuffle in ("local", False))
    assert sorted(local.tolist()) == sorted(plain.tolist())


@pytest.mark.parametrize("colliding", [False, True])
def test_unique_compares_ids_and_conditions_whatever_the_hashes(monkeypatch, colliding):
    if colliding:
        monkeypatch.setattr("agnostic_data.corpus.dedup.hash_each", lambda buffers: 0)
    pairs = [([1], [2, 3]), ([1, 2], [3]), ([1], [2, 4]), ([1, 2], [3]), (None, []), ([1], [2, 3]), (None, [])]
    corpus = ad.Corpus.from_tokens([ids for _, ids in pairs], conditions=[ids for ids, _ in pairs])
    assert lines(corpus.unique()) == [1, 2, 3, 5]


def test_a_view_is_exported_in_its_own_order(stored, tmp_path):
    view = stored.select([50, 3, 50, 20])
    path, _ = view.export(tmp_path / "view", "megatron", eos=False)
    assert np.fromfile(path, "<u2").tolist() == [token for at in (50, 3, 50, 20) for token in stored[at].tolist()]


@pytest.mark.filterwarnings("error")
def test_a_view_that_defeats_a_local_shuffle_of_a_remote_store_is_told(stored):
    stored.save("memory://views/store")
    remote = ad.open_corpus("memory://views/store")
    for view in (remote[5:], remote[::-1]):
        assert ad.Batches(ad.pad(view, 16), 4, shuffle="local")[0]["input_ids"].shape == (4, 16)
    with pytest.warns(ad.DataWarning, match="corpus.save"):
        ad.Batches(ad.pad(remote.shuffle(), 16), 4, shuffle="local")
    remote.shuffle().save("memory://views/shuffled")
    ad.Batches(ad.pad(ad.open_corpus("memory://views/shuffled")[1:], 16), 4, shuffle="local")


def test_select_and_shuffle_take_at_most_16_bytes_a_document(monkeypatch):
    monkeypatch.setattr("agnostic_data.corpus.views.SMALL", 1000)
    corpus, indices = numbered(50_000), np.arange(50_000)[::-1]
    assert corpus[0].tolist() == [0]
    for make in (corpus.shuffle, lambda: corpus.select(indices)):
        tracemalloc.start()
        assert make().num_tokens == 50_000
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 16 * 50_000
