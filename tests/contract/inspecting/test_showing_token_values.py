"""A token's values in the reports of documents and steps."""

import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import write_jsonl

# A token's `gain` is its id / 4, and its `top` counts up from its id.
RECORDS = [
    {"input_ids": ids, "gain": [one / 4 for one in ids], "top": [list(range(one, one + 6)) for one in ids]}
    for ids in ([97, 98, 99], [100, 101])
]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def store(tmp_path, cache):
    source = write_jsonl(tmp_path / "rollouts.jsonl", RECORDS)
    columns = ["--token-column", "gain", "--token-column", "top"]
    invoke("prepare", source, "--tokenizer", "bytes", *columns, "--out", tmp_path / "store")
    return tmp_path / "store"


def test_token_columns_are_listed_with_their_types(store):
    assert "columns: gain (float32 for each token), top (int64[6] for each token)" in invoke("stats", store)


def test_a_document_shows_the_values_of_the_tokens_that_it_shows(store, tmp_path):
    command = ["inspect", store, "--document", 0, "--first-token", 1]
    text = invoke(*command, "--html", tmp_path / "page.html")
    assert "  values  gain: 24.5 24.75\n  values  top: [98 99 100 101 ...] [99 100 101 102 ...]\n" in text
    assert "id 99, token 2, learned, gain 24.75, top [99 100 101 102 ...]" in (tmp_path / "page.html").read_text()
    assert re.search(r'2 +99 +learned +"c" +24.75 +\[99 100', invoke(*command, "--sft"))
    (document,) = json.loads(invoke(*command, "--json"))["documents"]
    assert document["shown"][0]["values"] == {name: RECORDS[0][name][1:] for name in ("gain", "top")}


def test_a_document_shows_the_value_for_its_eos_and_spells_out_a_hostile_name(capsys):
    corpus = ad.Corpus.from_tokens([[5], [6, 7]]).with_token_column("a\x1b", np.arange(5, dtype=np.float16))
    corpus.show(1)
    text = capsys.readouterr().out
    assert "a\\x1b has a value for each token, and 4 for an added EOS" in text and "a\\x1b: 2 3\n" in text


def test_a_step_shows_each_value_at_its_own_token(store, tmp_path):
    command = ["inspect", store, "--length", 8, "--batch-size", 1, "--extras", "gain,top,target_index"]
    (row,) = json.loads(invoke(*command, "--json"))["batches"][0]["first_rows"]
    assert row["labels"] == [-100, 98, 99, 256, -100, 101, 256, -100]
    assert row["values"]["gain"] == [0, 24.5, 24.75, 0, 0, 25.25, 0, 0]
    assert row["values"]["target_index"] == [-1, 1, 2, 3, -1, 5, 6, -1]
    assert row["values"]["top"][5] == RECORDS[1]["top"][1]
    assert "values  gain: 0 24.5 24.75 0 0 25.25 0 0\n" in invoke(*command, "--html", tmp_path / "page.html")
    assert re.search(r"id 101, [^>]*gain 25.25, top \[101 102", (tmp_path / "page.html").read_text())
    assert re.search(r'"e" +25.25 +\[101 102 103 104 ...\] +5\n', invoke(*command, "--sft"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"format": "transformers", "accumulate": 2}, "0 24.5 24.75 0"),
        ({"format": "conditional_flat"}, "24.25 24.5 24.75 0"),
        ({"transform": ad.MaskedLM(259, 260)}, "24.25 24.5 24.75 0"),
    ],
)
def test_values_stay_at_their_tokens_whatever_the_model_predicts(store, options, expected, capsys):
    ad.Batches(ad.pad(ad.open_corpus(store), 4), 2, shuffle=False, extras=["gain", "top"], **options).show(0)
    assert f"values  gain: {expected}\n" in capsys.readouterr().out


def test_the_classes_of_tokens_are_not_taken_for_ids(capsys):
    corpus = ad.Corpus.from_tokens([[5, 6]], eos=2).with_token_column("labels", np.array([3, 4, 0]))
    ad.Batches(ad.pad(corpus, 4), 1, format="classification").show(0)
    text = capsys.readouterr().out
    assert "values  labels: 3 4 -100 -100\n" in text and "predict" not in text
