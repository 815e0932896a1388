"""Extras and labels, as PyTorch, JAX and Trainer get them."""

import jax
import numpy as np
import pytest
import torch
import transformers
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import agnostic_data as ad
import agnostic_jax
from agnostic_torch import TrainerMixin, dataloader
from helpers import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::agnostic_data.DataWarning")
EXTRAS = ["document", "source", "label", "score", "flag"]


def corpus_with(labels):
    records = [{"text": "ab", "label": label, "score": i / 4, "flag": i % 2 == 0} for i, label in enumerate(labels)]
    return ad.tokenize(records, "bytes", schema=ad.Text("text"), columns=EXTRAS[2:])


def test_torch_gets_extras_that_can_index():
    batch = next(iter(dataloader(ad.Batches(ad.pad(corpus_with([2**40, 1]), 4), 2, shuffle=False, extras=EXTRAS))))
    assert [batch[name].dtype for name in EXTRAS] == [torch.int64] * 3 + [torch.float32, torch.bool]
    assert batch["label"].tolist() == [2**40, 1]


@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("layout", [ad.pad, ad.pack])
def test_jax_splits_extras_along_the_axes_that_they_have(layout, accumulate):
    batches = ad.Batches(layout(corpus_with(range(7)), 8), 8, extras=EXTRAS, accumulate=accumulate)
    mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "sequence"))
    batch = next(iter(agnostic_jax.dataset(batches, NamedSharding(mesh, PartitionSpec("data", "sequence")))))
    axes = [None] * bool(accumulate) + ["data"] + ["sequence"] * (layout is ad.pack)
    assert [batch[name].dtype for name in EXTRAS] == [np.int32] * 3 + [np.float32, np.bool_]
    for name in EXTRAS:
        assert (batch[name].tolist(), batch[name].sharding.spec) == (batches[0][name].tolist(), PartitionSpec(*axes))


def test_a_float_that_32_bits_cannot_hold_is_refused_and_can_be_scaled():
    def labels(values, **options):
        records = [{"text": "ab", "label": value} for value in values]
        corpus = ad.tokenize(records, "bytes", schema=ad.Text("text"), columns=["label"], **options)
        return ad.Batches(ad.pad(corpus, 4), 2, shuffle=False, extras=["label"])[0]["label"].tolist()

    with pytest.raises(ad.DataError, match=r"'label' is 1e\+60 in document 1.*float32.*map="):
        labels([0.0, 1e60])
    assert labels([0.0, 1e60], map=lambda record: {**record, "label": record["label"] / 1e60}) == [0, 1]


def test_jax_refuses_a_value_that_32_bits_cannot_hold():
    label = 2**31
    batches = ad.Batches(ad.pad(corpus_with([label]), 4), 1, extras=["label"])
    with pytest.raises(ad.DataError, match="label holds values beyond .*32. Turn jax_enable_x64 on"):
        list(agnostic_jax.dataset(batches))
    jax.config.update("jax_enable_x64", True)
    try:
        assert next(iter(agnostic_jax.dataset(batches)))["label"].tolist() == [label]
    finally:
        jax.config.update("jax_enable_x64", False)


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def trainer_for(kind, model, batches, folder):
    settings = transformers.TrainingArguments(folder, max_steps=2, use_cpu=True, disable_tqdm=True, save_strategy="no")
    return kind(model, settings, train_dataset=batches, eval_dataset=batches)


@pytest.mark.parametrize("own_loss", [False, True])
def test_compute_loss_gets_all_extras_and_the_model_only_those_that_it_names(own_loss, tmp_path):
    in_model, in_loss = [], []

    class Strict(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model()

        def forward(self, input_ids, attention_mask, labels, score):
            in_model.append(score.tolist())
            return self.inner(input_ids, attention_mask, labels=labels, use_cache=False)

    class Watching(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            in_loss.append(inputs["document"].tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    batches = ad.Batches(ad.pad(corpus_with([0, 1]), 4), 2, shuffle=False, format="transformers", extras=EXTRAS)
    trainer = trainer_for(Watching if own_loss else Trainer, Strict(), batches, tmp_path)
    trainer.train()
    trainer.evaluate()
    assert (in_model, in_loss) == ([[0, 0.25]] * 3, [[0, 1]] * 3 * own_loss)


@pytest.mark.parametrize(("labels", "num_labels", "batch_size"), [([0, 2, 1], 3, 4), ([0.5, -1.0, 2.0], 1, 3)])
def test_trainer_learns_classes_and_numbers(labels, num_labels, batch_size, tmp_path):
    corpus = corpus_with(labels)
    config = tiny_model(num_labels=num_labels, pad_token_id=corpus.special.pad).config
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    batches = ad.Batches(ad.pad(corpus, 4), batch_size, format="classification", extras=["document"])
    trainer = trainer_for(Trainer, model, batches, tmp_path)
    trainer.train()
    alone = model.eval()(torch.tensor([[97, 98, corpus.special.eos]] * 3), labels=torch.tensor(labels)).loss
    assert trainer.evaluate()["eval_loss"] == pytest.approx(alone.item(), abs=1e-5)


def test_trainer_refuses_weights_until_its_loss_is_the_users_own(tmp_path):
    from agnostic_torch import TrainerMixin

    class Stock(TrainerMixin, transformers.Trainer):
        pass

    class Weighing(Stock):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.sum() * 0 + inputs["loss_weights"].sum()

    def train(kind):
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
        rows = ad.pad(ad.Corpus.from_tokens([[5, 6, 7]]), 3)
        batches = ad.Batches(rows, 1, format="transformers", extras=["loss_weights"])
        return kind(transformers.GPT2LMHeadModel(config), arguments, train_dataset=batches).train().training_loss

    with pytest.raises(ad.DataError, match="Override compute_loss"):
        train(Stock)
    assert train(Weighing) == pytest.approx(2, rel=1e-2)


@pytest.mark.parametrize("takes_any", [False, True])
def test_shifted_extras_and_token_types_reach_only_a_model_that_names_them(takes_any, tmp_path):
    in_model, in_loss = set(), set()

    class Strict(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_model()

        def forward(self, input_ids, attention_mask, labels, shift_labels, shift_score):
            return self.inner(input_ids, attention_mask, labels=labels, use_cache=False)

    class Lenient(Strict):
        def forward(self, input_ids, attention_mask, labels, shift_labels, shift_score, **others):
            in_model.update(others)
            return super().forward(input_ids, attention_mask, labels, shift_labels, shift_score)

    class Watching(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            in_loss.update(inputs)
            return super().compute_loss(model, inputs, *args, **kwargs)

    def with_types(batch, random):
        return {**batch, "token_type_ids": np.zeros_like(batch["input_ids"])}

    corpus = ad.Corpus.from_tokens([[3, 4, 5, 6, 7]])
    corpus = corpus.with_token_column("score", np.arange(6.0)).with_token_column("advantage", np.arange(6.0))
    extras = ["score", "advantage", "loss_weights"]
    batches = ad.Batches(ad.blocks(corpus, 2), 2, format="transformers", transform=with_types, extras=extras)
    trainer = trainer_for(Watching, Lenient() if takes_any else Strict(), batches, tmp_path)
    trainer.train()
    trainer.evaluate()
    assert in_model <= {"num_items_in_batch"}
    assert {"shift_advantage", "shift_loss_weights", "token_type_ids"} <= in_loss
