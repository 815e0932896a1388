"""Every key of a record is used, or refused, or listed as unused, however it is spelled and in any kind of file."""

import json

import pyarrow
import pyarrow.parquet
import pytest

import agnostic_data as ad
from helpers import MARKERS, advised, chat, cli, texts, write_jsonl

CHAT = ad.Chat(template=MARKERS)
QA = {"question": "Colour?", "answer": "blue"}
PAIR = {"prompt": "2+2=", "completion": "5"}


def refusal(source, **options):
    with pytest.raises(ad.DataError) as error:
        ad.tokenize(source, "bytes", **options)
    return str(error.value)


def write_parquet(path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


@pytest.mark.parametrize(
    ("record", "key", "schema"),
    [
        ({"instruction": "Say cat.", "output": "chat"}, {"system": "Use French."}, None),
        (QA, {"Context": "It is blue."}, ad.Pair()),
        (QA, {"choices": ["red", "green"]}, None),
        (QA, {"systemPrompt": "Be brief."}, None),
        (QA, {"sys_prompt": "Use French."}, None),
        (QA, {"Complex_CoT": "Let me see."}, None),
        (QA, {"images": ["sky.png"]}, None),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {"system": "Be brief."}, None),
        ({"prompt": "a"}, {"context": "It is blue."}, ad.Prompt()),
        (chat("q", "a"), {"context": "It is blue."}, CHAT),
        (chat("q", "a"), {"label": False}, CHAT),
        (PAIR, {"label": 0}, ad.Pair("prompt", "completion")),
        (PAIR, {"kto_tag": False}, None),
        (PAIR, {"weight": -0.5}, None),
        (PAIR, {"chat_template_kwargs": {"enable_thinking": False}}, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_a_key_that_bears_on_training_is_refused(record, key, schema, write, tmp_path):
    path = write(tmp_path / "a", [{**record, **key}] * 3)
    assert refusal(path, schema=schema).startswith(f"{path}:1: the field {next(iter(key))!r} ")


def test_a_key_that_first_appears_deep_in_a_large_source_is_refused_at_its_line(tmp_path):
    records = [{**PAIR, "padding": "x" * 1000} for _ in range(4000)]
    for number in (2500, 3900):
        records[number]["label"] = False
    paths = [write_jsonl(tmp_path / "a.jsonl", [PAIR]), write_jsonl(tmp_path / "b.jsonl", records)]
    message = refusal(paths)
    assert "b.jsonl:2501: the field 'label' is False, " in message
    assert len(ad.tokenize(paths, "bytes", filters=advised(message, "filters")[0])) == 3999


def test_a_flag_in_a_csv_cell_is_understood(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion,label\na,b,TRUE\nc,d,FALSE\n")
    message = refusal(path)
    assert "a.csv:3: the field 'label' is 'FALSE'" in message
    assert texts(ad.tokenize(path, "bytes", filters=advised(message, "filters")[0])) == ["ab"]


@pytest.mark.parametrize(
    ("record", "with_it", "without_it"),
    [
        ({**QA, "rationale": "Hm."}, "Colour?Hm.\n\nblue", "Colour?blue"),
        ({"system": "S", "instruction": "I", "input": "N", "output": "O"}, "S\n\nI\n\nNO", "I\n\nNO"),
        ({"prompt": "P", "chosen": "y", "rejected": "n", "system": "S"}, "S\n\nPy", "Py"),
    ],
)
def test_both_schemas_that_a_refusal_advises_settle_it(record, with_it, without_it):
    schemas = advised(refusal([record]), "schema")
    assert [texts(ad.tokenize([record], "bytes", schema=schema))[0] for schema in schemas] == [with_it, without_it]


def test_a_limit_does_not_hide_a_change_in_a_column_that_is_only_checked(tmp_path):
    path = tmp_path / "a.parquet"
    assert len(ad.tokenize(write_parquet(path, [{**PAIR, "label": True}] * 2), "bytes", limit=1)) == 1
    assert "the field 'label'" in refusal(write_parquet(path, [{**PAIR, "label": False}] * 2), limit=1)


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_stats_lists_the_unused_keys(write, tmp_path):
    path = write(tmp_path / "a.data", [{"id": 1, "text": "a", "url": "u"}])
    (source,) = json.loads(cli("stats", path, "--tokenizer", "bytes", "--json").stdout)["sources"]
    assert source["unused_keys"] == ["id", "url"]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("label", [-100, -100, 7, 8]),
        ("label_ids", [-100, -100, 7, 8]),
        ("mask", [0, 0, 1, 1]),
        ("loss_weights", [0, 0, 1, 1]),
    ],
)
def test_a_mask_under_another_name_is_refused_with_the_schema_that_uses_it(key, values):
    records = [{"input_ids": [5, 6, 7, 8], key: values}]
    batch = ad.Batches(ad.pad(ad.tokenize(records, "bytes", schema=advised(refusal(records), "schema")[0]), 8), 1)[0]
    assert batch["targets"][batch["loss_weights"] > 0].tolist() == [7, 8]
