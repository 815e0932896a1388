"""Find the characters that the assistant wrote in a rendered chat, or refuse where that is not certain.

A template with generation tags says where they are, but most have none. Then the chat is rendered a second time, with
marker characters around the other speakers' words. A reply lies in the *window* between two of those markers. It starts
after the *cue*, which is the template's generation prompt, and ends with its last *closer*, a token that ends a turn.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from agnostic_data.chat.accounting import Accountant
from agnostic_data.chat.messages import REASONING_KEYS, Conversation, Message
from agnostic_data.chat.remedies import TemplateRefusal
from agnostic_data.chat.template import CLOSE, FIRST_MARKER, OPEN, ChatTemplate
from agnostic_data.chat.turn_ends import TurnEnds

Span = tuple[int, int]

MAX_MESSAGES = 8000
_FIRST_EDGE = FIRST_MARKER + 2  # Message i starts with this character plus 2i, and ends with the next.
_EDGES = re.compile(f"([{chr(_FIRST_EDGE)}-{chr(_FIRST_EDGE + 2 * MAX_MESSAGES)}])")
_TAGS = re.compile(f"[{OPEN}{CLOSE}]")
_USE_TAGS = "Pass a template with generation tags."
_MOST_CUES = 1024


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of these tokens, which prefers the longest. With no tokens, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class ReplyFinder:
    """Renders chats with one template, and finds their replies."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str], eos: str | None) -> None:
        self._template = template
        self._token = any_of(token for token in added_tokens if token.strip())
        self._accountant = Accountant(template)
        self._ends = TurnEnds(template, self._token, eos)
        self._cues: dict[tuple[str, str], str] = {}

    def render_prompt(self, conversation: Conversation) -> str:
        text = _TAGS.sub("", self._template.render(conversation, cue=True))
        self._accountant.check(conversation, (), text, "", text)
        return text

    def render(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        """The training text, and the spans of the assistant's messages numbered `turns`."""
        text = self._template.render(conversation)
        if self._template.tagged:
            text, spans = _tagged_spans(text, conversation.messages, turns)
        else:
            try:
                text, spans = self._marked_spans(text, conversation, turns)
            except TemplateRefusal:  # If something is lost, that is the cause to report, and tags would not help.
                self._accountant.check(conversation, turns, text, text, text)
                raise
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        stretches = [text[start:stop] for start, stop in itertools.pairwise(edges)]
        self._accountant.check(conversation, set(turns), text, "".join(stretches[1::2]), "".join(stretches[::2]))
        return text, spans

    def _marked_spans(self, text: str, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        messages = conversation.messages
        marked = conversation._replace(messages=[_mark(message, number) for number, message in enumerate(messages)])
        split = _EDGES.split(self._template.render(marked))
        between, edges = split[::2], split[1::2]
        if "".join(between) != text:
            raise TemplateRefusal("the template reads inside the messages, so the replies can't be found.", _USE_TAGS)
        text += self._ends.missing_closer(messages[-1])
        places = [0, *itertools.accumulate(map(len, between[:-1])), len(text)]
        spans = []
        for turn in turns:
            first = turn  # The first of the assistant's messages in a row.
            while first and messages[first - 1]["role"] == "assistant":
                first -= 1
            edge = chr(_FIRST_EDGE + 2 * first - 1)
            if first and edges.count(edge) != 1:
                raise TemplateRefusal(f"the template drops or repeats message {first - 1}.")
            window = edges.index(edge) + 1 if first else 0
            low, high = places[window], places[window + 1]
            if first == turn > 0:
                start = low + self._after_cue(text[low:high], marked, turn, edge)
            else:
                earliest = low if first == turn else self._first_word(text, conversation, turn - 1)
                start = self._header(text, conversation, turn, earliest)[1]
            is_followed = turn + 1 < len(messages) and messages[turn + 1]["role"] == "assistant"
            if is_followed:
                high = self._header(text, conversation, turn + 1, self._first_word(text, conversation, turn))[0]
            spans.append((start, start + self._ends.reply_length(text[start:high], marked, turn, is_followed)))
        return text, spans

    def _after_cue(self, window: str, marked: Conversation, turn: int, edge: str) -> int:
        """Where the reply starts in a window that opens at `edge`, the end of the message before it."""
        key = marked.messages[turn - 1]["role"], repr(marked.variables)
        if key in self._cues and window.startswith(self._cues[key]):
            return len(self._cues[key])
        cued = self._template.render(marked._replace(messages=marked.messages[:turn]), cue=True)
        if edge not in cued:
            raise TemplateRefusal(f"the template drops message {turn - 1} from a prompt.", _USE_TAGS)
        cue = _EDGES.sub("", cued.rpartition(edge)[2])
        if self._template.has_fixed_cue and self._ends.has_cue and len(self._cues) < _MOST_CUES:
            self._cues[key] = cue  # No message can change this cue, so a reply starts after it wherever it is found.
        return self._shared_length(window, cue)

    def _shared_length(self, text: str, other: str) -> int:
        """The length of what two texts start with, in whole tokens."""
        if text.startswith(other):
            return len(other)
        length = len(os.path.commonprefix([text, other]))
        straddling = (found for one in (text, other) for found in self._token.finditer(one))
        return min([length, *(found.start() for found in straddling if found.start() < length < found.end())])

    def _header(self, text: str, conversation: Conversation, turn: int, earliest: int) -> Span:
        """The header of a reply that has no marker before it. It is the last cue before the reply's first word."""
        question = conversation._replace(messages=[{"role": "user", "content": "Q"}])
        cued = self._template.render(question, cue=True)
        cue = cued[self._shared_length(cued, self._template.render(question)) :].lstrip()
        lead = text[earliest : self._first_word(text, conversation, turn)]
        opening = self._token.match(cue) or re.match(r"\S+", cue)
        if opening and (at := lead.rfind(opening[0])) >= 0:
            return earliest + at, earliest + at + self._shared_length(lead[at:], cue)
        # There is no header, so the reply starts where a plain one would.
        start = self._first_difference(text, conversation, turn, {"role": "assistant", "content": OPEN})
        return max(start, earliest), max(start, earliest)

    def _first_word(self, text: str, conversation: Conversation, turn: int) -> int:
        """Where `text` first shows the reasoning, the content or a call of message `turn`."""
        message = conversation.messages[turn]
        changed = {**message, **{key: OPEN for key in ("content", *REASONING_KEYS) if message.get(key)}}
        if calls := message.get("tool_calls"):
            changed["tool_calls"] = [{**call, "function": {**call["function"], "name": OPEN}} for call in calls]
        with contextlib.suppress(TemplateRefusal):  # Mark even empty content, if the template allows any.
            return self._first_difference(text, conversation, turn, {**changed, "content": OPEN})
        return self._first_difference(text, conversation, turn, changed)

    def _first_difference(self, text: str, conversation: Conversation, turn: int, replacement: Message) -> int:
        messages = [*conversation.messages[:turn], replacement, *conversation.messages[turn + 1 :]]
        return self._shared_length(text, self._template.render(conversation._replace(messages=messages)))


def _mark(message: Message, number: int) -> Message:
    if message["role"] == "assistant":
        return message
    content = message["content"]
    start = len(content) - len(content.lstrip())  # Templates often trim, so the markers go inside the spaces.
    stop = max(len(content.rstrip()), start)
    opening, closing = chr(_FIRST_EDGE + 2 * number), chr(_FIRST_EDGE + 2 * number + 1)
    return {**message, "content": f"{content[:start]}{opening}{content[start:stop]}{closing}{content[stop:]}"}


def _tagged_spans(tagged: str, messages: list[Message], turns: Sequence[int]) -> tuple[str, list[Span]]:
    between = _TAGS.split(tagged)
    places = list(itertools.accumulate(map(len, between[:-1])))
    text, spans = "".join(between), list(zip(places[::2], places[1::2], strict=False))
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if len(spans) == len(replies):
        spans = [spans[replies.index(turn)] for turn in turns]
    elif list(turns) != replies:
        raise TemplateRefusal(
            f"the template tags {len(spans)} stretches for {len(replies)} replies, so some can't be picked out.",
            "Pass a template that tags each reply once.",
        )
    if not any(stop > start for start, stop in spans):
        raise TemplateRefusal("the template's generation tags mark nothing in this conversation.")
    return text, spans
