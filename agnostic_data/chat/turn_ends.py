"""Where a reply ends in a template with no generation tags: after its last *closer*, a token that ends a turn."""

import contextlib
import os
import re

from agnostic_data.chat.messages import Conversation, Message
from agnostic_data.chat.remedies import TemplateRefusal
from agnostic_data.chat.template import ANSWER, CALL, QUESTION, ChatTemplate

_MOST_HEADERS = 1024


class TurnEnds:
    """Learns a template's closers from a few small chats."""

    def __init__(self, template: ChatTemplate, token: re.Pattern[str], eos: str | None) -> None:
        self._template, self._token = template, token
        self._closers = {eos} if eos else set()
        self._next_headers: dict[str, str] = {}  # Each role's header, if the model ends a turn by writing the next one.
        self._headers_after_calls: set[str] = set()
        self.has_cue = True
        if not template.tagged:
            with contextlib.suppress(TemplateRefusal):
                self._probe()

    def _render(self, *messages: Message, cue: bool = False) -> str:
        return self._template.render(Conversation(list(messages), None), cue)

    def _probe(self) -> None:
        """See which tokens follow a reply, both at the end of a chat and when another message comes after it."""
        texts = [self._render(QUESTION, ANSWER), self._render(QUESTION, ANSWER, QUESTION)]
        self.has_cue = self._render(QUESTION, cue=True) != self._render(QUESTION)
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
        alone = self._token.findall(self._template.render(chat._replace(messages=chat.messages[: turn + 1])))
        length = max(stop, self._last_of(set(alone[-1:]), window))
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
