"""Spell the remedies of a message as a config's keys, or as options of the command line."""

import ast
import json
import re
import shlex
from typing import Any

from agnostic_data.api.batches import Batches
from agnostic_data.api.mix import mix
from agnostic_data.api.streaming import stream
from agnostic_data.api.tokenizing import open_corpus, tokenize
from agnostic_data.config.checking import LAYOUTS, arguments_of
from agnostic_data.errors import Remedy, spelled
from agnostic_data.schemas.detection import SCHEMAS
from agnostic_data.sources.file_formats import FORMATS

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


def respelled(message: object, in_config: bool) -> str:
    """An error, a warning or a text, with its remedies in the form that this user can follow.

    >>> from agnostic_data.errors import advise
    >>> respelled(f"Pass {advise(header=False)}, or {advise(overflow='drop')}.", in_config=False)
    'Pass --set header=false, or --set layout.overflow=drop.'
    >>> respelled(f"Pass {advise('schema=ad.Pair', prompt='q', response='a')}.", in_config=True)
    'Pass schema: {kind: pair, prompt: q, response: a}.'
    """

    def spell(remedy: Remedy) -> str:
        if remedy.elsewhere is not None:
            return remedy.elsewhere
        try:
            if (call := remedy.python.removeprefix("schema=")).startswith("ad."):
                return _call(call.removeprefix("ad."), in_config) or remedy.python
            key, _, value = remedy.python.partition("=")
            return _argument(key, value or None, in_config) or remedy.python
        except (SyntaxError, ValueError):  # A config can't hold this value.
            return remedy.python

    return spelled(message, spell)


def as_settings(section: str, values: dict[str, Any], in_config: bool) -> str:
    """Values for one section, as a config's keys or as options.

    >>> as_settings("layout", {"length": 900, "tail": "pad"}, in_config=True)
    'layout: {length: 900, tail: pad}'
    """
    return _keys(section, {key: _yaml(ast.Constant(value)) for key, value in values.items()}, in_config)


def _call(python: str, in_config: bool) -> str | None:
    """Respell a call that makes a schema or a layout."""
    kind, _, arguments = python.partition("(")
    kind, call = kind.lower(), ast.parse(f"f({arguments or ')'}", mode="eval").body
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
