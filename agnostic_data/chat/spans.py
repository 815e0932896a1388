"""Find the characters that the assistant wrote in a rendered chat, or refuse where that is not certain.

A template with generation tags says where they are, but most have none. Then the chat is rendered a second time, with
marker characters around the other speakers' words. A reply lies in the *window* between two of those markers. It starts
after the *cue*, which is the template's generation prompt, and ends with its last *closer*, a token that ends a turn.
"""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from agnostic_data.chat.accounting import Accountant
from agnostic_data.chat.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    Conversation,
    Message,
    reasoning_of,
    with_mentions_as,
)
from agnostic_data.chat.template import ANSWER, CALL, CLOSE, FIRST_MARKER, OPEN, QUESTION, ChatTemplate
from agnostic_data.errors import TemplateRefusal

_MOST_HEADERS = 1024


class TurnEnds:
    """Learns a template's closers from a few small chats."""

    def __init__(self, template: ChatTemplate, token: re.Pattern[str], eos: str | None) -> None:
        self._template, self._token = template, token
        self._closers = {eos} if eos else set()
        self._next_headers: dict[str, str] = {}  # Each role's header, if the model ends a turn by writing the next one.
        self._headers_after_calls: set[str] = set()
        self._call_closers: dict[object, set[str]] = {}  # By the tokens in a call's window.
        self.has_cue = True
        with contextlib.suppress(TemplateRefusal):
            self.has_cue = self._render(QUESTION, cue=True) != self._render(QUESTION)
            if not template.tagged:
                self._probe()

    def _render(self, *messages: Message, cue: bool = False) -> str:
        return self._template.render(Conversation(list(messages), None), cue)

    def _probe(self) -> None:
        """See which tokens follow a reply, both at the end of a chat and when another message comes after it."""
        texts = [self._render(QUESTION, ANSWER), self._render(QUESTION, ANSWER, QUESTION)]
        at_end, midway = (self._token.findall(text.partition(ANSWER["content"])[2]) for text in texts)
        self._closers.update(at_end[:1], midway[:1])
        if self.has_cue:  # A template with no cue always writes the next header, which is not the reply's.
            self._closers.update(os.path.commonprefix([at_end, midway]))
        if midway and not at_end:
            self._next_headers["user"] = midway[0]
            for reply, role in ((CALL, "tool"), (ANSWER, "system")):
                with contextlib.suppress(TemplateRefusal):
                    self._probe_header(reply, role)

    def _probe_header(self, reply: Message, role: str) -> None:
        before, after = self._render(QUESTION, reply), self._render(QUESTION, reply, {"role": role, "content": "Text"})
        if after.startswith(before) and (header := self._token.search(after, len(before))):
            self._next_headers[role] = header[0]

    def missing_closer(self, last: Message) -> str:
        """What to add to a chat that ends with the message `last`, so that the model learns to stop there."""
        if last["role"] != "assistant":
            return ""
        after_reply = self._next_headers.get("user", "")
        return self._next_headers.get("tool", after_reply) if last.get("tool_calls") else after_reply

    def reply_length(self, window: str, chat: Conversation, turn: int, is_followed: bool) -> int:
        """How much of `window` is the reply `turn`. With `is_followed`, the assistant's next message comes after it."""
        closers = self._closers
        if self._next_headers:
            role = chat.messages[turn + 1]["role"] if turn + 1 < len(chat.messages) else "tool"
            closers = closers | {self._next_headers.get(role, "")}
        stop = self._last_of(closers, window)
        is_call = self.has_cue and chat.messages[turn].get("tool_calls")
        if is_call and not (stop and "tool" in self._next_headers):
            stop = self._call_length(window, stop, chat, turn)
        if stop := stop or self._plain_closer_end(window, chat.messages[turn]):
            return stop
        if is_followed and window:  # The template runs the two messages together.
            return len(window)
        raise TemplateRefusal(
            f"the template writes no end-of-turn token after message {turn}, so the model would never learn to stop.",
            "Pass a template that ends each reply with EOS, or one with generation tags.",
        )

    def _last_of(self, closers: set[str], window: str) -> int:
        return max((found.end() for found in self._token.finditer(window) if found[0] in closers), default=0)

    def _call_length(self, window: str, stop: int, chat: Conversation, turn: int) -> int:
        """A call may have a closer of its own, later than `stop`. It is the last token of a chat that ends there."""
        if stop and window[stop:] in self._headers_after_calls:
            return stop
        key = (bool(chat.messages[turn]["content"]), *self._token.findall(window))
        if turn <= _LONG_CHAT or (closer := self._call_closers.get(key)) is None:
            alone = self._template.render(chat._replace(messages=chat.messages[: turn + 1]))
            closer = set(self._token.findall(alone)[-1:])
            if len(self._call_closers) < _MOST_HEADERS:
                self._call_closers[key] = closer
        length = max(stop, self._last_of(closer, window))
        if length == stop > 0 and len(self._headers_after_calls) < _MOST_HEADERS:
            self._headers_after_calls.add(window[stop:])
        return length

    def _plain_closer_end(self, window: str, message: Message) -> int:
        """The end of a reply whose template ends turns with ordinary text, and not with a token of their own."""
        ending = self._render(QUESTION, ANSWER).partition(ANSWER["content"])[2].rstrip()
        reply = message["content"].strip()
        if not (self.has_cue and ending and reply) or (at := window.find(reply)) < 0:
            return 0
        end = window.find(ending, at + len(reply))
        return end + len(ending) if end >= 0 and not window[at + len(reply) : end].strip() else 0


Span = tuple[int, int]

MAX_MESSAGES = 8000
_FIRST_EDGE = FIRST_MARKER + 2  # Message i starts with this character plus 2i, and ends with the next.
_EDGES = re.compile(f"([{chr(_FIRST_EDGE)}-{chr(_FIRST_EDGE + 2 * MAX_MESSAGES)}])")
_TAGS = re.compile(f"[{OPEN}{CLOSE}]")
_USE_TAGS = "Pass a template with generation tags."
_MOST_CUES = 1024
_LONG_CHAT = 32  # In messages. Past this, a reply takes the cue and closer of an earlier one in a like place.
_DISGUISE = f"</thin{chr(0xFBFFF)}>"  # As long as the tag, so that the spans hold when it is put back.
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_NO_REASONING = re.compile(rf"\A\s*(?:{THINK})?\s*{END_THINK}\s*")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of these tokens, which prefers the longest. With no tokens, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class ReplyFinder:
    """Renders chats with one template, and finds their replies."""

    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str], eos: str | None) -> None:
        self.template = template
        self._token = any_of(token for token in added_tokens if token.strip())
        self._accountant = Accountant(template)
        self._ends = TurnEnds(template, self._token, eos)
        self._cues: dict[tuple[str, ...], str] = {}

    def plain(self, conversation: Conversation, cue: bool = False) -> str:
        """What the template renders, with no check."""
        text = self.template.render(conversation, cue)
        return _TAGS.sub("", text) if self.template.tagged else text

    def prompt(self, conversation: Conversation, turn: int) -> str:
        """The text that inference gives the reply `turn`. It is empty if the template can't say."""
        if turn and (self._ends.has_cue or not self.template.tagged):
            with contextlib.suppress(TemplateRefusal):
                return self.plain(conversation._replace(messages=conversation.messages[:turn]), cue=True)
        return ""

    def can_pick(self, conversation: Conversation) -> bool:
        """Whether the replies can be told apart. Tags allow that only if they mark each reply once."""
        num_replies = sum(message["role"] == "assistant" for message in conversation.messages)
        return not self.template.tagged or self.template.render(conversation).count(OPEN) == num_replies

    def render_prompt(self, conversation: Conversation) -> str:
        text = self.plain(conversation, cue=True)
        self._accountant.check(conversation, (), text, "", text)
        return text

    def render(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        """The training text, and the spans of the assistant's messages numbered `turns`."""
        return self._checked(conversation, turns, *self._located(conversation, turns))

    def render_exactly(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        """Like `render`, but the last message is put after its own prompt, and keeps any tag that it mentions."""
        conversation = with_mentions_as(conversation, _DISGUISE)
        text, spans = self._located(conversation, turns)
        if not text.startswith(prompt := self.prompt(conversation, turns[-1])):
            start, stop = spans.pop()
            if spans:  # The prompt may show the earlier replies in another way, as gpt-oss's keeps their reasoning.
                spans = self._located(conversation._replace(messages=conversation.messages[:-1]), turns[:-1])[1]
            if self.template.tagged:  # The tags may take in some of the cue.
                start = max(start, self._shared_length(text, prompt))
            if cut_tag := _OPEN_TAG.search(text, max(start - 32, 0), start):
                start = cut_tag.start()
            reply = text[start:stop]
            if not prompt.endswith(text[max(start - len(END_THINK), 0) : start]):
                reply = _going_on_from(prompt, reply, reasoning_of(conversation.messages[-1]), turns[-1])
            text, spans = prompt + reply + text[stop:], [*spans, (len(prompt), len(prompt) + len(reply))]
        self._checked(conversation, turns, text, spans)
        return text.replace(_DISGUISE, END_THINK), spans

    def _located(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        text = self.template.render(conversation)
        if self.template.tagged:
            return _tagged_spans(text, conversation.messages, turns)
        try:
            return self._marked_spans(text, conversation, turns)
        except TemplateRefusal:  # If something is lost, that is the cause to report, and tags would not help.
            self._accountant.check(conversation, turns, text, text, text)
            raise

    def _checked(
        self, conversation: Conversation, turns: Sequence[int], text: str, spans: list[Span]
    ) -> tuple[str, list[Span]]:
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        stretches = [text[start:stop] for start, stop in itertools.pairwise(edges)]
        self._accountant.check(conversation, set(turns), text, "".join(stretches[1::2]), "".join(stretches[::2]))
        return text, spans

    def _marked_spans(self, text: str, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        messages = conversation.messages
        marked = conversation._replace(messages=[_mark(message, number) for number, message in enumerate(messages)])
        split = _EDGES.split(self.template.render(marked))
        between, edges = split[::2], split[1::2]
        if "".join(between) != text:
            raise TemplateRefusal("the template reads inside the messages, so the replies can't be found.", _USE_TAGS)
        text += self._ends.missing_closer(messages[-1])
        places = [0, *itertools.accumulate(map(len, between[:-1])), len(text)]
        counts, windows = collections.Counter(edges), {edge: number for number, edge in enumerate(edges, 1)}
        spans, cues = [], self._cues if self.template.has_fixed_cue else {}
        for turn in turns:
            first = turn  # The first of the assistant's messages in a row.
            while first and messages[first - 1]["role"] == "assistant":
                first -= 1
            edge = chr(_FIRST_EDGE + 2 * first - 1)
            if first and counts[edge] != 1:
                raise TemplateRefusal(f"the template drops or repeats message {first - 1}.")
            window = windows[edge] if first else 0
            low, high = places[window], places[window + 1]
            if first == turn > 0:
                start = low + self._after_cue(text[low:high], marked, turn, edge, cues)
            else:
                earliest = low if first == turn else self._first_word(text, conversation, turn - 1)
                start = self._header(text, conversation, turn, earliest)[1]
            is_followed = turn + 1 < len(messages) and messages[turn + 1]["role"] == "assistant"
            if is_followed:
                high = self._header(text, conversation, turn + 1, self._first_word(text, conversation, turn))[0]
            spans.append((start, start + self._ends.reply_length(text[start:high], marked, turn, is_followed)))
        return text, spans

    def _after_cue(
        self, window: str, marked: Conversation, turn: int, edge: str, cues: dict[tuple[str, ...], str]
    ) -> int:
        """Where the reply starts in a window that opens at `edge`, the end of the message before it."""
        key = marked.messages[turn - 1]["role"], marked.messages[max(turn - 2, 0)]["role"], repr(marked.variables)
        if key in cues and window.startswith(cues[key]):
            return len(cues[key])
        cued = self.template.render(marked._replace(messages=marked.messages[:turn]), cue=True)
        if edge not in cued:
            raise TemplateRefusal(f"the template drops message {turn - 1} from a prompt.", _USE_TAGS)
        cue = _EDGES.sub("", cued.rpartition(edge)[2])
        if (self.template.has_fixed_cue or turn > _LONG_CHAT) and self._ends.has_cue and len(cues) < _MOST_CUES:
            cues[key] = cue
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
        cued = self.template.render(question, cue=True)
        cue = cued[self._shared_length(cued, self.template.render(question)) :].lstrip()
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
        return self._shared_length(text, self.template.render(conversation._replace(messages=messages)))


def _going_on_from(prompt: str, reply: str, reasoning: str, turn: int) -> str:
    """A rendered reply, made to follow a cue that the template does not write before it."""
    if prompt.rstrip().endswith(THINK):
        reply = reply.lstrip().removeprefix(THINK).lstrip()
        return reply if END_THINK in reply else f"{reasoning}\n{END_THINK}\n\n{reply}".lstrip()
    if reasoning and reasoning in reply:
        raise TemplateRefusal(f"the template's generation prompt leaves no place for the reasoning in message {turn}.")
    return _NO_REASONING.sub("", reply)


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
