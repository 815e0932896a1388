"""A record to conversations: its messages, with the system turn, history, tools and variables that lie beside them."""

import json
import os
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from agnostic_data.chat.keys import MessageKeys
from agnostic_data.chat.messages import Conversation, Message, read_messages
from agnostic_data.chat.tools import TOOL_FIELDS, parsed, read_tools
from agnostic_data.errors import RecordError, advise, excerpt
from agnostic_data.schemas.fields import (
    Field,
    checked_text,
    find,
    holds_messages,
    is_format_string,
    optional,
    required,
    text_at,
)
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.sides import Sides
from agnostic_data.sources.types import fold

_SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "systemInstruction", "system_instruction")
_KWARGS = "chat_template_kwargs"
_THINKING = "enable_thinking"  # verl keeps this one variable in a column of its own.
FIELDS_BESIDE = (*_SYSTEM_FIELDS, *TOOL_FIELDS, _KWARGS, _THINKING)
SET_FOR_EACH_CHAT = ("messages", "add_generation_prompt")  # We set these variables, so the user may not.


class ConversationReader(msgspec.Struct, kw_only=True):
    """Reads one record."""

    record: Any
    sides: Sides
    beside: list[str]  # The fields to read besides the sides, such as `system` and `tools`.
    templates: tuple[str, ...]  # There is none without a tokenizer.
    keys: MessageKeys
    notices: Notices
    # Takes a topic and a message about something that would be left out. It raises, unless the user named the fields.
    doubt: Callable[[str, str], None]

    def read(self, whole_chat: bool, system: str | None, variables: dict[str, Any]) -> list[Conversation]:
        """One conversation, or two for a preference. With `whole_chat`, the prompt's field holds all the messages.

        `system` and `variables` are the schema's, and the record's own win over them.
        """
        found = self._found_beside()
        history, prompt = self._history(found.get("history")), self._prompt(whole_chat)
        responses = [self._response(field) for field in self.sides.responses]
        if len(responses) == 2 and all(side[0]["role"] in ("system", "user") for side in responses):
            prompt, responses = self._split_whole_sides([*history, *prompt], responses)
            history = []
        messages = self._with_system([*history, *prompt], found, system)
        own_variables = self._own_variables(found)
        self._check_variables(own_variables)
        variables = {**variables, **own_variables}
        tools = self._tools(found) or read_tools(variables.get("tools"), "tools") or None
        variables.pop("tools", None)
        if not responses:
            return [Conversation(messages, tools, 0, variables)]
        # In a chat, the replies in `history` are learned. In a preference both sides share them, so they are not.
        given = 0 if history and len(responses) == 1 else len(messages)
        return [Conversation(messages + response, tools, given, variables) for response in responses]

    def _found_beside(self) -> dict[str, Any]:
        """The values of those fields beside the sides that this record has."""
        keys = {fold(key) for key in self.record} if isinstance(self.record, dict) else set()
        values = {name: optional(self.record, name) for name in self.beside if name.partition(".")[0].lower() in keys}
        return {name: value for name, value in values.items() if value not in (None, "", [], {})}

    def _prompt(self, whole_chat: bool) -> list[Message]:
        if (field := self.sides.prompt) is None:
            return []
        if whole_chat:
            return read_messages(parsed(required(self.record, field), f"the field {field!r}"), field, self.keys)
        if holds_messages(value := find(self.record, field)):
            return read_messages(value, field, self.keys)
        return [{"role": "user", "content": self.sides.prompt_text(self.record)}]

    def _response(self, field: Field) -> list[Message]:
        if not is_format_string(field) and holds_messages(value := required(self.record, field)):
            return read_messages(value, field, self.keys)
        return [{"role": "assistant", "content": text_at(self.record, field)}]

    def _history(self, history: Any) -> list[Message]:
        if not history:
            return []
        if isinstance(history, list) and all(_is_exchange(exchange) for exchange in history):
            return [
                {"role": role, "content": checked_text(text, "history")}
                for exchange in history
                for role, text in zip(("user", "assistant"), exchange, strict=True)
            ]
        fault = f"the field 'history' is {excerpt(history)}"
        if self.sides.alpaca:
            raise RecordError(f"{fault}. It must be a list of [prompt, reply] pairs.")
        self.doubt("field history", f"{fault}, and can't be read. Make it a list of [prompt, reply] pairs.")
        return []

    def _split_whole_sides(
        self, prompt: list[Message], sides: list[list[Message]]
    ) -> tuple[list[Message], list[list[Message]]]:
        """Where each side of a preference is a whole conversation, the prompt is what the two share."""
        num_shared = len(os.path.commonprefix([[repr(message) for message in side[:-1]] for side in sides]))
        if not all(any(one["content"].strip() in other["content"] for other in sides[0]) for one in prompt):
            self.doubt(
                "prompt beside whole sides",
                f"each response is a whole conversation, but the field {self.sides.prompt!r} says something that they "
                "don't. Put it in both, or start each response with the assistant's message.",
            )
        return sides[0][:num_shared], [side[num_shared:] for side in sides]

    def _with_system(self, messages: list[Message], found: dict[str, Any], default: str | None) -> list[Message]:
        for field in _SYSTEM_FIELDS:
            if not found.get(field):
                continue
            has_turn = bool(messages) and messages[0]["role"] == "system"
            try:
                text = self._system_text(found[field], field)
            except RecordError:
                if field == "system" and not has_turn:
                    raise
                fault = f"the field {field!r} is {excerpt(found[field])}, and can't be read. Make it text."
                self.doubt(f"unreadable {field}", fault)
                continue
            if text and not has_turn:
                messages = [{"role": "system", "content": text}, *messages]
            elif text and text.strip() not in messages[0]["content"]:
                self.doubt(f"field {field}", f"the field {field!r} differs from the chat's system turn. Keep only one.")
        if default and not (messages and messages[0]["role"] in ("system", "developer")):
            return [{"role": "system", "content": default}, *messages]
        return messages

    def _system_text(self, value: Any, field: str) -> str:
        if not isinstance(value, dict | list):
            return checked_text(value, field)
        is_message = isinstance(value, dict) and ("parts" in value or "content" in value)
        message: Any = value if is_message else {"content": value}
        read, *more = read_messages({**message, "role": "system"}, field, self.keys)
        if more or not read.keys().isdisjoint(("tool_calls", "reasoning")):
            raise RecordError(f"the field {field!r} holds more than text. Fix the record.")
        return str(read["content"])

    def _tools(self, found: dict[str, Any]) -> list[dict[str, Any]]:
        """The tools of every field that declares some. A later field's are added if their names are new."""
        tools: list[dict[str, Any]] = []
        for field in TOOL_FIELDS:
            if field in found:
                names = [optional(tool, "function.name") for tool in tools]
                tools += [one for one in read_tools(found[field], field) if optional(one, "function.name") not in names]
        return tools

    def _own_variables(self, found: dict[str, Any]) -> dict[str, Any]:
        kwargs = found.get(_KWARGS, {})
        try:
            kwargs = json.loads(kwargs) if isinstance(kwargs, str) else kwargs
            items = [(_THINKING, found.get(_THINKING)), *kwargs.items()]
        except (ValueError, AttributeError, RecursionError):
            text = f"the field {_KWARGS!r} is {excerpt(kwargs)}, and can't be read. Make it an object."
            self.doubt(f"field {_KWARGS}", text)
            return {}
        return {name: value for name, value in items if value is not None}  # Arrow fills absent keys with nulls.

    def _check_variables(self, variables: dict[str, Any]) -> None:
        for name in unread_variables(variables, self.templates):
            text = f"the template does not read this record's variable {name!r}."
            # A template without the switch for thinking has one mode, and reasoning that it loses is refused later.
            if name == _THINKING or variables[name] in ("", [], {}):
                self.notices.tell(f"variable {name}", text)
            else:
                self.doubt(f"variable {name}", f"{text} Pass a {advise('template=')} that does.")


def unread_variables(names: Collection[str], templates: tuple[str, ...]) -> list[str]:
    """Those of the variables that none of the templates reads. Tools are checked in the rendered text."""
    if not (names and templates):
        return []
    from agnostic_data.chat.template import variables_of  # It imports jinja2, which is slow to load.

    return [name for name in names if name not in ("tools", *SET_FOR_EACH_CHAT) and name not in variables_of(templates)]


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
