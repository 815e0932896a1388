"""What a stream's saved state says of its options, written out by hand.

Every name here is frozen, since saved states hold them. None is taken from a class, a field's name or a message, so
those are free to change.
"""

from typing import Any

import msgspec

from agnostic_data.build.filters import Filters
from agnostic_data.build.recipe import Recipe
from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.hashing import digest
from agnostic_data.schemas.pair import PairEncoder
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.sides import Sides
from agnostic_data.schemas.text import TextEncoder
from agnostic_data.schemas.tokens import TokensEncoder
from agnostic_data.sources.types import MAX_RECORD_BYTES
from agnostic_data.tokenizers.tokenizer import Tokenizer

_MOST_CHARACTERS = 80  # A longer value, such as a chat template, is kept as a hash.


def stream_options(recipe: Recipe, tokenizer: Tokenizer | None, seed: int, era_bytes: int) -> dict[str, str]:
    """The options that decide a stream's documents and their order, by name. Those that are unset are left out."""
    read = recipe.options
    options = {
        "seed": seed,
        "era_bytes": era_bytes,
        "tokenizer": digest(tokenizer.fingerprint, tokenizer.definition.names)[:16] if tokenizer else None,
        **_schema(recipe.encoder, tokenizer),
        "per": None if read.per == "file" else read.per,
        "separator": read.separator,
        "keep_newlines": read.keep_newlines or None,
        "filters": _filters(recipe.filters),
        "map": recipe.mapper is not None or None,
        "format": read.format,
        "encoding": read.encoding,
        "delimiter": read.delimiter,
        "header": read.header,
        "quotes": read.quotes,
        "max_record_bytes": None if read.max_record_bytes == MAX_RECORD_BYTES else read.max_record_bytes,
    }
    return {name: _short(value) for name, value in options.items() if value is not None}


def _short(value: Any) -> str:
    is_plain = isinstance(value, int) or (isinstance(value, str) and value.isalnum())
    text = str(value) if is_plain else msgspec.json.encode(value, order="deterministic").decode()
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:24]}... (hash {digest(text)[:16]})"


def _schema(encoder: Encoder, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Whether the fields were named or detected is left out, since an error's remedy is often to name them."""
    if isinstance(encoder, TokensEncoder):
        return {
            "schema": "Tokens",
            "ids": encoder.ids,
            "condition": encoder.condition,
            "mask": encoder.mask,
            "labels": encoder.labels or encoder.companions.get("labels"),
        }
    special = {"allow_special": encoder.allow_special or None}
    if isinstance(encoder, TextEncoder):
        return {"schema": "Text", "field": encoder.field, **special}
    if isinstance(encoder, PairEncoder):
        return {
            "schema": "Pair",
            **_sides(encoder.sides),
            "join": encoder.join,
            "joined": encoder.joins(tokenizer),
            **special,
        }
    assert isinstance(encoder, ChatEncoder)
    return {
        "schema": "Chat",
        **_sides(encoder.sides),
        "template": encoder.template,
        "tool_template": encoder.tool_template,
        "train_on": encoder.train_on,
        "per_turn": bool(encoder.per_turn),  # Where None differs from False, so do the hashes of the eras.
        "reasoning": encoder.reasoning,
        "prompts_only": encoder.prompts_only or None,
        "ranked": encoder.ranked or None,
        "system": encoder.system,
        "variables": encoder.variables or None,
        "max_tokens": encoder.max_tokens,
        **special,
    }


def _sides(sides: Sides) -> dict[str, Any]:
    return {"prompt": sides.prompt, "responses": sides.responses or None, "alpaca": sides.alpaca or None}


def _filters(filters: Filters | None) -> list[list[str]] | None:
    """A condition that every record meets is left out, since it only settles a doubt."""
    alternatives = [
        [
            f"{one.field} {one.operator} {', '.join(sorted(map(str, one.values)))}"
            for one in conditions
            if one.operator != "not in" or one.values
        ]
        for conditions in (filters.alternatives if filters else ())
    ]
    return alternatives if alternatives and all(alternatives) else None
