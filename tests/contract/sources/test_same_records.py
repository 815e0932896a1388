"""The same records give the same tokens, whatever holds them."""

import datetime
import json

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import MARKERS, chat, documents, shared, texts, write_jsonl

PRINTS_ALL = ad.Chat(
    template="{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>"
    "{% set body %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endset %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ body }}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ body }}{% endif %}{% endfor %}"
)
WORDS = st.text("abé猫/", min_size=1, max_size=4)


def some_of(**keys):
    """Objects with any of these keys."""
    return st.fixed_dictionaries({}, optional=keys).map(lambda drawn: dict(sorted(drawn.items())))


def call(arguments):
    calls = [{"function": {"name": "sail", "arguments": arguments}}]
    return {"messages": [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": calls}]}


@st.composite
def chats(draw):
    stops = st.lists(some_of(days=st.integers(0, 9), port=WORDS), max_size=2)
    record = call(draw(some_of(fast=st.booleans(), route=some_of(end=WORDS, start=WORDS), stops=stops)))
    if draw(st.booleans()):
        record["messages"] += [{"role": "tool", "content": draw(WORDS)}, {"role": "assistant", "content": draw(WORDS)}]
    if draw(st.booleans()):
        record["tools"] = [{"name": "sail", "parameters": draw(some_of(fast=some_of(type=WORDS), route=WORDS))}]
    return record


# Arrow has one order for a column's keys, which this first record sets.
EVERY_KEY = {
    **call({"fast": True, "route": {"end": "a", "start": "b"}, "stops": [{"days": 1, "port": "c"}]}),
    "tools": [{"name": "sail", "parameters": {"fast": {"type": "d"}, "route": "e"}}],
}


def holders(table, folder):
    """An Arrow table as each kind of source."""
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    pyarrow.feather.write_feather(table, folder / "a.arrow")
    dataset = datasets.Dataset(table)
    dataset.save_to_disk(folder / "dump")
    return [folder / "a.parquet", folder / "a.arrow", folder / "dump", dataset, dataset.to_iterable_dataset()]


def read(source, schema=PRINTS_ALL, **options):
    return texts(ad.tokenize(source, "bytes", schema=schema, **options))


@settings(max_examples=12)
@given(st.lists(chats(), min_size=1, max_size=5))
def test_nested_chats_give_the_same_tokens_from_every_source(tmp_path_factory, drawn):
    folder, records = tmp_path_factory.mktemp("same"), [EVERY_KEY, *drawn]
    expected = read(write_jsonl(folder / "a.jsonl", records))
    assert "null" not in "".join(text.partition("<user>")[2] for text in expected)
    for source in (records, *holders(pa.Table.from_pylist(records), folder)):
        assert read(source) == expected, source


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no JSON columns")
def test_json_columns_give_the_documents_of_the_jsonl_file(tmp_path):
    path = shared("data/openai_tool_calls.jsonl")
    dataset = datasets.Dataset.from_json(str(path))
    assert "Json" in repr(dataset.features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "dump")
    expected = documents(ad.tokenize(path, "bytes", schema=PRINTS_ALL))
    assert len(expected) == 86
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "a.parquet", tmp_path / "dump"):
        assert documents(ad.tokenize(source, "bytes", schema=PRINTS_ALL)) == expected


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no JSON columns")
def test_a_real_null_is_kept_by_json_and_lost_by_a_struct(tmp_path):
    records = [call({"port": None, "days": 2})]
    function = {"name": datasets.Value("string"), "arguments": datasets.Json()}
    message = dict.fromkeys(("role", "content"), datasets.Value("string"))
    features = datasets.Features(
        messages=datasets.List({**message, "tool_calls": datasets.List({"function": function})})
    )
    with_json = datasets.Dataset.from_list(records, features)
    for source in (records, *holders(with_json.data.table, tmp_path)):
        assert '{"port": null, "days": 2}' in read(source)[0]
    assert '"arguments": {"days": 2}' in read(datasets.Dataset.from_list(records))[0]


def test_dates_that_arrow_took_for_times_are_text_again(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [call({"on": "2024-05-01"}), call({"on": "2024-05-01T09:30:00"})])
    table = pyarrow.json.read_json(path)
    assert "timestamp" in str(table.schema)
    for source in holders(table, tmp_path):
        assert read(source) == read(path)


def test_a_map_is_an_object_and_a_date_is_text(tmp_path):
    sides = pa.array([[("q", b"When?")]], pa.map_(pa.string(), pa.binary()))
    pyarrow.parquet.write_table(pa.table({"sides": sides, "day": [datetime.date(2024, 5, 1)]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", ad.Pair("sides.q", "day")) == ["When?2024-05-01"]


@pytest.mark.parametrize(
    ("record", "schema", "expected"),
    [
        (lambda data: {"text": data}, None, "hé"),
        (lambda data: {"page": {"body": data}}, ad.Text("page.body"), "hé"),
        (lambda data: chat(b"?", data), ad.Chat(template=MARKERS), "<user>?<assistant>hé<eos>"),
        (
            lambda data: call({"port": data}),
            PRINTS_ALL,
            'null<user>Go.<assistant>{"name": "sail", "arguments": {"port": "hé"}}<eos>',
        ),
    ],
)
def test_bytes_are_text_if_they_are_utf8_and_else_a_bad_record(tmp_path, record, schema, expected):
    records = [{**record(data), "thumbnail": b"\xff"} for data in ("hé".encode(), b"h\xe9")]
    for source in (records, *holders(pa.Table.from_pylist(records), tmp_path)):
        assert read(source, schema, on_error="skip") == [expected]
        with pytest.raises(ad.DataError, match=":2: .* bytes that are not valid UTF-8"):
            read(source, schema)


def test_a_dataset_is_copied_as_arrow_gives_it_so_that_its_parts_end_where_they_did():
    dataset = datasets.Dataset.from_list([call({"port": "x"}), call({"route": "y"})])
    corpus = ad.tokenize(dataset, "bytes", schema=PRINTS_ALL)
    with open(f"{corpus.path}/records.jsonl") as file:
        assert list(map(json.loads, file)) == dataset.to_list()
    assert corpus.record(1) == call({"route": "y"})


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("limit", [None, 5])
def test_an_object_of_objects_is_one_record_if_the_schema_names_its_keys(tmp_path, name, limit):
    record = {"q": {"text": "2+2="}, "a": {"text": "4"}}
    corpus = ad.tokenize(
        write_jsonl(tmp_path / name, [record]), "bytes", schema=ad.Pair("q.text", "a.text"), limit=limit
    )
    assert (texts(corpus), corpus.record(0)) == (["2+2=4"], record)
    assert read(tmp_path / name, ad.Text(), limit=limit) == ["2+2=", "4"]
