"""Jinja's sandbox, with a budget that stops a runaway template.

Work is counted, not timed, so every machine gives the same verdict. A character that is made or read costs one *unit*.
"""

import functools
import re
from collections.abc import Callable, ItemsView, ValuesView
from contextvars import ContextVar
from operator import length_hint
from types import BuiltinMethodType, GeneratorType
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from agnostic_data.errors import RecordError

_ITEM = 32  # The units for an item of a list or a dict, and for a turn of a loop.
_WORK, _TEXT, _NUMBER_BITS = 1 << 25, 1 << 22, 1 << 14
# Filters and methods that don't look inside a list's items, and those that repeat their arguments or take a width.
SHALLOW = {"length", "count", "default", "d", "first", "last", "list", "reverse", "get", "items", "keys", "values"}
SHALLOW |= {"map", "select", "reject", "selectattr", "rejectattr"}
_REPEATING = {"*", "%", "format", "format_map", "join", "replace", "translate", "indent", "tojson", "batch", "slice"}
_REPEATING |= {"center", "ljust", "rjust", "zfill", "expandtabs", "to_bytes", "round", "sum", "wordwrap", "urlize"}
_FIELD = re.compile(r"%(?:\([^)]*\))?[-+ #*.\d]*|\{[^{}]*")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_READ_ONLY = {
    str: {name for name in dir(str) if not name.startswith(("_", "format"))},  # Formatting can reach attributes.
    dict: {"get", "items", "keys", "values"},
    LoopContext: {"first", "last", "index", "index0", "length", "previtem", "nextitem"},
}


class OverBudget(RecordError):
    """The template needs more than its budget."""


class Budget:
    """What one rendering has used. The limits grow with the chat, as some templates scan it for each message."""

    def __init__(self, chat: dict[str, Any]) -> None:
        self._chat: dict[str, Any] | None = chat
        self.work, self.largest, self.written = _WORK, _TEXT, 0

    def spend(self, units: int, size: int = 0) -> None:
        """Pay for some work, which makes a value of this size."""
        self.work -= units
        if self.work >= 0 and size <= self.largest:
            return
        if self._chat is None:
            cause = "it loops, calls or copies too much" if size <= self.largest else "it makes too large a value"
            raise OverBudget(f"the chat template goes over its budget: {cause}. Pass a template that does less.")
        chat, self._chat = self._chat, None  # Few renderings get this far, so only they measure the chat.
        chat_size = _size(chat, 1 << 32)
        self.work += chat_size * (64 + 8 * len(chat["messages"]))
        self.largest += chat_size * 32
        self.spend(0, size)

    def read(self, value: Any) -> int:
        """Pay for a value with all that it holds, and return its size. ``[x, x]`` is twice as large as ``x``."""
        size = len(value) if type(value) is str else _size(value, self.largest)
        is_whole = size <= self.largest
        self.spend(size, size)
        return size if is_whole else self.read(value)  # The limit has grown.

    def apply(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Pay for a filter, a method or an operator. One that can make a huge result pays for the worst beforehand."""
        if name in SHALLOW:
            return self.spend(_ITEM + (0 if name in ("length", "count", "get") else length_hint(subject)))
        size = self.read(subject)
        if name not in _REPEATING:
            for value in arguments:
                self.read(value)
        elif arguments:
            values = [one for value in arguments for one in (value if type(value) is tuple else [value])]
            each = sum(abs(value) if isinstance(value, int) else self.read(value) for value in values)
            if name in ("%", "format", "format_map"):
                each += sum(map(int, re.findall(r"\d+", "".join(_FIELD.findall(str(subject))))))
            elif name == "replace" and isinstance(subject, str):
                size = sum(subject.count(old) for old in arguments[:1] if isinstance(old, str))
            elif name == "join":
                size = length_hint(subject)
            self.spend(worst := max(size, 1) * each, worst)


BUDGET: ContextVar[Budget] = ContextVar("budget")


def _size(value: Any, most: int) -> int:
    """The size of a value with all that it holds. Measuring stops soon after `most`."""
    size, waiting = 0, [value]
    for item in waiting:
        if isinstance(item, (str, bytes)):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif (size := size + _ITEM * length_hint(item)) > most:
            break
        elif isinstance(item, dict):
            waiting += item
            waiting += item.values()
        elif isinstance(item, (list, tuple, ValuesView, ItemsView)):
            waiting += item
        elif type(item) is Namespace:
            waiting.append(item._Namespace__attrs)
    return size


# These filters hand their value on. Taking the context keeps Jinja from running them while it compiles.
@pass_context
def _made(_: Any, value: Any) -> Any:
    if type(value) is not int and (size := length_hint(value)) > _ITEM:
        BUDGET.get().spend(size, size)
    return value


@pass_context
def _read(_: Any, value: Any) -> Any:
    BUDGET.get().read(value)
    return value


@pass_context
def _written(_: Any, value: Any) -> Any:
    budget = BUDGET.get()
    budget.written += len(value) if type(value) is str else budget.read(value)
    if budget.written > budget.largest:
        budget.spend(0, budget.written)
    return value


@pass_context
def _looped(_: Any, items: Any, units: int) -> Any:
    items = list(items) if type(items) is GeneratorType else items
    BUDGET.get().spend(units * length_hint(items))
    return items


def through(name: str, value: nodes.Node, *arguments: Any) -> nodes.Filter:
    """The node for ``value | name(*arguments)``."""
    return nodes.Filter(value, name, list(map(nodes.Const, arguments)), [], None, None, lineno=value.lineno)


def _unpaid(node: Any) -> Any:
    """A sum with a constant grows little, so it needs no check of its own where another follows."""
    inner = node.node if isinstance(node, nodes.Filter) and node.name == "_made" else None
    return inner if isinstance(inner, nodes.Add) and nodes.Const in (type(inner.left), type(inner.right)) else node


class _Meter(NodeTransformer):
    """Makes a template pay wherever it loops, writes, or makes a value out of others without a call."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node, nodes.Add):
            node.left = _unpaid(node.left)
        elif isinstance(node, nodes.Output):
            node.nodes = list(map(_unpaid, node.nodes))
        if isinstance(node, nodes.For):
            node.iter = through("_looped", node.iter, _ITEM + sum(1 for _ in node.find_all(nodes.Node)))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [through("_written" if type(node) is nodes.Output else "_read", one) for one in node.nodes]
        elif isinstance(node, nodes.List | nodes.Tuple | nodes.Dict) and getattr(node, "ctx", "load") == "load":
            return through("_read", node) if node.find(nodes.Name) else node
        elif isinstance(node, nodes.Add) or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)):
            return through("_made", node)
        return node


class Sandbox(ImmutableSandboxedEnvironment):
    """Allows and forbids what its parent does, within `BUDGET`. It skips checks whose answer is always yes."""

    intercepted_binops = frozenset(("*", "**", "%"))

    def compiled(self, tree: nodes.Template) -> Template:
        """The template. Call this once, after adding any filters."""
        self.filters = {name: self.hooked(name, function) for name, function in self.filters.items()}
        self.filters.update({check.__name__: check for check in (_made, _read, _written, _looped)})
        return self.from_string(_Meter().visit(tree).set_environment(self))

    def before(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Called before each filter, function, method and operator that can grow a value."""
        BUDGET.get().apply(name, subject, arguments)  # While Jinja compiles there is none, so it folds nothing.

    def hooked(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """A filter or a test that calls `before`."""
        at = int(hasattr(function, "jinja_pass_arg"))  # Jinja may put an argument of its own first.

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if type(args[at]) is GeneratorType:  # It can't be measured without being used up.
                args = (*args[:at], list(args[at]), *args[at + 1 :])
            self.before(name, args[at], [*args[at + 1 :], *kwargs.values()])
            return function(*args, **kwargs)

        return call

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("_loop_vars", None)  # Jinja adds these two for functions that take the context.
        kwargs.pop("_block_vars", None)
        if function is Namespace or isinstance(function, Macro | LoopContext):
            BUDGET.get().spend(_ITEM * (16 + sum(map(length_hint, args)) * isinstance(function, LoopContext)))
            return super().call(context, function, *args, **kwargs)
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join" and args:  # The filter has them the other way round.
            args = (list(args[0]), *args[1:]) if type(args[0]) is GeneratorType else args
            self.before(name, args[0], [subject])
        else:
            self.before(name, subject, [*args, *kwargs.values()])
        if type(function) is BuiltinMethodType and type(subject) in (str, dict):
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            subject, argument = (right, left) if isinstance(left, int) else (left, right)
            self.before(operator, subject, [argument])
        elif operator != "%" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() + right.bit_length() if operator == "*" else (abs(left) - 1).bit_length() * right
            BUDGET.get().spend(_ITEM, bits * _TEXT // _NUMBER_BITS)
        return self.binop_table[operator](left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _READ_ONLY.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if isinstance(value, str | int):
                return value
        return super().getattr(obj, attribute)
