"""The check of a model that FSDP2 shards over two ranks. Its arguments are a folder and a rank."""

import os
import sys

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import agnostic_data as ad
import agnostic_torch


def sharded(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=64, **sizes)
    )
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers if kind == "llama" else model.transformer.h:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


if __name__ == "__main__":
    rank = int(sys.argv[2])
    torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/group", rank=rank, world_size=2)
    checked, plain = sharded("llama"), sharded("llama")
    weights = list(checked.parameters())
    agnostic_torch.check_packing(checked)
    assert list(map(id, weights)) == list(map(id, checked.parameters()))
    ids = torch.arange(8)[None] + rank
    for model in (checked, plain):
        model(ids, labels=ids).loss.backward()
    for one, other in zip(checked.parameters(), plain.parameters(), strict=True):
        assert torch.equal(one.grad.to_local(), other.grad.to_local())
    with pytest.raises(ad.DataError, match="lets packed documents see each other"):
        agnostic_torch.check_packing(sharded("bloom"))
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
