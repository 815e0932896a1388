"""The format for causal and masked LMs from transformers, on padded or packed rows."""

from typing import Any

import numpy as np

from agnostic_data.formats.format import BatchView, Documents, Format, RowStructure, padding_mask
from agnostic_data.formats.masks import attention_mask
from agnostic_data.schemas.token_masks import IGNORED


class TransformersFormat(Format):
    """The arguments of a transformers model."""

    shifts_targets = True
    own_keys = (
        *("attention_mask", "labels", "shift_labels", "shift_loss_weights", "position_ids", "noise_mask"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "use_cache"),
    )

    def __init__(self, structure: RowStructure) -> None:
        super().__init__(structure)
        self.fixed_shapes = not structure.packed  # A causal LM's packing arguments have an entry for each document.

    def make(self, batch: BatchView, documents: Documents) -> dict[str, np.ndarray]:
        is_token = batch["segment_ids"] > 0
        targets = np.where(batch["loss_weights"] != 0, batch["targets"], np.int64(IGNORED))
        arguments = self._for_masked_lm if "noise_mask" in batch else self._for_causal_lm
        return arguments(batch, is_token, targets)

    def _for_masked_lm(self, batch: BatchView, is_token: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        """A masked LM predicts each token in its own place, so nothing is shifted."""
        attention = _encoder_packing(batch) if self.structure.packed else {"attention_mask": padding_mask(is_token)}
        return {"input_ids": batch["input_ids"], **attention, "labels": targets}

    def _for_causal_lm(self, batch: BatchView, is_token: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        formatted = {"input_ids": batch["input_ids"], "labels": _shifted_right(targets, IGNORED)}
        if self.structure.continues:  # `labels` has no place for a row's last target.
            formatted["shift_labels"] = targets
        if self.structure.packed:
            # The model finds documents by their positions only if it gets no attention_mask.
            # So the padding is numbered from 0, as if it were one more document.
            columns = np.arange(is_token.shape[1], dtype=np.int32)
            padding_positions = columns - is_token.sum(axis=1, keepdims=True, dtype=np.int32)
            formatted["position_ids"] = np.where(is_token, batch["positions"], padding_positions)
            return formatted
        formatted["attention_mask"] = padding_mask(is_token)
        if self.structure.left:
            formatted["position_ids"] = batch["positions"]
        return formatted

    def weights(self, batch: BatchView) -> dict[str, np.ndarray]:
        weights = batch["loss_weights"]
        if "noise_mask" in batch:
            return {"loss_weights": weights}
        for_shift_labels = {"shift_loss_weights": weights} if self.structure.continues else {}
        return {"loss_weights": _shifted_right(weights, 0), **for_shift_labels}

    def complete(self, formatted: Any, in_micro_batches: bool) -> Any:
        """Add the packing arguments to packed rows that have no mask. With micro-batches, most are lists."""
        if not self.structure.packed or "attention_mask" in formatted:
            return formatted
        positions = formatted["position_ids"]
        is_start = positions == positions[..., :1]  # A transform's may not count from 0.
        # Convolutions and state-space layers find documents by this, and not by their positions.
        formatted = {**formatted, "seq_idx": is_start.cumsum(axis=-1, dtype=np.int32) - 1}
        if not in_micro_batches:
            return {**formatted, **_packing_arguments(is_start)}
        per_micro_batch = [_packing_arguments(starts) for starts in is_start]
        as_lists = {name: [arguments[name] for arguments in per_micro_batch] for name in per_micro_batch[0]}
        return {**formatted, **as_lists}


def _shifted_right(field: np.ndarray, first: int) -> np.ndarray:
    """A causal model shifts its labels left, so we shift what is about our targets right."""
    shifted = np.empty_like(field)
    shifted[:, 0] = first
    shifted[:, 1:] = field[:, :-1]
    return shifted


def _encoder_packing(batch: BatchView) -> dict[str, np.ndarray]:
    """The arguments that keep packed documents apart in an encoder."""
    if "attention_mask" in batch:  # A transform's own takes the place of ours, so we don't build it.
        return {"position_ids": batch["positions"]}
    # Eager attention adds the mask to its scores, so a boolean one would hide nothing.
    mask = attention_mask(batch, "bidirectional", additive=True)
    return {"attention_mask": mask[:, None], "position_ids": batch["positions"]}


def _packing_arguments(is_start: np.ndarray) -> dict[str, Any]:
    """The arguments that keep packed documents apart in one forward pass of a transformers model."""
    edges = np.append(np.flatnonzero(is_start), is_start.size).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }
