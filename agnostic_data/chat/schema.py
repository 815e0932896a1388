"""The schema for conversations."""

from typing import Any, Literal

from agnostic_data.chat.templated import TemplatedSchema
from agnostic_data.errors import DataError, advise
from agnostic_data.schemas.fields import Field, find, first_present, holds_messages, unclear
from agnostic_data.schemas.schema import Allowed, Encoder, Template
from agnostic_data.schemas.sides import (
    CONVERSATION_KEYS,
    PAIR_KEYS,
    PROMPT_KEYS,
    Sides,
    choose_sides,
    gemini_key,
    only_pair,
    present_pairs,
    response_keys,
)
from agnostic_data.tokenizers.tokenizer import Tokenizer

_EXAMPLE = advise("ad.Chat", prompt=..., response=...)


class Chat(TemplatedSchema, frozen=True):
    """A schema for conversations. A chat template renders them, and by default only the replies are learned.

    It reads the formats of OpenAI, ShareGPT, Alpaca, Gemini, Bedrock, LLaMA-Factory and ms-swift, with their tools
    and reasoning. If the template would lose a message or a tool call, the record is an error.

    Args:
        field: Where a record holds its list of messages. By default it is detected from the first record.
        template: Jinja text, the path of a file that holds it, or a dict that gives a marker for each role. With
            markers, each reply ends with EOS. By default the tokenizer's own template is used.
        train_on: What is learned. "assistant" is every reply with its end-of-turn token, "last" is only the last
            reply, and "all" is every token.
        per_turn: Whether to make a document for each reply, in which the chat ends with that reply and only it is
            learned. Use it if the template hides the reasoning of earlier turns.
        reasoning: Whether to "keep" the assistant's reasoning, or to "drop" all of it.
        prompt: For records that hold no list of messages, where the user's message is. Give a key, a dotted path, a
            column number or a format string. It can't be used with `field`.
        response: Where such a record holds the assistant's reply, in the same forms.
        system: The text of a system turn, for the chats that have none of their own.
        variables: Values for the template, such as ``{"enable_thinking": False}``. A record's own
            `chat_template_kwargs` overrides them.
        allow_special: Whether a special token becomes its id where a message spells it, as for `Text`.
        max_tokens: If given, a longer chat loses its earliest turns until it fits. The system turn and the
            last exchange always stay, so a chat can still be longer than this.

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
    per_turn: bool = False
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
        prompt_keys = [prompt for prompt, _ in present_pairs(record)]
        values = [find(record, key) for key in (*CONVERSATION_KEYS, *prompt_keys)]
        return bool(gemini_key(record)) or any(isinstance(value, list) and holds_messages(value) for value in values)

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
        conversation = first_present(record, CONVERSATION_KEYS) or gemini_key(record)
        if self.field is not None or conversation is not None:
            return choose_sides("Chat", record, self.field, conversation)
        prompt, response = only_pair(record, PAIR_KEYS, f"{advise('ad.Chat', field=...)} or {_EXAMPLE}")
        return choose_sides("Chat", record, None, prompt, (response,))

    def _named_sides(self, record: Any) -> Sides:
        """The sides of a chat that is made from fields, of which the user named one or both."""
        responses = response_keys(record) if self.response is None else (self.response,)
        detected = first_present(record, (key for key in PROMPT_KEYS if key != self.response))
        sides = choose_sides("Chat", record, self.prompt, detected, responses)
        if sides.prompt is None or len(responses) != 1:
            raise unclear(record, _EXAMPLE)
        return sides
