"""Pretrain torchtitan's smallest Llama on packed documents, on a CPU. Run it again, and it resumes."""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import without_gpu

without_gpu.for_torchtitan()  # On GPUs, leave this out and launch with torchrun.

# ruff: noqa: E402
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.tools.logging import init_logger

import agnostic_data as ad
import agnostic_torch


class Loader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        tokenizer_path: str = ""

    def __init__(
        self, config: Config, *, dp_rank: int, dp_world_size: int, seq_len: int, local_batch_size: int, **_: Any
    ) -> None:
        rows = ad.pack(ad.tokenize(config.dataset_path, config.tokenizer_path), seq_len)
        # In this format, positions count on through padding. torchtitan starts a document at each 0.
        batches = ad.Batches(rows, local_batch_size * dp_world_size, epochs=None, last="drop", format="megatron")
        self.loader = agnostic_torch.dataloader(batches, rank=dp_rank, world_size=dp_world_size)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            labels = batch["labels"].masked_fill(batch["loss_mask"] == 0, -100)
            yield {"input": batch["tokens"], "positions": batch["position_ids"]}, labels

    def state_dict(self) -> dict[str, str]:
        # One string, since a distributed checkpoint loads only the keys that a new loader's state has.
        return {"json": json.dumps(self.loader.state_dict())}

    def load_state_dict(self, state: dict[str, str]) -> None:
        self.loader.load_state_dict(json.loads(state["json"]))


def configure(path: str, out: str, steps: int) -> Any:
    config = llama3_debugmodel()
    config.dump_folder, config.hf_assets_path = out, f"{out}/tokenizer"
    os.makedirs(config.hf_assets_path, exist_ok=True)
    ad.train_tokenizer(path, vocab_size=2048).save(tokenizer_path := f"{out}/tokenizer/tokenizer.json")
    config.dataloader = Loader.Config(dataset_path=path, tokenizer_path=tokenizer_path)
    config.training.steps, config.training.seq_len, config.training.local_batch_size = steps, 128, 2
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = "float32", True
    config.checkpoint.enable = True
    return config


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", default="torchtitan-run")
    arguments = parser.parse_args()

    init_logger()
    trainer = configure(arguments.path, arguments.out, arguments.steps).build()
    trainer.train()
    trainer.close()
