"""Where a record holds its prompt and its responses. Pairs, chats, preferences and prompts all share this."""

import functools
import itertools
import json
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from agnostic_data.errors import Doubt, RecordError, advise
from agnostic_data.schemas.fields import (
    Field,
    are_given,
    block_of,
    each,
    find,
    first_present,
    format_string,
    has_field,
    holds_messages,
    is_format_string,
    is_text,
    optional,
    texts_at,
    top_level_names,
    unclear,
    values_at,
)
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import fold
from agnostic_data.store.tokenized import SIDES

INSTRUCTION = "instruction"  # Alpaca's name for the prompt.
AFTER_INSTRUCTION = ("input", "context")
PAIR_KEYS = (
    (INSTRUCTION, "output"),
    (INSTRUCTION, "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("input", "output"),
    ("question", "answer"),
    ("query", "response"),
    ("source", "target"),
)
CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", *CONVERSATION_KEYS, INSTRUCTION, "question", "query", "input.messages", "input")
GEMINI_KEY = "contents"


class Sides(msgspec.Struct, frozen=True):
    """The fields of a prompt and of its responses, as the user named them or as the first record showed them."""

    schema_name: str  # For error messages.
    prompt: Field | None  # With no responses either, the record itself is a list of messages.
    responses: tuple[Field, ...] = ()
    alpaca: bool = False  # The prompt is an instruction, and the record's `input` follows it.
    rivals: tuple[str, ...] = ()  # Fields that belong in the prompt if a record has them, and that we would leave out.

    def check_rivals(self, block: Block) -> None:
        """Refuse a later record that keeps its prompt elsewhere than the first one did."""
        for name in self.rivals:
            if are_given(block, name).any():
                raise Doubt(
                    f"this record's {name!r} would be left out, since the first record's prompt is "
                    f"{self.prompt!r}. Name the fields, as in "
                    f"{advise(f'schema=ad.{self.schema_name}', prompt=...)}, or use {advise('ad.Chat()')} for a "
                    "history."
                )

    def check_rivals_of(self, record: Any) -> None:
        if self.rivals and isinstance(record, dict) and _has_any(tuple(record), self.rivals):
            self.check_rivals(block_of(record))

    def has_rivals(self, block: Block) -> bool:
        return any(_has_any(keys or (), self.rivals) for keys in block.key_sets())

    def prompt_texts(self, block: Block, join: str | None = None) -> list[str]:
        if self.prompt is None:
            return [""] * len(block)
        prompts = texts_at(block, self.prompt, join)
        for name in AFTER_INSTRUCTION if self.alpaca else ():
            if (given := are_given(block, name)).any():
                joined = np.array(prompts, object)
                joined[given] += "\n\n" + np.array(texts_at(block.take(given), name, join), object)
                prompts = joined.tolist()
        return prompts

    def prompt_text(self, record: Any) -> str:
        if self.prompt is not None and not is_format_string(self.prompt):  # A block of one costs ten times as much.
            later = [optional(record, name) for name in AFTER_INSTRUCTION] if self.alpaca else []
            if all(map(is_text, texts := [find(record, self.prompt), *filter(None, later)])):
                return "\n\n".join(texts)
        return self.prompt_texts(block_of(record))[0]

    def lack_responses(self, block: Block) -> np.ndarray:
        """Whether each record's one response is a blank string."""
        if len(self.responses) != 1:
            return np.zeros(len(block), bool)
        responses = values_at(block, self.responses[0])
        try:
            return each(str.isspace, responses) | ~each(bool, responses)
        except TypeError:
            return each(lambda response: isinstance(response, str) and not response.strip(), responses)

    def used_fields(self) -> list[Field]:
        prompts = [] if self.prompt is None else [self.prompt]
        return [*prompts, *(AFTER_INSTRUCTION if self.alpaca else ()), *self.responses]

    def spelled_out(self, record: Any, added: dict[str, str]) -> str | None:
        """See `Encoder.spelled_out`."""
        if added and (self.are_messages(record) or ("response" in added.values() and len(self.responses) != 1)):
            return None
        if self.prompt is None and not self.responses:
            return None
        prompt: list[Field] = [] if self.prompt is None else [self.prompt]
        if self.alpaca:
            prompt += [name for name in AFTER_INSTRUCTION if isinstance(find(record, name), str)]
        arguments = {"prompt" if self.responses else "field": prompt}
        names = SIDES if len(self.responses) == 2 else ("response",)
        arguments.update({name: [field] for name, field in zip(names, self.responses, strict=False)})
        for key, side in reversed(added.items()):
            arguments[side if self.responses else "field"].insert(0, key)
        spelled = [
            f"{name}={json.dumps(fields[0], ensure_ascii=False) if len(fields) == 1 else format_string(fields)}"
            for name, fields in arguments.items()
            if fields
        ]
        return advise(f"ad.{self.schema_name}({', '.join(spelled)})")

    def are_messages(self, record: Any) -> bool:
        """Whether any side holds messages, which only a chat template can turn into text."""
        fields = [field for field in (self.prompt, *self.responses) if field is not None]
        return not fields or any(holds_messages(find(record, field)) for field in fields)

    def of_chat(self, record: Any) -> "Sides":
        """The sides of a later chat, where these were detected in the first. It may have another spelling."""
        if isinstance(record, dict) and None in record.values():
            record = {key: value for key, value in record.items() if value is not None}  # Arrow's absent keys.
        fields = [field for field in (self.prompt, *self.responses) if field is not None]
        # These keys make another spelling of a record that has all of our fields.
        has_more = any(has_field(record, name) for name in self.rivals if name in (INSTRUCTION, "output"))
        if fields and all(has_field(record, field) for field in fields) and not has_more:
            return self
        try:
            own = chat_sides(record)
        except RecordError:
            if not fields:
                raise
            return self  # Reading it then tells which field it lacks.
        return self if (own.prompt, own.responses) == (self.prompt, self.responses) else own


@functools.lru_cache(1024)
def _has_any(keys: tuple[Any, ...], fields: tuple[str, ...]) -> bool:
    """Whether a record with these keys may have any of these fields."""
    return not {name for field in fields for name in top_level_names(field)}.isdisjoint(map(fold, keys))


def choose_sides(
    schema_name: str, record: Any, named: Field | None, detected: str | None, responses: tuple[Field, ...] = ()
) -> Sides:
    """Sides whose prompt is the field that the user `named`, or else the one that was `detected` in `record`."""
    if named is not None:
        return Sides(schema_name, named, responses)
    # A later record may have a key that we would have preferred to the detected one. `check_rivals` looks for those.
    likelier = itertools.takewhile(lambda name: name != detected, PROMPT_KEYS) if responses else ()
    rivals = tuple(name for name in likelier if not has_field(record, name))
    return Sides(schema_name, detected, responses, alpaca=detected == INSTRUCTION, rivals=rivals)


def is_a_chat(record: Any) -> bool:
    """Whether the record is a list of messages, or has one under a usual key."""
    keys = [*CONVERSATION_KEYS, *(prompt for prompt, _ in present_pairs(record))]
    if any(isinstance(value := find(record, key), list) and holds_messages(value) for key in keys):
        return True
    is_answered = has_field(record, "input") and is_message_list(find(record, "output"))
    return bool(gemini_key(record)) or is_message_list(record) or is_answered


def is_message_list(value: Any) -> bool:
    """Whether this is a list of messages, where no key says so."""
    return isinstance(value, list) and any(
        isinstance(item, dict)
        and (first_present(item, ("role", "parts")) or {"from", "value"} <= item.keys() or "call_id" in item)
        for item in value
    )


def chat_sides(record: Any) -> Sides:
    """The sides of a chat whose fields the user did not name."""
    if key := first_present(record, CONVERSATION_KEYS) or gemini_key(record):
        return Sides("Chat", key)
    if is_message_list(record):
        return Sides("Chat", None)
    if not response_keys(record) and is_message_list(find(record, "input")):  # OpenAI's Responses
        return Sides("Chat", "input", rivals=tuple(dict.fromkeys(key for _, key in PAIR_KEYS)))
    example = f"{advise('ad.Chat', field=...)} or {advise('ad.Chat', prompt=..., response=...)}"
    prompt, response = only_pair(record, PAIR_KEYS, example)
    return choose_sides("Chat", record, None, prompt, (response,))


def prompt_key(record: Any) -> str | None:
    """The likeliest key of the record's prompt, if it has a usual one."""
    return first_present(record, PROMPT_KEYS) or gemini_key(record)


def response_keys(record: Any) -> tuple[str, ...]:
    """Those of the usual keys of a response that the record has."""
    return tuple({key for _, key in PAIR_KEYS if has_field(record, key)})


def gemini_key(record: Any) -> str | None:
    """The key of a chat in Gemini's spelling. Other records keep plain text under that key, so its value decides."""
    return GEMINI_KEY if optional(record, f"{GEMINI_KEY}.0.parts") else None


def present_pairs(record: Any, candidates: Iterable[tuple[str, str]] = PAIR_KEYS) -> list[tuple[str, str]]:
    """The pairs of keys that the record has both of."""
    present = [pair for pair in candidates if all(has_field(record, name) for name in pair)]
    # An Alpaca record also has `input` and `output`, but there the input is only a part of the prompt.
    return [pair for pair in present if pair[0] == INSTRUCTION] or present


def only_pair(record: Any, candidates: Iterable[tuple[str, str]], example: str) -> tuple[str, str]:
    """The one pair of keys that the record has. With none or several, an error suggests the schema `example`."""
    present = present_pairs(record, candidates)
    if len(present) != 1:
        raise unclear(record, example)
    return present[0]
