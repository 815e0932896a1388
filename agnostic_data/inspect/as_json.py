"""Draw a report as JSON. Its keys are the report's fields, but for the few changes made here."""

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from agnostic_data.inspect.report import GLANCE, Document, FindReport, Row, Source, StatsReport, StepsReport, Trial
from agnostic_data.inspect.text import name_of
from agnostic_data.store.origins import Origin

_INLINED = {"sample", "contents", "counts", "amount", "stats"}  # A struct in such a field gives its keys to its owner.
_ONLY_IF_KNOWN = {Source: ("rows", "fill", "drawn"), Trial: ("error",), StatsReport: ("mixture",)}
_NOT_IN_JSON = {StepsReport: ("histogram", "block"), FindReport: ("is_shard",)}


def print_json(value: object, max_display: int | None = None) -> None:
    print(json.dumps(plain(value, max_display or GLANCE), indent=1, default=name_of))


def plain(value: object, max_display: int = GLANCE) -> Any:
    """A report or any part of one, as dicts and lists. Rows are cut to `max_display` tokens."""
    match value:
        case Origin():
            return str(value)
        case Row():
            return plain(_row(value, max_display))
        case Document():
            return plain(_document(value))
        case msgspec.Struct():
            return plain(_members(value), max_display)
        case tuple() if hasattr(value, "_asdict"):
            return plain(value._asdict(), max_display)
        case Mapping():
            return {key: plain(member, max_display) for key, member in value.items()}
        case list() | tuple():
            return [plain(member, max_display) for member in value]
        case float() if not math.isfinite(value):  # JSON has no NaN and no infinity.
            return None
    return value


def _members(struct: msgspec.Struct) -> dict[str, object]:
    members: dict[str, object] = {}
    kind = type(struct)
    for name, key in zip(struct.__struct_fields__, struct.__struct_encode_fields__, strict=True):
        value = getattr(struct, name)
        if name in _NOT_IN_JSON.get(kind, ()) or (value is None and name in (*_INLINED, *_ONLY_IF_KNOWN.get(kind, ()))):
            continue
        members |= _members(value) if name in _INLINED and isinstance(value, msgspec.Struct) else {key: value}
    return members


def _row(row: Row, max_display: int) -> dict[str, object]:
    return {
        "row": row.number,
        **({"side": row.side} if row.side else {}),
        "predicts": row.predicts,
        "input_ids": row.arrays.ids[:max_display].tolist(),
        "labels": row.arrays.labels[:max_display].tolist(),
        "weights": row.arrays.weights[:max_display].tolist(),
        **({"values": {name: one[:max_display].tolist() for name, one in row.values.items()}} if row.values else {}),
        "roles": row.roles[:max_display],
        "learned_spans": row.learned,
        "text": "".join(row.texts[:max_display]),
        **({"label_text": "".join(row.label_texts[:max_display])} if row.label_texts else {}),
        **_members(row.counts),
        "segments": row.traces,
    }


def _document(document: Document) -> dict[str, object]:
    return {
        "document": document.number,
        "source": document.source or None,
        "kind": document.kind,
        **({"side": document.side} if document.side else {}),
        "origin": document.origin,
        "tokens": document.num_tokens,
        **{f"{role}_tokens": count for role, count in document.counts.items()},
        "learned_spans": document.learned,
        "columns": document.columns,
        **({"eos_values": document.eos_values} if document.eos_values else {}),
        "shown": [
            {"first_token": start, "ids": ids, "roles": roles, "text": "".join(texts) if document.has_text else None}
            | ({"values": values} if values else {})
            for start, ids, roles, texts, values in document.stretches
        ],
    }
