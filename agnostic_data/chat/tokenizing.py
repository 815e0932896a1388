"""A conversation to ids: render it, encode the text, and turn the replies' spans of characters into spans of tokens.

Only the template may write special tokens, besides those that the user allows. Where a message spells another, that
text is *hidden*: it is swapped for a placeholder character while the template runs, and then encoded as ordinary text.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from agnostic_data.chat.messages import END_THINK, REASONING_KEYS, THINK, Conversation, JsonArguments, Message
from agnostic_data.chat.skeletons import Skeletons, strings_in
from agnostic_data.chat.spans import MAX_MESSAGES, ReplyFinder, Span, any_of
from agnostic_data.chat.template import FIRST_MARKER, FIRST_PLACEHOLDER, ChatTemplate
from agnostic_data.errors import RecordError
from agnostic_data.ragged import offsets_of
from agnostic_data.schemas.notices import Notices
from agnostic_data.tokenizers.long_text import check_cuts, encode_texts
from agnostic_data.tokenizers.special_spellings import SpellingSearch, spellable
from agnostic_data.tokenizers.tokenizer import LAST_ALIAS, Tokenizer

TOPIC = "special tokens"  # Of the notice that counts them.
_RESERVED = re.compile(f"[{chr(FIRST_MARKER)}-{chr(LAST_ALIAS)}\ud800-\udfff]")


class SpecialText:
    """Hides what conversations spell of one tokenizer's special tokens, and brings it back."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, allowed: tuple[str, ...]) -> None:
        spelled = spellable(tokenizer)
        hidden = [text for text in spelled if text not in allowed]
        self._placeholders = {text: chr(code) for code, text in enumerate(hidden, FIRST_PLACEHOLDER)}
        self.hidden = {placeholder: text for text, placeholder in self._placeholders.items()}
        self._spelled, self._any_placeholder = any_of(spelled), any_of(list(self.hidden))
        self._search = SpellingSearch(spelled)
        self._template_reads_tags = self._reads_tags(template)

    def _reads_tags(self, template: ChatTemplate) -> bool:
        """Whether hiding the tags around reasoning would change what the template does, as it would Qwen3's."""
        reply = f"{THINK}Thought{END_THINK}Answer"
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
        if len(conversation.messages) > MAX_MESSAGES:
            raise RecordError(f"this conversation has over {MAX_MESSAGES:,} messages. Split it.")
        all_text = _all_text(conversation)
        if not all_text.isascii() and (reserved := _reserved_in(all_text)):
            raise RecordError(f"this conversation holds the reserved character {reserved!a}. Remove it.")
        if not self._search.is_in(all_text):
            return conversation, False
        messages = [self._hide_in_message(message) for message in conversation.messages]
        tools, variables = rest = _map_strings([conversation.tools, conversation.variables], self._hide)
        placeholders = self._any_placeholder.findall("".join(strings_in([messages, rest])))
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
        reasoning, closing, answer = message["content"].partition(END_THINK)
        if closing:
            parts = reasoning.split(THINK, 1)  # The opening tag may have been the end of the prompt.
            hidden["content"] = THINK.join(map(self._hide, parts)) + closing + self._hide(answer)
        return hidden


def _all_text(conversation: Conversation) -> str:
    """Every string in a conversation, except the roles and keys of plain messages."""
    messages = conversation.messages
    rest: list[Any] = [message for message in messages if len(message) > 2]
    rest += filter(None, (conversation.tools, conversation.variables))
    return "\0".join([message["content"] for message in messages if len(message) == 2] + strings_in(rest))


def _reserved_in(text: str) -> str | None:
    try:
        encoded = text.encode()
        if b"\xf3" not in encoded and b"\xf4" not in encoded:  # Each reserved character starts with one of these.
            return None
    except UnicodeEncodeError:
        pass
    return (found := _RESERVED.search(text)) and found[0]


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
    weights: Sequence[float] = ()  # One for each span, unless all are 1.

    def __len__(self) -> int:
        return len(self.text) - self.uncounted


class ChatTokenizer:
    """A tokenizer with a compiled chat template."""

    def __init__(self, template: str, tokenizer: Tokenizer, allow_special: tuple[str, ...] = ()) -> None:
        self._tokenizer = tokenizer
        variables = tokenizer.template_variables
        compiled = ChatTemplate(template, variables)
        self.finder = ReplyFinder(compiled, tokenizer.added_tokens, variables.get("eos_token"))
        self._skeletons = Skeletons(compiled, self._whole_way, [*tokenizer.added_tokens, THINK, END_THINK])
        self._special_ids = tokenizer.special_tokens
        self.special_text = SpecialText(tokenizer, compiled, allow_special)
        self._any_special = any_of(self._special_ids)  # Without placeholders, the search is much quicker.
        self._in_rendered_text = any_of([*self._special_ids, *self.special_text.hidden])

    def render(
        self, conversation: Conversation, turns: Sequence[int], hides_text: bool, exact: bool = False
    ) -> Example:
        """The example in which the messages numbered `turns` are learned. With none, it is a prompt."""
        if exact:
            example = Example(*self.finder.render_exactly(conversation, turns))
        else:
            example = Example(*(self._whole_way if hides_text else self._skeletons.render)(conversation, turns))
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

    def _whole_way(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        return self.finder.render(conversation, turns) if turns else (self.finder.render_prompt(conversation), [])

    def encode(self, examples: list[Example]) -> list[Example]:
        """The examples with their ids. Those that have none yet are encoded in one batch."""
        waiting = [example for example in examples if example.ids is None]
        done = iter(self._encode_together(waiting) if waiting else ())
        encoded = [next(done) if example.ids is None else example for example in examples]
        if self._tokenizer.vocabulary.adds_bos:
            encoded = list(map(self._with_bos, encoded))
        for given, example in zip(examples, encoded, strict=True):
            example.weights = given.weights
        return encoded

    def _with_bos(self, example: Example) -> Example:
        """Put BOS in front if the tokenizer would, and the template did not."""
        bos = self._tokenizer.vocabulary.special.bos
        if example.ids[:1].tolist() == [bos]:
            return example
        ids = np.concatenate([np.array([bos], np.uint32), example.ids])
        return Example(example.text, [(start + 1, stop + 1) for start, stop in example.spans], ids)

    def _encode_together(self, examples: list[Example]) -> list[Example]:
        """Place the spans by adding up the tokens' sizes in bytes, since the fast engine gives no offsets."""
        assert self._tokenizer.token_sizes is not None
        encoded = encode_texts(self._tokenizer, [example.text for example in examples])
        token_edges = offsets_of(self._tokenizer.token_sizes[encoded.ids])
        text_edges = token_edges[encoded.offsets]
        counts = [len(example.spans) for example in examples]
        edges = np.fromiter(itertools.chain.from_iterable(map(_edges_in_bytes, examples)), np.int64)
        lasts = np.cumsum(counts) * 2 + np.arange(len(examples))
        is_exact = edges[lasts] == np.diff(text_edges)  # If not, the tokenizer dropped or added a byte.
        owner = np.repeat(np.arange(len(examples)), counts)
        starts, stops = np.delete(edges, lasts).reshape(-1, 2).T + text_edges[owner]
        # A token is learned if any of it lies in a span, and belongs to the first such span.
        bounds = encoded.offsets[owner], encoded.offsets[owner + 1]
        starts = np.clip(token_edges.searchsorted(starts, "right") - 1, *bounds)
        stops = np.clip(token_edges.searchsorted(stops, "left"), *bounds)
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        spans = zip((starts - bounds[0]).tolist(), (stops - bounds[0]).tolist(), strict=True)
        placed = [list(itertools.islice(spans, count)) for count in counts]
        return [
            Example(example.text, own, ids) if exact else self._encode_with_offsets(example)
            for example, own, ids, exact in zip(examples, placed, encoded.split(), is_exact.tolist(), strict=True)
        ]

    def _encode_with_offsets(self, example: Example) -> Example:
        """Encode one example on an engine that says where each token lies, and that keeps hidden text as text."""
        text, span_edges = self._with_aliases(example)
        ids, counts = self._tokenizer.encode_aliased(text, span_edges)
        for spelled in self.special_text.hidden.values():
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
                replacement = self.special_text.hidden[match[0]]
            fragments += [example.text[copied : match.start()], replacement]
            copied = match.end()
            growth = len(replacement) - len(match[0])
            new_edges = [new + growth if old >= copied else new for new, old in zip(new_edges, old_edges, strict=True)]
        return "".join([*fragments, example.text[copied:]]), new_edges


def _edges_in_bytes(example: Example) -> Iterable[int]:
    """Where each span starts and stops in UTF-8, and then where the text does."""
    text = example.text
    edges = [*itertools.chain.from_iterable(example.spans), len(text)]
    if text.isascii():
        return edges
    return itertools.accumulate(len(text[start:stop].encode()) for start, stop in itertools.pairwise([0, *edges]))


def _token_spans(counts: list[tuple[int, int]]) -> list[Span]:
    """Spans of tokens, given how many tokens have ended and how many have begun at each edge of a span of text.

    A token is learned if any of it lies in a span.
    """
    spans: list[Span] = []
    for (start, _), (_, stop) in zip(counts[::2], counts[1::2], strict=True):
        spans.append((max(start, spans[-1][1]) if spans else start, stop))
    return spans
