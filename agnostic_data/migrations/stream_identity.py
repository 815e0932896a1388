"""What a state of version 1 calls a stream's data, written out by hand.

Every string and key here is frozen, and so is their order, since saved states hold their hash. None is taken from
a class, a field's name or a message, so those are free to change.
"""

from typing import Any

import msgspec

from agnostic_data.build.filters import BOOLEAN, BYTES, NUMBER, TEXT, TIME, ZONED_TIME, Condition, Filters
from agnostic_data.build.source import ScannedSource
from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.hashing import digest
from agnostic_data.schemas.pair import PairEncoder
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.sides import Sides
from agnostic_data.schemas.text import TextEncoder
from agnostic_data.schemas.tokens import TokensEncoder
from agnostic_data.sources.types import ReadOptions, Shape
from agnostic_data.streaming.eras import Eras
from agnostic_data.tokenizers.tokenizer import Tokenizer

_COMPANIONS = (
    "assistant_masks",
    "attention_mask",
    "completion_mask",
    "labels",
    "loss_mask",
    "position_ids",
    "seq_lengths",
)
_KINDS = {
    None: None,
    NUMBER: "a number",
    BOOLEAN: "a boolean",
    TEXT: "text",
    BYTES: "bytes",
    TIME: "a date or time",
    ZONED_TIME: "a time with a zone",
}


def identity(eras: Eras, source: ScannedSource) -> str:
    """A hash of a stream's files and settings. It is the same wherever the files lie."""
    tokenizer, seed, era_bytes = eras.prototype.tokenizer, eras._seed, eras._era_bytes
    columns = [[column.name, column.kind] for column in source.columns]
    reading = [_options(source.options), _encoder(source.encoder, tokenizer), columns, source.mapper is not None]
    return digest(
        [(file.name, file._replace(sample="").mark) for file in eras._files],
        msgspec.json.encode([str(seed), era_bytes, *reading]),  # Encoded here, since `digest` would sort the keys.
        (tokenizer.fingerprint, tokenizer.definition.names) if tokenizer else None,
        *([_filters(source.filters)] if source.filters else []),
    )


def _options(options: ReadOptions) -> dict[str, Any]:
    return {
        "format": options.format,
        "encoding": options.encoding,
        "delimiter": options.delimiter,
        "header": options.header,
        "quotes": options.quotes,
        "max_record_bytes": options.max_record_bytes,
        "per": options.per,
        "separator": options.separator,
        "keep_newlines": options.keep_newlines,
        "plain_text": options.plain_text,
        "columns": [],
        "numbered": options.numbered,
        "whole_records": options.whole_records,
        "extra_columns": [],
        "restore_records": options.restore_records,
        "shapes": list(map(_shape, options.shapes)),
        **({"filtered": options.filtered} if options.filtered else {}),
    }


def _shape(shape: Shape) -> dict[str, Any]:
    return {
        "name": shape.name,
        "kind": shape.kind,
        **({"inner": list(map(_shape, shape.inner))} if shape.inner else {}),
    }


def _encoder(encoder: Encoder, tokenizer: Tokenizer | None) -> dict[str, Any]:
    own: dict[str, Any]
    if isinstance(encoder, TextEncoder):
        own = {"type": "TextEncoder", "field": encoder.field}
    elif isinstance(encoder, PairEncoder):
        own = {
            "type": "PairEncoder",
            "sides": _sides(encoder.sides),
            "join": encoder.join,
            "joined": encoder.joins(tokenizer),
        }
    elif isinstance(encoder, TokensEncoder):
        own = {
            "type": "TokensEncoder",
            "ids": encoder.ids,
            "condition": encoder.condition,
            "labels": encoder.labels,
            "mask": encoder.mask,
            "companions": {key: encoder.companions[key] for key in _COMPANIONS if key in encoder.companions},
            "first_is_masked": encoder.first_is_masked,
        }
    else:
        assert isinstance(encoder, ChatEncoder)
        own = {
            "type": "ChatEncoder",
            "sides": _sides(encoder.sides),
            "template": encoder.template,
            "train_on": encoder.train_on,
            "per_turn": encoder.per_turn,
            "reasoning": encoder.reasoning,
            "prompts_only": encoder.prompts_only,
            "system": encoder.system,
            "variables": encoder.variables,
            "allow_special": encoder.allow_special,
            "max_tokens": encoder.max_tokens,
            "reads_history": encoder.reads_history,
            "ranked": encoder.ranked,
            "tool_template": encoder.tool_template,
        }
    return {**own, "fields_were_named": encoder.fields_were_named}


def _sides(sides: Sides) -> dict[str, Any]:
    return {
        "schema_name": sides.schema_name,
        "prompt": sides.prompt,
        "responses": sides.responses,
        "alpaca": sides.alpaca,
        "rivals": sides.rivals,
    }


def _filters(filters: Filters) -> str:
    alternatives = [_tuple(list(map(_condition, conditions))) for conditions in filters.alternatives]
    return f"Filters(alternatives={_tuple(alternatives)})"


def _condition(one: Condition) -> str:
    return (
        f"Condition(field={one.field!r}, operator={one.operator!r}, values={one.values!r}, kind={_KINDS[one.kind]!r})"
    )


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
