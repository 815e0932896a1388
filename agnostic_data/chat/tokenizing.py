"""A conversation to ids: render it, encode the text, and turn the replies' spans of characters into spans of tokens.

Only the template may write special tokens, besides those that the user allows. Where a message spells another, that
text is *hidden*: it is swapped for a placeholder character while the template runs, and then encoded as ordinary text.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from agnostic_data.chat.messages import REASONING_KEYS, Conversation, Message
from agnostic_data.chat.spans import MAX_MESSAGES, ReplyFinder, Span, any_of
from agnostic_data.chat.template import FIRST_MARKER, FIRST_PLACEHOLDER, ChatTemplate
from agnostic_data.chat.tools import JsonArguments
from agnostic_data.errors import RecordError
from agnostic_data.ragged import offsets_of
from agnostic_data.schemas.notices import Notices
from agnostic_data.tokenizers.long_text import check_cuts, encode_texts
from agnostic_data.tokenizers.special_spellings import spellable
from agnostic_data.tokenizers.tokenizer import LAST_ALIAS, Tokenizer

TOPIC = "special tokens"  # Of the notice that counts them.
_RESERVED = re.compile(f"[{chr(FIRST_MARKER)}-{chr(LAST_ALIAS)}\ud800-\udfff]")
_THINK, _END_THINK = "<think>", "</think>"


class SpecialText:
    """Hides what conversations spell of one tokenizer's special tokens, and brings it back."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, allowed: tuple[str, ...]) -> None:
        spelled = spellable(tokenizer)
        hidden = [text for text in spelled if text not in allowed]
        self._placeholders = {text: chr(code) for code, text in enumerate(hidden, FIRST_PLACEHOLDER)}
        self.hidden = {placeholder: text for text, placeholder in self._placeholders.items()}
        self._spelled, self._any_placeholder = any_of(spelled), any_of(list(self.hidden))
        self._template_reads_tags = self._reads_tags(template)

    def _reads_tags(self, template: ChatTemplate) -> bool:
        """Whether hiding the tags around reasoning would change what the template does, as it would Qwen3's."""
        reply = f"{_THINK}Thought{_END_THINK}Answer"
        if self._hide(reply) == reply:
            return False

        def render(content: str) -> str:
            turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": content}]
            return self._any_placeholder.sub(
                lambda match: self.hidden[match[0]], template.render(Conversation(turns * 2, None))
            )

        try:
            return render(reply) != render(self._hide(reply))
        except RecordError:
            return False

    def hide(self, conversation: Conversation, notices: Notices) -> tuple[Conversation, bool]:
        """The conversation with a placeholder wherever it spells a special token, and whether there were any."""
        rest = [conversation.tools, conversation.variables]
        all_text = "\0".join(_strings([conversation.messages, rest]))
        if not all_text.isascii() and (reserved := _RESERVED.search(all_text)):
            raise RecordError(f"this conversation holds the reserved character {reserved.group()!a}. Remove it.")
        if not self._spelled.search(all_text):
            return conversation, False
        messages = [self._hide_in_message(message) for message in conversation.messages]
        tools, variables = rest = _map_strings(rest, self._hide)
        placeholders = self._any_placeholder.findall("".join(_strings([messages, rest])))
        if placeholders:
            text = f"this chat spells {self.hidden[placeholders[0]]!r}, which stays text."
            notices.tell(TOPIC, text, len(placeholders), "special token")
        return conversation._replace(messages=messages, tools=tools, variables=variables), bool(placeholders)

    def _hide(self, text: str) -> str:
        return self._spelled.sub(lambda match: self._placeholders.get(match[0], match[0]), text)

    def _hide_in_message(self, message: Message) -> Message:
        """A template that reads the tags around a reply's reasoning gets to see them, and writes its own."""
        hidden: Message = _map_strings(message, self._hide)
        if not self._template_reads_tags or message["role"] != "assistant" or any(map(message.get, REASONING_KEYS)):
            return hidden
        reasoning, closing, answer = message["content"].partition(_END_THINK)
        if closing:
            parts = reasoning.split(_THINK, 1)  # The opening tag may have been the end of the prompt.
            hidden["content"] = _THINK.join(map(self._hide, parts)) + closing + self._hide(answer)
        return hidden


def _strings(value: Any) -> list[str]:
    """Every string in some JSON, keys included."""
    strings: list[str] = []
    items = [value]
    for item in items:  # The list grows as we go.
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            items += item
            items += item.values()
        elif isinstance(item, list):
            items += item
    return strings


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, JsonArguments):
        return JsonArguments(_map_strings(dict(value), change), change(value.text))
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Example(msgspec.Struct):
    """A rendered conversation. Its `spans` count characters until it has `ids`, and tokens from then on."""

    text: str
    spans: list[Span]
    ids: Any = None
    uncounted: int = 0  # Characters that don't count towards its size.

    def __len__(self) -> int:
        return len(self.text) - self.uncounted


class ChatTokenizer:
    """A tokenizer with a compiled chat template."""

    def __init__(self, template: str, tokenizer: Tokenizer, allow_special: tuple[str, ...] = ()) -> None:
        self._tokenizer = tokenizer
        variables = tokenizer.template_variables
        compiled = ChatTemplate(template, variables)
        self.finder = ReplyFinder(compiled, tokenizer.added_tokens, variables.get("eos_token"))
        self._special_ids = tokenizer.special_tokens
        self._special_text = SpecialText(tokenizer, compiled, allow_special)
        self.hidden = self._special_text.hidden
        self._any_special = any_of(self._special_ids)  # Without placeholders, the search is much quicker.
        self._in_rendered_text = any_of([*self._special_ids, *self._special_text.hidden])

    def hide_special_text(self, conversation: Conversation, notices: Notices) -> tuple[Conversation, bool]:
        """The conversation with a placeholder wherever it spells a special token, and whether there were any."""
        if len(conversation.messages) > MAX_MESSAGES:
            raise RecordError(f"this conversation has over {MAX_MESSAGES:,} messages. Split it.")
        return self._special_text.hide(conversation, notices)

    def render(
        self, conversation: Conversation, turns: Sequence[int], hides_text: bool, exact: bool = False
    ) -> Example:
        """The example in which the messages numbered `turns` are learned. With none, it is a prompt."""
        if exact:
            example = Example(*self.finder.render_exactly(conversation, turns))
        elif turns:
            example = Example(*self.finder.render(conversation, turns))
        else:
            example = Example(self.finder.render_prompt(conversation), [])
        check_cuts(self._tokenizer, example.text)
        if hides_text or self._tokenizer.token_sizes is None or not self._tokenizer.is_normalized(example.text):
            # This way of encoding can refuse a record, which is possible only now, while its line is known.
            return self._encode_with_offsets(example)
        if self._tokenizer.has_normalizer:
            # Examples' sizes decide where a store's parts end, so the way of counting them must never change.
            # With a normalizer, a special token counts as one character.
            specials = self._any_special.findall(example.text)
            example.uncounted = sum(map(len, specials)) - len(specials)
        return example

    def encode(self, examples: list[Example]) -> list[Example]:
        """The examples with their ids. Those that have none yet are encoded in one batch."""
        waiting = [example.text for example in examples if example.ids is None]
        ids = iter(encode_texts(self._tokenizer, waiting).split())
        encoded = [self._with_ids(example, next(ids)) if example.ids is None else example for example in examples]
        return [self._with_bos(example) for example in encoded]

    def _with_bos(self, example: Example) -> Example:
        """Put BOS in front if the tokenizer would, and the template did not."""
        vocabulary = self._tokenizer.vocabulary
        if not vocabulary.adds_bos or example.ids[:1].tolist() == [vocabulary.special.bos]:
            return example
        ids = np.concatenate([np.array([vocabulary.special.bos], np.uint32), example.ids])
        return Example(example.text, [(start + 1, stop + 1) for start, stop in example.spans], ids)

    def _with_ids(self, example: Example, ids: np.ndarray) -> Example:
        """Place the spans by adding up the tokens' sizes in bytes, since the fast engine gives no offsets."""
        assert self._tokenizer.token_sizes is not None
        text = example.text
        token_edges = offsets_of(self._tokenizer.token_sizes[ids])
        span_edges = [edge for span in example.spans for edge in span] + [len(text)]
        if not text.isascii():
            span_edges = [len(text[:edge].encode()) for edge in span_edges]
        if span_edges.pop() != token_edges[-1]:  # The tokenizer dropped or added a byte, so the sums are off.
            return self._encode_with_offsets(example)
        num_ended = token_edges.searchsorted(span_edges, "right") - 1
        num_begun = token_edges.searchsorted(span_edges, "left")
        return Example(text, _token_spans(list(zip(num_ended.tolist(), num_begun.tolist(), strict=True))), ids)

    def _encode_with_offsets(self, example: Example) -> Example:
        """Encode one example on an engine that says where each token lies, and that keeps hidden text as text."""
        text, span_edges = self._with_aliases(example)
        ids, counts = self._tokenizer.encode_aliased(text, span_edges)
        for spelled in self._special_text.hidden.values():
            token = self._special_ids[spelled]
            # T5 has "</s>" in its ordinary vocabulary too, so that text gives the special id whatever we ask.
            may_leak = spelled in text and token != self._tokenizer.vocabulary.special.unk
            if may_leak and ids.count(token) > text.count(self._tokenizer.aliases[token]):
                raise RecordError(f"this tokenizer can't encode {spelled!r} as plain text. Remove it from the record.")
        return Example(text, _token_spans(counts), np.array(ids, np.uint32))

    def _with_aliases(self, example: Example) -> tuple[str, list[int]]:
        """The text with hidden text brought back, and the spans' edges in that text.

        Each special token that the template wrote is swapped for its *alias*, a private character that the tokenizer
        encodes as that token. So only the template's special tokens get special ids.
        """
        old_edges = [edge for span in example.spans for edge in span]
        new_edges, fragments, copied = list(old_edges), [], 0
        for match in self._in_rendered_text.finditer(example.text):
            if match[0] in self._special_ids:
                replacement = self._tokenizer.aliases[self._special_ids[match[0]]]
            else:
                replacement = self._special_text.hidden[match[0]]
            fragments += [example.text[copied : match.start()], replacement]
            copied = match.end()
            growth = len(replacement) - len(match[0])
            new_edges = [new + growth if old >= copied else new for new, old in zip(new_edges, old_edges, strict=True)]
        return "".join([*fragments, example.text[copied:]]), new_edges


def _token_spans(counts: list[tuple[int, int]]) -> list[Span]:
    """Spans of tokens, given how many tokens have ended and how many have begun at each edge of a span of text.

    A token is learned if any of it lies in a span.
    """
    spans: list[Span] = []
    for (start, _), (_, stop) in zip(counts[::2], counts[1::2], strict=True):
        spans.append((max(start, spans[-1][1]) if spans else start, stop))
    return spans
