"""Pretrain a small megatron-core GPT on packed documents, on a CPU."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_thd_batch_on_this_cp_rank

import agnostic_data as ad
import agnostic_torch
import without_gpu


def gpt(vocab_size: int, length: int) -> GPTModel:
    sizes = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
    config = TransformerConfig(**sizes, hidden_dropout=0, use_cpu_initialization=True, calculate_per_token_loss=True)
    layer = get_gpt_layer_local_spec()  # On GPUs, take Transformer Engine's layer as it is.
    layer.submodules.self_attention.submodules.core_attention = without_gpu.PackedAttention
    return GPTModel(config, layer, vocab_size, length, position_embedding_type="rope")


def forward_step(micro_batches: Iterator[dict[str, Any]], model: GPTModel) -> Any:
    batch = dict(next(micro_batches))
    edges = batch.pop("cu_seqlens")[0], batch.pop("cu_seqlens_padded")[0], batch.pop("max_seqlen")
    batch, packing = get_thd_batch_on_this_cp_rank(batch, *edges)

    def summed(losses: torch.Tensor) -> Any:
        loss = (losses * batch["loss_mask"]).sum()
        return loss, batch["loss_mask"].count_nonzero(), {"loss": loss.item()}

    return model(
        batch["tokens"], batch["position_ids"], None, labels=batch["labels"], packed_seq_params=packing
    ), summed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()

    without_gpu.for_megatron()
    parallel_state.initialize_model_parallel()
    corpus = ad.tokenize(arguments.path, ad.train_tokenizer(arguments.path, vocab_size=1024))
    rows = ad.pack(corpus, 256, multiple_of=4)  # That suits a context-parallel size of 1 or 2.
    batches = ad.Batches(rows, batch_size=4, accumulate=4, epochs=None, last="drop", format="megatron")
    loader = agnostic_torch.dataloader(batches, group=parallel_state.get_data_parallel_group())

    model = gpt(corpus.vocab_size, 256)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in zip(range(arguments.steps), loader, strict=False):
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=({key: value[index] for key, value in batch.items()} for index in range(4)),
            model=model,
            num_microbatches=4,
            seq_length=256,
            micro_batch_size=1,
        )
        for parameter in model.parameters():  # On GPUs, Megatron's finalize_model_grads does this.
            parameter.grad /= loader.num_targets()
        optimizer.step()
        print(f"step {step} loss {sum(report['loss'] for report in reports) / loader.num_targets():.4f}")
