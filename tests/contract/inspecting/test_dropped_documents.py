"""`inspect --dropped`, against what an epoch's batches hold."""

import json
import re
import shlex
import warnings

import pytest
import yaml
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import MARKERS, chat, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::agnostic_data.DataWarning")


def listed(source):
    return [(cause["cause"], entry) for cause in source["causes"] for entry in cause["listed"]]


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *map(str, arguments), "--dropped"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def pair(prompt, response):
    return {"prompt": prompt, "completion": response}


def preference(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize(
    ("record", "layout", "causes"),
    [
        (pair("abcd", "0123456789"), "overflow=drop", [("too_long", "abcd0123456789")]),
        (pair("abcd", "0123456789"), "overflow=truncate", [("truncated", "6789")]),
        (pair("abcd", "012345"), "overflow=truncate", [("truncated", "")]),
        (pair("abcdefghijkl", "0"), "overflow=truncate", [("no_target_left", "abcdefghijkl0")]),
        (pair("abcdefghijkl", "0"), "cut=start", [("cut_start", "abcd")]),
        (pair("abcdefghijkl", "0"), "cut=start max_prompt=6", [("cut_start", "abcd"), ("max_prompt", "ef")]),
        (pair("abcdef", "0"), "max_prompt=2", [("max_prompt", "cdef")]),
        (pair("a", "01234"), "max_response=3", [("max_response", "34")]),
        (pair("abc", ""), "eos=false", [("no_target", "abc")]),
        (pair("", ""), "eos=true", [("empty", "")]),
        (preference("a", "", "x"), "eos=false", [("no_target", "a"), ("other_side", "ax")]),
        (preference("a", "0123456789", "x"), "overflow=drop", [("too_long", "a0123456789"), ("other_side", "ax")]),
        ({"text": "0123456789abc"}, "overflow=truncate", [("truncated", "abc")]),
        ({"text": "0123456789abc"}, "kind=blocks", [("tail", "89abc")]),
        ({"text": "0123456789abcdefghijklm"}, "kind=blocks stride=14", [("stride", "89a")]),
    ],
)
def test_each_cause_is_named_with_its_text_and_its_advice_works(tmp_path, record, layout, causes):
    path = write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(record, "ok"), record])
    command = [path, "--tokenizer", "bytes", "--layout", "pad", "--length", 10]
    if "completion" in record:  # A detected pair with no response never reaches the layout.
        command += ["--schema", "{kind: pair, prompt: prompt, response: completion}"]
    command += [word for setting in layout.split() for word in ("--set", f"layout.{setting}")]
    (source,) = json.loads(inspect(*command, "--json"))["sources"]
    assert [(cause, entry["text"]) for cause, entry in listed(source)][: len(causes)] == causes
    assert {entry["origin"] for _, entry in listed(source)} == {f"{path}:2"}
    shown = inspect(*command)
    assert all(f'lost: "{text}"' in shown for _, text in causes if text)
    advice = re.findall(r"To keep them whole, pass (.*)\.$", shown, re.M)
    assert bool(advice) == (causes[0][0] not in ("no_target", "empty"))
    for options in advice:
        assert inspect(*command, *shlex.split(options)).endswith("Nothing is lost.\n")


def test_lists_are_capped_and_counted_and_text_stays_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q", "1234567\x1b[2J" + "x" * size) for size in range(30, 37)])
    shown = inspect(path, "--tokenizer", "bytes", "--length", 8, "--max-rows", 2, "--max-display", 5)
    assert shown.count('lost: "\\x1b[2Jx"...') == 2 and "\x1b" not in shown
    assert "Truncated: 7 documents" in shown and "5 not listed. To list them all, pass --max-rows 7." in shown
    assert "kept whole by --set layout.length=43" in shown and "pass --set layout.length=49." in shown


def test_records_lost_before_the_layout_are_counted(tmp_path):
    records = [{**chat("a" * size, "b"), "score": size} for size in (0, 1, 2, 2, 3)]
    records += [{**chat("a" * 40, "b", "c", "d"), "score": 9}, {**chat("a"), "score": 9}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    path.write_text(path.read_text() + "{broken\n")
    schema = json.dumps({"kind": "chat", "template": MARKERS, "max_tokens": 30})
    command = [path, "--tokenizer", "bytes", "--schema", schema, "--filter", "score > 0", "--unique"]
    command += ["--set", "on_error=skip"]
    (source,) = json.loads(inspect(*command, "--json"))["sources"]
    counts = {group["cause"]: group["count"] for group in source["before_layout"]}
    assert counts.pop("on_error") + counts.pop("no_reply", 0) == 2
    assert counts == {"filters": 1, "max_tokens": 1, "view": 1}
    shown = inspect(*command)
    assert "a.jsonl:8: " in shown and "The layout keeps every token." in shown and "Nothing is lost" not in shown


def test_each_source_of_a_mixture_is_reported_with_a_configs_keys(tmp_path):
    write_jsonl(tmp_path / "long.jsonl", [pair("q", "x" * 20)] * 9)
    write_jsonl(tmp_path / "short.jsonl", [pair("q", "x")] * 9)
    sources = {name: {"source": f"{name}.jsonl"} for name in ("long", "short")}
    config = {"tokenizer": "bytes", "layout": {"kind": "pad", "length": 8}}
    config |= {"mix": {"sources": sources, "weights": {"long": 1, "short": 4}, "num_rows": 15}}
    config |= {"batches": {"batch_size": 4, "last": "drop", "skip": [[1, 2]]}}
    (path := tmp_path / "mix.yaml").write_text(yaml.safe_dump(config))
    long, short = json.loads(inspect(path, "--json"))["sources"]
    assert (long["totals"]["tokens_cut"], long["rows_not_drawn"]) == (9 * 13, 6)
    assert (short["causes"], short["rows_not_drawn"]) == ([], 0)
    shown = inspect(path)
    assert "pass layout: {length: 22}." in shown and "leaves out 6 of the 9 rows of 'long'" in shown
    assert "3 rows of the first epoch" in shown and "pass batches: {last: pad}." in shown
    assert "skip leaves out 1 step, with 4 rows" in shown


def test_a_stream_is_reported_by_its_first_era(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q", "x" * (at % 12 + 1)) for at in range(200)])
    command = [path, "--tokenizer", "bytes", "--layout", "pad", "--length", 8, "--stream", "--max-rows", 200]
    command += ["--set", "batches.last=drop", "--set", "batches.skip=[[1, 3]]"]
    report = json.loads(inspect(*command, "--json"))
    (source,) = report["sources"]
    with warnings.catch_warnings(action="ignore"):
        batches = ad.Batches(ad.pad(ad.stream(path, "bytes"), 8), 200)
        origins = {trace.document: str(trace.origin) for trace in batches.explain(0)}
    assert source["era"] == 0 and listed(source)
    assert all(origins[entry["document"]] == entry["origin"] for _, entry in listed(source))
    assert (report["last"]["rows"], report["skip"]["rows"]) == (7, 16)
    assert "whose era 0 has" in (shown := inspect(*command)) and "up to 7 rows in each epoch" in shown


def test_options_that_show_batches_are_refused(tmp_path):
    with pytest.raises(ad.DataError, match="--sft does nothing with --dropped"):
        inspect(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), "--tokenizer", "bytes", "--sft")
