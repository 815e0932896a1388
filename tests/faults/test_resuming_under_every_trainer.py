"""Each trainer saves in the second epoch, and resumes at another batch size. None refuses, and no row is lost."""

import itertools
import math

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator

import agnostic_data as ad
from agnostic_data.adapting import batch_spec
from agnostic_torch import TrainerMixin, dataloader
from helpers import numbers, write_jsonl
from workers import trl_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "error::agnostic_data.DataWarning"
)

ROWS, EPOCHS = list(range(2, 10)), 3  # Each row starts with an id of its own.
FIRST_SIZE, STOP = 2, 5  # The checkpoint is saved after the first step of the second epoch.

# A trainer is a function that trains up to the checkpoint, or from it to the end, and returns the rows of each step.


def loop(loader, save, load, resumes):
    if resumes:
        load()
        return [step for _ in range(1, EPOCHS) for step in numbers(loader)]
    steps = numbers(itertools.islice((batch for _ in range(EPOCHS) for batch in loader), STOP))
    save()
    return steps


def plain(batches, folder, resumes):
    loader, path = dataloader(batches), folder / "state"
    save, load = lambda: torch.save(loader.state_dict(), path), lambda: loader.load_state_dict(torch.load(path))
    return loop(loader, save, load, resumes)


def distributed_checkpoint(batches, folder, resumes):
    state, where = {"loader": dataloader(batches)}, {"checkpoint_id": folder}
    return loop(state["loader"], lambda: dcp.save(state, **where), lambda: dcp.load(state, **where), resumes)


def accelerate(batches, folder, resumes):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(dataloader(batches))
    return loop(loader, lambda: accelerator.save_state(folder), lambda: accelerator.load_state(folder), resumes)


def fabric(batches, folder, resumes):
    fabric, path = lightning.Fabric(accelerator="cpu", devices=1), folder / "state"
    state = {"loader": fabric.setup_dataloaders(dataloader(batches))}
    return loop(state["loader"], lambda: fabric.save(path, state), lambda: fabric.load(path, state), resumes)


def lightning_trainer(batches, folder, resumes):
    steps = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            steps.extend(numbers([batch]))
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=STOP, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=EPOCHS, max_steps=-1 if resumes else STOP, callbacks=saving, **quiet)
    trainer.fit(Module(), dataloader(batches), ckpt_path=folder / f"step={STOP}.ckpt" if resumes else None)
    return steps


def settings(batches, resumes):
    spec, options = batch_spec(batches), {"save_strategy": "steps", "save_steps": STOP}
    if not spec.streamed:
        return {**options, "num_train_epochs": EPOCHS}
    (size,) = spec.batch_sizes
    left = math.ceil((2 * len(ROWS) - STOP * FIRST_SIZE) / size) + (EPOCHS - 2) * math.ceil(len(ROWS) / size)
    return {**options, "max_steps": STOP + left}


def trained(trainer, folder, resumes):
    steps, training_step = [], trainer.training_step

    def recording(model, inputs, *arguments):
        steps.extend(numbers([inputs]))
        trainer.control.should_training_stop = not resumes and len(steps) == STOP
        return training_step(model, inputs, *arguments)

    trainer.training_step = recording
    trainer.train(str(folder / f"checkpoint-{STOP}") if resumes else None)
    return steps


def trainer(batches, folder, resumes):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(folder, **quiet, **settings(batches, resumes))
    ours = type("Ours", (TrainerMixin, transformers.Trainer), {})
    return trained(ours(trl_ranks.model("SFT"), arguments, train_dataset=batches), folder, resumes)


def trl(batches, folder, resumes):
    return trained(trl_ranks.trainer("SFT", folder, batches, **settings(batches, resumes)), folder, resumes)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("read", [ad.tokenize, ad.stream], ids=["corpus", "stream"])
@pytest.mark.parametrize("train", [plain, trainer, trl, lightning_trainer, fabric, accelerate, distributed_checkpoint])
def test_each_row_is_seen_once_in_each_epoch(tmp_path, monkeypatch, train, read, size):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    path = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [number, 2, 3]} for number in ROWS])
    (folder := tmp_path / "checkpoints").mkdir()

    def batches(size, **options):
        return ad.Batches(ad.pad(read(path, trl_ranks.tokenizer()), 4), size, format="transformers", **options)

    before, after = train(batches(FIRST_SIZE), folder, False), train(batches(size), folder, True)
    assert (len(before), len(after[0])) == (STOP, size)
    seen = list(itertools.chain(*before, *after))
    assert [sorted(seen[at : at + len(ROWS)]) for at in range(0, len(seen), len(ROWS))] == [ROWS] * EPOCHS
    assert seen == list(itertools.chain(*numbers(batches(1, epochs=EPOCHS))))
