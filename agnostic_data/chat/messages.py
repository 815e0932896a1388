"""Every spelling of a message, brought to the one that chat templates expect."""

import re
from typing import Any, NamedTuple

from agnostic_data.chat.content import Content, as_json, take
from agnostic_data.chat.keys import MessageKeys
from agnostic_data.chat.tools import read_calls
from agnostic_data.errors import RecordError, excerpt, listing
from agnostic_data.schemas.fields import Field, checked_text
from agnostic_data.sources.types import fold

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Templates differ in which they read.
INLINE_REASONING = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)
_CALLERS = ("function_call", "tool_call")  # Roles whose content is a call, in ShareGPT's and ms-swift's spellings.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_OWN_KEYS = {"role", "from", "content", "value", "parts", "tool_calls", "function_call", *REASONING_KEYS}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    given: int = 0  # This many leading messages are the prompt, whoever spoke them.
    variables: dict[str, Any] | None = None  # For the template.


def texts_of(message: Message) -> list[str]:
    """A message's reasoning and its content, where they are not empty."""
    return [text for text in (message.get(REASONING_KEYS[0]), message["content"]) if text]


def read_messages(value: Any, field: Field, keys: MessageKeys) -> list[Message]:
    """The messages in `value`, which is one message or a list of them."""
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise RecordError(f"the field {field!r} is {excerpt(value)}, not a list of messages. Fix the record.")
    messages: list[Message] = []
    for number, item in enumerate(items):
        read = _read_message(item, f"{field}.{number}", keys)
        if item.get("role") == "tool_call" and messages and messages[-1]["role"] == "assistant":
            read[0] = _joined(messages.pop(), read[0])  # ms-swift gives each call of a turn its own message.
        messages += read
    return messages


def _read_message(given: dict[str, Any], where: str, keys: MessageKeys) -> list[Message]:
    """One message, or several where its parts hold tools' results."""
    if len(given) == 2 and given.get("role") in ("user", "assistant", "system") and type(given.get("content")) is str:
        checked_text(given["content"], where)  # Most messages are already in this form, and need no copy.
        return [given]
    fields = {fold(key) if fold(key) in _OWN_KEYS else key: value for key, value in given.items() if value is not None}
    speaker = fold(take(fields, "role", "from") or ("user" if "parts" in fields else ""))  # Gemini's default.
    if speaker not in _ROLES:
        found = f"the role {speaker!r}" if speaker else "no role"
        raise RecordError(f"the message {where} has {found}. Use one of {listing(_ROLES, 5)}.")
    role, content = _ROLES[speaker], _take_content(fields, speaker, where)
    keys.check_unused(content.unread, where)
    # A message may have two keys for one thing, such as `content` and `value`. That matters only if they differ.
    seconds = [(key, fields.pop(key)) for key in sorted(_OWN_KEYS.intersection(fields))]
    said = (content.text, content.reasoning)
    keys.check_unused([(key, value) for key, value in seconds if value not in said and key != "from"], where)
    only_results = bool(content.results) and not (content.text or content.reasoning or content.calls)
    message = {"role": role, "content": content.text, **keys.kept(fields, role, where)}
    if content.reasoning:
        message.update(dict.fromkeys(REASONING_KEYS, content.reasoning))
    if content.calls:
        message["tool_calls"] = content.calls
    return [{**message, **result} for result in content.results] if only_results else [*content.results, message]


def _take_content(fields: dict[str, Any], speaker: str, where: str) -> Content:
    """Take a message's text, reasoning and calls out of its `fields`."""
    body = take(fields, "content", "value", "parts")
    reasoning = next((fields.pop(key) for key in REASONING_KEYS if fields.get(key)), "")
    calls: Any = next((fields.pop(key) for key in ("tool_calls", "function_call") if fields.get(key)), [])
    content = Content(reasoning=checked_text(reasoning, f"{where}.reasoning"), calls=read_calls(calls, where))
    if speaker in _CALLERS:
        if isinstance(body, str) and (thought := INLINE_REASONING.match(body)):
            content.text, body = checked_text(thought[0], f"{where}.content"), body[thought.end() :]
        content.calls += read_calls(body, where)
    elif isinstance(body, list):
        content.add_parts(body, where)
    elif isinstance(body, dict) and _ROLES[speaker] == "tool":
        content.text = checked_text(as_json(body, where), f"{where}.content")
    elif isinstance(body, dict):
        content.add_parts([body], where)
    elif body is not None or not content.calls:
        content.text = checked_text(body, f"{where}.content")
    return content


def _joined(first: Message, second: Message) -> Message:
    """One turn of the assistant's, from two messages."""
    joined = {**first, **second, "content": first["content"] + second["content"]}
    if reasoning := "".join(message.get(REASONING_KEYS[0], "") for message in (first, second)):
        joined.update(dict.fromkeys(REASONING_KEYS, reasoning))
    return {**joined, "tool_calls": [*first.get("tool_calls", ()), *second.get("tool_calls", ())]}
