"""What contract/tokenizers/test_tokenizers.py leaves out, because it takes private names."""

import gc
import json
import pickle
import shutil
import weakref

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.tokenizers.loading import from_definition, load_tokenizer
from agnostic_data.tokenizers.long_text import encode_long
from agnostic_data.tokenizers.special_spellings import allowing
from agnostic_data.tokenizers.tokenizer import SPLITS_SPECIAL, Definition
from contract.tokenizers.test_tokenizers import MODELS, right_ids
from helpers import (
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    hub,
    hub_file,
    texts,
)

_loaded = {}


def loaded(model):
    if model not in _loaded:
        _loaded[model] = load_tokenizer(hub(model))
        _loaded[model].warm_up()
    return _loaded[model]


@pytest.mark.parametrize(("model", "fast"), [(GPT2, True), (ROBERTA, True), (SMOL, True), (T5, False)])
def test_the_fast_engine_serves_bpe_only(model, fast):
    assert (loaded(model).engine.fast is not None) == fast


AWKWARD = st.sampled_from(
    [" ", "  ", "\n", "\r\n", "1", "234", "'s", "a", "word", "猫", "é", "\x04", "<|endoftext|>", "</s>", "=="]
)


@pytest.mark.parametrize("model", [GPT2, SMOL])
@given(st.lists(st.lists(AWKWARD | st.text(max_size=3), max_size=30).map("".join), min_size=1, max_size=5))
def test_any_text_gets_the_reference_ids(model, strings):
    assert [ids.tolist() for ids in loaded(model).encode(strings).split()] == right_ids(model, strings)
    assert loaded(model).engine.fast.spot_check.trusted


@pytest.mark.parametrize("model", [*MODELS, "google-bert/bert-base-uncased"])
@settings(max_examples=settings().max_examples // 4)
@given(st.lists(st.tuples(AWKWARD, st.sampled_from([1, 1, 2, 40, 700])), min_size=20, max_size=60), st.integers(1, 999))
def test_a_text_cut_into_pieces_gets_the_ids_of_the_whole(model, runs, chunk):
    text = "".join(piece * count for piece, count in runs)
    chunks = [text[at : at + chunk] for at in range(0, len(text), chunk)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agnostic_data.tokenizers.long_text.PASSAGE", 600)
        pieces = list(encode_long(loaded(model), chunks))
    assert "".join(piece for _, piece in pieces) == text
    assert np.concatenate([ids for ids, _ in pieces]).tolist() == right_ids(model, [text])[0]


def test_a_fast_engine_that_goes_wrong_is_dropped(monkeypatch):
    tokenizer = load_tokenizer(hub(GPT2))
    monkeypatch.setattr(tokenizer.engine.fast.spot_check, "trusted", True)  # Other tests share the engine.
    honest = tokenizer.engine.fast._encode
    monkeypatch.setattr(tokenizer.engine.fast, "_encode", lambda batch: honest([text.upper() for text in batch]))
    with pytest.warns(ad.DataWarning, match="disagree"):
        assert tokenizer.encode(["some words"]).ids.tolist() == right_ids(GPT2, ["some words"])[0]


def test_a_second_call_loads_nothing(tmp_path, monkeypatch, cache):
    shutil.copy(hub_file(GPT2), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>", "pad_token": "<new>"}')
    ad.tokenize([{"text": "first"}], tmp_path)
    gc.collect()
    monkeypatch.setattr("tokenizers.Tokenizer", None)
    monkeypatch.setattr("agnostic_data.tokenizers.huggingface.FastEngine", None)
    assert ad.tokenize([{"text": "second"}], tmp_path)[0].tolist() == [12227]


def test_equal_tokenizers_share_an_engine_and_keep_their_own_roles():
    first = loaded(GPT2)
    data = bytes(bytearray(first.definition.data))
    second = from_definition(Definition("tokenizers", data, {"eos": 5}))
    assert second.engine is first.engine is pickle.loads(pickle.dumps(second)).engine
    assert second.definition.data is first.definition.data
    assert (first.vocabulary.special.eos, second.vocabulary.special.eos) == (50256, 5)
    splitting = from_definition(Definition("tokenizers", data, {SPLITS_SPECIAL: 1}))
    assert len(splitting.encode(["<|endoftext|>"]).ids) > len(first.encode(["<|endoftext|>"]).ids) == 1


def test_an_engine_that_nothing_uses_is_freed_once_others_follow_it():
    def engine_for(word):
        return load_tokenizer(tokenizers.Tokenizer(tokenizers.models.WordLevel({word: 0}, word))).engine

    engine = weakref.ref(engine_for("first"))
    engine_for("second"), engine_for("third")
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize("model", [GPT2, SMOL, T5])
@given(st.lists(st.lists(AWKWARD | st.just("<unk>"), max_size=8).map("".join), max_size=6))
def test_the_ids_show_every_text_that_spells_a_special_token(model, strings):
    tokenizer = loaded(model)
    found, expected = allowing(tokenizer, ()).encode(strings), tokenizer.encode_allowing(strings, ())
    assert [ids.tolist() for ids in found.split()] == [ids.tolist() for ids in expected.split()]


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
