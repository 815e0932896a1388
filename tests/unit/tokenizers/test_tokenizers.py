"""What contract/tokenizers/test_tokenizers.py leaves out, because it takes private names."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.tokenizers.loading import load_tokenizer
from agnostic_data.tokenizers.long_text import encode_long
from contract.tokenizers.test_tokenizers import MODELS, right_ids
from helpers import (
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    hub,
    texts,
)

_loaded = {}


def loaded(model):
    return _loaded.get(model) or _loaded.setdefault(model, load_tokenizer(hub(model)))


@pytest.mark.parametrize(("model", "fast"), [(GPT2, True), (ROBERTA, True), (SMOL, True), (T5, False)])
def test_the_fast_engine_serves_byte_level_tokenizers_only(model, fast):
    assert (loaded(model).fast_engine is not None) == fast


AWKWARD = st.sampled_from(
    [" ", "  ", "\n", "\r\n", "1", "234", "'s", "a", "word", "猫", "é", "\x04", "<|endoftext|>", "</s>", "=="]
)


@pytest.mark.parametrize("model", [GPT2, SMOL])
@given(st.lists(st.lists(AWKWARD | st.text(max_size=3), max_size=30).map("".join), min_size=1, max_size=5))
def test_any_text_gets_the_reference_ids(model, strings):
    assert [ids.tolist() for ids in loaded(model).encode(strings).split()] == right_ids(model, strings)
    assert loaded(model).fast_engine.spot_check.trusted


@pytest.mark.parametrize("model", [*MODELS, "google-bert/bert-base-uncased"])
@settings(max_examples=settings().max_examples // 4)
@given(st.lists(st.tuples(AWKWARD, st.sampled_from([1, 1, 2, 40, 700])), min_size=20, max_size=60), st.integers(1, 999))
def test_a_text_cut_into_pieces_gets_the_ids_of_the_whole(model, runs, chunk):
    text = "".join(piece * count for piece, count in runs)
    chunks = [text[at : at + chunk] for at in range(0, len(text), chunk)]
    pieces = list(encode_long(loaded(model), chunks, passage_length=600))
    assert "".join(piece for _, piece in pieces) == text
    assert np.concatenate([ids for ids, _ in pieces]).tolist() == right_ids(model, [text])[0]


def test_a_fast_engine_that_goes_wrong_is_dropped(monkeypatch):
    tokenizer = load_tokenizer(hub(GPT2))
    honest = tokenizer.fast_engine._encode
    monkeypatch.setattr(tokenizer.fast_engine, "_encode", lambda batch: honest([text.upper() for text in batch]))
    with pytest.warns(ad.DataWarning, match="disagree"):
        assert tokenizer.encode(["some words"]).ids.tolist() == right_ids(GPT2, ["some words"])[0]


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "custom"
    folder.mkdir()
    (folder / "shouting.py").write_text(
        "from transformers import ByT5Tokenizer\n"
        "class Shouting(ByT5Tokenizer):\n"
        "    def _tokenize(self, text):\n"
        "        return super()._tokenize(text.upper())\n"
    )
    config = {"tokenizer_class": "Shouting", "auto_map": {"AutoTokenizer": ["shouting.Shouting", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ad.DataError, match="trust_remote_code=True"):
        ad.tokenize([{"text": "hi"}], folder)
    assert texts(ad.tokenize([{"text": "hi"}], folder, trust_remote_code=True)) == ["HI"]
