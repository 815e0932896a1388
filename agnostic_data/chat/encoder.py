"""Records to examples: which conversations a record holds, and which of their replies are learned."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from agnostic_data.chat.conversations import ChatReader
from agnostic_data.chat.messages import (
    END_THINK,
    INLINE_REASONING,
    REASONING_KEYS,
    Conversation,
    Message,
    with_mentions_as,
)
from agnostic_data.chat.turns import Document, Planner, fitted
from agnostic_data.errors import DataError, RecordError, TemplateRefusal, advise, marked
from agnostic_data.ragged import owners
from agnostic_data.schemas.fields import lengths_of
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Examples, items_of
from agnostic_data.sources.blocks import Block
from agnostic_data.store.token_columns import WEIGHTS, with_eos_places
from agnostic_data.store.tokenized import Encoded, LossMasks, Tokenized
from agnostic_data.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from agnostic_data.chat.tokenizing import ChatTokenizer, Example


_REMEDIES: list[tuple[str, Any, str]] = [
    ("variables", {"enable_thinking": True}, "to train with reasoning"),
    ("variables", {"thinking": True}, "to train with reasoning"),
    ("variables", {"thinking_mode": "thinking"}, "to train with reasoning"),
    ("per_turn", None, "to make as many documents as the replies need"),
    ("reasoning", "drop", "to train without reasoning"),
    ("train_on", "assistant", "to learn every reply"),
]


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
            raise RecordError(f"{marked(refusal)} {self._advice(record, tokenizer) or refusal.last_resort}") from None

    def _advice(self, record: Any, tokenizer: Tokenizer) -> str | None:
        """The arguments that make a refused record work. Each is advised only after it has been seen to."""
        variables, schema, working = json.loads(self.variables), self.sides.schema_name, []
        for name, given, effect in _REMEDIES:
            if schema != "Chat" and name != "variables":  # The other schemas have none of the rest.
                continue
            value = {**variables, **given} if name == "variables" else given
            with contextlib.suppress(DataError):
                other = replace(self, **{name: json.dumps(value) if name == "variables" else value})
                other._read(record, tokenizer, Notices())
                working.append(f"{advise(f'ad.{schema}', elsewhere=None, **{name: value})} {effect}")
        return f"Pass {', or '.join(working)}." if working else None

    def _read(self, record: Any, tokenizer: Tokenizer, notices: Notices) -> list["Example"]:
        conversations = self.conversations(record, notices)
        template = self.tool_template if self.tool_template and conversations[0].tools else self.template
        chats, planner = _compiled(template, tokenizer, self.allow_special)
        all_turns = [[] if self.prompts_only else _learned_turns(conversation) for conversation in conversations]
        if not self.prompts_only and not all(all_turns):
            text = "every reply is marked as not to be learned, so this record is left out. Unmark one to keep it."
            notices.tell("no reply is learned", text)
            return []
        examples = []
        for given, turns in zip(conversations, all_turns, strict=True):
            conversation, hides_text = chats.special_text.hide(self._with_chosen_reasoning(given), notices)
            for document in self._documents(planner, conversation, turns[-1:] if self.train_on == "last" else turns):
                if self.max_tokens is None:
                    examples.append(_rendered(chats, hides_text, conversation, document))
                    continue
                shown = conversation._replace(messages=conversation.messages[: document.end])
                encode = functools.partial(self._encoded, chats, planner, hides_text)
                examples += fitted(shown, document.turns, self.max_tokens, self.per_turn is not False, encode, notices)
        return examples

    def _encoded(
        self, chats: "ChatTokenizer", planner: Planner, hides_text: bool, conversation: Conversation, turns: list[int]
    ) -> list["Example"]:
        documents = self._documents(planner, conversation, turns)
        return chats.encode([_rendered(chats, hides_text, conversation, document) for document in documents])

    def _with_chosen_reasoning(self, conversation: Conversation) -> Conversation:
        """Reasoning is dropped before special text is hidden, since its tags may be special tokens."""
        if self.reasoning == "keep":
            return conversation
        return conversation._replace(messages=[_without_reasoning(message) for message in conversation.messages])

    def _documents(self, planner: Planner, conversation: Conversation, turns: list[int]) -> list[Document]:
        messages = conversation.messages
        if self.prompts_only:
            is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
            return [Document(len(messages) - is_answered, [])]
        if self.per_turn:
            return [Document(turn + 1, [turn]) for turn in turns]
        if self.per_turn is None and self.train_on != "all":  # With "all", two documents would learn some text twice.
            documents = planner.documents(conversation, turns)
            if len(documents) == 1 or len(self.sides.responses) < 2:  # A side of a preference is one document.
                return documents
        return [Document(len(messages), turns)]

    def encode(self, batch: Sequence[Examples], tokenizer: Tokenizer) -> Tokenized:
        encoded = _compiled(self.template, tokenizer, self.allow_special)[0].encode(items_of(batch))
        conditions = [chat.spans[0][0] if chat.spans else len(chat.ids) for chat in encoded]
        learned = [[(0, len(chat.ids))] if self.train_on == "all" else chat.spans for chat in encoded]
        tokens, values = Encoded.of([chat.ids for chat in encoded]), {}
        if any(chat.weights for chat in encoded):
            weights = np.ones(len(tokens.ids), np.float32)
            for chat, first in zip(encoded, tokens.offsets.tolist(), strict=False):
                for (start, stop), weight in zip(chat.spans, chat.weights, strict=False):
                    weights[first + start : first + stop] = weight
            values[WEIGHTS] = with_eos_places(WEIGHTS, weights, tokens.offsets)
        return Tokenized(tokens, LossMasks.of(conditions, learned), values)


@functools.lru_cache(4)
def _compiled(template: str, tokenizer: Tokenizer, allow_special: tuple[str, ...]) -> tuple["ChatTokenizer", Planner]:
    """Compiling a template is slow, so the tasks of a build share one."""
    from agnostic_data.chat.tokenizing import ChatTokenizer  # It imports jinja2, which is slow to load.

    chats = ChatTokenizer(template, tokenizer, allow_special)
    return chats, Planner(chats.finder, template)


def _rendered(chats: "ChatTokenizer", hides_text: bool, conversation: Conversation, document: Document) -> "Example":
    if document.end < len(conversation.messages):
        conversation = conversation._replace(messages=conversation.messages[: document.end])
    if document.exact:  # Where the tag is a special token, a mention of it must also be encoded as text.
        for placeholder in (one for one, text in chats.special_text.hidden.items() if text == END_THINK):
            conversation, hides_text = with_mentions_as(conversation, placeholder), True
    example = chats.render(conversation, document.turns, hides_text, document.exact)
    given = [conversation.messages[turn].get("weight") for turn in document.turns]
    if any(given):
        example.weights = [weight if type(weight) is float else 1 for weight in given]
        if len(example.spans) != len(given):
            raise TemplateRefusal("the template's tags don't mark each reply once, so replies can't have weights.")
    return example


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
