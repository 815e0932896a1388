"""Pretrain a small Llama with Lightning. Its checkpoints hold the loader's state."""

import argparse
from typing import Any

import lightning
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import agnostic_data as ad
import agnostic_torch


class LanguageModel(lightning.LightningModule):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_attention_heads=4, **sizes))

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        # Dividing by the global count keeps the gradient right however the targets fall among the ranks.
        count = self.trainer.train_dataloader.num_targets() / self.trainer.world_size
        loss = self.llama(**batch, num_items_in_batch=count).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", default="pretraining")
    parser.add_argument("--resume", help="a checkpoint")
    arguments = parser.parse_args()

    corpus = ad.tokenize(arguments.path, ad.train_tokenizer(arguments.path, vocab_size=1024))
    batches = ad.Batches(ad.blocks(corpus, 128, tail="drop"), batch_size=16, format="transformers")

    trainer = lightning.Trainer(max_steps=arguments.steps, default_root_dir=arguments.out, logger=False)
    model = LanguageModel(corpus.vocab_size, arguments.width)
    trainer.fit(model, agnostic_torch.dataloader(batches), ckpt_path=arguments.resume)
    print(f"final loss {trainer.callback_metrics['loss']:.4f}")
