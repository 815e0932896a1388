"""Streams in configs and on the command line."""

import json
from itertools import islice
from pathlib import Path

import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import assert_same, write_jsonl

BASE = "tokenizer: bytes\ncache_dir: cache\nlayout: {kind: pad, length: 32}\nbatches: {batch_size: 4}\n"
STREAM = "source: web\nstream: {seed: 3, era_bytes: 1e3}\n"


@pytest.fixture(autouse=True)
def in_a_folder_of_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web").mkdir()
    for shard in range(3):
        records = [{"text": f"{shard}.jsonl:{line}"} for line in range(1, 61)]
        write_jsonl(tmp_path / "web" / f"{shard}.jsonl", records)
    write_jsonl(tmp_path / "held.jsonl", [{"text": f"held {at}"} for at in range(8)])


def load(text):
    Path("config.yaml").write_text(BASE + text)
    return ad.load_config("config.yaml")


def streamed_rows():
    return ad.pad(ad.stream("web", "bytes", seed=3, era_bytes=1000), 32)


def report(*arguments):
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout)


def eras_built():
    return sorted(path.name for path in Path("cache").glob("stream-*/era-*"))


def test_a_config_gives_the_batches_of_the_same_calls():
    assert_same(load(STREAM).build(), ad.Batches(streamed_rows(), 4))


def test_a_mixture_has_streams_beside_a_store_and_a_source_that_is_tokenized_whole():
    held = ad.tokenize("held.jsonl", "bytes")
    held.save("store")
    sources = "{web: {}, kept: {corpus: store}, whole: {source: held.jsonl, stream: false, unique: true}}"
    config = load(STREAM + f"mix: {{sources: {sources}, weights: {{web: 6, kept: 1, whole: 1}}}}")
    rows = {"web": streamed_rows(), "kept": ad.pad(held, 32), "whole": ad.pad(held, 32)}
    found, expected = config.build(), ad.Batches(ad.mix(rows, weights={"web": 6, "kept": 1, "whole": 1}), 4)
    assert_same(islice(found, 60), islice(expected, 60))
    assert_same(config.build(source="web"), ad.Batches(rows["web"], 4))


def test_validation_data_is_tokenized_whole():
    assert len(load(STREAM + "validation: {source: held.jsonl}").build("validation")) == 2


@pytest.mark.parametrize(
    "key", ["select: {stop: 5}", "unique: true", "chunk: 8", "splits: {train: 0.5, validation: 0.5}", "shuffle: 0"]
)
def test_a_key_that_needs_the_whole_corpus_says_so(key):
    with pytest.raises(ad.DataError, match=rf"config.yaml: {key.partition(':')[0]} needs the whole corpus.*tokenize"):
        load(STREAM + key).build()
    assert len(load(f"source: web\nstream: false\n{key}").build())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stream: web", r":5: stream is 'web'.*under source"),
        ("source: web\nstream: {era_byte: 5}", r":6: stream has no key 'era_byte'.*era_bytes"),
        ("source: web\nstream: true\nera_bytes: 5", r":7: era_bytes belongs under stream"),
        ("stream: true\nconcat: [{source: web}]", "concat needs the whole corpus"),
        ("stream: true\ncorpus: store", "a corpus has its tokens already"),
    ],
)
def test_a_misplaced_key_is_named(text, message):
    with pytest.raises(ad.DataError, match=message):
        load(text).build()


def test_inspect_builds_only_the_era_that_it_shows():
    load(STREAM)
    found = report("inspect", "config.yaml", "--num-samples", "2")
    assert eras_built() == ["era-0"]
    assert (found["sources"][0]["era"], found["steps"], found["summary"]["rows"]) == (0, "unknown", 8)


def test_inspect_traces_every_row_to_its_file_and_line_and_stops_at_the_end():
    load(STREAM)
    found = report("inspect", "config.yaml", "--num-samples", "99", "--max-rows", "4", "--html", "page.html")
    rows = [row for step in found["batches"] for row in step["first_rows"]]
    assert len({row["segments"][0]["origin"] for row in rows}) == 180
    for row in rows:
        assert Path(row["segments"][0]["origin"]).name == bytes(at for at in row["input_ids"] if at < 256).decode()
    assert "eras, whose era" in Path("page.html").read_text()


def test_inspect_names_a_stream_that_a_step_does_not_draw_from():
    weights = "{0: {held: 1}, 100: {held: 1, web: 1}}"
    load(STREAM + f"mix: {{sources: {{web: {{}}, held: {{source: held.jsonl, stream: false}}}}, weights: {weights}}}")
    shown = CliRunner().invoke(app, ["inspect", "config.yaml", "--num-samples", "2"], catch_exceptions=False).stdout
    assert "which has no row in the last step shown" in shown
    assert "8 rows (1.00 epochs) drawn" in shown
    assert eras_built() == []


def test_stats_describes_the_first_era_and_says_so():
    options = ("web", "--tokenizer", "bytes", "--cache-dir", "cache", "--stream", "--set", "stream.era_bytes=1000")
    (source,) = report("stats", *options)["sources"]
    assert eras_built() == ["era-0"]
    assert source["era"] == 0
    assert 0 < source["documents"] < 60
    assert f"a stream of {source['eras']} eras, whose era 0 has" in CliRunner().invoke(app, ["stats", *options]).stdout


def test_prepare_says_why_it_takes_no_stream():
    with pytest.raises(ad.DataError, match="a stream needs no preparing"):
        report("prepare", "web", "--tokenizer", "bytes", "--set", "stream=true")


def test_a_validation_mixture_refuses_a_stream_and_its_remedy_works():
    mixture = STREAM + "mix: {sources: {web: {validation: {source: held.jsonl, stream: %s}}}, weights: {web: 1}}"
    with pytest.raises(ad.DataError, match=r"needs the whole of 'web'.*Set stream to false under validation"):
        load(mixture % "true").build("validation")
    assert len(load(mixture % "false").build("validation")) == 2


def test_training_a_tokenizer_on_all_of_a_stream_is_told(recwarn):
    config = BASE.replace("bytes", "{train: {vocab_size: 300%s}}") + STREAM
    for more, is_told in ((", limit: 50", False), ("", True)):
        Path("config.yaml").write_text(config % more)
        ad.load_config("config.yaml").build()
        assert any("trains on all of the source" in str(warning.message) for warning in recwarn) == is_told
