"""Each refusal's remedies can be pasted into a config, or onto the command line."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import GPT2, SMOL, T5, cli, hub, write_jsonl

PAIR = {"prompt": "2+2=", "completion": "4"}
LETTERS = [{"text": f"abcdefgh{at}", "site": at % 5} for at in range(9)]
SPLITS = {"splits": {"train": 1, "validation": 1}}
OPTION = r"--schema (?:'[^']*'|\w+)|--set [\w.]+=(?:'[^']*'|\w+)"
KEY = r"""(?:[Pp]ass|or|fields:) (\w+: (?:\{(?:"[^"]*"|[^}"])*\}|\[+[^\]]*\]+|\w+))"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first_row(in_config, tokenizer, settings, remedy=""):
    """The text and the ids of the first row that `inspect` shows."""
    if in_config:
        rows = {"layout": {"kind": "pad", "length": 64}, "batches": {"batch_size": 1, "shuffle": False}}
        config = {"source": "x.jsonl", "tokenizer": tokenizer, **rows, **settings}
        Path("config.yaml").write_text(f"{yaml.safe_dump(config)}{remedy}")
        arguments = ["config.yaml"]
    else:
        arguments = ["x.jsonl", "--tokenizer", tokenizer, "--layout=pad", "--length=64", "--set=batches.shuffle=false"]
        arguments += [f"--set={key}={json.dumps(value)}" for key, value in settings.items()] + shlex.split(remedy)
    result = CliRunner().invoke(app, ["inspect", *arguments, "--max-display=64", "--json"], catch_exceptions=False)
    row = json.loads(result.stdout)["batches"][0]["first_rows"][0]
    return row["text"], row["input_ids"]


@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize(
    ("records", "model", "settings", "starts"),
    [
        ([{"context": "Bob is 7.", "question": "Age?", "answer": "7"}], None, {}, ["Bob is 7.\n\nAge?7", "Age?7"]),
        ([PAIR], SMOL, {}, ["<|im_start|>system", "2+2=4"]),
        ([{**PAIR, "completion": "5", "label": False}, {**PAIR, "label": True}], None, {}, ["2+2=4", "2+2=5"]),
        ([{"text": "a<|endoftext|>b"}], GPT2, {}, [[64, 50256, 65], [64, 27, 91]]),
        ([{"text": "吾輩は猫である"}], T5, {}, [[3, 2]]),
        (LETTERS, None, {"chunk": 4, **SPLITS}, ["", ""]),
    ],
)
def test_each_remedy_works_as_it_is_spelled(in_config, records, model, settings, starts):
    write_jsonl(Path("x.jsonl"), records)
    tokenizer = hub(model) if model else "bytes"
    with pytest.raises(ad.DataError) as refusal:
        first_row(in_config, tokenizer, settings)
    remedies = re.findall(KEY if in_config else OPTION, str(refusal.value))
    for remedy, start in zip(remedies, starts, strict=True):
        text, ids = first_row(in_config, tokenizer, settings, remedy)
        assert (text if isinstance(start, str) else ids)[: len(start)] == start
    assert "ad." not in str(refusal.value).replace("bad.", "")


def test_the_keys_of_a_schema_and_of_a_split_mean_what_their_arguments_do():
    write_jsonl(
        Path("x.jsonl"), [{"prompt": f"<|endoftext|>un{at}", "completion": "1", "site": at % 5} for at in range(20)]
    )
    Path("config.yaml").write_text(
        f"source: x.jsonl\ntokenizer: {hub(GPT2)}\ncolumns: [site]\nmax_unknown: 0\n"
        "schema: {kind: pair, joined: true, allow_special: ['<|endoftext|>']}\n"
        "splits: {train: 1, validation: 1}\nsplit_by: site\nlayout: {kind: pad, length: 16}\nbatches: {batch_size: 2}"
    )
    schema = ad.Pair(joined=True, allow_special=["<|endoftext|>"])
    whole = ad.tokenize("x.jsonl", GPT2, schema=schema, columns=["site"])
    expected = whole.split(SPLITS["splits"], by="site")["train"]
    found = ad.load_config("config.yaml").build().rows.corpus
    assert [ids.tolist() for ids in found] == [ids.tolist() for ids in expected]
    assert found[0][0] == 50256


def test_dots_reach_into_a_section_of_a_section():
    write_jsonl(Path("x.jsonl"), LETTERS)
    options = ["--set=splits={train: 1, validation: 1}", "--split=validation", "--set=validation.batches.batch_size=1"]
    shown = CliRunner().invoke(app, ["inspect", "x.jsonl", "--tokenizer=bytes", *options, "--json"]).stdout
    assert json.loads(shown)["batches"][0]["fields"][0]["shape"] == [1, 512]


def test_errors_about_a_config_or_a_target_hold_no_password():
    Path("config.yaml").write_text("source: 'https://bob:hunter2@127.0.0.1/a.jsonl'")
    assert "hunter2" not in repr(ad.load_config("config.yaml"))
    Path("config.yaml").write_text("source: {url: 'https://bob:hunter2@127.0.0.1/a.jsonl'}")
    with pytest.raises(ad.DataError, match="source is") as refusal:
        ad.load_config("config.yaml")
    printed = cli("stats", "https://bob:hunter2@127.0.0.1/a.json", "--limit=1", check=False).stderr
    assert "is read as a config" in printed and "hunter2" not in printed + str(refusal.value)
