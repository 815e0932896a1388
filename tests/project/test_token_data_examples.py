"""The examples with data for each token, held to a live teacher and to transformers' own recipes."""

import csv
import json
import re
import shutil

import numpy as np
import pytest

from helpers import ROBERTA, ROOT, hub_file

DATA = ROOT / "examples" / "data"
ENCODERS = {"bert": "google-bert/bert-base-uncased", "roberta": ROBERTA}
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)


def before_and_after(output):
    return map(float, re.findall(r"loss (?:before|after): ([\d.]+)", output))


def next_token_logps(table, ids):
    """The example's model on one document, with no row or batch."""
    logits = np.asarray(table, np.float64)[ids]
    logits += logits.cumsum(0) / np.arange(1, len(ids) + 1)[:, None]
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_students_loss_from_stored_values_equals_that_from_a_live_teacher(example, backend):
    made, output = example("distillation", DATA / "reviews.csv", "--backend", backend)
    live = []
    for record in csv.DictReader((DATA / "reviews.csv").read_text("utf-8").splitlines()):
        teacher, student = (next_token_logps(made[name], [*record["text"].encode()]) for name in ("teacher", "student"))
        is_top = teacher >= np.sort(teacher)[:, -8, None]
        live += [*-(np.exp(teacher) * student * is_top).sum(1)]
    before, after = before_and_after(output)
    assert after == pytest.approx(np.mean(live), abs=1e-3) and after < before / 2
    assert made["batches"][0]["segment_ids"].max() > 1  # The teacher saw one document in each row.


@pytest.fixture(params=ENCODERS)
def encoder(request, tmp_path):
    """The folder of a tiny encoder with a real tokenizer."""
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.AutoConfig.for_model(request.param, initializer_range=0.3, **sizes, **dropout)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "model")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub_file(ENCODERS[request.param], file), tmp_path / "model")
    return tmp_path / "model"


def records_in(name):
    return [json.loads(line) for line in (DATA / name).read_text("utf-8").splitlines()]


def check_against(expected, made, output):
    """The trainer's batches hold what transformers' collator gives for all the records, and its loss is theirs."""
    import torch

    lengths = expected["attention_mask"].sum(1)
    assert lengths.min() < lengths.max() == made["arguments"].length
    trainer = made["trainer"]
    for number, batch in enumerate(trainer.get_eval_dataloader(made["batches"])):
        rows = slice(8 * number, 8 * number + 8)
        if "token_type_ids" in batch and "token_type_ids" not in expected:  # A model takes none for all 0.
            assert not batch.pop("token_type_ids").any()
        wanted = {
            name: one[rows, : lengths[rows].max()] if one.ndim > 1 else one[rows] for name, one in expected.items()
        }
        found = {name: one[: len(lengths[rows])].tolist() for name, one in batch.items()}
        assert found == {name: one.tolist() for name, one in wanted.items()}
    assert number == 1
    with torch.no_grad():
        loss = trainer.model.cpu()(**expected).loss.item()
    before, after = before_and_after(output)
    assert after == pytest.approx(loss, abs=1e-4) and after < before - 0.1


def test_sentence_pairs_are_those_of_transformers_recipe(example, encoder):
    import transformers

    options = ["--model", encoder, "--length", 20, "--learning-rate", 0.03, "--epochs", 10]
    made, output = example("trainer_pairs", DATA / "entailment.jsonl", *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    features = [
        {**tokenizer(one["premise"], one["hypothesis"], truncation=True, max_length=20), "label": one["label"]}
        for one in records_in("entailment.jsonl")
    ]
    check_against(transformers.DataCollatorWithPadding(tokenizer)(features), made, output)


def test_tags_on_words_are_those_of_transformers_recipe(example, encoder):
    import transformers

    options = ["--model", encoder, "--length", 16, "--learning-rate", 0.03]
    made, output = example("trainer_ner", DATA / "entities.jsonl", *options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder, add_prefix_space=True)
    features = []
    for record in records_in("entities.jsonl"):
        encoded = tokenizer(record["words"], is_split_into_words=True, truncation=True, max_length=16)
        words = encoded.word_ids()
        labels = [
            -100 if word in (None, previous) else made["TAGS"].index(record["tags"][word])
            for previous, word in zip([None, *words], words, strict=False)
        ]
        features.append({**encoded, "labels": labels})
    if "token_type_ids" in features[0]:  # One text has only type 0, which is the model's default.
        assert not any(any(one.pop("token_type_ids")) for one in features)
    check_against(transformers.DataCollatorForTokenClassification(tokenizer)(features), made, output)
