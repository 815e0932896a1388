"""The suite's cases: first the data, then the scenarios that use it, and last the checks that each scenario gets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from agnostic_data.conformance import checks, corpora
from agnostic_data.conformance.corpora import Chats, Ids, Preferences, Prompts, Texts, WithValues
from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.reference_transforms import (
    LabelDrop,
    MaskedDiffusion,
    MaskedLM,
    SpanCorruption,
    Transform,
)
from agnostic_data.conformance.scenarios import Scenario
from agnostic_data.conformance.sources import Source, StreamSource


class Case(NamedTuple):
    """`check(adapter)` raises AssertionError if the adapter is wrong."""

    name: str
    check: Callable[[checks.Adapter], None]

    def __str__(self) -> str:
        return self.name


def _alone(source: Source, batch_size: Any = 8, transforms: Sequence[Transform] = (), **options: Any) -> Scenario:
    """A scenario with no mixture."""
    return Scenario({"": source}, batch_size, {"seed": 3, **options}, transforms=transforms)


_TEXT = Ids(corpora.documents(41))
_TEXT_WITH_BOS = Ids(corpora.documents(41), bos=1)
_TEXT_IN_SEVEN_PARTS = Texts(corpora.string_records(33, text=14), records_per_part=5)
_PAIRS = Ids(corpora.documents(43, pairs=True))
_PAIRS_WITH_BOS = Ids(corpora.documents(43, pairs=True), bos=1)
_FRAMED_IDS = Ids([Document(ids) for ids in ([1, 5, 2], [1, 6], [7, 2], [8], [1], [2], [1, 2])], bos=1)
_CHATS = Chats(corpora.chat_records(21))
_PREFERENCES = Preferences(corpora.string_records(27, prompt=9, chosen=9, rejected=9))
_PROMPTS = Prompts(corpora.string_records(23, prompt=14))

_COLUMNS = ("label", "score", "checked")
_EXTRAS = ["document", "source", *_COLUMNS]
_LABELLED = Texts(corpora.with_columns(corpora.string_records(29, text=14)), columns=_COLUMNS)
_FEW_LABELLED = Texts(_LABELLED.records[::-3], columns=_COLUMNS)
_LABELLED_PREFERENCES = Preferences(corpora.with_columns(list(_PREFERENCES.records)), columns=_COLUMNS)

_VALUES = ["advantage", "top", "target_index"]
_VALUED_TEXT = WithValues(_TEXT_WITH_BOS, weighted=True)
_VALUED_PAIRS = WithValues(_PAIRS_WITH_BOS)

_BLOCKS = Source(_TEXT, "blocks", 16)
_PACKED = Source(_PAIRS_WITH_BOS, "pack", 16)
_SPACED = Source(_TEXT, "pack", 16, {"multiple_of": 4})
_PADDED = Source(_PAIRS, "pad", 16)
_PADDED_PREFERENCES = Source(_PREFERENCES, "pad", 9)
_PADDED_PROMPTS = Source(_PROMPTS, "pad", 12)

_DENOISERS: list[dict[str, Any]] = [
    {"weight": 2, "density": 0.3, "mean_span": 2, "mode_id": None},
    {"weight": 1, "density": 0.5, "mean_span": 6, "mode_id": 70},
    {"weight": 1, "density": 0.25, "mean_span": None, "mode_id": 71},
]

_MIXTURE = Scenario(
    {"prose": _BLOCKS, "pairs": _PACKED, "few": Source(Ids(corpora.documents(4)), "pad", 16)},
    batch_size=8,
    options={"epochs": 2, "extras": ["source"]},
    phases={0: {"prose": 3, "pairs": 2, "few": 0}, 20: {"prose": 1, "pairs": 1, "few": 5}},
    num_rows=45,
)

_MIXED_COLUMNS = Scenario(
    {"packed": Source(_LABELLED, "pack", 12), "blocks": Source(_FEW_LABELLED, "blocks", 12)},
    batch_size=8,
    options={"extras": _EXTRAS},
    phases={0: {"packed": 2, "blocks": 1}},
    num_rows=29,
)

_MIXED_VALUES = Scenario(
    {"text": Source(_VALUED_TEXT, "blocks", 12), "pairs": Source(_VALUED_PAIRS, "pack", 12)},
    batch_size=8,
    options={"extras": _VALUES},
    phases={0: {"text": 1, "pairs": 2}},
    num_rows=21,
)

_STREAMED_TEXT = StreamSource(Texts(corpora.string_records(31, text=14)), "blocks", 8, seed=5)
_STREAMED_CHATS = StreamSource(Chats(corpora.chat_records(13)), "pack", 32, era_bytes=700)
_MIXED_STREAM = Scenario(
    {
        "stream": StreamSource(Texts(_STREAMED_TEXT.corpus.records[:14]), "pad", 8),
        "corpus": Source(_LABELLED, "pad", 8),
    },
    batch_size=8,
    phases={0: {"stream": 3, "corpus": 1}},
    num_rows=45,
)

# Each of these gets two cases: one on several ranks, and one that resumes after every step.
_ORDERS = {
    "two epochs": _alone(_PACKED, epochs=2),
    "last dropped": _alone(_BLOCKS, epochs=2, last="drop"),
    "ramp": _alone(_PADDED, {0: 8, 2: 16, 4: 24}, epochs=2),
    "length schedule": _alone(
        Source(_TEXT_WITH_BOS, "pack", 16), length={0: 4, 2: 8, 3: 16}, transforms=[LabelDrop(0.5)]
    ),
    "skipped steps": _alone(_PADDED, skip=[(1, 3)]),
    "mixture": _MIXTURE,
    "mixture, with extras": _MIXED_COLUMNS,
    "balanced": _alone(_PADDED, balance=2, epochs=2, skip=[(1, 2)]),
    "balanced mixture, in micro-batches": replace(
        _MIXTURE, batch_size=16, options={**_MIXTURE.options, "balance": 2, "accumulate": 2}
    ),
    "grouped by length": _alone(_PADDED, width="longest", group_by_length=16),
    "local shuffle of parts": _alone(Source(_TEXT_IN_SEVEN_PARTS, "blocks", 12), shuffle="local", epochs=2),
    "local shuffle of windows": _alone(Source(_PAIRS, "pack", 16, {"window": 10}), shuffle="local", epochs=2),
    "stream": _alone(_STREAMED_TEXT, epochs=2),
    "stream in a mixture": _MIXED_STREAM,
}

_LAYOUTS = {
    "blocks": _alone(_BLOCKS),
    "blocks, in order, as xy": _alone(_BLOCKS, shuffle=False, last="drop", format="xy"),
    "blocks, sliding": _alone(Source(_TEXT_WITH_BOS, "blocks", 16, {"stride": 5, "tail": "pad"})),
    "blocks, overlap as context": _alone(
        Source(_PAIRS, "blocks", 16, {"stride": 5, "overlap": "context", "isolate": False, "tail": "pad"})
    ),
    "blocks, reshuffled": _alone(Source(_PAIRS, "blocks", 16, {"reshuffle": True, "isolate": True})),
    "blocks, isolated": _alone(Source(_PAIRS, "blocks", 16, {"isolate": True, "tail": "pad"})),
    "pack, split": _alone(Source(_TEXT, "pack", 8)),
    "pack, ids that hold their BOS or EOS": _alone(Source(_FRAMED_IDS, "pack", 8)),
    "pack, pairs": _alone(_PACKED),
    "pack, at multiples": _alone(_SPACED, extras=["document", "target_index"], length={0: 8, 1: 16}),
    "pack, few segments": _alone(Source(_PAIRS, "pack", 48, {"multiple_of": 2, "max_segments": 3})),
    "pack, ids beyond 16 bits": _alone(Source(Ids(corpora.documents(30, largest=2**31 - 1)), "pack", 16)),
    "pack, chats": _alone(Source(_CHATS, "pack", 32)),
    "pack, preferences": _alone(Source(_PREFERENCES, "pack", 21)),
    "pad, dropping": _alone(Source(_TEXT, "pad", 12, {"overflow": "drop", "pad_id": 70_000})),
    "pad, capped prompts": _alone(Source(_PAIRS_WITH_BOS, "pad", 12, {"max_prompt": 3})),
    "pad, prompts cut at the start": _alone(Source(_PAIRS_WITH_BOS, "pad", 12, {"cut": "start", "max_response": 7})),
    "pack, chats cut at the start": _alone(Source(_CHATS, "pack", 20, {"cut": "start"})),
    "pack, preferences cut at the start": _alone(Source(_PREFERENCES, "pack", 16, {"cut": "start"})),
    "pad, on the left": _alone(Source(_PAIRS, "pad", 24, {"side": "left"}), width="longest"),
    "pad, learned padding": _alone(Source(_PAIRS, "pad", 24, {"train_on_padding": True}), width=[12, 18]),
    "pad, last replies": _alone(Source(Chats(corpora.chat_records(21), train_on="last"), "pad", 32)),
    "pad, preferences": _alone(_PADDED_PREFERENCES),
    "pad, prompts": _alone(_PADDED_PROMPTS, width="longest"),
    "pad, parts shuffled locally": _alone(Source(_TEXT_IN_SEVEN_PARTS, "pad", 16), shuffle="local"),
    "pad, preferences with extras": _alone(Source(_LABELLED_PREFERENCES, "pad", 9), 16, accumulate=2, extras=_EXTRAS),
    "pack, a stream of chats in order": _alone(_STREAMED_CHATS, shuffle=False),
    "token values, in overlapping blocks": _alone(
        Source(_VALUED_TEXT, "blocks", 16, {"stride": 11, "overlap": "context", "tail": "pad"}), extras=_VALUES
    ),
    "token values, split and packed": _alone(Source(_VALUED_TEXT, "pack", 8), 16, accumulate=2, extras=_VALUES),
    "token values, cut and padded on the left": _alone(
        Source(_VALUED_PAIRS, "pad", 12, {"cut": "start", "max_response": 7, "side": "left"}), extras=_VALUES
    ),
    "token values, of preferences": _alone(Source(WithValues(_PREFERENCES, True), "pad", 9), extras=_VALUES),
    "token values, in a mixture": _MIXED_VALUES,
    "one row": _alone(Source(Ids([Document([5, 6])]), "pad", 4)),
    "accumulate": _alone(_PACKED, 16, accumulate=2),
}

# Packed rows for "transformers" and "megatron" are left out. Their keys vary in shape, so an adapter may refuse them.
_FORMATS = {
    "maxtext": _alone(_PACKED, format="maxtext"),
    "maxtext, at multiples": _alone(_SPACED, format="maxtext"),
    "megatron": _alone(_BLOCKS, format="megatron", accumulate=2),
    "megatron, padded": _alone(_PADDED, format="megatron"),
    "conditional": _alone(_PACKED, format="conditional"),
    "conditional_flat": _alone(_PADDED, format="conditional_flat"),
    "transformers": _alone(_PADDED, format="transformers"),
    "transformers, chats on the left": _alone(Source(_CHATS, "pad", 32, {"side": "left"}), format="transformers"),
    "transformers, cut short": _alone(
        Source(_TEXT, "pad", 16), format="transformers", length={0: 4, 2: 16}, extras=["document"]
    ),
    "transformers, shift_labels": _alone(_BLOCKS, format="transformers"),
    "transformers, preferences": _alone(_PADDED_PREFERENCES, format="transformers"),
    "transformers, masked LM": _alone(_PADDED, format="transformers", transforms=[MaskedLM(3, 60, 0.5, keep=[2])]),
    "transformers, token values": _alone(Source(_VALUED_PAIRS, "pad", 16), format="transformers", extras=_VALUES),
    "transformers, token values and weights for shift_labels": _alone(
        Source(_VALUED_TEXT, "blocks", 16), format="transformers", extras=[*_VALUES, "loss_weights"]
    ),
    "transformers, token values of a masked LM": _alone(
        Source(_VALUED_PAIRS, "pad", 16), format="transformers", transforms=[MaskedLM(3, 60)], extras=_VALUES
    ),
    "conditional_flat, token values": _alone(
        Source(_VALUED_PAIRS, "pack", 16), format="conditional_flat", extras=_VALUES
    ),
    "encoder_decoder": _alone(_PADDED, format="encoder_decoder"),
    "encoder_decoder, with BOS": _alone(Source(_PAIRS_WITH_BOS, "pad", 16), format="encoder_decoder"),
    "generation": _alone(_PADDED_PROMPTS, format="generation"),
    "generation, from chats": _alone(
        Source(Prompts(corpora.chat_records(21, "prompt"), templated=True), "pad", 28, {"side": "left"}),
        format="generation",
    ),
    "classification": _alone(Source(_LABELLED, "pad", 9, {"overflow": "truncate"}), format="classification"),
    "transformers, with extras": _alone(
        Source(_FEW_LABELLED, "pad", 9, {"side": "left"}), format="transformers", extras=_EXTRAS
    ),
    "masked diffusion": _alone(_PACKED, transforms=[MaskedDiffusion(70)]),
    "masked diffusion, in a mixture": replace(_MIXTURE, transforms=[MaskedDiffusion(70, bos=1)]),
    "masked diffusion, in blocks": _alone(
        Source(_TEXT_WITH_BOS, "blocks", 16), transforms=[MaskedDiffusion(70, block=4, bos=1)]
    ),
    "span corruption": _alone(
        Source(_TEXT, "blocks", 24, {"tail": "pad"}),
        transforms=[SpanCorruption(range(99, 90, -1), 2, 2, _DENOISERS)],
        accumulate=2,
    ),
    "label drop": _alone(_PADDED, transforms=[LabelDrop(0.5)]),
    "transformers, label drop": _alone(_PADDED, format="transformers", transforms=[LabelDrop(0.5)]),
    "masked LM": _alone(_BLOCKS, transforms=[MaskedLM(3, 60, keep=[2], keeps_by_default=True)]),
}

_MASKS: dict[str, dict[str, Any]] = {
    **{kind: {"kind": kind} for kind in ("causal", "prefix", "condition", "bidirectional")},
    "block_causal": {"kind": "block_causal", "block": 3},
    "a predicate": {"kind": "earlier"},
}


def _all_cases() -> list[Case]:
    cases = []

    def add(name: str, check: Callable[..., None], scenario: Scenario, **arguments: Any) -> None:
        cases.append(Case(name, partial(check, scenario=scenario, **arguments)))

    for name, scenario in (_LAYOUTS | _ORDERS).items():
        add(f"shards: {name}", checks.check_shards, scenario)
    for name, scenario in _ORDERS.items():
        add(f"resume: {name}", checks.check_resume, scenario)
    add("resume: another batch size", checks.check_new_batch_size, _alone(_PACKED, epochs=2))
    add("resume: another batch size in a balanced pool", checks.check_new_batch_size, _alone(_PADDED, 12, balance=3))
    add("resume: a stream on an empty cache", checks.check_resume_elsewhere, _ORDERS["stream"])
    add("resume: other data is refused", checks.check_foreign_state, _alone(_PACKED))
    for name, options in _MASKS.items():
        add(f"mask: {name}", checks.check_mask, _alone(_PACKED), window=None, **options)
        add(f"mask: {name}, sliding", checks.check_mask, _alone(_PACKED), window=3, **options)
    add("mask: causal, at multiples", checks.check_mask, _alone(_SPACED), window=None, kind="causal")
    for name, scenario in _FORMATS.items():
        add(f"format: {name}", checks.check_shards, scenario, world_sizes=[2])
    return cases


CASES = _all_cases()
"""Every case that an adapter must pass. ``case.check(adapter)`` runs one."""
