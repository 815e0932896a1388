"""The memo of words, and fastokens on a BPE with marks for spaces, give the ids that `tokenizers` gives."""

import functools
import importlib.metadata
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

import agnostic_data as ad
from agnostic_data.tokenizers import word_memo
from agnostic_data.tokenizers.huggingface import Engine
from helpers import T5, hub_file

BERT, FLAN, XLMR = "google-bert/bert-base-uncased", "google/flan-t5-small", "FacebookAI/xlm-roberta-base"
MARK = "\u2581"
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
COMMON = [*"    \n\t\r.,(=_-#'[]<>{1", "  ", "\r\n", "\n\n", " " * 19, "the", " the", "ing", "A", "====", "mask", "x.y"]
AWKWARD = [
    *"\u2581\u0301\u0308\u0338\u200d\u200b\ufeff\u00a0\u3000\u2028\x85\x00\x01\x0b\x0c\x1f\x7f\u00a8\ufb01\u03a3\u0130",
    *"\u0600\u0d4e\u093f\u732b\u3002\u1100\u1161\uff9e\u0436\u00e9\ufffd\U0001f469\U0001f1fa\U000110bd\U0010fffe\U0010ffff",
    *["<s>", "</s>", "<unk>", "[MASK]", "<mask>", "<extra_id_1>", "<new>", "<NEW>", "<0x41>", "a" * 101],
]


def sequence(*steps):
    return {"type": "Sequence", "normalizers": list(steps)}


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": split}


@functools.cache
def sections(model):
    if model != "mistral":
        with open(hub_file(model), encoding="utf-8") as file:
            return json.load(file)
    import sentencepiece

    path = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    vocab = {pieces.id_to_piece(token): token for token in range(len(pieces))}
    halves = ((token[:at], token[at:]) for token in vocab for at in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    bpe = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    made = tokenizers.Tokenizer(bpe)
    made.add_special_tokens(["<unk>", "<s>", "</s>"])
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return json.loads(made.to_str())


def load(model, added=None, **changes):
    definition = {**sections(model), **changes}
    if added:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        token = {"id": len(definition["model"]["vocab"]), "content": "<new>", **flags, **added}
        definition["added_tokens"] = [*definition["added_tokens"], token]
    return Engine(json.dumps(definition).encode(), splits_special=False)


def awkward_texts(count, seed=0):
    draw = random.Random(seed)
    return [
        "".join(draw.choices(draw.choice([COMMON, COMMON * 5 + AWKWARD, COMMON + AWKWARD]), k=draw.randrange(14)))
        for _ in range(count)
    ]


def assert_exact(tokenizer, texts):
    found = tokenizer.memo._encode(texts).split()
    for text, ids, whole in zip(texts, found, tokenizer.reference.encode_batch_fast(texts, False, False), strict=True):
        assert ids.tolist() == whole.ids, ascii(text)
    assert len(tokenizer.memo._table._places) > 100


LEGACY = {"normalizer": sequence({"type": "Prepend", "prepend": MARK}, REPLACE), "pre_tokenizer": None}
GEMMA = {"normalizer": REPLACE, "pre_tokenizer": None}
ADMITTED = [
    (T5, {"added": {"lstrip": True, "rstrip": True}}),
    (FLAN, {"added": {"lstrip": True, "normalized": True}}),
    (FLAN, {}),
    (XLMR, {}),
    (FLAN, {"normalizer": {"type": "NFKC"}}),
    (BERT, {}),
    (BERT, {"added": {"normalized": True}}),
]
WITH_MARKS = [
    ("mistral", {}),
    ("mistral", {"pre_tokenizer": metaspace("always")}),
    ("mistral", {**GEMMA, "added": {"content": "====", "id": 965}}),
    ("mistral", {"added": {"normalized": True}}),
    ("mistral", {"added": {"rstrip": True}}),
    ("mistral", {**LEGACY, "added": {"normalized": True}}),
    ("mistral", {**GEMMA, "added": {"content": "\n\n"}}),
    ("mistral", {"pre_tokenizer": metaspace("never"), "added": {"lstrip": True}}),
]


@pytest.mark.parametrize(("model", "changes"), ADMITTED)
def test_words_get_the_ids_of_whole_texts(model, changes):
    assert_exact(load(model, **changes), awkward_texts(1000))


@pytest.mark.parametrize(("model", "changes"), WITH_MARKS)
def test_fastokens_gives_the_reference_ids_where_spaces_are_marks(model, changes):
    engine = load(model, **changes)
    texts = awkward_texts(1000)
    if "added" not in changes:
        texts += [token.replace(MARK, " ") for token in list(sections(model)["model"]["vocab"])[:3000]]
    expected = engine.reference.encode_batch_fast(texts, False, False)
    for text, ids, whole in zip(texts, engine.fast._encode(texts).split(), expected, strict=True):
        assert ids.tolist() == whole.ids, ascii(text)


def tiny_with_marks(tokens, merges):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), MARK, "a", "b", "ab", *tokens]
    vocab = {token: number for number, token in enumerate(tokens)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "b"), *merges], byte_fallback=True))
    made.normalizer = tokenizers.normalizers.Replace(" ", MARK)
    return Engine(made.to_str().encode(), splits_special=False)


def test_a_token_that_no_merge_can_make_is_never_given():
    assert tiny_with_marks(["ax"], []).fast._encode(["ab", "ax"]).ids.tolist() == [259, 257, ord("x")]


def test_a_merge_with_the_token_of_a_byte_is_left_to_the_reference():
    assert tiny_with_marks(["a<0x78>"], [("a", "<0x78>")]).fast is None


def test_only_much_text_loads_fastokens():
    engine = tiny_with_marks([], [])
    assert engine.encode(["ab"] * 500).ids.tolist() == [259] * 500
    assert "fast" not in engine._loaded
    assert engine.encode(["ab" * 500] * 300).ids.tolist() == [259] * 150_000
    assert engine._loaded["fast"].spot_check.trusted


def test_spaces_that_are_stripped_or_marked_get_the_ids_of_whole_texts():
    precompiled, runs = sections(FLAN)["normalizer"]["normalizers"]
    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    assert_exact(load(FLAN, normalizer=sequence(precompiled, strip, {**runs, "content": MARK})), awkward_texts(1000))


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (BERT, {"added": {"content": "new york"}}),
        (BERT, {"added": {"single_word": True}}),
        (BERT, {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}}),
        (FLAN, {"added": {"rstrip": True}}),
        (FLAN, {"pre_tokenizer": metaspace("always")}),
        (FLAN, {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}}),
    ],
)
def test_a_rule_that_crosses_words_leaves_no_memo(model, changes):
    assert load(model, **changes).memo is None


def test_a_full_memo_starts_afresh(monkeypatch):
    monkeypatch.setattr(word_memo, "_MEMO_BYTES", 1000)
    tokenizer = load(BERT)
    assert_exact(tokenizer, ["zebra", *awkward_texts(500)])
    assert b"zebra" in tokenizer.memo._table._places
    assert_exact(tokenizer, awkward_texts(500, seed=1))
    assert b"zebra" not in tokenizer.memo._table._places


def test_threads_share_a_table_whose_words_fight_for_slots(monkeypatch):
    monkeypatch.setattr(word_memo, "_SLOT_BITS", 4)
    tokenizer = load(BERT)
    long_words = [f"{'a' * length}{end}" for length in range(28, 35) for end in "bc\0"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_exact(tokenizer, awkward_texts(500, seed) + long_words), range(8)))


def test_a_failed_spot_check_hands_over_to_the_reference():
    tokenizer, texts = load(BERT), ["the cat sat"] * 500
    tokenizer.memo._table._places[b" cat"] = 0  # No ids.
    with pytest.warns(ad.DataWarning, match="Word-by-word encoding and tokenizers disagree"):
        assert tokenizer.memo.encode(texts).ids.tolist() == [1996, 4937, 2938] * 500
    assert not tokenizer.memo.spot_check.trusted


def test_the_memo_rests_while_words_do_not_repeat():
    memo = load(BERT).memo
    memo.encode([f"word{number}" for number in range(1000)])
    for _ in range(8):
        assert memo.encode(["the cat sat"] * 500).ids.tolist() == [1996, 4937, 2938] * 500
    assert b" cat" not in memo._table._places
    memo.encode(["the cat sat"] * 500)
    assert b" cat" in memo._table._places


def test_only_a_large_source_gets_a_memo():
    tokenizer = load(BERT)
    tokenizer.encode(["the cat sat"] * 500)
    assert "memo" not in tokenizer._loaded
    assert tokenizer.encode(["the cat sat"] * 30_000).ids.tolist() == [1996, 4937, 2938] * 30_000
    assert b" cat" in tokenizer.memo._table._places
