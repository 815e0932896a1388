"""Records to examples: which conversations a record holds, and which of their replies are learned."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from agnostic_data.chat.conversations import ChatReader
from agnostic_data.chat.messages import INLINE_REASONING, REASONING_KEYS, Conversation, Message
from agnostic_data.chat.turns import fitted
from agnostic_data.errors import RecordError, TemplateRefusal, advise, marked
from agnostic_data.ragged import owners
from agnostic_data.schemas.fields import lengths_of
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Examples, items_of
from agnostic_data.sources.blocks import Block
from agnostic_data.store.tokenized import Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.tokenizer import Tokenizer

# Arguments of `ad.Chat` that may help, each with its effect.
_OPTIONS: list[tuple[dict[str, Any], str]] = [
    ({"per_turn": True}, "to make an example of each reply"),
    ({"reasoning": "drop"}, "to train without reasoning"),
    ({"train_on": "assistant"}, "to learn every reply"),
]
_BOTH = ({"per_turn": True, "reasoning": "drop"}, "to make an example of each reply, without reasoning")


def working_options(attempt: Callable[[dict[str, Any]], object]) -> str | None:
    """Advice on the arguments of `ad.Chat` with which `attempt` raises no error, if there are any."""

    def works(arguments: dict[str, Any]) -> bool:
        try:
            attempt(arguments)
        except RecordError:
            return False
        return True

    for candidates in (_OPTIONS, [_BOTH]):
        if advice := [f"{_spelled(arguments)} {effect}" for arguments, effect in candidates if works(arguments)]:
            return f"Pass {', or '.join(advice)}."
    return None


def _spelled(arguments: dict[str, Any]) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return advise(f"ad.Chat({listed})").replace("'", '"')


if TYPE_CHECKING:
    from agnostic_data.chat.tokenizing import ChatTokenizer, Example


class ChatEncoder(ChatReader, frozen=True):
    """Encodes whatever a chat template renders: chats, and preferences and prompts that are messages."""

    per_turn: bool | None = None
    reasoning: str = "keep"
    allow_special: tuple[str, ...] = ()
    max_tokens: int | None = None

    def read(self, block: Block, tokenizer: Tokenizer) -> Examples:
        notices, counts = Notices(), np.zeros(len(block), np.int64)
        items: list[Example] = []
        for place, record in enumerate(block.records()):
            examples = self._read_or_advise(record, tokenizer, notices)
            notices.end_record(place)
            items += examples
            counts[place] = len(examples)
        return Examples(items, owners(counts), lengths_of(items), notices.placed)

    def _read_or_advise(self, record: Any, tokenizer: Tokenizer, notices: Notices) -> list["Example"]:
        try:
            return self._read(record, tokenizer, notices)
        except TemplateRefusal as refusal:
            advice = None
            if self.sides.schema_name == "Chat":  # The other schemas have none of the options.
                advice = working_options(lambda options: replace(self, **options)._read(record, tokenizer, Notices()))
            raise RecordError(f"{marked(refusal)} {advice or refusal.last_resort}") from None

    def _read(self, record: Any, tokenizer: Tokenizer, notices: Notices) -> list["Example"]:
        conversations = self.conversations(record, notices)
        template = self.tool_template if self.tool_template and conversations[0].tools else self.template
        chats, examples = _chat_tokenizer(template, tokenizer, self.allow_special), []
        if not self.prompts_only and not all(map(_learned_turns, conversations)):
            text = "every reply is marked as not to be learned, so this record is left out. Unmark one to keep it."
            notices.tell("no reply is learned", text)
            return []
        for given in conversations:
            conversation, hides_text = chats.hide_special_text(self._with_chosen_reasoning(given), notices)
            for shown, turns in self._examples(conversation):
                examples.append(self._render(chats, hides_text, shown, turns, notices))
        return examples

    def _render(
        self, chats: "ChatTokenizer", hides_text: bool, conversation: Conversation, turns: list[int], notices: Notices
    ) -> "Example":
        if self.max_tokens is None:
            return chats.render(conversation, turns, hides_text)

        def encode(ending: Conversation, its_turns: list[int]) -> "Example":
            return chats.encode([chats.render(ending, its_turns, hides_text)])[0]

        return fitted(conversation, turns, self.max_tokens, encode, notices)

    def _with_chosen_reasoning(self, conversation: Conversation) -> Conversation:
        """Reasoning is dropped before special text is hidden, since its tags may be special tokens."""
        if self.reasoning == "keep":
            return conversation
        return conversation._replace(messages=[_without_reasoning(message) for message in conversation.messages])

    def _examples(self, conversation: Conversation) -> Iterator[tuple[Conversation, list[int]]]:
        """The messages of each example, and the numbers of those that are learned. A prompt has none to learn."""
        messages = conversation.messages
        if self.prompts_only:
            is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
            yield conversation._replace(messages=messages[:-1] if is_answered else messages), []
            return
        turns = _learned_turns(conversation)
        if self.train_on == "last":
            turns = turns[-1:]
        if self.per_turn:
            yield from ((conversation._replace(messages=messages[: turn + 1]), [turn]) for turn in turns)
        else:
            yield conversation, turns

    def encode(self, batch: Sequence[Examples], tokenizer: Tokenizer) -> Tokenized:
        encoded = _chat_tokenizer(self.template, tokenizer, self.allow_special).encode(items_of(batch))
        conditions = [chat.spans[0][0] if chat.spans else len(chat.ids) for chat in encoded]
        learned = [[(0, len(chat.ids))] if self.train_on == "all" else chat.spans for chat in encoded]
        return Tokenized(Encoded.of([chat.ids for chat in encoded]), LossMasks.of(conditions, learned))


@functools.lru_cache(4)
def _chat_tokenizer(template: str, tokenizer: Tokenizer, allow_special: tuple[str, ...]) -> "ChatTokenizer":
    """Compiling a template is slow, so the tasks of a build share one."""
    from agnostic_data.chat.tokenizing import ChatTokenizer  # It imports jinja2, which is slow to load.

    return ChatTokenizer(template, tokenizer, allow_special)


def _learned_turns(conversation: Conversation) -> list[int]:
    """The numbers of the replies, without those that are marked as not to be learned."""
    messages = conversation.messages
    replies = [number for number in range(conversation.given, len(messages)) if messages[number]["role"] == "assistant"]
    if not replies:
        raise RecordError(
            f"this conversation has no reply to learn. Add one, or use {advise('ad.Prompt()')} for generation."
        )
    return [number for number in replies if messages[number].get("weight") != 0]


def _without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    kept = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return {**kept, "content": INLINE_REASONING.sub("", message["content"])}
