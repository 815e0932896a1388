"""The check of a model that FSDP2 shards over two ranks. Its arguments are a folder and a rank."""

import os
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import agnostic_data as ad
import agnostic_torch


class Model(torch.nn.Module):
    """Each token gets the mean of those up to it. It stands in for a model of transformers, which is slow to import."""

    def __init__(self, isolates):
        super().__init__()
        self.table, self.layer, self.isolates = torch.nn.Embedding(64, 8), torch.nn.Linear(8, 8), isolates

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, seq_idx=None):
        sees = torch.ones(input_ids.shape[1], input_ids.shape[1]).tril()
        if self.isolates and seq_idx is not None:
            sees = sees * (seq_idx[:, :, None] == seq_idx[:, None])
        return self.layer(sees @ self.table(input_ids) / sees.sum(-1, keepdim=True))


def sharded(isolates):
    torch.manual_seed(0)
    model, mesh = Model(isolates), init_device_mesh("cpu", (2,))
    fully_shard(model.layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


if __name__ == "__main__":
    rank = int(sys.argv[2])
    torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/group", rank=rank, world_size=2)
    checked, plain = sharded(True), sharded(True)
    weights = list(checked.parameters())
    agnostic_torch.check_packing(checked)
    assert list(map(id, weights)) == list(map(id, checked.parameters()))
    ids = torch.arange(8)[None] + rank
    for model in (checked, plain):
        model(ids).square().sum().backward()
    for one, other in zip(checked.parameters(), plain.parameters(), strict=True):
        assert torch.equal(one.grad.to_local(), other.grad.to_local())
    with pytest.raises(ad.DataError, match="lets packed documents see each other"):
        agnostic_torch.check_packing(sharded(False))
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can outlive their group, and then they sometimes abort Python's exit.
