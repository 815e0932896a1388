"""The built-in transforms. Each makes the library's version, and applies a plain one to a single sequence."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import agnostic_data as ad
from agnostic_data.conformance.reference import Fields
from agnostic_data.conformance.reference_order import splitmix
from agnostic_data.hashing import random_key


class Draws(NamedTuple):
    """One sequence's random numbers."""

    seed: int
    epoch: int
    place: int
    side: str  # "chosen" or "rejected" for a padded preference, and otherwise empty.

    def uniform(self, purpose: str, column: int = 0) -> float:
        purpose_key = random_key(self.seed, "transform", self.epoch, self.side, purpose)
        bits = splitmix(splitmix(purpose_key, self.place), column)
        return (bits >> 11) / 2**53


class Transform(Protocol):
    def build(self) -> Any: ...

    def apply(self, fields: Fields, draws: Draws) -> Fields: ...


class LabelDrop(NamedTuple):
    probability: float

    def build(self) -> ad.LabelDrop:
        return ad.LabelDrop(self.probability)

    def apply(self, fields: Fields, draws: Draws) -> Fields:
        return {**fields, "label_drop_mask": draws.uniform("label drop") < self.probability}


class MaskedLM(NamedTuple):
    mask_id: int
    vocab_size: int
    probability: float = 0.15
    keep: Sequence[int] = ()
    keeps_by_default: bool = False  # Whether `keep` is the corpus's BOS and EOS, which the library is left to find.

    def build(self) -> ad.MaskedLM:
        keep = None if self.keeps_by_default else self.keep
        return ad.MaskedLM(self.mask_id, self.vocab_size, probability=self.probability, keep=keep)

    def apply(self, fields: Fields, draws: Draws) -> Fields:
        chosen = []
        noised = []
        for column, token in enumerate(fields["input_ids"]):
            protected = fields["segment_ids"][column] == 0 or fields["condition_mask"][column] or token in self.keep
            chosen.append(not protected and draws.uniform("masked places", column) < self.probability)
            noised.append(self._noised(token, column, draws) if chosen[-1] else token)
        return {
            **fields,
            "input_ids": noised,
            "targets": fields["input_ids"],
            "loss_weights": [float(flag) for flag in chosen],
            "noise_mask": chosen,
        }

    def _noised(self, token: int, column: int, draws: Draws) -> int:
        action = draws.uniform("masked action", column)
        if action < 0.8:
            return self.mask_id
        if action < 0.9:
            return int(draws.uniform("masked replacement", column) * self.vocab_size)
        return token
