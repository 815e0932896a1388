"""Read a config file as YAML or JSON. Each mapping in it becomes a `Section`."""

import json
import re
from collections.abc import Callable
from typing import Any

from agnostic_data.errors import DataError, excerpt

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 100_000
_TOO_DEEP = f"this config is nested more than {MAX_DEPTH} deep. Flatten it."

# How a scalar is read, by the tag that YAML 1.2 gives it. A date stays text.
_SCALARS: dict[str, Callable[[str], Any]] = {
    "null": lambda text: None,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "int": int,
    "float": float,
    **dict.fromkeys(("str", "timestamp", "merge", "value"), str),
}

# An escaped backslash is matched too, so that a "u" after one is not taken for the start of an escape.
_SURROGATE_PAIR = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w", re.IGNORECASE)


class Section(dict[Any, Any]):
    """A mapping that remembers its lines for errors: `line` is where it starts, and `lines` has each key's."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[Any, int] = {}

    def add(self, key: Any, value: Any, line: int) -> None:
        self[key] = value
        self.lines[key] = line


def parse(path: str) -> Any:
    text = _read(path)
    if path.lower().endswith(".json"):
        text = _json_as_yaml(path, text)
    return parse_text(path, text)


def parse_text(name: str, text: str) -> Any:
    """Parse YAML. `name` is what errors call the text."""
    from ruamel.yaml import YAML, YAMLError, composer  # Here, to keep `import agnostic_data` quick.

    reader = YAML(typ="safe", pure=True)
    reader.max_depth = MAX_DEPTH
    reader.composer.warn_double_anchors = False  # YAML lets an anchor be defined again.
    try:
        root = reader.compose(text)
    except YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        fault = f"this is not valid YAML ({getattr(error, 'problem', error)}). Fix it."
        if isinstance(error, composer.MaxDepthExceededError):
            fault = _TOO_DEEP
        elif "another document" in fault:
            fault = "a second YAML document starts here. Keep one config in each file."
        raise DataError(f"{name}:{line}: {fault}") from None
    return None if root is None else _Values(name).of(root)


class _Values:
    """Turns YAML's nodes into values. The limits count an alias as all that it stands for."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._num_nodes = 0

    def of(self, node: Any, outer: tuple[Any, ...] = ()) -> Any:
        """The value of a node that lies within the nodes `outer`."""
        self._num_nodes += 1
        if node in outer:
            raise self._error(node, f"*{node.anchor} refers to nothing that is complete above. Define it first.")
        if len(outer) >= MAX_DEPTH:
            raise self._error(outer[1], _TOO_DEEP)
        if self._num_nodes > MAX_NODES:
            fault = f"this config has over {MAX_NODES:,} nodes once aliases are expanded. Use globs."
            raise self._error((*outer, node)[1], fault)
        tag = node.tag.removeprefix("tag:yaml.org,2002:")
        if (node.id, tag) == ("mapping", "map"):
            return self._section(node, (*outer, node))
        if (node.id, tag) == ("sequence", "seq"):
            return [self.of(item, (*outer, node)) for item in node.value]
        if node.id != "scalar" or tag not in _SCALARS:
            raise self._error(node, f"the tag {node.tag} is not allowed. Write a plain value.")
        try:
            return _SCALARS[tag](node.value)
        except (KeyError, ValueError):  # Such as 0b11, which is likelier a revision than a number.
            return node.value

    def _section(self, node: Any, outer: tuple[Any, ...]) -> Section:
        section = Section(node.start_mark.line + 1)
        for key_node, value_node in node.value:
            key = self.of(key_node, outer)
            if isinstance(key, dict | list):
                raise self._error(key_node, f"the key is {excerpt(key)}. Put text that starts with a brace in quotes.")
            if key in section:
                raise self._error(key_node, f"the key {key!r} is also on line {section.lines[key]}. Keep one of them.")
            section.add(key, self.of(value_node, outer), key_node.start_mark.line + 1)

        # Merge only now, so that a key which overrides a merged one is not taken for a duplicate.
        merged = section.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, Section):
                raise self._error(node, "<< merges only mappings. Give it one, or an alias of one.")
            for key, value in other.items():
                if key not in section:
                    section.add(key, value, other.lines[key])
        return section

    def _error(self, node: Any, message: str) -> DataError:
        return DataError(f"{self._name}:{node.start_mark.line + 1}: {message}")


def _json_as_yaml(path: str, text: str) -> str:
    """Check JSON, and respell it for the YAML parser, which unlike `json` can tell the line of each key."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}:{error.lineno}: this is not valid JSON ({error.msg}). Fix it.") from None
    except RecursionError:
        raise DataError(f"{path}:1: {_TOO_DEEP}") from None
    # YAML can't be indented with tabs, and can't read the pair of escapes in which JSON writes an emoji.
    return _SURROGATE_PAIR.sub(_as_one_character, text).replace("\t", " ")


def _as_one_character(escapes: re.Match[str]) -> str:
    character = json.loads(f'"{escapes[0]}"')
    return json.dumps(character, ensure_ascii=False)[1:-1]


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
