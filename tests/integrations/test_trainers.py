import copy

import lightning
import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator

import agnostic_data as ad
import agnostic_torch
from agnostic_torch import dataloader
from dpo import dpo_loss
from helpers import MARKERS, ROOT, numbered_rows, numbers, random_corpus, tiny_model

DATA = ROOT / "examples" / "data"
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)


def one_batch(rows, **options):
    return next(iter(dataloader(ad.Batches(rows, len(rows) + 1, **options))))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_sft_loss_is_the_same_packed_padded_and_alone(kind, attention):
    model = tiny_model(kind, attention=attention, initializer_range=0.2)
    corpus = ad.tokenize(DATA / "chats.jsonl", "bytes", schema=ad.Chat(template=MARKERS))
    total = count = 0
    for batch in dataloader(ad.Batches(ad.pad(corpus, 400), 1, width="longest")):
        losses = torch.nn.functional.cross_entropy(
            model(batch["input_ids"]).logits.mT, batch["targets"], reduction="none"
        )
        total, count = total + (losses * batch["loss_weights"]).sum().item(), count + batch["loss_weights"].sum().item()
    for rows in (ad.pack(corpus, 400), ad.pad(corpus, 400), ad.pad(corpus, 400, side="left")):
        assert model(**one_batch(rows, format="transformers")).loss.item() == pytest.approx(total / count, abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dpo_loss_is_the_same_packed_and_padded(kind):
    model, reference = (tiny_model(kind, initializer_range=scale) for scale in (0.05, 0.02))
    corpus = ad.tokenize(DATA / "preferences.jsonl", "bytes")
    padded = next(iter(dataloader(ad.Batches(ad.pad(corpus, 160), 12))))

    def log_probability(model, side):
        logits = model(padded[f"{side}_input_ids"]).logits.log_softmax(-1)
        return (logits.gather(-1, padded[f"{side}_targets"][..., None])[..., 0] * padded[f"{side}_loss_weights"]).sum(
            -1
        )

    chosen, rejected = (
        log_probability(model, side) - log_probability(reference, side) for side in ("chosen", "rejected")
    )
    expected = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean().item()
    assert dpo_loss(model, reference, one_batch(ad.pack(corpus, 320))).item() == pytest.approx(expected, abs=1e-5)
    assert expected != pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_rows_last_target_is_learned_through_shift_labels(kind):
    model, rows = tiny_model(kind), ad.blocks(random_corpus(), 8, tail="drop")
    plain = next(iter(dataloader(ad.Batches(rows, 4))))
    expected = torch.nn.functional.cross_entropy(model(plain["input_ids"]).logits.mT, plain["targets"])
    torch.testing.assert_close(
        model(**next(iter(dataloader(ad.Batches(rows, 4, format="transformers"))))).loss, expected
    )


def test_the_flash_attention_keys_cover_the_flattened_batch():
    batch = one_batch(ad.pack(ad.Corpus.from_tokens([[11, 12, 13], [21, 22]]), 7), format="transformers")
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1], [0, 1, 2, 3, 4, 5, 6]]
    assert batch["labels"][0].tolist() == [-100, 12, 13, -100, 22, -100, -100] and batch["labels"].dtype == torch.int64
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 5, 7, 14]
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_k"], batch["use_cache"]) == (torch.int32, 7, False)
    assert "attention_mask" not in batch


def test_accumulated_gradients_equal_those_of_the_whole_batch():
    rows, model = ad.pack(random_corpus(12, pairs=True), 64), tiny_model()
    whole = copy.deepcopy(model)
    whole(**next(iter(dataloader(ad.Batches(rows, 16, format="transformers"))))).loss.backward()
    loader = dataloader(ad.Batches(rows, 16, accumulate=4, format="transformers"))
    batch = next(iter(loader))
    assert (batch["labels"][3] == -100).all()
    for micro in range(4):
        model(
            **{name: value[micro] for name, value in batch.items()}, num_items_in_batch=loader.num_targets()
        ).loss.backward()
    torch.testing.assert_close([one.grad for one in model.parameters()], [one.grad for one in whole.parameters()])


def test_encoder_decoder_and_masked_models_take_their_formats():
    sizes = {"vocab_size": 64, "d_model": 16}
    t5 = transformers.T5Config(**sizes, d_ff=16, d_kv=4, num_layers=1, decoder_start_token_id=0)
    bart = transformers.BartConfig(**sizes, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)
    corpus = ad.Corpus.from_tokens([[7, 8]], conditions=[[5, 6, 9]], eos=1, pad=0)
    for config in (t5, bart):
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        expected = model(input_ids=torch.tensor([[5, 6, 9, 1]]), labels=torch.tensor([[7, 8, 1]])).loss
        torch.testing.assert_close(model(**one_batch(ad.pad(corpus, 9), format="encoder_decoder")).loss, expected)
    batch = one_batch(ad.pad(corpus, 9), format="transformers", transform=ad.MaskedLM(3, 64, probability=1, keep=[1]))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, hidden_size=12, num_hidden_layers=1))
    assert batch["labels"][0].tolist() == [-100] * 3 + [7, 8] + [-100] * 4 and bert(**batch).loss.isfinite()


def test_left_padded_prompts_generate_what_they_would_alone():
    model, corpus = tiny_model(initializer_range=0.2), ad.tokenize([{"prompt": "a"}, {"prompt": "hello"}], "bytes")
    batch = next(iter(dataloader(ad.Batches(ad.pad(corpus, 8, side="left"), 2, format="generation"))))
    documents, options = batch.pop("document"), {"max_new_tokens": 4, "pad_token_id": 258}
    for row, document in zip(model.generate(**batch, **options), documents, strict=True):
        assert (
            row[-4:].tolist() == model.generate(torch.tensor(corpus[document])[None].long(), **options)[0, -4:].tolist()
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_check_passes_what_isolates_and_catches_what_leaks(dtype):
    for model in (
        tiny_model("llama"),
        tiny_model("gpt2"),
        tiny_model("mixtral", num_key_value_heads=2, intermediate_size=32),
    ):
        agnostic_torch.check_packing(model.to(dtype).train())
        assert model.training
    for kind in ("bloom", "mamba"):
        with pytest.raises(ad.DataError, match="see each other.*Use ad.pad"):
            agnostic_torch.check_packing(tiny_model(kind, attention="eager").to(dtype))


class RecordingTrainer(agnostic_torch.TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *arguments):
        self.seen.append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *arguments)


@pytest.mark.parametrize("workers", [0, 1])
def test_trainer_resumed_in_its_second_epoch_equals_an_unbroken_run(tmp_path, workers):
    batches = ad.Batches(ad.pack(random_corpus(), 32), 3, format="transformers")

    def train(checkpoint):
        options = {
            "gradient_accumulation_steps": 2,
            "save_steps": 6,
            "dataloader_num_workers": workers,
            "use_cpu": True,
        }
        settings = transformers.TrainingArguments(tmp_path, num_train_epochs=3, disable_tqdm=True, **options)
        trainer = RecordingTrainer(tiny_model(), settings, train_dataset=batches, eval_dataset=batches)
        trainer.seen = []
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = train(None), train(str(tmp_path / "checkpoint-6"))
    assert len(batches) in (7, 8)
    assert unbroken.seen == [batch["input_ids"].tolist() for batch in ad.Batches(batches.rows, 3, epochs=3)]
    assert resumed.seen == unbroken.seen[len(batches) + 4 :]
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    assert 4 < resumed.evaluate()["eval_loss"] < 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'format="transformers"'),
        ({"accumulate": 2}, "accumulates by itself"),
    ],
)
def test_trainer_refuses_batches_that_it_would_misuse(tmp_path, options, message):
    batches = ad.Batches(numbered_rows(8), **{"batch_size": 2, **options})
    with pytest.raises(ad.DataError, match=message):
        RecordingTrainer(
            tiny_model(), transformers.TrainingArguments(tmp_path, use_cpu=True), train_dataset=batches
        ).train()


class RecordingModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.seen = tiny_model(), []

    def training_step(self, batch):
        self.seen.append(batch["input_ids"].tolist())
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(("workers", "epochs", "stop"), [(0, 1, 8), (1, 1, 8), (0, 1, 5), (0, 1, 10), (0, None, 8)])
def test_lightning_resumed_at_any_step_equals_an_unbroken_run(tmp_path, workers, epochs, stop):
    rows = ad.pack(random_corpus(), 32)
    batches = ad.Batches(rows, 5, epochs=epochs, format="transformers")

    def train(checkpoint):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        module = RecordingModule()
        lightning.Trainer(max_steps=15, callbacks=saving, **quiet).fit(
            module, dataloader(batches, num_workers=workers), ckpt_path=checkpoint
        )
        return module

    unbroken, resumed = train(None), train(tmp_path / f"step={stop}.ckpt")
    assert unbroken.seen == [batch["input_ids"].tolist() for batch in ad.Batches(rows, 5, epochs=3)]
    assert resumed.seen == unbroken.seen[stop:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_accelerate_leaves_the_loader_as_it_is_and_saves_its_state(tmp_path):
    batches = ad.Batches(numbered_rows(12), 2)
    first, second = Accelerator(cpu=True), Accelerator(cpu=True)
    iterator = iter(first.prepare(dataloader(batches)))
    seen = numbers([next(iterator), next(iterator)])
    first.save_state(tmp_path)
    resumed = second.prepare(dataloader(batches))
    second.load_state(tmp_path)
    assert seen + numbers(resumed) == numbers(batches)
