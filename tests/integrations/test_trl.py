"""TRL's trainers on `Batches`, against the same trainers on their own data sets."""

import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
import warnings

import datasets
import huggingface_hub
import pytest
import safetensors.torch
import torch
import trl

import agnostic_data as ad
import agnostic_torch
from helpers import ROOT, write_jsonl
from workers.trl_ranks import batches, figures, lora_run, model, pair_figures, records, tokenizer, trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)
COLUMNS = {"DPO": ["ref_chosen_logps", "ref_rejected_logps"], "Reward": ["margin"]}


class DPOTrainer(agnostic_torch.TrainerMixin, trl.DPOTrainer):
    pass


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [("SFT", ad.pad, {}), ("SFT", ad.pack, {}), ("DPO", ad.pad, {}), ("Reward", ad.pad, {"pad_id": 5})],
)
def test_losses_equal_stock_trls(kind, layout, options, lora, tmp_path):
    theirs, ours = datasets.Dataset.from_list(records(kind)), batches(kind, 8, layout, **options)
    found = []
    for data in (theirs, ours):
        run = trainer(kind, tmp_path, data, {"a": data}, stock=data is theirs, lora=lora, pad_to_multiple_of=None)
        run.train()
        run.evaluate()
        run.evaluate(data)
        found.append({name: value for name, value in figures(run).items() if kind != "SFT" or "num_tok" not in name})
    assert found[0]["0 loss"] != found[0]["1 loss"] and "3 eval_a_loss" in found[0]
    assert found[1] == pytest.approx(found[0], abs=1e-5, rel=1e-5)


def scored(kind, columns=None):
    """The preferences, with the columns that this trainer reads, as records and as rows."""
    columns = columns or COLUMNS[kind]
    values = {"margin": 0.7, "ref_chosen_logps": -2.3, "ref_rejected_logps": -1.1}
    given = [{**one, **{name: values[name] * (n % 4) for name in columns}} for n, one in enumerate(records(kind))]
    return given, ad.pad(ad.tokenize(given, tokenizer(), columns=columns), 20)


def served(rows, extras=()):
    return ad.Batches(rows, 4, shuffle=False, format="transformers", extras=extras)


def losses_of(run, data):
    """Each update takes 4 preferences and then 3, in their own order."""
    run.train()
    return [*(log["loss"] for log in run.state.log_history[:-1]), run.evaluate(data)["eval_loss"]]


def stock_in_order(kind, folder, data, **options):
    run = trainer(kind, folder, data, stock=True, per_device_train_batch_size=4, pad_to_multiple_of=None, **options)
    run._get_train_sampler = torch.utils.data.SequentialSampler  # transformers 4.57 has no option for this.
    return run


def test_margins_give_stock_trls_losses(tmp_path):
    given, rows = scored("Reward")
    theirs, ours, plain = datasets.Dataset.from_list(given), served(rows, ["margin"]), batches("Reward", 4)
    expected = losses_of(stock_in_order("Reward", tmp_path, theirs), theirs)
    assert losses_of(trainer("Reward", tmp_path, ours), ours) == pytest.approx(expected, abs=1e-4)
    assert losses_of(trainer("Reward", tmp_path, plain), plain) != pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("added", "options"), [("records", {}), ("later", {"precompute_ref_log_probs": True})])
def test_stored_log_probabilities_give_stock_trls_losses_with_no_reference_model(added, options, tmp_path):
    theirs = datasets.Dataset.from_list(records("DPO"))
    stock = stock_in_order("DPO", tmp_path, theirs, precompute_ref_log_probs=True)
    stored = {name: [float(value) for value in stock.train_dataset[name]] for name in COLUMNS["DPO"]}
    if added == "records":
        given = [{**one, **{name: stored[name][n] for name in stored}} for n, one in enumerate(records("DPO"))]
        corpus = ad.tokenize(given, tokenizer(), columns=list(stored))
    else:
        corpus = ad.tokenize(records("DPO"), tokenizer())
        for name, values in stored.items():
            corpus = corpus.with_column(name, values)
    ours = served(ad.pad(corpus, 20), list(stored))
    config = trainer("DPO", tmp_path, ours, **options).args
    run = DPOTrainer(model("DPO"), args=config, train_dataset=ours, processing_class=tokenizer())
    assert losses_of(run, ours) == pytest.approx(losses_of(stock, theirs), abs=1e-4)
    assert run.ref_model is None and config.precompute_ref_log_probs == bool(options)
    with pytest.raises(ad.DataError, match="Give the trainer a ref_model|Leave it out"):
        run.evaluate(batches("DPO", 4))


def test_a_reference_model_runs_only_on_batches_without_stored_log_probabilities(tmp_path):
    run, calls = trainer("DPO", tmp_path, served(scored("DPO")[1], COLUMNS["DPO"]), batches("DPO", 4)), []
    run.ref_model.register_forward_pre_hook(lambda *_: calls.append(run.model.training))
    expected = trainer("DPO", tmp_path, batches("DPO", 4)).evaluate(batches("DPO", 4))["eval_loss"]
    assert run.evaluate()["eval_loss"] == pytest.approx(expected)
    run.train()
    assert calls == [False, False]


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_a_column_that_the_loss_reads_is_never_ignored(kind, tmp_path):
    rows = scored(kind)[1]
    says = re.escape(f"Pass extras={['document', *COLUMNS[kind]]}")
    with pytest.raises(ad.DataError, match=says):
        trainer(kind, tmp_path, served(rows, ["document"]))
    with pytest.raises(ad.DataError, match=says):
        trainer(kind, tmp_path, batches(kind, 4)).evaluate(served(rows, ["document"]))


def test_stored_log_probabilities_that_cannot_serve_are_refused(tmp_path):
    with pytest.raises(ad.DataError, match="needs ref_rejected_logps with it"):
        trainer("DPO", tmp_path, served(scored("DPO", ["ref_chosen_logps"])[1], ["ref_chosen_logps"]))
    with pytest.raises(ad.DataError, match="Leave sync_ref_model out"):
        trainer("DPO", tmp_path, served(scored("DPO")[1], COLUMNS["DPO"]), sync_ref_model=True)


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_the_evaluation_loss_is_a_mean_over_pairs(kind, tmp_path):
    run = trainer(kind, tmp_path, batches(kind, 7))
    assert run.evaluate(batches(kind, 3))["eval_loss"] == pytest.approx(run.evaluate(batches(kind, 7))["eval_loss"])


@pytest.mark.parametrize("data", [records("SFT"), [{"text": "abcd"}, {"text": "hg"}]])
def test_a_dataset_is_evaluated_as_usual_when_training_on_batches(data, tmp_path):
    theirs = datasets.Dataset.from_list(data)
    expected = trainer("SFT", tmp_path, theirs, theirs, stock=True).evaluate()["eval_loss"]
    assert trainer("SFT", tmp_path, batches("SFT", 4), theirs).evaluate()["eval_loss"] == pytest.approx(expected)


def test_sft_learns_the_last_target_of_a_block(tmp_path):
    rows = ad.blocks(ad.Corpus.from_tokens([[2, 3, 5, 7, 4, 9, 6, 8, 2]]), 4)
    plain = ad.Batches(rows, 2)[0]
    logits = model("SFT")(torch.tensor(plain["input_ids"])).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(plain["targets"]).long())
    run = trainer("SFT", tmp_path, ad.Batches(rows, 2, format="transformers", epochs=None), max_steps=1)
    assert run.train().training_loss == pytest.approx(expected.item(), abs=1e-5)


def test_predicted_rewards_have_a_row_for_each_pair(tmp_path):
    run, whole = trainer("Reward", tmp_path, batches("Reward", 7)), batches("Reward", 7, pad_id=0)[0]
    sides = [run.model(torch.tensor(whole[f"{side}_input_ids"])).logits for side in ("chosen", "rejected")]
    found = run.predict(batches("Reward", 3)).predictions
    torch.testing.assert_close(torch.tensor(found), torch.cat(sides, dim=1))


def test_dpo_predicts_both_sides_of_each_pair(tmp_path):
    found = trainer("DPO", tmp_path, batches("DPO", 7)).predict(batches("DPO", 3))
    assert found.predictions.shape == (7, 20, 2, 10)
    assert found.label_ids[..., 1].tolist() == batches("DPO", 7)[0]["rejected_input_ids"].tolist()


def test_two_ranks_agree_with_one_and_resume_on_one(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "tests/workers/trl_ranks.py", tmp_path]
    ranks = [subprocess.Popen([*command, rank], env={**os.environ, **loopback}) for rank in "01"]
    try:
        unbroken = lora_run(tmp_path / "unbroken")
        unbroken.train()
        expected = {kind: pair_figures(kind, tmp_path / "alone") for kind in ("DPO", "Reward")}
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for kind, found in json.loads((tmp_path / "0.json").read_text()).items():
        assert found == pytest.approx(expected[kind], abs=1e-5, rel=1e-5)

    assert [path.name for path in (tmp_path / "stopped").glob("checkpoint-*")] == ["checkpoint-3"]
    resumed = lora_run(tmp_path / "stopped")
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == unbroken.state.global_step > 3
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[(name, True) for name in ("packing", "padding_free", "assistant_only_loss", "shuffle_dataset")],
        *[("max_length", 8), ("completion_only_loss", False), ("pad_to_multiple_of", 8)],
    ],
)
def test_an_option_that_would_do_nothing_is_refused(option, value, tmp_path):
    with pytest.raises(ad.DataError, match=f"Leave {option} out"):
        trainer("SFT", tmp_path, batches("SFT", 4), **{option: value})


def test_options_that_the_batches_meet_pass_in_silence(tmp_path):
    packed = batches("SFT", 4, ad.pack)
    options = {"packing": True, "max_length": 20, "dataset_kwargs": {"skip_prepare_dataset": True}}
    with warnings.catch_warnings(action="error", category=ad.DataWarning):
        assert trainer("SFT", tmp_path, packed, packed, **options).train().global_step == 2 * len(packed)


@pytest.mark.parametrize(
    ("kind", "data", "options", "says"),
    [
        ("SFT", ("SFT", 4, ad.pad, None), {}, 'Pass format="transformers"'),
        ("SFT", ("DPO", 4), {}, "Use DPOTrainer"),
        ("SFT", ("DPO", 4, ad.pack), {}, "Use DPOTrainer"),
        ("DPO", ("DPO", 4, ad.pack), {}, "lay them out with ad.pad"),
        ("DPO", ("DPO", 4, ad.pad, None), {}, 'row. Pass format="transformers"'),
        ("Reward", ("SFT", 4), {}, "Read the records with ad.Preference"),
        ("DPO", ("DPO", 4), {"precompute_ref_log_probs": True}, "precompute_ref_log_probs .* Leave it out"),
    ],
)
def test_what_cannot_work_is_refused(kind, data, options, says, tmp_path):
    with pytest.raises(ad.DataError, match=says):
        trainer(kind, tmp_path, batches(*data), **options)


def test_a_version_without_the_private_name_is_refused(monkeypatch, tmp_path):
    monkeypatch.delattr(trl.SFTTrainer, "_prepare_dataset")
    with pytest.raises(ad.DataError, match="no _prepare_dataset.*Install trl=="):
        trainer("SFT", tmp_path, batches("SFT", 4))


def test_the_example_trains_an_adapter(monkeypatch, tmp_path):
    letters, example = tokenizer(), ROOT / "examples" / "trl_lora.py"
    letters.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<eos>{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    for part in (letters, model("SFT")):
        part.save_pretrained(tmp_path / "model")
    write_jsonl(
        tmp_path / "chats.jsonl",
        [{"messages": [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "def"}]}],
    )
    monkeypatch.setattr(sys, "argv", ["trl_lora", "chats.jsonl", str(tmp_path / "model")])
    with contextlib.chdir(tmp_path):
        runpy.run_path(str(example))
    weights = safetensors.torch.load_file(tmp_path / "lora-model" / "adapter_model.safetensors")
    assert {bool(weight.any()) for name, weight in weights.items() if "lora_B" in name} == {True}  # They start at 0.


def test_label_smoothing_learns_every_target_of_a_block(tmp_path):
    blocks = ad.blocks(ad.Corpus.from_tokens([[3, 4, 5, 6, 7, 3, 5, 7, 4]]), 4)
    options = {"label_smoothing_factor": 0.1, "loss_type": "nll", "max_steps": 1, "gradient_accumulation_steps": 2}
    run = trainer("SFT", tmp_path, ad.Batches(blocks, 1, format="transformers"), **options)
    inputs, targets = map(torch.from_numpy, ad.Batches(blocks, 2, format="xy")[0])
    expected = torch.nn.functional.cross_entropy(model("SFT")(inputs).logits.mT, targets.long(), label_smoothing=0.1)
    assert run.train().training_loss == pytest.approx(expected.item(), abs=1e-4)
