"""Which documents a chat becomes.

Each learned reply follows exactly the text that inference would give it, in as few documents as that allows. So a
document *serves* a reply if it starts with that reply's prompt, and holds all that the reply says.
"""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from agnostic_data.chat.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    Conversation,
    Message,
    reasoning_of,
    split_reasoning,
)
from agnostic_data.errors import TemplateRefusal
from agnostic_data.schemas.notices import Notices

if TYPE_CHECKING:  # These import jinja2, which is slow to load.
    from agnostic_data.chat.spans import ReplyFinder
    from agnostic_data.chat.tokenizing import Example

_SOUGHT = re.compile(r"""(?:(?:split|with|replace|find)\(\s*['"]([<\[/][^'"]+)['"]|['"]([<\[/][^'"]+)['"]\s+in\b)""")
_STAMP = "58207316{:06}"
_MOST_SHAPES = 4096
_FEW = 16  # Up to so many tries, it is not worth searching with care.


class Document(NamedTuple):
    end: int  # It holds this many of the chat's messages.
    turns: list[int]  # The numbers of those that are learned.
    exact: bool = False  # Whether its last reply needs `ReplyFinder.render_exactly`.


class Planner:
    """Decides on the documents for one template, and remembers the answer for each shape of chat."""

    def __init__(self, finder: "ReplyFinder", source: str) -> None:
        self._finder = finder
        tags = {THINK, END_THINK, *map("".join, _SOUGHT.findall(source))}  # What the template looks for in messages.
        self._tag = re.compile("|".join(map(re.escape, sorted(tags))))
        self._plans: dict[object, list[Document]] = {}

    def documents(self, conversation: Conversation, turns: list[int]) -> list[Document]:
        """The documents that learn the replies numbered `turns`, each once."""
        has_tag = self._tag.search
        kinds = [
            one["role"] if len(one) == 2 and one["content"] and not has_tag(one["content"]) else self._kind(one)
            for one in conversation.messages
        ]
        shape = (*kinds, *turns, bool(conversation.tools), repr(conversation.variables))
        if (plan := self._plans.get(shape)) is None:
            try:
                plan = _Search(self._finder, conversation, turns, kinds).documents()
            except TemplateRefusal:  # Rendering the chat reports the cause.
                return [Document(len(kinds), turns)]
            if self._finder.template.has_fixed_cue and len(self._plans) < _MOST_SHAPES:
                self._plans[shape] = plan
        return plan

    def _kind(self, message: Message) -> object:
        """What a template can tell about a message without reading its words."""
        content = message["content"]
        tags = frozenset((found[0], found.start() == 0) for found in self._tag.finditer(content))
        keys = tuple(key for key, value in message.items() if value)
        if message["role"] != "assistant":
            return message["role"], keys, tags
        is_mentioned = END_THINK in split_reasoning(message)[1]
        return keys, tags, bool(reasoning_of(message)), is_mentioned, content.startswith(THINK + "\n")


class _Search:
    """Finds one chat's documents from its end. Replies in like places fare alike, so few prompts are rendered."""

    def __init__(self, finder: "ReplyFinder", conversation: Conversation, turns: list[int], kinds: list[Any]) -> None:
        self._finder, self._turns = finder, turns
        messages = list(conversation.messages)
        self._needed: dict[int, list[str]] = {}
        for turn in turns:
            messages[turn], self._needed[turn] = _stamped(messages[turn], _STAMP.format(turn))
        self._chat = conversation._replace(messages=messages)
        self._places: list[object] = []  # For each message: its kind, the one before, and all since the user spoke.
        self._questions: list[int] = []  # And where the user last spoke.
        question, since = -1, frozenset[object]()
        for number, message in enumerate(messages):
            if message["role"] == "user":
                question, since = number, frozenset()
            self._places.append((kinds[number], kinds[number - 1], since))
            self._questions.append(question)
            since |= {kinds[number]}
        self._prompt = functools.cache(lambda turn: finder.prompt(self._chat, turn))

    def documents(self) -> list[Document]:
        if not self._finder.can_pick(self._chat):
            return [Document(len(self._chat.messages), self._turns)]
        homes: dict[int, tuple[int, bool]] = {}  # Each reply goes to the first document that serves it.
        for count in range(len(self._turns), 0, -1):
            if (last := self._turns[count - 1]) in homes:
                continue
            # Messages after the last reply stay, unless they change it.
            for end in dict.fromkeys([last + 1 if homes else len(self._chat.messages), last + 1]):
                text = self._text(end)
                if is_served := bool(self._served([last], text, end)):
                    break
            if not text.startswith(prompt := self._prompt(last)):  # Earlier replies are then found in the prompt.
                follows_reply = self._chat.messages[last - 1]["role"] == "assistant"
                text = prompt if not follows_reply and prompt.startswith(self._text(last).rstrip()) else ""
            served = self._served(self._turns[: count - 1], text, end) if text else []
            homes.update(dict.fromkeys([*served, last], (end, not is_served)))
        groups: dict[tuple[int, bool], list[int]] = {}
        for turn in self._turns:
            groups.setdefault(homes[turn], []).append(turn)
        return [Document(end, turns, exact) for (end, exact), turns in sorted(groups.items())]

    def _text(self, end: int) -> str:
        return self._finder.plain(self._chat._replace(messages=self._chat.messages[:end]))

    def _served(self, turns: Sequence[int], text: str, end: int) -> list[int]:
        """Those of the replies that `text` serves. It is made of the first `end` messages."""
        alike: dict[object, list[int]] = {}
        at = 0
        for turn in turns:
            if (found := min((text.find(words, at) for words in self._needed[turn]), default=at)) >= 0:
                at = found
                is_recent = self._questions[turn] == self._questions[end - 1]
                alike.setdefault((self._places[turn], is_recent), []).append(turn)

        def follows(turn: int) -> bool:
            return text.startswith(self._prompt(turn))

        served: list[int] = []
        for group in alike.values():
            if follows(group[0]) != follows(group[-1]) or len(turns) <= _FEW:
                served += filter(follows, group)
            elif follows(group[0]):
                served += group
        return served


def _stamped(message: Message, stamp: str) -> tuple[Message, list[str]]:
    """A reply with a stamp on each part that templates drop from earlier turns, and the words that show those parts."""
    (inline, answer), stamped, needed = split_reasoning(message), dict(message), []
    if reasoning := reasoning_of(message):
        needed.append(f"{stamp}0")
        for key in ["content"] if inline else filter(message.get, REASONING_KEYS):
            head, _, tail = (inline or message[key]).rpartition(reasoning)
            stamped[key] = f"{head}{reasoning}{stamp}0{tail}"
        inline = inline and stamped["content"]
    if answer.strip() and ("tool_calls" in message or END_THINK in answer):
        needed.append(f"{answer.strip() if END_THINK in answer else ''}{stamp}1")
        answer = f"{answer.rstrip()}{stamp}1{answer[len(answer.rstrip()) :]}"
    return {**stamped, "content": inline + answer}, needed


def fitted(
    conversation: Conversation,
    turns: list[int],
    max_tokens: int,
    drops_steps: bool,
    encode: Callable[[Conversation, list[int]], list["Example"]],
    notices: Notices,
) -> list["Example"]:
    """The longest ending of the chat that fits. It keeps the system turn, and starts with a message of the user's.

    With `drops_steps`, the earliest calls after the user's last message may go too, each with its results.
    """
    messages = conversation.messages
    roles = [message["role"] for message in messages[: turns[-1] + 1]]
    head = next(number for number, role in enumerate(roles) if role not in ("system", "developer"))
    starts = [head, *(number for number in range(head + 1, turns[-1]) if roles[number] == "user")]
    task = starts[-1]
    if drops_steps and roles[task] == "user":
        starts += [at for at in range(task + 2, len(roles)) if roles[at - 1] == "tool" and roles[at] == "assistant"]

    def kept_before(start: int) -> list[Message]:
        return messages[:head] + messages[task : task + (start > task)]

    @functools.cache
    def starting_at(start: int) -> list["Example"]:
        kept = kept_before(start)
        shorter = conversation._replace(messages=kept + messages[start:])
        return encode(shorter, [turn - start + len(kept) for turn in turns if turn >= start])

    def fits(start: int) -> bool:
        return all(len(example.ids) <= max_tokens for example in starting_at(start))

    last, reach = len(starts) - 1, _FEW
    while reach < last and fits(starts[last - reach]):  # From the end, so that the cost goes by what is kept.
        reach *= 2
    low = max(last - reach, 0)
    start = starts[low if fits(starts[low]) else bisect.bisect_left(starts, True, low, last, key=fits)]
    if start > head:
        text = f"the earliest turns are dropped to fit max_tokens={max_tokens}. Raise it to keep them."
        notices.tell("dropped turns", text, start - len(kept_before(start)), "turn")
    if not fits(start):
        notices.tell(
            "over max_tokens",
            f"this chat is over max_tokens={max_tokens} with only its last exchange, which is kept whole. "
            "Raise max_tokens, or let the layout cut it.",
        )
    return starting_at(start)
