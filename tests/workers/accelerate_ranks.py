"""Run on two ranks. Each writes what it saw under Accelerate."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

import agnostic_data as ad
import agnostic_torch

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)


def loader_of(count, **options):
    """Row i starts with the id i + 1."""
    rows = ad.pad(ad.Corpus.from_tokens([[number + 1, 0] for number in range(count)]), 2)
    return agnostic_torch.dataloader(ad.Batches(rows, 4, shuffle=False), **options)


def train(accumulate=1, split_batches=True, epochs=1, save_after=None, resume=False):
    """Eight steps an epoch. Returns the step and the rate of each update, and the last weight."""
    config = DataLoaderConfiguration(split_batches=split_batches)
    accelerator = Accelerator(cpu=True, dataloader_config=config, gradient_accumulation_steps=accumulate)
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(1, 1, bias=False), loader_of(32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 8))
    updates = []
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(folder / "state")
    for _ in range(epochs):
        for batch in loader:
            step = (batch["input_ids"][0, 0].item() - 1) // 4
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["input_ids"][:, :1].float()).mean())
                if accelerator.sync_gradients:
                    updates.append([step, scheduler.get_last_lr()[0]])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if step == save_after:
                accelerator.save_state(folder / "state")
                accelerator.wait_for_everyone()
    return {"updates": updates, "weight": model.module.weight.item()}


def refusal(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ad.DataError as error:
        return str(error)


def deepspeed_sizes(split_batches, *also_auto):
    """The batch sizes that Accelerate fills in for "auto". It is stopped there, before it needs DeepSpeed itself."""
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=split_batches))
    auto = {"train_micro_batch_size_per_gpu", *also_auto}
    plugin = mock.Mock(deepspeed_config={}, is_auto=auto.__contains__, get_value=lambda name: 1)
    plugin.deepspeed_config_process.side_effect = InterruptedError
    with (
        mock.patch.dict(sys.modules, deepspeed=mock.MagicMock()),
        mock.patch.object(Accelerator, "deepspeed_plugin", plugin),
        mock.patch.object(type(accelerator.state), "deepspeed_plugin", plugin),
        mock.patch.multiple(
            "accelerate.accelerator", DummyOptim=DummyOptim, DummyScheduler=DummyScheduler, create=True
        ),
        contextlib.suppress(InterruptedError),
    ):
        accelerator._prepare_deepspeed(torch.nn.Linear(1, 1), loader_of(8))
    filled = plugin.deepspeed_config_process.call_args.kwargs
    return filled["train_micro_batch_size_per_gpu"], filled["train_batch_size"]


def gathered(loader):
    return [number for batch in loader for number in accelerator.gather_for_metrics(batch["input_ids"][:, 0]).tolist()]


def own_rows(loader):
    return [number for batch in loader for number in batch["input_ids"][:, 0].tolist()]


seen = {
    "recipe": train(),
    "usual": refusal(train, split_batches=False),
    "two epochs": train(accumulate=3, epochs=2),
    "unbroken": train(accumulate=3, save_after=2),
    "resumed": train(accumulate=3, resume=True),
}
seen["deepspeed"] = [deepspeed_sizes(split_batches) for split_batches in (True, False)]
seen["deepspeed schedule"] = [
    refusal(deepspeed_sizes, split_batches, "scheduler.params.total_num_steps") for split_batches in (False, True)
]
accelerator = Accelerator(cpu=True)
seen["gathered"] = {count: gathered(accelerator.prepare(loader_of(count))) for count in (1, 8, 9, 10, 11)}
seen["with a worker"] = gathered(accelerator.prepare_data_loader(loader_of(10, num_workers=1)))
seen["not prepared"] = gathered(loader_of(10))
for _ in accelerator.prepare(loader_of(1)):
    seen["nested"] = gathered(accelerator.prepare(loader_of(10)))
    break
seen["after a break"] = accelerator.gather_for_metrics(torch.tensor([rank])).tolist()

# Accelerator refuses a ParallelismConfig on CPUs, so its mesh is put where Accelerator would put it.
for name in ("tp", "cp", "dp_replicate"):
    mesh = accelerator.state.device_mesh = ParallelismConfig(**{f"{name}_size": 2}).build_device_mesh("cpu")
    loaders = accelerator.prepare(loader_of(8)), loader_of(8), loader_of(8, group=mesh)
    seen[name] = [own_rows(loader) for loader in loaders]
with mock.patch.object(Accelerator, "parallelism_config", ParallelismConfig(cp_size=2)):
    corpus = ad.Corpus.from_tokens([[1, 2]] * 8)
    packed, padded = (ad.Batches(layout(corpus, 4), 2, format="transformers") for layout in (ad.pack, ad.pad))
    seen["packed cp"] = refusal(accelerator.prepare_data_loader, agnostic_torch.dataloader(packed))
    seen["padded cp"] = len(list(accelerator.prepare_data_loader(agnostic_torch.dataloader(padded))))
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.barrier()
os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
