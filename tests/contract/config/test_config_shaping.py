"""Configs and options that shape a corpus, and validation for each source of a mixture."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import assert_same, documents, texts, write_jsonl

BASE = "tokenizer: bytes\nlayout: {kind: pad, length: 32}\nbatches: {batch_size: 4}\n"
RECORDS = [
    {"text": "abcdefg"[at % 7] * (at % 5 + 1), "score": at % 4, "lang": ["en", "fr"][at % 2]} for at in range(60)
]
TEXTS = [record["text"] for record in RECORDS]


@pytest.fixture(autouse=True)
def in_a_folder_of_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    for name in ("web", "code"):
        (tmp_path / name).mkdir()
        for split, count in (("train", 9), ("test", 3)):
            write_jsonl(tmp_path / name / f"{split}.jsonl", [{"text": f"{name} {split} {at}"} for at in range(count)])


def load(text):
    with open("config.yaml", "w") as file:
        file.write((BASE.partition("\n")[2] if "tokenizer" in text else BASE) + text)
    return ad.load_config("config.yaml")


def texts_of(text, *arguments):
    return texts(load(text).build(*arguments).rows.corpus)


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("[7, 0, -1]", [TEXTS[7], TEXTS[0], TEXTS[-1]]),
        ("{start: 3, stop: 20, step: 4}", TEXTS[3:20:4]),
        ("{min_length: 2, max_length: 3}", [text for text in TEXTS if len(text) in (2, 3)]),
        ("{stop: 3, min_length: 5}", [text for text in TEXTS if len(text) == 5][:3]),
        ("{where: [[score, '>=', 2], [lang, '==', en]]}", TEXTS[2::4]),
        ("{where: [[score, not in, [0, 1]], [lang, in, [fr, de]]]}", TEXTS[3::4]),
    ],
)
def test_select_takes_indices_a_range_or_conditions(select, expected):
    assert texts_of(f"source: a.jsonl\ncolumns: [score, lang]\nselect: {select}") == expected


def test_a_preference_passes_only_if_both_sides_do(tmp_path):
    write_jsonl(tmp_path / "p.jsonl", [{"prompt": "p", "chosen": "cc", "rejected": text} for text in ("r", "rr")])
    assert texts_of("source: p.jsonl\nselect: {min_length: 3}") == ["pcc", "prr"]


def test_views_apply_in_one_order_however_they_are_written():
    keys = "shuffle: 5\nsplit_seed: 2\nsplit_by: record\nsplits: {train: 3, validation: 1}\nchunk: 3\nunique: true\n"
    config = load(keys + "select: {start: 10}\nsource: a.jsonl")
    chunks = ad.tokenize("a.jsonl", "bytes")[10:].unique().chunk(3)
    views = chunks.split({"train": 3, "validation": 1}, by="record", seed=2)
    assert_same(config.build(), ad.Batches(ad.pad(views["train"].shuffle(5), 32), 4))
    assert documents(config.build("validation").rows.corpus) == documents(views["validation"].shuffle(5))


def test_concat_shapes_each_item_and_then_the_whole():
    ad.tokenize("web/test.jsonl", "bytes").save("store")
    text = "concat: [{source: a.jsonl, select: [1, 1, 2]}, {corpus: [store, store]}]\nunique: true\nselect: {start: 1}"
    assert texts_of(text) == [TEXTS[1], TEXTS[2], "web test 0", "web test 1", "web test 2"]


def test_validation_of_a_concat_takes_its_split_of_each_item():
    text = "concat: [{source: web, split: train, limit: 1}, {source: code, split: train}]\nvalidation: {split: test}"
    assert texts_of(text, "validation") == [f"{name} test {at}" for name in ("web", "code") for at in range(3)]


def test_token_files_are_decoded_by_their_own_tokenizer_key():
    np.save("ids.npy", np.array(list(b"hello"), np.uint16))
    assert texts_of("corpus: {path: ids.npy, tokenizer: bytes}") == ["hello"]


@pytest.mark.parametrize(
    "text",
    [
        "mix: {sources: {web: {source: web}, code: {source: code}}}\nsplit: train\nvalidation: {split: test}",
        """mix:
          by: tokens
          sources:
            web: {source: web/train.jsonl, select: {stop: 2}, validation: {source: web/test.jsonl}}
            code: {source: code, split: train, validation: {split: test}}
            other: {source: a.jsonl}""",
    ],
)
def test_validation_keeps_a_mixtures_sources_apart(text):
    config = load(text)
    whole = config.build("validation")
    assert whole.rows.names == ["code", "web"]
    traces = [trace for step in range(len(whole)) for trace in whole.explain(step)]
    assert len(traces) == 6
    assert all(trace.origin.path.endswith(f"{trace.source}/test.jsonl") for trace in traces)
    for name in whole.rows.names:
        rows = ad.pad(ad.tokenize(f"{name}/test.jsonl", "bytes"), 32)
        assert_same(config.build("validation", source=name), ad.Batches(rows, 4, shuffle=False))
    with pytest.raises(ad.DataError, match="no source 'other'. Pass source= as one of 'code', 'web'"):
        config.build("validation", source="other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: a.jsonl\nselect: {minlength: 3}", ":5: select has no key 'minlength'. Did you mean 'min_length'"),
        ("source: a.jsonl\nselect: {where: [[score, in, 3]]}", ":5: where has 'in' with 3"),
        ("source: a.jsonl\nselect: {min_length: 99}", "keep none of 60 documents"),
        ("source: a.jsonl\nselect: {start: 60}", "holds none of 60 documents"),
        ("source: a.jsonl\nselect: [60]", "select has 60, but there are 60 documents"),
        ("source: a.jsonl\ncolumns: [lang]\nselect: {where: [[lang, '>', 3]]}", "put the value in quotes"),
        ("source: a.jsonl\nsplits: {train: 1, by: content}", ":5: .*Write split_by: content"),
        ("source: a.jsonl\nconcat: [{source: web}]", ":5: source and concat both"),
        ("concat: [a.jsonl]", ":4: .*each item names its data"),
        ("mix: {sources: {a: {corpus: store}}}\nvalidation: {split: test}", "would give its training data"),
        ("mix: {sources: {a: {source: a, validation: {source: b}}}}\nvalidation: {source: c}", "Keep one way"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ad.DataError, match=message):
        load(text).build("validation" if "validation" in text else "train")


def test_options_make_a_view_that_prepare_saves():
    view = ["a.jsonl", "--tokenizer", "bytes", "--min-length", "2", "--max-length", "4", "--unique"]
    expected = [text for text in dict.fromkeys(TEXTS) if 2 <= len(text) <= 4]
    invoke("prepare", *view, "--shuffle", "1", "--out", "store")
    saved = texts(ad.open_corpus("store"))
    assert saved != expected
    assert sorted(saved) == sorted(expected)
    for command in ("stats", "inspect"):
        assert json.loads(invoke(command, *view, "--json"))["sources"][0]["documents"] == len(expected)
    with pytest.raises(ad.DataError, match="Pass --out"):
        invoke("prepare", *view)


@pytest.mark.parametrize("data", ["source: a.jsonl\nmap: cl:tidy", "concat: [{source: a.jsonl, map: 'cl:tidy'}]"])
def test_inspect_names_the_function_of_map(tmp_path, data):
    (tmp_path / "cl.py").write_text("def tidy(record):\n    return record\n")
    (tmp_path / "mapped.yaml").write_text(BASE + data)
    assert '"tidy"' in invoke("inspect", "mapped.yaml")
    assert "<function" not in invoke("inspect", "mapped.yaml", "--json")
    invoke("inspect", "mapped.yaml", "--html", "page.html")
    assert "tidy" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("command", ["stats", "inspect"])
def test_columns_and_dropped_records_are_shown(command):
    def english(record):
        return record if record["lang"] == "en" else None

    ad.tokenize("a.jsonl", "bytes", columns=["score", "lang"], filters=[("score", ">", 0)], map=english).save("store")
    source = json.loads(invoke(command, "store", "--json"))["sources"][0]
    assert source["columns"] == {"score": "integer", "lang": "text"}
    assert source["dropped_records"] == {"filters": 15, "map": 30}
    assert "15 records dropped by filters" in invoke(command, "store")
