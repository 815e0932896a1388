"""What contract/inspecting/test_finding_text.py leaves out, because it takes private names."""

import tracemalloc
import unicodedata
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.inspect import search as searching
from contract.inspecting.test_finding_text import EXACT, LOSSY, WORDS, corpus_of, tokenizer

pytestmark = pytest.mark.usefixtures("cache")


def found_and_told(corpus, text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = corpus.find(text).tolist()
        except ad.DataError as error:
            assert "does not know all" in str(error)
            return None, str(error)
        return found, " ".join(str(warning.message) for warning in caught)


def skeleton(text):
    """What no tokenizer here loses of a text that it knows."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).lower()))


@pytest.mark.parametrize("name", [*EXACT, *LOSSY])
def test_it_agrees_with_a_plain_search_of_the_source(name, monkeypatch):
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(WORDS, random.integers(0, 8))) + random.choice(["a", "b "]) for _ in range(80)]
    corpus = corpus_of(texts, name)
    assert len(corpus) == len(texts)
    has_unknown = {number for number, ids in enumerate(corpus) if corpus.special.unk in ids.tolist()}
    joined = "".join(texts)  # Some of the texts that are sought lie across two documents.

    @settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, len(joined) - 1), st.integers(1, 14), st.sampled_from([37, 1000]))
    def check(start, size, window):
        monkeypatch.setattr(searching, "_WINDOW", window)
        text = joined[start : start + size]
        expected = [number for number, source in enumerate(texts) if text in source]
        if name in LOSSY and not text.strip():
            return
        found, told = found_and_told(corpus, text)
        if name in EXACT:
            assert (found, told) == (expected, "")
        elif "does not know all" not in told:
            assert "beside it" not in told
            assert set(expected) - set(found) <= (has_unknown if "could also be" in told else set()), text
            assert all(skeleton(text) in skeleton(texts[number]) for number in set(found) - has_unknown), text

    check()


@pytest.mark.parametrize("window", [1, 2, 3, 7])
def test_a_match_may_lie_across_windows_and_blocks_but_not_documents(window, monkeypatch):
    monkeypatch.setattr(searching, "_WINDOW", window)
    monkeypatch.setattr(searching, "SMALL", 2)
    corpus = corpus_of(["x" * 150 + "日本語", "日", "本語", "日本", "語日本語x"])
    assert corpus.find("日本語").tolist() == [0, 4]
    assert corpus.find("日本語").dtype == corpus.find("absent").dtype == np.int64


def test_tokens_that_spell_nothing_do_not_push_a_match_out_of_the_window(monkeypatch):
    monkeypatch.setattr(searching, "_WINDOW", 16)
    corpus = ad.tokenize([{"input_ids": [97, *[280] * 200, 98]}], tokenizer("tiktoken"))
    assert corpus.find("ab").tolist() == [0]


def test_one_long_document_takes_little_memory(monkeypatch):
    monkeypatch.setattr(searching, "_WINDOW", 1 << 12)
    corpus = corpus_of(["ab" * 1_000_000 + "c"])
    corpus.find("ab")  # The first read checks the store for damage, which takes a buffer of its own.
    tracemalloc.start()
    try:
        assert corpus.find("abc").tolist() == [0]
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
