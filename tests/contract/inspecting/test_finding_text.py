"""`Corpus.find`, against a plain search of the source texts."""

import functools
import importlib.metadata

import fsspec
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import agnostic_data as ad
from helpers import GPT2, ROBERTA, SMOL, T5, chat, hub, hub_file

pytestmark = pytest.mark.usefixtures("cache")

WORDS = ["the", "The", "cat", "Cat", "scatter", "ing", "a", "b", "don't", "3.14", "café", "É", "ﬁn", "日本", "😀", "#"]
WORDS += [" ", " ", " ", "  ", "\n", "\n\n", "\t", ",", "?!", "<mask>", "</s>", "[SEP]", "<|endoftext|>"]


def trained(model, trainer, **steps):
    tokenizer = tokenizers.Tokenizer(model)
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.train_from_iterator([" ".join(WORDS).replace("😀", ""), "abcdefghijklmnopqrstuvwxyz " * 2], trainer)
    return tokenizer


def byte_level(**steps):
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    usual = {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False), "decoder": decoders.ByteLevel()}
    return trained(models.BPE(), trainer, **(usual | steps))


def tiktoken_with_gaps():
    import tiktoken

    pieces = [bytes([byte]) for byte in range(256)] + [b"at", b"cat", b" cat", "日".encode()[:2]]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    return tiktoken.Encoding("tiny", pat_str=r" ?\w+|\W", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 300})


def mistral_model():
    return str(importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1"))


def word_piece():
    return trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer(vocab_size=120, special_tokens=["[UNK]", "[SEP]"]),
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )


def word_ends():
    return trained(
        models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"),
        trainers.BpeTrainer(vocab_size=120, special_tokens=["<unk>"], end_of_word_suffix="</w>"),
        pre_tokenizer=pre_tokenizers.Whitespace(),
        decoder=decoders.BPEDecoder(),
    )


def metaspace():
    letters = sorted(set("".join(WORDS) + "abcdefghijklmnopqrstuvwxyzA\r▁"))
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["</s>"], initial_alphabet=letters)
    return trained(models.BPE(), trainer, pre_tokenizer=pre_tokenizers.Metaspace(), decoder=decoders.Metaspace())


EXACT = {"bytes": lambda: "bytes", "gpt2": lambda: hub(GPT2), "tiktoken": tiktoken_with_gaps}
LOSSY = {
    "roberta": lambda: hub(ROBERTA),
    "t5": lambda: hub(T5),
    "t5 sentencepiece": lambda: hub_file(T5, "spiece.model"),
    "mistral sentencepiece": mistral_model,
    "metaspace": metaspace,
    "wordpiece": word_piece,
    "word ends": word_ends,
    "no decoder": lambda: byte_level(decoder=None),
    "prefix space": lambda: byte_level(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "normalizers": lambda: byte_level(
        normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()])
    ),
}


@functools.cache
def tokenizer(name):
    return (EXACT | LOSSY)[name]()


def corpus_of(texts, name="bytes", allow_special=True):
    schema = ad.Text(allow_special=allow_special)
    return ad.tokenize([{"text": text} for text in texts], tokenizer(name), schema=schema, max_unknown=1)


@pytest.mark.parametrize("name", ["t5", "t5 sentencepiece", "wordpiece", "mistral sentencepiece"])
def test_spaces_still_part_words(name):
    corpus = corpus_of(["the cat sat", "scatter", "a c at", "the cats"], name)
    assert corpus.find("cat").tolist() == [0, 1, 3]
    assert corpus.find(" cat").tolist() == [0, 3]
    assert corpus.find("cat ").tolist() == [0]


def test_what_the_tokenizer_loses_is_ignored():
    corpus = corpus_of(["The  CAFÉ,\ndon't", "the cafe , don ' t", "the cat"], "wordpiece")
    assert corpus.find("he  CAFÉ,\ndon'").tolist() == [0, 1]


def test_spaces_that_an_added_token_swallowed_are_found():
    corpus = corpus_of(["a \n\xa0<mask> b", "a b"], "roberta")
    assert corpus.find("a \n\xa0<ma").tolist() == [0]


def test_a_tokenizer_that_is_python_code_searches_only_while_it_is_there():
    import transformers

    corpus = ad.tokenize([{"text": "日本語"}, {"text": "本"}], transformers.ByT5Tokenizer())
    assert corpus.find("本語").tolist() == [0]
    with pytest.raises(ad.DataError, match="Python code"):
        ad.open_corpus(corpus.path).find("本語")


def test_unknown_words_are_told():
    corpus = corpus_of(["a cat", "cat😀", "the"], "wordpiece")
    with pytest.warns(ad.DataWarning, match="could also be in 1 other document,"):
        assert corpus.find("cat").tolist() == [0]
    with pytest.raises(ad.DataError, match="does not know all of"):
        corpus.find("cat😀")


def test_a_text_that_the_normalizer_joins_to_its_neighbour_is_refused():
    corpus = corpus_of(["cafe\u0301s"], "normalizers")
    with pytest.raises(ad.DataError, match="by what stands beside it"):
        corpus.find("\u0301s")
    assert corpus.find("cafe\u0301s").tolist() == [0]


@pytest.mark.parametrize("allow_special", [True, False])
@pytest.mark.parametrize(
    ("name", "spelling"), [("gpt2", "<|endoftext|>"), ("roberta", "<mask>"), ("wordpiece", "[SEP]")]
)
def test_a_special_tokens_spelling_is_found_as_a_token_or_as_text(name, spelling, allow_special):
    assert corpus_of(["the", f"a {spelling} the"], name, allow_special).find(spelling).tolist() == [1]


def test_views_joins_and_remote_stores_count_their_own_documents():
    texts = [f"record {number} of {'cats' if number % 3 else 'dogs'}" for number in range(30)]
    corpus = corpus_of(texts)
    corpus.save("memory://find/store")
    views = [corpus[5:], corpus.select([3, 3, 1, 0]), corpus.shuffle(1), corpus.chunk(16)]
    views += [*corpus.split({"a": 1, "b": 1}).values(), ad.concat([corpus[::-1], corpus_of(["dogs", "no"])])]
    try:
        for view in [*views, ad.open_corpus("memory://find/store")]:
            expected = [number for number, ids in enumerate(view) if "dog" in view.decode(ids)]
            assert expected
            assert view.find("dog").tolist() == expected
    finally:
        fsspec.filesystem("memory").rm("/find", recursive=True)


def test_chats_pairs_and_preferences():
    chats = ad.tokenize([chat("Why?", "Because."), chat("Because?", "No.")], hub(SMOL))
    assert chats.find("ecause").tolist() == [0, 1]
    assert chats.find("start|>assistant\nBec").tolist() == [0]
    pairs = ad.tokenize([{"prompt": "2+2=", "completion": "4"}, {"prompt": "4", "completion": "2"}], "bytes")
    assert pairs.find("=4").tolist() == [0]
    preferences = ad.tokenize([{"prompt": "Pet? ", "chosen": "cat", "rejected": "dog"}], "bytes")
    assert [preferences.find(text).tolist() for text in ("Pet", "cat", "dog", "catPet")] == [[0, 1], [0], [1], []]


@pytest.mark.parametrize(
    ("text", "message"), [("", "is empty"), (b"a", "one string"), ([97], "one string"), ("\ud800", "not valid Unicode")]
)
def test_a_bad_text_is_refused(text, message):
    with pytest.raises(ad.DataError, match=message):
        corpus_of(["a"]).find(text)


def test_what_cannot_be_searched_says_why(tmp_path):
    with pytest.raises(ad.DataError, match="keeps nothing of"):
        corpus_of(["a\nb"], "wordpiece").find("\n")
    with pytest.raises(ad.DataError, match="needs a tokenizer"):
        ad.Corpus.from_tokens([[1]]).find("a")
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n')
    with pytest.raises(ad.DataError, match=r"`find` needs the whole corpus.*ad\.tokenize"):
        ad.stream(tmp_path / "a.jsonl", "bytes").find("a")
