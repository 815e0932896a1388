"""Trainer's resumes, its count of epochs, and its loss."""

import json
import math

import pytest
import torch
import transformers

import agnostic_data as ad
from agnostic_torch import TrainerMixin, dataloader
from helpers import ROOT, numbered_rows, numbers, random_corpus, tiny_model, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::agnostic_data.DataWarning")


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Counter(torch.nn.Module):
    """Notes the rows that it trains on. At a rate of 1, its weight falls by 1 in each update."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids, labels, **more):
        if self.training:
            self.seen += [number for number in input_ids[:, 0].tolist() if 0 < number < 256]
        return {"loss": self.weight * 1}


def trainer_for(folder, batches, model=None, kind=Trainer, **options):
    usual = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "optim": "sgd", "logging_steps": 1}
    usual |= {"learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "steps" if "save_steps" in options else "no"}
    args = transformers.TrainingArguments(str(folder), **{**usual, **options})
    return kind(model or Counter(), args, train_dataset=batches, eval_dataset=batches)


def trained(folder, batches, checkpoint=None, **options):
    trainer = trainer_for(folder, batches, **options)
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return trainer


def rows(size, count=22, **options):
    return ad.Batches(numbered_rows(count), size, format="transformers", **options)


def flat(batches):
    return [number for batch in numbers(batches) for number in batch if number < 256]


def logged(trainer, name, beside=None):
    return [entry[name] for entry in trainer.state.log_history if (beside or name) in entry]


@pytest.fixture
def stream_file(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"input_ids": [n, 0]}) + "\n" for n in range(1, 23)))
    return path


@pytest.mark.parametrize(("size", "accumulation"), [(4, 1), (1, 1), (2, 3), (3, 2), (16, 1)])
@pytest.mark.parametrize(("stop", "num_seen"), [(2, 8), (6, 22), (8, 30)])
def test_a_resume_at_another_batch_size_goes_on_with_the_next_row(tmp_path, size, accumulation, stop, num_seen):
    trained(tmp_path, rows(4), save_steps=stop, max_steps=stop, lr_scheduler_type="constant")
    options = {"gradient_accumulation_steps": accumulation, "restore_callback_states_from_checkpoint": size == 2}
    resumed = trained(tmp_path, rows(size), stop, eval_strategy="epoch", **options)

    assert resumed.model.seen == flat(rows(4, epochs=3))[num_seen:]
    whole_epochs, in_epoch = divmod(num_seen, 22)
    sizes = [22 - in_epoch] + [22] * (2 - whole_epochs)
    num_updates = stop + sum(math.ceil(num_rows / (size * accumulation)) for num_rows in sizes)
    assert resumed.state.global_step == resumed.state.max_steps == num_updates
    assert logged(resumed, "epoch", "eval_loss") == list(range(whole_epochs + 1, 4))
    epochs = logged(resumed, "epoch", "loss")[stop:]
    assert epochs == sorted(set(epochs)) and epochs[0] > num_seen / 22 and resumed.state.num_train_epochs == 3
    assert max(resumed.lr_scheduler.get_last_lr()) == 0 and min(logged(resumed, "learning_rate")) > 0


def test_a_run_that_changed_its_batch_size_resumes_again(tmp_path):
    options = {"num_train_epochs": 2.5, "save_steps": 3}
    trained(tmp_path, rows(8), **options)
    once = trained(tmp_path, rows(2), 3, **options)
    twice = trained(tmp_path, rows(2), 9, **options)
    assert once.model.seen == flat(rows(2, epochs=3))[22:56] and twice.model.seen == once.model.seen[12:]
    assert logged(twice, "learning_rate") == logged(once, "learning_rate")
    assert trained(tmp_path, rows(2), once.state.global_step, **options).model.seen == []


@pytest.mark.parametrize("limit", [{"num_train_epochs": 3}, {"max_steps": 40}])
@pytest.mark.parametrize(("size", "skip"), [({0: 1, 4: 4}, None), (2, [(1, 4)])])
def test_epochs_of_unequal_lengths_lose_no_row(tmp_path, size, skip, limit):
    options = {"skip": skip} if skip else {}
    endless = iter(rows(size, epochs=limit.get("num_train_epochs"), **options))
    expected = flat(batch for _, batch in zip(range(40), endless, strict=False))
    assert trained(tmp_path, rows(size, **options), **limit).model.seen == expected


@pytest.mark.parametrize("other", [{"seed": 1}, {"count": 23}])
def test_a_checkpoint_of_other_data_is_refused_until_its_position_is_ignored(tmp_path, other):
    trained(tmp_path, rows(4), save_steps=2, max_steps=2)
    with pytest.raises(ad.DataError, match="checkpoint-2.*ignore_data_skip=True"):
        trained(tmp_path, rows(4, **other), 2, max_steps=4)
    resumed = trained(tmp_path, rows(4, **other), 2, max_steps=4, ignore_data_skip=True)
    assert resumed.model.seen == flat(rows(4, **other))[:8]


@pytest.mark.parametrize(("kind", "read"), [("corpus", ad.tokenize), ("stream", ad.stream)])
def test_a_checkpoint_of_the_second_release_resumes(tmp_path, stream_file, kind, read):
    batches = ad.Batches(ad.pad(read(stream_file, "bytes"), 4), 2, format="transformers")
    options = {"max_steps": 12, "save_steps": 2, "gradient_accumulation_steps": 2}
    unbroken = trained(tmp_path, batches, **options).model.seen
    saved = json.loads((ROOT / "tests" / "fixtures" / "trainer-states-2.json").read_text())[kind]
    known = vars(transformers.TrainerState())
    saved = {name: value for name, value in saved.items() if name in known}
    (tmp_path / "checkpoint-8" / "trainer_state.json").write_text(json.dumps(saved))
    if kind == "corpus":
        with pytest.raises(ad.DataError, match="only its number of updates"):
            trained(tmp_path, ad.Batches(batches.rows, 4, format="transformers"), 8, **options)
    num_seen = {"corpus": 30, "stream": 32}[kind]  # A corpus's first epoch ends with a short update.
    assert trained(tmp_path, batches, 8, **options).model.seen == unbroken[num_seen:]
    assert trained(tmp_path, batches, 10, **options).model.seen == unbroken[num_seen + 8 :]


@pytest.mark.skipif(not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="needs transformers 5")
@pytest.mark.parametrize("read", [ad.tokenize, ad.stream])
@pytest.mark.parametrize(("event", "step"), [("on_log", 2), ("on_step_begin", 2), ("on_optimizer_step", 3)])
def test_a_checkpoint_on_a_signal_repeats_no_step(tmp_path, stream_file, read, event, step):
    batches = ad.Batches(ad.pad(read(stream_file, "bytes"), 4), 2, format="transformers")
    trainer = trainer_for(tmp_path, batches, max_steps=5, enable_jit_checkpoint=True)
    (manager,) = (one.jit_manager for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager"))

    def request(self, args, state, control, **objects):
        manager.is_checkpoint_requested = state.global_step == 2

    trainer.add_callback(type("Signal", (transformers.TrainerCallback,), {event: request}))
    trainer.train()
    assert trained(tmp_path, batches, step, max_steps=5).model.seen == flat(batches)[2 * step : 10]


def test_a_run_with_no_end_is_refused_until_it_has_max_steps(tmp_path):
    mixture = ad.mix({"a": numbered_rows(4), "b": numbered_rows(6)}, weights={"a": 1, "b": 1})
    for batches in (ad.Batches(mixture, 2, format="transformers"), rows(2, epochs=None)):
        trainer = trainer_for(tmp_path, None, num_train_epochs=1)
        trainer.train_dataset = batches  # As under TRL. Trainer's constructor would ask for max_steps itself.
        with pytest.raises(ad.DataError, match="no end.*max_steps"):
            trainer.train()
        assert len(trained(tmp_path, batches, max_steps=3).model.seen) == 6


def test_epochs_that_would_multiply_are_refused(tmp_path):
    with pytest.raises(ad.DataError, match="epochs=2.*num_train_epochs=3.*num_train_epochs=1"):
        trained(tmp_path, rows(8, epochs=2))
    assert trained(tmp_path, rows(8, epochs=2), num_train_epochs=1).model.seen == flat(rows(8, epochs=2))


def model_and_rows(kind):
    torch.manual_seed(0)
    pairs = random_corpus(5, pairs=True)
    if kind == "t5":
        sizes = {"vocab_size": 64, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "dropout_rate": 0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        return model, ad.pad(pairs, 40), {"format": "encoder_decoder"}
    if kind == "bert":
        sizes = {"vocab_size": 64, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        noise = ad.MaskedLM(3, 64, probability=0.5, keep=[2])
        return transformers.BertForMaskedLM(config), ad.pad(pairs, 40), {"format": "transformers", "transform": noise}
    model = tiny_model()
    model.accepts_loss_kwargs = kind == "llama"
    return model, ad.pad(pairs, 40), {"format": "transformers"}


@pytest.mark.parametrize("kind", ["bert", "t5", "llama", "llama that takes no count"])
def test_accumulation_changes_neither_the_loss_nor_the_gradient(tmp_path, kind):
    whole, layout, options = model_and_rows(kind)
    loss = whole(**next(iter(dataloader(ad.Batches(layout, 8, **options))))).loss
    loss.backward()
    torch.optim.SGD(whole.parameters(), lr=1).step()
    model = model_and_rows(kind)[0]
    trainer = trained(
        tmp_path, ad.Batches(layout, 2, **options), model=model, max_steps=1, gradient_accumulation_steps=4
    )
    assert logged(trainer, "loss") == [pytest.approx(loss.item(), abs=1e-3)]
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_label_smoothing_learns_every_target_of_a_block(tmp_path, accumulation):
    blocks, model = ad.blocks(ad.Corpus.from_tokens([range(3, 20)]), 4), tiny_model(initializer_range=0.2)
    inputs, targets = next(iter(dataloader(ad.Batches(blocks, 4, format="xy"))))
    expected = torch.nn.functional.cross_entropy(model(inputs).logits.mT, targets, label_smoothing=0.1).item()
    options = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": accumulation, "max_steps": 1}
    trainer = trainer_for(tmp_path, ad.Batches(blocks, 4 // accumulation, format="transformers"), model, **options)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)


def test_a_micro_batch_with_no_targets_adds_nothing(tmp_path):
    def first_row_only(batch, random):
        return {**batch, "loss_weights": batch["loss_weights"] * (batch["input_ids"][:, :1] == 1)}

    model = tiny_model()
    model.accepts_loss_kwargs = False
    expected = model(torch.tensor([[1, 0]]), labels=torch.tensor([[1, 0]])).loss.item()
    batches = rows(1, 2, transform=first_row_only)
    trainer = trained(tmp_path, batches, model=model, max_steps=1, gradient_accumulation_steps=2)
    assert logged(trainer, "loss") == [pytest.approx(expected, abs=1e-3)]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_preferences_are_refused_until_the_loss_is_the_users_own(tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * 0 + 7

    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    batches = ad.Batches(ad.pack(ad.tokenize(path, "bytes"), 16), 1, format="transformers")
    with pytest.raises(ad.DataError, match="rejected side.*override compute_loss"):
        trained(tmp_path, batches, model=tiny_model())
    assert logged(trained(tmp_path, batches, model=tiny_model(), kind=Own, max_steps=1), "loss") == [7]


def test_under_lora_the_model_gets_the_fields_that_its_forward_names(tmp_path):
    import peft

    got = []

    class Strict(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, input_ids, attention_mask, labels, document, bonus):
            got.append((document.tolist(), bonus.tolist()))
            return {"loss": self.layer(torch.ones(1)).sum()}

    def add(batch, random):
        return {**batch, "bonus": batch["input_ids"][:, 0] * 2, "unused": batch["input_ids"]}

    model = peft.get_peft_model(Strict(), peft.LoraConfig(target_modules=["layer"]))
    batches = rows(2, 2, shuffle=False, extras=["document", "source"], transform=add)
    trained(tmp_path, batches, model=model, max_steps=1).evaluate()
    assert got == [([0, 1], [2, 4])] * 2
