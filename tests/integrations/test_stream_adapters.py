"""Streams through the loaders and the trainers. The conformance suite checks the batches' contents."""

import itertools
import json
import os
import time
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator

import agnostic_data as ad
import agnostic_jax
import agnostic_torch
from agnostic_jax.datasets import WorkerSteps
from agnostic_torch import dataloader
from helpers import tiny_model, to_numpy, write_jsonl

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)

NUM_FILES, PER_FILE = 5, 5


def watched(record):
    """Note the record's number, and fail if it is the one that a test has chosen."""
    number = record["input_ids"][0]
    with Path(os.environ["TOKENIZED"]).open("a") as log:
        log.write(f"{number}\n")
    if str(number) == os.environ.get("FAILS_AT"):
        raise ValueError("a bad record")
    return record


class Source:
    """Files that are an era each. Their records start with the ids 1, 2, 3 and so on, and give a row each."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "tokenized"
        self.caches = (folder / f"cache{number}" for number in itertools.count())
        records = [{"input_ids": [n, 100 + n, 200 + n], "pad": " " * (n < 10)} for n in range(1, 26)]
        self.paths = [write_jsonl(folder / f"{n}.jsonl", records[n * PER_FILE :][:PER_FILE]) for n in range(NUM_FILES)]

    def batches(self, size=2, **options):
        """Batches on an empty cache."""
        era_bytes = self.paths[0].stat().st_size
        stream = ad.stream(self.paths, "bytes", map=watched, era_bytes=era_bytes, cache_dir=next(self.caches))
        self.log.write_text("")
        return ad.Batches(ad.pad(stream, 4), size, **options)

    def tokenized(self):
        return {int(number) for number in self.log.read_text().split()}


@pytest.fixture
def source(tmp_path, monkeypatch):
    source = Source(tmp_path)
    monkeypatch.setenv("TOKENIZED", str(source.log))
    return source


def numbers(batches):
    """The records in each batch. Filler has none of their numbers."""
    firsts = (to_numpy(batch["input_ids"])[..., 0].ravel().tolist() for batch in batches)
    return [[number for number in step if number <= NUM_FILES * PER_FILE] for step in firsts]


def flat(steps):
    return [number for step in steps for number in step]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [2, 5])
def test_each_pass_ends_with_the_stream_and_the_next_is_a_new_epoch(source, workers, size):
    loader = dataloader(source.batches(size), num_workers=workers)
    length = len(loader)
    first, second = numbers(loader), numbers(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(1, 26)) and first != second
    assert first + second == numbers(source.batches(size, epochs=2))
    assert len(loader) == length


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_resumes_on_an_empty_cache_without_tokenizing_what_lies_behind(source, workers):
    expected = numbers(source.batches())
    loader = dataloader(source.batches(), num_workers=workers)
    assert numbers(itertools.islice(loader, 8)) == expected[:8]
    resumed = dataloader(source.batches(), num_workers=workers)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert numbers(resumed) == expected[8:]
    assert source.tokenized() == set(flat(expected)[3 * PER_FILE :])


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_loop_after_a_break_gives_other_rows_if_shuffled_and_reads_no_further(source, shuffle):
    expected = numbers(source.batches(shuffle=shuffle))
    loader = dataloader(source.batches(shuffle=shuffle))
    assert numbers(itertools.islice(loader, 2)) == expected[:2]
    next(iter(loader))
    assert numbers(itertools.islice(loader, 2)) == (expected[2:4] if shuffle else expected[:2])
    assert source.tokenized().isdisjoint(expected[-1])


@pytest.mark.parametrize("feed", ["torch", "torch workers", "accelerate", "grain"])
def test_a_failure_comes_at_the_step_that_needs_its_era(source, monkeypatch, feed):
    expected = numbers(source.batches(1))
    batches = source.batches(1)
    monkeypatch.setenv("FAILS_AT", str(expected[3 * PER_FILE][0]))
    accelerator = Accelerator(cpu=True)
    loader = dataloader(batches, num_workers=2 if feed == "torch workers" else 0)
    if feed == "accelerate":
        loader = accelerator.prepare(loader)
    seen = []
    with pytest.raises(ad.DataError, match="a bad record"):
        for batch in agnostic_jax.dataset(batches) if feed == "grain" else loader:
            seen += numbers([batch])
            time.sleep(0.002)  # Only a slow consumer is prefetched for.
    assert seen == expected[: 3 * PER_FILE]


@pytest.mark.parametrize("size", [2, 5])
def test_accelerate_ends_an_accumulation_with_the_streams_last_batch(source, size):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=100)
    updates, gathered = [], []
    for batch in accelerator.prepare(dataloader(source.batches(size))):
        with accelerator.accumulate():
            updates.append(accelerator.sync_gradients)
        gathered += accelerator.gather_for_metrics(batch["input_ids"][:, 0]).tolist()
    assert updates == [False] * (len(updates) - 1) + [True]
    assert sorted(gathered) == list(range(1, 26))


def test_grain_resumes_a_stream_without_tokenizing_what_lies_behind(source):
    expected = numbers(source.batches())
    iterator = iter(agnostic_jax.dataset(source.batches()))
    assert numbers(itertools.islice(iterator, 8)) == expected[:8]
    state = iterator.get_state()
    iterator.close()
    dataset = agnostic_jax.dataset(source.batches())
    resumed = iter(dataset)
    resumed.set_state(state)
    assert numbers(resumed) == expected[8:]
    assert source.tokenized() == set(flat(expected)[3 * PER_FILE :])


@pytest.mark.parametrize("stop", [10, 13])
def test_grains_workers_end_with_the_stream_and_resume_it(source, stop):
    """These are the iterators that `mp_prefetch` gives its workers. Starting those would take seconds."""

    def worker(first):
        return WorkerSteps(source.batches(), dict, first, 2)

    expected = numbers(source.batches())
    for first in range(2):
        saving = worker(first)
        seen = numbers(itertools.islice(saving, len(range(first, stop, 2))))
        state = json.loads(json.dumps(saving.get_state()))
        resumed = worker(first)
        resumed.set_state(state)
        assert seen + numbers(resumed) == expected[first::2]
        assert source.tokenized() <= set(flat(expected)[3 * PER_FILE :])


class RecordingTrainer(agnostic_torch.TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *arguments):
        self.seen += numbers([inputs])
        return super().training_step(model, inputs, *arguments)


def trained(batches, folder, checkpoint=None, **options):
    options = {"max_steps": 8, "save_steps": 4, "gradient_accumulation_steps": 2, **options}
    settings = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    trainer = RecordingTrainer(tiny_model(attention_dropout=0.5), settings, train_dataset=batches)
    trainer.seen = []
    trainer.train(checkpoint and str(checkpoint))
    return trainer


@pytest.mark.parametrize("workers", [0, 1])
def test_trainer_resumes_on_an_empty_cache_and_ends_with_an_unbroken_runs_weights(source, tmp_path, workers):
    expected = numbers(source.batches(epochs=2))
    options = {"dataloader_num_workers": workers, "restore_callback_states_from_checkpoint": bool(workers)}
    unbroken = trained(source.batches(format="transformers"), tmp_path / "a", **options)
    assert unbroken.seen == expected[:16]  # An epoch has 13 steps.
    checkpoint = tmp_path / "a" / "checkpoint-4"
    resumed = trained(source.batches(format="transformers"), tmp_path / "b", checkpoint, **options)
    assert resumed.seen == expected[8:16]
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    assert not resumed.args.ignore_data_skip
    assert not torch.load(checkpoint / "training_args.bin", weights_only=False).ignore_data_skip


def test_trainer_tokenizes_nothing_behind_its_checkpoint(source, tmp_path):
    expected = numbers(source.batches(1))
    trained(source.batches(1, format="transformers"), tmp_path, save_steps=8)
    resumed = trained(source.batches(1, format="transformers"), tmp_path, tmp_path / "checkpoint-8", max_steps=9)
    assert resumed.seen == expected[16:18]
    assert source.tokenized().isdisjoint(flat(expected[:15]))


def test_trainer_evaluates_each_row_of_a_stream_once(source, tmp_path):
    calls = []

    def metrics(found, compute_result):
        calls.append((len(found.label_ids), compute_result))
        return {}

    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, batch_eval_metrics=True)
    trainer = RecordingTrainer(tiny_model(), settings, compute_metrics=metrics)
    loss = trainer.evaluate(source.batches(10, format="transformers"))["eval_loss"]
    assert calls == [(10, False), (10, False), (5, True)]
    whole = ad.Batches(ad.pad(ad.tokenize(source.paths, "bytes"), 4), 10, format="transformers")
    assert loss == pytest.approx(trainer.evaluate(whole)["eval_loss"])


class RecordingModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.seen += numbers([batch])
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize(("size", "stop"), [(2, 13), (5, 5)])
def test_lightning_resumes_after_the_last_batch_of_an_epoch(source, tmp_path, size, stop):
    def train(checkpoint):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        module = RecordingModule()
        trainer = lightning.Trainer(max_epochs=2, callbacks=saving, **quiet)
        trainer.fit(module, dataloader(source.batches(size)), ckpt_path=checkpoint)
        return module.seen

    expected = numbers(source.batches(size, epochs=2))
    assert train(None) == expected
    assert train(tmp_path / f"step={stop}.ckpt") == expected[stop:]
