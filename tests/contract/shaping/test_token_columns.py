import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agnostic_data as ad
from helpers import MARKERS, ROBERTA, T5, chat, files_in, hub, write_jsonl


def records(count=40, seed=0):
    """Each id is its own value, so a value that goes astray shows."""
    rng = np.random.default_rng(seed)
    lists = [rng.integers(3, 250, rng.integers(2, 30)).tolist() for _ in range(count)]
    return [{"input_ids": ids, "half": [one / 2 for one in ids], "top": [[one, -one] for one in ids]} for ids in lists]


def assert_values_follow_targets(rows, half=np.float32):
    total = 0
    for batch in ad.Batches(rows, 4, extras=["half", "top"]):
        expected = batch["targets"] * (batch["loss_weights"] > 0)
        assert batch["half"].dtype == half and (batch["half"] * 2 == expected).all()
        assert (batch["top"] == np.stack([expected, -expected], axis=-1)).all()
        total += expected.sum()
    assert total


def weights_by_text(corpus, **options):
    batch = ad.Batches(ad.pad(corpus, 32), len(corpus), shuffle=False, **options)[0]
    return [
        [(corpus.decode([target]), weight) for target, weight in zip(*row, strict=True) if weight]
        for row in zip(batch["targets"], batch["loss_weights"].tolist(), strict=True)
    ]


@pytest.mark.parametrize("make", [ad.tokenize, ad.stream])
def test_lists_in_records_become_token_columns(tmp_path, make):
    given = records()
    given[0] |= {"input_ids": [4, 6], "half": [2, 3], "top": [[4, -4], [6, -6]]}  # Whole numbers come first.
    corpus = make(write_jsonl(tmp_path / "a.jsonl", given), None, token_columns=["half", "top"])
    assert_values_follow_targets(ad.pack(corpus, 16))


@pytest.mark.parametrize("row", [pa.list_(pa.int16()), pa.list_(pa.int16(), 2)])
def test_a_files_types_are_kept_through_save(tmp_path, row):
    given = pa.Table.from_pylist(records())
    halves = pa.array([np.array(one, np.float16) for one in given["half"].to_pylist()], pa.list_(pa.float16()))
    table = pa.table({"input_ids": given["input_ids"], "half": halves, "top": given["top"].cast(pa.list_(row))})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    ad.tokenize(tmp_path / "a.parquet", None, token_columns=["half", "top"]).shuffle().chunk(9).save(tmp_path / "store")
    rows = ad.blocks(ad.open_corpus(tmp_path / "store"), 8, tail="pad")
    assert_values_follow_targets(rows, np.float16)
    assert ad.Batches(rows, 1, extras=["top"])[0]["top"].dtype == np.int16


def test_a_remote_store_serves_its_token_columns(cache):
    ad.tokenize(records(), None, token_columns=["half", "top"]).save("memory://token-columns")
    assert_values_follow_targets(ad.pack(ad.open_corpus("memory://token-columns"), 16))


def test_a_column_may_turn_to_fractions_late_in_a_large_source():
    given = [{"input_ids": [5] * 3000, "value": [1] * 3000}] * 400 + [{"input_ids": [6, 7], "value": [0.5, 0.25]}]
    corpus = ad.tokenize(given, None, token_columns=["value"])[399:]
    values = ad.Batches(ad.pad(corpus, 2, overflow="truncate"), 2, shuffle=False, extras=["value"])[0]["value"]
    assert values.tolist() == [[1, 0], [0.25, 0]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"half": [1.0]}, "1 value for 2 ids"),
        ({"top": [[1, 2], [3]]}, "differ in length"),
        ({"top": [[1, 2, 3], [4, 5, 6]]}, "a row of 3 numbers"),
        ({"half": [None, 1.0]}, "not a list of numbers"),
        ({"half": None}, "half"),
        ({"half": [1e300, 1.0]}, "too large"),
    ],
)
def test_a_list_that_does_not_fit_is_a_bad_record_with_its_line(tmp_path, change, cause):
    given = records(5)
    given[2] = {"input_ids": [4, 6], "half": [2, 3], "top": [[4, -4], [6, -6]]} | change
    path = write_jsonl(tmp_path / "a.jsonl", given)
    with pytest.raises(ad.DataError, match=f"a.jsonl:3: .*{cause}"):
        ad.tokenize(path, None, token_columns=["half", "top"])
    corpus = ad.tokenize(path, None, token_columns=["half", "top"], on_error="skip")
    assert [skipped.line for skipped in corpus.skipped] == [3]
    assert_values_follow_targets(ad.pack(corpus, 16))


@pytest.mark.parametrize("values", [[7, 8, 0], [5, 6, 7, 8, 0]])
def test_values_follow_a_condition_and_lose_their_padding(values):
    record = {"condition_input_ids": [5, 6], "input_ids": [7, 8, 0], "attention_mask": [1, 1, 0], "value": values}
    batch = ad.Batches(ad.pad(ad.tokenize([record], None, token_columns=["value"]), 5), 1, extras=["value"])[0]
    assert batch["value"].tolist() == [[0, 7, 8, 0, 0]]


def test_only_a_store_with_token_columns_has_the_newer_format(tmp_path):
    plain = ad.tokenize([{"text": "ab", "weight": 1}], "bytes")
    plain.save(tmp_path / "plain")
    plain.with_token_column("x", np.arange(3)).save(tmp_path / "more")
    manifests = [json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("plain", "more")]
    assert [one["version"] for one in manifests] == [1, 2] and "token_columns" not in manifests[0]["parts"][0]
    with pytest.raises(ad.DataError, match="other columns"):
        plain.with_token_column("x", np.arange(3) + 1).save(tmp_path / "more")


def test_a_damaged_token_column_is_refused(tmp_path):
    ad.tokenize(records(), None, token_columns=["half", "top"]).save(tmp_path)
    path = tmp_path / next(name for name in map(str, files_in(tmp_path)) if name.endswith(".0.values"))
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ad.DataError, match=r"\.values"):
        ad.Batches(ad.pack(ad.open_corpus(tmp_path), 16), 2, extras=["half"])[0]


@pytest.mark.parametrize("view", [np.s_[:-3], np.s_[3:], np.s_[3:, 1:]])
def test_a_memory_map_is_read_late_and_travels_as_its_path(tmp_path, view):
    corpus = ad.Corpus.from_tokens([range(1, 50_000)])
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (50_003, 3))[view]
    batches = ad.Batches(ad.blocks(corpus.with_token_column("x", array), 9), 1, shuffle=False, extras=["x"])
    array[:] = np.arange(1, 50_001)[:, None]
    pickled = pickle.dumps(batches)
    assert len(pickled) < array.nbytes / 2
    batch = pickle.loads(pickled)[7]
    assert (batch["x"] == batch["targets"][..., None]).all()


def test_an_array_for_another_corpus_is_refused():
    corpus = ad.Corpus.from_tokens([[1, 2], [3]])
    with pytest.raises(ad.DataError, match="has 3 rows, and this corpus needs 5"):
        corpus.with_token_column("x", np.zeros(3))
    with pytest.raises(ad.DataError, match="has 3 values, and this corpus has 2 documents"):
        corpus.with_column("x", [1, 2, 3])


def test_a_column_follows_views_and_save(tmp_path):
    corpus = ad.Corpus.from_tokens([[1, 1], [2], [3]]).select([2, 0, 0]).with_column("x", [0.5, 1, 2])
    ad.concat([corpus.chunk(1), corpus[:1]]).save(tmp_path)
    assert ad.open_corpus(tmp_path).column("x").tolist() == [0.5, 1, 1, 2, 2, 0.5]


def test_a_config_adds_columns_from_files(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6], "own": [1, 2]}])
    np.save(tmp_path / "tokens.npy", np.array([50, 60, 0]))
    np.save(tmp_path / "documents.npy", np.array([0.5]))
    (tmp_path / "a.yaml").write_text(
        "{source: a.jsonl, token_columns: [own], with_token_column: {x: tokens.npy}, with_column: {y: documents.npy},"
        " layout: {kind: pad, length: 2}, batches: {batch_size: 1, extras: [own, x, y]},"
        " validation: {source: b.jsonl}}"
    )
    write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [7, 8, 9], "own": [3, 4, 5]}])
    assert ad.load_config(tmp_path / "a.yaml").build("validation")[0].keys() & {"own", "x", "y"} == {"own"}
    batch = ad.load_config(tmp_path / "a.yaml").build()[0]
    assert [batch[name].tolist() for name in ("own", "x", "y")] == [[[2, 0]], [[60, 0]], [0.5]]


def test_values_line_up_with_labels_in_other_formats():
    corpus = ad.Corpus.from_tokens([[7, 8, 9]], conditions=[[5]], eos=2).with_token_column("x", [5, 7, 8, 9, 2])
    for format in ("transformers", "encoder_decoder"):
        batch = ad.Batches(ad.pad(corpus, 7), 1, format=format, extras=["x"])[0]
        assert batch["x"].tolist() == np.maximum(batch["labels"], 0).tolist() and batch["labels"].dtype == np.int64
    row = ad.pack(corpus, 7).to_dataset()[0]
    assert row["x"] == [max(label, 0) for label in row["labels"]]
    batch = ad.Batches(ad.pad(corpus, 5), 1, transform=ad.MaskedLM(3, 10, probability=1.0), extras=["x"])[0]
    assert batch["x"].tolist() == batch["targets"].tolist()


def test_a_records_weight_weighs_each_of_its_targets(tmp_path):
    corpus = ad.tokenize([{"text": "ab"}, {"text": "cde", "weight": 0.5}, {"text": "f", "weight": 0}], "bytes")
    assert weights_by_text(corpus) == [[("b", 1), ("<eos>", 1)], [("d", 0.5), ("e", 0.5), ("<eos>", 0.5)]]
    assert ad.Batches(ad.pack(corpus, 16), 1).num_targets(0) == 5
    joined = ad.concat([ad.tokenize([{"text": "g"}], "bytes"), corpus[1:].chunk(2)])
    joined.save(tmp_path)
    expected = [[("<eos>", 1)], [("d", 0.5), ("<eos>", 0.5)], [("<eos>", 0.5)]]
    assert weights_by_text(joined) == weights_by_text(ad.open_corpus(tmp_path)) == expected


def test_the_weight_of_a_very_long_text_reaches_its_end():
    corpus = ad.tokenize([{"text": "ab"}, {"text": "a b\n" * 600_000, "weight": 2}], "bytes")
    batches = ad.Batches(ad.pad(corpus, 1 << 16), 1, shuffle=False)
    assert sum(batch["loss_weights"].sum() for batch in batches) == 2 + 2 * 2_400_000


def test_a_messages_weight_weighs_its_reply():
    record = chat("q", "a", "r", "b", "s", "c")
    record["messages"][1]["weight"], record["messages"][5]["loss_scale"] = 0.5, 2
    expected = [("a", 0.5), ("<eos>", 0.5), ("b", 1), ("<eos>", 1), ("c", 2), ("<eos>", 2)]
    for options in ({}, {"per_turn": True}, {"max_tokens": 99}):
        corpus = ad.tokenize([record], "bytes", schema=ad.Chat(template={"user": "U", "assistant": "A"}, **options))
        assert [pair for row in weights_by_text(corpus) for pair in row] == expected
    halved = ad.tokenize([record | {"weight": 0.5}], "bytes", schema=ad.Chat(template=MARKERS))
    assert ad.Batches(ad.pad(halved, 99), 1)[0]["loss_weights"].sum() == 3.5


def test_fractions_in_a_loss_mask_are_weights_and_zeros_are_not_counted():
    given = [{"input_ids": [5, 6, 7, 8], "loss_mask": mask} for mask in ([0, 0.5, 0, 2], [0, 0, 1, 1])]
    batches = ad.Batches(ad.pad(ad.tokenize(given, None), 4), 2, shuffle=False)
    assert batches[0]["loss_weights"].tolist() == [[0.5, 0, 2, 0], [0, 1, 1, 0]] and batches.num_targets(0) == 4
    corpus = ad.Corpus.from_tokens([[5, 6, 7]]).with_token_column("loss_weights", [1, 0, 0.5, 1])
    assert ad.Batches(ad.pad(corpus, 4), 1).num_targets(0) == 1


@pytest.mark.parametrize("make", [ad.tokenize, ad.stream])
@pytest.mark.parametrize(("weights", "expected"), [([1, 0.5, 2, 1], [0, 2, 1, 0]), ([1, 1, 0, 1], [0, 0, 1, 0])])
def test_a_token_column_of_weights_keeps_the_records_mask(tmp_path, make, weights, expected):
    record = {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1], "loss_weights": weights}
    corpus = make(write_jsonl(tmp_path / "a.jsonl", [record]), None, token_columns=["loss_weights"])
    assert ad.Batches(ad.pad(corpus, 4), 1)[0]["loss_weights"].tolist() == [expected]


@pytest.mark.parametrize("weight", ["0,5", "0,0", "50%", "nan", "-1", "#DIV/0!", "1/2", "\uff10\uff0e\uff15"])
def test_a_weight_that_is_no_plain_number_is_refused(tmp_path, weight):
    (tmp_path / "a.csv").write_text(f"text;weight\nab;0.25\ncd;{weight}\n")
    with pytest.raises(ad.DataError, match="a.csv:3: .*a weight is a number"):
        ad.tokenize(tmp_path / "a.csv", "bytes")


@pytest.mark.parametrize("name", ["loss_weight", "loss_scale", "sample_weight"])
def test_words_are_refused_where_only_the_losss_weight_can_be_meant(name):
    with pytest.raises(ad.DataError, match=f":2: the field '{name}' is 'high', and a weight is a number"):
        ad.tokenize([{"text": "ab", name: ""}, {"text": "cd", name: "high"}], "bytes")
    parcels = ad.tokenize([{"text": "ab", "weight": "5 kg"}], "bytes")
    assert ad.Batches(ad.pad(parcels, 3), 1)[0]["loss_weights"].tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("make", [ad.tokenize, ad.stream])
def test_whatever_would_lose_the_weights_refuses_them(tmp_path, make):
    corpus = make(write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "cd", "weight": 0.5}]), "bytes")
    rows = ad.pad(corpus, 4)
    with pytest.raises(ad.DataError, match=r'extras=\["loss_weights"\]'):
        ad.Batches(rows, 2, format="transformers")[0]
    with pytest.raises(ad.DataError, match="would all weigh 1"):
        ad.Batches(rows, 2, transform=ad.MaskedLM(259, 260))[0]
    batch = ad.Batches(rows, 2, shuffle=False, format="transformers", extras=["loss_weights"])[0]
    assert batch["loss_weights"].tolist() == [[0, 1, 1, 0], [0, 0.5, 0.5, 0]]
    if make is ad.tokenize:
        with pytest.raises(ad.DataError, match="no column for weights"):
            rows.to_dataset()
        with pytest.raises(ad.DataError, match="hold no weights"):
            corpus.export(tmp_path / "out", "megatron")


def test_each_token_gets_its_label_and_added_tokens_get_none():
    corpus = ad.Corpus.from_tokens([[5, 6], [7, 8, 9, 10]], bos=1, eos=2, pad=0)
    corpus = corpus.with_token_column("labels", np.array([3, 0, 9, 1, 2, 3, 4, 9], np.uint8))
    batch = ad.Batches(ad.pad(corpus, 5), 3, shuffle=False, format="classification")[0]
    assert batch["input_ids"][:2].tolist() == [[1, 5, 6, 2, 0], [1, 7, 8, 9, 2]]
    assert batch["labels"].tolist() == [[-100, 3, 0, -100, -100], [-100, 1, 2, 3, -100], [-100] * 5]


@pytest.mark.parametrize("model", ["google-bert/bert-base-uncased", ROBERTA, T5])
@pytest.mark.parametrize(("length", "side"), [(12, "right"), (13, "left"), (40, "right")])
def test_a_pair_takes_the_tokenizers_own_form(model, length, side):
    import transformers

    words = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "far", "away", "from", "us"]
    pairs = [(" ".join(words[:a]), " ".join(words[-b:])) for a in (1, 4, 5, 7, 14) for b in (1, 4, 5, 7, 14)]
    given = [{"a": a, "b": b, "label": number} for number, (a, b) in enumerate(pairs)]
    corpus = ad.tokenize(given, hub(model) or model, schema=ad.Pair("a", "b"), columns=["label"])
    rows = ad.pad(corpus, length, side=side, overflow="truncate")
    batch = ad.Batches(rows, len(pairs), shuffle=False, format="classification")[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side=side)
    expected = tokenizer(*map(list, zip(*pairs, strict=True)), max_length=length, truncation=True, padding="max_length")
    assert {name: batch[name].tolist() for name in expected} == dict(expected)
    assert batch["labels"].tolist() == list(range(len(pairs)))
