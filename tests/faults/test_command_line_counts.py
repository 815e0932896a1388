"""`stats` counts all that is left out, and no command overwrites a file that it didn't make."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import MARKERS, chat, cli, write_jsonl

DATA = ("x.jsonl", "--tokenizer", "bytes")


@pytest.fixture(autouse=True)
def in_a_folder_of_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "x.jsonl", [{"text": "one"}, {"text": "two"}])


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


def notes(*arguments):
    (source,) = json.loads(invoke("stats", *arguments, "--json"))["sources"]
    return {note["cause"]: (note["count"], note["first"] and Path(note["first"]).name) for note in source["notes"]}


@pytest.mark.parametrize("more", [(), ("--document", "0")])
@pytest.mark.parametrize("name", ["x.jsonl", "mine.html"])
def test_inspect_overwrites_no_file_but_its_own_page(name, more):
    Path("mine.html").write_text("<!doctype html>\n<title>Mine</title>")
    before = Path(name).read_bytes()
    with pytest.raises(ad.DataError, match="no page that inspect wrote.*another --html"):
        invoke("inspect", *DATA, "--html", name, *more)
    assert Path(name).read_bytes() == before
    for document, absent in (("0", "Document 1"), ("1", "Document 0")):
        invoke("inspect", *DATA, "--html", "page.html", "--document", document)
        page = Path("page.html").read_text("utf-8")
        assert f"Document {document}" in page and absent not in page


def test_stats_counts_each_stage_of_a_config_with_its_first_line():
    kept = ["aaa", "bbb", "aaa", "c", "ddd", "eee", "f" * 20, "ggg"]
    records = [{"text": "low", "score": 0}] * 2 + [{"text": text, "score": 1} for text in ["spam", *kept]]
    Path("x.jsonl").write_text(write_jsonl(Path("x.jsonl"), records).read_text() + "{broken\n")
    Path("cleaning.py").write_text("def clean(record):\n    return None if record['text'] == 'spam' else record\n")
    Path("config.yaml").write_text(
        "{source: x.jsonl, tokenizer: bytes, on_error: skip, filters: [[score, '>', 0]], map: 'cleaning:clean', "
        "select: {min_length: 2}, unique: true, layout: {kind: pad, length: 8, overflow: drop}, "
        "batches: {batch_size: 3, last: drop}}"
    )
    assert notes("config.yaml") == {
        "filters": (2, "x.jsonl:1"),
        "map": (1, "x.jsonl:3"),
        "on_error": (1, "x.jsonl:12"),
        "select": (1, None),
        "unique": (1, None),
        "too_long": (1, "x.jsonl:10"),
    }
    assert json.loads(invoke("stats", "config.yaml", "--json"))["run"]["last"]["rows"] == 2
    shown = invoke("stats", "config.yaml")
    for line in (
        "filters: 2 records, first at x.jsonl:1",
        "unique: 3 tokens in 1 document",
        "last batch leaves out 2 rows",
    ):
        assert line in shown


def test_a_saved_store_keeps_what_its_schema_and_its_reader_left_out():
    write_jsonl(Path("x.jsonl"), [chat("q", "a"), chat("unanswered"), chat("q", "b"), chat("nor this")])
    ad.tokenize("x.jsonl", "bytes", schema=ad.Chat(template=MARKERS), on_error="skip").save("store")
    assert list(notes("store").values()) == [(2, "x.jsonl:2")]
    Path("titled.csv").write_text("Notes\n\nid,text\n" + "".join(f"{at},line {at}\n" for at in range(9)))
    assert notes("titled.csv", "--tokenizer", "bytes") == {"not a record": (1, "titled.csv:1")}


def test_stats_and_dropped_count_the_records_that_say_not_to_learn_them():
    pairs = [{"prompt": "a", "completion": "b", "weight": weight} for weight in (1, 0, 0)]
    write_jsonl(Path("x.jsonl"), [*pairs, {"prompt": "total", "completion": "", "weight": 1}])
    assert sorted(notes(*DATA).values()) == [(1, "x.jsonl:4"), (2, "x.jsonl:2")]
    shown = invoke("inspect", *DATA, "--dropped")
    assert "2 records left out" in shown and "x.jsonl:4" in shown and "Nothing is lost" not in shown


def test_stats_counts_what_a_streams_first_era_left_out():
    assert notes(*DATA, "--stream", "--filter", "text == one") == {"filters": (1, "x.jsonl:2")}


def test_stats_describes_data_whose_batches_are_refused_and_says_why():
    Path("config.yaml").write_text(
        "{source: x.jsonl, tokenizer: bytes, layout: {kind: pad, length: 2, overflow: error}, batches: {batch_size: 1}}"
    )
    done = cli("stats", "config.yaml", check=False)
    assert "2 documents" in done.stdout and "No likely mistakes" not in done.stdout
    assert done.returncode == 1 and done.stderr.startswith("error: The batches can't be built")


def test_find_says_which_sources_it_could_not_search():
    Path("config.yaml").write_text(
        "{source: x.jsonl, tokenizer: bytes, layout: {kind: pad, length: 8}, batches: {batch_size: 2}, "
        "mix: {sources: {a: {}, b: {stream: true}}, weights: {a: 1, b: 1}}}"
    )
    assert "train, source b: not searched" in invoke("inspect", "config.yaml", "--find", "one")
