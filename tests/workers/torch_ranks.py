"""Run by torchrun on two ranks. Each writes what it saw."""

import itertools
import json
import os
import sys
from pathlib import Path

import lightning
import pipeline
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

import agnostic_data as ad
import agnostic_torch

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
made_before_the_group = agnostic_torch.dataloader(pipeline.batches())
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)


def rows(loader, steps=None):
    return [batch["input_ids"].tolist() for batch in itertools.islice(loader, steps)]


loader = agnostic_torch.dataloader(pipeline.batches(), num_workers=1)
seen = {"first": rows(loader, 3), "state": loader.state_dict()}
dcp.save({"data": loader}, checkpoint_id=folder / "dcp")
seen["gradients"] = pipeline.gradients(
    agnostic_torch.dataloader(pipeline.batches()), torch.nn.parallel.DistributedDataParallel, 2
)
own_groups = [dist.new_group([0]), dist.new_group([1])]
for name, group in {
    "tensor parallel": init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")),
    "data parallel": init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))["dp"],
    "own group": own_groups[rank],
}.items():
    seen[name] = rows(agnostic_torch.dataloader(pipeline.batches(), group=group))
seen["accelerate"] = rows(Accelerator(cpu=True).prepare(agnostic_torch.dataloader(pipeline.batches())))


class Trainer(agnostic_torch.TrainerMixin, transformers.Trainer):
    def training_step(self, model, inputs, *arguments):
        seen.setdefault("trainer", []).append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *arguments)


model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=60, n_embd=8, n_layer=1, n_head=1))
settings = transformers.TrainingArguments(
    folder, num_train_epochs=1, use_cpu=True, save_strategy="no", ddp_backend="gloo"
)
trainer = Trainer(model, settings, train_dataset=pipeline.batches(format="transformers"))
seen["losses"] = [trainer.train().training_loss, trainer.evaluate(trainer.train_dataset)["eval_loss"]]
seeded_by_rank = Trainer(model, settings, train_dataset=pipeline.batches(seed=42 + rank, format="transformers"))
try:
    next(iter(tqdm(seeded_by_rank.get_train_dataloader(), disable=rank > 0)))
except ad.DataError as error:
    seen["refusal"] = str(error)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        seen.setdefault("lightning", []).append(batch["input_ids"].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1, "barebones": True}
lightning.Trainer(**options).fit(Module(), made_before_the_group)
(folder / f"torch{rank}.json").write_text(json.dumps(seen))
dist.barrier()
os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
