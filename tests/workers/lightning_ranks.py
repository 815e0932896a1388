"""Run by torchrun on two ranks. Each writes the rows that Lightning gave it."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy

import agnostic_data as ad
from agnostic_torch import dataloader

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
seen = {}


def loader(batch_size, **options):
    rows = ad.pad(ad.Corpus.from_tokens([[number, 0] for number in range(1, 10)]), 2)
    return dataloader(ad.Batches(rows, batch_size, shuffle=False), **options)


def numbers(batch):
    return batch["input_ids"][:, 0].tolist()


class Module(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.weight = name, torch.nn.Parameter(torch.ones(1))

    def configure_model(self):
        pass

    def training_step(self, batch):
        self.predict_step(batch)
        return self.weight.sum()

    def predict_step(self, batch):
        seen.setdefault(self.name, []).append(numbers(batch))
        return 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(strategy, **options):
    return lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, barebones=True, **options)


def peers():
    return ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)


trainer(peers(), max_epochs=1).fit(Module("peers fit"), loader(3, num_workers=1))
trainer(peers(), max_epochs=1, use_distributed_sampler=False).fit(Module("peers fit without a sampler"), loader(3))
trainer(peers()).predict(Module("peers predict"), loader(4))
trainer(peers(), max_epochs=1).fit(Module("given rank"), loader(4, rank=1, world_size=2))
trainer("ddp").predict(Module("predict"), loader(4))
trainer("ddp", max_epochs=2, overfit_batches=1).fit(Module("overfit"), loader(4))

strategy = FabricStrategy(lambda model, mesh: model, data_parallel_size=1, tensor_parallel_size=2)
fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
fabric.launch()
seen["fabric"] = list(map(numbers, fabric.setup_dataloaders(loader(3))))
seen["fabric with a group"] = list(map(numbers, loader(3, group=fabric.strategy.device_mesh)))
try:
    list(loader(4))
except ad.DataError as error:
    seen["refusal"] = str(error)
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.barrier()
os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
