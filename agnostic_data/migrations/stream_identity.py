"""What a state of version 1 calls a stream's data, written out by hand.

Every string and key here is frozen, and so is their order, since saved states hold their hash. None is taken from
a class, a field's name or a message, so those are free to change.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from agnostic_data.build.columns import Column
from agnostic_data.build.filters import (
    BOOLEAN,
    BYTES,
    NUMBER,
    TEXT,
    TIME,
    ZONED_TIME,
    Condition,
    Filters,
    with_filtered_columns,
)
from agnostic_data.build.recipe import Recipe
from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.hashing import digest
from agnostic_data.order.description import DETECTED
from agnostic_data.schemas.pair import PairEncoder
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.sides import INSTRUCTION, Sides, choose_sides
from agnostic_data.schemas.text import TextEncoder
from agnostic_data.schemas.tokens import TokensEncoder
from agnostic_data.schemas.unused_fields import BEARINGS
from agnostic_data.sources.types import MAX_RECORD_BYTES, ReadOptions, Shape, plain_name
from agnostic_data.streaming.eras import Eras
from agnostic_data.streaming.slices import Slicing
from agnostic_data.tokenizers.tokenizer import Tokenizer


def former_identities(eras: Eras) -> list[str]:
    """The stream's identity, and those from before the user added an argument that settles a doubt.

    Such an argument leaves the documents as they were. Loading checks that on the era that the state is in.
    """
    recipes = (replace(eras.recipe, options=options) for options in _readings(eras))
    return list(dict.fromkeys(identity(eras, former) for recipe in recipes for former in _unsettled(recipe)))


def _readings(eras: Eras) -> Iterator[ReadOptions]:
    """The options, and the same without any that name what is detected or raise the limit, if the slices stay."""
    options = eras.recipe.options
    defaults = {**dict.fromkeys(DETECTED), "max_record_bytes": MAX_RECORD_BYTES}
    choices = [dict.fromkeys([getattr(options, name), default]) for name, default in defaults.items()]
    for values in itertools.product(*choices):
        former = replace(options, **dict(zip(defaults, values, strict=True)))
        if np.array_equal(Slicing(eras.listed, former, eras.seed, eras.era_bytes).counts, eras.slicing.counts):
            yield former


def _unsettled(recipe: Recipe) -> Iterator[Recipe]:
    """The recipe, and the same without each argument that may have been added to settle a doubt."""
    ways = itertools.product(_encoders(recipe.encoder), _columns(recipe.columns), (recipe.filters, _active(recipe)))
    for encoder, columns, filters in ways:
        options = with_filtered_columns(replace(recipe.options, filtered=UNSET), filters)
        yield (former := replace(recipe, options=options, encoder=encoder, columns=columns, filters=filters))
        if recipe.mapper is not None:
            for plain_text in (False, True):
                yield replace(former, mapper=None, options=replace(options, plain_text=plain_text, whole_records=False))


def _columns(columns: tuple[Column, ...]) -> Iterator[tuple[Column, ...]]:
    yield columns
    yield tuple(column for column in columns if plain_name(column.name) not in BEARINGS)
    for number in (column for column in columns if column.kind == "number"):  # It was text if it began with "NA".
        yield tuple(column._replace(kind="string") if column is number else column for column in columns)


def _encoders(encoder: Encoder) -> Iterator[Encoder]:
    yield encoder
    if not encoder.fields_were_named:
        return
    yield (detected := replace(encoder, fields_were_named=False))
    if isinstance(detected, TokensEncoder) and detected.labels == detected.companions.get("labels"):
        yield replace(detected, labels=None)
    if isinstance(detected, PairEncoder | ChatEncoder) and isinstance(prompt := detected.sides.prompt, str):
        name, responses = detected.sides.schema_name, detected.sides.responses
        sides = choose_sides(name, {}, None, prompt, responses)
        yield (detected := replace(detected, sides=replace(sides, rivals=(INSTRUCTION,)) if name == "Pair" else sides))
        if isinstance(detected, ChatEncoder):
            yield replace(detected, reads_history=True)


def _active(recipe: Recipe) -> Filters | None:
    """The filters without the conditions that every record meets."""
    alternatives = [
        tuple(one for one in conditions if one.operator != "not in" or one.values)
        for conditions in (recipe.filters.alternatives if recipe.filters else ())
    ]
    return Filters(tuple(alternatives)) if alternatives and all(alternatives) else None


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


def identity(eras: Eras, recipe: Recipe) -> str:
    """A hash of a stream's files and settings. It is the same wherever the files lie."""
    tokenizer, seed, era_bytes = eras.tokenizer, eras.seed, eras.era_bytes
    columns = [[column.name, column.kind] for column in recipe.columns]
    reading = [_options(recipe.options), _encoder(recipe.encoder, tokenizer), columns, recipe.mapper is not None]
    return digest(
        [(file.name, file._replace(sample="").mark) for file in eras.listed],
        msgspec.json.encode([str(seed), era_bytes, *reading]),  # Encoded here, since `digest` would sort the keys.
        (tokenizer.fingerprint, tokenizer.definition.names) if tokenizer else None,
        *([_filters(recipe.filters)] if recipe.filters else []),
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
            "per_turn": bool(encoder.per_turn),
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
