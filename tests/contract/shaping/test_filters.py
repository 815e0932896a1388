"""`filters=` keeps the records that pyarrow would, from any source, and counts what it drops."""

import datetime
import decimal
import json
import math
import random

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import agnostic_data as ad
from command import app
from helpers import texts, write_jsonl

VALUES = {
    "score": [1.0, 2.5, 3.0, math.inf, math.nan, None],
    "count": [-1, 7, 2**53 + 1, 2**53 + 2, None],
    "good": [True, False, None],
    "lang": ["de", "en", "é"],
}
SCORED = [{"text": "abcd"[at], "score": score} for at, score in enumerate([1, 5, 2, 3])]
HIGH = [("score", ">=", 3)]


def random_condition(rng):
    field, operator = rng.choice(list(VALUES)), rng.choice(["=", "==", "!=", "<", "<=", ">", ">=", "in", "not in"])
    values = [value for value in VALUES[field] if value is not None]
    if "in" not in operator:
        return field, operator, rng.choice(values)
    return field, operator, [rng.choice(values), rng.choice(VALUES[field])]


@pytest.mark.parametrize("format", ["memory", "jsonl", "csv", "parquet"])
def test_the_records_kept_are_those_that_pyarrow_keeps(format, tmp_path):
    rng = random.Random(format)
    records = [{"text": f"t{at}", **{key: rng.choice(VALUES[key]) for key in VALUES}} for at in range(80)]
    table, path = pa.Table.from_pylist(records), tmp_path / f"a.{format}"
    if format == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif format != "memory":
        (pyarrow.csv.write_csv if format == "csv" else pq.write_table)(table, path)
    source = records if format == "memory" else path
    for _ in range(25):
        filters = [[random_condition(rng) for _ in range(rng.randint(1, 2))] for _ in range(rng.randint(1, 2))]
        if expected := table.filter(pq.filters_to_expression(filters))["text"].to_pylist():
            assert texts(ad.tokenize(source, "bytes", filters=filters)) == expected, filters
        else:
            with pytest.raises(ad.DataError, match="keep no record"):
                ad.tokenize(source, "bytes", filters=filters)


def test_the_schema_is_that_of_the_first_record_kept():
    records = [{"question": "a", "answer": "b"}, {"text": "c", "meta": {"tags": ["x"]}}]
    assert texts(ad.tokenize(records, "bytes", filters=[("meta.tags.0", "=", "x")])) == ["c"]


@pytest.mark.parametrize("version", [None, "1"])
def test_map_and_columns_see_only_the_records_kept(version, tmp_path):
    def shout(record):
        assert record["score"] >= 3
        return {"text": record["text"].upper(), "level": record["score"]}

    path, folders = write_jsonl(tmp_path / "a.jsonl", SCORED), []
    for least, expected in (3, ["B", "D"]), (4, ["B"]), (3, ["B", "D"]):
        filters = [("score", ">=", least)]
        corpus = ad.tokenize(path, "bytes", filters=filters, map=shout, map_version=version, columns=["level"])
        assert (texts(corpus), corpus.column("level")[0], corpus.origin(0).line) == (expected, 5, 2)
        folders.append(corpus.path)
    assert folders[0] == folders[2]


def test_the_limit_counts_records_before_the_filters():
    assert texts(ad.tokenize(SCORED, "bytes", filters=HIGH, limit=3)) == ["b"]


@pytest.mark.parametrize(
    "condition", [("day", ">", datetime.date(2024, 1, 1)), ("day", ">", "2024-01-01"), ("price", "in", {2.5})]
)
def test_dates_and_decimals_are_compared(condition, tmp_path):
    days, prices = [datetime.date(2024, 1, day) for day in (1, 2)], list(map(decimal.Decimal, ["10.0", "2.5"]))
    table = pa.table({"text": ["a", "b"], "day": days, "price": prices})
    pq.write_table(table, tmp_path / "a.parquet")
    pyarrow.csv.write_csv(table, tmp_path / "a.csv")
    paths = [tmp_path / "a.parquet", tmp_path / "a.csv"]
    for function in None, dict:
        assert texts(ad.tokenize(paths, "bytes", filters=[condition], map=function)) == ["b", "b"]


@pytest.mark.parametrize("schema", [None, ad.Text("text")])
@pytest.mark.parametrize("condition", [("scor", ">", 1), ("scor", "not in", [1])])
def test_a_field_that_no_record_has_is_an_error(schema, condition):
    with pytest.raises(ad.DataError, match=r"no record has the field 'scor'.*Did you mean 'score'"):
        ad.tokenize(SCORED, "bytes", schema=schema, filters=[condition])
    with pytest.raises(ad.DataError, match="no record has the field 'scor'"):
        ad.train_tokenizer(SCORED, 259, schema=schema, filters=[condition])


@pytest.mark.parametrize("value", ["4", True, [4]])
def test_a_value_that_cannot_be_compared_is_a_bad_record(value):
    records = [*SCORED, {"text": "e", "score": value}]
    with pytest.raises(ad.DataError, match=r"<records>:5: the field 'score' is .* compares it with a number"):
        ad.tokenize(records, "bytes", filters=HIGH)
    corpus = ad.tokenize(records, "bytes", filters=HIGH, on_error="skip")
    assert (texts(corpus), [record.line for record in corpus.skipped]) == (["b", "d"], [5])


@pytest.mark.parametrize(
    "filters",
    ["a > 3", ("a", ">", 3), [[]], [("a", "=>", 3)], [("a", "in", "xy")], [("a", "=", None)], [("a", "in", [1, "x"])]],
)
def test_malformed_filters_are_refused_before_any_file_is_read(filters):
    with pytest.raises(ad.DataError, match="filter"):
        ad.tokenize("absent.jsonl", "bytes", filters=filters)


def test_a_tokenizer_is_trained_on_the_records_kept():
    records = [{"text": "xy " * 9, "score": 1}, {"text": "ab", "score": 3}]
    assert "xy" in ad.train_tokenizer(records, 260).get_vocab()
    assert "ab" in ad.train_tokenizer(records, 260, filters=HIGH).get_vocab()


def test_configs_and_commands_take_filters(tmp_path):
    path, config = write_jsonl(tmp_path / "a.jsonl", SCORED), tmp_path / "config.yaml"
    options = ["--tokenizer", "bytes", "--filter", "score>1", "--filter", "text not in [b, x]", "--json"]
    printed = CliRunner().invoke(app, ["prepare", str(path), *options], catch_exceptions=False).stdout
    assert texts(ad.open_corpus(json.loads(printed)["path"])) == ["c", "d"]
    start = "source: a.jsonl\ntokenizer: bytes\nlayout: {kind: pad, length: 4}\nbatches: {batch_size: 1}\n"
    config.write_text(start + 'filters: [[[score, ">", 3]], [[text, in, [a]]]]')
    assert len(ad.load_config(config).build()) == 2
    config.write_text(start + "filters: [[score, above, 3]]")
    with pytest.raises(ad.DataError, match=r"config\.yaml:5: The operator"):
        ad.load_config(config)
