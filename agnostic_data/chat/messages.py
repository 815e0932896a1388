"""Every spelling of a message, brought to the one that chat templates expect.

In order: tools and their calls; content as a list of parts; a message's other keys; and whole messages.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from agnostic_data.errors import Doubt, RecordError, advise, excerpt, listing
from agnostic_data.schemas.fields import Field, check_no_bytes, checked_text, is_text, optional
from agnostic_data.schemas.notices import Notices
from agnostic_data.sources.types import fold, plain_name

TOOL_FIELDS = ("tools", "input.tools", "functions", "toolConfig.tools")
_SCHEMA_KEYS = ("inputSchema", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")


def parsed(value: Any, what: str) -> Any:
    """`value`, or the JSON that it holds if it is a string."""
    check_no_bytes(value, what)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RecordError(f"{what} is {excerpt(value)}, which is not JSON. Fix the record.") from None


class JsonArguments(dict[str, Any]):
    """A call's arguments that the record gave as JSON in a string. A few templates need that very `text`."""

    def __init__(self, arguments: dict[str, Any], text: str) -> None:
        super().__init__(arguments)
        self.text = text


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """The calls in `value`, which is one call or a list of them, perhaps as JSON text."""
    calls = parsed(value, f"the tool call in {where}")
    return [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any, where: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"the tool call in {where} is {excerpt(call)}. Give it a name and arguments.")
    given = optional(function, "arguments", "args", "input", "parameters")
    # OpenAI writes the arguments as JSON inside a string. Templates expect an object, and would quote a string again.
    arguments = parsed(given or {}, f"the arguments of the tool call in {where}")
    if given and isinstance(given, str) and isinstance(arguments, dict):
        arguments = JsonArguments(arguments, given)
    call_id = call.get("id") or call.get("toolUseId")
    identity = {"id": call_id} if call_id else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any, field: str) -> list[dict[str, Any]]:
    """The declarations in a list of tools, which may be JSON text."""
    tools = parsed(value or [], f"the field {field!r}")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RecordError(f"the field {field!r} is {excerpt(value)}, not a list of tool definitions. Fix the record.")
    return [declaration for tool in tools for declaration in _declarations(tool, field)]


def _declarations(tool: dict[str, Any], field: str) -> list[dict[str, Any]]:
    if "function" in tool:
        return [tool]
    if "name" in tool:
        items = [_function_item(key, value) for key, value in tool.items() if (key, value) != ("type", "function")]
        return [{"type": "function", "function": dict(items)}]
    if functions := optional(tool, "functionDeclarations", "function_declarations"):  # Gemini
        return [_with_plain_types(declaration) for declaration in read_tools(functions, field)]
    if function := optional(tool, "toolSpec"):  # Bedrock
        return read_tools([function], field)
    return [tool]


def _function_item(key: str, value: Any) -> tuple[str, Any]:
    if key not in _SCHEMA_KEYS:
        return key, value
    is_wrapped = isinstance(value, dict) and list(value) == ["json"]
    return "parameters", parsed(value["json"], "a tool's inputSchema") if is_wrapped else value


def _with_plain_types(schema: Any) -> Any:
    """Gemini writes JSON Schema's types in capitals."""
    if isinstance(schema, list):
        return [_with_plain_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _GEMINI_TYPES else _with_plain_types(value)
        for key, value in schema.items()
    }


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
    for key in keys:
        if fields.get(key) is not None:
            return fields.pop(key)
    return None


def as_json(value: Any, where: str) -> str:
    """The text of a tool's result that is given as an object."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise RecordError(f"the result in {where} is {excerpt(value)}, which is not JSON. Fix the record.") from None


# Each flag's value that means "don't learn this message". OpenAI writes weight; axolotl, train or training; torchtune,
# masked; LLaMA-Factory, loss_weight; ms-swift, loss or loss_scale; and trainers for agents, loss_mask.
_WEIGHTS = ("weight", "lossweight", "lossscale", "lossmask", "steplossmask")  # These may have any positive value.
_FLAGS = {
    **dict.fromkeys((*_WEIGHTS, "loss", "train", "training", "trainable", "learn"), 0),
    **dict.fromkeys(("masked", "ignore"), 1),
}
_PARTIAL_FLAGS = ("traindetail", "trainingdetail")  # With these axolotl learns some of a message's characters.
# Keys that hold a part of the message, or say how to learn it. Any other key is taken for metadata.
_MATTERS = re.compile(
    r"(content|value|part|refusal|context|document|recipient|channel|mask|weight)s?|(tool|function)(call)?s?"
    r"|(reasoning|thinking|thought|analysis|rationale)(content|text)?s?|(image|audio|video|file|attachment)(url)?s?"
)
_plain_key = functools.lru_cache(1024)(plain_name)
_VERDICTS = ("label", "good", "isgood", "correct", "iscorrect", "desirable")  # False marks a bad reply.


class MessageKeys:
    """Looks at the keys of one record's messages, other than those of their roles, text, reasoning and calls."""

    def __init__(
        self, template: str, train_on: str | None, notices: Notices, doubt: Callable[[str, str], None]
    ) -> None:
        """`train_on` is None where nothing is learned. `doubt` is as in conversations.py."""
        self._template, self._train_on, self._notices, self._doubt = template, train_on, notices, doubt

    def kept(self, fields: dict[str, Any], role: str, where: str) -> dict[str, Any]:
        """The keys that stay in the message. A message whose weight is not 1 gets it as `weight`."""
        if not fields:
            return {}
        kept, flags = {}, []
        for key, value in fields.items():
            kept_as, is_read, is_flag = _key_use(self._template, key)
            if kept_as is not None:
                kept[kept_as] = value
            if is_flag:
                flags.append(key)
            elif not (is_read or (role == "tool" and kept_as == "name")):
                self.check_unused([(key, value)], where)
        weight = math.prod(self._weight(key, fields[key], role, where) for key in flags)
        return kept if weight == 1 else {**kept, "weight": weight}

    def check_unused(self, items: Iterable[tuple[str, Any]], where: str) -> None:
        for key, value in items:
            if value in (None, "", [], {}):
                continue
            name = _plain_key(key)
            if name in _PARTIAL_FLAGS and self._train_on is not None:
                raise _partly_learned(key, value, where, "Remove it")
            if (value is False) if name in _VERDICTS else (value and _MATTERS.fullmatch(name)):
                found = (
                    f"the key {key!r} of the message {where} is {excerpt(value)}, and the template does not read it."
                )
                self._doubt(f"message key {key}", f"{found} Pass a {advise('template=')} that does.")
            else:
                self._notices.tell(f"message key {key}", f"the key {key!r} of a message is left out.", unit="message")

    def _weight(self, key: str, value: Any, role: str, where: str) -> float:
        if self._train_on is None or value == "":
            return True
        number, off = _number(value), _FLAGS[plain_name(key)]
        if number not in (0, 1):
            if role == "assistant" and plain_name(key) in _WEIGHTS and 0 < (number or 0) < 1e30:
                return number or 0
            raise _partly_learned(key, value, where, "Set it to 0 or 1")
        if number == off and role == "assistant" and self._train_on == "all":
            conflict = (
                f"{advise(train_on='all')} learns every message. Pass {advise(train_on='assistant')} to follow it."
            )
        elif number != off and role != "assistant" and self._train_on == "assistant":
            conflict = (
                f"only the assistant's messages are learned. Pass {advise('ad.Chat', train_on='all')} to learn "
                "every message."
            )
        else:
            return number != off
        self._doubt(f"overruled {key}", f"the key {key!r} of the message {where} is {excerpt(value)}, but {conflict}")
        return number != off


def _partly_learned(key: str, value: Any, where: str, remedy: str) -> Doubt:
    """Naming the fields does not settle this, since it says nothing of whether to learn the message."""
    return Doubt(
        f"the key {key!r} of the message {where} is {excerpt(value)}, but only a whole reply can have a weight, "
        f"which is a number from 0 up. {remedy}, in the records or with {advise('map=')}."
    )


def _number(flag: Any) -> float | None:
    try:
        return float({"true": 1, "yes": 1, "false": 0, "no": 0}.get(fold(flag), flag))
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(1024)
def _key_use(template: str, key: str) -> tuple[str | None, bool, bool]:
    """The name under which a key stays in its message, whether the template reads it, and whether it is a flag."""
    is_read = _reads(template, key)
    kept_as = key if is_read else fold(key) if fold(key) in ("name", "tool_call_id") else None
    return kept_as, is_read, plain_name(key) in _FLAGS


def _reads(template: str, key: str) -> bool:
    """Whether the template looks up `key` in a message. A tool's key of the same name does not count."""
    loop_names = re.findall(r"\bfor\s+(\w+)\s+in\s+[^%]*messages", template)
    message = rf"\b(?:{'|'.join([*loop_names, '[a-z_]*(?:message|msg)[a-z_]*'])})\b(?:\[[^]'\"]*\])?"
    name = re.escape(str(key))
    quoted = f"['\"]{name}['\"]"
    lookups = (
        rf"{message}\.{name}\b",
        rf"{message}(?:\[|\.get\()\s*{quoted}",
        rf"{quoted}\s+(?:not\s+)?in\s+{message}",
    )
    return any(re.search(lookup, template) for lookup in lookups)


Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Templates differ in which they read.
THINK, END_THINK = "<think>", "</think>"
INLINE_REASONING = re.compile(r"\A\s*<think>.*?</think>\s*", re.DOTALL)
_CALLERS = ("function_call", "tool_call")  # Roles whose content is a call, in ShareGPT's and ms-swift's spellings.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_CALL_ITEMS = ("function_call", "custom_tool_call")
_OWN_KEYS = {"role", "from", "content", "value", "parts", "tool_calls", "function_call", *REASONING_KEYS}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    given: int = 0  # This many leading messages are the prompt, whoever spoke them.
    variables: dict[str, Any] | None = None  # For the template.


def texts_of(message: Message) -> list[str]:
    """A message's reasoning and its content, where they are not empty."""
    return [text for text in (message.get(REASONING_KEYS[0]), message["content"]) if text]


def split_reasoning(message: Message) -> tuple[str, str]:
    """A reply's content as two parts: its reasoning with the tags, and its answer, which may mention those tags."""
    content = message["content"]
    before, closing, after = content.partition(END_THINK)
    if not closing or message.get(REASONING_KEYS[0]):
        return "", content
    # The opening tag may have been the end of the prompt. But a tag in the middle of a line is being talked about.
    at_a_line_end = not before or before.endswith("\n") or after.startswith("\n\n")
    is_mentioned = THINK in before or not at_a_line_end
    return ("", content) if is_mentioned and not before.lstrip().startswith(THINK) else (before + closing, after)


def reasoning_of(message: Message) -> str:
    inline = split_reasoning(message)[0].strip().removeprefix(THINK).removesuffix(END_THINK)
    return str(message.get(REASONING_KEYS[0]) or inline).strip()


def with_mentions_as(conversation: Conversation, disguise: str) -> Conversation:
    """The chat with `disguise` wherever its last answer mentions the tag at which templates cut reasoning off."""
    *earlier, last = conversation.messages
    reasoning, answer = split_reasoning(last)
    content = reasoning + answer.replace(END_THINK, disguise)
    return conversation._replace(messages=[*earlier, {**last, "content": content}])


def are_plain(messages: Any) -> bool:
    """Whether these messages already have the form that templates expect, as most do."""
    if type(messages) is not list:
        return False
    try:
        for message in messages:
            if len(message) != 2 or message["role"] not in _PLAIN_ROLES:
                return False
            if not str.isascii(message["content"]):
                message["content"].encode()  # It fails for half of a surrogate pair.
    except (LookupError, TypeError, UnicodeEncodeError):
        return False
    return bool(messages)


def read_messages(value: Any, field: Field, keys: MessageKeys) -> list[Message]:
    """The messages in `value`, which is one message or a list of them."""
    if are_plain(value):
        return list(value)
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise RecordError(f"the field {field!r} is {excerpt(value)}, not a list of messages. Fix the record.")
    messages: list[Message] = []
    is_open = False  # Whether the last message is reasoning that awaits its reply.
    for number, item in enumerate(items):
        if plain := _plain_message(item):
            read, kind = [plain], None
        else:
            where, kind = f"{field}.{number}", item.get("role") or item.get("type")
            is_item = "type" in item and not optional(item, "role", "from", "parts")
            read = _read_message(_message_of_item(item, where) if is_item else item, where, keys)
        # OpenAI's Responses and ms-swift give each call of a turn its own item.
        continues = is_open or kind in ("tool_call", "reasoning") or (kind in _CALL_ITEMS and not item.get("role"))
        if continues and messages and messages[-1]["role"] == read[0]["role"] == "assistant":
            read[0] = _joined(messages.pop(), read[0])
        messages += read
        is_open = kind == "reasoning"
    return messages


def _plain_message(item: dict[str, Any]) -> Message | None:
    """The message, if it has only a role and text, in OpenAI's or ShareGPT's spelling."""
    if len(item) != 2:
        return None
    speaker, text = (item["from"], item.get("value")) if "from" in item else (item.get("role"), item.get("content"))
    if type(speaker) is not str or speaker not in _ROLES or speaker in _CALLERS or not is_text(text):
        return None
    return item if item.get("role") in _PLAIN_ROLES else {"role": _ROLES[speaker], "content": text}


def _message_of_item(item: dict[str, Any], where: str) -> dict[str, Any]:
    """An item of OpenAI's Responses that has no role, as the message that its Chat Completions would have."""
    rest = {key: value for key, value in item.items() if key not in ("id", "status", "encrypted_content")}
    kind, call_id = rest.pop("type"), take(rest, "call_id")
    if kind in _CALL_ITEMS:
        arguments = take(rest, "arguments") if kind == "function_call" else {"input": take(rest, "input")}
        call = {"id": call_id, "name": take(rest, "name"), "arguments": arguments}
        return {**rest, "role": "assistant", "tool_calls": [call]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = take(rest, "output")
        return {**rest, "role": "tool", "content": output, "tool_call_id": call_id}
    if kind == "reasoning":
        full, summary = take(rest, "content"), take(rest, "summary")
        parts = full or summary or []
        texts = [optional(part, "text") or part for part in parts] if isinstance(parts, list) else [parts]
        reasoning = "\n\n".join(checked_text(text, f"{where}.reasoning") for text in texts)
        return {**rest, "role": "assistant", "content": "", "reasoning": reasoning}
    raise RecordError(
        f"the message {where} has no role, and its type {excerpt(kind)} is not reasoning, a function's call or its "
        "output. Give it a role, or remove it."
    )


def _read_message(given: dict[str, Any], where: str, keys: MessageKeys) -> list[Message]:
    """One message, or several where its parts hold tools' results."""
    fields = {_own_key(key): value for key, value in given.items() if value is not None}
    speaker = fold(take(fields, "role", "from") or ("user" if "parts" in fields else ""))  # Gemini's default.
    if speaker not in _ROLES:
        found = f"the role {speaker!r}" if speaker else "no role"
        raise RecordError(f"the message {where} has {found}. Use one of {listing(_ROLES, 5)}.")
    role, content = _ROLES[speaker], _take_content(fields, speaker, where)
    keys.check_unused(content.unread, where)
    # A message may have two keys for one thing, such as `content` and `value`. That matters only if they differ.
    if not _OWN_KEYS.isdisjoint(fields):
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


@functools.lru_cache(1024)
def _own_key(key: str) -> str:
    return fold(key) if fold(key) in _OWN_KEYS else key


def _take_content(fields: dict[str, Any], speaker: str, where: str) -> Content:
    """Take a message's text, reasoning and calls out of its `fields`."""
    body = take(fields, "content", "value", "parts")
    content = Content()
    for key in REASONING_KEYS:
        if fields.get(key) and not content.reasoning:
            content.reasoning = checked_text(fields.pop(key), f"{where}.reasoning")
    for key in ("tool_calls", "function_call"):
        if fields.get(key) and not content.calls:
            content.calls = read_calls(fields.pop(key), where)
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
