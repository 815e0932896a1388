"""Which fields hold token ids, and giving those the type that a framework wants."""

from typing import Any

import numpy as np

from agnostic_data.formats.arrays import map_arrays

_ENDINGS_WITHOUT_IDS = (
    "segment_ids",
    "seq_idx",
    "positions",
    "position_ids",
    "_position",
    "_segmentation",
    "_mask",
)
_PARTS_WITHOUT_IDS = ("seqlen", "seq_len")  # Attention kernels want these lengths as int32.


def holds_ids(name: str) -> bool:
    """Whether an integer field holds token ids or labels, which some frameworks want as int64.

    It goes by the name. Positions, segment numbers, masks and lengths hold no ids. Any other field is taken to hold
    them, even one that a transform adds.

    Args:
        name: The field's name, as `map_arrays` gives it.

    >>> holds_ids("chosen_input_ids"), holds_ids("position_ids"), holds_ids("cu_seqlens")
    (True, False, False)
    """
    return not name.endswith(_ENDINGS_WITHOUT_IDS) and not any(part in name for part in _PARTS_WITHOUT_IDS)


def with_id_dtype(batch: Any, dtype: Any) -> Any:
    """The batch with its int32 ids as `dtype`."""
    if dtype == np.int32:
        return batch
    # "i" is int32.
    return map_arrays(lambda name, one: one.astype(dtype) if one.dtype.char == "i" and holds_ids(name) else one, batch)
