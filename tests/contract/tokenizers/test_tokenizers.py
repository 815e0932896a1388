import json
import pickle
import shutil

import pytest
import tokenizers

import agnostic_data as ad
from helpers import (
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    documents,
    hub,
    hub_file,
    reference_tokenizer,
    run_python,
    shared,
    texts,
)

MODELS = [GPT2, T5, ROBERTA, SMOL]
SAMPLE = [{"text": "Hello, wörld! It's 2025.\n\n  猫"}, {"text": "second one"}]


def right_ids(model, strings):
    return [one.ids for one in reference_tokenizer(model).encode_batch(strings, add_special_tokens=False)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ["wikitext2_test.txt", "neko_ja.txt", "c4_sample.jsonl"])
def test_real_files_get_the_ids_of_tokenizers_itself(model, name):
    path = shared(f"data/{name}")
    text = path.read_text(encoding="utf-8")
    strings = [json.loads(line)["text"] for line in text.split("\n") if line] if name.endswith("jsonl") else [text]
    corpus = ad.tokenize(path, hub(model), schema=ad.Text(allow_special=True), max_unknown=1)  # WikiText spells <unk>.
    assert documents(corpus) == right_ids(model, strings)


def test_an_added_token_that_is_also_a_word_gets_the_reference_ids():
    tokenizer = tokenizers.Tokenizer.from_file(hub_file(GPT2))
    tokenizer.add_tokens(["ing"])
    text = "singing things"
    assert documents(ad.tokenize([{"text": text}], tokenizer)) == [tokenizer.encode(text).ids]


def test_everything_works_without_fastokens(cache):
    code = "sys.modules['fastokens'] = None; print(ad.tokenize([{'text': 'Hello there'}], sys.argv[1])[0].tolist())"
    assert json.loads(run_python(code, hub(GPT2)).stdout) == right_ids(GPT2, ["Hello there"])[0]


def test_an_unsupported_version_of_tokenizers_is_named(monkeypatch):
    tokenizer = ad.train_tokenizer(SAMPLE, 260)
    monkeypatch.setattr(tokenizers, "__version__", "1.0.0")
    for call in (lambda: ad.tokenize(SAMPLE, tokenizer), lambda: ad.train_tokenizer(SAMPLE, 261)):
        with pytest.raises(ImportError, match='tokenizers 1.0.0 .* pip install "tokenizers<1"'):
            call()


@pytest.mark.parametrize(
    ("model", "bos", "eos", "pad", "first", "last"),
    [
        (GPT2, 50256, 50256, None, False, 50256),
        (T5, None, 1, 0, False, 1),
        (ROBERTA, 0, 2, 1, True, 2),
        (SMOL, 1, 2, 2, False, 2),
    ],
)
def test_special_ids_and_automatic_framing(model, bos, eos, pad, first, last):
    corpus = ad.tokenize([{"text": "hi"}], hub(model))
    assert (corpus.special.bos, corpus.special.eos, corpus.special.pad) == (bos, eos, pad)
    row = ad.Batches(ad.pad(corpus, 8), 1, width="longest")[0]["input_ids"][0].tolist()
    assert row == [bos] * first + right_ids(model, ["hi"])[0] + [last]


def test_a_name_a_folder_a_file_and_objects_agree(tmp_path):
    from transformers import AutoTokenizer

    shutil.copy(hub_file(GPT2), tmp_path / "tokenizer.json")
    ways = [GPT2, tmp_path, tmp_path / "tokenizer.json", reference_tokenizer(GPT2), AutoTokenizer.from_pretrained(GPT2)]
    for way in ways:
        corpus = ad.tokenize(SAMPLE, way)
        assert documents(corpus) == right_ids(GPT2, [record["text"] for record in SAMPLE])
        assert corpus.special.eos == 50256


def test_the_users_tokenizer_is_never_changed_and_its_truncation_is_ignored():
    tokenizer = tokenizers.Tokenizer.from_file(hub_file(GPT2))
    tokenizer.enable_truncation(2)
    before = tokenizer.to_str()
    corpus = ad.tokenize([{"text": "one two three [PAD]"}], tokenizer)
    batch = ad.Batches(ad.pad(corpus, 16), 1)[0]
    assert tokenizer.to_str() == before
    assert texts(corpus) == ["one two three [PAD]"]
    assert batch["input_ids"].max() < 50257 == corpus.vocab_size


def test_sentencepiece_as_a_file_and_as_an_object():
    import sentencepiece

    path = hub_file(T5, "spiece.model")
    model = sentencepiece.SentencePieceProcessor(model_file=path)
    for way in (path, model):
        corpus = ad.open_corpus(ad.tokenize(SAMPLE, way).path)
        assert documents(corpus) == [model.encode(record["text"]) for record in SAMPLE]
        assert (corpus.special.eos, corpus.special.unk, texts(corpus)[1]) == (1, 2, "second one")


def test_a_tiktoken_encoding():
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)} | {b"on": 256, b"one": 257}
    encoding = tiktoken.Encoding(
        "tiny", pat_str=r"\w+|\W", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 300}
    )
    corpus = ad.open_corpus(ad.tokenize(SAMPLE, encoding).path)
    assert documents(corpus) == [encoding.encode(record["text"]) for record in SAMPLE]
    assert (corpus.special.eos, corpus.vocab_size, texts(corpus)[0]) == (300, 301, SAMPLE[0]["text"])


def test_a_slow_transformers_tokenizer():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    corpus = ad.tokenize(SAMPLE, tokenizer)
    assert documents(corpus) == [tokenizer.encode(record["text"], add_special_tokens=False) for record in SAMPLE]
    assert (corpus.special.eos, corpus.special.pad, texts(corpus)[0]) == (1, 0, SAMPLE[0]["text"])
    assert documents(pickle.loads(pickle.dumps(corpus))) == documents(corpus)


@pytest.mark.parametrize("given", ["missing/tokenizer.json", 7, "not a name"])
def test_a_bad_tokenizer_lists_the_choices(given):
    with pytest.raises(ad.DataError, match="Pass a hub name, a folder"):
        ad.tokenize(SAMPLE, given)


def test_a_trained_byte_level_tokenizer_round_trips_unseen_text():
    tokenizer = ad.train_tokenizer(shared("data/the_verdict.txt"), 400)
    corpus = ad.tokenize(SAMPLE, tokenizer)
    assert texts(corpus) == [record["text"] for record in SAMPLE]
    assert (corpus.vocab_size, corpus.special.pad, corpus.special.bos, corpus.special.eos) == (400, 0, 1, 2)


def test_the_whitespace_tokenizer_reserves_its_tokens_and_reports_its_real_size():
    tokenizer = ad.train_tokenizer([{"text": "ab ab\nc,"}], 5000, pre_tokenizer="whitespace")
    assert [tokenizer.token_to_id(token) for token in ("<pad>", "<unk>", "\n")] == [0, 1, 2]
    corpus = ad.tokenize([{"text": "ab\nz"}], tokenizer, max_unknown=1)
    assert documents(corpus) == [[tokenizer.token_to_id("ab"), 2, 1]]
    assert (corpus.vocab_size, corpus.special.pad, corpus.special.unk, corpus.special.eos) == (8, 0, 1, None)


def test_a_trained_tokenizer_is_reused_only_for_the_same_text_and_settings(tmp_path, cache):
    path = tmp_path / "log.txt"
    path.write_text("aaa bbb aaa bbb")
    first = ad.train_tokenizer(path, 262).get_vocab()
    assert ad.train_tokenizer(path, 262).get_vocab() == first
    assert len(list((cache / "tokenizers").iterdir())) == 1
    assert len(ad.train_tokenizer(path, 261).get_vocab()) == 261
    path.write_text("ccc ddd ccc ddd")
    assert ad.train_tokenizer(path, 262).get_vocab() != first
