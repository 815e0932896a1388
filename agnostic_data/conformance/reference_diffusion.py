"""Masked diffusion for a single sequence, one token at a time. It takes any rows but the pieces of a chat."""

from typing import NamedTuple

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance.reference import Fields
from agnostic_data.conformance.reference_transforms import Draws


class MaskedDiffusion(NamedTuple):
    mask_id: int
    block: int | None = None
    bos: int | None = None

    def build(self) -> ad.MaskedDiffusion:
        return ad.MaskedDiffusion(self.mask_id, self.block)

    def apply(self, fields: Fields, draws: Draws) -> Fields:
        levels = []
        masked = []
        for column, position in enumerate(fields["positions"]):
            if position == 0 or (self.block and position % self.block == 0):
                level = float(np.float32(0.001 + 0.999 * draws.uniform("diffusion levels", column)))
            is_token = fields["segment_ids"][column] > 0
            is_response = is_token and not fields["condition_mask"][column]
            learned = fields["loss_weights"][column - 1] > 0 if position > 0 else is_response
            may_be_masked = learned and fields["input_ids"][column] != self.bos
            levels.append(level if is_token else 0.0)
            masked.append(may_be_masked and draws.uniform("diffusion places", column) < level)
        ids = fields["input_ids"]
        return {
            **fields,
            "input_ids": [self.mask_id if hidden else token for token, hidden in zip(ids, masked, strict=True)],
            "targets": ids,
            "loss_weights": [1 / level if hidden else 0.0 for level, hidden in zip(levels, masked, strict=True)],
            "noise_mask": masked,
            "noise_level": levels,
        }
