"""A message's content as a list of parts, as OpenAI, Gemini, Bedrock, Anthropic and LLaMA-Factory write it."""

import dataclasses
import json
from typing import Any

from agnostic_data.chat.tools import read_calls
from agnostic_data.errors import RecordError, excerpt
from agnostic_data.schemas.fields import checked_text, optional
from agnostic_data.sources.types import plain_name

# A part's kind is its "type", or else its key. Both are compared as `plain_name` spells them.
_TEXT = ("text", "inputtext", "outputtext")
_REASONING = ("thinking", "reasoning", "reasoningcontent")
_CALLS = ("toolcall", "toolcalls", "tooluse", "functioncall")
_RESULTS = ("toolresult", "functionresponse")
_KINDS = (*_REASONING, *_CALLS, *_RESULTS, *_TEXT, "json", "cachepoint")


@dataclasses.dataclass
class Content:
    """All that a message's parts hold."""

    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    results: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Each is a tool's message.
    unread: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # The parts' other keys, with their values.

    def add_parts(self, parts: list[Any], where: str) -> None:
        for part in parts:
            if isinstance(part, dict):
                self._add_part({key: value for key, value in part.items() if value is not None}, where)
            else:
                self.text += checked_text(part, f"{where}.content")

    def _add_part(self, part: dict[str, Any], where: str) -> None:
        """Take out of `part` what is understood. What is left of it goes to `unread`."""
        keys = {plain_name(key): key for key in part}
        name = part.pop("type", None) or next((keys[kind] for kind in _KINDS if kind in keys), next(iter(part), "text"))
        kind = plain_name(name)
        if kind not in _KINDS:
            raise RecordError(f"the message {where} has a part of type {name!r}, and only text can be read. Remove it.")
        value = take(part, keys.get(kind, name), "text", "value", *(() if kind in _RESULTS else ("content",)))
        if value is None and kind in (*_CALLS, *_RESULTS):  # Anthropic puts the details beside the type.
            value, part = part, {}
        if kind in _CALLS:
            self.calls += read_calls(value, where)
        elif kind in _RESULTS:
            self._add_result(value, where)
        elif kind == "json":
            self.text += as_json(value, where)
        elif kind in _REASONING or part.pop("thought", False):
            text = optional(value, "reasoningText.text", "text") if isinstance(value, dict) else value
            self.reasoning += checked_text(text, f"{where}.reasoning")
        elif kind in _TEXT:
            self.text += checked_text(value, f"{where}.content")
        self.unread += part.items()

    def _add_result(self, value: Any, where: str) -> None:
        result = dict(value) if isinstance(value, dict) else {"content": value}
        returned = Content(unread=self.unread)
        if isinstance(result.get("content"), list):
            returned.add_parts(result.pop("content"), where)
        else:
            body = take(result, "content", "response")
            returned.text = body if isinstance(body, str) else "" if body is None else as_json(body, where)
        if returned.reasoning or returned.calls or returned.results:
            raise RecordError(f"a tool's result in {where} holds more than text and JSON. Fix the record.")
        names = {"name": take(result, "name"), "tool_call_id": take(result, "id", "toolUseId", "tool_use_id")}
        message = {"role": "tool", "content": checked_text(returned.text, f"{where}.content")}
        self.results.append({**message, **{key: name for key, name in names.items() if name}})
        self.unread += result.items()


def take(fields: dict[str, Any], *keys: str) -> Any:
    """Remove and return the first of these keys that has a value. Without one, return None."""
    return next((fields.pop(key) for key in keys if fields.get(key) is not None), None)


def as_json(value: Any, where: str) -> str:
    """The text of a tool's result that is given as an object."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RecordError(f"the result in {where} is {excerpt(value)}, which is not JSON. Fix the record.") from None
