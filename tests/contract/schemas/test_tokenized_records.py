import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agnostic_data as ad
from helpers import SMOL, hub, shared, tiny_model

pytestmark = pytest.mark.filterwarnings("error::agnostic_data.DataWarning")
IDS = [11, 12, 13, 14]


def rows_of(corpus, **options):
    """Each row's ids, and those of them that are learned."""
    batches = ad.Batches(ad.pad(corpus, 1024, **options), 1, shuffle=False)
    return [
        (batch["input_ids"][batch["segment_ids"] > 0].tolist(), batch["targets"][batch["loss_weights"] > 0].tolist())
        for batch in batches
    ]


@pytest.mark.parametrize(
    ("fields", "learned"),
    [
        ({"labels": [-100, -100, -100, 14]}, [14]),
        ({"labels": IDS}, [12, 13, 14]),
        ({"completion_mask": [0, 0, 0, 1]}, [14]),
        ({"assistant_masks": [False, True, False, True]}, [12, 14]),
        ({"loss_mask": [0.0, 1.0, 1.0, 0.0]}, [12, 13]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [13]),
        ({"labels": [-100, -100, 13, 14], "prompt": "a", "completion": "b", "text": "ab"}, [13, 14]),
    ],
)
def test_a_finished_row_learns_what_it_says_and_gets_no_eos(fields, learned, tmp_path):
    records = [{"input_ids": IDS, **fields}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in (records, tmp_path / "a.parquet"):
        assert rows_of(ad.tokenize(source, "bytes")) == [(IDS, learned)]


def test_named_fields_replace_the_detected_ones():
    records = [{"input_ids": IDS, "labels": [-100, 12, 13, -100], "keep": [0, 0, 1, 1]}]
    assert rows_of(ad.tokenize(records, "bytes", schema=ad.Tokens(mask="keep"))) == [(IDS, [13, 14])]
    both = ad.tokenize(records, "bytes", schema=ad.Tokens(labels="labels", mask="keep"))
    assert rows_of(both, eos=True) == [([*IDS, 256], [13])]


def test_padding_is_stripped_on_either_side():
    record = {"input_ids": [0, 11, 14, 0], "attention_mask": [0, 1, 1, 0]}
    assert rows_of(ad.tokenize([record], "bytes")) == [([11, 14, 256], [14, 256])]
    assert rows_of(ad.tokenize([{**record, "labels": [-100, -100, 14, 0]}], "bytes")) == [([11, 14], [14])]


@pytest.mark.parametrize("more", [{"labels": 1}, {"attention_mask": [1] * 4}, {"position_ids": [0, 1, 2, 3]}])
def test_fields_that_change_nothing_keep_the_saved_state(more):
    corpora = [ad.tokenize([{"input_ids": IDS, **fields}], "bytes") for fields in ({}, more)]
    plain, other = (iter(ad.Batches(ad.pad(corpus, 8), 1)).get_state() for corpus in corpora)
    assert plain == other


@pytest.mark.parametrize(
    "packing", [{"seq_lengths": [2, 2]}, {"position_ids": [0, 1, 0, 1]}, {"attention_mask": [1, 1, 2, 2]}]
)
def test_a_packed_row_gives_a_document_for_each_sequence(packing):
    assert rows_of(ad.tokenize([{"input_ids": IDS, **packing}], "bytes")) == [([11, 12], [12]), ([13, 14], [14])]


@pytest.mark.parametrize(
    "fields", [{"labels": [-100, 12]}, {"loss_mask": [1]}, {"attention_mask": [1]}, {"loss_mask": [0, -0.5, 1, 1]}]
)
def test_a_mask_that_does_not_fit_is_refused(fields):
    with pytest.raises(ad.DataError, match=f":1: the field '{next(iter(fields))}'"):
        ad.tokenize([{"input_ids": IDS, **fields}], "bytes")


def test_gsm8k_prepared_by_trl_teaches_the_tokens_that_trl_does(tmp_path):
    import datasets
    import transformers
    import trl

    lines = shared("data/gsm8k_test.jsonl").read_text().splitlines()[:200]
    records = [{"prompt": record["question"], "completion": record["answer"]} for record in map(json.loads, lines)]
    with warnings.catch_warnings(action="ignore"):
        trainer = trl.SFTTrainer(
            tiny_model(vocab_size=49152),
            trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[]),
            train_dataset=datasets.Dataset.from_list(records),
            processing_class=transformers.AutoTokenizer.from_pretrained(hub(SMOL)),
        )
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    expected = [
        (batch["input_ids"][0].tolist(), batch["labels"][batch["labels"] != -100].tolist()) for batch in batches
    ]
    assert all(0 < len(learned) < len(ids) for ids, learned in expected)
    assert rows_of(ad.tokenize(trainer.train_dataset, SMOL)) == expected
