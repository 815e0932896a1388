"""Render once for each shape of conversation, and join each chat's words into the result.

A chat's *words* are its texts without their outer spaces, and its *shape* is all the rest. A *skeleton* is the
rendering of a chat that has one character, a *stand-in*, for each of its words. While that chat is rendered, all that
the template does to a stand-in is watched. A search for a string bars the words that it could match, and anything but
copying, trimming and searching leaves the shape with no skeleton. Spot checks compare the result with the whole way.
"""

import itertools
import re
from collections.abc import Callable, Hashable, ItemsView, Iterable, Sequence, ValuesView
from contextvars import ContextVar
from typing import Any

import msgspec
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from agnostic_data.chat.messages import Conversation
from agnostic_data.chat.sandbox import SHALLOW, Sandbox, through
from agnostic_data.chat.template import FIRST_PLACEHOLDER, ChatTemplate
from agnostic_data.errors import RecordError
from agnostic_data.tokenizers.special_spellings import SpellingSearch

Rendered = tuple[str, list[tuple[int, int]]]  # A text, and its spans of characters.

_MOST_WORDS = 1024
_MOST_SHAPES = 1024
_WORTH_A_SKELETON = 2  # How often a shape must come first. Making one costs about as many renderings.
_CHECK_EVERY = 128
# A chat with placeholders goes the whole way, so their characters are free to be stand-ins.
_STAND_IN = re.compile(f"([{chr(FIRST_PLACEHOLDER)}-{chr(FIRST_PLACEHOLDER + _MOST_WORDS)}])")
_NAMES = ("role", "type", "name")  # Templates look these up, so they are part of the shape.
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_BLIND = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "integer"}
_BLIND |= {"boolean", "true", "false", "default", "d", "get", "_emptiness"}
_TRIMS = {"trim", "strip", "lstrip", "rstrip"}
_SEARCHES = {"in", "startswith", "endswith", "split", "rsplit", "partition", "rpartition", "replace"}
_EQUALS = {"eq", "ne", "equalto", "==", "!="}


class _Reading:
    """What a template has looked for in the words of one shape."""

    def __init__(self) -> None:
        self.is_plain = True  # Whether it has done nothing else with them.
        self.sought: set[str] = set()  # Words may not be part of these.
        self.barred: set[str] = set()  # Words may not hold these, in which NUL is a word's edge.
        self.quoted: set[int] = set()  # The numbers of the words that are written as JSON.

    def see(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Note a filter, a test, a method or an operator, before it is applied."""
        other: Any = arguments[0] if arguments else None
        if name in _BLIND and not (name == "get" and _stand_ins(other)):
            return
        if name == "in" and not isinstance(other, str):
            for item in other if isinstance(other, dict | list | tuple) else ():
                self.see("eq", subject, [item])
            self.is_plain &= isinstance(other, dict | list | tuple) or not other
        elif name in _EQUALS:
            self._compare(subject, other)
        elif name == "in":
            self._search(other, subject)
        elif not isinstance(subject, str) and name in (*SHALLOW, "dictsort", "_item"):
            self.is_plain &= name != "dictsort" or "value" not in arguments
        elif not (found := _stand_ins([subject, arguments])):
            return
        elif name == "tojson":
            self.quoted.update(ord(one) - FIRST_PLACEHOLDER for one in found)
        elif name == "join":
            self.is_plain &= isinstance(subject, list | tuple) and all(isinstance(item, str) for item in subject)
        elif not isinstance(subject, str) or _stand_ins(arguments):
            self.is_plain = False
        elif name in _TRIMS:
            self.barred.update(edge for one in other or "" if one.strip() for edge in (f"\0{one}", f"{one}\0"))
        elif name in _SEARCHES:
            for sought in other if isinstance(other, tuple) else [other]:
                self._search(subject, sought)
            self.is_plain &= bool(other)
        else:
            self.is_plain &= name in ("_text", "safe")

    def _compare(self, one: Any, other: Any) -> None:
        if isinstance(one, str) and isinstance(other, str):
            unknown = [text for text in (one, other) if _STAND_IN.search(text)]
            if len(unknown) == 1:
                self.sought.add(other if one in unknown else one)
            # Equal words have the same stand-in, so two alone compare as their words do.
            self.is_plain &= len(unknown) < 2 or one == other or len(one) == len(other) == 1
        elif type(one) is type(other) and one and other and one != other:
            self.is_plain &= not _stand_ins([one, other])

    def _search(self, text: str, sought: Any) -> None:
        if not isinstance(sought, str) or _STAND_IN.search(sought):
            self.is_plain &= not _stand_ins([text, sought])
            return
        for found in _STAND_IN.finditer(text) if sought else ():
            self.sought.add(sought)
            self.barred.add(sought)
            before, after = text[: found.start()][-1:], text[found.end() :][:1]
            for cut in range(1, len(sought)):  # A match may lie across the edge of a word.
                if before == sought[cut - 1] or _STAND_IN.match(before):
                    self.barred.add(f"\0{sought[cut:]}")
                if after == sought[cut] or _STAND_IN.match(after):
                    self.barred.add(f"{sought[:cut]}\0")


_READING: ContextVar[_Reading] = ContextVar("reading")


def _stand_ins(value: Any) -> list[str]:
    return _STAND_IN.findall("".join(strings_in(value)))


def strings_in(value: Any) -> list[str]:
    """Every string in some JSON, keys included."""
    strings: list[str] = []
    items = [value]
    for item in items:  # The list grows as we go.
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            items += item
            items += item.values()
        elif isinstance(item, (list, tuple, ValuesView, ItemsView)):
            items += item
    return strings


class _Exposer(NodeTransformer):
    """Turns comparisons into tests, and sends what is indexed or looped over through a filter, so that all is seen."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through("_item", node.iter)
        elif isinstance(node, nodes.Getitem):
            node.node = through("_item", node.node)
            if not isinstance(node.arg, nodes.Slice | nodes.Const):
                node.arg = through("_item", node.arg)
        elif isinstance(node, nodes.Concat):
            node.nodes = [through("_text", one) for one in node.nodes]
        elif isinstance(node, nodes.Pair):
            node.key = through("_item", node.key)
        elif isinstance(node, nodes.Filter) and node.name == "string":
            node.name = "_text"  # The test of this name is blind, but the filter is not.
        elif isinstance(node, nodes.Compare):
            return self._as_tests(node)
        return node

    def _as_tests(self, node: nodes.Compare) -> nodes.Node:
        left, tests = node.expr, list[Any]()
        for operand in node.ops:
            if isinstance(left, nodes.Filter) and left.name == "length" and operand.expr == nodes.Const(0):
                left.name = "_emptiness"
            name = {"notin": "in", "gteq": "ge", "lteq": "le"}.get(operand.op, operand.op)
            test = nodes.Test(left, name, [operand.expr], [], None, None, lineno=node.lineno)
            tests.append(nodes.Not(test, lineno=node.lineno) if operand.op == "notin" else test)
            left = operand.expr
        while len(tests) > 1:
            tests[:2] = [nodes.And(*tests[:2], lineno=node.lineno)]
        return tests[0]


class _Watcher(Sandbox):
    """Tells `_READING` all that a template does with values, besides joining and writing them."""

    def compiled(self, tree: nodes.Template) -> Any:
        self.filters.update(_item=lambda value: value, _emptiness=len, _text=self.filters["string"])
        tests: dict[str, Any] = self.tests
        self.tests = {name: self.hooked(name, test) for name, test in tests.items()}
        return super().compiled(_Exposer().visit(tree))

    def before(self, name: str, subject: Any, arguments: list[Any]) -> None:
        if name not in _BLIND and name not in _EQUALS and name not in ("_item", "in"):
            super().before(name, subject, arguments)
        _READING.get().see(name, subject, arguments)


class _Skeleton:
    """The text and the spans of one shape."""

    def __init__(self, rendered: Rendered, reading: _Reading) -> None:
        self._barred, self._sought = SpellingSearch(reading.barred), "\0".join(reading.sought)
        self._quoted = sorted(reading.quoted)
        text, spans = rendered
        # The text is cut at the spans' edges too. Every other piece is then a word's place, or empty.
        edges = [0, *itertools.chain.from_iterable(spans), len(text)]
        stretches = [[*_STAND_IN.split(text[start:stop]), ""] for start, stop in itertools.pairwise(edges)]
        self._pieces = list(itertools.chain.from_iterable(stretches))
        self._numbers = [ord(piece) - FIRST_PLACEHOLDER if piece else -1 for piece in self._pieces[1::2]]
        ends = [end - 1 for end in itertools.accumulate(map(len, stretches[:-1]))]
        self._spans = list(zip(ends[::2], ends[1::2], strict=True))

    def admits(self, words: list[str], joined: str) -> bool:
        """Whether the template would treat these words as it did their stand-ins."""
        return not (
            self._barred.is_in(joined)
            or (self._sought and any(map(self._sought.__contains__, words)))
            or (self._quoted and any(_ESCAPED.search(words[number]) for number in self._quoted))
        )

    def filled(self, words: list[str]) -> Rendered:
        pieces = self._pieces.copy()
        pieces[1::2] = map([*words, ""].__getitem__, self._numbers)
        ends = list(itertools.accumulate(map(len, pieces)))
        return "".join(pieces), [(ends[start], ends[stop]) for start, stop in self._spans]


class _Shape(msgspec.Struct):
    count: int  # Below zero until the shape has come often enough, and then the number of its skeleton's uses.
    skeleton: _Skeleton | None = None
    has_none: bool = False


class Skeletons:
    """Gives what `whole_way` gives for a conversation and its learned turns.

    `whole_way` may read the words only through `template`, and by looking for `marks`.
    """

    def __init__(
        self, template: ChatTemplate, whole_way: Callable[[Conversation, Sequence[int]], Rendered], marks: Iterable[str]
    ) -> None:
        self._template, self._whole_way = template, whole_way
        self._marks = SpellingSearch(mark for mark in marks if mark.strip())
        self._shapes: dict[Hashable, _Shape] = {}

    def render(self, conversation: Conversation, turns: Sequence[int]) -> Rendered:
        numbers: dict[str, int] = {}
        key = self._key(conversation, numbers), tuple(turns)
        words = list(numbers)
        joined = "\0".join(["", *words, ""])
        if key[0] is None or self._marks.is_in(joined):
            return self._whole_way(conversation, turns)
        if (shape := self._shapes.get(key)) is None:
            if len(self._shapes) >= _MOST_SHAPES:
                self._shapes = {}
            shape = self._shapes[key] = _Shape(-_WORTH_A_SKELETON)
        if shape.count == 0 and shape.skeleton is None and not shape.has_none:
            shape.skeleton = self._skeleton(conversation, numbers, turns)
            shape.has_none = shape.skeleton is None
        if (skeleton := shape.skeleton) is None or not skeleton.admits(words, joined):
            shape.count += shape.count < 0
            return self._whole_way(conversation, turns)
        if shape.count % _CHECK_EVERY:
            shape.count += 1
            return skeleton.filled(words)
        rendered = self._whole_way(conversation, turns)
        if rendered == skeleton.filled(words):
            shape.count += 1
        else:
            shape.skeleton, shape.has_none = None, True
        return rendered

    def _key(self, conversation: Conversation, numbers: dict[str, int]) -> Hashable:
        """The chat's shape, or None if it is not worth keeping. Its words are numbered in `numbers`."""
        shape: list[Any] = []
        for message in conversation.messages:
            content = message["content"]
            if len(message) == 2 and content and content.strip() is content:  # Most are, and this is much quicker.
                shape += (*message, message["role"], numbers.setdefault(content, len(numbers)))
            elif self._template.wants_json and "tool_calls" in message:  # We quote these before the template runs.
                return None
            else:
                shape.append(repr(_with_stand_ins(message, numbers)))
        if len(numbers) > _MOST_WORDS:
            return None
        return *shape, repr(conversation[1:])

    def _skeleton(self, conversation: Conversation, numbers: dict[str, int], turns: Sequence[int]) -> _Skeleton | None:
        bare = conversation._replace(messages=_with_stand_ins(conversation.messages, numbers))
        token = _READING.set(reading := _Reading())
        try:
            with self._template.rendered_by(_Watcher):
                rendered = self._whole_way(bare, turns)
        except RecordError:
            return None
        finally:
            _READING.reset(token)
        return _Skeleton(rendered, reading) if reading.is_plain else None


def _with_stand_ins(value: Any, numbers: dict[str, int]) -> Any:
    if isinstance(value, str):
        if not (word := value.strip()):
            return value
        return value.replace(word, chr(FIRST_PLACEHOLDER + numbers.setdefault(word, len(numbers))), 1)
    if isinstance(value, dict):
        return {key: item if key in _NAMES else _with_stand_ins(item, numbers) for key, item in value.items()}
    return [_with_stand_ins(item, numbers) for item in value] if isinstance(value, list) else value
