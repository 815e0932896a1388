"""Read whatever a transform returned as what the model is given and what it must predict."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agnostic_data.inspect.report import Predicts, Seen
from agnostic_data.schemas.token_masks import IGNORED

Batch = Mapping[str, np.ndarray]


def seen(before: Batch, after: Mapping[str, Any]) -> Seen:
    """Describe a batch, given its fields before the transforms and after them.

    Fields that a transform dropped are taken from `before`, if they still fit.
    """
    ids = np.asarray(after.get("input_ids", before["input_ids"]))
    if not _are_tokens(ids):
        return seen(before, before)

    def field(name: str, otherwise: Any, *other_names: str) -> np.ndarray:
        found: tuple[Any, ...] = (*(after.get(one) for one in (name, *other_names)), before.get(name))
        return np.asarray(next((one for one in found if np.shape(one) == ids.shape), np.full(ids.shape, otherwise)))

    segments = field("segment_ids", 1, "attention_mask").astype(np.int32)
    if len(ids) == len(before["input_ids"]):  # A filler row's attention_mask has a 1, for the kernels' sake.
        segments = segments * before["segment_ids"].any(axis=1, keepdims=True)
    predicts: Predicts
    labels = np.asarray(after.get("labels", ()))
    if _are_tokens(labels) and len(labels) == len(ids):
        all_weights = weights = (labels != IGNORED).astype(np.float32)
        if _agree(labels, ids, weights) and "noise_mask" not in after:
            predicts = "next"
        else:
            is_aligned = "noise_mask" in after or _agree(labels, before["input_ids"], weights)
            predicts = "in_place" if is_aligned and labels.shape == ids.shape else "decoder"
    else:
        labels = field("targets", IGNORED)
        all_weights = weights = field("loss_weights", 0.0)
        is_unshifted = _agree(labels, before["input_ids"], weights) and not _agree(labels, before["targets"], weights)
        predicts = "in_place" if "noise_mask" in after or is_unshifted else "next"
        if predicts == "next":
            labels, weights = (np.pad(array[:, :-1], ((0, 0), (1, 0))) for array in (labels, weights))
    return Seen(
        ids=ids,
        segments=segments,
        positions=field("positions", np.arange(ids.shape[1]), "position_ids"),
        conditions=field("condition_mask", False) != 0,
        labels=np.where(weights != 0, labels, np.int64(IGNORED)),
        weights=weights,
        num_trained=np.count_nonzero(all_weights, axis=1),
        predicts=predicts,
        moved=predicts == "decoder" or ids.shape != before["input_ids"].shape,
    )


def _are_tokens(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.dtype.kind in "iu"


def _agree(labels: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> bool:
    """Whether every label that has a weight is the id in the same column."""
    return labels.shape == ids.shape and bool(((labels == ids) | (weights == 0)).all())
