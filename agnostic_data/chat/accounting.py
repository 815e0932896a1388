"""Check that each text, call, argument and result of a chat is in the rendered text as often as it is in the record.

There are two checks, since each misses some faults. Looking for the record's own words shows what a template
changes, but a short word may be found by chance. So the chat is also rendered with a *stamp*, a number that occurs
nowhere else, on each item, and the stamps are counted.
"""

import html
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from agnostic_data.chat.messages import REASONING_KEYS, Conversation, JsonArguments, Message
from agnostic_data.chat.template import FIRST_MARKER, ChatTemplate
from agnostic_data.errors import TemplateRefusal, excerpt

_THINK = re.compile(r"</?think>")
_FIRST_STAMP = 739_182_640_000_000
_STAMP = re.compile(r"73918264\d{7}")
_MOST_SHAPES = 4096


class Item(NamedTuple):
    """Something that a message says."""

    value: Any
    number: int  # The index of its message.
    kind: str  # "context", "reply", "reasoning", "call" or "argument".


class Accountant:
    """Runs both checks for one template. It remembers the shapes of chat whose stamps were right."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._sound_shapes: set[object] = set()

    def check(
        self, conversation: Conversation, turns: Collection[int], text: str, learned: str, unlearned: str
    ) -> None:
        """Refuse unless `text` holds the whole conversation, and its `learned` stretches hold the replies `turns`."""
        for tool in conversation.tools or ():
            name = (tool.get("function") or {}).get("name")
            if isinstance(name, str) and _missing([Item(name, 0, "call")], text):
                raise TemplateRefusal(f"the template leaves out the tools, such as {name!r}.")
        items = list(self._items(conversation, set(turns), text))
        replies: list[Item] = []
        context: list[Item] = []
        for item in items:
            (replies if item.number in turns else context).append(item)
        if self._template.tagged:  # The tags may leave the reasoning out of the loss on purpose.
            context += [item for item in replies if item.kind == "reasoning"]
            replies = [item for item in replies if item.kind != "reasoning"]
        lost = _missing(context, unlearned)
        if lost and not _missing(items, text):  # Tags may cover the context too, which loses nothing.
            lost = None
        if lost := lost or _missing(replies, learned):
            raise _refusal(lost, conversation, "leaves out")
        self._check_stamps(conversation)

    def _items(self, conversation: Conversation, turns: set[int], text: str) -> Iterator[Item]:
        """What `text` must show, in the usual order. Reasoning that is not learned may go, as it does at inference."""
        for number, message in enumerate(conversation.messages):
            content = message["content"]
            if message["role"] != "assistant":
                yield Item(content.strip(), number, "context")
                continue
            *thoughts, reply = _THINK.split(content)
            if number in turns:
                for thought in (message.get(REASONING_KEYS[0], ""), *thoughts):
                    yield Item(thought.strip(), number, "reasoning")
            reply = reply.strip()
            if number in turns or reply in text or not self._is_reasoning(reply, conversation, number):
                yield Item(reply, number, "reply")
            for call in message.get("tool_calls", ()):
                yield Item(call["function"]["name"], number, "call")
                arguments = call["function"]["arguments"]
                is_verbatim = self._template.wants_json and isinstance(arguments, JsonArguments)
                for value in [arguments.text] if is_verbatim else _keys_and_values(arguments):
                    yield Item(value, number, "argument")

    def _is_reasoning(self, words: str, conversation: Conversation, number: int) -> bool:
        """Whether the template takes the `words` beside a call for reasoning, and so drops them in later turns."""
        messages = conversation.messages[: number + 1]
        return "tool_calls" in messages[-1] and words in self._template.render(conversation._replace(messages=messages))

    def _check_stamps(self, conversation: Conversation) -> None:
        shape = _shape(conversation)
        if shape in self._sound_shapes:
            return
        stamper = _Stamper()
        messages = [stamper.message(message, number) for number, message in enumerate(conversation.messages)]
        try:
            counts = Counter(_STAMP.findall(self._template.render(conversation._replace(messages=messages))))
        except TemplateRefusal:  # The template rejects stamped values, so only the first check applies.
            return
        for stamp, (item, is_needed) in stamper.stamped.items():
            if is_needed and not counts[stamp]:
                raise _refusal(item, conversation, "leaves out")
            if counts[stamp] > 1 and item.kind != "call":  # A tool's name may head its call and its result too.
                raise _refusal(item, conversation, "repeats")
        if len(self._sound_shapes) < _MOST_SHAPES:
            self._sound_shapes.add(shape)


def _shape(conversation: Conversation) -> object:
    """A chat's structure, without its words."""
    messages = tuple(
        (one["role"], not one["content"], *one, *(_form(call["function"]) for call in one.get("tool_calls", ())))
        for one in conversation.messages
    )
    return messages, bool(conversation.tools), repr(conversation.variables)


def _form(value: Any) -> object:
    if isinstance(value, dict):
        return tuple((key, _form(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return (list, *map(_form, value))
    return type(value), bool(value)


class _Stamper:
    def __init__(self) -> None:
        self.stamped: dict[str, tuple[Item, bool]] = {}  # Each stamp's item, and whether the template must show it.

    def message(self, message: Message, number: int) -> Message:
        kind = "reply" if message["role"] == "assistant" else "context"
        stamped = {**message, "content": self._value(message["content"], number, kind, "tool_calls" not in message)}
        if reasoning := message.get(REASONING_KEYS[0]):
            stamped.update(dict.fromkeys(REASONING_KEYS, self._value(reasoning, number, "reasoning", False)))
        if "tool_calls" in message:
            stamped["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return stamped

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        name = self._value(call["function"]["name"], number, "call")
        arguments = self._value(call["function"]["arguments"], number, "argument")
        return {**call, "function": {**call["function"], "name": name, "arguments": arguments}}

    def _value(self, value: Any, number: int, kind: str, is_needed: bool = True) -> Any:
        """`value` with a stamp after each text, and in place of each number. What is empty or zero stays so."""
        if isinstance(value, dict):
            return {key: self._value(inner, number, kind) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._value(inner, number, kind) for inner in value]
        if not (value.strip() if isinstance(value, str) else type(value) in (int, float) and value):
            return value
        stamp = _FIRST_STAMP + len(self.stamped)
        self.stamped[str(stamp)] = Item(value, number, kind), is_needed
        return f"{value.rstrip()}{stamp}" if isinstance(value, str) else type(value)(stamp)


def _keys_and_values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key
            yield from _keys_and_values(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _keys_and_values(inner)
    else:
        yield value.strip() if isinstance(value, str) else value


def _missing(items: list[Item], text: str) -> Item | None:
    """An item that `text` lacks, if there is one. No two items may count the same stretch of `text`."""
    at = 0
    for value, _, _ in items:  # Nearly always they come in order, and unchanged.
        words = value if isinstance(value, str) else json.dumps(value, default=str)
        if (at := text.find(words, at)) < 0:
            return _missing_in_any_order(items, text)
        at += len(words)
    return None


def _missing_in_any_order(items: list[Item], text: str) -> Item | None:
    rest, unfound = text, []
    for item in sorted(items, key=lambda item: -len(str(item.value))):  # A short item may be part of a long one.
        spelling = next((spelling for spelling in _spellings(item.value) if spelling in rest), None)
        if spelling is None:
            unfound.append(item)
        elif spelling:
            rest = rest.replace(spelling, "\0", 1)
    for item in sorted(unfound, key=items.index):
        # Letters alone count here, as templates collapse spaces and have their own ways of quoting.
        letters = _letters(str(item.value))
        needed = sum(other.value == item.value for other in items)
        is_exact = item.kind in ("reply", "reasoning") or not letters or _hides_text(str(item.value))
        if is_exact or _letters(text).count(letters) < needed:
            return item
    return None


def _spellings(value: Any) -> Iterator[str]:
    """The ways in which a template may write a value: as it is, as JSON, or as Python does."""
    yield str(value)
    if not isinstance(value, str):
        yield json.dumps(value, default=str)
        return
    yield json.dumps(value, ensure_ascii=False)[1:-1]
    if not _hides_text(value):
        yield json.dumps(value)[1:-1]
        yield repr(value)[1:-1]


def _hides_text(text: str) -> bool:
    """Whether `text` has a placeholder for a special token's text, which could not be put back once it is escaped."""
    return max(text, default="") >= chr(FIRST_MARKER)


def _letters(text: str) -> str:
    return re.sub(r"\\+[nrt]|[^0-9A-Za-z]", "", json.dumps(html.unescape(text)))


def _refusal(item: Item, conversation: Conversation, verb: str) -> TemplateRefusal:
    where = f"message {item.number}"
    what = {
        "context": f"{where} ({conversation.messages[item.number]['role']})",
        "reply": f"{where}, {excerpt(item.value)}",
        "reasoning": f"the reasoning in {where}",
        "call": f"the tool call in {where}, to {excerpt(item.value)}",
        "argument": f"{excerpt(item.value)} from the arguments of the tool call in {where}",
    }[item.kind]
    if verb == "leaves out":
        verb = {"reply": "drops or changes", "reasoning": "drops or moves"}.get(item.kind, verb)
    return TemplateRefusal(f"the template {verb} {what}.")
