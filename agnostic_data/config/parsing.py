"""Read YAML or JSON within limits, refusing duplicate keys, and remember the line of each key."""

import json
import re
from collections.abc import Iterator
from typing import Any

from agnostic_data.errors import DataError, excerpt

MAX_BYTES, MAX_DEPTH, MAX_NODES = 1 << 20, 32, 100_000
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}(_[0-9]{1,30}){0,10}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class Section(dict[Any, Any]):
    def __init__(self, line: int = 1) -> None:
        super().__init__()
        self.line, self.lines = line, dict[Any, int]()


def parse(path: str) -> Any:
    text = _read(path)
    if path.lower().endswith(".json"):
        try:
            json.loads(text, parse_int=str)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}:{error.lineno}: this is not valid JSON ({error.msg}). Fix it.") from None
        except RecursionError:
            raise DataError(f"{path}:1: this config is nested more than {MAX_DEPTH} deep. Flatten it.") from None
        # Valid JSON is YAML too, but for its tabs and for characters written as two escapes.
        pair = r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w"
        text = re.sub(
            pair, lambda found: json.dumps(json.loads(f'"{found[0]}"'), ensure_ascii=False)[1:-1], text, flags=re.I
        )
        text = text.replace("\t", " ")
    return parse_text(path, text)


def parse_text(path: str, text: str) -> Any:
    import yaml

    try:
        return _Composer(path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))).document()
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise DataError(
            f"{path}:{line}: this is not valid YAML ({getattr(error, 'problem', error)}). Fix it."
        ) from None


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise DataError(f"{path}: a config may have at most 1 MiB. If this is data, pass a tokenizer with it.")
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except OSError as error:
        raise DataError(f"{path}: this config can't be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}:{line}: this is not valid UTF-8. Save the config as UTF-8.") from None


class _Composer:
    """Builds values from the parser's events. PyYAML's own loader has no limits, and reads ``1e-3`` as a string."""

    def __init__(self, path: str, events: Iterator[Any]) -> None:
        self._path, self._events, self._nodes = path, events, 0
        self._anchors: dict[str, tuple[Any, int, int]] = {}

    def document(self) -> Any:
        value, seen = None, False
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                if seen:
                    raise self._error(event, "a second YAML document starts here. Keep one config in each file.")
                (value, _), seen = self._node(next(self._events), 1), True
        return value

    def _node(self, event: Any, depth: int) -> tuple[Any, int]:
        """A value, and how many levels it has."""
        kind, before = type(event).__name__, self._nodes
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} refers to nothing that is complete above. Define it first.")
            value, nodes, levels = self._anchors[event.anchor]
            self._count(event, nodes, depth + levels - 1)
            return value, levels
        self._count(event, 1, depth)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._error(event, f"the tag {event.tag} is not allowed. Write a plain value.")
        if kind == "ScalarEvent":
            value, levels = (event.value if event.style or event.tag else _plain(event.value)), 1
        else:
            members = [(inner, *self._node(inner, depth + 1)) for inner in self._until_end()]
            levels = 1 + max((levels for _, _, levels in members), default=0)
            value = self._section(event, members) if kind == "MappingStartEvent" else [one for _, one, _ in members]
        if event.anchor:
            self._anchors[event.anchor] = value, self._nodes - before, levels
        return value, levels

    def _until_end(self) -> Iterator[Any]:
        while not type(event := next(self._events)).__name__.endswith("EndEvent"):
            yield event

    def _section(self, start: Any, members: list[tuple[Any, Any, int]]) -> Section:
        section = Section(start.start_mark.line + 1)
        for (event, key, _), (_, value, _) in zip(members[::2], members[1::2], strict=True):
            if isinstance(key, dict | list):
                raise self._error(event, f"the key is {excerpt(key)}. Put text that starts with a brace in quotes.")
            if key in section:
                raise self._error(event, f"the key {key!r} is also on line {section.lines[key]}. Keep one of them.")
            section[key], section.lines[key] = value, event.start_mark.line + 1
        merged = section.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, Section):
                raise self._error(start, "<< merges only mappings. Give it one, or an alias of one.")
            for key in other.keys() - section.keys():
                section[key], section.lines[key] = other[key], other.lines[key]
        return section

    def _count(self, event: Any, nodes: int, depth: int) -> None:
        self._nodes += nodes
        if depth > MAX_DEPTH:
            raise self._error(event, f"this config is nested more than {MAX_DEPTH} deep. Flatten it.")
        if self._nodes > MAX_NODES:
            raise self._error(event, f"this config has over {MAX_NODES:,} nodes once aliases are expanded. Use globs.")

    def _error(self, event: Any, message: str) -> DataError:
        return DataError(f"{self._path}:{event.start_mark.line + 1}: {message}")


def _plain(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _NUMBER.fullmatch(text) else text
