"""The suite's cases."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import agnostic_data as ad
from agnostic_data.conformance import checks
from agnostic_data.conformance.reference import Document
from agnostic_data.conformance.reference_order import splitmix
from agnostic_data.conformance.scenarios import Scenario, Source


class Case(NamedTuple):
    """`check(adapter)` raises AssertionError if the adapter is wrong."""

    name: str
    check: Callable[[checks.Adapter], None]

    def __str__(self) -> str:
        return self.name


def _documents(count: int, pairs: bool = False, largest: int = 60) -> list[Document]:
    """Some are empty, some outgrow a row, and the ids include those of BOS, EOS and padding."""
    found = []
    for number in range(count):
        ids = [splitmix(number, place) % largest for place in range(splitmix(count, number) % 19)]
        found.append(Document(ids, splitmix(number, 99) % (len(ids) + 1) if pairs else None))
    return found


def _alone(source: Source, batch_size: Any = 8, **options: Any) -> Scenario:
    return Scenario({"": source}, batch_size, {"seed": 3, **options})


_TEXT, _PAIRS = _documents(41), _documents(43, pairs=True)
_PACKED, _PADDED = Source(_PAIRS, "pack", 16, bos=1), Source(_PAIRS, "pad", 16)
_BLOCKS = Source(_TEXT, "blocks", 16)
_MIXED = {"prose": _BLOCKS, "pairs": _PACKED, "few": Source(_documents(4), "pad", 16)}
_PHASES = {0: {"prose": 3, "pairs": 2, "few": 0}, 20: {"prose": 1, "pairs": 1, "few": 5}}
_RESUMED = {
    "two epochs": _alone(_PACKED, epochs=2),
    "last dropped": _alone(_BLOCKS, epochs=2, last="drop"),
    "ramp": _alone(_PADDED, {0: 8, 2: 16, 4: 24}, epochs=2),
    "skipped steps": _alone(_PADDED, skip=[(1, 3)]),
    "mixture": Scenario(_MIXED, 8, {"epochs": 2}, _PHASES, num_rows=45),
    "grouped by length": _alone(_PADDED, width="longest", group_by_length=16),
}
_SHARDED = {
    "blocks": _alone(_BLOCKS),
    "blocks, in order, as xy": _alone(_BLOCKS, shuffle=False, format="xy"),
    "blocks, sliding": _alone(Source(_TEXT, "blocks", 16, {"stride": 5, "tail": "pad"}, bos=1)),
    "blocks, isolated": _alone(Source(_PAIRS, "blocks", 16, {"isolate": True, "tail": "pad"})),
    "pack, split": _alone(Source(_TEXT, "pack", 8)),
    "pack, pairs": _alone(_PACKED),
    "pack, ids beyond 16 bits": _alone(Source(_documents(30, largest=2**31 - 1), "pack", 16)),
    "pad, dropping": _alone(Source(_TEXT, "pad", 12, {"overflow": "drop", "pad_id": 70_000})),
    "pad, capped prompts": _alone(Source(_PAIRS, "pad", 12, {"max_prompt": 3}, bos=1)),
    "pad, on the left": _alone(Source(_PAIRS, "pad", 24, {"side": "left"}), width="longest"),
    "pad, learned padding": _alone(Source(_PAIRS, "pad", 24, {"train_on_padding": True}), width=[12, 18]),
    "one row": _alone(Source([Document([5, 6])], "pad", 4)),
    "accumulate": _alone(_PACKED, 16, accumulate=2),
    **_RESUMED,
}
_VARIED: dict[str, tuple[Source, dict[str, Any]]] = {
    **{name: (_PACKED, {"format": name}) for name in ("maxtext", "conditional")},
    **{name: (_PADDED, {"format": name}) for name in ("transformers", "conditional_flat", "encoder_decoder")},
    "label drop": (_PADDED, {"transform": ad.LabelDrop(0.5)}),
    "masked LM": (_BLOCKS, {"transform": ad.MaskedLM(3, 60)}),
}

CASES = [
    *(Case(f"shards: {name}", partial(checks.check_shards, scenario=one)) for name, one in _SHARDED.items()),
    *(Case(f"resume: {name}", partial(checks.check_resume, scenario=one)) for name, one in _RESUMED.items()),
    Case("resume: another batch size", partial(checks.check_new_batch_size, scenario=_alone(_PACKED, epochs=2))),
    Case("resume: other data is refused", partial(checks.check_foreign_state, scenario=_alone(_PACKED))),
    *(
        Case(
            f"mask: {kind}{', sliding' if window else ''}",
            partial(checks.check_mask, scenario=_alone(_PACKED), kind=kind, window=window),
        )
        for kind in ("causal", "prefix", "condition", "bidirectional")
        for window in (None, 3)
    ),
    *(
        Case(f"format: {name}", partial(checks.check_as_numpy, scenario=_alone(source), **options))
        for name, (source, options) in _VARIED.items()
    ),
]
