"""Masks for FlexAttention."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from agnostic_data.adapting import mask_rule

_BLOCK = 128  # FlexAttention's usual size.
_CELLS_AT_ONCE = 2**23


def block_mask(
    batch: Mapping[str, torch.Tensor],
    kind: str | Callable[[Any, Any], Any],
    *,
    window: int | None = None,
    block: int | None = None,
) -> Any:
    """`ad.attention_mask` as a FlexAttention `BlockMask`, on the batch's device.

    Args:
        batch: A batch or micro-batch of ``[rows, length]`` tensors.
        kind: The name of a mask, or a predicate, as for `ad.attention_mask`.
        window: Allow only the keys that are fewer than this many columns from the query.
        block: For "block_causal", how many tokens a block has.

    >>> import agnostic_data as ad
    >>> from agnostic_torch import dataloader
    >>> batch = next(iter(dataloader(ad.Batches(ad.pack(ad.Corpus.from_tokens([[1, 2], [3]]), 4), 1))))
    >>> block_mask(batch, "causal").shape
    (1, 1, 4, 4)
    """
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    allows, segments = mask_rule(batch, cast(Any, kind), window=window, block=block)
    rows, length = segments.shape

    def mask_from(start: int, num_queries: int) -> Any:
        def mask_mod(row: Any, head: Any, query: Any, key: Any) -> Any:
            return allows(row, query + start, key)

        return create_block_mask(mask_mod, rows, None, num_queries, length, segments.device, _BLOCK)

    # Unless it is compiled, create_block_mask takes 10 bytes for each pair of tokens. So it gets stripes of queries.
    step = max(1, _CELLS_AT_ONCE // (rows * length * _BLOCK)) * _BLOCK
    if torch.compiler.is_compiling() or step >= length:
        return mask_from(0, length)
    parts = [mask_from(start, min(step, length - start)) for start in range(0, length, step)]
    names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    tables: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts], dim=2) for name in names}
    return BlockMask.from_kv_blocks(
        **tables, BLOCK_SIZE=_BLOCK, mask_mod=parts[0].mask_mod, seq_lengths=(length, length)
    )
