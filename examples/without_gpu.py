"""Stand-ins for what torchtitan and megatron-core need a GPU for. None of them touches the batches."""

import contextlib
import itertools
import os
import sys
import types
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention


def start_process_group() -> None:
    """A group of this process alone, unless it is in one already."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def for_torchtitan() -> None:
    """Call this before the trainer is imported."""
    from torchtitan.tools import utils

    def nothing(*_: Any) -> None: ...

    os.environ["LOCAL_RANK"] = "0"
    vars(dist).setdefault("set_timeout", nothing)  # torch 2.13 lacks it.
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.Mock()  # For experts. They need Triton.
    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        **dict.fromkeys(["set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"], nothing),
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {"reserved_bytes.all.peak": 0},
    )
    from torchtitan.models.common import attention

    def dense(q: Any, k: Any, v: Any, *, block_mask: Any, scale: Any, enable_gqa: bool, **_: Any) -> Any:
        """Flex attention has no backward pass on a CPU. The mask is still torchtitan's own."""
        mask = flex_attention.create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), "cpu")
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None

    attention.FlexAttention._compiled_flex_attn = dense
    attention._compiled_create_block_mask = flex_attention.create_block_mask
    start_process_group()


def for_megatron() -> None:
    """Megatron asks for CUDA by name, even to count tokens."""
    from megatron.core import tensor_parallel

    zeros = torch.zeros
    torch.zeros = lambda *args, **kwargs: zeros(*args, **(kwargs | {"device": "cpu"}))
    torch.cuda.current_device = lambda: "cpu"
    tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)
    start_process_group()


class PackedAttention(torch.nn.Module):
    """Megatron's only attention for packed rows is Transformer Engine's. Like that, this goes by `cu_seqlens`."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, q: Any, k: Any, v: Any, mask: None, *, packed_seq_params: Any, **_: Any) -> torch.Tensor:
        q, k, v = (one.transpose(0, 1) for one in (q, k, v))  # Each is now [heads, tokens, width].
        documents = [slice(*edges) for edges in itertools.pairwise(packed_seq_params.cu_seqlens_q.tolist())]
        attended = [scaled_dot_product_attention(q[:, at], k[:, at], v[:, at], is_causal=True) for at in documents]
        return torch.cat(attended, dim=1).transpose(0, 1)
