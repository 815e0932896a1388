"""The schema for conversations, and what `Preference` and `Prompt` share with it: choosing and using a template."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import force_setattr

from agnostic_data.chat.conversations import FIELDS_BESIDE, SET_FOR_EACH_CHAT
from agnostic_data.chat.encoder import ChatEncoder
from agnostic_data.errors import DataError, advise, check_int, excerpt
from agnostic_data.schemas.fields import Field, find, first_present, holds_messages, unclear
from agnostic_data.schemas.schema import Allowed, Encoder, Schema, Template
from agnostic_data.schemas.sides import (
    CONVERSATION_KEYS,
    GEMINI_KEY,
    PROMPT_KEYS,
    Sides,
    chat_sides,
    choose_sides,
    is_a_chat,
    response_keys,
)
from agnostic_data.tokenizers.tokenizer import Tokenizer

_MARKERS_EXAMPLE = '{"user": "<user>", "assistant": "<assistant>"}'
_ROLE_MARKERS = """\
{%- for message in messages -%}
  {%- if message.role not in markers -%}
    {{ raise_exception("it has no marker for the role " ~ message.role) }}
  {%- endif -%}
  {{ markers[message.role] }}
  {%- if message.role == "assistant" -%}
    {%- generation -%}{{ message.content ~ eos_token }}{%- endgeneration -%}
  {%- else -%}{{ message.content }}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ markers.assistant }}{%- endif -%}"""


def choose_template(schema_name: str, given: Template | None, tokenizer: Tokenizer | None) -> str | None:
    """The Jinja text for a schema's `template` argument, or None if there is no tokenizer to render for."""
    if tokenizer is None:
        return None
    if given is None:
        if template := tokenizer.chat_template() or tokenizer.chat_template(with_tools=True):
            return template
        raise DataError(
            "These records are conversations, but the tokenizer has no chat template. Pass "
            f"{advise(f'schema=ad.{schema_name}', template=...)} with Jinja text, a file that holds it, or role "
            f"markers such as {_MARKERS_EXAMPLE}."
        )
    if isinstance(given, dict):
        if "assistant" not in given or not all(isinstance(marker, str) for marker in given.values()):
            raise DataError(f"The role markers are {given!r}. Give a string for each role, as in {_MARKERS_EXAMPLE}.")
        if tokenizer.vocabulary.special.eos is None:
            raise DataError("Role markers end each reply with EOS, and this tokenizer has none. Pass Jinja text.")
        return f"{{%- set markers = {json.dumps(given, sort_keys=True, ensure_ascii=False)} -%}}{_ROLE_MARKERS}"
    if is_jinja(given):
        return given
    try:
        with open(os.path.expanduser(given), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"{given}: the chat template can't be read ({error}). Pass Jinja text or its file.") from None


def choose_tool_template(given: Template | None, tokenizer: Tokenizer | None) -> str | None:
    """The second template that some tokenizers keep for chats with tools, unless the user gave a template."""
    if tokenizer is None or given is not None:
        return None
    template = tokenizer.chat_template(with_tools=True)
    return None if template == tokenizer.chat_template() else template


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class TemplatedSchema(Schema, frozen=True):
    """A schema whose records a chat template can render."""

    if TYPE_CHECKING:  # Each subclass declares `template` and the rest itself, to choose its arguments' order.

        def __getattr__(self, name: str) -> Any: ...

    _extra_keys = (*(field.partition(".")[0] for field in FIELDS_BESIDE), GEMINI_KEY)

    def _needs_a_template(self, sides: Sides, record: Any, tokenizer: Tokenizer | None) -> bool:
        """Whether the user gave an argument that implies a template, or the record holds messages."""
        if self.template or self.system or self.variables or sides.are_messages(record):
            return True
        lists_tokens = isinstance(self.allow_special, tuple) and self.allow_special
        return bool(lists_tokens and self.template is None and tokenizer and tokenizer.chat_template())

    def _chat_encoder(self, sides: Sides, record: Any, tokenizer: Tokenizer | None, **options: Any) -> ChatEncoder:
        given = None if isinstance(self.template, bool) else self.template
        is_whole_chat = sides.schema_name == "Chat" and not sides.responses
        has_text_prompt = (
            sides.prompt is not None and not is_whole_chat and not holds_messages(find(record, sides.prompt))
        )
        return ChatEncoder(
            sides,
            choose_template(sides.schema_name, given, tokenizer),
            tool_template=choose_tool_template(given, tokenizer),
            system=self.system,
            variables=json.dumps(self.variables or {}),
            reads_history=has_text_prompt and (sides.schema_name == "Chat" or not self._names_fields),
            **options,
        )

    def _check_argument(self, name: str, value: Any, annotation: Any) -> None:
        # A schema is plain data, so paths, sets and other kinds of mapping are brought to one form.
        if name == "variables" and value is not None:
            force_setattr(self, name, _checked_variables(value))
        elif name == "max_tokens" and value is not None:
            force_setattr(self, name, check_int(name, value))
        elif name == "template" and isinstance(value, os.PathLike | Mapping):
            force_setattr(self, name, dict(value) if isinstance(value, Mapping) else os.fspath(value))
        elif not (name == "template" and isinstance(value, bool)):
            super()._check_argument(name, value, annotation)


def _checked_variables(value: Any) -> dict[str, Any]:
    advice = 'Pass a dict that JSON can hold, such as {"enable_thinking": False}.'
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise DataError(f"variables is {excerpt(value)}. {advice}")
    try:
        json.dumps(dict(value))
    except (TypeError, ValueError) as error:
        raise DataError(f"variables is {excerpt(value)} ({error}). {advice}") from None
    for name in SET_FOR_EACH_CHAT:
        if name in value:
            raise DataError(f"variables has {name!r}, which is set for each conversation. Remove it.")
    return dict(value)


_EXAMPLE = advise("ad.Chat", prompt=..., response=...)


class Chat(TemplatedSchema, frozen=True):
    """A schema for conversations. A chat template renders them, and by default only the replies are learned.

    It reads the formats of OpenAI (Chat Completions and Responses), ShareGPT, Alpaca, Gemini, Bedrock, LLaMA-Factory
    and ms-swift, with their tools and reasoning. If the template would lose a message or a tool call, the record is an
    error.

    Args:
        field: Where a record holds its list of messages. By default each record is read by its own spelling.
        template: Jinja text, the path of a file that holds it, or a dict that gives a marker for each role. With
            markers, each reply ends with EOS. By default the tokenizer's own template is used.
        train_on: What is learned. "assistant" is every reply with its end-of-turn token, "last" is only the last
            reply, and "all" is every token.
        per_turn: How a chat becomes documents. By default each learned reply follows exactly the text that inference
            would give it, in as few documents as that allows. True makes a document for each reply, and False one for
            the chat, as the template renders it whole.
        reasoning: Whether to "keep" the assistant's reasoning, or to "drop" all of it.
        prompt: For records that hold no list of messages, where the user's message is. Give a key, a dotted path, a
            column number or a format string. It can't be used with `field`.
        response: Where such a record holds the assistant's reply, in the same forms.
        system: The text of a system turn, for the chats that have none of their own.
        variables: Values for the template, such as ``{"enable_thinking": False}``. A record's own
            `chat_template_kwargs` overrides them.
        allow_special: Whether a special token becomes its id where a message spells it, as for `Text`.
        max_tokens: If given, a longer document loses its earliest turns, and then the earliest tool calls of its last
            turn, until it fits. The system turn, the tools, the last question and the last reply always stay, so it can
            still be longer than this.

    >>> import agnostic_data as ad
    >>> chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]}
    >>> corpus = ad.tokenize([chat], "bytes", schema=ad.Chat(template={"user": "U:", "assistant": "A:"}))
    >>> batch = ad.Batches(ad.pad(corpus, 16), 1)[0]
    >>> corpus.decode(corpus[0]), corpus.decode(batch["targets"][batch["loss_weights"] > 0])
    ('U:hiA:yo<eos>', 'yo<eos>')
    """

    field: str | None = None
    template: Template | bool | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    per_turn: bool | None = None
    reasoning: Literal["keep", "drop"] = "keep"
    prompt: Field | None = None
    response: Field | None = None
    system: str | None = None
    variables: dict[str, Any] | None = None
    allow_special: Allowed = None
    max_tokens: int | None = None

    _field_arguments = ("field", "prompt", "response")
    _usual_keys = (*CONVERSATION_KEYS, "system", "history", "tools", "functions")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.field is not None and (self.prompt is not None or self.response is not None):
            raise DataError("field names a whole chat, and prompt and response name its sides. Pass one or the other.")

    @classmethod
    def _detects(cls, record: Any) -> bool:
        return is_a_chat(record)

    def _encoder(self, record: Any, tokenizer: Tokenizer | None) -> Encoder:
        return self._chat_encoder(
            self._sides(record),
            record,
            tokenizer,
            train_on=self.train_on,
            per_turn=self.per_turn,
            reasoning=self.reasoning,
            max_tokens=self.max_tokens,
        )

    def _sides(self, record: Any) -> Sides:
        """Either one field holds the whole conversation, or it is made from a prompt and a response."""
        if self.prompt is not None or self.response is not None:
            return self._named_sides(record)
        return chat_sides(record) if self.field is None else Sides("Chat", self.field)

    def _named_sides(self, record: Any) -> Sides:
        """The sides of a chat that is made from fields, of which the user named one or both."""
        responses = response_keys(record) if self.response is None else (self.response,)
        detected = first_present(record, (key for key in PROMPT_KEYS if key != self.response))
        sides = choose_sides("Chat", record, self.prompt, detected, responses)
        if sides.prompt is None or len(responses) != 1:
            raise unclear(record, _EXAMPLE)
        return sides
