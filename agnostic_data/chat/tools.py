"""Tool calls and tool declarations, brought to OpenAI's spelling, which chat templates expect."""

import json
from typing import Any

from agnostic_data.errors import RecordError, excerpt
from agnostic_data.schemas.fields import check_no_bytes, optional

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
        return [{"type": "function", "function": dict(_function_item(key, value) for key, value in tool.items())}]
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
