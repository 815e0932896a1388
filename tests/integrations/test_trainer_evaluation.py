"""Trainer's evaluation, on one rank and on two, against models that are given one example at a time."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers

import agnostic_data as ad
from agnostic_data.adapting import for_evaluation
from helpers import ROOT, numbered_rows, numbers, run, tiny_model
from workers import evaluating
from workers.evaluating import CONDITIONS, DOCUMENTS, LABELS, model_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::agnostic_data.DataWarning")
ONE_RANK = {"a ramp of epochs": ({0: 2, 1: 5}, {"epochs": 3, "group_by_length": 4}), "endless": (6, {"epochs": None})}


@pytest.fixture(scope="module", params=[*ONE_RANK, "two ranks"])
def found(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    if request.param in ONE_RANK:
        return evaluating.findings(str(folder), *ONE_RANK[request.param])
    # torchrun's own TCP store would listen on every interface, so the ranks meet through files.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/meeting", "--rdzv-id=0"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    run([*launch, ROOT / "tests" / "workers" / "evaluating.py", folder], env=environment)
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    return first


def token_mean(model, sequences):
    ids = [torch.tensor([sequence]) for sequence in sequences]
    return np.average([model(one, labels=one).loss.item() for one in ids], weights=[one.numel() - 1 for one in ids])


@pytest.mark.parametrize("task", ["padded", "packed", "sft"])
def test_the_loss_is_a_mean_over_tokens(found, task):
    assert found[task]["losses"] == pytest.approx([token_mean(model_for(task), DOCUMENTS)] * 2, abs=1e-5)


def test_the_loss_of_blocks_counts_each_rows_last_target(found):
    tokens = [token for document in DOCUMENTS for token in document]
    blocks = [tokens[start : start + 11] for start in range(0, 10 * len(found["blocks"]["predictions"]), 10)]
    assert found["blocks"]["losses"] == pytest.approx([token_mean(model_for("blocks"), blocks)] * 2, abs=1e-5)


def test_each_document_is_predicted_once_and_in_order(found):
    model = model_for("padded")
    for logits, document in zip(found["padded"]["predictions"], DOCUMENTS, strict=True):
        alone = model(torch.tensor([document])).logits[0].detach()
        np.testing.assert_allclose(logits[: len(document)], alone, atol=1e-4)
    for labels, *lengths in found["padded"]["scored"]:
        assert [[label for label in row if label != -100] for row in labels] == [one[1:] for one in DOCUMENTS]
        assert lengths == [9, 9, 9]


@pytest.mark.parametrize("task", LABELS)
def test_a_classifier_is_scored_on_each_example_once(found, task):
    model, examples = model_for(task), zip(DOCUMENTS, LABELS[task], strict=True)
    alone = [model(torch.tensor([document]), labels=torch.tensor([label])) for document, label in examples]
    assert found[task]["losses"] == pytest.approx([np.mean([one.loss.item() for one in alone])] * 2, abs=1e-5)
    np.testing.assert_allclose(found[task]["predictions"], [one.logits[0].tolist() for one in alone], atol=1e-4)
    assert found[task]["scored"] == [[LABELS[task], 9, 9, 9]] * 2


def test_metrics_by_batch_get_no_filler_and_learn_which_batch_is_the_last(found):
    labels, inputs, is_last = zip(*found["by batch"]["steps"], strict=True)
    assert np.concatenate(labels).tolist() == np.concatenate(inputs).tolist() == LABELS["classes"]
    assert list(is_last) == [False] * (found["by batch"]["counted"] - 1) + [True]


def test_seq2seq_generates_what_each_example_would_alone(found):
    model, losses = model_for("pairs"), []
    for generated, condition, response in zip(found["pairs"]["predictions"], CONDITIONS, DOCUMENTS, strict=True):
        ids = torch.tensor([[*condition, 1]])
        alone = model.generate(ids, max_length=5)[0].tolist()
        assert generated[: len(alone)] == alone
        losses.append(model(ids, labels=torch.tensor([[*response, 1]])).loss.item())
    expected = np.average(losses, weights=[len(response) + 1 for response in DOCUMENTS])
    assert found["pairs"]["losses"] == pytest.approx([expected] * 2, rel=1e-5)


def test_seq2seq_continues_each_prompt_once(tmp_path):
    corpus = ad.tokenize([{"prompt": text} for text in ("a", "hello", "so")], "bytes")
    model = tiny_model(initializer_range=0.2, pad_token_id=258).eval()
    settings = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, predict_with_generate=True, report_to=[])
    batches = ad.Batches(ad.pad(corpus, 6, side="left"), 2, format="generation")
    generated = evaluating.Seq2SeqTrainer(model, settings).predict(batches, max_new_tokens=2).predictions
    alone = [model.generate(torch.tensor(prompt)[None].long(), max_new_tokens=2)[0, -2:].tolist() for prompt in corpus]
    assert generated[:, 6:8].tolist() == alone


def test_an_evaluation_that_fails_leaves_the_trainer_as_it_was(tmp_path):
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    settings.average_tokens_across_devices = True
    trainer = evaluating.Trainer(model_for("padded"), settings, compute_metrics=lambda found: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate(evaluating.batches_for("padded", 4))
    assert settings.average_tokens_across_devices and not {"compute_loss", "prediction_step"} & set(vars(trainer))


def test_only_a_dropped_last_batch_leaves_rows_out_of_an_evaluation():
    rows = numbered_rows(7)
    assert numbers(for_evaluation(ad.Batches(rows, 2, skip=[(0, 1)]))) == numbers(ad.Batches(rows, 2, shuffle=False))
    assert numbers(for_evaluation(ad.Batches(rows, 2, last="drop"))) == numbers(ad.Batches(rows, 2, shuffle=False))[:3]


def test_an_endless_mixture_needs_a_number_of_rows_to_be_evaluated():
    sources = {"a": numbered_rows(3), "b": numbered_rows(4)}
    with pytest.raises(ad.DataError, match="endless.*num_rows="):
        for_evaluation(ad.Batches(ad.mix(sources), 2))
    assert len(for_evaluation(ad.Batches(ad.mix(sources, num_rows=6), 2))) == 3
