"""`map=`: what it is given, what becomes of its results, and that the cache never serves old ones."""

import json
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import MARKERS, chat, texts

RECORDS = [{"body": f"the record number {number}", "n": number} for number in range(40)]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return path


@pytest.fixture
def build(source, tmp_path):
    return lambda function, data=source, **options: ad.tokenize(
        data, "bytes", map=function, **{"cache_dir": tmp_path / "cache", **options}
    )


def body(record):
    return {"text": record["body"]}


def test_an_edit_to_the_function_or_to_one_that_it_calls_gives_fresh_tokens(build):
    code = "def tidy(text): return text.upper()\ndef clean(record): return {'text': tidy(record['body'][:10])}"
    found = []
    for edited in (code, code.replace("upper", "title"), code.replace(":10", ":3")):
        module = {}
        exec(edited, module)
        found.append(texts(build(module["clean"]))[0])
    assert found == ["THE RECORD", "The Record", "THE"]


def test_a_function_that_changes_between_runs_does_not_poison_the_cache(build, tmp_path):
    def constant(text):
        return lambda record: {"text": text}

    def changing(record):
        with open(tmp_path / "calls", "a") as calls:  # Outside the function, where no copy of it can reach.
            calls.write(".")
            return {"text": "b" if calls.tell() <= 40 else "c"}

    build(constant("a"))
    assert set(texts(build(changing, schema=ad.Text()))) == {"c"}
    for text in "bca":
        assert set(texts(build(constant(text)))) == {text}


@pytest.mark.parametrize("line", [1, 8])
def test_an_exception_names_its_line_and_keeps_its_traceback(build, line):
    def divide(record):
        return {"text": str(1 / (record["n"] + 1 - line))}

    with pytest.raises(ad.DataError, match=f"a.jsonl:{line}: map raised ZeroDivisionError") as raised:
        build(divide)
    assert "in divide" in "".join(traceback.format_exception(raised.value))
    assert [skipped.line for skipped in build(divide, on_error="skip").skipped] == [line]


@pytest.mark.parametrize(
    ("function", "options", "says"),
    [
        (lambda record: record["body"], {}, "a.jsonl:1: map gave 'the record number 0'"),
        (lambda record: None, {}, "Check that map returns"),
        (lambda record: None, {"schema": ad.Text()}, "Check that map returns"),
        ("body", {}, "Pass a function"),
        (None, {"map_version": 1}, "there is no map"),
    ],
)
def test_misuse_is_explained(build, function, options, says):
    with pytest.raises(ad.DataError, match=says):
        build(function, **options)


def test_the_schema_is_that_of_the_results(build, tmp_path):
    schema = ad.Chat(template=MARKERS)
    expected = ad.tokenize([chat(one["body"], "yes") for one in RECORDS], "bytes", schema=schema, cache_dir=tmp_path)
    assert texts(build(lambda record: chat(record["body"], "yes"), schema=schema)) == texts(expected)
    assert build(lambda record: {"input_ids": np.arange(3) + record["n"]}, RECORDS)[2].tolist() == [2, 3, 4]


def test_the_function_sees_every_column_of_a_table(build, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["a"], "title": ["b"]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("text,title\na,b\n")
    for name in ("a.parquet", "a.csv"):
        assert texts(build(lambda row: {"text": row["title"] + row["text"]}, tmp_path / name)) == ["ba"]


def test_a_large_text_file_is_one_string(build, tmp_path):
    (path := tmp_path / "a.txt").write_text("line\n" * 500_000)
    assert texts(build(lambda record: {"text": str(len(record["text"]))}, path)) == ["2500000"]
    with pytest.raises(ad.DataError, match="raise max_record_bytes"):
        build(dict, path, max_record_bytes=2_000_000)


def test_a_remote_cache_is_never_stale(build, tmp_path):
    for ending in "aba":
        corpus = build(lambda record, ending=ending: {"text": ending}, cache_dir=f"memory://{tmp_path.name}")
        assert texts(corpus)[0] == ending


def test_a_closure_runs_in_a_process_pool(build):
    ending = "!"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for _ in range(2):
            corpus = build(lambda record: {"text": record["body"] + ending}, executor=pool)
            assert texts(corpus) == [record["body"] + "!" for record in RECORDS]
        with pytest.raises(ad.DataError, match=r"a\.jsonl:6") as raised:
            build(lambda record: {"text": str(1 / (record["n"] - 5))}, executor=pool)
    assert "in <lambda>" in "".join(traceback.format_exception(raised.value))


def test_configs_and_the_command_line_name_a_function(source, tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text(
        "{source: a.jsonl, tokenizer: bytes, cache_dir: cache, map: 'cleaning:clean',"
        " layout: {kind: pad, length: 4}, batches: {batch_size: 1}}"
    )
    for letter in "ab":
        (tmp_path / "cleaning.py").write_text(f"def clean(record):\n    return {{'text': '{letter}'}}\n")
        assert ord(letter) in ad.load_config(config).build()[0]["input_ids"]
    monkeypatch.chdir(tmp_path)
    command = ["prepare", "a.jsonl", "--tokenizer", "bytes", "--cache-dir", "cache", "--json", "--map"]
    assert json.loads(CliRunner().invoke(app, [*command, "cleaning:clean"]).stdout)["tokens"] == 40
    assert "Did you mean 'clean'" in str(CliRunner().invoke(app, [*command, "cleaning:claen"]).exception)
    assert "is not in" in str(CliRunner().invoke(app, [*command, "absent:clean"]).exception)


@pytest.mark.parametrize("version", [None, 1])
def test_columns_are_read_from_each_result(build, version):
    def both_signs(record):
        return [{"text": "a", "value": sign * np.int64(record["n"])} for sign in (1, -1)]

    for _ in ("built", "found in the cache"):
        corpus = build(both_signs, columns=["value"], map_version=version)
        assert corpus.column("value").tolist() == [sign * number for number in range(40) for sign in (1, -1)]


def test_a_damaged_store_is_built_again(build):
    corpus = build(body)
    next(Path(corpus.path).glob("*.tokens")).write_bytes(b"spoiled")
    with pytest.warns(ad.DataWarning, match="damaged"):
        assert texts(build(body)) == [record["body"] for record in RECORDS]


def test_a_maps_check_sees_the_schema_once_and_may_name_a_replacement():
    seen = []

    class Replaced:
        def check(self, facts):
            seen.append((facts.fields, facts.reads("Text"), facts.reads("title")))
            return lambda record: {"text": record["text"].upper()}

        def __call__(self, record):
            return record

    corpus = ad.tokenize([{"text": "a"}, {"text": "b"}], "bytes", map=[dict, Replaced()])
    assert [corpus.decode(ids) for ids in corpus] == ["A", "B"]
    assert seen == [(("text",), True, False)]


def test_a_map_calls_a_record_bad_in_its_own_words():
    def no_b(record):
        if record["text"] == "b":
            raise ad.DataError("this is a b. Remove it.")
        return record

    records = [{"text": "a"}, {"text": "b"}]
    with pytest.raises(ad.DataError, match=r":2: this is a b\. Remove it\."):
        ad.tokenize(records, "bytes", map=no_b)
    corpus = ad.tokenize(records, "bytes", map=no_b, on_error="skip")
    assert (texts(corpus), corpus.skipped) == (["a"], [("<records>", 2, "this is a b. Remove it.")])
