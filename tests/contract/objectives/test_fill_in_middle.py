"""`ad.FillInMiddle` loses no character, keeps a middle in its prefix's row, and refuses markers that don't work."""

import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import documents, texts, write_jsonl

MARKERS = ("\x01", "\x02", "\x03")  # Each is one token of "bytes".
WORDS = ("<P>", "<M>", "<S>")
CODE = "".join(f"def é{number}(x):\n    return x + {number}\n" for number in range(40))


def fim(**options):
    return ad.FillInMiddle(*MARKERS, **options)


def undone(text):
    match = re.fullmatch("\x01(.*)\x03(.*)\x02(.*)", text, re.DOTALL)
    return match[1] + match[3] + match[2] if match else text


def tokenizer_with(markers, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: token for token, text in enumerate([*alphabet, "@e"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("@", "e")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_special_tokens([tokenizers.AddedToken(marker, **options) for marker in markers])
    return tokenizer


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("ab \r\né語😀", max_size=80), st.integers(4, 30), st.floats(0, 1), st.integers(0, 9))
def test_undoing_it_gives_the_text_back(text, size, rate, seed):
    plain = [undone(record["text"]) for record in fim(rate=rate, seed=seed, max_bytes=size)({"text": text})]
    assert "".join(plain) == text
    assert all(len(one.encode()) <= size for one in plain)
    assert all(one.endswith("\n") or "\n" not in one for one in plain[:-1])


def test_rates_and_cuts_match_the_settings():
    noise = fim(rate=0.7, spm_rate=0.2)
    results = [noise({"text": f"{number:0300}"})[0]["text"] for number in range(4000)]
    parts = [re.split("[\x02\x03]", text[1:]) for text in results if text[0] == "\x01"]
    assert len(parts) / 4000 == pytest.approx(0.7, abs=0.025)
    assert np.mean([not one[0] for one in parts]) == pytest.approx(0.2, abs=0.025)
    assert np.mean([list(map(len, one)) for one in parts if one[0]], axis=0) == pytest.approx([100] * 3, abs=5)


def test_the_cuts_are_pinned():
    found = [ad.FillInMiddle(*WORDS, rate=0.8, seed=seed)({"text": "abcdefghij"})[0]["text"] for seed in range(5)]
    assert found == [
        "<P>a<S>efghij<M>bcd",
        "<P>abcd<S>hij<M>efg",
        "abcdefghij",
        "<P>abcde<S>j<M>fghi",
        "<P><S>hij<M>abcdefg",
    ]


def test_a_middle_shares_a_packed_row_with_its_prefix(tmp_path):
    (tmp_path / "a.txt").write_text(CODE, encoding="utf-8")
    corpus = ad.tokenize(tmp_path / "a.txt", "bytes", map=fim(rate=1, max_bytes=64 - 8))
    assert "".join(map(undone, texts(corpus))) == CODE
    rows = ad.pack(corpus, 64, overflow="error")
    for row in ad.Batches(rows, len(rows))[0]["input_ids"]:
        assert re.fullmatch("(132)+", "".join(str(token) for token in row if token in (1, 2, 3)))


@pytest.mark.parametrize("schema", [None, ad.Text("file.content")])
def test_another_field_is_found_and_columns_are_kept(schema):
    records = [{"file": {"content": CODE, "stars": 7}}]
    noise = fim(rate=1, max_bytes=99, field="file.content")
    corpus = ad.tokenize(records, "bytes", map=noise, schema=schema, columns=["file.stars"])
    assert texts(corpus) == [record["text"] for record in fim(rate=1, max_bytes=99)({"text": CODE})]
    assert list(corpus.column("file.stars")) == [7] * len(corpus)


def test_a_field_that_is_missing_or_that_the_schema_does_not_read_is_refused():
    with pytest.raises(ad.DataError, match=r"no field 'text'; its keys are \['content'"):
        ad.tokenize([{"content": "a"}], "bytes", map=fim())
    both = [{"content": "a", "text": "b"}]
    with pytest.raises(ad.DataError, match="markers in the field 'content', but the schema reads 'text'"):
        ad.tokenize(both, "bytes", map=fim(field="content"))
    with pytest.raises(ad.DataError, match="markers in the field 'content', but the schema reads 'title'"):
        ad.tokenize([{"content": "a", "title": "b"}], "bytes", map=fim(field="content"), schema=ad.Text("title"))
    with pytest.raises(ad.DataError, match=":2: FillInMiddle puts its markers in the field 'content'"):
        ad.tokenize([{"content": "a"}, *both], "bytes", map=[dict, fim(field="content")])
    corpus = ad.tokenize(both, "bytes", map=fim(rate=1, field="content"), schema=ad.Text("content"))
    assert undone(texts(corpus)[0]) == "a"


def test_it_follows_a_cleaning_function_in_python_on_an_executor_and_in_a_config(tmp_path):
    path, noise = write_jsonl(tmp_path / "a.jsonl", [{"text": CODE}]), fim(max_bytes=99)
    expected = [record["text"] for record in noise({"text": CODE.upper()})]

    def clean(record):
        return [{"text": record["text"].upper()}]

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert texts(ad.tokenize(path, "bytes", map=[clean, noise], executor=executor)) == expected
    assert texts(ad.tokenize(path, "bytes", map=lambda record: noise(*clean(record)))) == expected
    (tmp_path / "tidy.py").write_text("def clean(record): return {'text': record['text'].upper()}")
    (tmp_path / "a.yaml").write_text(
        "source: a.jsonl\ntokenizer: bytes\nlayout: {kind: pad, length: 128}\nbatches: {batch_size: 1}\nmap:\n"
        r"- tidy:clean"
        "\n"
        r'- {kind: fill_in_middle, prefix: "\x01", middle: "\x02", suffix: "\x03", max_bytes: 99}'
    )
    assert texts(ad.load_config(tmp_path / "a.yaml").build().rows.corpus) == expected


def test_a_stream_gives_the_same_documents(tmp_path):
    path, noise = write_jsonl(tmp_path / "a.jsonl", [{"text": CODE}]), fim(max_bytes=99)
    expected = texts(ad.tokenize(path, "bytes", map=noise))
    batch = next(iter(ad.Batches(ad.pad(ad.stream(path, "bytes", map=noise), 128), len(expected))))
    assert sorted(bytes(row[row < 256].tolist()).decode() for row in batch["input_ids"]) == sorted(expected)
    with pytest.raises(ad.DataError, match="not always one token"):
        ad.stream(path, "bytes", map=ad.FillInMiddle(*WORDS))


def test_special_tokens_serve_as_markers():
    tokenizer, noise = tokenizer_with(WORDS), ad.FillInMiddle(*WORDS, rate=1)
    (ids,) = documents(ad.tokenize([{"text": CODE}], tokenizer, map=noise))
    assert [token for token in ids if token > 256] == [257, 259, 258]
    assert len(ids) == len(CODE.encode()) + 3


@pytest.mark.parametrize("schema", [None, ad.Text()])
@pytest.mark.parametrize(
    ("marker", "options", "says"),
    [("<X>", {}, "not always one token"), ("@", {}, "not always one token"), ("<P>", {"rstrip": True}, "swallows")],
)
def test_a_bad_marker_is_refused_even_in_a_list_of_functions(marker, options, says, schema):
    noise, tokenizer = ad.FillInMiddle(marker, "<M>", "<S>"), tokenizer_with(WORDS, **options)
    for _ in range(2):  # The first attempt must leave nothing in the cache that the second takes.
        with pytest.raises(ad.DataError, match=says):
            ad.tokenize([{"text": "a"}], tokenizer, map=[dict, noise], schema=schema, on_error="skip")


def tiktoken_with(markers, folder):
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    special = {marker: 256 + number for number, marker in enumerate(markers)}
    encoding = tiktoken.Encoding("tiny", pat_str=r"\w+|\W", mergeable_ranks=ranks, special_tokens=special)
    return encoding, list(special.values()), encoding.decode


def sentencepiece_with(markers, folder):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CODE.splitlines()),
        model_prefix=folder / "tiny",
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=list(markers),
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tiny.model"))
    return model, model.piece_to_id(list(markers)), model.decode


@pytest.mark.parametrize("make", [tiktoken_with, sentencepiece_with])
def test_other_libraries_keep_each_marker_as_one_token_and_lose_no_text(make, tmp_path):
    tokenizer, (prefix, middle, suffix), decode = make(WORDS, tmp_path)
    noise = ad.FillInMiddle(*WORDS, rate=1, max_bytes=99)
    found = documents(ad.tokenize([{"text": CODE}], tokenizer, map=noise))
    assert list(map(decode, found)) == [record["text"] for record in noise({"text": CODE})]
    for ids in found:
        assert [token for token in ids if token in (prefix, middle, suffix)] == [prefix, suffix, middle]
    with pytest.raises(ad.DataError, match="'<X>' is not always one token"):
        ad.tokenize([{"text": CODE}], tokenizer, map=ad.FillInMiddle("<X>", "<M>", "<S>"))


@pytest.mark.parametrize(
    ("record", "field"), [(["x", "abc"], 1), ({"a": ["x", "abc"]}, "a.1"), ({"a.b": "abc"}, "a.b")]
)
def test_the_field_may_be_a_column_or_a_path(record, field):
    (result,) = fim(rate=1, field=field)(record)
    assert result["text"] == fim(rate=1)({"text": "abc"})[0]["text"]
    assert repr(result).count(repr(result["text"])) == 2
    assert "'abc'" in repr(record)


@pytest.mark.parametrize(("text", "says"), [(None, "is None, not text"), ("a\ud800", "half of a surrogate pair")])
def test_what_is_not_text_is_a_bad_record(text, says, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + json.dumps({"text": text}))
    with pytest.raises(ad.DataError, match=f"a.jsonl:2: .*{says}"):
        ad.tokenize(tmp_path / "a.jsonl", "bytes", map=fim())


def test_a_text_that_spells_a_marker_is_a_bad_record(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b\x02"}])
    with pytest.raises(ad.DataError, match=r"a.jsonl:2: the text spells '\\x02'"):
        ad.tokenize(path, "bytes", map=fim())
    corpus = ad.tokenize(path, "bytes", map=fim(), on_error="skip")
    assert (len(corpus), [record.line for record in corpus.skipped]) == (1, [2])


def test_a_changed_setting_counts_under_the_same_map_version():
    for rate in (0, 1):
        corpus = ad.tokenize([{"text": "abc"}], "bytes", map=fim(rate=rate), map_version=1)
        assert corpus.num_tokens == 3 + 3 * rate


@pytest.mark.parametrize("bad", [{"rate": 2}, {"spm_rate": -1}, {"seed": 0.5}, {"max_bytes": 3}, {"field": None}])
def test_a_bad_setting_is_refused(bad):
    with pytest.raises(ad.DataError, match=f"^{next(iter(bad))} is"):
        fim(**bad)
