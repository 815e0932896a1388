"""Messages advise in Python. This respells their arguments as a config's keys, or as options of the command line."""

import ast
import json
import re
import shlex
from typing import Any

from agnostic_data.batches.batches import Batches
from agnostic_data.build.tokenizing import tokenize
from agnostic_data.config.checking import LAYOUTS, arguments_of
from agnostic_data.corpus.opening import open_corpus
from agnostic_data.order.mix import mix
from agnostic_data.schemas.detection import SCHEMAS
from agnostic_data.sources.file_formats import FORMATS
from agnostic_data.streaming.source import stream

# What each section of a config passes its keys to. A key that two sections have belongs to the earlier one.
_SECTIONS: dict[str, list[Any]] = {
    "": [tokenize],
    "layout": list(LAYOUTS.values()),
    "batches": [Batches],
    "stream": [stream],
    "mix": [mix],
    "corpus": [open_corpus],
    "schema": list(SCHEMAS.values()),
}
# What stands for these names outside Python.
_PHRASES = {
    "use Corpus.split": "share the records out with the key splits",
    "with corpus.chunk(size)": "with the key chunk",
    "listed in corpus.skipped": "which prepare --json lists",
    "made these ids, or None": "made these ids, or none at all (--tokenizer none)",
    " (from_tokens and open_corpus take it": " (a corpus of token files takes it",
    " to ad.mix": "",
    "For limit=, use ad.tokenize": "Take out either limit or stream",
    "Use ad.tokenize, not ad.stream": "Take stream out, to tokenize it all first",
}
_STRING = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'"
_FLAT_LIST = rf"\[(?:{_STRING}|[^\[\]\"'])*\]"
_LIST = rf"\[(?:{_STRING}|{_FLAT_LIST}|[^\[\]\"'])*\]"
_VALUE = rf"{_STRING}|{_LIST}|\{{(?:{_STRING}|[^}}\"'])*\}}|\d+(?:[,_]\d{{3}})*|True|False|None|\.\.\."
_ADVICE = re.compile(
    rf"(?<!\w)(?:{_STRING})(?!\w)"  # Quoted text is the user's own, and stays as it is.
    rf"|(?<![\w/])(?:schema=)?ad\.(?P<callee>\w+)(?:\((?P<arguments>(?:{_STRING}|[^()\"'])*)\))?"
    rf"|(?<![^\s(])(?<!--set )(?P<key>\w+)=(?P<value>{_VALUE})?(?![\w/])"
)


def respelled(message: str, in_config: bool) -> str:
    """The message with its advice in the form that this user can follow.

    >>> respelled('Pass header=False, or overflow="drop".', in_config=False)
    'Pass --set header=false, or --set layout.overflow=drop.'
    >>> respelled('Pass schema=ad.Pair("q", response="a").', in_config=True)
    'Pass schema: {kind: pair, prompt: q, response: a}.'
    """

    def respell(found: re.Match[str]) -> str:
        try:
            if found["callee"]:
                return _call(found["callee"].lower(), found["arguments"] or "", in_config) or found[0]
            if found["key"]:
                return _argument(found["key"], found["value"], in_config) or found[0]
        except (SyntaxError, ValueError):  # It only looked like Python.
            pass
        return found[0]

    for python, plain in _PHRASES.items():
        message = message.replace(python, plain)
    return _ADVICE.sub(respell, message)


def as_settings(section: str, values: dict[str, Any], in_config: bool) -> str:
    """Values for one section, as a config's keys or as options.

    >>> as_settings("layout", {"length": 900, "tail": "pad"}, in_config=True)
    'layout: {length: 900, tail: pad}'
    """
    return _keys(section, {key: _yaml(ast.Constant(value)) for key, value in values.items()}, in_config)


def _call(kind: str, arguments: str, in_config: bool) -> str | None:
    """Respell a call that makes a schema or a layout."""
    call = ast.parse(f"f({arguments})", mode="eval").body
    assert isinstance(call, ast.Call)
    named = {str(keyword.arg): _yaml(keyword.value) for keyword in call.keywords}
    if kind in LAYOUTS:
        return _keys("layout", {"kind": kind, **named}, in_config)
    if kind not in SCHEMAS:
        return None
    unnamed = dict(zip(arguments_of(SCHEMAS[kind]), map(_yaml, call.args), strict=False))
    schema = _mapping({"kind": kind, **unnamed, **named}) if unnamed or named else kind
    return f"schema: {schema}" if in_config else f"--schema {shlex.quote(schema)}"


def _argument(key: str, python: str | None, in_config: bool) -> str | None:
    """Respell one argument. `python` is its value, if the message gives one."""
    if python is not None and python[0].isdigit():
        python = python.replace(",", "")
    value = "" if python is None else _yaml(ast.parse(python, mode="eval").body)
    if key == "schema" and not in_config:
        return "--schema"
    if key == "by" and value not in ("rows", "tokens"):
        return _keys("", {"split_by": value}, in_config)
    section = _section_of(key, value)
    return None if section is None else _keys(section, {key: value}, in_config)


def _section_of(key: str, value: str) -> str | None:
    if key == "format" and value not in FORMATS:
        return "batches"
    if key in ("bos", "eos") and value not in ("true", "false", "auto"):  # A layout takes no id.
        return "corpus"
    owners = (name for name, functions in _SECTIONS.items() if any(key in arguments_of(one) for one in functions))
    return next(owners, None)


def _keys(section: str, values: dict[str, str], in_config: bool) -> str:
    if not in_config:
        prefix = f"{section}." if section else ""
        return " ".join(f"--set {prefix}{key}={value and shlex.quote(value)}" for key, value in values.items())
    mapping = _mapping({key: value or "..." for key, value in values.items()})
    return f"{section}: {mapping}" if section else mapping[1:-1]


def _mapping(values: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {value}" for key, value in values.items()) + "}"


def _yaml(node: ast.expr) -> str:
    value = ast.literal_eval(node)
    if value is ...:
        return "..."
    is_word = isinstance(value, str) and re.fullmatch(r"(?!(true|false|null|yes|no|on|off)$)[a-z][a-z0-9_.-]*", value)
    return value if is_word else json.dumps(value, ensure_ascii=False, default=lambda _: "...")
