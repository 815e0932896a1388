"""Rewrite a template so that it pays from its budget as it runs.

Each check is a filter that hands its value on unchanged. They take the context, which holds the budget. That also
keeps Jinja from working out a huge constant while it compiles.
"""

from collections.abc import Callable, Iterator
from operator import length_hint
from types import GeneratorType
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.visitor import NodeTransformer

from agnostic_data.chat.budget import ITEM, Budget
from agnostic_data.chat.growth import pay_for_call

_FREE_FILTERS = {"length", "count", "default", "d", "first", "last", "attr"}
# These go through a list's items without looking inside them.
_LIST_FILTERS = {"list", "map", "select", "reject", "selectattr", "rejectattr", "reverse", "items"}
# These go through a text's characters in Python, so each character costs as much as an item.
_SLOW_FILTERS = {"sort", "unique", "groupby", "min", "max", "batch", "slice", "title", "wordwrap", "urlize", "pprint"}
_FEW_TERMS = 12
_SHORT_TEXT = 256


class MeteredContext(Context):
    budget: Budget

    def derived(self, locals: dict[str, Any] | None = None) -> Context:
        context: Any = super().derived(locals)
        context.budget = self.budget
        return context


@pass_context
def _written(context: MeteredContext, value: Any) -> Any:
    budget = context.budget
    budget.output -= len(value) if type(value) is str else budget.size_of(value)
    if budget.output < 0:
        budget.settle()
    return value


@pass_context
def _copied(context: MeteredContext, value: Any) -> Any:
    """A copy of a list shares its items, so it costs only its length."""
    context.budget.hold(length_hint(value))
    return value


@pass_context
def _measured(context: MeteredContext, value: Any) -> Any:
    context.budget.hold(context.budget.size_of(value))
    return value


@pass_context
def _looped(context: MeteredContext, items: Any, units: int) -> Any:
    """A loop pays for all its turns before the first, so a huge one is refused at once."""
    if type(items) is GeneratorType:
        items = list(items)
    context.budget.spend(units * length_hint(items))
    return items


@pass_context
def _entered(context: MeteredContext, units: int) -> None:
    context.budget.spend(units)


def is_lazy(value: Any) -> bool:
    """Whether this is what a filter such as `map` gives, which can't be measured without being used up."""
    return type(value) is not str and isinstance(value, Iterator) and not isinstance(value, LoopContext)


def metered_filters(filters: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """The same filters, made to pay, and the checks that `Meter` puts in."""
    paying = {name: _paying(name, function) for name, function in filters.items() if name not in _FREE_FILTERS}
    checks: list[Callable[..., Any]] = [_written, _copied, _measured, _looped, _entered]
    return {**filters, **paying, **{check.__name__: check for check in checks}}


def _paying(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)  # Jinja's own first argument, if any.

    @pass_context
    def pay_and_filter(context: MeteredContext, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name in _LIST_FILTERS or name in _SLOW_FILTERS:
            context.budget.spend(ITEM * length_hint(value))
        if name not in _LIST_FILTERS:
            value = list(value) if is_lazy(value) else value
            pay_for_call(context.budget, name, value, args, kwargs)
        if wants is None:
            return function(value, *args, **kwargs)
        first = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}[wants]
        return function(first, value, *args, **kwargs)

    @pass_context
    def trim(context: MeteredContext, value: Any, chars: str | None = None) -> Any:
        """Many templates trim every message, so this takes a shortcut."""
        if type(value) is not str:
            return pay_and_filter(context, value, chars)
        context.budget.hold(len(value))
        return value.strip(chars)

    return trim if name == "trim" else pay_and_filter


class Meter(NodeTransformer):
    """Puts checks wherever a template repeats work, or makes a value out of others."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        units = _units(node)
        self.generic_visit(node)
        node.iter = _through(_looped, node.iter, units)
        if node.recursive:  # `loop(items)` runs the body without passing the check above.
            node.body.insert(0, _entry(node, units))
        return node

    def visit_Macro(self, node: nodes.Macro | nodes.CallBlock | nodes.Block) -> nodes.Node:
        units = _units(node) + 16 * ITEM  # A call is slower than a turn of a loop.
        self.generic_visit(node)
        node.body.insert(0, _entry(node, units))
        return node

    visit_CallBlock = visit_Block = visit_Macro

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [child if _is_short_text(child) else _through(_written, self._sum(child)) for child in node.nodes]
        return node

    def _sum(self, node: nodes.Expr, terms: int = _FEW_TERMS) -> Any:
        """A short sum that is written at once needs no checks on its terms. Most of a template's output is such."""
        if not isinstance(node, nodes.Add) or not terms:
            return self.visit(node)
        node.left, node.right = self._sum(node.left, terms - 1), self.visit(node.right)
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        sides = node.left, node.right
        if not any(isinstance(side, nodes.Const) and isinstance(side.value, int | float) for side in sides):
            node.left, node.right = (
                side if _is_short_text(side) or isinstance(side, nodes.Add) else _through(_copied, side)
                for side in sides
            )
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [child if _is_short_text(child) else _through(_measured, child) for child in node.nodes]
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _through(_copied, node) if isinstance(node.arg, nodes.Slice) else node

    def visit_List(self, node: nodes.List | nodes.Tuple | nodes.Dict) -> nodes.Node:
        """``[x, x]`` takes no memory, but doubles what it costs to print or compare."""
        self.generic_visit(node)
        is_read = getattr(node, "ctx", "load") == "load"
        return _through(_measured, node) if is_read and node.find(nodes.Name) else node

    visit_Tuple = visit_Dict = visit_List


def _through(check: Callable[..., Any], value: nodes.Node, *numbers: int) -> nodes.Filter:
    arguments = [nodes.Const(number) for number in numbers]
    return nodes.Filter(value, check.__name__, arguments, [], None, None, lineno=value.lineno)


def _entry(node: nodes.Node, units: int) -> nodes.ExprStmt:
    return nodes.ExprStmt(_through(_entered, nodes.Const(units, lineno=node.lineno)), lineno=node.lineno)


def _units(node: nodes.Node) -> int:
    """What it costs to run all that is inside a node once."""
    return ITEM + sum(1 + len(_text_of(inner) or "") for inner in node.find_all(nodes.Node))


def _text_of(node: nodes.Node) -> str | None:
    if isinstance(node, nodes.TemplateData):
        return node.data
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else None


def _is_short_text(node: nodes.Node) -> bool:
    return (text := _text_of(node)) is not None and len(text) <= _SHORT_TEXT
