"""A record to conversations: its messages, with the system turn, history, tools and variables that lie beside them."""

import functools
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from msgspec.structs import replace

from agnostic_data.chat.messages import (
    TOOL_FIELDS,
    Conversation,
    Message,
    MessageKeys,
    are_plain,
    parsed,
    read_messages,
    read_tools,
    texts_of,
)
from agnostic_data.errors import DataError, Doubt, RecordError, advise, excerpt, suggest
from agnostic_data.schemas.fields import (
    Field,
    are_given,
    checked_text,
    find,
    holds_messages,
    is_format_string,
    is_text,
    optional,
    required,
    text_at,
    top_level_names,
)
from agnostic_data.schemas.notices import Notices
from agnostic_data.schemas.schema import Encoder
from agnostic_data.schemas.sides import GEMINI_KEY, Sides, gemini_key
from agnostic_data.sources.blocks import Block
from agnostic_data.sources.types import fold
from agnostic_data.store.tokenized import SIDES, CorpusType

COMPLETIONS = "completions"


def ranked_prompt_key(record: Any) -> str | None:
    """The key of the messages, if both replies lie in one list with their verdicts, as in Gemini and Bedrock."""
    if optional(record, f"{COMPLETIONS}.0.completion"):
        return gemini_key(record)
    return "messages" if optional(record, "messages.-1.candidates.0.preferenceLabel") else None


def with_sides(record: Any) -> dict[str, Any]:
    """The record with its replies in the fields `SIDES`."""
    key = ranked_prompt_key(record)
    if key is None:
        raise RecordError("this record has no list of ranked replies, as the first one has. Fix the record.")
    prompt = optional(record, key)
    if key == GEMINI_KEY:
        ranked = [(optional(one, "score"), optional(one, "completion")) for one in optional(record, COMPLETIONS)]
        verdicts: tuple[Any, Any] = (1, 0)
    else:
        *prompt, last = prompt
        ranked = [
            (fold(optional(one, "preferenceLabel")), {"role": "assistant", "content": optional(one, "content")})
            for one in optional(last, "candidates")
        ]
        verdicts = ("preferred", "non-preferred")
    found = [verdict for verdict, _ in ranked]
    if len(found) != 2 or not all(verdict in found for verdict in verdicts):
        raise RecordError(f"the replies are marked {found}. Give two, marked {verdicts[0]!r} and {verdicts[1]!r}.")
    replies = dict(ranked)
    return {**record, key: prompt, **{side: replies[verdict] for side, verdict in zip(SIDES, verdicts, strict=True)}}


_INSTRUCTIONS = "instructions"  # The system turn of OpenAI's Responses. It is read only beside their `input`.
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "systemInstruction", "system_instruction", _INSTRUCTIONS)
_SYSTEM_ROLES = ("system", "developer")
_KWARGS = "chat_template_kwargs"
_THINKING = "enable_thinking"  # verl keeps this one variable in a column of its own.
FIELDS_BESIDE = (*_SYSTEM_FIELDS, *TOOL_FIELDS, _KWARGS, _THINKING)
SET_FOR_EACH_CHAT = ("messages", "add_generation_prompt")  # We set these variables, so the user may not.


class ChatReader(Encoder, frozen=True):
    """The half of `ChatEncoder` that reads records."""

    sides: Sides
    template: str | None  # Jinja text. It is None when there is no tokenizer, and then only `texts` works.
    train_on: str = "assistant"
    prompts_only: bool = False
    system: str | None = None
    variables: str = "{}"  # As JSON text, so that the order of keys, which a template may show, is in the cache key.
    reads_history: bool = False  # Whether a record's `history` field holds earlier turns.
    ranked: bool = False  # Whether a preference has both responses in one list.
    tool_template: str | None = None  # For chats with tools, where the tokenizer keeps a second template.

    def __post_init__(self) -> None:
        for name in _unread_variables(json.loads(self.variables), self.templates):
            from agnostic_data.chat.template import variables_of

            hint = suggest(name, sorted(variables_of(self.templates)))
            raise DataError(
                f"The chat template does not read the variable {name!r}.{hint} Remove it from "
                f"{advise('variables=')}, or pass a {advise('template=')} that reads it."
            )

    @property
    def templates(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.template, self.tool_template)))

    @property
    def corpus_type(self) -> CorpusType:
        num_sides = max(len(self.sides.responses), 1)
        return CorpusType("prompt" if self.prompts_only else "chat", templated=True, sides=num_sides)

    def conversations(self, record: Any, notices: Notices) -> list[Conversation]:
        """One conversation, or two for a preference."""
        is_usual = type(record) is dict and _is_only_messages(self, tuple(record))
        if is_usual and are_plain(messages := record[self.sides.prompt]):
            return [Conversation(messages, None, 0, {})]
        return _Record(self._for_record(record), with_sides(record) if self.ranked else record, notices).read()

    def _for_record(self, record: Any) -> "ChatReader":
        """This reader, with the fields of the record's own spelling."""
        if self.fields_were_named or self.sides.schema_name != "Chat":
            return self
        if (sides := self.sides.of_chat(record)) is self.sides:
            return self
        return _with_fields(self, sides, bool(sides.responses) and not holds_messages(find(record, sides.prompt or "")))

    def by_spelling(self, block: Block) -> Iterator[tuple[Encoder, int, Block]]:
        sides = self.sides
        fields = [field for field in (sides.prompt, *sides.responses) if field is not None]
        is_settled = self.fields_were_named or sides.schema_name != "Chat" or not len(block)
        if is_settled or (
            fields and all(are_given(block, one).all() for one in fields) and not sides.has_rivals(block)
        ):
            yield self, 0, block
        else:
            start = 0
            for reader, run in itertools.groupby(map(self._for_record, block.records())):
                stop = start + len(list(run))
                yield reader, start, block.take(slice(start, stop))
                start = stop

    def used_fields(self) -> list[Field]:
        ranked = [COMPLETIONS] if self.ranked else []
        return [*self.sides.used_fields(), *ranked, *_fields_beside(self.sides, self.reads_history)]

    def spelled_out(self, record: Any, added: dict[str, str]) -> str | None:
        return None if self.ranked else self.sides.spelled_out(record, added)

    def texts(self, block: Block) -> list[str]:
        chats = (chat for record in block.records() for chat in self.conversations(record, Notices()))
        return [text for chat in chats for message in chat.messages for text in texts_of(message)]


@functools.lru_cache(64)
def _with_fields(reader: ChatReader, sides: Sides, reads_history: bool) -> ChatReader:
    return replace(reader, sides=sides, reads_history=reads_history)


@functools.lru_cache(1024)
def _is_only_messages(reader: ChatReader, keys: tuple[Any, ...]) -> bool:
    """Whether a record with these keys has a list of messages, and neither it nor the schema adds anything to that."""
    sides = reader.sides
    if sides.responses or sides.rivals or reader.system or reader.variables != "{}":
        return False
    return sides.prompt in keys and not _among(sides, reader.reads_history, keys)


@functools.lru_cache(64)
def _fields_beside(sides: Sides, reads_history: bool) -> list[str]:
    """The fields that add to a chat, such as `system` and `tools`, except those that a side already uses."""
    taken: set[Field] = {name for field in sides.used_fields() for name in top_level_names(field)}
    taken |= {fold(str(field).rpartition(".")[2]) for field in sides.used_fields()}
    if fold(str(sides.prompt).rpartition(".")[2]) != "input":
        taken.add(_INSTRUCTIONS)
    return [name for name in (*FIELDS_BESIDE, *(["history"] if reads_history else [])) if name.lower() not in taken]


@functools.lru_cache(1024)
def _among(sides: Sides, reads_history: bool, keys: tuple[Any, ...]) -> list[str]:
    """Those of the fields beside the sides that an object with these keys may have."""
    folded = set(map(fold, keys))
    return [name for name in _fields_beside(sides, reads_history) if name.partition(".")[0].lower() in folded]


@functools.lru_cache(16)
def _has_developer(templates: tuple[str, ...]) -> bool:
    return all(re.search("['\"]developer['\"]", template) for template in templates)


class _Record:
    """Reads one record."""

    def __init__(self, reader: ChatReader, record: Any, notices: Notices) -> None:
        self.reader, self.record, self.notices = reader, record, notices
        self.sides, self.templates = reader.sides, reader.templates
        train_on = reader.train_on if self.templates and not reader.prompts_only else None
        self.keys = MessageKeys("".join(self.templates), train_on, notices, self.doubt)

    def doubt(self, topic: str, text: str) -> None:
        """Refuse to leave something out, unless the user named the fields, or only a tokenizer is being trained."""
        if not self.reader.fields_were_named and self.reader.template is not None:
            schema = self.reader.spelled_out(self.record, {})
            remedy = f"name the fields: {advise(f'schema={schema}')}" if schema else f"remove it with {advise('map=')}"
            raise Doubt(f"{text} To go on without it, {remedy}.")
        self.notices.tell(topic, text)

    def read(self) -> list[Conversation]:
        """The record's own system turn and variables win over the schema's."""
        self.sides.check_rivals_of(self.record)
        found = self._found_beside()
        history, prompt = self._history(found.get("history")), self._prompt()
        responses = [self._response(field) for field in self.sides.responses]
        if len(responses) == 2 and all(side[0]["role"] in (*_SYSTEM_ROLES, "user") for side in responses):
            prompt, responses = self._split_whole_sides([*history, *prompt], responses)
            history = []
        messages = self._with_system([*history, *prompt], found, self.reader.system)
        if not _has_developer(self.templates):
            messages, *responses = map(_without_developer, (messages, *responses))
        own_variables = self._own_variables(found) if found else {}
        self._check_variables(own_variables)
        variables = (
            own_variables if self.reader.variables == "{}" else json.loads(self.reader.variables) | own_variables
        )
        tools = (
            self._tools(found) or (read_tools(variables["tools"], "tools") if "tools" in variables else None) or None
        )
        variables.pop("tools", None)
        if not responses:
            return [Conversation(messages, tools, 0, variables)]
        # In a chat, the replies in `history` are learned. In a preference both sides share them, so they are not.
        given = 0 if history and len(responses) == 1 else len(messages)
        return [Conversation(messages + response, tools, given, variables) for response in responses]

    def _found_beside(self) -> dict[str, Any]:
        """The values of the fields beside the sides. Those in the object that holds the prompt win over outer ones."""
        found, holders, path = {}, [self.record], str(self.sides.prompt)
        if "." in path and not is_format_string(path):
            holders = list(itertools.accumulate(path.split(".")[:-1], find, initial=self.record))
        for holder in holders:
            for name in (
                _among(self.sides, self.reader.reads_history, tuple(holder)) if isinstance(holder, dict) else ()
            ):
                if (value := optional(holder, name)) not in (None, "", [], {}):
                    found[name] = value
        return found

    def _prompt(self) -> list[Message]:
        if (field := self.sides.prompt) is None:
            return [] if self.sides.responses else read_messages(self.record, "record", self.keys)
        if not (self.reader.prompts_only or self.sides.responses):
            return read_messages(parsed(required(self.record, field), f"the field {field!r}"), field, self.keys)
        if holds_messages(value := find(self.record, field)):
            return read_messages(value, field, self.keys)
        return [{"role": "user", "content": self.sides.prompt_text(self.record)}]

    def _response(self, field: Field) -> list[Message]:
        value = None if is_format_string(field) else required(self.record, field)
        if holds_messages(value):
            return read_messages(value, field, self.keys)
        return [{"role": "assistant", "content": value if is_text(value) else text_at(self.record, field)}]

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
            if text and field == _INSTRUCTIONS and messages and messages[0]["role"] in _SYSTEM_ROLES:
                messages = [_one_turn([{"content": text}, messages[0]]), *messages[1:]]
            elif text and not has_turn:
                messages = [{"role": "system", "content": text}, *messages]
            elif text and text.strip() not in messages[0]["content"]:
                self.doubt(f"field {field}", f"the field {field!r} differs from the chat's system turn. Keep only one.")
        if default and not (messages and messages[0]["role"] in _SYSTEM_ROLES):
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
                more = read_tools(found[field], field)
                tools += [one for one in more if not names or optional(one, "function.name") not in names]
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
        for name in _unread_variables(variables, self.templates):
            text = f"the template does not read this record's variable {name!r}."
            # A template without the switch for thinking has one mode, and reasoning that it loses is refused later.
            if name == _THINKING or variables[name] in ("", [], {}):
                self.notices.tell(f"variable {name}", text)
            else:
                self.doubt(f"variable {name}", f"{text} Pass a {advise('template=')} that does.")


def _without_developer(messages: list[Message]) -> list[Message]:
    """The role `developer` as `system`. Templates expect one system turn, so those at the start are joined."""
    roles = [message["role"] for message in messages]
    if "developer" not in roles:
        return messages
    renamed = [{**one, "role": "system"} if one["role"] == "developer" else one for one in messages]
    head = len(list(itertools.takewhile(_SYSTEM_ROLES.__contains__, roles)))
    return [_one_turn(renamed[:head]), *renamed[head:]] if head else renamed


def _one_turn(messages: list[Message]) -> Message:
    """The messages as paragraphs of one. A text that is there twice is kept once."""
    texts = dict.fromkeys(message["content"] for message in messages if message["content"])
    return {key: value for message in messages for key, value in message.items()} | {"content": "\n\n".join(texts)}


def _unread_variables(names: Collection[str], templates: tuple[str, ...]) -> list[str]:
    """Those of the variables that none of the templates reads. Tools are checked in the rendered text."""
    if not (names and templates):
        return []
    from agnostic_data.chat.template import variables_of  # It imports jinja2, which is slow to load.

    return [name for name in names if name not in ("tools", *SET_FOR_EACH_CHAT) and name not in variables_of(templates)]


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
