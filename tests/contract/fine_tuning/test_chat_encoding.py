"""The ids of a rendered chat: normalizers, text that spells special tokens, and SentencePiece's spaces."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers

import agnostic_data as ad
from helpers import SMOL, chat, documents, hub_file, skip_before

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def installed(package, file):
    return Path(importlib.util.find_spec(package).origin).parent / file


@pytest.fixture(scope="module")
def reference():
    """SmolLM2's tokenizer, with Qwen's normalizer and more special tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(hub_file(SMOL))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_special_tokens(["<think>", "</think>", "<plan>"])
    return tokenizer


def advised_tokens(records, tokenizer):
    with pytest.raises(ad.DataError, match="spells the special token") as refusal:
        ad.tokenize(records, tokenizer, schema=ad.Chat(template=CHATML))
    return json.loads(re.search(r"a list such as (\[.*?\])", str(refusal.value))[1])


def test_allowing_what_is_no_special_token_is_an_error():
    schema = ad.Chat(template={"user": "U:", "assistant": "A:"}, allow_special=["<plann>"])
    with pytest.raises(ad.DataError, match="allow_special has '<plann>'"):
        ad.tokenize([chat("Q", "A")], "bytes", schema=schema, on_error="skip")


def test_reasoning_tags_are_like_any_spelling_for_a_template_that_does_not_read_them(reference):
    records, tags = [chat("Q", "<think>hm</think>A")], {reference.token_to_id(tag) for tag in ("<think>", "</think>")}
    for allowed, expected in (False, set()), (advised_tokens(records, reference), tags):
        corpus = ad.tokenize(records, reference, schema=ad.Chat(template=CHATML, allow_special=allowed))
        assert tags.intersection(corpus[0].tolist()) == expected


@pytest.mark.parametrize("start", ["{{ bos_token }}", "", " "])
def test_a_bare_sentencepiece_model_gives_the_ids_of_transformers(tmp_path, start):
    import transformers

    skip_before("transformers", "5", "puts a space after each special token, as `legacy` does")
    model = shutil.copy(installed("mistral_common", "data/tokenizer.model.v1"), tmp_path / "tokenizer.model")
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    template = start + (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    records = [chat("Hi", "Hello there", "And \u732b?", " Yes\nno"), chat("a b", "def f():\n\treturn 1")]
    expected = [
        theirs.apply_chat_template(record["messages"], chat_template=template)["input_ids"] for record in records
    ]
    assert documents(ad.tokenize(records, model, schema=ad.Chat(template=template))) == expected
