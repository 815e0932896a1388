"""The lists beside a record's ids are followed, or the record is refused with a schema that works."""

import re

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic_data as ad
from helpers import documents, texts, write_jsonl

pytestmark = pytest.mark.usefixtures("cache")
IDS, EOS = [11, 12, 13, 14], 256
WHOLE = [12, 13, 14, EOS]  # What bare ids teach.


def targets(corpus):
    batches = ad.Batches(ad.pad(corpus, 16), 1, shuffle=False)
    return [batch["targets"][batch["loss_weights"] > 0].tolist() for batch in batches]


def advised(source, says, **options):
    """The schemas that the refusal advises, in order."""
    with pytest.raises(ad.DataError, match=says) as refusal:
        ad.tokenize(source, "bytes", **options)
    return [eval(call, {"ad": ad}) for call in re.findall(r"ad\.Tokens\(.*?\)", str(refusal.value))]


@pytest.fixture(params=["jsonl", "parquet", "arrow"])
def written(request, tmp_path):
    def write(records):
        path = tmp_path / f"a.{request.param}"
        if request.param == "jsonl":
            return write_jsonl(path, records)
        writer = pyarrow.parquet.write_table if request.param == "parquet" else pyarrow.feather.write_feather
        writer(pyarrow.Table.from_pylist(records), path)
        return path

    return write


@pytest.mark.parametrize(
    ("fields", "key", "taught"),
    [
        ({"response_mask": [0, 0, 1, 1]}, "response_mask", [[13, 14], WHOLE]),
        ({"keep": [False, True, False, True]}, "keep", [[12, 14], WHOLE]),
        ({"completion_mask": [0, 0, 1, 1], "tool_mask": [1, 1, 0, 1]}, "tool_mask", [[14], [13, 14]]),
        ({"labels": [-100, -100, 13, 14], "env_mask": [1, 1, 1, 0]}, "env_mask", [[13], [13, 14]]),
        ({"targetIds": [-100, -100, -100, 14]}, "targetIds", [[14], WHOLE]),
        ({"prompt_length": 2}, "prompt_length", [[13, 14], WHOLE]),
        ({"prompt_ids": [11, 12]}, "prompt_ids", [WHOLE]),
        ({"advantages": [0.0, 0.5, -1.0, 2.0]}, "advantages", [WHOLE]),
        ({"target_logprobs": [[-0.1, -2.0]] * 3}, "target_logprobs", [WHOLE]),
        ({"teacher": [None, -0.1, -0.2, -0.3]}, "teacher", [WHOLE]),
        ({"response_mask": [1, 0]}, "response_mask", [WHOLE]),
        ({"labels": [21, 22]}, "labels", [[21, 22, EOS], WHOLE]),
        ({"labels": [21, 22, -100, -100]}, "labels", [[21, 22, EOS], [12]]),
        ({"labels": [21, 22, -100]}, "labels", [[21, 22, EOS]]),
        ({"labels": IDS, "completion_mask": [0, 0, 1, 1]}, "completion_mask", [[12, 13, 14], [13, 14]]),
        ({"seq_lengths": [3, 3]}, "seq_lengths", [[12, 13, 14]]),
    ],
    ids=str,
)
def test_a_list_that_is_not_followed_is_refused_and_each_advised_schema_works(fields, key, taught, written):
    path = written([{"input_ids": IDS, **fields}])
    schemas = advised(path, f":1: the field '{key}'")
    assert [targets(ad.tokenize(path, "bytes", schema=schema))[0] for schema in schemas] == taught


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"limit": 60}, {"schema": ad.Tokens()}], ids=str)
def test_a_list_deep_in_a_file_is_refused_at_its_line(options, written):
    path = written([{"input_ids": IDS, "signal": None}] * 50 + [{"input_ids": IDS, "signal": [0.5] * 4}])
    assert advised(path, ":51: the field 'signal'", **options) == [ad.Tokens("input_ids")]


def test_a_dataset_and_a_stream_are_checked_too(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list([{"input_ids": IDS, "signal": [0.5] * 4}])
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "saved"):
        assert advised(source, "the field 'signal'") == [ad.Tokens("input_ids")]
    dataset.to_parquet(tmp_path / "a.parquet")
    with pytest.raises(ad.DataError, match="the field 'signal'"):
        ad.stream(tmp_path / "a.parquet", "bytes")


def test_text_beside_the_ids_does_not_hide_their_mask(written):
    path = written([{"text": "abcd", "input_ids": IDS, "response_mask": [0, 0, 1, 1]}])
    assert targets(ad.tokenize(path, "bytes", schema=advised(path, "'response_mask'")[0])) == [[13, 14]]
    assert texts(ad.tokenize(path, "bytes", schema=ad.Text())) == ["abcd"]


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_mask": [1] * 4, "token_type_ids": [0, 0, 1, 1], "special_tokens_mask": [1, 0, 0, 1]},
        {"offset_mapping": [[0, 1]] * 4, "word_ids": [None, 0, 0, None], "tokens": list("abcd"), "length": 4},
        {"labels": 0, "label": 2, "reward": 0.5, "seq_lengths": 4},
        {"labels": ["news", "sport"], "tags": list("abcd"), "span": [1, 3]},
        {"response_mask": [1] * 4, "targets": IDS, "prompt_length": 0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_tokenizers_own_lists_and_metadata_are_ordinary(fields, written):
    assert targets(ad.tokenize(written([{"input_ids": IDS, **fields}]), "bytes")) == [WHOLE]


def test_what_only_repeats_the_labels_is_ordinary():
    record = {"input_ids": IDS, "labels": [-100, -100, 13, 14], "response_mask": [0, 0, 1, 1], "prompt_length": 2}
    assert targets(ad.tokenize([{**record, "prompt_ids": [11, 12]}], "bytes")) == [[13, 14]]


def test_an_embedding_that_is_as_long_as_some_ids_by_chance_is_ordinary(written):
    records = [{"input_ids": IDS[:size], "embedding": [0.5, 0.25, 0.0]} for size in (4, 3, 2)]
    assert documents(ad.tokenize(written(records), "bytes")) == [IDS, IDS[:3], IDS[:2]]


@pytest.mark.parametrize("key", ["tool_mask", "env_mask", "response_mask"])
def test_a_rollouts_mask_is_followed_beside_its_response(key, written):
    path = written([{"prompt_ids": [5, 6], "completion_ids": IDS, key: [1, 0, 0, 1]}])
    assert targets(ad.tokenize(path, "bytes", schema=ad.Tokens("completion_ids", "prompt_ids"))) == [[11, 14]]


def test_a_prompts_length_counts_from_the_end_of_the_padding():
    record = {"input_ids": [0, 0, *IDS], "attention_mask": [0, 0, 1, 1, 1, 1], "prompt_length": 3}
    assert targets(ad.tokenize([record], "bytes", schema=ad.Tokens(mask="prompt_length"))) == [[14]]


@pytest.mark.parametrize("first", [{}, {"loss_mask": [0, 0, 0, 1]}])
def test_masks_on_only_some_records_are_refused_until_the_ids_are_named(first):
    last = {} if first else {"loss_mask": [0, 0, 0, 1]}
    records = [{"input_ids": IDS, **first}] * 2 + [{"input_ids": IDS, **last}]
    (schema,) = advised(records, ":3: only some records", on_error="skip")
    assert targets(ad.tokenize(records, "bytes", schema=schema)) == [
        [14] if r.get("loss_mask") else IDS[1:] for r in records
    ]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 99), min_size=3, max_size=9, unique=True), st.data())
def test_shifted_labels_are_refused_and_teach_the_same_ids_once_shifted_back(ids, data):
    start = data.draw(st.integers(1, len(ids) - 1))
    records = [{"input_ids": ids, "labels": [-100] * (start - 1) + ids[start:] + [-100]}]
    assert advised(records, "is shifted.*map=") == [ad.Tokens(labels="labels")]
    corpus = ad.tokenize(records, "bytes", map=lambda record: {**record, "labels": [-100, *record["labels"][:-1]]})
    assert targets(corpus) == [ids[start:]]


@pytest.mark.parametrize("mask", [[], ["a", ""], [["a"]]])
def test_a_list_of_masks_must_name_fields(mask):
    with pytest.raises(ad.DataError, match="mask is"):
        ad.Tokens(mask=mask)
