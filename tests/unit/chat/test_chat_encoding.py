"""What contract/fine_tuning/test_chat_encoding.py leaves out, because it takes private names."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from agnostic_data.chat.messages import Conversation
from agnostic_data.chat.tokenizing import ChatTokenizer
from agnostic_data.tokenizers.loading import load_tokenizer
from contract.fine_tuning import test_chat_encoding as public
from contract.fine_tuning.test_chat_encoding import CHATML, advised_tokens, installed
from helpers import chat, documents, learned, texts
from internals import notices

reference = public.reference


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


@pytest.mark.parametrize("allowed", [None, False, ["<think>", "</think>"]])
def test_reasoning_is_recognised_when_its_tags_are_special(reference, allowed):
    records = [chat("Q", "<think>\nhm\n</think>\n\nA")]
    qwen3 = installed("trl", "chat_templates/qwen3.jinja").read_text()
    corpus, told = tokenize_and_count(records, reference, template=qwen3, allow_special=allowed)
    text = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\nhm\n</think>\n\nA<|im_end|>\n"
    assert documents(corpus) == [reference.encode(text).ids] and not told
    corpus, told = tokenize_and_count(records, reference, template=CHATML, allow_special=allowed, reasoning="drop")
    assert learned(corpus) == [["A<|im_end|>"]] and not told
