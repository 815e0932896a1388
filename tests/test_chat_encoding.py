"""The ids of a rendered chat: normalizers, text that spells special tokens, and SentencePiece's spaces."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.chat.messages import Conversation
from agnostic_data.chat.tokenizing import ChatTokenizer
from agnostic_data.tokenizers.loading import load_tokenizer
from helpers import SMOL, chat, documents, hub_file, learned, notices, skip_before, texts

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


@pytest.fixture(scope="module")
def loaded(reference):
    return load_tokenizer(reference)


@pytest.fixture(scope="module")
def chats(loaded):
    return ChatTokenizer(CHATML, loaded)


def rendered(chats, *contents):
    return chats.render(Conversation(chat(*contents)["messages"], None), [1], hides_text=False)


# Composed and not, marks out of order, Hangul, and marks that Unicode added in its versions 10, 14, 15 and 16.
PIECES = [*"ae \n\u00e9\u0301\u0323\u212b\u1100\u1161\uac00\u732b\u200d\u1df6\u1ac1\u0897\U0001e08f\U0001f600", "word"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(TEXTS, TEXTS)
def test_nfc_chats_have_the_ids_and_offsets_of_the_reference(reference, chats, question, answer):
    prompt = f"<|im_start|>user\nQ{question}<|im_end|>\n<|im_start|>assistant\n"
    reply = f"A{answer}.<|im_end|>"
    expected = reference.encode(f"{prompt}{reply}\n", add_special_tokens=False)
    inside = [at for at, (start, stop) in enumerate(expected.offsets) if len(prompt) < stop <= len(prompt + reply)]
    [example] = chats.encode([rendered(chats, f"Q{question}", f"A{answer}.")])
    assert example.ids.tolist() == expected.ids
    assert example.spans == [(inside[0], inside[-1] + 1)]


@pytest.mark.parametrize(
    ("text", "is_quick"), [("caf\u00e9 \u732b\t", True), ("e\u0301", False), ("\U000e0080", False)]
)
def test_only_text_that_may_not_be_nfc_is_encoded_alone(chats, text, is_quick):
    example = rendered(chats, "Q", text)
    assert (example.ids is None) == is_quick
    assert len(example) == len(f"_user\nQ_\n_assistant\n{text}_\n")  # Parts end where they would on either path.


def tokenize_and_count(records, tokenizer, **options):
    corpus = ad.tokenize(records, tokenizer, schema=ad.Chat(**options))
    return corpus, notices(corpus)


def advised_tokens(records, tokenizer):
    with pytest.raises(ad.DataError, match="spells the special token") as refusal:
        ad.tokenize(records, tokenizer, schema=ad.Chat(template=CHATML))
    return json.loads(re.search(r"a list such as (\[.*?\])", str(refusal.value))[1])


def test_special_text_is_counted_and_the_remedy_gives_the_id(reference):
    records, plan = [chat("Q", "A"), chat("Q", "<plan>x<plan>"), chat("<plan>", "A")], reference.token_to_id("<plan>")
    for _ in ("built", "cached"):
        corpus, [told] = tokenize_and_count(records, reference, template=CHATML, allow_special=False)
        assert ":2: " in told and "3 special tokens in 2 records" in told
    assert [ids.count(plan) for ids in documents(corpus)] == [0, 0, 0]
    allowed, told = tokenize_and_count(
        records, reference, template=CHATML, allow_special=advised_tokens(records, reference)
    )
    assert [ids.count(plan) for ids in documents(allowed)] == [0, 2, 1]
    assert not told and texts(allowed) == texts(corpus)


def test_allowing_what_is_no_special_token_is_an_error():
    schema = ad.Chat(template={"user": "U:", "assistant": "A:"}, allow_special=["<plann>"])
    with pytest.raises(ad.DataError, match="allow_special has '<plann>'"):
        ad.tokenize([chat("Q", "A")], "bytes", schema=schema, on_error="skip")


@pytest.mark.parametrize("allowed", [None, False, ["<think>", "</think>"]])
def test_reasoning_is_recognised_when_its_tags_are_special(reference, allowed):
    records = [chat("Q", "<think>\nhm\n</think>\n\nA")]
    qwen3 = installed("trl", "chat_templates/qwen3.jinja").read_text()
    corpus, told = tokenize_and_count(records, reference, template=qwen3, allow_special=allowed)
    text = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\nhm\n</think>\n\nA<|im_end|>\n"
    assert documents(corpus) == [reference.encode(text).ids] and not told
    corpus, told = tokenize_and_count(records, reference, template=CHATML, allow_special=allowed, reasoning="drop")
    assert learned(corpus) == [["A<|im_end|>"]] and not told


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
