"""What contract/shaping/test_saved_views.py leaves out, because it takes private names."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.api.corpus import documents_of
from contract.shaping.test_saved_views import HALVES, reopened
from helpers import MARKERS, assert_same, chat, documents, random_corpus, write_jsonl

WAYS = [(0, None), (1, None), (0, "record"), (0, "content"), (0, "chunk")]  # The seed of a split, and what it goes by.
VIEWS = {
    "shuffle": lambda corpus: corpus.shuffle(1),
    "unique": lambda corpus: corpus.unique(),
    "reverse": lambda corpus: corpus[::-1],
    "repeat": lambda corpus: corpus.select([*range(len(corpus) // 2, len(corpus)), *range(len(corpus))]),
    "mask": lambda corpus: corpus.select(corpus.lengths > 0),
}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    words = [f"w{number}" * (number % 5 + 1) for number in range(90)]
    kinds = {
        "text": lambda word: {"text": word},
        "pairs": lambda word: {"prompt": word, "completion": word[:3]},
        "chats": lambda word: chat(word, "a", "q", word[:3]),
        "preferences": lambda word: {"prompt": word, "chosen": "a", "rejected": "bb"},
    }
    found = {"memory": random_corpus(90), "conditions": random_corpus(90, pairs=True)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agnostic_data.build.recipe.BATCH_EXAMPLES", 8)
        patch.setattr("agnostic_data.store.writer.PART_DOCUMENTS", 8)
        for kind, record in kinds.items():
            paths = [write_jsonl(folder / f"{kind}{at}.jsonl", map(record, words[at::2])) for at in range(2)]
            schema = ad.Chat(template=MARKERS) if kind == "chats" else None
            found[kind] = ad.tokenize(paths, "bytes", schema=schema, cache_dir=folder / "cache")
            assert len(documents_of(found[kind]).manifest.parts) > 4
    (folder / "plain.txt").write_text("".join(word + "\n" * (1 + len(word) % 2) for word in words))
    found["plain"] = ad.tokenize(folder / "plain.txt", "bytes", cache_dir=folder / "cache")
    found["records"] = ad.tokenize([{"text": word} for word in words], "bytes", cache_dir=folder / "cache")
    for at, size in enumerate((70, 0, 90, 50, 80, 60, 0)):
        (np.arange(size, dtype=np.uint16) * (at + 2) % 11).tofile(folder / f"{at}.bin")
    found["foreign"] = ad.open_corpus(folder / "*.bin", dtype="uint16", separator=0)
    found["ids"] = ad.Corpus.from_tokens([[number, 7] for number in range(30)])
    found["others"] = ad.tokenize([{"text": word.upper()} for word in words[:20]], "bytes", cache_dir=folder / "cache")
    found["finished"] = ad.open_corpus(found["text"].export(folder / "out" / "ids", "megatron")[0], tokenizer="bytes")
    members = [found[kind] for kind in ("records", "plain", "foreign", "others", "finished", "ids")]
    found["joined"] = ad.concat([*members, found["plain"].chunk(30)[3:]])
    return found


def record_of(corpus, document):
    try:
        return corpus.record(document)
    except ad.DataError as error:
        assert "has no records" in str(error)
        return None


def halves(corpus, seed, by=None):
    try:
        return corpus.split(HALVES, seed=seed, by=by)
    except ad.DataError as error:
        assert "gets no tokens" in str(error) or (by is None and 'by="chunk"' in str(error))
        return {}


def facts(corpus):
    tokens = [(at, token) for at, size in enumerate(corpus.lengths.tolist()) for token in (0, max(size - 1, 0))]
    return {
        "documents": documents(corpus),
        "origins": [corpus.origin(*token) for token in tokens[:: len(tokens) // 40 * 2 + 1]],
        "records": [record_of(corpus, at) for at in (0, len(corpus) // 2, len(corpus) - 1)],
        "splits": [documents(side) for way in WAYS for side in halves(corpus, *way).values()],
        "skipped": corpus.skipped,
        "vocabulary": (corpus.special, corpus.vocab_size),
    }


STEPS = st.one_of(
    st.tuples(st.just("chunk"), st.integers(2, 9)),
    st.tuples(st.sampled_from(["a", "b"]), st.sampled_from(WAYS)),
    st.tuples(st.sampled_from(list(VIEWS)), st.none()),
    st.tuples(st.sampled_from(["append", "prepend"]), st.none()),
    st.tuples(st.just("save"), st.none()),
)
TEXTS = ["text", "plain", "records", "memory", "foreign", "finished", "joined"]


@given(
    kind=st.sampled_from([*TEXTS, "pairs", "chats", "preferences", "conditions"]),
    steps=st.lists(STEPS, max_size=4),
    layout=st.sampled_from([ad.pad, ad.pack, ad.blocks]),
    shuffle=st.sampled_from(["local", "local", True, False]),
)
def test_any_chain_of_views_is_the_same_when_saved(corpora, tmp_path_factory, kind, steps, layout, shuffle):
    folder = tmp_path_factory.mktemp("saved")
    live = saved = corpora[kind]
    for step, argument in [*steps, ("save", None)]:
        if step == "save":
            saved = reopened(saved, folder)
        elif step == "chunk" and kind in TEXTS:
            live, saved = live.chunk(argument), saved.chunk(argument)
        elif step in HALVES and halves(live, *argument):
            live, saved = halves(live, *argument)[step], halves(saved, *argument)[step]
        elif step == "append":
            live, saved = ad.concat([live, corpora[kind]]), ad.concat([saved, corpora[kind]])
        elif step == "prepend":
            live, saved = ad.concat([corpora[kind], live]), ad.concat([corpora[kind], saved])
        elif step in VIEWS:
            live, saved = VIEWS[step](live), VIEWS[step](saved)
    assert facts(saved) == facts(live)

    def run(corpus):
        rows = ad.blocks(corpus, 8, tail="pad") if layout is ad.blocks and kind in TEXTS else None
        rows = rows or (ad.pack if layout is ad.pack else ad.pad)(corpus, 96)
        return iter(ad.Batches(rows, 4, shuffle=shuffle, epochs=2))

    first, second = run(live), run(saved)
    assert_same([next(second)], [next(first)])
    assert second.get_state() == first.get_state()
    (resumed := run(saved)).set_state(first.get_state())
    assert_same(resumed, first)


def test_a_local_shuffle_of_huge_files_goes_by_the_saved_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("agnostic_data.store.documents._TOKENS_AT_ONCE", 10)
    monkeypatch.setattr("agnostic_data.store.writer.PART_TOKENS", 10)
    saved = reopened(ad.Corpus.from_tokens([[number] for number in range(200)]), tmp_path)
    batch = ad.Batches(ad.pad(saved, 1), 40, shuffle="local")[0]
    assert len(set(batch["input_ids"][:, 0] // 10)) == 4


@pytest.mark.parametrize(("size", "expected"), [(40, [0, 40, 50, 60]), (50, [0, 10, 20, 30, 40, 50, 60, 70])])
def test_one_huge_file_among_small_ones_is_enough_to_go_by_the_saved_parts(tmp_path, monkeypatch, size, expected):
    monkeypatch.setattr("agnostic_data.store.documents._TOKENS_AT_ONCE", 10)
    monkeypatch.setattr("agnostic_data.store.writer.PART_TOKENS", 10)
    joined = ad.concat([ad.Corpus.from_tokens([[number] for number in range(count)]) for count in (size, 10, 10)])
    assert documents_of(reopened(joined, tmp_path)).part_starts().tolist() == expected
