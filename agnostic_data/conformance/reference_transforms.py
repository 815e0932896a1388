"""The built-in transforms. Each makes the library's version, and applies a plain one to a single sequence."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

import agnostic_data as ad
from agnostic_data.conformance.reference import Fields, padded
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


class SpanCorruption(NamedTuple):
    sentinel_ids: Sequence[int]
    eos_id: int  # It must be the corpus's EOS, and the corpus must have no other special token.
    pad_id: int
    settings: Sequence[Mapping[str, Any]]  # Each must give weight, density, mean_span and mode_id.

    def build(self) -> ad.SpanCorruption:
        return ad.SpanCorruption(self.sentinel_ids, self.eos_id, settings=self.settings)

    def apply(self, fields: Fields, draws: Draws) -> Fields:
        tokens = [token for token, segment in zip(fields["input_ids"], fields["segment_ids"], strict=True) if segment]
        tickets = [setting for setting in self.settings for _ in range(setting["weight"])]
        inputs, labels = self._corrupted(tokens, tickets[int(draws.uniform("span setting") * len(tickets))], draws)
        full_rows = [self._corrupted(fields["input_ids"], setting, draws) for setting in self.settings]
        input_width, label_width = (max(map(len, side)) for side in zip(*full_rows, strict=True))
        return {
            "input_ids": padded(inputs, input_width, self.pad_id),
            "attention_mask": padded([1] * len(inputs), input_width, 0),
            "labels": padded(labels, label_width, -100),
        }

    def _corrupted(self, tokens: list[int], setting: Mapping[str, Any], draws: Draws) -> tuple[list[int], list[int]]:
        inputs = [] if setting["mode_id"] is None else [setting["mode_id"]]
        labels = []
        done = 0
        for sentinel, span in zip(self.sentinel_ids, self._spans(tokens, setting, draws), strict=False):
            inputs += [*tokens[done : span.start], sentinel]
            labels += [sentinel, *tokens[span.start : span.stop]]
            done = span.stop
        return [*inputs, *tokens[done:], self.eos_id], [*labels, self.eos_id] if labels else []

    def _spans(self, tokens: list[int], setting: Mapping[str, Any], draws: Draws) -> list[range]:
        size = len(tokens)
        if size < 2:
            return []
        noise = min(max(round(size * setting["density"]), 1), size - 1)
        if setting["mean_span"] is None:
            return [range(size - noise, size)]
        count = min(max(round(noise / setting["mean_span"]), 1), noise, size - noise)
        clean_edges = _edges(size - noise, count, draws, "clean runs")
        noise_runs = pairwise(_edges(noise, count, draws, "noise runs"))
        spans = [range(gap + start, gap + stop) for gap, (start, stop) in zip(clean_edges[1:], noise_runs, strict=True)]

        # Each span steps right until it is clear of EOS, and then left until it is also inside the row.
        special = {column for column, token in enumerate(tokens) if token == self.eos_id}
        moved: list[range] = []
        for drawn in spans:
            span = drawn
            while special.intersection(span) or (moved and span.start <= moved[-1].stop):
                span = range(span.start + 1, span.stop + 1)
            moved.append(span)
        limit = size
        for number in reversed(range(count)):
            span = moved[number]
            while special.intersection(span) or span.stop > limit:
                span = range(span.start - 1, span.stop - 1)
            moved[number], limit = span, span.start - 1
        return moved if moved[0].start >= 0 else spans


Transform = LabelDrop | MaskedLM | MaskedDiffusion | SpanCorruption


def _edges(total: int, count: int, draws: Draws, purpose: str) -> list[int]:
    """0, the cuts that make `count` runs, and the total."""
    cuts: set[int] = set()
    for step, highest in enumerate(range(total - count + 1, total)):
        cut = 1 + int(draws.uniform(purpose, step) * highest)
        cuts.add(highest if cut in cuts else cut)
    return [0, *sorted(cuts), total]
